"""The promise Confined, under the shipped units and under a user's own `allot up`."""

import re
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from cluster import Cluster
from guest import Guest, User, until
from pages import ROOT

OUT_OF_MEMORY = 137
# `tail` keeps a whole line in memory.
HOG = "head -c {} /dev/zero | tail"
CGROUP = "/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)"


class Node:
    """Alice's commands go to a broker whose one node is this machine."""

    def __init__(self, guest: Guest, start: Callable[[], object], kill: str) -> None:
        self.root, self.alice, self.bob, self.start, self.kill = (
            guest.root,
            guest.alice,
            guest.bob,
            start,
            kill,
        )

    def attempt(self, command: str) -> tuple[int, str]:
        done = self.alice.attempt(f"{command} 2>&1 || exit $?")
        return done.returncode, done.stdout.decode()

    def is_running(self, command: str) -> bool:
        return self.root.succeeds(f"pgrep --exact --full '{command}'")

    def background(self, flags: str, command: str, work: str) -> int:
        wrapper = self.alice.start(f"allot run {flags} -- {command}")
        until(work, lambda: self.is_running(work))
        return wrapper

    def cgroups(self) -> list[str]:
        return self.root.run(
            "find /sys/fs/cgroup -type d -path '*/allot-work*/work/*' -name '*-[0-9]*' || true"
        ).split()

    def restart(self) -> None:
        self.start()
        until("a ready node", lambda: self.alice.succeeds("allot run --cpus 0.1 -- true"))

    def with_flags(self, flags: str) -> None:
        self.root.run(f"echo ALLOT_AGENT_FLAGS={flags} >>/etc/allot/agent.env")
        self.restart()

    def await_nothing_left(self) -> None:
        until("the grants to return", lambda: not self.alice.run("allot allocations --quiet"), patience=90)
        until("the cgroups to go", lambda: not self.cgroups(), patience=30)


