//! Real agents, and launchers, a submitter and watchers whose every call and event is recorded.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use allotment_client::{Brokers, Client, Update, Watch};
use allotment_simulation::{
    Answer, Call, History, Launcher, Ms, NODES, Rules, Submitter, audit, clear_the_way, node_name,
};
use allotment_tests::*;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tonic::{Code, Status};

use super::jobs;

/// Few enough events that a long run takes snapshots and trims, and enough that no watcher falls behind them.
pub const FLAGS: &str = "--suspect-after 3s --lost-after 6s --wait-grace 2s --notice 200ms --keep-events 10000 \
                         --max-allocations 24 --max-waiting 6";
const RULES: Rules =
    Rules { suspect_after: 3000, wait_grace: 2000, review_within: 1000, max_allocations: 24, max_waiting: 6 };
const LAUNCHERS: usize = 6;
const WATCHERS: usize = 2;
/// The file in which tasks write down that they ran.
const DIARY: &str = "diary";

pub fn now() -> Ms {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as Ms
}

pub async fn pause(ms: std::ops::Range<u64>) {
    sleep(Duration::from_millis(rand::random_range(ms))).await;
}

#[derive(Default)]
struct Record {
    history: Mutex<History>,
    /// When the last call that was granted anything was sent.
    granted: watch::Sender<Ms>,
    is_over: AtomicBool,
}

pub struct Load {
    record: Arc<Record>,
    brokers: Brokers,
    join_token: Option<String>,
    launchers: JoinSet<()>,
    watchers: JoinSet<()>,
    agents: Vec<Process>,
    sandbox: Sandbox,
}

impl Load {
    /// At `knowing_users`, the same brokers can tell which Unix user is calling.
    pub fn start(brokers: Brokers, knowing_users: Brokers, join_token: Option<String>) -> Self {
        let (record, mut launchers, mut watchers) =
            (Arc::<Record>::default(), JoinSet::new(), JoinSet::new());
        for number in 0..LAUNCHERS {
            launchers.spawn(launch(record.clone(), brokers.clone(), number));
        }
        let sandbox = Sandbox::default();
        let submitter = Submitter::new(rand::random(), "root", jobs::command(&sandbox.path(DIARY)));
        launchers.spawn(submit(record.clone(), knowing_users, submitter));
        for _ in 0..WATCHERS {
            let client = Client::builder(brokers.clone()).first_contact_timeout(Duration::MAX);
            watchers.spawn(follow(record.clone(), client.build(), 1, true));
        }
        let mut load = Self { record, brokers, join_token, launchers, watchers, agents: Vec::new(), sandbox };
        load.agents = (0..NODES).map(|number| load.agent(number)).collect();
        load
    }

    fn agent(&self, number: usize) -> Process {
        let (name, brokers) = (node_name(number), &self.brokers);
        let gpus = ["--gpus 2 --gpu-sharing time-sharing --max-clients-per-gpu 3", "--gpus 1", "--gpus 0"]
            [number % 3];
        // One refuses root's jobs, and one all jobs.
        let jobs = ["--run-jobs", ""].get(number).unwrap_or(&"--run-jobs --allow-root-jobs");
        let mut command = self.sandbox.command(&format!(
            "agent --name {name} --state-dir {name} --cpus {} --memory 8G {gpus} {jobs} --no-sampling --broker {brokers}",
            6 + number
        ));
        Process::spawn(command.envs(self.join_token.iter().map(|token| ("ALLOT_JOIN_TOKEN", token))))
    }

    pub fn kill_an_agent(&mut self) {
        let number = rand::random_range(0..NODES);
        drop(self.agents.remove(number));
        self.agents.insert(number, self.agent(number));
    }

