"""Every difference from Slurm that the test allows."""

from typing import NamedTuple


class Known(NamedTuple):
    command: str
    """A part of the text of each case that it covers."""
    names: str
    """Between spaces: `status`, `stdout`, `stderr`, or the names of variables or fields."""
    reason: str


SAYS_MORE = "Ours also gives the value, the cause or a remedy."
WORDING = "Both refuse, in other words."
FATAL = "We say `error` where Slurm says `fatal`."
NO_FIT = "Every job that fits no node gets one first line, and the broker's own reason on the next."
ONE_HOST = "Slurm's nodes in this test share the host name localhost. Ours go by their node names."
LABELS = "A node's labels are its features, and the agent adds some. It also measures the scratch disk."
MEMORY = "We count the memory that a job names. Slurm in this test allocates only CPUs."
INTERNAL = "Slurm's own programs talk to each other through these."

KNOWN = [
    # Variables.
    Known(
        "# variables", "SLURM_JOB_ACCOUNT", "The account of one who names none is `default`, and not `root`."
    ),
    Known("# variables", "SLURM_TOPOLOGY_ADDR SLURM_TOPOLOGY_ADDR_PATTERN", "There is no tree of switches."),
    Known("# variables", "SLURM_CONF SLURM_WORKING_CLUSTER SLURM_UMASK SLURM_LAUNCH_NODE_IPADDR", INTERNAL),
    Known("# variables", "SLURM_SRUN_COMM_HOST SLURM_SRUN_COMM_PORT SLURM_STEP_LAUNCHER_PORT", INTERNAL),
    Known("# variables", "SLURM_DISTRIBUTION", "Ranks are always in blocks."),
    Known("# variables", "SLURM_JOB_CPUS_PER_NODE_PACK_GROUP_0", "There are no heterogeneous jobs."),
    Known("srun -w n1 sh", "SLURM_NODE_ALIASES", "Ours is `(null)` even under srun alone."),
    Known("--array=2-6:2", "SLURM_JOB_ID SLURM_JOBID", "The ids of an array's tasks start at 1,000,000,000."),
    # Behaviour.
    Known("#SBATCH -J late", "stderr", "We warn of a directive that comes too late to count."),
    Known("'%C %D' -n6", "stdout", "Without --nodes, a job shows one node until it is placed."),
    Known("sbatch --version", "stdout", "Debian renames Slurm to slurm-wlm."),
    Known("-J lost", "status stdout stderr", "We refuse to depend on an unknown job. Slurm accepts it."),
    Known("-J dos", "status stdout stderr", "We accept a script with DOS line breaks."),
    Known("squeue -u nobody-at-all", "stderr", "The broker's users need not exist on this host."),
    Known("squeue -O nothing", "status stdout", "We fail, since blank lines might pass for an empty queue."),
    Known("scontrol show node n9", "stdout stderr", "Our errors go to standard error."),
    Known("scontrol show partition nowhere", "stdout stderr", "Our errors go to standard error."),
    Known("Name=renamed", "status stderr", "A job's name cannot change."),
    Known("TimeLimit=+5", "status stderr", "A limit is not extended if that would delay a waiting job."),
    Known("salloc -Q sh -c 'kill", "status", "To us a killed command has failed. Slurm exits with 0."),
    Known("-o node-%N", "stdout", ONE_HOST),
    # Listings.
    Known("show job", "Account", "An account is a tenant, which is `default` unless one is named."),
    Known("show job", "Priority", "Priorities are 0 by default, and do not count down with each job."),
    Known("show job", "TRES", MEMORY),
    Known("show node n1", "AllocMem AllocTRES", MEMORY),
    Known("show node", "CPULoad FreeMem", "We show no load, and as free the memory that is not allocated."),
    Known("show node", "NodeHostName", ONE_HOST),
    Known("show node", "AvailableFeatures ActiveFeatures TmpDisk", LABELS),
    Known("sinfo -N -l", "stdout", LABELS),
    Known("sinfo -o %.6N", "stdout", "We cut every header to its column's width. Slurm spares this one."),
    Known("sinfo -R -S E", "stdout", "A node does not record who drained it, or when."),
    Known("-nXP -o state", "stdout", "No `by UID` follows CANCELLED: Snakemake compares the whole field."),
    Known("-nPj $a -o jobid", "stdout", "We list a cancelled array's indexes even if it was always held."),
    # Messages.
    Known("-t soon", "stderr", SAYS_MORE),
    Known("=lots", "stderr", SAYS_MORE),
    Known("--signal=NOTHING", "stderr", SAYS_MORE),
    Known("--open-mode=x", "stderr", SAYS_MORE),
    Known("missing.sh", "stderr", SAYS_MORE),
    Known("--array=x", "stderr", SAYS_MORE),
    Known("--array=5-1", "stderr", SAYS_MORE),
    Known("afterok:x", "stderr", SAYS_MORE),
    Known("NodeName=n9", "stderr", SAYS_MORE),
    Known("--mem=9T", "stderr", NO_FIT),
    Known("-w n9", "stderr", NO_FIT),
    Known("-C nothing", "stderr", NO_FIT),
    Known("--gres=gpu:1", "stderr", NO_FIT),
    Known("-N 3", "stderr", NO_FIT),
    Known("-c 64", "stderr", NO_FIT),
    Known("srun -Q -n12", "stderr", NO_FIT),
    Known("--n=1", "stderr", "The possibilities are our options, in our order."),
    Known("--mem=1 --mem-per-cpu=1", "stderr", FATAL),
    Known("srun -Q --", "stderr", FATAL),
    Known("sbatch -N x", "stderr", WORDING),
    Known("--begin=soon", "stderr", WORDING),
    Known("scancel x", "stderr", WORDING),
    Known("scontrol nonsense", "stderr", WORDING),
    Known("no-such-program", "stderr", WORDING),
    Known("-n2 srun -n3", "stderr", WORDING),
    Known("-N1 srun -N2", "stderr", WORDING),
]
