//! Uses all that the crate promises, as an outside program would. Add to it, and change no line: a release
//! that this does not compile or run with breaks somebody.
//!
//! The tests run it against a broker of its own, with the idle nodes `a` and `b`, which it changes.

// In the workspace the messages are exhaustive, and these lints would ask for what callers cannot write.
#![allow(clippy::field_reassign_with_default)]

use std::{
    env,
    fmt::Debug,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

#[allow(
    unused_imports,
    reason = "the names alone are kept here, and their fields by the proto's baseline"
)]
use allotment_client::pb::{
    Alert, AlertKind, Allocation, Amounts, BrokerRole, CallerRole, CancelResponse, Companion, Constraint,
    ContainerRuntime, Cost, CreateTokenResponse, Delivery, DeliveryState, DequeueReason, EndReason,
    ErrorReason, Event, EventType, Failure, GetAllocationResponse, GetCallerResponse, GetReportResponse,
    GetStatusResponse, GpuAllocated, GpuAvailable, GpuDevice, GpuSample, GpuSharingConfig,
    GpuSharingStrategy, Holder, Holdings, Intruder, Intrusion, IssueCertificateResponse, Judgement, Layout,
    Limits, Machine, NearMiss, Node, NodeState, Outcome, Period, Pool, ProfilerRuleConfiguration, Quota,
    Rejection, RejectionKind, ReleaseResponse, RemoveNodeResponse, RenewResponse, Renewal, RenewalStatus,
    RequestResourcesResponse, ResourceAllocated, ResourceAvailable, RevokeResponse, Rights, RuleStatus,
    Sample, Shortfall, Tenant, Token, UsageRecord, UsageSummary, Used, Verdict, Wait, WaitReason,
    WaitingRequest, event, outcome, request_resources_response,
};
use allotment_client::{
    Answer, Backup, Brokers, BrokersError, Client, ClientBuilder, Credentials, Details, Error, Filter, Gang,
    Grant, Job, Lease, NodeFilter, Operation, PipelineReceiver, PipelineSender, PlacementChange, Position,
    QuotaChange, Rejected, Request, Resize, Rule, Settings, SettingsError, Snapshot, Stop, Ticket, Update,
    UsageQuery, Watch, Watcher,
};

type Done<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

const HOUR: Duration = Duration::from_secs(3600);

#[tokio::main]
async fn main() -> Done {
    traits();
    let client = connect(&env::args().nth(1).ok_or("usage: surface BROKER")?)?;
    // Spawned, since the calls' futures are `Send`.
    tokio::spawn(async move {
        let id = ask(&client).await?;
        hold(&client, &id).await?;
        wait(&client).await?;
        pipeline(&client).await?;
        operate(&client).await?;
        watch(&client).await?;
        book(&client).await?;
        jobs(&client).await?;
        credentials(&client).await
    })
    .await??;
    println!("all of it works");
    Ok(())
}

fn traits() {
    fn handle<T: Debug + Send + Sync + 'static>() {}
    fn shared<T: Clone + Debug + Send + Sync + 'static>() {}
    fn value<T: Clone + Debug + PartialEq + Send + Sync + 'static>() {}
    fn blank<T: Default>() {}
    fn error<T: std::error::Error + Clone + PartialEq + Send + Sync + 'static>() {}
    handle::<(Lease, Ticket, Ticket<Lease>, Watcher, Backup, PipelineSender, PipelineReceiver)>();
    shared::<(Client, ClientBuilder, Credentials, Settings)>();
    value::<(Request, Job, Gang, Rule, Resize, PlacementChange, Operation, Filter, NodeFilter, Watch)>();
    value::<(Answer, Grant, Brokers, Position, Update, Snapshot, QuotaChange, UsageQuery, Event, Outcome)>();
    blank::<(
        Request,
        Job,
        Gang,
        Resize,
        Filter,
        NodeFilter,
        Watch,
        QuotaChange,
        UsageQuery,
        Brokers,
        Credentials,
    )>();
    _ = [error::<Error>, error::<Rejected>, error::<Stop>, error::<BrokersError>, error::<SettingsError>];
}

