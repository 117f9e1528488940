//! `allot usage`.

use std::time::Duration;

use serde_json::Value;
use tokio::time::sleep;

use super::*;

/// Long enough to show in the hours.
const A_WHILE: Duration = Duration::from_millis(300);

async fn total(broker: &Broker) -> Value {
    broker.run("usage --tenant lab --json").await.exits(0).json()[0].take()
}

fn hours(record: &Value, key: &str) -> f64 {
    record[key].as_f64().unwrap()
}

#[tokio::test]
async fn hours_stay_exact_across_a_resize_a_crash_and_compaction() {
    let mut broker = Broker::start("--keep-events 10").await;
    broker.report([pb::NodeCapacity { gpus: gpus(1), ..node("a", 600) }]).await;
    let request = pb::ResourceRequest { tenant: "lab".into(), cpu_millis: Some(2000), ..cards(1) };
    let id = broker.grant(request).await.id;
    sleep(A_WHILE).await;
    let gpus = vec![pb::GpuSample { id: "GPU-0".into(), millis: Some(250), ..Default::default() }];
    let samples = vec![pb::Sample { cpu_millis: Some(1000), gpus, ..Default::default() }];
    broker
        .launcher()
        .push_samples(pb::PushSamplesRequest { id: id.clone(), node: "a".into(), samples })
        .await
        .unwrap();
    let shown = total(&broker).await;
    let used = hours(&shown, "cpu_hours_used");
    assert!(used > 0.0 && (used / hours(&shown, "gpu_hours_used") - 4.0).abs() < 1e-9, "{shown}");
    broker.kill_and_boot().await;
    assert!(hours(&total(&broker).await, "gpu_hours_granted") >= hours(&shown, "gpu_hours_granted"));

    // The card's hours stop here, with two CPUs for each, and six CPUs run on.
    broker.run(&format!("resize {id} --cpus 6 --gpus 0")).await.exits(0);
    let with_card = hours(&total(&broker).await, "gpu_hours_granted");
    sleep(A_WHILE).await;
    broker.release(&id).await.unwrap();
    let ended = total(&broker).await;
    assert_eq!((hours(&ended, "gpu_hours_granted"), hours(&ended, "cpu_hours_used")), (with_card, used));
    let later_ms = (hours(&ended, "cpu_hours_granted") - 2.0 * with_card) / 6.0 * 3.6e6;
    assert!(later_ms >= 299.0 && (later_ms - later_ms.round()).abs() < 1e-6, "{later_ms}");

    let mut pipeline = Pipeline::open(&broker).await;
    let seq = broker.status().await.seq;
    eventually("the tenant's events to be deleted", async || {
        pipeline.cycle(vec![padded(8); 500]).await;
        (broker.status().await.oldest_seq > seq).then_some(())
    })
    .await;
    broker.kill_and_boot().await;
    assert_eq!((total(&broker).await, &ended["grants"]), (ended.clone(), &1.into()));
}

