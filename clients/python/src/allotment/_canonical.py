"""One message for the several ways of saying a request.

A broker knows the repeat of a key by the request's encoding. So the Rust client, and with it the command
line, does the same as this, and neither may change what it sends for a request that it can already express.
"""

import getpass
import os
import re
import sys
from contextlib import suppress

from allotment import pb

if sys.platform != "win32":
    import pwd

BUILTIN = "builtin"


def login() -> str:
    """Of the process, whatever `USER` says. A container's user may have only a number."""
    if sys.platform == "win32":
        with suppress(KeyError, OSError):
            return getpass.getuser()
        return ""
    with suppress(KeyError):
        return pwd.getpwuid(os.geteuid()).pw_name
    return str(os.geteuid())


def settle(request: pb.ResourceRequest) -> None:
    """What the broker would refuse stays as it is, so that the refusal names the field that was set."""
    _total_walltime(request)
    for part in [request, *request.parts]:
        _drop_defaults(part)
    for rule in request.profiler_rules:
        _name_builtin(rule)


def _total_walltime(request: pb.ResourceRequest) -> None:
    total = request.job.walltime.per_directory_ms * max(request.directories, 1)
    if request.parts or not 0 < total < 1 << 63:
        return
    request.walltime_ms = total
    request.job.ClearField("walltime")
    if not request.job.ListFields():
        request.ClearField("job")
        request.ClearField("directories")


def _drop_defaults(request: pb.ResourceRequest) -> None:
    if not request.gpu.ListFields():
        request.ClearField("gpu")
    if request.job.HasField("gpus_per_process") and not request.job.gpus_per_process:
        request.job.ClearField("gpus_per_process")
    if request.gang.layout == pb.LAYOUT_PACK and not request.gang.processes_per_node:
        request.gang.ClearField("layout")
    if not request.gang.ListFields():
        request.ClearField("gang")


def _name_builtin(rule: pb.ProfilerRuleConfiguration) -> None:
    # The broker reads a parameter's name in any letter case, with or without `_` and `-`.
    picked = any(re.sub("[-_ ]", "", key).lower() == "ruletoinvoke" for key in rule.rule_parameters)
    if rule.rule_evaluator_image == BUILTIN and not picked:
        rule.rule_parameters["rule_to_invoke"] = rule.rule_configuration_name