fn connect(address: &str) -> Done<Client> {
    // These would read the files of whoever runs it.
    let _: fn() -> Result<Client, SettingsError> = Client::from_env;
    let _: fn(&Settings) -> Result<Brokers, SettingsError> = Settings::resolve;

    let missing = Path::new("/no/such/file");
    assert!(Credentials::new().token("").is_err() && Credentials::new().tls_ca(missing).is_err());
    assert!(Credentials::new().tls_cert(missing, missing).is_err());
    let mut settings = Settings::from_file(missing)?;
    let _: [&Option<PathBuf>; 4] =
        [&settings.tls_ca, &settings.tls_cert, &settings.tls_key, &settings.token_file];
    (settings.broker, settings.token) = (Some(address.parse::<Brokers>()?), None::<String>);
    let brokers = settings.load()?.with_credentials(Credentials::new());
    assert_eq!(Client::new(address.parse::<SocketAddr>()?.into()).brokers().to_string(), brokers.to_string());
    Ok(Client::builder(brokers).timeout(HOUR).first_contact_timeout(HOUR).build())
}

/// Gives the id of a live allocation.
async fn ask(client: &Client) -> Done<String> {
    let amounts = Request::new().cpu_millis(1).cpu_millis_range(1, 2).memory_bytes(1).scratch_bytes(1);
    let amounts = amounts.bandwidth_mbps(1).resource("fpga", 1).gpus(1).gpu_memory_bytes(1).gpu_model("T4");
    let place =
        Request::new().image("i").selector("a=b").min_performance(1.0).exclusive(true).preferred_node("a");
    let job =
        Job::new().processes(2).processes_per_directory(999).threads_per_process(2).memory_per_cpu_mb(1);
    let job = job.gpus_per_process(1).memory_per_gpu_mb(1).walltime(HOUR).walltime_per_directory(HOUR);
    for request in [
        amounts,
        Request::new().part(place).part(Request::new()),
        Request::new().gpu_millis(1).pool("none", 1),
        Request::new().gpu_shares(1),
        Request::new().job(job).directories(2).gang(Gang::new().processes_per_node(1).within("rack")),
        Request::new().job(Job::new().processes(999)).gang(Gang::new().layout(Layout::Spread)),
    ] {
        let answer = client.dry_run(&request).await?;
        assert!(matches!(&answer, Answer::Rejected(Rejection { message, .. }) if !message.is_empty()));
        assert!(
            matches!(answer.into_result(), Err(Rejected::Never(it)) if it.kind() == RejectionKind::Never)
        );
    }

    let custom =
        Rule::custom("n", "i").instance_type("t").volume_size_in_gb(1).local_path("p").s3_output_path("s");
    let custom = Rule::from(ProfilerRuleConfiguration::from(custom));
    let refusal = client.request(&Request::new().rule(custom)).await.expect_err("the path is not of S3");
    assert!(matches!(refusal, Error::Invalid(_)) && !describe(&refusal).is_empty());

    let request = Request::new().cpus(2).key("k").ttl(HOUR).walltime(HOUR).priority(1).preemptible(true);
    let request = request.supervised(false).claim(0);
    let rule = Rule::builtin("IdleAllocation").name("idle").parameter("patience", 600);
    let request = request.tenant("lab").user("ada").tag("job", "1").rule(rule);
    let Answer::Granted(grant) = client.request(&request).await? else { return Err("no grant".into()) };
    assert_eq!(grant.must_stop(), None);
    let Grant { allocation: Allocation { id, revision, .. }, repeated: false, renewal: None, .. } = grant
    else {
        return Err("an earlier grant".into());
    };

    let all = PlacementChange::on("a").part(0).processes(1).cpu_millis(1).memory_bytes(1).scratch_bytes(1);
    let all = all.bandwidth_mbps(1).gpus(1).gpu_millis(1).release_gpu("GPU-0").resource("fpga", 1).release();
    let contradiction = Resize::new().placement(all).pool("none", 1).walltime(HOUR).add(Request::new());
    assert!(matches!(client.resize(&id, revision, &contradiction).await, Err(Error::Invalid(_))));

    assert_eq!(client.renew(&id, None).await?.status(), RenewalStatus::Renewed);
    assert_eq!(client.renew_all(&[&id], Some(HOUR)).await?.len(), 1);
    assert!(client.allocation(&id).await?.walltime_left_ms.is_some());
    let mut sample = Sample::default();
    sample.cpu_millis = Some(1);
    client.push_samples(&id, "", &[sample]).await?;
    assert!(
        client.report(&id).await?.html.is_empty() && !client.report_with_files(&id).await?.html.is_empty()
    );
    Ok(id)
}

