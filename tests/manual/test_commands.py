"""Types the commands of some pages, as their reader would, and compares the output.

In a `console` block, `$ `, `USER@MACHINE$ ` or `root@MACHINE# ` starts a command, and the lines after it are
all that it prints. There `…` stands for any text, and on a line by itself for any lines. A comment on the
command can say `keeps running` or `exits with N`. The line `^C` stops the first command that was left
running. A block that starts with a file's name in a comment is saved when a command names that file. Other
blocks are examples, and only the README's are typed.
"""

import os
import re
from dataclasses import dataclass

import pytest
from machines import Network, Servers
from pages import code_blocks

# A page's made-up ids and tokens, and the real ones that a reader copies in their place.
ID = r"\b[0-9a-f]{6}-q?\d+\b"
COPIED = {ID: ID, r"allot_[0-9a-f]{4}…": r"allot_\w+"}
EXAMPLE = "|".join(COPIED)


@dataclass
class Step:
    user: str
    machine: str
    command: str
    comment: str
    shown: list[str]


# What is typed in place of the commands that build, or that run these tests.
STAND_INS = {
    "cargo run --release -- up": [
        Step("ada", "head", "allot up", "keeps running", ["…", "Allotment is up. …", "…"])
    ],
    "cargo install --locked --path crates/cli": [],
    "tests/run": [],
}


def parse(language, text):
    if language == "sh":
        text = "".join(f"$ {line}\n…\n" for line in text.splitlines())
    found = []
    for line in text.splitlines():
        if typed := re.fullmatch(r"(?:(\w+)@(\w+)[$#]|\$) (.*?)(?: +# (.*))?|\^C", line):
            found.append(Step(typed[1] or "ada", typed[2] or "head", typed[3] or line, typed[4] or "", []))
        else:
            assert found, f"a block starts with no command: {line}"
            found[-1].shown.append(line)
    return found


def steps(page):
    for language, text in code_blocks(page):
        if language == "console" or page == "README.md":
            for step in parse(language, text):
                yield from STAND_INS.get(step.command, [step])


def files(page):
    named = ((re.match(r"(?:#!.*\n)?# (\S+)\n", text), text) for _, text in code_blocks(page))
    return {name[1]: text for name, text in named if name}


class Reader:
    def __init__(self, network):
        self.network, self.running, self.copied = network, [], {}
        self.exports = {}

    def read(self, page):
        saved = files(page)
        for step in steps(page):
            for name in saved.keys() & step.command.split():
                (self.network.home(step.user) / name).write_text(saved[name], encoding="utf-8")
            self.follow(step)

    def follow(self, step):
        if step.command == "^C":
            return self.stop_first()
        # Each command gets a new shell, so that repeats what the user has exported.
        exports = self.exports.setdefault((step.user, step.machine), [])
        command = re.sub(EXAMPLE, lambda it: self.copied[it[0]], step.command)
        terminal = self.network.type(step.user, step.machine, "\n".join([*exports, command]))
        if command.startswith("export "):
            exports.append(command)
        pattern, examples = self.expect(step.shown)
        if "keeps running" in step.comment:
            terminal.run_until(pattern.fullmatch)
            self.running.append(terminal)
        else:
            status = re.search(r"exits with (\d+)", step.comment)
            terminal.exits(int(status[1]) if status else 0)
        output, shown = terminal.output(), "\n".join(step.shown)
        match = pattern.fullmatch(output)
        assert match, f"`{step.command}` printed:\n{output}\nThe page shows:\n{shown}"
        for example, real in zip(examples, match.groups(), strict=True):
            assert self.copied.setdefault(example, real) == real, f"{example} is another in:\n{output}"

    def stop_first(self):
        first, *later = self.running
        # By now these have got what they waited for.
        for terminal in later:
            terminal.exits(0)
        first.interrupt()
        first.exits(0)
        self.running = []

    def expect(self, shown):
        """The pattern of an output, with a group for each example in it."""
        examples = []

        def piece(text):
            for example, real in COPIED.items():
                if re.fullmatch(example, text):
                    examples.append(text)
                    return f"({real})"
            return ".*" if text == "…" else " +" if text.isspace() else re.escape(text)

        def line(text):
            if text == "…":
                return r"(?:.*\n)*?"
            return "".join(map(piece, re.split(f"({EXAMPLE}|…| +)", text))) + r"\n"

        return re.compile("".join(map(line, shown))), examples


@pytest.mark.parametrize(
    "pages", ["README.md", "docs/tutorial.md", "docs/launchers.md docs/launchers/http.md"]
)
def test_the_commands_work_and_print_what_the_page_shows(pages, tmp_path):
    with Network(tmp_path) as network:
        reader = Reader(network)
        for page in pages.split():
            reader.read(page)
        assert reader.running and reader.copied, "the page starts no broker, or gets no grant"
        for terminal in reversed(reader.running):
            terminal.interrupt()
            terminal.exits(0)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as several users")
@pytest.mark.parametrize("pages", ["docs/gpu-server.md", "docs/cluster.md docs/slurm.md"])
def test_the_guides_work_for_root_and_for_other_users(pages, tmp_path):
    with Servers(tmp_path) as servers:
        reader = Reader(servers)
        for page in pages.split():
            reader.read(page)
        assert reader.copied, "the page makes no token"
