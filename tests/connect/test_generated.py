"""Generates a JavaScript client with stock tools, and runs `client.test.js` against a secured broker."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from google.rpc import error_details_pb2

import allotment
from harness import PATIENCE, ROOT, Broker, node, reserve_port


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A copy of this folder, with its packages, and the generated code in `gen`."""
    project = shutil.copytree(Path(__file__).parent, tmp_path_factory.mktemp("connect") / "project")
    subprocess.run(["npm", "ci", "--prefer-offline", "--ignore-scripts"], cwd=project, check=True)
    (project / "gen").mkdir()
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "--es_out=gen"]
    protoc += ["--plugin=node_modules/.bin/protoc-gen-es", "--es_opt=target=js,import_extension=js"]
    protoc += [f"-I{ROOT}/proto", *(ROOT / "proto/allot/v1").glob("*.proto")]
    protoc += [f"-I{Path(error_details_pb2.__file__).parents[2]}", "google/rpc/error_details.proto"]
    subprocess.run(protoc, cwd=project, check=True)
    return project


@pytest.fixture
def broker(tmp_path):
    """It has TLS and tokens, and the node n1 with 4 CPUs."""
    with reserve_port() as port:
        broker = Broker(tmp_path, port, [])
        broker.secure()
        try:
            broker.start()
            with allotment.Client(broker.address, **broker.access) as client:
                client.heartbeats(node())
                yield broker
        finally:
            broker.kill()


@pytest.mark.parametrize("http", ["1.1", "2"])
@pytest.mark.parametrize("encoding", ["json", "proto"])
def test_a_generated_client_works(project, broker, encoding, http):
    settings = {
        "BROKER_URL": f"https://{broker.address}",
        "NODE_EXTRA_CA_CERTS": broker.tls_ca,
        "LAUNCHER_TOKEN": broker.token("javascript", "--role", "launcher"),
        "ENCODING": encoding,
        "HTTP_VERSION": http,
    }
    env = {**os.environ, **settings}
    subprocess.run(["node", "client.test.js"], cwd=project, env=env, check=True, timeout=2 * PATIENCE)
