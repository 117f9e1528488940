"""Brokers and etcd, and calls to them that rest on neither client library."""

import base64
import contextlib
import json
import os
import subprocess
import time
import urllib.request

import grpc
from google.protobuf import descriptor_pool, json_format, message_factory

import allotment.pb  # noqa: F401 (it registers the descriptors)
from harness import BINARY, PATIENCE, Broker, address_of, reserve_port

API = descriptor_pool.Default()
# Nothing runs out by itself.
CALM = ("--suspect-after", "1h", "--wait-grace", "1h", "--keep-jobs-for", "3650d")


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


class Served(Broker):
    def comes_up(self):
        """Waits until it leads or has exited, and says which."""
        until(lambda: self.process.poll() is not None or get(self.address, "healthz?leader"))
        return self.process.poll() is None

    def boot(self):
        self.spawn()
        assert self.comes_up(), "the broker has exited"

    def write(self, files):
        for name, text in files.items():
            (self.directory / name).write_text(text, "utf-8")

    def run(self, words, **env):
        """The exit status of `allot WORDS --json`, and the value on each line that it prints."""
        own, dashes, rest = words.partition(" -- ")
        command = [BINARY, *f"{own} --json{dashes}{rest}".split()]
        env = {"ALLOT_BROKER": self.address, "HOME": self.directory, **env}
        done = subprocess.run(command, env=env, cwd=self.directory, stdout=subprocess.PIPE, check=False)
        return done.returncode, [json.loads(line) for line in done.stdout.splitlines()]

    def show(self, words, **env):
        status, lines = self.run(words, **env)
        assert status == 0, words
        return lines if words.startswith("watch") else lines[0]

    def call(self, name, /, **fields):
        """The first answer to a call such as "Launcher.Release", or `{"error": CODE}`."""
        method = API.FindMethodByName("allot.v1." + name.replace(".", "Service."))
        request, response = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
        path = f"/{method.containing_service.full_name}/{method.name}"
        with grpc.insecure_channel(self.address, [("grpc.enable_http_proxy", 0)]) as channel:
            call = channel.stream_stream(path, request.SerializeToString, response.FromString)
            try:
                answer = next(call(iter([json_format.ParseDict(fields, request())]), timeout=PATIENCE))
            except grpc.RpcError as error:
                return {"error": error.code().name}
        return json_format.MessageToDict(answer, preserving_proto_field_name=True)


@contextlib.contextmanager
def serve(directory, *flags):
    """A broker on `directory`/data. It ends by `kill -9`, so its last commits stay in SQLite's log."""
    with reserve_port() as port:
        broker = Served(directory, port, flags)
        try:
            broker.boot()
            yield broker
        finally:
            broker.kill()


def get(address, path, body=None):
    """The text at a path, or None."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError), direct.open(f"http://{address}/{path}", body, PATIENCE) as answer:
        return answer.read().decode()


class Etcd:
    """Keys and values are in base64, as etcd's JSON gateway has them."""

    def __init__(self, address):
        self.address = address

    def call(self, path, **fields):
        return json.loads(get(self.address, f"v3/kv/{path}", json.dumps(fields).encode()))

    def dump(self):
        """The keys that outlast their writer."""
        everything = base64.b64encode(b"\0").decode()
        entries = self.call("range", key=everything, range_end=everything)["kvs"]
        return {base64.b64decode(it["key"]).decode(): it["value"] for it in entries if "lease" not in it}

    def remove(self, key, range_end=""):
        key, range_end = (base64.b64encode(it.encode()).decode() for it in (key, range_end))
        self.call("deleterange", key=key, range_end=range_end)

    def load(self, entries):
        """In place of all that it has."""
        self.remove("\0", "\0")
        for key, value in entries.items():
            self.call("put", key=base64.b64encode(key.encode()).decode(), value=value)


@contextlib.contextmanager
def etcd(directory):
    with reserve_port() as port, reserve_port() as peer:
        url = f"http://{address_of(port)}"
        flags = ["--listen-client-urls", url, "--advertise-client-urls", url]
        flags += ["--listen-peer-urls", f"http://{address_of(peer)}", "--data-dir", directory / "member"]
        process = subprocess.Popen(["etcd", *flags], env={"PATH": os.environ["PATH"]})
        try:
            until(lambda: get(address_of(port), "health"))
            yield Etcd(address_of(port))
        finally:
            process.kill()
            process.wait()


@contextlib.contextmanager
def agent(broker, state_dir):
    """A real agent of the node `real`."""
    command = [BINARY, "agent", "--broker", broker.address, "--state-dir", state_dir, "--name", "real"]
    command += ["--address", "real.example", "--cpus", "2", "--memory", "4G", "--scratch", "1G", "--no-nvml"]
    command += ["--run-jobs", "--allow-root-jobs"]
    process = subprocess.Popen(command, env={"HOME": broker.directory})
    try:
        yield process
    finally:
        process.kill()
        process.wait()
