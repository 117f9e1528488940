"""A real broker, a relay in front of it, and the blocking client dressed as the asyncio one."""

import asyncio
import json
import os
import pwd
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from key_files import KEYS

import allotment
from allotment import pb
from allotment._tasks import Opening

PACKAGE = Path(__file__).resolve().parents[1]
ROOT = PACKAGE.parents[1]
BINARY = Path(os.environ.get("ALLOT_BIN") or ROOT / "target/debug/allot").resolve()
USER = pwd.getpwuid(os.geteuid()).pw_name
GIB = 1 << 30
# In seconds. Only a test that fails waits this long.
PATIENCE = 30


def node(name="n1", **fields):
    return pb.NodeCapacity(**{"name": name, "cpu_cores": 4, "memory_gb": 16, **fields})


async def until(condition):
    """Waits for the result of `condition`, awaited if need be, to be true."""
    deadline = time.monotonic() + PATIENCE
    while True:
        result = condition()
        if result := await result if asyncio.iscoroutine(result) else result:
            return result
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.02)


def allot(*args, **env):
    run = subprocess.run([BINARY, *args], env={**os.environ, **env}, stdout=subprocess.PIPE, check=True)
    return run.stdout.decode().strip()


def init(directory):
    return json.loads(allot("init", "--json", "--host", "127.0.0.1", "--dir", directory))


def reserve_port():
    """A socket that never listens: it refuses connections, and keeps its port for a server that names it."""
    port = socket.socket()
    port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    port.bind(("127.0.0.1", 0))
    return port


def address_of(port):
    return "{}:{}".format(*port.getsockname())


class Broker:
    """An `allot serve` that can be killed and started again at one address."""

    def __init__(self, directory, port, flags):
        self.directory, self.address, self.flags = directory, address_of(port), flags
        self.process = None
        self.access = {}

    def spawn(self, data="data"):
        command = [
            BINARY,
            "serve",
            "--listen",
            self.address,
            "--data-dir",
            self.directory / data,
            *self.flags,
        ]
        self.process = subprocess.Popen(command)

    def start(self, data="data"):
        self.spawn(data)
        with allotment.Client(self.address, first_contact_timeout=PATIENCE, **self.access) as client:
            client.status()

    def secure(self):
        """Gives it the files of `allot init`, before it starts. `access` is then an operator's."""
        made = init(self.directory / "keys")
        # Flags, so that a test can have a --config of its own.
        self.flags = [*self.flags, *(f"--{flag}={self.directory}/keys/{file}" for flag, file in KEYS.items())]
        self.tls_ca, self.access = made["tls_ca"], {"token": made["tokens"]["operator"]}

    def operate(self, *args):
        return allot(*args, "--broker", self.address, ALLOT_TOKEN=self.access["token"])

    def token(self, name, *flags):
        return self.operate("token", "create", name, *flags)

    def certificate(self, name, *flags):
        """The directory of a new client certificate."""
        self.operate("cert", "create", name, "--out", self.directory / name, *flags)
        return self.directory / name

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    async def kill_and_start(self, data="data"):
        self.kill()
        await asyncio.to_thread(self.start, data)


class Runner:
    """An `allot agent` that runs this user's jobs, as n1 with 4 CPUs."""

    def __init__(self, broker):
        self.broker, self.process = broker, None
        self.token = broker.token("n1", "--role", "agent") if broker.access else ""

    def start(self):
        flags = [
            "--name",
            "n1",
            "--cpus",
            "4",
            "--memory",
            "4G",
            "--no-nvml",
            "--gpus",
            "0",
            "--confine",
            "off",
            "--run-jobs",
        ]
        flags += ["--allow-root-jobs"] * (os.geteuid() == 0)
        command = [BINARY, "agent", "--state-dir", self.broker.directory / "agent", *flags]
        self.process = subprocess.Popen(command, env={**os.environ, "ALLOT_TOKEN": self.token})
        deadline = time.monotonic() + PATIENCE
        with allotment.Client(**self.broker.access) as client:
            while not client.nodes(state="ready"):
                assert time.monotonic() < deadline and self.process.poll() is None, "the agent did not join"
                time.sleep(0.02)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


class Relay(grpc.GenericRpcHandler):
    """Passes calls on to a broker. It records them, and `on_reply` may hold up or lose a reply."""

    def __init__(self, broker):
        self.calls, self.tokens = [], []
        # The calls that a broker of an earlier release would not have.
        self.on_reply = lambda name, context: None
        self.upstream = grpc.insecure_channel(broker.address, [("grpc.enable_http_proxy", 0)])
        self.server = grpc.server(ThreadPoolExecutor(16), [self])
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def service(self, details):
        name = details.method.rpartition("/")[2]

        def unary(request, context):
            self.calls.append((name, request))
            self.tokens += [value for key, value in details.invocation_metadata if key == "authorization"]
            reply = self.upstream.unary_unary(details.method)(request)
            self.on_reply(name, context)
            return reply

        def watch(request, context):
            replies = self.upstream.unary_stream(details.method)(request)
            context.add_callback(replies.cancel)
            return replies

        def pipeline(requests, context):
            for reply in self.upstream.stream_stream(details.method)(requests):
                self.on_reply(name, context)
                yield reply

        return {
            "Watch": grpc.unary_stream_rpc_method_handler(watch),
            "ReadLog": grpc.unary_stream_rpc_method_handler(watch),
            "Attend": grpc.unary_stream_rpc_method_handler(watch),
            "Pipeline": grpc.stream_stream_rpc_method_handler(pipeline),
        }.get(name, grpc.unary_unary_rpc_method_handler(unary))

    def sent(self, name, message):
        return [message.FromString(request) for call, request in self.calls if call == name]

    def lose_first_reply(self):
        def lose(name, context):
            self.on_reply = lambda name, context: None
            context.abort(grpc.StatusCode.UNAVAILABLE, "the reply is lost")

        self.on_reply = lose

    def close(self):
        self.server.stop(0).wait()
        self.upstream.close()


class Threaded:
    """Calls a blocking object on threads, so that one test serves both flavours."""

    def __init__(self, blocking):
        self.blocking = blocking

    @classmethod
    def dress(cls, value):
        if isinstance(value, list):
            return [cls.dress(each) for each in value]
        return cls(value) if hasattr(value, "__enter__") else value

    def __getattr__(self, name):
        value = getattr(self.blocking, name)
        if not callable(value) or name in ("check", "on_news"):
            return value

        async def call(*args, **kwargs):
            return self.dress(await asyncio.to_thread(value, *args, **kwargs))

        return lambda *args, **kwargs: Opening(call(*args, **kwargs))

    async def __aenter__(self):
        assert self.blocking.__enter__() is self.blocking
        return self

    async def __aexit__(self, *error):
        return await asyncio.to_thread(self.blocking.__exit__, *error)

    async def __aiter__(self):
        while event := await asyncio.to_thread(next, iter(self.blocking), None):
            yield event
