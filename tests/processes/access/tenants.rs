//! What a role is confined to: a launcher's tenant and user, and an agent's node. Events name each of them.

use allotment_tests::*;
use pb::{
    EventType, RenewalStatus, agent_service_client::AgentServiceClient, event::Subject, operation::Call,
};

use super::assert_denied;

async fn launcher(broker: &Secured, name: &str, flags: &str) -> Rpc {
    broker.with_token(&broker.token(&format!("{name} --role launcher {flags}")).await)
}

fn profiled() -> pb::ResourceRequest {
    let rule = pb::ProfilerRuleConfiguration {
        rule_configuration_name: "IdleAllocation".into(),
        rule_evaluator_image: "builtin".into(),
        ..Default::default()
    };
    pb::ResourceRequest { profiler_rules: vec![rule], ..leased(600_000) }
}

async fn assert_cannot_change(other: &Rpc, id: &str) {
    assert_denied(other.release(id).await);
    assert_eq!(other.renew(id, Some(3_600_000)).await.status(), RenewalStatus::Unknown);
    let placements = vec![pb::PlacementChange { cpu_millis: Some(1), ..Default::default() }];
    assert_denied(
        other.launcher().resize(pb::ResizeRequest { id: id.into(), placements, ..Default::default() }).await,
    );
    let samples =
        pb::PushSamplesRequest { id: id.into(), samples: vec![pb::Sample::default()], ..Default::default() };
    assert_denied(other.launcher().push_samples(samples).await);
    let renew = Call::Renew(pb::RenewRequest { ids: vec![id.into()], ttl_ms: Some(3_600_000) });
    let outcomes = Pipeline::open(other).await.call([release_call(id), renew]).await.unwrap();
    assert!(
        matches!(&outcomes[0].result, Some(pb::outcome::Result::Failure(it)) if it.reason() == pb::ErrorReason::PermissionDenied),
        "{outcomes:?}"
    );
}

