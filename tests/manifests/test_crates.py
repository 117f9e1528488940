"""What `cargo package` would put in each published crate. `tests/packages` builds and installs them."""

import json
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PROMISED = {"allotment", "allotment-client"}
# A path that the compiler reads, also as the first part of a `concat!`.
INCLUDED = re.compile(r'(?:include(?:_str|_bytes)?!\(\s*(?:concat!\(\s*)?|#\[path\s*=\s*)"([^"]*)"')


def cargo(*words):
    return subprocess.run(["cargo", *words], cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


MEMBERS = json.loads(cargo("metadata", "--no-deps", "--format-version=1"))["packages"]
PUBLISHED = {crate["name"]: crate for crate in MEMBERS if crate["publish"] != []}


@pytest.mark.parametrize("name", sorted(PROMISED | set(PUBLISHED)))
def test_a_package_holds_what_its_build_reads(name):
    folder = Path(PUBLISHED[name]["manifest_path"]).parent
    listed = cargo("package", "--quiet", "--list", "--allow-dirty", "--package", name).splitlines()
    assert {"LICENSE-APACHE", "LICENSE-MIT", "README.md"} <= set(listed)
    if name in ("allotment-api", "allotment-proto"):
        assert {str(path.relative_to(ROOT)) for path in ROOT.glob("proto/allot/*/*.proto")} <= set(listed)
    files = {folder / path for path in listed}
    held = files | {path.parent for path in files}
    for source in folder.rglob("*.rs"):
        text = source.read_text(encoding="utf-8")
        assert source in files
        assert not re.search(r'CARGO_MANIFEST_DIR"\),\s*"/\.\.', text), f"{source} looks outside its crate"
        for path in INCLUDED.findall(text):
            assert (source.parent / path).resolve() in held, f"{source} reads {path}, which is not packaged"


@pytest.mark.parametrize("name", sorted(set(PUBLISHED) - PROMISED))
def test_an_internal_crate_says_so(name):
    crate = PUBLISHED[name]
    assert crate["description"].startswith("Internal to Allotment")
    library = Path(crate["manifest_path"]).parent / "src/lib.rs"
    assert "//! Internal to Allotment" in library.read_text(encoding="utf-8")


def test_everything_has_one_version_and_asks_for_exactly_that():
    version = PUBLISHED["allotment"]["version"]
    assert {crate["version"] for crate in PUBLISHED.values()} == {version}
    needs = [need for crate in PUBLISHED.values() for need in crate["dependencies"] if "path" in need]
    assert {need["req"] for need in needs} == {f"={version}"}
    assert {need["name"] for need in needs} == set(PUBLISHED) - {"allotment"}
    assert f'\nversion = "{version}"\n' in (ROOT / "clients/python/pyproject.toml").read_text(
        encoding="utf-8"
    )
