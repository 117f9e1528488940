//! The broker's part in profiling, with samples that the test pushes: verdicts, endings and restarts.

use allotment_tests::pb::RuleStatus::{InProgress, IssuesFound, NoIssuesFound, Stopped};
use allotment_tests::pb::{ErrorReason, EventType, event::Subject};
use futures_util::future::join_all;
use serde_json::Value;
use tonic::Code;

use super::*;

/// Well past the patience of [`idle_rule`].
pub(super) const PLENTY: usize = 40;

pub(super) fn idle_rule() -> pb::ProfilerRuleConfiguration {
    builtin("IdleAllocation", &[("patience", "10")])
}

/// Two cores, with a rule that idleness trips and one that never fires.
fn watched() -> pb::ResourceRequest {
    ruled(cores(2), [idle_rule(), builtin("OverallSystemUsage", &[("patience", "10")])])
}

pub(super) async fn one_node(flags: &str) -> Broker {
    let broker = Broker::start(flags).await;
    broker.report([node("a", 64)]).await;
    broker
}

/// The statuses in an allocation's `report.json` under the default root, if it is there.
pub(super) fn stored_statuses(broker: &Broker, id: &str) -> Option<Vec<String>> {
    let path = broker.data_dir().join(format!("reports/opt/ml/processing/output/rule/{id}/report.json"));
    let report: Value = serde_json::from_slice(&std::fs::read(path).ok()?).unwrap();
    Some(report["rules"].as_array()?.iter().map(|rule| rule["status"].as_str().unwrap().to_owned()).collect())
}

/// Each event of an allocation: its type or, for a verdict, the rule and its status.
pub(super) async fn story(rpc: &Rpc, id: &str) -> Vec<String> {
    let tell = |event: pb::Event| match (event.r#type(), event.subject?) {
        (kind, Subject::Allocation(allocation)) if allocation.id == id => Some(format!("{kind:?}")),
        (_, Subject::Judgement(judged)) if judged.allocation_id == id => {
            judged.verdict.map(|verdict| format!("{} {:?}", verdict.name, verdict.status()))
        }
        _ => None,
    };
    let mut story: Vec<String> = rpc.history(1).await.unwrap().into_iter().filter_map(tell).collect();
    // A final verdict's words may be brought up to date once.
    story.dedup();
    story
}

