"""Imports run one way, among the broker's modules and among the crates."""

import graphlib
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def test_no_modules_of_the_broker_import_each_other_in_a_circle():
    source = ROOT / "crates/broker/src"
    imports = {path.stem: set() for path in source.iterdir() if path.stem != "lib"}
    for path in source.rglob("*.rs"):
        module = Path(path.relative_to(source).parts[0]).stem
        code = re.sub("//.*", "", path.read_text(encoding="utf-8"))
        for names in re.findall(r"crate::(\{[^;]*\}|\w+)", code) if module != "lib" else []:
            imports[module] |= set(re.findall(r"\w+", names)) & set(imports) - {module}
    assert "services" in imports["routes"]
    graphlib.TopologicalSorter(imports).prepare()


def dependencies(crate):
    tree = ["cargo", "tree", "--locked", "--package", crate, "--edges", "normal", "--prefix", "none"]
    listed = subprocess.run(tree, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    return {line.split()[0] for line in listed.splitlines()}


def test_a_launcher_compiles_no_ledger_and_the_engine_no_grpc():
    client, engine = dependencies("allotment-client"), dependencies("allotment-engine")
    assert "allotment-proto" in client and not client & {"allotment-ledger", "allotment-profiler"}
    assert "allotment-ledger" in engine and "allotment-proto" not in engine
