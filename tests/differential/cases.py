"""The commands. Each line is a case for bash, and those of a scene share a directory and run in order.

A case that ends in `# variables` is compared variable by variable. One that ends in `# fields` is compared by
the fields that both print. Where the node would show, a case names it, since either of the two would do.
"""

HELPERS = r"""
touch ids; . ./ids
# Keeps the job's id in a variable of that name, for the rest of the scene.
submit() { id=$(sbatch --parsable "${@:2}") && echo "$1=$id" >> ids && . ./ids; }
await() { until [ "$(squeue -h -j "$1" -o %t | sort -u | xargs)" = "$2" ]; do sleep 0.1; done; }
batch() { submit last -o out "$@" && await $last "" && cat out; }
show() { squeue -h -j $last -o "$1"; scancel $last; }
held() { submit last -H "${@:2}" && show "$1"; }
script() { printf '%s\n' '#!/bin/sh' "$@" > job.sh; }
# Slurm tells its database of new jobs only every 5 s, so a case for sacct keeps its job for 6 s.
accounted() { until sacct -nXj "$1" -o jobname,state | grep -q "$2"; do sleep 0.1; done; }
VARIABLES='env | grep ^SLURM'
"""

SCENES = {
    "options": r"""
sbatch -H -J first --wrap=true; scancel -n first
sbatch -H -J first --parsable --wrap=true; scancel -n first
sbatch -H -J first -Q --wrap=true; scancel -n first
script '#SBATCH -J line' '#SBATCH -t 5' '#SBATCH -c 2' true; held '%j %l %C' job.sh
SBATCH_JOB_NAME=variable SBATCH_TIMELIMIT=7 held '%j %l %C' job.sh
SBATCH_JOB_NAME=variable held '%j %l %C' -J flag --time=1-2 -c3 job.sh
held '%j %l' < job.sh
script true; held '%j %o %Z' $PWD/job.sh
held %j < job.sh
held '%j %o' --wrap=true
script '#SBATCH --job-name="two words" --comment=x # why' true; held '%j|%k' job.sh
script true '#SBATCH -J late'; held %j job.sh
for t in 30 1:00 2:03:00 1-0 1-2:03 1-2:03:00 0 UNLIMITED; do held %l -t $t --wrap=true; done
held %l -t 1:30 --wrap=true
for m in 100 2G 2gb 1500M 2048K; do held %m --mem=$m --wrap=true; done
held '%m %C %D %c' --mem-per-cpu=100 -n2 -c2 --wrap=true
held '%C %D %c' -N2 --ntasks-per-node=2 --wrap=true
held '%C %D' -n6 --wrap=true
held '%n|%x|%P' -w n1 -x n2 -p all --wrap=true
held '%j %l' --job-n=short --time 3 --wrap true
submit last --begin=now+1hour --wrap=true; sleep 1; show '%T %r'
sbatch --version
""",
    "refusals": r"""
sbatch --nonsense
sbatch -Y
sbatch --time
sbatch --n=1 --wrap=true
sbatch -t soon --wrap=true
sbatch --mem=lots --wrap=true
sbatch --mem-per-cpu=lots --wrap=true
sbatch --mem=1 --mem-per-cpu=1 --wrap=true
sbatch -n x --wrap=true
sbatch -n 0 --wrap=true
sbatch -c 0 --wrap=true
sbatch -N x --wrap=true
sbatch -N 3 --wrap=true
sbatch -c 64 --wrap=true
sbatch --mem=9T --wrap=true
sbatch -p nowhere --wrap=true
sbatch -w n9 --wrap=true
sbatch -C nothing --wrap=true
sbatch --gres=gpu:1 --wrap=true
sbatch -L nothing --wrap=true
sbatch --reservation=nothing --wrap=true
sbatch --array=x --wrap=true
sbatch --array=5-1 --wrap=true
sbatch -H -J lost -d afterok:99999 --wrap=true && scancel -n lost
sbatch -d afterok:x --wrap=true
sbatch --begin=soon --wrap=true
sbatch --signal=NOTHING --wrap=true
sbatch --open-mode=x --wrap=true
sbatch missing.sh
sbatch < /dev/null
echo true | sbatch
printf '#!/bin/sh\r\ntrue\r\n' | sbatch -H -J dos; status=$?; scancel -n dos; exit $status
script '#SBATCH --nonsense' true; sbatch job.sh
script '#SBATCH stray' true; sbatch job.sh
sbatch --wrap=true job.sh
squeue --nonsense
squeue -j 99999
squeue -j x
squeue -t nothing
squeue -u nobody-at-all
squeue -p nowhere
squeue -O nothing
scancel
scancel 99999
scancel x
scancel -s NOTHING 1
sinfo -p nowhere
sinfo -t nothing
scontrol show job 99999
scontrol show node n9
scontrol show partition nowhere
scontrol hold 99999
scontrol release 99999
scontrol requeue 99999
scontrol update JobId=99999 TimeLimit=5
scontrol update NodeName=n9 State=DRAIN Reason=x
scontrol update NodeName=n1 State=DRAIN
scontrol nonsense
sacct -o nothing
srun -Q --
srun --nonsense true
srun -t soon true
srun -p nowhere true
srun -N 3 true
salloc -p nowhere true
""",
    "scripts": r"""
batch -w n1 --wrap="$VARIABLES" # variables
batch -N2 -n4 -c2 --mem=100 -J name -t 5 --wrap="$VARIABLES" # variables
batch -N2 --ntasks-per-node=2 --mem-per-cpu=10 --wrap="$VARIABLES" # variables
batch -w n1 --array=2-6:2 --wrap="[ \$SLURM_ARRAY_TASK_ID != 2 ] || $VARIABLES > 2"; cat 2 # variables
batch -w n1 -n4 --wrap="srun sh -c '[ \$SLURM_PROCID != 3 ] || $VARIABLES'" # variables
script 'echo "$#: $1, $2"; echo error >&2; cat; basename $PWD'; mkdir sub; batch job.sh a 'b c'
A=1 B=2 batch --export=A,C=3 --wrap='echo $A-$B-$C'
A=1 batch --export=ALL,C=3 --wrap='echo $A-$C'
A=1 batch --export=NONE --wrap='echo $A-$SLURM_EXPORT_ENV'
echo old > out; echo input > in; batch --open-mode=append -i in --wrap=cat
submit a -D sub --wrap='pwd'; await $a ""; tail -v sub/*
submit a -w n1 -J x -o f-%x-%j-%u-%5j-%%.out -e f-%A-%a-%n-%t.err --wrap=true; await $a ""; ls f-*
submit a --array=1,3 --wrap='echo $SLURM_ARRAY_TASK_ID'; await $a ""; tail -v slurm-*
submit a -w n1 -o node-%N --wrap=true; await $a ""; ls node-*
sbatch --wait --wrap='exit 3'
sbatch --wait --parsable --wrap='kill -9 $$'
submit a --wrap='sleep 1; echo a > order'; batch -d afterok:$a --wrap='cat order'
submit a --wrap='sleep 6; false'; batch -d afternotok:$a --wrap='echo ran'
accounted $a 'wrap.*FAILED'; sacct -j $a -o jobid,jobname,partition,alloccpus,state,exitcode
sacct -j $a -XP -o jobid,state,exitcode,nnodes,timelimit,user
sacct -j $a -bnp
squeue -j $a -t all -o '%i %T %r'
""",
    "queue": r"""
squeue
submit run -J run -N2 -n2 -t 10 --mem=100 --wrap='sleep 300'; await $run R
submit big -J big -N2 -n8 --wrap=true; submit hold -H -J a-long-name --wrap=true; sleep 1.5
submit after -J after -d afterok:$run --wrap=true
submit array -d afterok:$run -J array -a 1-5%2 --wrap=true; sleep 1.5
squeue
squeue -l
squeue --me -h
squeue -u root -t PD -o %i
squeue -t running,CD -o '%i %T'
squeue -j $run,$hold
squeue -j ${array}_2 -o '%i %F %K'
squeue -r -n array
squeue -w n2 -o %i
squeue -S -i -o %i
squeue -S j -o %j
squeue -S t,-j -o '%t %j'
squeue -o '%.10i|%10j|%.3t|%D|%C|%l|%m|%N|%R|%E|%u|%P|%F|%K'
squeue -j $run -o '%A %b %c %d %e %f %g %G %h %k %n %o %S %U %v %V %w %W %x %Y %Z'
squeue -O jobid,name:8,state:.10,numnodes,numcpus,timelimit,reason -j $run,$hold
squeue -O 'jobarrayid:12|,username:6|,partition:4,nodelist,numtasks' -j $run,$array
sinfo
sinfo -o '%N %C %T'
scontrol show job $run # fields
scontrol show job $hold # fields
scontrol -o show job $array # fields
scontrol show node n1 # fields
scontrol update JobId=$hold TimeLimit=1:00:00; squeue -h -j $hold -o %l
scontrol update JobId=$hold Name=renamed
scontrol update JobId=$run TimeLimit=+5
scontrol hold $big; squeue -h -j $big -o %T
scontrol update JobId=$run TimeLimit=20; squeue -h -j $run -o %l
scontrol release $hold; await $hold ""; squeue -h -t all -j $hold -o %T
scontrol hold $hold
scancel ${array}_2 "${array}_[4-5]"; squeue -h -r -j $array -o %i
scancel $array; accounted $array CANCELLED; squeue -h -j $array
scancel -n big; scancel -t PD; squeue -o %j
scancel $run; await $run ""; squeue -t all -j $run -o '%T %N %R'
accounted $run CANCELLED; sleep 1.5; sacct -j $run -P -o jobid,exitcode
sacct -j $run -nXP -o nodelist
sacct -j $run -nXP -o state
scancel $run
submit a -H -a 1-5%2 --wrap=true; sleep 6; scancel $a; accounted $a CANCELLED; sacct -nPj $a -o jobid
submit a --wrap='sleep 300'; await $a R; scontrol requeue $a; sleep 1
scontrol show job $a | grep -o 'Restarts=.'
scancel $a; await $a ""
script 'trap "echo got; exit" USR1; touch up; while :; do sleep 0.1; done'; submit a -o out job.sh
until [ -e up ]; do sleep 0.1; done; scancel -b -s USR1 $a; await $a ""; cat out
""",
    "nodes": r"""
sinfo
sinfo -l
sinfo -N
sinfo -N -l
sinfo -Nl | cut -c1-60
sinfo -s
sinfo -R
sinfo -h -o %P
sinfo -o '%P %a %l %D %t %N %c %m %G %F %C %z'
sinfo -N -o '%.9N|%8T|%.4c' -S -N
sinfo -o %.6N
sinfo -O partition,nodelist:10,cpus:.6,memory,statelong
sinfo -n n2 -t idle
scontrol show node n2 # fields
scontrol show partition all # fields
scontrol update NodeName=n2 State=DRAIN Reason='bad disk'; sinfo
sinfo -R -o '%E|%N'
sinfo -R -S E
sinfo -s
sinfo -N -o '%N %T %E %C'
scontrol show node n2 | grep -o 'State=[A-Z+]*'
scontrol update NodeName=n2 State=RESUME; until [ $(sinfo -hn n2 -o %t) = idle ]; do sleep 0.1; done; sinfo
scontrol show hostnames 'n[01-03,7],login'
salloc -Q -N2 scontrol show hostname | sort
scontrol show hostlist n1,n2,n3,n5
scontrol show hostlistsorted n3,n1,n2
""",
    "steps": r"""
srun -w n1 sh -c "$VARIABLES" # variables
salloc -N2 -n8 sh -c "$VARIABLES" # variables
salloc -n2 -w n2 srun -n1 sh -c "$VARIABLES" # variables
salloc -N2 --ntasks-per-node=2 srun sh -c "[ \$SLURM_PROCID != 3 ] || $VARIABLES" # variables
srun -Q -n3 -l printenv SLURM_PROCID | sort
srun -Q -N2 -l printenv SLURM_NODEID | sort
srun -Q -N2 --ntasks-per-node=2 sh -c 'echo $SLURM_PROCID $SLURM_NODEID $SLURM_LOCALID' | sort
srun -Q -n12 true
echo input | srun -Q cat
echo input | srun -Q -n2 cat
srun -Q -w n1 sh -c 'exit 3'
srun -Q -w n1 -n2 sh -c 'exit $((SLURM_PROCID * 5))'
srun -Q -w n1 sh -c 'kill -9 $$'
srun -Q -w n1 no-such-program
srun -Q -n2 -o out-%t printenv SLURM_PROCID; tail out-*
srun -Q -N2 -n1 true
salloc -Q sh -c 'exit 4'
salloc -Q sh -c 'kill -9 $$'
salloc -Q no-such-program
salloc true 2>&1 | grep -E 'Granted|Relinquishing'
salloc -Q -n2 srun -l printenv SLURM_NTASKS | sort
salloc -Q -n2 srun -n3 true
salloc -Q -N1 srun -N2 true
salloc -Q -n2 sh -c 'srun -n1 printenv SLURM_STEP_ID; srun -n1 printenv SLURM_STEP_ID'
""",
}