#[tokio::test]
async fn one_tenant_can_neither_read_nor_change_anothers_allocation() {
    let broker = Secured::start("").await;
    let operator = broker.as_operator();
    operator.report([node("n", 8)]).await;
    let (red, blue) =
        (launcher(&broker, "r", "--tenant red").await, launcher(&broker, "b", "--tenant blue").await);
    let mut live = blue.follow(0).await;
    let (plain, judged) = (
        red.grant(pb::ResourceRequest { ttl_ms: Some(600_000), ..keyed("k") }).await,
        red.grant(profiled()).await,
    );
    let own = blue.grant(keyed("k")).await;
    assert_eq!((&*plain.tenant, &*own.tenant), ("red", "blue"));

    let seq = operator.status().await.seq;
    for id in [&plain.id, &judged.id] {
        assert_cannot_change(&blue, id).await;
        assert_denied(blue.launcher().get_allocation(pb::GetAllocationRequest { id: id.clone() }).await);
    }
    let as_red = pb::ResourceRequest { tenant: "red".into(), ..keyed("k") };
    assert_denied(blue.request(as_red.clone()).await);
    let outcomes = Pipeline::open(&blue).await.call([request_call(as_red)]).await.unwrap();
    assert!(matches!(outcomes[0].result, Some(pb::outcome::Result::Failure(_))));
    assert_eq!(operator.status().await.seq, seq, "something changed");

    let listed = async |filter: pb::Filter| {
        let call = pb::ListAllocationsRequest { filter: Some(filter), ..Default::default() };
        blue.operator().list_allocations(call).await.map(|page| page.into_inner().allocations)
    };
    assert_eq!(listed(pb::Filter::default()).await.unwrap(), std::slice::from_ref(&own));
    assert_eq!(
        listed(pb::Filter { allocation_ids: vec![plain.id.clone()], ..Default::default() }).await.unwrap(),
        []
    );
    assert_denied(listed(pb::Filter { tenant: "red".into(), ..Default::default() }).await);

    red.release(&judged.id).await.unwrap();
    let report = || pb::GetReportRequest { id: judged.id.clone(), with_files: true };
    assert_denied(blue.launcher().get_report(report()).await);
    red.launcher().get_report(report()).await.unwrap();

    assert_eq!(live.event().await.subject, Some(Subject::Allocation(own.clone())));
    let types: Vec<_> = blue.history(1).await.unwrap().iter().map(pb::Event::r#type).collect();
    assert_eq!(types, [EventType::NodeJoined, EventType::Granted]);
    let mut snapshot =
        blue.watch(pb::WatchRequest { snapshot: true, no_follow: true, ..Default::default() }).await.unwrap();
    snapshot.rest().await.unwrap();
    assert!(snapshot.snapshot.iter().flat_map(|part| &part.allocations).eq([&own]));
}

#[tokio::test]
async fn a_launcher_that_is_one_user_reads_its_tenant_and_changes_only_its_own() {
    let broker = Secured::start("").await;
    broker.as_operator().report([node("n", 8)]).await;
    let (one, two) = (launcher(&broker, "1", "--user one").await, launcher(&broker, "2", "--user two").await);
    let held = one.grant(pb::ResourceRequest { user: "two".into(), ..leased(600_000) }).await;
    assert_eq!(held.user, "one");

    assert_cannot_change(&two, &held.id).await;
    assert_eq!(two.allocation(&held.id).await.as_ref(), Some(&held));
    assert!(!launcher(&broker, "all", "").await.release(&held.id).await.unwrap().already_ended);
}

#[tokio::test]
async fn a_viewer_makes_dry_runs_only() {
    let broker = Secured::start("").await;
    broker.as_operator().report([node("n", 8)]).await;
    let token = broker.token("v --role viewer").await;
    broker.run_with(&token, "request --cpus 1 --dry-run").await.exits(0);
    broker
        .run_with(&token, "request --cpus 1")
        .await
        .exits(1)
        .complains(&["token:v is a viewer", "dry runs"]);
}

#[tokio::test]
async fn callers_who_send_the_same_bytes_are_each_treated_as_themselves() {
    /// Each of the broker's threads remembers the requests that it has checked, so some must meet twice.
    const ROUNDS: usize = 20;
    let broker = Secured::start("").await;
    broker.as_operator().report([node("n", 1000)]).await;
    let viewer = broker.with_token(&broker.token("v --role viewer").await);
    let callers = [
        (broker.as_operator(), "default", "claimed"),
        (launcher(&broker, "r", "--tenant red").await, "red", "claimed"),
        (launcher(&broker, "b", "--tenant blue").await, "blue", "claimed"),
        (launcher(&broker, "1", "--tenant red --user one").await, "red", "one"),
        (launcher(&broker, "2", "--tenant red --user two").await, "red", "two"),
    ];
    let request = pb::ResourceRequest { user: "claimed".into(), ..cores(1) };
    let as_red = pb::ResourceRequest { tenant: "red".into(), ..cores(1) };
    for _ in 0..ROUNDS {
        for (caller, tenant, user) in &callers {
            let granted = caller.grant(request.clone()).await;
            assert_eq!((&*granted.tenant, &*granted.user), (*tenant, *user));
            assert_denied(viewer.request(request.clone()).await);
        }
        let [_, (red, ..), (blue, ..), ..] = &callers;
        red.grant(as_red.clone()).await;
        assert_denied(blue.request(as_red.clone()).await);
    }
}

#[tokio::test]
async fn an_agent_speaks_only_for_its_own_node() {
    let broker = Secured::start("").await;
    let operator = broker.as_operator();
    let _other = operator.report([node("other", 4)]).await;
    let holder = pb::Holder {
        node: "other".into(),
        boot_id: "b".into(),
        pid_namespace: 1,
        mark: 2,
        ..Default::default()
    };
    let held = operator.grant(pb::ResourceRequest { holder: Some(holder), ..cores(1) }).await;
    let agent = broker.certificate("mine", "--role agent").await;

    assert_denied(Heartbeats::open(&agent).await.beat([node("mine", 1), node("new", 1)]).await);
    assert_eq!(operator.status().await.nodes, 1);
    let (leaving, ended) = (vec!["other".into()], vec![held.id.clone()]);
    let answer = agent
        .report([node("mine", 1)])
        .await
        .send(pb::HeartbeatRequest { leaving, ended, ..Default::default() })
        .await;
    assert_eq!(answer.unwrap().held, []);
    assert_eq!(operator.node("other").await.unwrap().state(), pb::NodeState::Ready);
    assert!(operator.allocation(&held.id).await.is_some());

    let first = tokio_stream::once(pb::ProfileRequest { node: "other".into(), ..Default::default() });
    assert_denied(
        AgentServiceClient::new(agent.channel()).profile(first).await.unwrap().into_inner().message().await,
    );
}

#[tokio::test]
async fn every_event_names_who_caused_it_also_after_a_restart() {
    let mut broker = Secured::start("--notice 0s").await;
    let (operator, ci) = (broker.as_operator(), launcher(&broker, "ci", "").await);
    let mut agent = broker.certificate("n", "--role agent").await.report([node("n", 8)]).await;
    let id = ci.grant(leased(600_000)).await.id;
    ci.renew(&id, Some(700_000)).await;
    let placements = vec![pb::PlacementChange { cpu_millis: Some(1), ..Default::default() }];
    ci.launcher()
        .resize(pb::ResizeRequest { id: id.clone(), placements, ..Default::default() })
        .await
        .unwrap();
    operator.revoke(&id, false).await;
    ci.release(&id).await.unwrap();
    Pipeline::open(&ci).await.cycle([cores(1)]).await;
    let mut watcher = operator.follow(0).await;
    ci.grant(leased(1)).await;
    watcher.until(EventType::Ended).await;
    operator.set_pool("p", 1).await;
    operator.drain("n").await;
    agent.send(pb::HeartbeatRequest { leaving: vec!["n".into()], ..Default::default() }).await.unwrap();

    broker.kill_and_boot().await;
    let events = broker.as_operator().history(1).await.unwrap();
    let (ci, operator) = ("token:ci", "token:operator");
    assert_eq!(
        events.iter().map(|event| &*event.actor).collect::<Vec<_>>(),
        ["cert:n", ci, ci, ci, operator, ci, ci, ci, ci, "broker", operator, operator, "cert:n"]
    );

    let open = Broker::plain("--insecure").await;
    open.set_pool("p", 1).await;
    assert_eq!(open.history(1).await.unwrap()[0].actor, "anonymous");
}