#[tokio::test]
async fn a_verdict_is_an_event_and_all_are_final_and_stored_before_the_release() {
    let broker = one_node("").await;
    let id = broker.grant(watched()).await.id;
    let filter = Some(pb::Filter { allocation_ids: vec![id.clone()], ..Default::default() });
    let mut watcher = broker.watch(pb::WatchRequest { filter, ..Default::default() }).await.unwrap();
    assert_eq!(statuses(&broker, &id).await, [InProgress, InProgress]);

    push(&broker, &id, vec![using(0); PLENTY]).await;
    assert_eq!(watcher.event().await.r#type(), EventType::Judged);
    assert_eq!(statuses(&broker, &id).await, [IssuesFound, InProgress]);
    assert_eq!(stored_statuses(&broker, &id), None);

    assert!(!broker.release(&id).await.unwrap().already_ended);
    assert_eq!(stored_statuses(&broker, &id).unwrap(), ["IssuesFound", "NoIssuesFound"]);
    assert_eq!(
        story(&broker, &id).await,
        ["Granted", "IdleAllocation IssuesFound", "OverallSystemUsage NoIssuesFound", "Ended"]
    );
    let report = report(&broker, &id).await;
    let cpu = report.usage.iter().find(|usage| usage.name == "cpu_millis").unwrap();
    assert_eq!((report.ended, report.samples, cpu.granted, cpu.peak), (true, PLENTY as i64, 2000, 0));
    assert!(report.json.contains(&id) && report.html.contains(&id));
    assert_eq!(report.deliveries[0].state(), pb::DeliveryState::Delivered);
}

#[tokio::test]
async fn samples_show_beside_the_grant_and_stay_out_of_the_journal() {
    let broker = one_node("").await;
    let (plain, judged) = (broker.grant(cores(2)).await.id, broker.grant(watched()).await.id);
    assert_eq!(broker.allocation(&plain).await.unwrap().used, None);
    let journal = || std::fs::metadata(broker.data_dir().join("journal.db-wal")).unwrap().len();
    let before = (broker.status().await.seq, journal());

    for id in [&plain, &judged] {
        push(&broker, id, vec![using(1900); 1000]).await;
        push(&broker, id, vec![using(1800), using(1700)]).await;
    }
    let listed = broker.allocation_pages(Default::default()).await.concat();
    let expected = pb::Used { cpu_millis: Some(1700), memory_bytes: Some(GIB), ..Default::default() };
    assert_eq!(listed.iter().map(|it| it.used).collect::<Vec<_>>(), [Some(expected); 2]);
    assert_eq!(broker.allocation(&plain).await.unwrap().used, Some(expected));
    assert_eq!(report(&broker, &judged).await.samples, 1002);
    assert_eq!((broker.status().await.seq, journal()), before);
}

#[tokio::test]
async fn every_ending_makes_the_verdicts_final_and_stores_the_report() {
    let broker = one_node("--notice 0s").await;
    for ending in ["pipeline", "force", "lease", "node"] {
        let ttl_ms = (ending == "lease").then_some(3000);
        let id = broker.grant(pb::ResourceRequest { ttl_ms, ..watched() }).await.id;
        push(&broker, &id, vec![using(1900); PLENTY]).await;
        match ending {
            "pipeline" => drop(Pipeline::open(&broker).await.call([release_call(&id)]).await.unwrap()),
            "force" => drop(broker.revoke(&id, true).await),
            "node" => drop(broker.run("remove a --force").await.exits(0)),
            _ => {}
        }
        let stored = eventually(ending, async || stored_statuses(&broker, &id)).await;
        assert_eq!(stored, ["NoIssuesFound", "NoIssuesFound"], "{ending}");
        assert_eq!(
            story(&broker, &id).await,
            ["Granted", "Ended", "IdleAllocation NoIssuesFound", "OverallSystemUsage NoIssuesFound"]
        );
        assert!(broker.release(&id).await.unwrap().already_ended);
    }
}

#[tokio::test]
async fn releases_at_once_all_succeed_and_one_of_them_ends_it() {
    let broker = one_node("").await;
    let id = broker.grant(watched()).await.id;
    push(&broker, &id, vec![using(1900); 3]).await;
    let answers = join_all((0..8).map(|_| broker.release(&id))).await;
    assert_eq!(answers.into_iter().filter(|answer| !answer.as_ref().unwrap().already_ended).count(), 1);
    assert_eq!(
        story(&broker, &id).await,
        ["Granted", "IdleAllocation Stopped", "OverallSystemUsage Stopped", "Ended"]
    );
}

#[tokio::test]
async fn after_a_restart_final_verdicts_stand_and_the_others_are_judged_anew() {
    let mut broker = one_node("").await;
    let (ended, live) = (broker.grant(watched()).await.id, broker.grant(watched()).await.id);
    for id in [&ended, &live] {
        push(&broker, id, vec![using(0); PLENTY]).await;
    }
    broker.release(&ended).await.unwrap();
    let (kept, fired) = (report(&broker, &ended).await, verdicts(&broker, &live).await.remove(0));
    broker.kill_and_boot().await;

    assert_eq!(report(&broker, &ended).await, kept);
    assert_eq!(report(&broker, &live).await.samples, 0);
    // So many that a slow restart is no long gap beside them.
    push(&broker, &live, vec![using(0); 1000]).await;
    broker.release(&live).await.unwrap();
    let after = verdicts(&broker, &live).await;
    assert_eq!((&after[0], fired.status(), after[1].status()), (&fired, IssuesFound, NoIssuesFound));
}

#[tokio::test]
async fn after_a_restart_a_report_keeps_its_findings_and_gives_no_advice_on_the_life_that_it_missed() {
    let mut broker = one_node("").await;
    let id = broker.grant(ruled(cores(4), [builtin("ProfilerReport", &[("patience", "3")])])).await.id;
    push(&broker, &id, vec![using(0); 3]).await;
    statuses_become(&broker, &id, &[IssuesFound]).await;
    broker.kill();
    // Longer than the least gap that counts.
    tokio::time::sleep(std::time::Duration::from_millis(5100)).await;
    broker.boot().await;
    push(&broker, &id, vec![using(500); 4]).await;
    broker.release(&id).await.unwrap();

    let parts = verdicts(&broker, &id).await.remove(0).parts;
    let (idle, over_requested) = (&parts[0], &parts[1]);
    assert_eq!((idle.status(), over_requested.status(), &*over_requested.advice), (IssuesFound, Stopped, ""));
    assert!(over_requested.message.contains("No sample covers"), "{over_requested:?}");
    assert!(parts.iter().all(|part| part.status() != InProgress), "{parts:?}");
}

#[tokio::test]
async fn rules_that_a_restart_cut_off_after_the_ending_are_stopped() {
    let mut broker = Broker::start_with_faults("").await;
    broker.report([node("a", 8)]).await;
    let id = broker.grant(watched()).await.id;
    push(&broker, &id, vec![using(1900); PLENTY]).await;
    // The ending is written, and the broker dies as it syncs, before anything can follow it.
    broker.faults().set_disk(Disk::Stalled);
    let pipeline = Pipeline::open(&broker).await;
    pipeline.send(vec![pb::Operation { tag: 0, call: Some(release_call(&id)) }]);
    broker.faults().struck().await;
    broker.kill();
    broker.faults().set_disk(Disk::Working);
    broker.boot().await;

    assert_eq!(eventually("the report", async || stored_statuses(&broker, &id)).await, ["Stopped"; 2]);
    assert!(verdicts(&broker, &id).await.iter().all(|verdict| verdict.message.contains("restarted")));
}

#[tokio::test]
async fn a_verdict_whose_write_failed_is_recorded_once_the_disk_works() {
    let broker = Broker::start_with_faults("").await;
    broker.report([node("a", 8)]).await;
    let id = broker.grant(watched()).await.id;
    broker.faults().set_disk(Disk::Full);
    push(&broker, &id, vec![using(0); PLENTY]).await;
    broker.health_becomes(false).await;
    assert_eq!(broker.release(&id).await.unwrap_err().code(), Code::Unavailable);
    broker.faults().set_disk(Disk::Working);
    broker.health_becomes(true).await;

    let fired = async || (broker.allocation(&id).await?.verdicts[0].status() == IssuesFound).then_some(());
    eventually("the verdict", fired).await;
    broker.release(&id).await.unwrap();
    assert_eq!(stored_statuses(&broker, &id).unwrap(), ["IssuesFound", "NoIssuesFound"]);
}

#[tokio::test]
async fn past_the_limit_rules_stop_and_say_so_until_there_is_room() {
    let broker = one_node("--max-profiled 1").await;
    let (first, second) = (broker.grant(watched()).await.id, broker.grant(watched()).await.id);
    statuses_become(&broker, &second, &[Stopped, Stopped]).await;
    assert!(verdicts(&broker, &second).await[0].advice.contains("max_profiled"));
    assert_eq!(report(&broker, &second).await.deliveries, []);
    assert_eq!(statuses(&broker, &first).await, [InProgress, InProgress]);

    broker.release(&first).await.unwrap();
    let third = broker.grant(watched()).await.id;
    push(&broker, &third, vec![using(0); PLENTY]).await;
    assert_eq!(statuses(&broker, &third).await, [IssuesFound, InProgress]);
}

#[tokio::test]
async fn samples_that_do_not_fit_are_refused_with_the_choices() {
    let broker = Broker::start("").await;
    broker.report([pb::NodeCapacity { gpus: gpus(1), ..node("a", 1) }, node("b", 1)]).await;
    let parts = vec![cards(1), cores(1)];
    let id = broker.grant(ruled(pb::ResourceRequest { parts, ..Default::default() }, [idle_rule()])).await.id;
    let on_card = |id: &str| pb::Sample {
        gpus: vec![pb::GpuSample { id: id.into(), ..Default::default() }],
        ..using(0)
    };
    for (node, samples, complaint) in [
        ("", vec![using(0)], "a, b"),
        ("c", vec![using(0)], "a, b"),
        ("a", vec![], "at least one"),
        ("a", vec![using(0); 1001], "may have 1000"),
        ("a", vec![using(0), using(-1)], "samples[1].cpu_millis"),
        ("a", vec![using(0), on_card("0")], "GPU-0"),
        ("b", vec![on_card("GPU-0")], "there is none"),
    ] {
        let status = push_on(&broker, &id, node, samples).await.unwrap_err();
        assert!(status.code() == Code::InvalidArgument && status.message().contains(complaint), "{status:?}");
    }
    assert_eq!(broker.allocation(&id).await.unwrap().used, None);

    broker.release(&id).await.unwrap();
    let late = push_on(&broker, &id, "a", vec![using(0)]).await;
    assert_refused(late, Code::NotFound, ErrorReason::UnknownAllocation);
    for id in [&broker.grant(cores(1)).await.id, "nonsense"] {
        assert_refused(try_report(&broker, id).await, Code::NotFound, ErrorReason::NoReport);
    }
}

#[tokio::test]
async fn a_bad_rule_is_refused_with_the_choices_also_on_the_pipeline() {
    let broker = one_node("").await;
    let mut pipeline = Pipeline::open(&broker).await;
    let uploaded = pb::ProfilerRuleConfiguration { s3_output_path: "s3://bucket/x".into(), ..idle_rule() };
    for (rule, complaints) in [
        (builtin("Idle", &[]), &["request.profiler_rules[0]", "IdleAllocation"]),
        (builtin("IdleAllocation", &[("patient", "1")]), &["patient", "patience"]),
        (uploaded, &["request.profiler_rules[0].s3_output_path", "s3_prefixes"]),
    ] {
        let status = broker.request(ruled(cores(1), [rule.clone()])).await.unwrap_err();
        assert!(complaints.iter().all(|text| status.message().contains(text)), "{status:?}");
        let outcome = pipeline.call([request_call(ruled(cores(1), [rule]))]).await.unwrap().remove(0);
        let Some(pb::outcome::Result::Failure(failure)) = outcome.result else { panic!("{outcome:?}") };
        assert_eq!((&*failure.message, status.code()), (status.message(), Code::InvalidArgument));
    }
    assert_eq!(broker.status().await.allocations, 0);
}