class Promises:
    def test_a_memory_hog_dies_and_is_told_and_its_neighbour_finishes(self, node: Node) -> None:
        node.background(
            "--cpus 0.2 --memory 100M",
            "sh -c '(head -c 40M /dev/zero; sleep 1001; echo) | tail | wc -c >neighbour'",
            "sleep 1001",
        )
        status, said = node.attempt(
            f"allot run --cpus 0.2 --memory 50M -- sh -c '{HOG.format('200M')} >/dev/null; true'"
        )
        assert (
            status == OUT_OF_MEMORY
            and "granted 50 MiB, and reached 50 MiB" in said
            and "--memory 128MiB" in said
        )
        ended = node.alice.json(f"allot allocations {said.split()[1]} --json")
        assert ended["end_reason"] == "out_of_memory"
        # Being killed is not being out of memory.
        assert node.attempt("allot run --cpus 0.2 --memory 50M -- sh -c 'kill -9 $$'")[1].count("memory") == 0
        node.alice.run("pkill --exact --full 'sleep 1001'")
        node.await_nothing_left()
        assert int(node.alice.run("cat neighbour")) == (40 << 20) + 1

    @pytest.mark.long
    def test_work_without_a_grant_of_memory_has_only_the_rest(self, node: Node) -> None:
        offered = node.alice.json("allot nodes --json")[0]["capacity"]["memory_bytes"] >> 20
        wrapper = node.background(f"--cpus 0.2 --memory {offered - 130}M", "sleep 1002", "sleep 1002")
        status, said = node.attempt(f"allot run --cpus 0.2 -- sh -c '{HOG.format('200M')} >/dev/null'")
        assert status == OUT_OF_MEMORY and "no grant of memory" in said and node.is_running("sleep 1002")
        node.alice.run(f"kill {wrapper}")

    @pytest.mark.long
    def test_a_fork_bomb_stays_inside_its_grant(self, node: Node) -> None:
        # Subshells that wait for input cost the emulator little.
        bomb = 'exec 2>/dev/null; trap "" TERM; f() { f & f & read -r line <fifo; }; f'
        node.alice.run("rm -f fifo; mkfifo fifo")
        node.alice.start(f"allot run --cpus 0.1 --memory 600M --grace 1s -- sh -c '{bomb}'")
        cgroup = until("its cgroup", node.cgroups)[0]
        until("the limit", lambda: node.root.run(f"cat {cgroup}/pids.events") != "max 0")
        assert (
            int(node.root.run(f"cat {cgroup}/pids.current"))
            <= int(node.root.run(f"cat {cgroup}/pids.max"))
            == 1024
        )
        node.alice.run("allot run --cpus 0.1 -- sh -c 'true & wait'")
        node.alice.run("allot release --mine")
        node.await_nothing_left()

    def test_busy_commands_share_the_cpus_as_granted(self, node: Node) -> None:
        spin = "sh -c 'for i in 1 2; do while :; do :; done & done; exec sleep {}'"
        grants = [("--cpus 1.5 --memory 32M", 1003), ("--cpus 0.5", 1004)]
        wrappers = [node.background(flags, spin.format(it), f"sleep {it}") for flags, it in grants]
        cgroup = '/sys/fs/cgroup$(cut -d: -f3 /proc/$(pgrep -xf "sleep $it")/cgroup)'
        read = f"for it in 1003 1004; do grep usage_usec {cgroup}/cpu.stat; done"
        much, little, much_later, little_later = map(
            int, re.findall(r"\d+", node.root.run(f"{read}; sleep 4; {read}"))
        )
        node.alice.run(f"kill {wrappers[0]} {wrappers[1]}")
        assert 2.3 < (much_later - much) / (little_later - little) < 3.9

    @pytest.mark.long
    def test_scratch_is_private_judged_and_removed(self, node: Node) -> None:
        work = 'cd $TMPDIR; stat -c "%U %a %n" $PWD; mkdir -p a/b; head -c 4M /dev/zero >a/b/c; chmod 500 a/b'
        work += "; until grep -q OverUse ~/said; do sleep 1; done"
        flags = "--cpus 0.1 --scratch 1M --walltime 90s --rule OverUse:patience=2"
        status, said = node.attempt(f"allot run {flags} -- sh -c '{work}' >said 2>&1; cat said")
        [directory] = re.findall(r"alice 700 (\S+)", said)
        assert (
            status == 0
            and "of scratch with 1 MiB granted" in said
            and not node.root.succeeds(f"test -e {directory}")
        )

    @pytest.mark.long
    def test_a_resize_changes_the_limit_and_cannot_go_below_what_is_used(self, node: Node) -> None:
        held = node.alice.run("allot request --cpus 0.1 --memory 100M --quiet")
        node.background(
            f"--allocation {held}", "sh -c '(head -c 40M /dev/zero; sleep 1005) | tail'", "sleep 1005"
        )
        assert "where the work uses" in node.alice.run(f"allot resize {held} --memory 20M", status=2)
        for size in (200, 90):
            limit = node.alice.run(
                f"allot resize {held} --memory {size}M >/dev/null; cat {node.cgroups()[0]}/memory.max"
            )
            assert int(limit) == size << 20
        used = until(
            "a sample",
            lambda: (node.alice.json("allot allocations --json")[0]["used"] or {}).get("memory_bytes"),
        )
        assert used > 0
        node.alice.run(f"allot release {held}")

    @pytest.mark.long
    def test_a_process_that_enters_is_limited_and_a_release_stops_it(self, node: Node) -> None:
        held = node.alice.run("allot request --cpus 0.1 --memory 30M --quiet")
        enter = f'eval "$(allot enter {held} --pid $$)"'
        node.alice.start(f"sh -c '{enter}; trap \"\" TERM; setsid env -i sleep 1006 &'")
        until("the work", lambda: node.is_running("sleep 1006"))
        assert "no process 1" in node.alice.run(f"allot enter {held} --pid 1", status=1)
        node.alice.run(f"allot release {held}")
        assert not node.is_running("sleep 1006")

        held = node.alice.run("allot request --cpus 0.1 --memory 30M --quiet")
        node.attempt(f"sh -c 'allot enter {held} --pid $$ && {HOG.format('99M')}' >/dev/null")
        told = until("the news", lambda: node.alice.json("allot allocations --json")[0]["revoke_reason"])
        assert "out of memory: it was granted 30 MiB" in told
        node.alice.run(f"allot release {held}")

    @pytest.mark.long
    def test_a_run_inside_a_run_has_both_grants(self, node: Node) -> None:
        # The hog can take a third more than it holds, as its reads come short.
        work = (
            f"dd if=/dev/zero bs=80M count=1 iflag=fullblock status=none | wc -c; cat {CGROUP}/../memory.max"
        )
        inner = f"allot run --cpus 0.1 --memory 120M -- sh -c '{work}'"
        assert node.alice.run(f"allot run --cpus 0.2 --memory 50M -- {inner}").split() == [
            str(80 << 20),
            str(120 << 20),
        ]

    def test_work_stays_confined_while_its_agent_restarts_and_nothing_outlasts_kills(
        self, node: Node
    ) -> None:
        # It resets the mark by which an agent without cgroups would find it.
        command = (
            "bash -c 'ulimit -x 9; trap \"\" TERM; echo $TMPDIR >scratch; (setsid sleep 1007 &); sleep 1008'"
        )
        wrapper = node.background("--cpus 0.1 --memory 50M --scratch 1M", command, "sleep 1008")
        before = node.cgroups()
        node.root.run(node.kill)
        node.restart()
        assert node.cgroups() == before and node.is_running("sleep 1007")
        node.alice.run(f'all="{wrapper} $(pgrep --parent {wrapper})"; kill -STOP $all; kill -KILL $all')
        node.root.run(node.kill)
        node.restart()
        until("the grant to return", lambda: not node.alice.run("allot allocations --quiet"), patience=90)
        assert not node.is_running("sleep 100[78]")
        node.await_nothing_left()
        until("the scratch to go", lambda: not node.alice.succeeds("test -e $(cat scratch)"), patience=30)


