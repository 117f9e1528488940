//! Where reports go: under the report root, and to a real S3 server.

use std::os::unix::fs::symlink;
use std::{fs, path::Path};

use allotment_tests::pb::DeliveryState::{Delivered, Failed, Pending};
use serde_json::Value;
use tonic::Code;

use super::*;

/// A rule that needs no samples.
fn going_to(name: &str, local_path: &str, s3_output_path: &str) -> pb::ProfilerRuleConfiguration {
    pb::ProfilerRuleConfiguration {
        local_path: local_path.into(),
        s3_output_path: s3_output_path.into(),
        ..builtin(name, &[("rule_to_invoke", "OverallSystemUsage")])
    }
}

fn asking(rules: impl Into<Vec<pb::ProfilerRuleConfiguration>>) -> pb::ResourceRequest {
    ruled(cores(1), rules)
}

fn s3_settings(s3: &S3Server, secret: &str) -> String {
    format!(
        "s3_prefixes = ['s3://profiles/team/', 's3://other']\ns3_endpoint = '{}'\ns3_region = 'eu-west-1'\n\
         s3_access_key_id = '{}'\ns3_secret_access_key = '{secret}'\n",
        s3.endpoint(),
        S3Server::ACCESS_KEY_ID
    )
}

fn configured(settings: &str) -> Broker {
    let broker = Broker::stopped("--config allot.toml");
    broker.sandbox.write("allot.toml", settings);
    broker
}

async fn started(settings: &str) -> Broker {
    let mut broker = configured(settings);
    broker.boot().await;
    broker.report([node("a", 4)]).await;
    broker
}

async fn deliveries_when(
    broker: &Broker,
    id: &str,
    wanted: impl Fn(&pb::Delivery) -> bool,
) -> Vec<pb::Delivery> {
    let probe = async || Some(report(broker, id).await.deliveries).filter(|all| all.iter().all(&wanted));
    eventually("the report's deliveries", probe).await
}

async fn settled(broker: &Broker, id: &str) -> Vec<pb::Delivery> {
    deliveries_when(broker, id, |delivery| delivery.state() != Pending).await
}

/// Grants and releases, and waits until each delivery has been tried.
async fn job(broker: &Broker, rule: pb::ProfilerRuleConfiguration) -> (String, Vec<pb::Delivery>) {
    let id = broker.grant(asking([rule])).await.id;
    broker.release(&id).await.unwrap();
    let tried = deliveries_when(broker, &id, |it| it.state() != Pending || !it.error.is_empty()).await;
    (id, tried)
}

fn states(deliveries: &[pb::Delivery]) -> Vec<pb::DeliveryState> {
    deliveries.iter().map(pb::Delivery::state).collect()
}

fn rule_names(json: &str) -> Vec<String> {
    let report: Value = serde_json::from_str(json).unwrap();
    report["rules"].as_array().unwrap().iter().map(|rule| rule["name"].as_str().unwrap().into()).collect()
}

fn names_under(dir: &Path) -> Vec<String> {
    files_under(dir).iter().map(|file| file.strip_prefix(dir).unwrap().display().to_string()).collect()
}

async fn assert_invalid(broker: &Broker, rule: pb::ProfilerRuleConfiguration, texts: &[&str]) {
    let status = broker.request(asking([rule.clone()])).await.unwrap_err();
    assert_eq!(status.code(), Code::InvalidArgument, "{rule:?}");
    for text in texts {
        assert!(status.message().contains(text), "no `{text}` in `{}`", status.message());
    }
}

