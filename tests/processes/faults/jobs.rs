//! Real jobs, whose tasks write down that they ran.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use allotment_simulation::{Answer, Call, Run, SECRET};
use allotment_tests::pb::job_service_client::JobServiceClient;
use allotment_tests::{Rpc, pb};
use tonic::Status;

/// A task writes a line as it starts, and another before it exits. One in five fails.
pub fn command(diary: &Path) -> Vec<String> {
    let script = format!(
        "PATH=/usr/bin:/bin; user=$(id -un) || exit; code=$(($$ % 5 ? 0 : 3))
        say() {{ now=$(date +%s%3N) || exit; echo $ALLOT_ALLOCATION $$ $ALLOT_NODE $user $ALLOT_JOB \
            ${{ALLOT_TASK_INDEX:-0}} $ALLOT_ATTEMPT $0 $SECRET $now $1 >>{}; }}
        say started; sleep 0.$(($$ % 3)); say $code; exit $code",
        diary.display()
    );
    vec!["/bin/sh".into(), "-c".into(), script]
}

pub fn runs(diary: &Path) -> Vec<Run> {
    let (text, mut runs) = (fs::read_to_string(diary).unwrap_or_default(), BTreeMap::new());
    for line in text.lines() {
        let words: Vec<_> = line.split(' ').collect();
        let [allocation, pid, node, user, job, index, attempt, argument, variable, time, news] = words[..]
        else {
            panic!("a task wrote {line:?}");
        };
        let time = time.parse().unwrap();
        let run = runs.entry((allocation, pid)).or_insert(Run {
            allocation_id: allocation.into(),
            node: node.into(),
            user: user.into(),
            job: job.parse().unwrap(),
            index: index.parse().unwrap(),
            attempt: attempt.parse().unwrap(),
            secrets: [argument.into(), variable.into()],
            started: time,
            last_alive: time,
            exit_code: None,
            is_exact: false,
        });
        (run.last_alive, run.exit_code) = (time, news.parse().ok());
    }
    runs.into_values().collect()
}

/// `/proc` shows only this test's processes.
pub fn is_any_task_left() -> bool {
    let mut commands =
        fs::read_dir("/proc").unwrap().filter_map(|it| fs::read(it.ok()?.path().join("cmdline")).ok());
    commands.any(|command| String::from_utf8_lossy(&command).contains(SECRET))
}

pub async fn perform(rpc: &Rpc, call: Call) -> Result<Answer, Status> {
    let mut client = JobServiceClient::new(rpc.channel());
    let shown = |job: Option<pb::Job>, tasks| Answer::Job(Box::new(job.unwrap()), tasks);
    Ok(match call {
        Call::Submit(submission) => match client.submit(*submission).await?.into_inner().result {
            Some(pb::submit_response::Result::Job(job)) => shown(Some(job), Vec::new()),
            _ => Answer::NeverFits,
        },
        Call::ChangeJob(change) => shown(client.change_job(change).await?.into_inner().job, Vec::new()),
        Call::GetJob(id) => {
            let response = client.get_job(pb::GetJobRequest { id, ..Default::default() }).await?.into_inner();
            shown(response.job, response.tasks)
        }
        _ => {
            let request = pb::ListJobsRequest { all: true, ..Default::default() };
            let page = client.list_jobs(request).await?.into_inner();
            assert_eq!(page.next_page_token, "", "the auditor needs all jobs as of one moment");
            Answer::Jobs(page.jobs)
        }
    })
}
