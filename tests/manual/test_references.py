"""What the pages point to exists: files, headings, commands, flags and tests."""

import re
import subprocess
from urllib.parse import unquote, urlsplit

import pytest
from helps import usage
from pages import PAGES, ROOT, anchors, code_blocks, code_spans, links


def local_links(page):
    """The file and the anchor of each."""
    for url in map(urlsplit, links(page)):
        if not url.scheme:
            file = (ROOT / page).parent / unquote(url.path) if url.path else ROOT / page
            yield file.resolve(), unquote(url.fragment)


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for file, anchor in local_links(page):
        assert file.exists() and file.is_relative_to(ROOT), f"there is no {file}"
        assert not anchor or anchor in anchors(file), f"{file} has no heading #{anchor}"


def test_the_readme_lists_each_topic_and_a_topic_links_to_its_subpages():
    manual = [page for page in PAGES if page.startswith("docs/")]
    assert manual
    for page in manual:
        folder = page.rpartition("/")[0]
        parent = "README.md" if folder == "docs" else f"{folder}.md"
        assert ROOT / page in dict(local_links(parent)), f"{parent} does not link to {page}"


@pytest.mark.parametrize("page", PAGES)
def test_commands_and_flags_exist(page):
    scripts = [text for language, text in code_blocks(page) if language in ("sh", "console")]
    for text in scripts + code_spans(page):
        text = re.sub(r"'[^'\n]*'| #.*", "", text.replace("\\\n", ""))
        # From `allot` in a command's place, up to the command that `run` starts, or the next one.
        for call in re.findall(r"(?:^ *|\$ |\$\(|-- |=\S+ )allot (.*?)(?= -- | [|&>]|[);]|$)", text, re.M):
            command, words = [], call.split()
            while words and words[0].islower() and words[0][0] != "-" and usage(*command)[0]:
                assert words[0] in usage(*command)[0], f"no such command: allot {call}"
                command.append(words.pop(0))
            for flag in re.findall(r"(?<!\S)--[a-z0-9-]+", call):
                assert flag in usage(*command)[1], f"no {flag}: allot {call}"


def test_the_reference_lists_every_command():
    listed = {word for span in code_spans("docs/reference.md") for word in span.split()[:1]}
    assert set(usage()[0]) - listed == {"help"}


def test_the_tests_that_the_guarantees_name_exist():
    sources = [path for folder in ("tests", "crates") for path in (ROOT / folder).rglob("*.rs")]
    sources += [
        path for folder in ("clients/python/tests", "tests/vm") for path in (ROOT / folder).glob("*.py")
    ]
    defined = {name for path in sources for name in re.findall(r"(?:fn|def) (\w+)", path.read_text("utf-8"))}
    spans = code_spans("docs/guarantees.md") + code_spans("docs/guarantees/testing.md")
    # A test's name is a sentence; a setting's has four words at most.
    named = {span for span in spans if re.fullmatch(r"[a-z0-9]+(_[a-z0-9]+){4,}", span)}
    assert named and named - defined == set()


def test_the_pages_that_other_files_name_exist():
    search = (
        "grep -rIohE --exclude-dir=target --exclude-dir=.git --exclude-dir=dist (^|[^/])docs/[a-z/]+[.]md ."
    )
    named = re.findall(r"docs/\S+", subprocess.check_output(search.split(), cwd=ROOT, text=True))
    assert named and set(named) - set(PAGES) == set()
