"""Imports run one way, among the modules of the broker and of the ledger, and among the crates."""

import graphlib
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def module_imports(crate):
    """The other top modules that each one names, directly or by an item that `lib.rs` re-exports."""
    source = ROOT / "crates" / crate / "src"
    imports = {path.stem: set() for path in source.iterdir() if path.stem != "lib"}
    homes = {module: module for module in imports}
    for module, items in re.findall(r"pub use (\w+)::([^;]*);", code_of(source / "lib.rs")):
        homes |= {item: module for item in re.findall(r"\w+(?!\w|::)", items) if module in imports}
    for path in source.rglob("*.rs"):
        module = Path(path.relative_to(source).parts[0]).stem
        for names in re.findall(r"crate::(\{[^;]*\}|\w+)", code_of(path)) if module != "lib" else []:
            imports[module] |= {homes[name] for name in re.findall(r"\w+", names) if name in homes} - {module}
    return imports


def code_of(path):
    return re.sub("//.*", "", path.read_text(encoding="utf-8"))


def test_no_modules_of_the_broker_import_each_other_in_a_circle():
    imports = module_imports("broker")
    assert "services" in imports["routes"]
    graphlib.TopologicalSorter(imports).prepare()


def test_each_module_of_the_ledger_uses_none_that_is_below_it_in_its_table():
    imports = module_imports("ledger")
    lib = (ROOT / "crates/ledger/src/lib.rs").read_text(encoding="utf-8")
    rows = re.findall(r"^//! \| (`.*?) \|", lib, re.MULTILINE)
    rank = {module: at for at, row in enumerate(rows) for module in re.findall(r"\w+", row)}
    assert set(rank) == set(imports) and "records" in imports["state"]
    assert [(module, used) for module in rank for used in imports[module] if rank[used] > rank[module]] == []


def dependencies(crate):
    tree = ["cargo", "tree", "--locked", "--package", crate, "--edges", "normal", "--prefix", "none"]
    listed = subprocess.run(tree, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    return {line.split()[0] for line in listed.splitlines()}


def test_a_launcher_compiles_no_ledger_and_the_engine_no_grpc():
    client, engine = dependencies("allotment-client"), dependencies("allotment-engine")
    assert "allotment-proto" in client and not client & {"allotment-ledger", "allotment-profiler"}
    assert "allotment-ledger" in engine and "allotment-proto" not in engine
