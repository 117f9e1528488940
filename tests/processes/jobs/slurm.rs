//! Slurm's commands. `tests/slurm` has real clients, and `tests/differential` compares with Slurm itself.

use super::*;

struct Slurm(Site);

impl Slurm {
    async fn start(nodes: &[&str]) -> Self {
        let site = Site::start("", nodes).await;
        site.run("slurm install bin").await.exits(0).prints(&["export PATH="]);
        Self(site)
    }

    /// A line for `sh`.
    async fn run(&self, line: &str) -> Output {
        let (model, mut shell) = (self.0.command("status", ""), Command::new("sh"));
        for (name, value) in model.get_envs() {
            _ = if let Some(value) = value { shell.env(name, value) } else { shell.env_remove(name) };
        }
        shell
            .current_dir(model.get_current_dir().unwrap())
            .args(["-c", &format!("PATH=$PWD/bin:$PATH; {line}")]);
        Process::spawn(&mut shell).finish().await
    }

    async fn says(&self, line: &str) -> String {
        self.run(line).await.exits(0).stdout
    }

    async fn comes_to_say(&self, line: &str, expected: &str) {
        eventually(expected, async || (self.says(line).await == expected).then_some(())).await;
    }

    fn script(&self, text: &str) {
        self.0.broker.sandbox.write("job.sh", format!("#!/bin/bash\n{text}\n"));
    }
}

#[tokio::test]
async fn flags_win_over_variables_and_those_over_directives() {
    let slurm = Slurm::start(&["a --cpus 4 --memory 4G"]).await;
    slurm.script(
        "#SBATCH -J 'from script' --time=30 -c 3 # a comment\n\n#SBATCH --mem 1000 --comment=x -o out/%x-%3j.txt\n\
         echo $SLURM_JOB_NAME $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE ${SLURM_NTASKS-unset} $1; exit 3",
    );
    let sbatch = "SBATCH_JOB_NAME=variable SBATCH_MEM_PER_NODE=2G sbatch --wait --parsable -J flag job.sh -c";
    assert_eq!(slurm.run(sbatch).await.exits(3).stdout, "1\n");
    assert_eq!(slurm.0.file("out/flag-001.txt").await, "flag 3 2048 unset -c\n");
    slurm.0.broker.sandbox.write("login.sh", "#!/bin/bash -l\nPATH=/bin\nsrun printenv SLURM_JOB_ACCOUNT\n");
    slurm.says("sbatch -W -e none login.sh").await;
    assert_eq!(slurm.0.file("slurm-2.out").await, "default\n");
    assert_eq!(slurm.says("squeue -h").await, "");
    assert_eq!(slurm.says("squeue -h -t f -o '%i|%.3t|%l|%m|%C|%k'").await, "1|  F|30:00|2G|3|x\n");
    assert_eq!(
        slurm.says("sacct -nP -j 1 -o jobid,state,exitcode").await,
        "1|FAILED|3:0\n1.batch|FAILED|3:0\n"
    );
}

#[tokio::test]
async fn what_cannot_be_honoured_is_refused_by_name_and_advice_gets_one_warning() {
    let slurm = Slurm::start(&["a --cpus 2 --label partition=gpu --label fast=true"]).await;
    for (flags, words) in [
        ("--deadline now+1hour", "cannot honour --deadline"),
        ("-d after:1", "cannot honour after"),
        ("-d afterok:99", "Job dependency problem"),
        ("-p cpu", "invalid partition specified: cpu"),
        ("-C 'slow&fast'", "Requested node configuration is not available"),
        ("-N 2", "Requested node configuration is not available"),
        ("-L matlab:1", "matlab"),
        ("-t 1h", "Invalid --time"),
        ("--signal B:35@60", "signal"),
        ("-a 5-1", "Invalid job array"),
        ("--mem 1 --mem-per-cpu 1", "mutually exclusive"),
    ] {
        let output = slurm.run(&format!("sbatch {flags} --wrap true")).await;
        assert!(output.stderr.contains(words) && output.stdout.is_empty(), "{flags}: {}", output.stderr);
    }
    let accepted =
        slurm.run("sbatch -p gpu -C 'slow|fast' --mail-type=END --mail-user=x --wrap true").await.exits(0);
    assert_eq!((&*accepted.stdout, accepted.stderr.lines().count()), ("Submitted batch job 1\n", 1));
    assert_eq!(slurm.says("sinfo -h -o '%P %D'").await, "all* 1\ngpu 1\n");
}

