//! *Own*: a job runs as the Unix user that its submitter's credential proves. Its command, environment and output go
//! only to that user, to operators, and to the nodes that run it.

use allotment_tests::*;

use crate::jobs::{HOLD, Site, me};

#[tokio::test]
async fn a_credential_without_a_unix_user_cannot_submit_whatever_name_it_claims() {
    let site = Site::start("", &["a"]).await;
    // The command line claims its login name.
    for token in [shared_token("operator"), &site.token("ci --role launcher").await] {
        site.run_with(token, "submit -- true")
            .await
            .exits(1)
            .complains(&["proves no Unix user", "--user USER"]);
        site.run_with(token, "exec -- true").await.exits(125);
        let id = site.run_with(token, &format!("request -q --user {}", me())).await.exits(0).stdout;
        site.run_with(token, &format!("exec --allocation {id} -- true"))
            .await
            .exits(125)
            .complains(&["proves no Unix user"]);
    }
    let open = Broker::plain("--insecure").await;
    open.sandbox
        .run(&format!("submit --broker {} -- true", open.address()))
        .await
        .exits(1)
        .complains(&["proves no Unix user"]);
}

#[tokio::test]
async fn others_see_that_a_job_exists_and_nothing_of_its_work() {
    let site = Site::start("", &["a"]).await;
    site.broker.sandbox.write("lines", "secret\n");
    site.submit("--each-line lines --env KEY=secret", &format!("echo secret; {HOLD}")).await;
    site.submit("--chdir /secret", "true").await;
    site.started("1_0.1").await;
    site.ended(2).await;
    let id = site.run("allocations -q").await.stdout;
    for role in ["viewer", "launcher", "launcher --user other"] {
        let token = site.token(&format!("a-{} --role {role}", role.replace(' ', ""))).await;
        for args in [
            "jobs --json",
            "jobs 1 --json",
            "jobs 2 --json",
            "watch --from 1 --no-follow --json",
            "allocations --json",
        ] {
            let shown = site.run_with(&token, args).await.exits(0).stdout;
            assert!(shown.contains(&me()) && !shown.contains("secret"), "{role} {args}: {shown}");
        }
        for args in [
            "logs 1",
            "retry 2",
            "resume 1",
            "cancel 1 --signal USR1",
            &format!("exec --allocation {id} -- true"),
        ] {
            assert!(matches!(site.run_with(&token, args).await.code, Some(1 | 125)), "{role} {args}");
        }
    }
    let other = site.token("other --role launcher --user other").await;
    site.run_with(&other, "cancel 1").await.exits(1).complains(&["belongs to user"]);
    let stranger = site.token(&format!("stranger --role launcher --tenant far --user {}", me())).await;
    assert_eq!(site.run_with(&stranger, "jobs --json").await.stdout, "[]\n");
    site.run_with(&stranger, "submit --after 1 -- true").await.exits(1).complains(&["another tenant's"]);
    site.broker.run("logs 1").await.exits(0).prints(&["secret"]);
    site.broker.run("jobs 2").await.prints(&["/secret"]);
}

#[tokio::test]
async fn a_node_gets_only_the_jobs_that_its_agent_was_told_to_run() {
    let site = Site::start("", &[]).await;
    let mut silent = site.broker.spawn("agent --name silent --cpus 1 --no-nvml");
    silent.says("reporting").await;
    site.run("submit -- true").await.exits(4).complains(&["no node that is ready runs jobs"]);
    if !can_change_user() {
        return;
    }
    let mut of_all = site.broker.spawn("agent --name all --cpus 1 --no-nvml --run-jobs");
    of_all.says("reporting").await;
    site.run("submit -- true").await.exits(4).complains(&["--allow-root-jobs"]);

    let sandbox = &site.broker.sandbox;
    let flags = format!("agent --name one --cpus 1 --no-nvml --run-jobs --broker {}", site.broker.address());
    let mut of_one = Process::spawn(&mut sandbox.command_as(54_322, &flags));
    of_one.says("reporting").await;
    let (nobody, unknown) = (
        site.token("n --role launcher --user nobody").await,
        site.token("u --role launcher --user no-such").await,
    );
    site.run_with(&nobody, "submit --node one -- true").await.exits(4);
    site.run_with(&unknown, "submit --follow -- true")
        .await
        .exits(1)
        .complains(&["there is no user \"no-such\""]);

    // Files are opened as the user, so a link leads to nothing of root's.
    std::os::unix::fs::symlink("hold", sandbox.path("link")).unwrap();
    site.run_with(&nobody, "submit --follow --output link -- echo in")
        .await
        .exits(1)
        .complains(&["Permission denied"]);
    sandbox.write(
        "look",
        "id -un; ls /proc/$PPID/fd || ls state/*.jobs || ls home/.local/state/*/*/*.jobs || echo shut",
    );
    site.run_with(&nobody, "submit --follow look").await.exits(0).prints(&["nobody\n", "shut"]);
}

#[tokio::test]
async fn an_agent_gets_no_other_nodes_work_and_starts_no_step_in_it() {
    use allotment_api::pb::runner_service_client::RunnerServiceClient;
    let site = Site::start("", &["a"]).await;
    site.submit("", HOLD).await;
    site.started("1_0.1").await;
    let token = site.token("b --role agent --node b").await;
    let credentials = allotment_client::Credentials::new().token(&token).unwrap();
    let rpc = Rpc::over(
        site.broker.address().parse::<allotment_client::Brokers>().unwrap().with_credentials(credentials),
    );
    let mut runner = RunnerServiceClient::new(rpc.channel());

    let hello = pb::RunJobsRequest { nodes: vec!["a".into()], ..Default::default() };
    let refusal =
        runner.run_jobs(tokio_stream::once(hello)).await.unwrap().into_inner().message().await.unwrap_err();
    assert_eq!(refusal.code(), tonic::Code::PermissionDenied);
    let step = pb::Step {
        allocation_id: site.run("allocations -q").await.stdout.trim().into(),
        id: 1,
        ..Default::default()
    };
    for node in ["a", "b"] {
        let call = pb::AttachInsideRequest { node: node.into(), step: Some(step.clone()), frame: None };
        assert_eq!(
            runner.attach_inside(tokio_stream::once(call)).await.unwrap_err().code(),
            tonic::Code::PermissionDenied
        );
    }
}