async fn hold(client: &Client, id: &str) -> Done {
    let lease: Lease = client.adopt(id).await?;
    assert!(lease.id() == id && lease.repeated() && lease.deadline() > Some(Instant::now()));
    let seen: Allocation = lease.allocation();
    let shrunk: Grant =
        lease.resize(&Resize::new().placement(PlacementChange::only().cpus(1))).await?.into_result()?;
    assert_eq!(lease.changed(&seen).await.revision, shrunk.allocation.revision);
    assert_eq!(lease.detach().id, id);

    let filter =
        Filter::new().allocation_id(id).node("a").node("b").tenant("lab").user("ada").tag("job", "1");
    assert_eq!(client.allocations(&filter).await?.len(), 1);
    let lease = client.adopt_all(&filter).await?.remove(0);
    assert!(client.revoke(id, "why").await?.allocation.is_some());
    assert_eq!((lease.stopped().await, lease.must_stop()), (Stop::Revoked, Some(Stop::Revoked)));
    _ = [Stop::WalltimeOver, Stop::LeaseExpired, Stop::Ended];
    lease.release().await?;
    assert!(!client.finish(id, EndReason::Released).await?.stopping);
    assert!(client.release(id).await?.already_ended && client.force_revoke(id, "").await?.already_ended);
    client.acquire(&Request::new()).await?.into_result()?.release().await?;
    Ok(())
}

async fn wait(client: &Client) -> Done {
    let request = Request::new().image("rare").wait(None).wait_for_nodes();
    let mut ticket: Ticket<Grant> = client.submit(&request)?;
    let waiting: WaitingRequest = ticket.queued().await.ok_or("it does not wait")?;
    assert_eq!(client.queue(&Filter::new()).await?[0].id, waiting.id);
    assert_eq!(client.demand().await?.demand[0].shape, waiting.shape.as_deref().cloned());
    assert_eq!(client.plan_machines(&Default::default()).await?.demand[0].unserved, 1);
    assert_eq!(ticket.waiting().as_ref(), Some(&waiting));
    assert!(!client.cancel(&waiting.id).await?.already_left);
    assert!(matches!(ticket.answer().await, Err(Error::Cancelled(_))));
    assert_eq!(client.submit_leased(&request)?.cancel().await?, None::<String>);
    match client.request(&request.wait(Duration::from_millis(1))).await?.into_result() {
        Err(Rejected::TimedOut(_)) => Ok(()),
        Err(Rejected::NotNow(rejection)) => Err(rejection.message.into()),
        other => Err(format!("{other:?}").into()),
    }
}

async fn pipeline(client: &Client) -> Done {
    let (mut sender, mut receiver) = client.pipeline().await?;
    let request = Operation::request(&Request::new()).tag(7);
    sender.send([request.clone()]).await?;
    let first = receiver.next().await?.ok_or("no outcome")?.remove(0);
    let Outcome { tag: 7, result: Some(outcome::Result::Request(answer)), .. } = first else {
        return Err(format!("{first:?}").into());
    };
    let Some(request_resources_response::Result::Allocation(Allocation { id, .. })) = answer.result else {
        return Err("no grant".into());
    };
    sender.send([request, Operation::renew(&id, None), Operation::release(&id)]).await?;
    drop(sender);
    let mut results = Vec::new();
    while let Some(outcomes) = receiver.next().await? {
        results.extend(outcomes.into_iter().filter_map(|outcome| outcome.result));
    }
    use outcome::Result::{Release, Renew, Request as Asked};
    assert!(matches!(&results[..], [Asked(again), Renew(_), Release(_)] if again.repeated), "{results:?}");
    Ok(())
}

