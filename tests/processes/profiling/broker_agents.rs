//! The `Profile` stream, with agents that the test plays.

use allotment_tests::pb::RuleStatus::{Error, InProgress, IssuesFound, NoIssuesFound, Stopped, Stopping};
use allotment_tests::pb::agent_service_client::AgentServiceClient;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Streaming};

use super::broker::{PLENTY, idle_rule, stored_statuses, story};
use super::*;

struct Agent {
    node: String,
    requests: mpsc::UnboundedSender<pb::ProfileRequest>,
    responses: Streaming<pb::ProfileResponse>,
}

impl Agent {
    async fn call(rpc: &Rpc, node: &str, instance: &str) -> Self {
        let (requests, receiver) = mpsc::unbounded_channel();
        let first = pb::ProfileRequest { node: node.into(), instance: instance.into(), ..Default::default() };
        requests.send(first).unwrap();
        let call =
            AgentServiceClient::new(rpc.channel()).profile(UnboundedReceiverStream::new(receiver)).await;
        Self { node: node.into(), requests, responses: call.unwrap().into_inner() }
    }

    /// With the first response.
    async fn open(rpc: &Rpc, node: &str) -> (Self, pb::ProfileResponse) {
        let mut agent = Self::call(rpc, node, "").await;
        let first = agent.next().await.unwrap();
        (agent, first)
    }

    async fn next(&mut self) -> Result<pb::ProfileResponse, Status> {
        Ok(soon("a response", self.responses.message()).await?.expect("the stream goes on"))
    }

    async fn until(&mut self, wanted: impl Fn(&pb::ProfileResponse) -> bool) -> pb::ProfileResponse {
        loop {
            let response = self.next().await.unwrap();
            if wanted(&response) {
                return response;
            }
        }
    }

    fn send(&self, request: pb::ProfileRequest) {
        self.requests.send(pb::ProfileRequest { node: self.node.clone(), ..request }).unwrap();
    }

    /// Reads one response, which is the answer unless an unasked one was waiting.
    async fn measure(&mut self, id: &str, samples: Vec<pb::Sample>) -> pb::ProfileResponse {
        let samples = vec![pb::Samples { allocation_id: id.into(), samples }];
        self.send(pb::ProfileRequest { samples, ..Default::default() });
        self.next().await.unwrap()
    }

    fn say(&self, id: &str, status: RuleStatus, exited: bool) {
        let verdict = Some(pb::Verdict { name: "mine".into(), status: status.into(), ..Default::default() });
        let results = vec![pb::EvaluationResult { allocation_id: id.into(), verdict, exited }];
        self.send(pb::ProfileRequest { results, ..Default::default() });
    }
}

/// Jobs fit only on `work`, and evaluators only on `judge`.
async fn report_pair(rpc: &Rpc) {
    let judge = pb::NodeCapacity { evaluator_images: vec!["image".into()], ..node("judge", 1) };
    rpc.report([node("work", 8), judge]).await;
}

/// A broker, and an allocation with a custom rule and a built-in one.
async fn evaluated() -> (Broker, String) {
    let broker = Broker::start("").await;
    report_pair(&broker).await;
    let id = broker.grant(ruled(cores(2), [custom("mine", "image"), idle_rule()])).await.id;
    (broker, id)
}

async fn cpu_used(rpc: &Rpc, id: &str) -> Option<i64> {
    rpc.allocation(id).await.unwrap().used?.cpu_millis
}

#[tokio::test]
async fn only_the_agent_that_speaks_for_a_node_is_heard_and_only_its_newest_stream() {
    let broker = Broker::start("").await;
    broker.report([node("a", 1)]).await;
    for (node, instance) in [("b", ""), ("a", "another")] {
        let refused = Agent::call(&broker, node, instance).await.next().await.unwrap_err();
        assert_eq!(refused.code(), Code::FailedPrecondition);
    }
    let (mut older, _) = Agent::open(&broker, "a").await;
    let (mut newer, _) = Agent::open(&broker, "a").await;
    assert_eq!(older.next().await.unwrap_err().code(), Code::Aborted);

    newer.send(pb::ProfileRequest { samples: vec![Default::default(); 4097], ..Default::default() });
    assert!(newer.next().await.unwrap_err().message().contains("may have 4096"));
}

#[tokio::test]
async fn an_agent_hears_of_rules_unasked_and_of_other_grants_when_it_asks() {
    let broker = Broker::start("--sample-period 50ms").await;
    broker.report([pb::NodeCapacity { gpus: gpus(1), ..node("a", 8) }]).await;
    let (mut agent, first) = Agent::open(&broker, "a").await;
    assert_eq!((first.sample_period_ms, first.report_period_ms, first.has_grants), (50, 5000, true));
    let listed = |response: pb::ProfileResponse| {
        let each = response.grants.into_iter().map(|it| (it.allocation_id, it.gpus.len(), it.has_rules));
        response.has_grants.then(|| each.collect::<Vec<_>>())
    };

    let plain = (broker.grant(cards(1)).await.id, 1, false);
    assert_eq!(listed(agent.measure(&plain.0, vec![using(700)]).await), Some(vec![plain.clone()]));
    assert_eq!(cpu_used(&broker, &plain.0).await, Some(700));
    broker.revoke(&plain.0, false).await;
    assert_eq!(listed(agent.measure(&plain.0, vec![]).await), None);

    let judged = (broker.grant(ruled(cores(1), [idle_rule()])).await.id, 0, true);
    assert_eq!(listed(agent.next().await.unwrap()), Some(vec![plain.clone(), judged.clone()]));
    broker.release(&judged.0).await.unwrap();
    assert_eq!(listed(agent.next().await.unwrap()), Some(vec![plain]));
}