#[tokio::test]
async fn it_sums_by_period_and_keeps_names_as_text_in_a_spreadsheet() {
    let broker = Broker::start("").await;
    broker.report([node("a", 8)]).await;
    for tenant in ["=1+1", "007", "a;\"b\",c"] {
        broker
            .release(&broker.grant(pb::ResourceRequest { tenant: tenant.into(), ..cores(1) }).await.id)
            .await
            .unwrap();
    }
    let csv = broker.run("usage --csv").await.exits(0).stdout;
    let names: Vec<_> = csv.lines().map(|line| line.rsplitn(7, ',').last().unwrap()).collect();
    assert_eq!(names, ["tenant", r#""'007""#, r#""'=1+1""#, r#""a;""b"",c""#]);

    let first = async |flags: &str| {
        broker.run(&format!("usage --tenant 007 --json {flags}")).await.exits(0).json()[0].clone()
    };
    let day = first("--period day").await["period"].as_str().unwrap().to_owned();
    assert_eq!(first("--period month").await["period"], format!("{}01", &day[..8]));
    assert!(first("--period week").await["period"].as_str().unwrap() <= day.as_str());
    assert_eq!(first(&format!("--from {day} --to {day}")).await["grants"], 1);
    assert_eq!(
        [first("--to 2001-01-01").await, first("--from 9999-01-01").await],
        [Value::Null, Value::Null]
    );
    broker.run("usage --period day").await.exits(0).prints(&["CPU-HOURS GRANTED", "=1+1", &day]);
}

#[tokio::test]
async fn a_flood_of_names_refuses_no_new_tenant_and_leaves_the_sums_and_a_teams_account() {
    const NAMES: usize = 102_000;
    const AT_ONCE: usize = 1000;
    let mut broker = Broker::start("").await;
    broker.report([node("a", 64)]).await;
    let of = |tenant: String, cpu_millis| pb::ResourceRequest { tenant, cpu_millis, ..Default::default() };
    let mut pipeline = Pipeline::open(&broker).await;
    pipeline.cycle(vec![of("team".into(), Some(1000)); 3]).await;
    for first in (0..NAMES).step_by(AT_ONCE) {
        pipeline.cycle((first..first + AT_ONCE).map(|number| of(format!("t{number}"), Some(1)))).await;
    }
    broker.process().says("merged into").await;

    let accounts = async |broker: &Broker| connect(broker).usage(&Default::default()).await.unwrap();
    let before = accounts(&broker).await;
    let grants =
        |tenant: &str| before.iter().find(|record| record.tenant == tenant).map(|record| record.grants);
    assert!(before.len() <= 100_000 + AT_ONCE && grants("(retired)") >= Some(1000), "{}", before.len());
    assert_eq!(grants("team"), Some(3));
    assert_eq!(before.iter().map(|record| record.grants as usize).sum::<usize>(), NAMES + 3);
    broker.kill_and_boot().await;
    assert!(accounts(&broker).await == before, "the restart changed the accounts");
}

#[tokio::test]
async fn by_user_it_splits_each_tenants_line_and_keeps_names_as_text() {
    let mut broker = Broker::start("").await;
    broker.report([node("a", 8)]).await;
    for (tenant, user) in [("lab", "ada"), ("lab", "=1+1"), ("lab", ""), ("lab", "ada"), ("ops", "ada")] {
        let id = broker
            .grant(pb::ResourceRequest { tenant: tenant.into(), user: user.into(), ..cores(1) })
            .await
            .id;
        sleep(A_WHILE / 10).await;
        let samples =
            vec![pb::Sample { cpu_millis: Some(if user == "ada" { 1000 } else { 0 }), ..Default::default() }];
        let push = pb::PushSamplesRequest { id: id.clone(), node: "a".into(), samples };
        broker.launcher().push_samples(push).await.unwrap();
        broker.release(&id).await.unwrap();
    }
    let csv = broker.run("usage --by user --csv").await.exits(0).stdout;
    let names: Vec<_> = csv.lines().map(|line| line.rsplitn(7, ',').last().unwrap()).collect();
    assert_eq!(
        names,
        ["tenant,user", r#""lab","'(unknown)""#, r#""lab","'=1+1""#, r#""lab","ada""#, r#""ops","ada""#]
    );

    broker.kill_and_boot().await;
    let (lab, users) = (total(&broker).await, broker.run("usage --tenant lab --by user --json").await.json());
    for key in ["cpu_hours_granted", "cpu_hours_used", "grants"] {
        let sum: f64 = users.as_array().unwrap().iter().map(|record| hours(record, key)).sum();
        assert!(sum > 0.0 && (sum / hours(&lab, key) - 1.0).abs() < 1e-12, "{key} of {users} and {lab}");
    }
    assert_eq!((&users[2]["cpu_hours_used"], &users[2]["grants"]), (&lab["cpu_hours_used"], &2.into()));
    let table = broker.run("usage --user ada").await.exits(0).prints(&["USER", "lab", "ops"]).stdout;
    assert_eq!(table.lines().count(), 3, "{table}");
    assert!(!broker.run("usage").await.exits(0).stdout.contains("USER"));
    broker.run("usage --user ada --by tenant").await.exits(2).complains(&["--user"]);
}

#[tokio::test]
async fn by_user_the_pages_leave_nobody_out_and_repeat_nobody() {
    let broker = Broker::start("").await;
    broker.report([node("a", 64)]).await;
    // The first page ends with a tenant of one user, and the second within a tenant.
    let tenant = |number| ["a", "b", "c"][usize::from(number >= 999) + usize::from(number >= 1000)];
    let owners: Vec<_> =
        (0..2100).map(|number| (tenant(number).to_owned(), format!("u{number:04}"))).collect();
    let request =
        |(tenant, user)| pb::ResourceRequest { tenant, user, cpu_millis: Some(1), ..Default::default() };
    Pipeline::open(&broker).await.cycle(owners.iter().cloned().map(request)).await;
    let records = connect(&broker).usage(&allotment_client::UsageQuery::new().by_user(true)).await.unwrap();
    assert!(records.into_iter().map(|record| (record.tenant, record.user)).eq(owners));
}
