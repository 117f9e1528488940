"""Jobs under the shipped unit: as their users, in their cgroups, through restarts and a reboot."""

from collections.abc import Iterator
from typing import Any

import pytest
from cluster import Cluster, manual
from guest import User, until

SPIN = "sh -c 'echo >>started; while [ ! -e go ]; do sleep 1; done; cat /proc/self/cgroup'"


@pytest.fixture(scope="module")
def bob(installed: Cluster) -> Iterator[User]:
    root, bob = installed.root, installed.bob
    root.run(manual("docs/jobs/nodes.md", "enable --now allot-job-agent"))
    made = root.json("allot token create bob-jobs --role launcher --user bob --json")
    bob.run(f"allot login --broker head:7411 {made['secret']}")
    until("a node that runs jobs", lambda: bob.succeeds("allot submit --dry-run -- true"))
    yield bob
    bob.run("rm .config/allotment/client.toml")
    root.run("systemctl disable --now allot-job-agent && systemctl enable --now allot-agent")
    until("the other agent", lambda: installed.alice.succeeds("allot run --cpus 0.1 -- true"))


def history(user: User, job: str) -> list[dict[str, Any]]:
    user.attempt(f"allot wait {job}")
    return [it["ending"] for it in user.json(f"allot jobs {job} --json")["tasks"][0]["history"]]


def test_a_task_and_its_steps_run_as_their_user_in_the_allocations_cgroup(bob: User) -> None:
    bob.write("steps.sh", "cat /proc/self/cgroup; allot exec -- sh -c 'id -un; cat /proc/self/cgroup'")
    job = bob.run("allot submit --quiet --cpus 0.2 --memory 200M steps.sh")
    bob.run(f"allot wait {job}")
    held = bob.json(f"allot jobs {job} --json")["tasks"][0]["history"][0]["allocation_id"]
    own, user, of_step = bob.run(f"allot logs {job}").split()
    assert user == "bob" and own != of_step and all(f"/work/{held}/run-" in it for it in (own, of_step))


def test_a_task_past_its_memory_is_out_of_memory(bob: User) -> None:
    hog = "head -c 200M /dev/zero | tail >/dev/null; true"
    [ending] = history(bob, bob.run(f"allot submit --quiet --cpus 0.2 --memory 50M -- sh -c '{hog}'"))
    assert ending["state"] == "out_of_memory" and "granted 50 MiB" in ending["reason"]
    # The kernel lets a process that it is killing go a few pages over.
    assert 40 << 20 < ending["peak_memory_bytes"] <= 51 << 20


def test_a_task_outlasts_a_restart_of_its_agent(bob: User, installed: Cluster) -> None:
    job = bob.run(f"rm -f started go; allot submit --quiet --cpus 0.2 -- {SPIN}")
    until("the task", lambda: bob.succeeds("test -e started"))
    installed.root.run("systemctl restart allot-job-agent")
    bob.run("touch go")
    assert [it["state"] for it in history(bob, job)] == ["succeeded"]
    assert "/allot-work.service/" in bob.run(f"allot logs {job}")


@pytest.mark.long
@pytest.mark.parametrize("way", ["reboot", "cut_power"])
def test_a_task_runs_again_after_its_node_has_gone_down(bob: User, installed: Cluster, way: str) -> None:
    job = bob.run(f"rm -f started go; allot submit --quiet --cpus 0.2 -- {SPIN}")
    until("the task", lambda: bob.succeeds("test -e started"))
    installed.root.run("sync")
    getattr(installed.guest, way)()
    bob.run("touch go")
    until("the broker", lambda: bob.succeeds("allot status"))
    assert [it["state"] for it in history(bob, job)] == ["node_failed", "succeeded"]