#[tokio::test]
async fn usage_sums_the_nodes_prefers_pushed_samples_and_drops_stale_ones() {
    let broker = Broker::start("--suspect-after 3s").await;
    let _beating = FakeAgent::start(&broker, [node("a", 1), node("b", 1)]).await;
    let id =
        broker.grant(pb::ResourceRequest { parts: vec![cores(1), cores(1)], ..Default::default() }).await.id;
    let ((mut a, _), (mut b, _)) = (Agent::open(&broker, "a").await, Agent::open(&broker, "b").await);

    push_on(&broker, &id, "a", vec![using(900)]).await.unwrap();
    a.measure(&id, vec![using(1)]).await;
    b.measure(&id, vec![using(50)]).await;
    assert_eq!(cpu_used(&broker, &id).await, Some(950));
    eventually("b's sample to go stale", async || cpu_used(&broker, &id).await.filter(|&cpu| cpu == 900))
        .await;
}

#[tokio::test]
async fn a_release_waits_for_the_evaluator_whose_word_counts_only_from_its_own_node() {
    let (broker, id) = evaluated().await;
    let (mut work, _) = Agent::open(&broker, "work").await;
    let (mut judge, first) = Agent::open(&broker, "judge").await;
    let [evaluation] = &first.evaluations[..] else { panic!("{first:?}") };
    assert_eq!(evaluation.rule, Some(custom("mine", "image")));
    assert_eq!((evaluation.granted.as_ref().unwrap().cpu_millis, first.grants.len()), (2000, 0));

    // The companion's node has no placement, so its samples are not the job's.
    judge.measure(&id, vec![using(1)]).await;
    assert_eq!(work.measure(&id, vec![using(1900); PLENTY]).await.evaluations, []);
    let mut seen = Vec::new();
    while seen.len() < PLENTY {
        let evaluation = judge.next().await.unwrap().evaluations.remove(0);
        assert!(evaluation.rule.is_none() && !evaluation.last);
        seen.extend(evaluation.samples.iter().map(|sample| sample.cpu_millis));
    }
    assert_eq!(seen, [Some(1900); PLENTY]);

    // The caller gives up, and the release goes on.
    tokio::select! {
        released = broker.release(&id) => panic!("it did not wait: {released:?}"),
        _ = judge.until(|response| response.evaluations[0].last) => {}
    }
    work.say(&id, NoIssuesFound, true);
    work.next().await.unwrap();
    assert_eq!(statuses(&broker, &id).await, [Stopping, NoIssuesFound]);
    judge.say(&id, IssuesFound, true);
    eventually("the release", async || broker.allocation(&id).await.is_none().then_some(())).await;
    assert_eq!(stored_statuses(&broker, &id).unwrap(), ["IssuesFound", "NoIssuesFound"]);
    assert_eq!(
        story(&broker, &id).await,
        ["Granted", "mine Stopping", "IdleAllocation NoIssuesFound", "mine IssuesFound", "Ended"]
    );
}

#[tokio::test]
async fn a_companion_whose_agent_never_calls_is_an_error_and_the_release_ends() {
    let (broker, id) = evaluated().await;
    assert!(!broker.release(&id).await.unwrap().already_ended);
    let verdict = verdicts(&broker, &id).await.remove(0);
    assert!(verdict.status() == Error && verdict.message.contains("on judge"), "{verdict:?}");
    assert_eq!(broker.audit().await.nodes["judge"].available.as_ref().unwrap().cpu_millis, 1000);
}

#[tokio::test]
async fn another_ending_stops_the_evaluator_and_keeps_a_final_verdict() {
    for (said, left) in [(InProgress, Stopped), (IssuesFound, IssuesFound)] {
        let (broker, id) = evaluated().await;
        let (mut judge, _) = Agent::open(&broker, "judge").await;
        judge.say(&id, said, false);
        assert_eq!(judge.next().await.unwrap().evaluations.len(), 1);
        broker.revoke(&id, true).await;
        assert_eq!(judge.next().await.unwrap().evaluations, []);
        assert_eq!(statuses(&broker, &id).await, [left, Stopped]);
    }
}

#[tokio::test]
async fn an_evaluator_goes_on_across_a_restart_of_the_broker() {
    let (mut broker, id) = evaluated().await;
    broker.kill_and_boot().await;
    report_pair(&broker).await;
    let (mut judge, first) = Agent::open(&broker, "judge").await;
    assert_eq!((&first.evaluations[0].allocation_id, first.evaluations[0].last), (&id, false));
    judge.say(&id, IssuesFound, true);
    assert_eq!(judge.next().await.unwrap().evaluations, []);
    assert_eq!(statuses(&broker, &id).await, [IssuesFound, InProgress]);
}