#[tokio::test]
async fn an_array_is_folded_and_its_tasks_are_changed_one_by_one() {
    let slurm = Slurm::start(&["a"]).await;
    slurm.script(&format!("echo $SLURM_JOB_ID ${{SLURM_RESTART_COUNT-0}}; {HOLD}"));
    slurm
        .says(
            "sbatch -a 1-1000000%1 -t 5 --open-mode=append job.sh; sbatch -d singleton -J job.sh --wrap true",
        )
        .await;
    slurm.0.started("1_1.1").await;
    slurm.says("scancel '1_[2-9]'; scontrol update JobId=1 TimeLimit=+1").await;
    let listing = slurm.says("squeue -h -o '%i %t %l %r'").await;
    assert_eq!(
        listing,
        "1_[10-1000000%1] PD 6:00 JobArrayTaskLimit\n2 PD UNLIMITED Dependency\n1_1 R 6:00 None\n"
    );

    let id = slurm.0.file("slurm-1_1.out").await.replace(" 0\n", "");
    slurm.says("scontrol hold 1").await;
    slurm.says(&format!("scontrol requeue {id}")).await;
    slurm.comes_to_say("squeue -h -j 1_1 -o '%T %r'", "PENDING JobHeldUser\n").await;
    slurm.says("scancel '1_[10-20]'; scontrol release 1").await;
    slurm.0.started("1_1.2").await;
    assert!(slurm.0.file("slurm-1_1.out").await.ends_with(&format!("{id} 1\n")));
    slurm.says("scancel --me").await;
    slurm.comes_to_say("squeue -h", "").await;
}

#[tokio::test]
async fn no_directive_is_passed_over_in_silence() {
    let slurm = Slurm::start(&["a --cpus 1"]).await;
    slurm.script("#SBATCH\u{a0}-J pasted\n  #SBATCH -J indented\ntrue");
    slurm.run("sbatch --hold job.sh").await.exits(0).complains(&["line 3 is passed over"]);
    assert_eq!(slurm.says("squeue -h -o %j").await, "pasted\n");
}

#[tokio::test]
async fn steps_spread_over_the_nodes_and_take_turns_at_cpus_and_gpus() {
    let slurm = Slurm::start(&["a --cpus 2 --gpus 2", "b --cpus 2 --gpus 2"]).await;
    slurm.script(
        "#SBATCH -N2 --ntasks-per-node=2 --gres=gpu:2
        echo in | srun -l sh -c 'echo $SLURM_NODEID $SLURM_LOCALID $SLURM_NTASKS $(cat)' | sort
        for i in 1 2 3 4 5 6; do
            srun -Q -N1 -n1 --gres=gpu:1 sh -c 'c=$SLURMD_NODENAME$CUDA_VISIBLE_DEVICES; mkdir $c || echo twice; sleep .2; rmdir $c' &
        done; wait
        srun -n2 sh -c 'exit $((SLURM_PROCID * 7))' 2>/dev/null; echo $?
        srun -n5 true 2>/dev/null; echo $?",
    );
    slurm.says("sbatch -W job.sh").await;
    assert_eq!(
        slurm.0.file("slurm-1.out").await,
        "0: 0 0 4 in\n1: 0 1 4 in\n2: 1 0 4 in\n3: 1 1 4 in\n7\n1\n"
    );
    assert_eq!(slurm.says("srun -n3 --mem 0 printenv SLURM_PROCID | sort").await, "0\n1\n2\n");
    assert_eq!(slurm.says("salloc -N2 srun printenv SLURMD_NODENAME | sort").await, "a\nb\n");
    assert_eq!(slurm.0.run("allocations -q").await.stdout, "");
}