#[tokio::test]
async fn each_place_gets_the_rules_that_name_it() {
    let s3 = S3Server::start().await;
    let mut broker = started(&s3_settings(&s3, S3Server::SECRET_ACCESS_KEY)).await;
    let rules = [
        going_to("first", "/x/y/", "s3://profiles/team/run 1+é"),
        going_to("second", "x//y", "s3://profiles/team/run 1+é/"),
        going_to("third", "", ""),
    ];
    let id = broker.grant(asking(rules)).await.id;
    assert_eq!(states(&report(&broker, &id).await.deliveries), [Pending; 3]);
    broker.release(&id).await.unwrap();

    let deliveries = settled(&broker, &id).await;
    let root = broker.data_dir().canonicalize().unwrap().join("reports");
    let (named, default) = (root.join("x/y").join(&id), root.join("opt/ml/processing/output/rule").join(&id));
    let key = format!("team/run 1+é/{id}");
    let locations =
        [named.display().to_string(), format!("s3://profiles/{key}"), default.display().to_string()];
    let delivered = |location| pb::Delivery { location, state: Delivered.into(), error: String::new() };
    assert_eq!(deliveries, locations.map(delivered));

    let read = |dir: &Path, name| fs::read_to_string(dir.join(name)).unwrap();
    assert_eq!(names_under(&named), ["report.html", "report.json"]);
    assert_eq!(rule_names(&read(&named, "report.json")), ["first", "second"]);
    assert_eq!(rule_names(&read(&default, "report.json")), ["third"]);
    assert_eq!(s3.keys().len(), 2);
    for (name, content_type) in
        [("report.json", "application/json"), ("report.html", "text/html; charset=utf-8")]
    {
        assert_eq!(s3.content(&format!("{key}/{name}")), read(&named, name));
        assert_eq!(s3.content_type(&format!("{key}/{name}")).await, content_type);
    }

    // What the broker shows does not rest on files that users can change.
    let before = report(&broker, &id).await;
    fs::remove_dir_all(root).unwrap();
    broker.kill_and_boot().await;
    assert_eq!(report(&broker, &id).await, before);
}

#[tokio::test]
async fn an_upload_waits_for_a_server_that_is_down() {
    let mut s3 = S3Server::stopped();
    let broker = started(&s3_settings(&s3, S3Server::SECRET_ACCESS_KEY)).await;
    let (id, tried) = job(&broker, going_to("r", "", "s3://profiles/team")).await;
    assert_eq!(states(&tried), [Delivered, Pending]);
    assert!(tried[1].error.contains("refused"), "{tried:?}");

    s3.boot().await;
    assert_eq!(states(&settled(&broker, &id).await), [Delivered; 2]);
    assert_eq!(rule_names(&s3.content(&format!("team/{id}/report.json"))), ["r"]);
}

#[tokio::test]
async fn a_waiting_upload_outlasts_a_restart_and_newer_reports() {
    let mut s3 = S3Server::stopped();
    let mut broker = started(&(s3_settings(&s3, S3Server::SECRET_ACCESS_KEY) + "keep_reports = 1")).await;
    let (old, tried) = job(&broker, going_to("r", "", "s3://profiles/team")).await;
    job(&broker, going_to("r", "", "")).await;

    broker.kill();
    s3.boot().await;
    broker.boot().await;
    eventually("the old report to go", async || (!Path::new(&tried[0].location).exists()).then_some(()))
        .await;
    assert_eq!(s3.keys(), [format!("team/{old}/report.html"), format!("team/{old}/report.json")]);
}

#[tokio::test]
async fn wrong_credentials_show_in_the_delivery_and_can_be_mended() {
    let s3 = S3Server::start().await;
    let mut broker = started(&s3_settings(&s3, "wrong-secret")).await;
    let (id, tried) = job(&broker, going_to("r", "", "s3://profiles/team")).await;
    assert!(tried[1].error.contains("SignatureDoesNotMatch"), "{tried:?}");
    assert_eq!((tried[1].state(), s3.keys()), (Pending, vec![]));
    assert!(!broker.terminate().await.stderr.contains("wrong-secret"));

    broker
        .sandbox
        .write("allot.toml", format!("s3_prefixes = ['s3://profiles']\ns3_endpoint = '{}'", s3.endpoint()));
    let mut serve = broker.sandbox.command(&format!(
        "serve --listen {} --data-dir data {}",
        broker.address(),
        broker.flags
    ));
    serve
        .env("AWS_ACCESS_KEY_ID", S3Server::ACCESS_KEY_ID)
        .env("AWS_SECRET_ACCESS_KEY", S3Server::SECRET_ACCESS_KEY);
    let _serving = Process::spawn(&mut serve);
    eventually("the upload", async || (s3.keys().len() == 2).then_some(())).await;
    assert_eq!(rule_names(&s3.content(&format!("team/{id}/report.json"))), ["r"]);
}

#[tokio::test]
async fn an_upload_fails_once_its_prefix_is_taken_away() {
    let mut s3 = S3Server::stopped();
    let settings = s3_settings(&s3, S3Server::SECRET_ACCESS_KEY);
    let mut broker = started(&settings).await;
    let (id, _) = job(&broker, going_to("r", "", "s3://profiles/team")).await;

    broker.kill();
    broker.sandbox.write("allot.toml", settings.replace("/team/", "/others/"));
    s3.boot().await;
    broker.boot().await;
    let upload = settled(&broker, &id).await.remove(1);
    assert!(upload.state() == Failed && upload.error.contains("s3://profiles/others/"), "{upload:?}");
    assert_eq!(s3.keys().len(), 0);
}

