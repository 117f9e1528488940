//! Bounded: what is at a limit is served, and what is past it is refused, naming the limit.

use std::collections::BTreeMap;

use allotment_resources::limits::*;
use allotment_tests::pb::ErrorReason;
use allotment_tests::pb::agent_service_client::AgentServiceClient;
use allotment_tests::*;
use futures_util::future::try_join_all;
use tonic::{Code, Status};

fn text(length: usize) -> String {
    "x".repeat(length)
}

fn names(count: usize) -> Vec<String> {
    (0..count).map(|n| format!("n{n}")).collect()
}

fn entries<V: Clone>(count: usize, value: V) -> BTreeMap<String, V> {
    names(count).into_iter().map(|name| (name, value.clone())).collect()
}

const TEN_YEARS_MS: usize = 3650 * 24 * 3600 * 1000;

fn gpu(request: &mut pb::ResourceRequest) -> &mut pb::GpuRequest {
    request.gpu.get_or_insert_default()
}

fn processes(count: usize) -> Option<pb::Resources> {
    let processes = pb::Processes { count: Some(pb::processes::Count::PerSubmission(count as i64)) };
    Some(pb::Resources { processes: Some(processes), ..Default::default() })
}

fn custom(name: String) -> pb::ProfilerRuleConfiguration {
    pb::ProfilerRuleConfiguration {
        rule_configuration_name: name,
        rule_evaluator_image: "judge".into(),
        ..Default::default()
    }
}

/// The request's only one.
fn rule(request: &mut pb::ResourceRequest) -> &mut pb::ProfilerRuleConfiguration {
    request.profiler_rules = vec![custom("mine".into())];
    &mut request.profiler_rules[0]
}

/// Rules that take exactly this many bytes.
fn rules_of(bytes: usize) -> Vec<pb::ProfilerRuleConfiguration> {
    let mut rules: Vec<_> = names(10).into_iter().map(custom).collect();
    let size = |rules: &[pb::ProfilerRuleConfiguration]| {
        rules.iter().map(prost::Message::encoded_len).sum::<usize>()
    };
    for (key, at) in names(1000).into_iter().zip((0..10).cycle()) {
        if size(&rules) + 240 < bytes {
            rules[at].rule_parameters.insert(key, text(200));
        }
    }
    while size(&rules) < bytes {
        rules
            .iter_mut()
            .find(|it| it.rule_configuration_name.len() < 100)
            .unwrap()
            .rule_configuration_name += "x";
    }
    rules
}

/// Calls with `limit` and with one more.
async fn assert_limit<T>(field: &str, limit: usize, mut call: impl AsyncFnMut(usize) -> Result<T, Status>) {
    if let Err(status) = call(limit).await {
        panic!("{field} at its limit of {limit}: {status:?}");
    }
    let Err(status) = call(limit + 1).await else { panic!("{field} is accepted past its limit of {limit}") };
    assert_eq!(status.code(), Code::InvalidArgument, "{field}: {status:?}");
    let message = status.message().replace(',', "");
    assert!(message.contains(field) && message.contains(&limit.to_string()), "{field}, {limit}: {message}");
    assert!(message.contains("; ") || message.contains("must be"), "{field}: no remedy in {message}");
    assert!(message.len() < 1000, "{field}: the refusal repeats the whole value");
}