    pub fn history(&self) -> MutexGuard<'_, History> {
        self.record.history.lock().unwrap()
    }

    /// Until a call that is sent after this one is granted.
    pub async fn progress(&self) {
        let (since, mut granted) = (now(), self.record.granted.subscribe());
        soon("a grant", granted.wait_for(|&sent| sent > since)).await.unwrap();
    }

    pub fn last_grant_was_sent(&self) -> Ms {
        *self.record.granted.borrow()
    }

    /// Of whichever broker answers.
    async fn call(&self, call: Call) -> Answer {
        let exchange = self.history().send(now(), call.clone());
        let try_each = async || {
            for broker in self.brokers.each() {
                if let Ok(answer) = perform(&Rpc::over(broker), call.clone()).await {
                    return Some(answer);
                }
            }
            None
        };
        let answer = eventually("an answer", try_each).await;
        self.history().answer(exchange, now(), answer.clone());
        answer
    }

    /// Clears the way until every job has ended, and then looks at each.
    async fn finish_jobs(&self) {
        let all_ended = async || {
            let (ledger, jobs) = (self.call(Call::List).await, self.call(Call::ListJobs).await);
            for call in [&ledger, &jobs].into_iter().flat_map(clear_the_way) {
                self.call(call).await;
            }
            pause(50..51).await;
            let Answer::Jobs(jobs) = jobs else { panic!("{jobs:?}") };
            jobs.iter().all(|job| job.ended_unix_ms.is_some()).then_some(jobs)
        };
        for job in eventually("every job to end", all_ended).await {
            self.call(Call::GetJob(job.id)).await;
        }
        assert!(!jobs::is_any_task_left(), "a task has outlived its job");
        self.history().runs = jobs::runs(&self.sandbox.path(DIARY));
    }

    /// Reads the ledger and its kept events once more, and audits everything.
    pub async fn finish(mut self, faults: &str) {
        self.progress().await;
        self.record.is_over.store(true, Relaxed);
        std::mem::take(&mut self.launchers).join_all().await;
        self.finish_jobs().await;
        self.call(Call::List).await;
        let client = Client::new(self.brokers.clone());
        let status = client.status().await.unwrap();
        eventually("the watchers", async || (self.history().last_seq() >= status.seq).then_some(())).await;
        assert!(self.watchers.try_join_next().is_none(), "a watcher has failed");
        // Clear of what is about to be trimmed.
        let oldest = if status.oldest_seq > 1 { status.oldest_seq + 1000 } else { 1 };
        follow(self.record.clone(), client, oldest, false).await;
        assert!(self.agents.iter_mut().all(Process::is_running));

        let history = self.history();
        let judged = audit(&history, &RULES).unwrap_or_else(|violation| panic!("{violation}"));
        let sum = |prefix: &str| {
            judged.iter().filter(|(kind, _)| kind.starts_with(prefix)).map(|(_, n)| n).sum::<u64>()
        };
        let (events, grants, answers, unanswered) =
            (history.last_seq(), sum("granted"), sum("answered"), sum("unanswered"));
        let (bookings, jobs, runs) = (sum("Booked"), sum("JobSubmitted"), history.runs.len());
        // The shortest runs have only a few dozen calls.
        assert!(bookings > 0 || answers < 1000, "nothing was booked: {judged:?}");
        assert!(runs > 0 || answers < 2000, "no task ran: {judged:?}");
        println!(
            "Audited {faults}: {events} events, {grants} grants, {bookings} bookings, {jobs} jobs, {runs} runs of tasks, \
             {answers} answers, {unanswered} calls unanswered"
        );
    }
}

fn connect(brokers: &Brokers, turn: usize) -> Rpc {
    Rpc::over(brokers.each().nth(turn % brokers.each().count()).unwrap())
}

async fn follow(record: Arc<Record>, client: Client, mut cursor: u64, follows: bool) {
    let mut watcher = client.watch(Watch::new().from_seq(cursor).follow(follows)).await.unwrap();
    while let Some(Update::Event(event)) = watcher.next().await.unwrap() {
        record.history.lock().unwrap().see(&mut cursor, now(), event);
    }
}

/// It makes each attempt itself, so that all are recorded.
async fn launch(record: Arc<Record>, brokers: Brokers, mut turn: usize) {
    let mut launcher = Launcher::new(rand::random(), format!("l{turn}"), turn.is_multiple_of(2));
    // One sits out any pause, and so hears whatever a deposed leader has to say.
    let patience = Duration::from_secs(if turn == 0 { 15 } else { 1 });
    let (mut call, mut rpc) = (launcher.next_call(now()), connect(&brokers, turn));
    while !record.is_over.load(Relaxed) {
        let sent = now();
        let exchange = record.history.lock().unwrap().send(sent, call.clone());
        let Ok(Ok(answer)) = timeout(patience, perform(&rpc, call.clone())).await else {
            turn += 1;
            rpc = connect(&brokers, turn);
            pause(10..60).await;
            continue;
        };
        if let (Call::Ask(_), Answer::Decided(response)) = (&call, &answer)
            && matches!(response.result, Some(pb::request_resources_response::Result::Allocation(_)))
            && !response.repeated
        {
            record.granted.send_modify(|last| *last = sent.max(*last));
        }
        launcher.learn(&call, &answer);
        record.history.lock().unwrap().answer(exchange, now(), answer);
        call = launcher.next_call(now());
        // As a new client would, which may meet a leader that has been deposed.
        if rand::random_ratio(1, 100) {
            turn += 1;
            rpc = connect(&brokers, turn);
        }
        pause(0..20).await;
    }
}

