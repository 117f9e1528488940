//! A run inside a run shares the outer grant, adds what that lacks, and takes nothing from it.

use super::*;

const CARDS: [(&str, i32); 3] = [("GPU-a", 0), ("GPU-b", 1), ("GPU-c", 2)];

async fn with_cards() -> Site {
    let site = Site::bare("--notice 1s").await;
    site.report([node_with_cards(&CARDS)]).await;
    site.set_pool("licence", 2).await;
    site
}

#[tokio::test]
async fn an_inner_run_does_not_wait_for_its_parent() {
    let site = Site::start("1s").await;
    let queued = "until [ -e queued ]; do sleep 0.05; done";
    let inner = ["", "--cpus 2", "--processes 2", "-- $ALLOT run --wait --cpus 2"];
    let inner =
        inner.map(|flags| format!("$ALLOT run --wait {flags} -- printenv ALLOT_ALLOCATION ALLOT_PROCESSES"));
    let outer = site.launch("--cpus 2", &format!("say outer; {queued}; {}", inner.join(" && ")));
    site.hear("outer").await;
    let id = site.only().await.id;
    let _stranger = site.launch("--cpus 2 --wait", "true");
    site.comes_to(1, 1).await;
    site.sandbox.write("queued", "");
    assert_eq!(outer.finish().await.exits(0).stdout, format!("{id}\n1\n{id}\n1\n{id}\n2\n{id}\n1\n"));
}

#[tokio::test]
async fn an_inner_run_that_can_never_fit_beside_its_parents_is_rejected() {
    let site = Site::start("1s").await;
    for flags in
        ["--cpus 3", "--exclusive", "--any-node", "--key k", "--cpus 1 -- $ALLOT run --wait --cpus 2"]
    {
        let outer = site.launch("--cpus 2", &format!("$ALLOT run --wait {flags} -- true"));
        outer.finish().await.exits(4).complains(&["can never fit beside"]);
    }
    site.launch("--exclusive", "$ALLOT run --exclusive -- true").finish().await.exits(0);
    site.launch("", "$ALLOT run --select zone=none -- true").finish().await.exits(4);
}

#[tokio::test]
async fn an_inner_run_keeps_the_outer_cards_and_asks_only_for_what_is_lacking() {
    let site = with_cards().await;
    let show = "sh -c 'echo $CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS; $ALLOT allocations --quiet | wc -l'";
    for (flags, expected) in [
        ("", "0,1 4\n1\n"),
        ("--pool licence=2", "0,1 4\n2\n"),
        ("--pool licence=1 --cpus 2", "0,1 2\n1\n"),
        ("--memory 1M", "0,1 4\n2\n"),
        ("--gpus 0.5", "0 4\n1\n"),
        ("--gpus 3", "0,1,2 4\n2\n"),
    ] {
        let outer =
            site.launch("--cpus 4 --gpus 2 --pool licence=1", &format!("$ALLOT run {flags} -- {show}"));
        assert_eq!(outer.finish().await.exits(0).stdout, expected, "{flags}");
    }
    assert_eq!((site.live().await, temporary_files(&site)), (vec![], 0));
}

#[tokio::test]
async fn inner_runs_at_once_never_have_the_same_card_licence_or_port() {
    let site = with_cards().await;
    let work = "sh -c '. ./lib; echo $ALLOT_GPUS $MASTER_PORT >> log; hold'";
    let cards = format!("for n in 1 2 3 4; do $ALLOT run --wait --gpus 1 -- {work} & done");
    let licences = "for n in 1 2 3; do $ALLOT run --wait --pool licence=1 -- sh -c '. ./lib; echo >> seats; hold' & done";
    let outer = site.launch("--gpus 2 --pool licence=1", &format!("{cards}; {licences}; wait"));
    let lines = |name| -> Vec<String> {
        fs::read_to_string(site.sandbox.path(name)).unwrap_or_default().lines().map(String::from).collect()
    };
    let is_full =
        || (lines("log").len(), lines("seats").len(), outer.stderr().matches("waiting").count()) == (3, 2, 2);
    eventually("all that fit to run, and the others to wait", async || is_full().then_some(())).await;
    for column in 0..2 {
        let values = lines("log").into_iter().map(|line| line.split(' ').nth(column).unwrap().to_owned());
        assert_eq!(values.collect::<std::collections::HashSet<_>>().len(), 3);
    }
    site.let_go();
    outer.finish().await.exits(0);
    assert_eq!((lines("log").len(), lines("seats").len(), site.live().await), (4, 3, vec![]));
}

#[tokio::test]
async fn an_inner_run_has_its_own_walltime_and_timeout() {
    let site = Site::start("1s").await;
    let first =
        "$ALLOT run --cpus 2 -- sh -c '. ./lib; hold_as first' & until [ -e first ]; do sleep 0.05; done";
    let script = format!(
        "$ALLOT run --walltime 1s -- sh -c '. ./lib; trap \"exit 0\" TERM; hold'; echo $?; {first}; \
         $ALLOT run -- true; echo $?; $ALLOT run --wait=300ms -- true; echo $?; rm hold; wait"
    );
    assert_eq!(site.launch("--cpus 2", &script).finish().await.exits(0).stdout, "124\n3\n3\n");
}

#[tokio::test]
async fn an_inner_run_passes_a_request_that_waits_for_its_parent() {
    for walltime in ["", "--walltime 1h"] {
        let site = Site::start("1s").await;
        let outer = site.launch(walltime, "hold_as outer; $ALLOT run --wait=20s --cpus 2 -- true");
        site.hear("outer").await;
        site.launch("--cpus 2", "true").finish().await.exits(3).complains(&["Held by:"]);
        // With a higher priority its reservation does not give way in time, so only passing it helps.
        let stranger = site.launch("--cpus 2 --wait --priority 1", "true");
        eventually("its holders", async || stranger.stderr().contains("Held by:").then_some(())).await;
        site.let_go();
        outer.finish().await.exits(0);
        stranger.finish().await.exits(0);
    }
}

#[tokio::test]
async fn what_an_inner_run_adds_is_of_the_outer_ones_tenant_and_as_preemptible() {
    let site = with_cards().await;
    site.run("quota set lab --gpus 2").await.exits(0);
    let outer = "--tenant lab --gpus 1 --preemptible";
    site.launch(outer, "$ALLOT run --gpus 3 --wait -- true").finish().await.exits(4);

    let _outer = site.launch(outer, "$ALLOT run --gpus 2 -- sh -c '. ./lib; hold_as inner'");
    site.hear("inner").await;
    site.launch("--gpus 3 --priority 9 --wait", "true").finish().await.exits(0);
}

#[tokio::test]
async fn the_cards_of_a_killed_inner_run_are_its_until_its_command_has_stopped() {
    let site = with_cards().await;
    let first = "$ALLOT run --gpus 3 -- sh -c '. ./lib; trap \"\" TERM; hold_as first' & wrapper=$!";
    let second = "$ALLOT run --gpus 3 --wait -- sh -c '! kill -0 $(cat first)'";
    let script = format!("{first}; until [ -e first ]; do sleep 0.05; done; kill -9 $wrapper; {second}");
    site.launch("--gpus 3", &script).finish().await.exits(0);
}