#[tokio::test]
async fn an_upload_is_given_up_after_a_day() {
    let (s3, elsewhere) = (S3Server::stopped(), Sandbox::default());
    elsewhere.write("allot.toml", s3_settings(&s3, S3Server::SECRET_ACCESS_KEY));
    let broker =
        Broker::start_with_faults(&format!("--config {}", elsewhere.path("allot.toml").display())).await;
    broker.report([node("a", 4)]).await;
    let (id, _) = job(&broker, going_to("r", "", "s3://profiles/team")).await;

    broker.faults().set_clock(1);
    let upload = settled(&broker, &id).await.remove(1);
    assert!(upload.state() == Failed && upload.error.contains("gave up"), "{upload:?}");
}

#[tokio::test]
async fn a_place_outside_the_prefixes_is_refused_with_them() {
    let s3 = S3Server::stopped();
    let broker = started(&s3_settings(&s3, S3Server::SECRET_ACCESS_KEY)).await;
    for url in
        ["s3://profiles/team-b", "s3://profiles/tea", "s3://profiles", "s3://profiles2/team", "s3://others/x"]
    {
        let texts = ["s3_output_path", "s3://profiles/team/, s3://other/"];
        assert_invalid(&broker, going_to("r", "", url), &texts).await;
    }
    let long = format!("s3://other/{}", "k".repeat(1000));
    for url in ["s3://profiles/team/../x", "profiles/team", &long] {
        assert_invalid(&broker, going_to("r", "", url), &["s3_output_path"]).await;
    }
    assert_eq!(broker.audit().await.allocations.len(), 0);

    let without = started("").await;
    assert_invalid(&without, going_to("r", "", "s3://profiles/team"), &["no uploads", "s3_prefixes"]).await;
}

#[tokio::test]
async fn bad_settings_keep_the_broker_from_starting() {
    let s3 = S3Server::stopped();
    let sound = s3_settings(&s3, "secret");
    let without = |key: &str| sound.lines().filter(|line| !line.contains(key)).collect::<Vec<_>>().join("\n");
    for (settings, texts) in [
        (without("access_key"), &["s3_access_key_id", "AWS_ACCESS_KEY_ID", "s3_instance_credentials"][..]),
        (without("s3_secret"), &["s3_secret_access_key is missing"]),
        (sound.replace("s3://other", "other"), &["s3_prefixes", "s3://BUCKET/PREFIX"]),
        (sound.replace("http://", ""), &["s3_endpoint", "http://HOST:PORT"]),
        ("report_root = '.'".to_owned(), &["report_root", "of their own"]),
    ] {
        configured(&settings).serve().finish().await.exits(2).complains(texts);
    }
}

#[tokio::test]
async fn a_path_that_leaves_the_root_is_refused_and_never_written() {
    let broker = started("report_root = 'root'").await;
    let (root, outside) = (broker.sandbox.path("root"), broker.sandbox.path("outside"));
    fs::create_dir_all(root.join("real")).unwrap();
    fs::create_dir(&outside).unwrap();
    broker.sandbox.write("root/file", "");
    for (target, link) in
        [(&*outside, "absolute"), ("../outside".as_ref(), "relative"), ("real".as_ref(), "inner")]
    {
        symlink(target, root.join(link)).unwrap();
    }
    let (name, deep, long) = ("n".repeat(256), "d/".repeat(33), format!("{}/", "n".repeat(255)).repeat(16));
    for (path, text) in [
        ("../outside", ".."),
        ("real/../../outside", ".."),
        ("absolute", "leaves the report root"),
        ("/relative/new", "leaves the report root"),
        ("file/new", "Not a directory"),
        (&name, "255"),
        (&deep, "32"),
        (&long, "room for"),
    ] {
        assert_invalid(&broker, going_to("r", path, ""), &["local_path", text]).await;
    }

    // A link that appears after the grant is found when the report is written.
    let rules = [
        going_to("a", "later/new", ""),
        going_to("b", "inner", ""),
        going_to("c", outside.to_str().unwrap(), ""),
    ];
    let id = broker.grant(asking(rules)).await.id;
    symlink("../outside", root.join("later")).unwrap();
    broker.sandbox.write("victim", "untouched");
    fs::create_dir(root.join("real").join(&id)).unwrap();
    symlink("../../../victim", root.join("real").join(&id).join("report.json")).unwrap();
    broker.release(&id).await.unwrap();

    let deliveries = settled(&broker, &id).await;
    assert_eq!(states(&deliveries), [Failed, Delivered, Delivered]);
    assert!(deliveries[0].error.contains("leaves the report root"), "{deliveries:?}");
    assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
    assert_eq!(fs::read_to_string(broker.sandbox.path("victim")).unwrap(), "untouched");
}

