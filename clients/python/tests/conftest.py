"""Fixtures. A test that takes `connect` or `client` runs once for each flavour."""

import os
import subprocess
import sys

import pytest

import allotment
from harness import BINARY, PATIENCE, USER, Broker, Relay, Runner, Threaded, address_of, node, reserve_port


def pytest_configure(config):
    config.addinivalue_line("markers", "serve(flags): the broker's flags")
    config.addinivalue_line("markers", "logged_out: the environment has no token for the broker")
    config.addinivalue_line("markers", "plain: the broker has no TLS, and asks for no credentials")
    if not BINARY.is_file():
        raise pytest.UsageError(f"there is no {BINARY}; run `cargo build`, or set ALLOT_BIN")


@pytest.fixture(autouse=True)
def unconfigured(tmp_path, monkeypatch):
    """No test meets the broker or the credentials of whoever runs it."""
    for key in ["BROKER", "TOKEN", "TOKEN_FILE", "TLS_CA", "TLS_CERT", "TLS_KEY"]:
        monkeypatch.delenv(f"ALLOT_{key}", raising=False)
    monkeypatch.setenv("ALLOT_CLIENT_CONFIG", str(tmp_path / "user/client.toml"))
    monkeypatch.setattr("allotment._settings.SYSTEM_FILE", tmp_path / "system/client.toml")


@pytest.fixture
def broker(request, tmp_path, monkeypatch):
    """It has TLS, and clients find an operator's token. A relay reads the calls, so it gets a plain one."""
    marker, logged_out, plain = map(request.node.get_closest_marker, ["serve", "logged_out", "plain"])
    with reserve_port() as port:
        broker = Broker(tmp_path, port, marker.args[0].split() if marker else [])
        monkeypatch.setenv("ALLOT_BROKER", broker.address)
        if logged_out:
            broker.secure()
        elif not plain and "relay" not in request.fixturenames:
            broker.secure()
            monkeypatch.setenv("ALLOT_TOKEN", broker.access["token"])
        monkeypatch.chdir(tmp_path)
        try:
            broker.start()
            yield broker
        finally:
            broker.kill()


@pytest.fixture
def relay(broker):
    relay = Relay(broker)
    yield relay
    relay.close()


@pytest.fixture
def refusing():
    with reserve_port() as port:
        yield address_of(port)


@pytest.fixture
def silent():
    with reserve_port() as port:
        port.listen()
        yield address_of(port)


@pytest.fixture(params=["asyncio", "blocking"])
async def connect(request, broker):
    clients = []

    def connect(*args, **kwargs):
        if request.param == "asyncio":
            clients.append(allotment.AsyncClient(*args, **kwargs))
        else:
            clients.append(Threaded(allotment.Client(*args, **kwargs)))
        return clients[-1]

    yield connect
    for client in clients:
        await client.close()


@pytest.fixture
def client(connect):
    return connect()


@pytest.fixture
def agent(broker):
    """Keeps up n1, with 4 CPUs and 16 GiB."""
    with allotment.Client() as client:
        yield client.heartbeats(node())


@pytest.fixture
def runner(broker, monkeypatch):
    """A real agent. On a secured broker, clients then find the token of a launcher that proves this user."""
    runner = Runner(broker)
    try:
        runner.start()
        if broker.access:
            monkeypatch.setenv("ALLOT_TOKEN", broker.token("me", "--role", "launcher", "--user", USER))
        yield runner
        # A task outlives its agent.
        with allotment.Client(**broker.access) as client:
            for job in [client.cancel_job(job).job for job in reversed(client.jobs())]:
                client.wait_for_job(job, PATIENCE)
    finally:
        runner.kill()


@pytest.fixture
def spawn(broker):
    """Starts Python programs, and ends those that are left."""
    processes = []

    def spawn(*args, python=sys.executable, **env):
        command = [python, "-u", *args]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        processes.append(subprocess.Popen(command, text=True, env={**os.environ, **env}, **pipes))
        return processes[-1]

    yield spawn
    for process in processes:
        with process:
            process.kill()