async fn operate(client: &Client) -> Done {
    assert_eq!(client.status().await?.role(), BrokerRole::Leader);
    assert!(client.drain("a", "why").await?.drained && !client.undrain("a").await?.drained);
    let nodes = client.nodes(&NodeFilter::new().selector("name=a").state(NodeState::Ready)).await?;
    assert_eq!(nodes, [client.node("a").await?]);
    assert_eq!(client.find_nodes("", "a").await?, nodes);
    assert_eq!(client.remove_node("b").await?.allocations_ended, 0);
    assert!(matches!(client.force_remove_node("c").await, Err(Error::UnknownNode(_))));
    assert_eq!(vec![client.set_pool("matlab", 1).await?], client.pools().await?);
    client.remove_pool("matlab").await?;

    let mut quota = Quota::default();
    quota.gpu_millis = Some(1000);
    let change = QuotaChange::new().set(quota.clone()).unset("weight").replace(true);
    assert_eq!(client.set_quota("lab", &change).await?, Some(quota));
    assert!(client.tenants().await?.iter().any(|tenant| tenant.name == "lab"));
    let query =
        UsageQuery::new().tenant("lab").from_day("2000-01-01").to_day("2999-01-01").period(Period::Total);
    assert_eq!(client.usage(&query).await?[0].grants, 1);
    assert_eq!(client.usage(&query.by_user(true).user("nobody at all")).await?, []);
    assert!(client.backup().await?.next().await?.is_some_and(|bytes: Vec<u8>| !bytes.is_empty()));
    Ok(())
}

async fn watch(client: &Client) -> Done {
    let mut watcher = client.watch(Watch::new().snapshot(true).follow(false)).await?;
    let Some(Update::Snapshot(Snapshot { seq, nodes, pools, allocations, waiting, quotas, .. })) =
        watcher.next().await?
    else {
        return Err("no snapshot".into());
    };
    assert!(!nodes.is_empty() && quotas.len() == 1 && pools.len() + allocations.len() + waiting.len() == 0);
    let Position { ledger_id, next_seq, .. } = watcher.position().ok_or("no position")?;
    assert!(next_seq > seq);

    let grants = Watch::new().filter(Filter::new().tenant("lab")).event_type(EventType::Granted);
    for watch in [grants.clone().from_seq(1), grants.resume(Position::new(&ledger_id, 1))] {
        let Some(Update::Event(event)) = client.watch(watch).await?.next().await? else {
            return Err("no event".into());
        };
        assert!(matches!(event.subject, Some(event::Subject::Allocation(it)) if it.key == "k"));
    }
    Ok(())
}

async fn book(client: &Client) -> Done {
    use std::time::SystemTime;

    use allotment_client::pb::{Booking, BookingEnd};
    use allotment_client::{Book, Booked};

    fn value<T: Clone + Debug + PartialEq + Send + Sync + 'static>() {}
    value::<(Book, Booked, Booking, BookingEnd)>();

    let later = SystemTime::now() + HOUR;
    let book = Book::new("demo", Request::new(), HOUR).users(["ada"]).whole_tenant(false).unused_after(HOUR);
    assert!(!client.book(&book.clone().start(later).dry_run(true)).await?.into_result()?.booking.started);
    let Booked { booking, repeated, .. } = client.book(&book).await?.into_result()?;
    assert!(!repeated);
    let drain: Booking = client.schedule_drain("a", "why", Some(later + HOUR), Some(HOUR)).await?;
    assert_eq!(client.bookings(&Filter::new()).await?, [booking, drain.clone()]);
    let snapshot = client.watch(Watch::new().snapshot(true)).await?.next().await?;
    assert!(matches!(snapshot, Some(Update::Snapshot(Snapshot { bookings, .. })) if bookings.len() == 2));

    let request = Request::new().booking("demo");
    assert_eq!(client.dry_run(&request).await?.into_result()?.allocation.booking, "demo");
    assert!(client.unbook(&drain.name).await?.drain && !client.unbook("demo").await?.drain);
    assert!(matches!(client.request(&request).await, Err(Error::UnknownBooking(_))));
    Ok(())
}