#[tokio::test]
async fn each_part_of_a_request_has_a_limit() {
    type Case = (&'static str, usize, fn(&mut pb::ResourceRequest, usize));
    let cases: &[Case] = &[
        ("cpu_millis", MAX_CPU_MILLIS as usize, |r, n| r.cpu_millis = Some(n as i64)),
        ("memory_bytes", MAX_BYTES as usize, |r, n| r.memory_bytes = n as i64),
        ("scratch_bytes", MAX_BYTES as usize, |r, n| r.scratch_bytes = n as i64),
        ("min_performance", 1_000_000, |r, n| r.min_performance = n as f64),
        ("ttl_ms", TEN_YEARS_MS, |r, n| r.ttl_ms = Some(n as i64)),
        ("walltime_ms", TEN_YEARS_MS, |r, n| r.walltime_ms = Some(n as i64)),
        ("count", MAX_GPUS_ASKED as usize, |r, n| gpu(r).count = n as i32),
        ("millis", 999, |r, n| gpu(r).millis = n as i32),
        ("shares", MAX_CLIENTS_PER_GPU as usize, |r, n| gpu(r).shares = n as i32),
        ("models", MAX_ENTRIES, |r, n| (gpu(r).count, gpu(r).models) = (1, names(n))),
        ("per_submission", MAX_PROCESSES as usize, |r, n| r.job = processes(n)),
        ("directories", MAX_PROCESSES as usize, |r, n| r.directories = n as i64),
        ("parts", MAX_PARTS, |r, n| (r.cpu_millis, r.parts) = (None, vec![cores(1); n])),
        ("tenant", MAX_NAME, |r, n| r.tenant = text(n)),
        ("user", MAX_NAME, |r, n| r.user = text(n)),
        ("image", MAX_NAME, |r, n| r.image = text(n)),
        ("profiler_rules", MAX_RULES, |r, n| r.profiler_rules = names(n).into_iter().map(custom).collect()),
        ("profiler_rules", MAX_RULES_BYTES, |r, n| r.profiler_rules = rules_of(n)),
        ("rule_configuration_name", MAX_RULE_NAME, |r, n| rule(r).rule_configuration_name = text(n)),
        ("rule_evaluator_image", MAX_EVALUATOR_IMAGE, |r, n| rule(r).rule_evaluator_image = text(n)),
        ("rule_parameters", MAX_RULE_PARAMETERS, |r, n| rule(r).rule_parameters = entries(n, String::new())),
        ("rule_parameters.key", MAX_RULE_PARAMETER, |r, n| rule(r).rule_parameters = entry(&text(n), "")),
        ("rule_parameters", MAX_RULE_PARAMETER, |r, n| rule(r).rule_parameters = entry("k", text(n))),
        ("local_path", MAX_LOCAL_PATH, |r, n| rule(r).local_path = "/".repeat(n - 1) + "a"),
        ("local_path", 32, |r, n| rule(r).local_path = "/a".repeat(n)),
        ("bandwidth_mbps", MAX_MBPS as usize, |r, n| r.bandwidth_mbps = n as i64),
        ("pools", MAX_COUNT as usize, |r, n| r.pools = entry("licence", n as i64)),
        ("key", MAX_NAME, |r, n| r.key = text(n)),
        ("tags", MAX_TEXT, |r, n| r.tags = entry("note", text(n))),
        ("tags", MAX_ENTRIES, |r, n| r.tags = entries(n, String::new())),
        ("pools", MAX_ENTRIES, |r, n| r.pools = entries(n, 1)),
        ("resources", MAX_ENTRIES, |r, n| r.resources = entries(n, 1)),
        ("preferred_nodes", MAX_ENTRIES, |r, n| r.preferred_nodes = names(n)),
        ("selector", MAX_SELECTOR, |r, n| r.selector = format!("a{}", " ".repeat(n - 1))),
        ("selector", MAX_SELECTOR_TESTS, |r, n| r.selector = names(n).join(" or ")),
        ("selector", MAX_SELECTOR_DEPTH, |r, n| r.selector = format!("{}a{}", "(".repeat(n), ")".repeat(n))),
    ];
    let broker = Broker::start("").await;
    let evaluator_images = vec!["judge".into(), text(MAX_EVALUATOR_IMAGE)];
    broker.report([pb::NodeCapacity { evaluator_images, ..node("a", 100) }]).await;
    for &(field, limit, fill) in cases {
        assert_limit(field, limit, async |n| {
            let mut request = cores(1);
            fill(&mut request, n);
            broker.request(request).await
        })
        .await;
    }
}

#[tokio::test]
async fn each_part_of_a_report_has_a_limit() {
    type Case = (&'static str, usize, fn(&mut pb::NodeCapacity, usize));
    let cases: &[Case] = &[
        ("name", MAX_NAME, |node, n| node.name = text(n)),
        ("scratch_bytes", MAX_BYTES as usize, |node, n| node.scratch_bytes = n as i64),
        ("address", MAX_NAME, |node, n| node.address = text(n)),
        ("cpu_cores", 1_000_000_000, |node, n| (node.cpu_cores, node.memory_gb) = (n as i32, 1.0)),
        ("memory_gb", 4 << 20, |node, n| node.memory_gb = n as f64),
        ("network_bandwidth_gbps", 1_000_000, |node, n| node.network_bandwidth_gbps = n as f64),
        ("relative_performance", 1_000_000, |node, n| node.relative_performance = n as f64),
        ("resources", MAX_COUNT as usize, |node, n| node.resources = entry("fpga", n as i64)),
        ("labels", MAX_TEXT, |node, n| node.labels = entry("note", text(n))),
        ("evaluator_images", MAX_ENTRIES, |node, n| node.evaluator_images = names(n)),
        ("links", MAX_GPUS, |node, n| {
            node.gpus = vec![pb::GpuDevice { links: names(n), ..gpus(1).remove(0) }]
        }),
        ("intruders", MAX_INTRUDERS, |node, n| {
            node.gpus = vec![pb::GpuDevice { intruders: vec![Default::default(); n], ..gpus(1).remove(0) }];
        }),
        ("report", MAX_REPORT, |node, n| {
            node.gpus = gpus(40);
            node.gpus.iter_mut().for_each(|gpu| gpu.links = vec![text(200); MAX_GPUS]);
            // An image takes two bytes more than its name, and the address makes up the rest.
            let room = n - prost::Message::encoded_len(node) - 3;
            (node.images, node.address) = (vec![text(98); room / 100], text(1 + room % 100));
        }),
        ("gpus", MAX_GPUS, |node, n| node.gpus = gpus(n as i32)),
        ("images", MAX_IMAGES, |node, n| node.images = names(n)),
        ("labels", MAX_LABELS, |node, n| node.labels = entries(n, String::new())),
        ("resources", MAX_ENTRIES, |node, n| node.resources = entries(n, 1)),
        ("max_shared_clients_per_gpu", MAX_CLIENTS_PER_GPU as usize, |node, n| {
            (node.gpus, node.gpu_sharing) = (gpus(1), Some(time_sharing(n as i32)));
        }),
    ];
    let broker = Broker::start("").await;
    for &(field, limit, fill) in cases {
        assert_limit(field, limit, async |n| {
            let mut report = node("a", 1);
            fill(&mut report, n);
            Heartbeats::open(&broker).await.beat([report]).await
        })
        .await;
    }
}

#[tokio::test]
async fn each_batch_has_a_limit() {
    let broker = Broker::start("").await;
    assert_limit("nodes", 4096, async |n| Heartbeats::open(&broker).await.beat(nodes(n, 1)).await).await;
    let id = broker.grant(leased(600_000)).await.id;
    assert_limit("ids", 10_000, async |n| {
        broker.launcher().renew(pb::RenewRequest { ids: vec![id.clone(); n], ..Default::default() }).await
    })
    .await;
    assert_limit("operations", 4096, async |n| {
        Pipeline::open(&broker).await.call(vec![release_call(&id); n]).await
    })
    .await;
}

#[tokio::test]
async fn each_part_of_the_other_calls_has_a_limit() {
    let broker = Broker::start("").await;
    broker.report([pb::NodeCapacity { gpus: gpus(MAX_GPUS as i32), ..node("a", 1) }]).await;
    let id = broker.grant(cards(MAX_GPUS as i32)).await.id;
    let (mut launcher, mut operator) = (broker.launcher(), broker.operator());
    macro_rules! limits {
        ($call:expr, $it:ident: $type:ident { $($name:ident: $value:expr),* }, $n:ident;
         $($field:literal, $limit:expr => $fill:expr;)*) => {
            let valid = pb::$type { $($name: $value,)* ..Default::default() };
            $(assert_limit($field, $limit, async |$n| {
                let mut $it = valid.clone();
                $fill;
                $call.await
            })
            .await;)*
        };
    }

    limits!(async { Heartbeats::open(&broker).await.send(r).await }, r: HeartbeatRequest {}, n;
        "leaving", 4096 => r.leaving = names(n);
        "ended", 4096 => r.ended = names(n);
    );
    let sample = pb::Sample { cpu_millis: Some(1), ..Default::default() };
    let card = |n| pb::GpuSample { id: format!("GPU-{n}"), ..Default::default() };
    limits!(launcher.push_samples(r), r: PushSamplesRequest { id: id.clone(), samples: vec![sample.clone()] }, n;
        "samples", MAX_SAMPLES => r.samples = vec![sample.clone(); n];
        "gpus", MAX_GPUS => r.samples[0].gpus = (0..n).map(card).collect();
    );
    let profile = async |message| {
        let answers = AgentServiceClient::new(broker.channel()).profile(tokio_stream::once(message)).await;
        answers?.into_inner().message().await
    };
    let leaf = pb::Verdict { status: pb::RuleStatus::InProgress.into(), ..Default::default() };
    let result = |verdict| pb::EvaluationResult { verdict: Some(verdict), ..Default::default() };
    limits!(profile(r), r: ProfileRequest { node: "a".into() }, n;
        "samples", 4096 => r.samples = vec![Default::default(); n];
        "results", 4096 => r.results = vec![result(leaf.clone()); n];
        "message", MAX_TEXT => r.results = vec![result(pb::Verdict { message: text(n), ..leaf.clone() })];
        "advice", MAX_TEXT => r.results = vec![result(pb::Verdict { advice: text(n), ..leaf.clone() })];
        "parts", 16 => r.results = vec![result(pb::Verdict { parts: vec![leaf.clone(); n], ..leaf.clone() })];
    );
    limits!(broker.watch(r), r: WatchRequest {}, n;
        "nodes", MAX_IDS => r.filter.get_or_insert_default().nodes = names(n);
        "allocation_ids", MAX_IDS => r.filter.get_or_insert_default().allocation_ids = vec![id.clone(); n];
        "tags", MAX_ENTRIES => r.filter.get_or_insert_default().tags = entries(n, String::new());
        "types", MAX_ENTRIES => r.types = vec![pb::EventType::Granted.into(); n];
    );
    limits!(operator.set_quota(r), r: SetQuotaRequest { tenant: "t".into(), replace: true }, n;
        "resources", MAX_ENTRIES => r.quota.get_or_insert_default().resources = entries(n, 1);
        "pools", MAX_ENTRIES => r.quota.get_or_insert_default().pools = entries(n, 1);
        "weight", 1_000_000 => r.quota.get_or_insert_default().weight = Some(n as f64);
    );
    limits!(operator.set_pool(r), r: SetPoolRequest { name: "p".into() }, n;
        "capacity", MAX_COUNT as usize => r.capacity = n as i64;
    );
    limits!(launcher.request_resources(r), r: RequestResourcesRequest { request: Some(keyed("k")) }, n;
        "timeout_ms", TEN_YEARS_MS => r.wait.get_or_insert_default().timeout_ms = Some(n as i64);
    );
    limits!(operator.drain(r), r: DrainRequest { node: "a".into() }, n; "reason", MAX_TEXT => r.reason = text(n););
}

#[track_caller]
fn assert_exhausted<T>(result: Result<T, Status>, limit: &str) {
    let result = result.map(drop);
    assert!(result.as_ref().is_err_and(|status| status.message().contains(limit)), "{result:?}");
    assert_refused(result, Code::ResourceExhausted, ErrorReason::LimitReached);
}

#[tokio::test]
async fn placements_and_pages_have_a_limit() {
    let broker = Broker::start("").await;
    broker.report(nodes(4096, 1)).await;
    broker.report([node("z", 1)]).await;
    let gang = |count| pb::ResourceRequest { job: processes(count), ..cores(1) };
    assert_exhausted(broker.request(gang(4097)).await, "4096 placements");
    assert_eq!(broker.grant(gang(4096)).await.placements.len(), 4096);

    let list = pb::ListNodesRequest { page_size: 1001, ..Default::default() };
    let page = broker.operator().list_nodes(list).await.unwrap().into_inner();
    assert_eq!((page.nodes.len(), page.next_page_token.is_empty()), (1000, false));
}

#[tokio::test]
async fn an_agent_is_told_of_the_first_holders_and_later_ones_wait_their_turn() {
    let broker = Broker::start("").await;
    let agent = pb::AgentIdentity { boot_id: "b".into(), pid_namespace: 1, ..Default::default() };
    let report = [pb::NodeCapacity { agent: Some(agent), ..node("a", 5000) }];
    let mut beats = broker.report(report.clone()).await;
    let holder =
        pb::Holder { node: "a".into(), boot_id: "b".into(), pid_namespace: 1, mark: 2, ..Default::default() };
    let request = pb::ResourceRequest { holder: Some(holder), ..cores(1) };
    let first = Pipeline::open(&broker).await.grant_all(vec![request.clone(); 4096]).await.remove(0).id;
    let last = broker.grant(request).await.id;

    let mut told = async || {
        let held = beats.beat(report.clone()).await.unwrap().held;
        (held.len(), held.iter().any(|it| it.allocation_id == last))
    };
    assert_eq!(told().await, (4096, false));
    broker.release(&first).await.unwrap();
    assert_eq!(told().await, (4096, true));
}

#[tokio::test]
async fn pools_and_the_names_of_resources_have_a_limit() {
    let broker = Broker::start("").await;
    let set = async |name| broker.operator().set_pool(pb::SetPoolRequest { name, capacity: 1 }).await;
    for some in names(4096).chunks(512) {
        try_join_all(some.iter().cloned().map(set)).await.unwrap();
    }
    assert_exhausted(set("over".into()).await, "4096 pools");
    set("n0".into()).await.unwrap();

    let having = |name: &String| pb::NodeCapacity { resources: entry(name, 1), ..node(name, 1) };
    let answer = Heartbeats::open(&broker).await.beat(Vec::from_iter(names(257).iter().map(having))).await;
    let [refusal] = answer.unwrap().refusals.try_into().unwrap();
    assert!(refusal.node == "n256" && refusal.message.contains("256 named resources"), "{refusal:?}");
}

#[tokio::test]
async fn an_oversized_message_is_refused_and_the_broker_goes_on() {
    let broker = Broker::start("").await;
    // The field's number and its length take five bytes.
    let release = async |bytes: usize| broker.release(&text(bytes - 5)).await.unwrap_err();
    assert_eq!(release(4 << 20).await.code(), Code::InvalidArgument);
    for bytes in [(4 << 20) + 1, 20 << 20] {
        let status = release(bytes).await;
        assert!(status.code() == Code::OutOfRange && status.message().contains("4194304"), "{status:?}");
    }
    assert_eq!(broker.status().await.seq, 0);
}

#[tokio::test]
async fn replies_about_the_largest_records_fit_a_default_client() {
    let broker = Broker::start("").await;
    let labels = entries(MAX_LABELS, text(MAX_TEXT));
    for node in nodes(12, 10) {
        broker.report([pb::NodeCapacity { labels: labels.clone(), ..node }]).await;
    }
    // Sent as one small message, and answered with more than the 4 MiB that a client takes at once.
    let request = pb::ResourceRequest { tags: entries(MAX_ENTRIES, text(MAX_TEXT)), ..cores(1) };
    let mut pipeline = Pipeline::open(&broker).await;
    for _ in 0..2 {
        let operation = pb::Operation { call: Some(request_call(request.clone())), ..Default::default() };
        pipeline.send(vec![operation; 50]);
    }
    assert_eq!(pipeline.outcomes(100).await.unwrap().len(), 100);

    let picture = broker.audit().await;
    assert_eq!((picture.nodes.len(), picture.allocations.len()), (12, 100));
    assert_eq!(broker.history(1).await.unwrap().len(), 112);
    let mut watcher = broker
        .watch(pb::WatchRequest { snapshot: true, no_follow: true, ..Default::default() })
        .await
        .unwrap();
    watcher.rest().await.unwrap();
    assert!(Picture::from_snapshot(&watcher.snapshot) == picture);
}

#[tokio::test]
async fn live_allocations_have_a_limit_that_spares_retries_and_releases() {
    let broker = Broker::start("--max-allocations 2").await;
    broker.report([node("a", 8)]).await;
    let first = broker.grant(keyed("first")).await;
    broker.grant(cores(1)).await;

    assert_refused(broker.request(cores(1)).await, Code::ResourceExhausted, ErrorReason::LimitReached);
    assert_eq!(broker.grant(keyed("first")).await, first);
    broker.release(&first.id).await.unwrap();
    broker.grant(cores(1)).await;
}