#[tokio::test]
async fn a_root_that_cannot_be_written_holds_up_only_its_delivery_and_only_until_it_can() {
    let s3 = S3Server::start().await;
    let broker = started(&(s3_settings(&s3, S3Server::SECRET_ACCESS_KEY) + "report_root = 'root'")).await;
    // Unlike a mode, this stops the superuser too.
    broker.sandbox.write("root", "");
    let (id, tried) = job(&broker, going_to("r", "x", "s3://profiles/team")).await;
    assert_eq!(states(&tried), [Pending, Delivered]);
    assert!(tried[0].error.contains("report root"), "{tried:?}");
    assert_eq!(rule_names(&report(&broker, &id).await.json), ["r"]);

    fs::remove_file(broker.sandbox.path("root")).unwrap();
    assert_eq!(states(&settled(&broker, &id).await), [Delivered, Delivered]);
    assert!(broker.sandbox.path("root/x").join(&id).join("report.json").exists());
}

#[tokio::test]
async fn a_copy_that_cannot_be_kept_fails_only_the_uploads() {
    let s3 = S3Server::stopped();
    let broker = started(&s3_settings(&s3, S3Server::SECRET_ACCESS_KEY)).await;
    broker.sandbox.write("data/kept-reports", "");
    let (_, tried) = job(&broker, going_to("r", "", "s3://profiles/team")).await;
    assert_eq!(states(&tried), [Delivered, Failed]);
    assert!(tried[1].error.contains("cannot keep the report"), "{tried:?}");
}

#[tokio::test]
async fn only_the_newest_reports_stay_and_nothing_else_is_deleted() {
    let mut broker = started("report_root = 'root'\nkeep_reports = 2").await;
    let root = broker.sandbox.path("root");
    fs::create_dir_all(root.join("operators")).unwrap();
    job(&broker, going_to("r", "operators/made/deep", "")).await;
    job(&broker, going_to("r", "operators/made", "")).await;
    let (annotated, _) = job(&broker, going_to("r", "x", "")).await;
    broker.sandbox.write(&format!("root/x/{annotated}/notes.txt"), "");

    broker.kill_and_boot().await;
    broker.report([node("a", 4)]).await;
    let mut expected = vec![format!("x/{annotated}/notes.txt")];
    for _ in 0..2 {
        let (id, _) = job(&broker, going_to("r", "y", "")).await;
        expected.extend(["html", "json"].map(|kind| format!("y/{id}/report.{kind}")));
    }
    // A report is shown as delivered just before older ones are deleted.
    let own = broker.data_dir().join("kept-reports");
    let copies =
        || fs::read_dir(&own).unwrap().filter(|it| it.as_ref().unwrap().path().extension().is_some()).count();
    eventually("two reports, of two files each", async || (copies() == 4).then_some(())).await;
    assert_eq!(names_under(&root), expected);
    assert_eq!(fs::read_dir(root.join("operators")).unwrap().count(), 0);
}

#[tokio::test]
async fn a_copy_of_the_data_directory_shows_and_deletes_its_own_reports() {
    let mut old = started("keep_reports = 1").await;
    let (id, _) = job(&old, going_to("r", "x", "")).await;
    old.kill();
    let mut new = configured("keep_reports = 1");
    let copied = std::process::Command::new("cp").arg("-aT").args([old.data_dir(), new.data_dir()]).status();
    assert!(copied.unwrap().success());
    new.boot().await;
    new.report([node("a", 4)]).await;

    let own = new.data_dir().join("reports/x").join(&id);
    let shown = deliveries_when(&new, &id, |it| it.state() == Delivered).await;
    assert_eq!(Path::new(&shown[0].location), own.canonicalize().unwrap());
    job(&new, going_to("r", "y", "")).await;
    eventually("the copy's report is deleted", async || (!own.parent().unwrap().exists()).then_some(()))
        .await;
    assert_eq!(names_under(&old.data_dir().join("reports")).len(), 2);
}