/// Its nodes run no jobs, so this one never starts.
async fn jobs(client: &Client) -> Done {
    use std::time::SystemTime;

    use allotment_client::pb::{DependencyKind, JobState, JobWait, SignalTarget};
    use allotment_client::{JobAction, JobFilter, Log, Submission, Submitted, TaskFilter};

    let script = Submission::script("true").arg("a").env("K", "V").directory("/").output("o").error("e");
    assert!(matches!(client.submit_job(&script).await?.into_result(), Err(Rejected::Never(_))));
    let sweep =
        Submission::command(["true"]).request(Request::new().wait_for_nodes()).name("sweep").warn(10, HOUR);
    let sweep = sweep.each_line(["a", "b", "c"]).array(0..=2, 2).max_running(1).retries(1).no_requeue(true);
    let held = sweep.clone().hold(true).begin(SystemTime::now()).truncate(true).umask(0o077).pin(true);
    let Submitted { job, repeated, .. } = client.submit_job(&held).await?.into_result()?;
    assert_eq!((job.waits_for(), repeated), (JobWait::Hold, false));
    let dependent = sweep.after(job.id, DependencyKind::Each).dry_run(true);
    assert_eq!(client.submit_job(&dependent).await?.into_result()?.job.id, 0);

    let filter =
        JobFilter::new().all(true).since(SystemTime::now()).tenant("default").user(&job.user).own(true);
    assert_eq!(client.jobs(&filter.state(JobState::Pending)).await?, std::slice::from_ref(&job));
    assert_eq!(client.jobs(&JobFilter::new().id(job.id).name(&job.name)).await?.len(), 1);
    let (signal, walltime) =
        (JobAction::Signal(1, SignalTarget::Command), JobAction::Walltime(Some(2 * HOUR)));
    for action in [JobAction::Resume, JobAction::Hold, signal, walltime, JobAction::Retry, JobAction::Cancel]
    {
        client.change_job(job.id, None, action).await?;
    }
    assert_eq!(client.wait_for_job(job.id, |_| {}).await?.state(), JobState::Cancelled);
    let first = TaskFilter::new().state(JobState::Cancelled).max_tasks(1);
    let token = client.job(job.id, &first).await?.next_page_token;
    assert_eq!(client.job(job.id, &first.page_token(token)).await?.tasks[0].index, 2);
    assert_eq!(client.task(job.id, 2).await?.line, "c");
    let mut log: Log = client.log(job.id, 0).attempt(1).offset(0).follow(true);
    assert!(matches!(log.next().await, Err(Error::NoLogOrStep(_))));
    assert!(matches!(client.task(job.id + 1, 0).await, Err(Error::UnknownJob(_))));
    assert!(client.change_job(job.id, None, JobAction::Requeue).await.is_err());
    Ok(())
}

/// This broker has no credentials to manage.
async fn credentials(client: &Client) -> Done {
    assert!(!client.caller().await?.name.is_empty());
    assert_eq!(client.tokens().await?, Vec::<Token>::new());
    let mut rights = Rights::default();
    rights.set_role(CallerRole::Viewer);
    let errors = [
        client.create_token("t", rights.clone(), Some(HOUR)).await.map(|it| it.secret).err(),
        client.revoke_token("t").await.map(|_: bool| ()).err(),
        client.issue_certificate("c", rights, None, "").await.map(|it| it.certificate).err(),
        client.revoke_certificates("c").await.err(),
    ];
    assert!(errors.iter().all(|error| matches!(error, Some(Error::NotConfigured(_)))), "{errors:?}");
    Ok(())
}

fn describe(error: &Error) -> String {
    use Error::*;
    match error {
        Unreachable { brokers, cause, outcome_unknown, .. } => format!("{brokers} {cause} {outcome_unknown}"),
        Untrusted { brokers, cause, .. } => format!("{brokers} {cause}"),
        Invalid(Details { message, .. }) => message.clone(),
        Unauthenticated(it) | PermissionDenied(it) | RateLimited(it) | NotConfigured(it) | NameTaken(it) => {
            it.to_string()
        }
        KeyConflict(it) | AlreadyEnded(it) | StaleRevision(it) | Revoked(it) | NoReport(it) => it.to_string(),
        UnknownAllocation(it) | UnknownNode(it) | UnknownPool(it) | InUse(it) | LimitReached(it) => {
            it.to_string()
        }
        SeqGone(it) | SeqInFuture(it) | OtherLedger(it) | Local(it) | Unexpected(it) => it.to_string(),
        Cancelled(it) | Abandoned(it) | NotWaiting(it) => it.to_string(),
        _ => Local(Details::from("a later kind".to_owned())).to_string(),
    }
}