@pytest.fixture(autouse=True)
def tidy(node: Node) -> Iterator[None]:
    yield
    try:
        node.await_nothing_left()
    finally:
        node.alice.attempt("allot release --mine --force")


@pytest.fixture(scope="module")
def nvml(tmp_path_factory: pytest.TempPathFactory) -> bytes:
    library: Path = tmp_path_factory.mktemp("nvml") / "nvml.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", library, ROOT / "tests/processes/gpus/nvml.c"], check=True
    )
    return library.read_bytes()


def opens(user: User, flags: str, files: list[str]) -> list[str]:
    """The variable, and those of the files that a command can open."""
    # With no driver behind it, a file that may be opened gives another error.
    probe = "head -c0 /dev/$it 2>&1 | grep -q permitted || echo $it"
    script = f'echo "[$CUDA_VISIBLE_DEVICES]"; for it in {" ".join(files)}; do {probe}; done'
    return user.run(f"allot run --cpus 0.1 {flags} -- sh -c '{script}'").split()


class TestUnderTheShippedUnits(Promises):
    @pytest.fixture(scope="class")
    @classmethod
    def node(cls, installed: Cluster) -> Iterator[Node]:
        installed.root.run("fallocate -l 256M /swap && chmod 600 /swap && mkswap /swap && swapon /swap")
        node = Node(
            installed.guest,
            lambda: installed.root.run("systemctl restart allot-agent"),
            "systemctl kill --signal KILL allot-agent",
        )
        yield node
        node.with_flags("")

    def test_it_says_what_it_enforces_and_admits_only_owners(self, node: Node) -> None:
        assert "memory, cpu, processes, pin, devices, scratch" in node.alice.run("allot nodes")
        held = node.alice.run("allot request --confined --cpus 0.1 --quiet")
        token = node.root.json("allot token create bob --role launcher --tenant default --user bob --json")[
            "secret"
        ]
        node.bob.run(f"allot login --broker head:7411 {token}")
        assert "belongs to user" in node.bob.run(f"allot run --allocation {held} -- true", status=125)
        assert "belongs to user" in node.bob.run(f"allot enter {held} --pid $$", status=1)
        node.bob.run("rm .config/allotment/client.toml")
        assert node.cgroups() == []
        leave = f"echo $$ >{CGROUP}/../../cgroup.procs || echo max >{CGROUP}/../pids.max"
        assert node.attempt(f"allot run --allocation {held} -- sh -c '{leave}'")[1].count("denied") == 2
        node.alice.run(f"allot release {held}")

    def test_pinned_commands_have_different_cores_and_others_leave_them(self, node: Node) -> None:
        def cpus(work: str) -> str:
            return node.root.run(f"grep Cpus_allowed_list /proc/$(pgrep -xf '{work}')/status").split()[1]

        free = node.background("--cpus 1", "sleep 1010", "sleep 1010")
        first = node.background("--cpus 0.5 --pin", "sleep 1011", "sleep 1011")
        assert {cpus("sleep 1010"), cpus("sleep 1011")} == {"0", "1"}
        node.alice.run(f"kill {free}")
        second = node.background("--cpus 1 --pin --wait", "sleep 1012", "sleep 1012")
        assert {cpus("sleep 1011"), cpus("sleep 1012")} == {"0", "1"}
        node.alice.run(f"kill {first} {second}")

    @pytest.mark.long
    def test_a_run_starts_although_its_agent_dies_just_before(self, node: Node) -> None:
        # The run's cgroup is made some time before its command enters.
        node.root.run("""
            agent=$(systemctl show --value --property MainPID allot-agent)
            su alice -c 'allot run --cpus 0.1 -- true' &
            until test -e /sys/fs/cgroup/allot-work.service/work/shared/*/run-*; do :; done
            kill -KILL $agent; systemctl restart allot-agent; wait $!
        """)

    @pytest.mark.long
    def test_a_hog_is_told_while_its_agent_is_down(self, node: Node) -> None:
        hog = f'sh -c "sleep 1014; {HOG.format("99M")}"'
        node.alice.start(f"sh -c 'allot run --cpus 0.1 --memory 30M -- {hog} 2>told'")
        until("the work", lambda: node.is_running("sleep 1014"))
        node.root.run("systemctl stop allot-agent; pkill --exact --full 'sleep 1014'")
        until("the grant to return", lambda: not node.alice.run("allot allocations --quiet"), patience=60)
        node.restart()
        told = node.alice.run("grep 'out of memory' told")
        assert node.alice.json(f"allot allocations {told.split()[1]} --json")["end_reason"] == "out_of_memory"

    @pytest.mark.long
    def test_a_process_of_another_user_ends_with_the_run(self, node: Node) -> None:
        node.root.run("install -m 4755 /usr/bin/setpriv /usr/local/bin/as-root")
        command = "as-root --reuid 0 sh -c 'ulimit -w 9; trap \"\" TERM; sleep 1013'"
        wrapper = node.background("--cpus 0.1 --grace 1s", command, "sleep 1013")
        node.alice.run(f"kill -KILL {wrapper}")
        until("the grant to return", lambda: not node.alice.run("allot allocations --quiet"), patience=90)
        assert not node.is_running("sleep 1013")

    @pytest.mark.long
    def test_an_evaluator_is_confined_and_has_none_of_the_agents_rights(self, node: Node) -> None:
        said = "$(cut -d: -f3 /proc/self/cgroup) $(grep CapEff /proc/self/status | cut -f2)"
        node.root.write(
            "/usr/local/bin/judge",
            f'#!/bin/sh\necho "{{\\"status\\": \\"IssuesFound\\", \\"message\\": \\"{said}\\"}}"\n',
            "755",
        )
        node.with_flags("--evaluator judge=/usr/local/bin/judge")
        node.alice.write(
            "judged.toml",
            '[[profiler_rules]]\nrule_configuration_name = "own"\nrule_evaluator_image = "judge"\n',
        )
        _, printed = node.attempt("allot run --cpus 0.1 --file judged.toml --wait-for-nodes -- sleep 3")
        assert re.search(r"/allot-work.service/work/shared/evaluator-\S+ 0{16}", printed), printed

    def test_only_granted_cards_can_be_opened(self, node: Node) -> None:
        node.root.run(
            "cd /dev; umask 0; mknod nvidia0 c 195 0; mknod own c 1 5; mknod nvidia-modeset c 195 254"
        )
        node.with_flags("--gpus 2 --gpu-device 1=/dev/own")
        files = ["nvidia0", "own", "nvidia-modeset", "null"]
        until("the cards", lambda: node.alice.succeeds("allot request --gpus 2 --dry-run"))
        assert opens(node.alice, "", files) == ["[]", "nvidia-modeset", "null"]
        assert opens(node.alice, "--gpus 2", files) == ["[0,1]", *files]
        held = node.alice.run("allot request --cpus 0.1 --gpus 1 --quiet")
        # It is the first that CUDA can open, though it is the second card.
        assert opens(node.alice, "--gpus 1", files) == ["[0]", "own", "nvidia-modeset", "null"]
        assert "CUDA_VISIBLE_DEVICES=0" in node.alice.run("allot run --cpus 0.1 --gpus 1 -- allot env")
        node.alice.run(f"allot release {held}")

    @pytest.mark.long
    def test_only_granted_instances_can_be_opened(self, node: Node, nvml: bytes) -> None:
        node.root.write("/opt/nvml.so", nvml)
        node.root.write(
            "/opt/machine", "driver \ncard 0 minor=7 name=NVIDIA T4 \ncard 1 minor=4 mig=1 slots=3 \n"
        )
        node.root.run("""
            drop_ins=/etc/systemd/system/allot-agent.service.d && mkdir /dev/nvidia-caps $drop_ins
            printf '[Service]\nBindReadOnlyPaths=/opt/driver:/proc/driver\n' >$drop_ins/driver.conf
            systemctl daemon-reload
            for n in 4 7; do mknod -m 666 /dev/nvidia$n c 195 $n; done
            for n in 1 2; do
                dir=/opt/driver/nvidia/capabilities/gpu4/mig/gi$n && mkdir -p $dir/ci0
                echo "DeviceFileMinor: ${n}0" >$dir/access && echo "DeviceFileMinor: ${n}1" >$dir/ci0/access
                for m in ${n}0 ${n}1; do mknod -m 444 /dev/nvidia-caps/nvidia-cap$m c 240 $m; done
            done
            printf 'NVML_MACHINE=/opt/machine\nNVML_ROUNDS=/dev/null\n' >>/etc/allot/agent.env
        """)
        node.with_flags("--nvml-library /opt/nvml.so")
        instances = [f"nvidia-caps/nvidia-cap{it}" for it in (10, 11, 20, 21)]
        files = ["nvidia4", "nvidia7", *instances]
        until("the cards", lambda: node.alice.succeeds("allot request --gpus 1 --gpu-model T4 --dry-run"))
        assert opens(node.alice, "--gpus 1 --gpu-model T4", files) == ["[GPU-ab0-5f2c]", "nvidia7"]
        model = node.alice.json("allot nodes --json")[0]["gpus"][1]["model"]
        assert opens(node.alice, f"--gpus 1 --gpu-model {model}", files) == [
            "[MIG-cd10-77aa]",
            "nvidia4",
            *instances[:2],
        ]


@pytest.mark.long
class TestForAUserWithoutRoot(Promises):
    @pytest.fixture(scope="class")
    @classmethod
    def node(cls, installed: Cluster) -> Node:
        installed.root.run("systemctl stop allot-agent allot-work allot-broker")
        installed.alice.run("rm .config/allotment/client.toml")
        assert "no delegated cgroup" in installed.alice.run("allot agent --confine on --name other", status=1)
        node = Node(
            installed.guest,
            lambda: installed.alice.start("allot up"),
            "pkill -KILL --exact --full 'allot up'",
        )
        node.restart()
        return node

    def test_it_is_told_what_is_not_enforced(self, node: Node) -> None:
        assert "memory, cpu, processes, scratch (for alice)" in node.alice.run("allot nodes")
        log = node.alice.run("cat background.log")
        assert "does not enforce pin" in log and "does not enforce devices" in log
        assert "confine.pin" in node.alice.run("allot run --pin -- true", status=4)
        others = "allot run --cpus 0.1"
        assert "not held to its grant" in node.bob.run(f"{others} -- true 2>&1")
        assert "cannot be confined" in node.bob.run(f"{others} --confined -- true", status=125)