#[tokio::test]
async fn a_signal_goes_to_the_steps_or_the_script_and_a_preemption_warns_the_steps() {
    let slurm = Slurm::start(&["a --cpus 1"]).await;
    slurm.script(
        "trap 'echo script >>heard' USR1
        [ $SLURM_RESTART_COUNT ] && exit
        srun bash -c 'trap \"echo step >>heard\" USR1; trap \"scontrol requeue $SLURM_JOB_ID\" USR2; echo >ready; while :; do sleep .02; done 2>&-' &
        until wait; do :; done",
    );
    slurm.says("sbatch job.sh").await;
    slurm.0.file("ready").await;
    slurm.says("scancel 1 --signal USR1").await;
    assert_eq!(slurm.0.file("heard").await, "step\n");
    slurm.says("scancel -b -s SIGUSR1 1").await;
    slurm.comes_to_say("cat heard", "step\nscript\n").await;
    slurm.says("scancel -s USR2 1").await;
    assert_eq!(history(&slurm.0.ended(1).await), ["preempted", "succeeded"]);

    let step = "allot exec --signal USR2@20s sh -c 'trap \"echo saved >saved; exit\" USR2; echo >again; while :; do sleep .02; done'";
    slurm.0.submit("--preemptible --no-requeue --signal CONT@20s", step).await;
    slurm.0.file("again").await;
    slurm.0.broker.run("request --wait --priority 5").await.exits(0);
    assert_eq!(slurm.0.file("saved").await, "saved\n");
}

#[tokio::test]
async fn a_listing_fails_while_the_broker_is_away_and_no_program_is_replaced() {
    let slurm = Slurm::start(&["a"]).await;
    slurm.0.run("slurm install bin").await.exits(0);
    slurm.says("mkdir other; touch other/sinfo").await;
    slurm.0.run("slurm install other").await.exits(1).complains(&["sinfo"]);
    assert!(!slurm.0.has("other/sbatch"));
    let drain = "scontrol update NodeName=a State=DRAIN Reason='bad fan'";
    slurm.run(drain).await.exits(1).complains(&["permission denied"]);
    // The operator's is in the home directory.
    slurm.says(&format!("unset ALLOT_TOKEN; {drain}")).await;
    assert_eq!(slurm.says("sinfo -h -o '%t %E'").await, "drain bad fan\n");
    for command in ["squeue -h", "sacct -n", "sinfo -h", "scontrol show job"] {
        let output = slurm.run(&format!("unset ALLOT_TOKEN; ALLOT_BROKER=unix:$PWD/absent {command}")).await;
        assert_eq!(output.exits(1).complains(&["Unable to contact slurm controller"]).stdout, "");
    }
}

#[tokio::test]
async fn a_filter_that_matches_ended_tasks_cancels_no_others() {
    let slurm = Slurm::start(&["a"]).await;
    slurm.script(&format!("[ $SLURM_ARRAY_TASK_ID = 0 ] && exit 1; {HOLD}"));
    slurm.says("sbatch -a 0-1 job.sh").await;
    slurm.0.run("wait 1_0").await.exits(1);
    slurm.says("scancel -t FAILED 1; scancel -t all 1_0").await;
    slurm.0.release();
    assert_eq!(states(&slurm.0.ended(1).await), ["failed", "succeeded"]);
}

#[tokio::test]
async fn a_deleted_directory_is_not_taken_for_the_home() {
    let slurm = Slurm::start(&["a"]).await;
    for command in ["sbatch --wrap true", "srun true"] {
        let output = slurm.run(&format!("mkdir gone; cd gone; rmdir ../gone; ! {command}")).await;
        output.exits(0).complains(&["current directory"]);
    }
}

#[tokio::test]
async fn a_step_that_starts_while_the_broker_restarts_waits_for_it() {
    let mut slurm = Slurm::start(&["a"]).await;
    slurm.script("echo >$1; while [ -e hold ]; do sleep 0.02; done; echo >$1-asks; srun echo step >$1-says");
    // The first reaches its step through the agent, and the second through the broker.
    slurm.says("sbatch job.sh batch; timeout 100 salloc bash job.sh shell >/dev/null 2>&1 &").await;
    tokio::join!(slurm.0.file("batch"), slurm.0.file("shell"));
    slurm.0.broker.kill();
    slurm.0.release();
    tokio::join!(slurm.0.file("batch-asks"), slurm.0.file("shell-asks"));
    // By the time that a command outside a job has given up twice, the step would have too.
    for _ in 0..2 {
        slurm.run("squeue").await.exits(1);
    }
    slurm.0.broker.boot().await;
    for (id, name) in [(1, "batch-says"), (2, "shell-says")] {
        slurm.0.ended(id).await;
        assert_eq!(slurm.says(&format!("cat {name}")).await, "step\n", "{name}");
    }
}
