"""The files in deploy/ha, together: three members of etcd and two brokers, as plain processes on loopback."""

import contextlib
import json
import re
import shutil
import socket
import subprocess

import kubernetes_validate
import yaml
from test_containers import BINARY, DEPLOY, until

HA = DEPLOY / "ha"


def test_the_files_make_a_secured_pair_of_which_the_second_takes_over(tmp_path):
    manifests = {it["kind"]: it for it in yaml.safe_load_all((HA / "kubernetes.yaml").read_text())}
    for manifest in manifests.values():
        kubernetes_validate.validate(manifest, "1.33", strict=True)
    [container] = manifests["StatefulSet"]["spec"]["template"]["spec"]["containers"]
    keys = tmp_path / "keys"
    made = subprocess.check_output([BINARY, "init", "--json", "--host=127.0.0.1", "--dir", keys])
    subprocess.run([HA / "make-etcd-keys", "IP:127.0.0.1"], cwd=keys, check=True, capture_output=True)

    with contextlib.ExitStack() as stack:
        places = {}

        def place(name):
            if name not in places:
                port = stack.enter_context(socket.socket())
                port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                port.bind(("127.0.0.1", 0))
                places[name] = f"127.0.0.1:{port.getsockname()[1]}"
            return places[name]

        def adapt(text):
            text = re.sub(r"head\d\.example\.org:\d+", lambda found: place(found[0]), text)
            return re.sub("/etc/(etcd|allot)", str(keys), text)

        def start(*command, **env):
            process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=env))
            stack.callback(process.kill)
            return process

        for name in ["head1", "head2", "head3"]:
            lines = [line for line in (HA / "etcd.env").read_text().splitlines() if line.startswith("ETCD_")]
            lines[:3] = [line.replace("head1", name) for line in lines[:3]]
            text = adapt("\n".join(lines).replace("0.0.0.0", f"{name}.example.org"))
            text = text.replace("/var/lib/etcd", name)
            start(shutil.which("etcd"), **dict(line.split("=", 1) for line in text.splitlines()))
        with (keys / "allot.toml").open("a") as config:
            config.write(adapt((HA / "allot.toml").read_text()))
        brokers = {}
        for name in ["a", "b"]:
            own = [adapt(re.sub("=/(var/lib/allot|tmp)/", f"={name}-", it)) for it in container["args"]]
            brokers[place(name)] = start(BINARY, *own, "--listen", place(name))

        def ask(address, *args):
            env = {"ALLOT_TOKEN": json.loads(made)["tokens"]["operator"]}
            run = subprocess.run([BINARY, *args, "--json", "--broker", address], env=env, capture_output=True)
            return json.loads(run.stdout) if run.returncode == 0 else {}

        def broker_that_is(role):
            return until(lambda: next((it for it in brokers if ask(it, "status").get("role") == role), None))

        broker_that_is("standby")
        assert until(lambda: ask(",".join(brokers), "pool", "set", "licence", "1"))
        brokers[broker_that_is("leader")].kill()
        assert until(lambda: ask(",".join(brokers), "request", "--pool=licence=1", "--key=k"))["allocation"]
