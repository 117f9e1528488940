"""What the package promises. `surface.txt` gains lines, and never loses one.

Run this file as a program to add what is new. The proto's baseline keeps the names in `allotment.pb`.
"""

import dataclasses
import inspect
from enum import Enum
from pathlib import Path
from typing import ParamSpecKwargs

from typing_extensions import is_typeddict

import allotment

PROMISED = Path(__file__).with_name("surface.txt")
CONSTRUCTED = {"Client", "AsyncClient", "JobExecutor", "Position"}


def signature(name, function):
    """A line for the arguments that a call needs, so that a new one shows, and one for each of the rest."""
    parameters = [it for it in inspect.signature(function).parameters.values() if it.name != "self"]
    needed = [it.name for it in parameters if it.default is it.empty and "VAR" not in it.kind.name]
    yield f"{name}({', '.join(needed)})"
    for place, it in enumerate(parameters):
        if it.kind is it.VAR_KEYWORD and isinstance(it.annotation, ParamSpecKwargs):
            yield f"{name} takes any keywords"
        elif it.kind is it.VAR_KEYWORD:
            yield f"{name} takes the keys of {it.annotation.__args__[0].__name__}"
        elif it.kind is it.VAR_POSITIONAL:
            yield f"{name} takes any number from place {place}"
        else:
            default = "" if it.default is it.empty else f"={it.default!r}"
            yield f"{name} takes {it.name}{default}" + f" at {place}" * (it.kind is not it.KEYWORD_ONLY)


def facts(name, item):
    yield name
    if inspect.ismodule(item):
        return
    if is_typeddict(item):
        yield from (f"{name}[{key!r}]" for key in item.__optional_keys__)
    elif issubclass(item, Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in item)
    elif issubclass(item, Exception):
        yield from (f"{name} derives from {base.__name__}" for base in item.__mro__[1:-3])
        own = [*vars(item), *inspect.get_annotations(item)]
        yield from (f"{name}.{member}" for member in own if member[0] != "_")
    elif dataclasses.is_dataclass(item):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(item))
    else:
        for member, value in inspect.getmembers(item):
            if member in ("__enter__", "__iter__"):
                yield f"{name}.{member}"
            elif member[0] != "_":
                yield from signature(f"{name}.{member}", value) if callable(value) else [f"{name}.{member}"]
    if name in CONSTRUCTED:
        yield from signature(name, item)


def surface():
    """A blocking class stands for its asyncio twin too: another test compares their members."""
    twins = {name for name in allotment.__all__ if name.startswith("Async")}
    described = set(allotment.__all__) - twins
    return twins | {fact for name in described for fact in facts(name, getattr(allotment, name))}


def promised():
    return set(PROMISED.read_text(encoding="utf-8").splitlines())


def test_nothing_that_was_promised_is_gone():
    assert promised() - surface() == set()


def test_what_is_public_is_promised():
    assert surface() - promised() == set(), "make it private, or run this file to promise it for good"
    assert {name for name in vars(allotment) if name[0] != "_"} == set(allotment.__all__)


if __name__ == "__main__":
    PROMISED.write_text("".join(f"{fact}\n" for fact in sorted(promised() | surface())), encoding="utf-8")