async fn submit(record: Arc<Record>, brokers: Brokers, mut submitter: Submitter) {
    let (mut call, mut turn) = (submitter.next_call(), 0);
    while !record.is_over.load(Relaxed) {
        let exchange = record.history.lock().unwrap().send(now(), call.clone());
        let rpc = connect(&brokers, turn);
        if let Ok(Ok(answer)) = timeout(Duration::from_secs(1), perform(&rpc, call.clone())).await {
            submitter.learn(&call, &answer);
            record.history.lock().unwrap().answer(exchange, now(), answer);
            call = submitter.next_call();
        } else {
            turn += 1;
        }
        // However long the run, its jobs then fit one page of a listing.
        pause(10..150 + 8 * super::kills() as u64).await;
    }
}

async fn perform(rpc: &Rpc, call: Call) -> Result<Answer, Status> {
    let (mut launcher, mut operator) = (rpc.launcher(), rpc.operator());
    let decided = |response: tonic::Response<_>| Answer::Decided(Box::new(response.into_inner()));
    let answer = match call {
        Call::Ask(ask) => launcher.request_resources(*ask).await.map(decided),
        Call::Collect(id) => {
            let collected = launcher.collect(pb::CollectRequest { id }).await;
            collected.map(|response| decided(response.map(|it| it.answer.unwrap())))
        }
        Call::Cancel(id) => launcher.cancel(pb::CancelRequest { id }).await.map(done),
        Call::Release(id) => {
            launcher.release(pb::ReleaseRequest { id, ..Default::default() }).await.map(done)
        }
        Call::Renew(id) => {
            let renewed = launcher.renew(pb::RenewRequest { ids: vec![id], ttl_ms: None }).await;
            renewed.map(|response| Answer::Renewed(response.into_inner().renewals.remove(0)))
        }
        Call::Resize(resize) => {
            launcher.resize(*resize).await.map(|it| Answer::Resized(Box::new(it.into_inner())))
        }
        Call::Revoke { id, force } => {
            operator.revoke(pb::RevokeRequest { id, reason: "a test".into(), force }).await.map(done)
        }
        Call::Drain { node, drained: true } => {
            operator.drain(pb::DrainRequest { node, reason: "a test".into() }).await.map(done)
        }
        Call::Drain { node, drained: false } => operator.undrain(pb::UndrainRequest { node }).await.map(done),
        Call::SetPool(pool) => operator.set_pool(pool).await.map(done),
        Call::SetQuota(quota) => operator.set_quota(*quota).await.map(done),
        Call::Book(book) => launcher.book(*book).await.map(|it| Answer::Booked(Box::new(it.into_inner()))),
        Call::Unbook(name) => launcher.unbook(pb::UnbookRequest { name }).await.map(done),
        Call::ScheduleDrain(drain) => {
            operator.schedule_drain(drain).await.map(|it| Answer::of_drain(it.into_inner().drain.unwrap()))
        }
        Call::Usage { by_user } => {
            let usage = operator.get_usage(pb::GetUsageRequest { by_user, ..Default::default() }).await;
            usage.map(|it| Answer::Usage(it.into_inner().records))
        }
        Call::List => list(rpc).await.map(|whole| Answer::Listed(Box::new(whole))),
        Call::Submit(_) | Call::ChangeJob(_) | Call::GetJob(_) | Call::ListJobs => {
            jobs::perform(rpc, call).await
        }
        Call::Beat(_) => unreachable!("the agents are real"),
    };
    answer.or_else(|status| match (status.code(), allotment_api::error_reason(&status)) {
        (Code::Unavailable, _) | (_, pb::ErrorReason::Unspecified) => Err(status),
        (_, reason) => Ok(Answer::Refused(reason)),
    })
}

fn done<T>(_: T) -> Answer {
    Answer::Done
}

/// The parts of a snapshot, as one.
pub async fn list(rpc: &Rpc) -> Result<pb::SnapshotPart, Status> {
    let request = pb::WatchRequest { snapshot: true, no_follow: true, ..Default::default() };
    let (mut responses, mut whole) =
        (rpc.operator().watch(request).await?.into_inner(), pb::SnapshotPart::default());
    while !whole.last {
        let response = responses.message().await?.ok_or_else(|| Status::unavailable("it ended early"))?;
        let part = prost::Message::encode_to_vec(&response.snapshot.unwrap_or_default());
        prost::Message::merge(&mut whole, &*part).unwrap();
    }
    Ok(whole)
}
