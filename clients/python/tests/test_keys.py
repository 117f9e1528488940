"""A key of the command line gives the same allocation through the library, in any spelling."""

import json
import shlex

import allotment
from allotment import pb
from harness import GIB, allot, node

NAP = {
    "rule_configuration_name": "nap",
    "rule_parameters": {"rule_to_invoke": "IdleAllocation", "patience": 9},
}
PATIENT = {"rule_configuration_name": "IdleAllocation", "rule_parameters": {"patience": 9}}
CHOICE = {
    "selector": "rack=a",
    "tags": {"run": "7"},
    "pools": {"matlab": 1},
    "gpus": 1,
    "gpu_models": ["A100", "H100"],
    "preferred_nodes": ["b", "a"],
}
PARTS = {"within": "rack", "parts": [{"cpus": 2}, {"processes": 2, "gpus_per_process": 0}]}
HOURLY = {"walltime": {"per_directory": "1h"}, "directories": 3}

WORKFLOW = """
[[action]]
name = "fit"
resources = { processes.per_directory = 1, walltime.per_directory = "00:30:00" }
"""
FIT = {"processes_per_directory": 1, "directories": 2}
POOL = {"pools": {"matlab": 1}}

# Flags or the content of a request file, and the keywords that say the same.
REQUESTS = [
    ("", {}),
    ("--user ada --tenant lab --priority -1", {"user": "ada", "tenant": "lab", "priority": -1}),
    ("--cpus 500m-2 --memory 1.5G", {"cpus": (0.5, 2), "memory": "1.5G"}),
    ("--cpus 2-2 --scratch 0 --bandwidth 0", {"cpus": "2-2", "scratch": 0, "bandwidth": 0}),
    ("--gpus 0", {"gpus": 0, "gpu_models": []}),
    ("--gpus 1 --gpu-memory 1G", {"gpus": 1, "gpu_memory": GIB}),
    ("--gpus 1 --gpu-model 'H100, A100'", {"gpus": 1, "gpu_models": "H100, A100"}),
    ("--gpus 0.25", {"gpus": 0.25}),
    ("--gpu-shares 1", {"gpu_shares": 1}),
    ("--resource fpga=1 --pool matlab=1", {"resources": {"fpga": 1}, "pools": {"matlab": 1}}),
    ("--select rack=a --min-performance 0.5", {"selector": "rack=a", "min_performance": 0.5}),
    ("--node a --node b", {"selector": 'name in ("a", "b")'}),
    ("--ttl 1m --walltime 1.5h --preemptible", {"walltime": 5400, "preemptible": True}),
    ("--processes 2", {"processes": 2, "layout": "pack"}),
    ("--processes 2 --spread --within rack", {"processes": 2, "layout": "spread", "within": "rack"}),
    ("--processes 2 --processes-per-node 1", {"processes": 2, "processes_per_node": 1}),
    ("--threads-per-process 2 --memory-per-cpu 1.5M", {"threads_per_process": 2, "memory_per_cpu": "1.5M"}),
    ("--gpus-per-process 1 --memory-per-gpu 1G", {"gpus_per_process": 1, "memory_per_gpu": "1G"}),
    ("--gpus-per-process 0", {"gpus_per_process": 0}),
    ("--rule OverUse", {"profiler_rules": ["OverUse"]}),
    ("--rule IdleAllocation:patience=9", {"profiler_rules": [PATIENT]}),
    ("--rule nap:rule_to_invoke=IdleAllocation,patience=9", {"profiler_rules": [NAP]}),
    ("--rule IdleAllocation:patience=9", {"profiler_rules": "IdleAllocation: patience = 9,"}),
    ({"profiler_rules": ["OverUse", PATIENT, NAP]}, {"profiler_rules": ["OverUse", PATIENT, NAP]}),
    (CHOICE, CHOICE),
    (PARTS, PARTS),
    (HOURLY, {"walltime_per_directory": "1h", "directories": 3}),
    (
        {**HOURLY, "processes": {"per_directory": 1}},
        {"walltime_per_directory": "1h", "directories": 3, "processes_per_directory": 1},
    ),
    ("--workflow workflow.toml --directories 2", {**FIT, "walltime_per_directory": "30m"}),
    ("--workflow workflow.toml --directories 2", {"processes": 2, "walltime": "1h"}),
    ("--node a", {"selector": "name=a"}),
    ("--node a --node b --select rack=a", {"selector": "(name=b or name=a) and rack in (a)"}),
    ("--cpus 1", {}),
    ("--tenant default", {}),
    ("", {"cpus": 1, "tenant": "default", "priority": 0, "processes": 1}),
    ("--gpus 0.25 --gpu-model A100,H100", {"gpus": 0.25, "gpu_models": ["h100", "a100"]}),
    ("--memory-per-cpu 1M", {"memory_per_cpu": "1M", "gpus_per_process": 0}),
    ("--rule OverUse", {"profiler_rules": ["overuse"]}),
    ("--rule idleallocation:patience=9 --rule OverUse", {"profiler_rules": ["OVERUSE", PATIENT]}),
    ("--rule IdleAllocation:patience=9", {"profiler_rules": "IdleAllocation:Patience=9"}),
    # None of these is a job.
    ("--pool matlab=1", {**POOL, "layout": "pack"}),
    ({**POOL, **HOURLY}, {**POOL, "walltime_per_directory": "1h", "directories": 3}),
    (PARTS, {**PARTS, "layout": "pack"}),
]
# Flags, and keywords that come close.
UNLIKE = [
    ("", {"cpus": 2}),
    ("", {"user": "someone-else"}),
    ("--node a", {"selector": "name=b"}),
    ("--gpus 0.25", {"gpus": 0.25, "cpus": 1}),
    ("--workflow workflow.toml --directories 2", {**FIT, "walltime": "30m"}),
    ("--rule IdleAllocation:patience=9", {"profiler_rules": "IdleAllocation:patience=8"}),
]


def test_the_library_repeats_the_keyed_requests_of_the_command_line(broker, tmp_path, monkeypatch):
    for variable in ["USER", "LOGNAME"]:
        monkeypatch.setenv(variable, "someone-else")
    sharing = pb.GpuSharingConfig(
        gpu_sharing_strategy=pb.GPU_SHARING_STRATEGY_MPS, max_shared_clients_per_gpu=4
    )
    rich = {"cpu_cores": 64, "labels": {"rack": "a"}, "resources": {"fpga": 1}, "gpu_sharing": sharing}

    def cards(name):
        return [pb.GpuDevice(id=f"GPU-{name}{nth}", model="A100", memory_bytes=40 * GIB) for nth in range(4)]

    with allotment.Client() as client:
        client.heartbeats(*(node(name, gpus=cards(name), **rich) for name in "ab"))
        client.set_pool("matlab", 2)
        (tmp_path / "workflow.toml").write_text(WORKFLOW)
        for nth, (said, keywords) in enumerate(REQUESTS + UNLIKE):
            if isinstance(said, dict):
                (tmp_path / "request.json").write_text(json.dumps(said))
            flags = shlex.split(said) if isinstance(said, str) else ["--file", "request.json"]
            first = json.loads(allot("request", "--json", "--key", f"k{nth}", *flags))["allocation"]
            try:
                repeated = client.request(key=f"k{nth}", **keywords).id
            except allotment.KeyConflict:
                repeated = None
            assert repeated == (first["id"] if nth < len(REQUESTS) else None), (said, keywords)
            client.release(first["id"])
