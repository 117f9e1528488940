//! Steps on the nodes of a gang.

use super::*;

fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

#[tokio::test]
async fn a_step_has_a_process_for_each_rank_and_needs_no_credential() {
    let site = Site::start("", &["a", "b"]).await;
    let script = r#"rm -r "$HOME/.config"; echo script $ALLOT_NODE
        allot exec -- sh -c 'printf "$ALLOT_NODE $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE"'
        allot exec --per-node --no-labels -- sh -c 'echo $PET_NODE_RANK/$PET_NNODES $PET_NPROC_PER_NODE $PET_MASTER_ADDR'
        allot exec --node b --per-node -- sh -c 'echo only $ALLOT_NODE'"#;
    let printed = site.spawn("submit --follow --processes 4", script).finish().await.exits(0).stdout;
    let ranks = [
        "0: a 0/4 0/2",
        "1/2 2 127.0.0.1",
        "1: a 1/4 1/2",
        "2: b 2/4 0/2",
        "3: b 3/4 1/2",
        "only b",
        "script a",
    ];
    assert_eq!(sorted(&printed), [&["0/2 2 127.0.0.1"], &ranks[..]].concat());
}

#[tokio::test]
async fn a_rank_that_fails_stops_the_step() {
    let site = Site::start("", &["a", "b"]).await;
    let script = format!("[ $RANK != 3 ] || exit 9; {HOLD}");
    site.spawn("exec --processes 4", &script).finish().await.exits(9).complains(&["rank 3 has failed"]);
}

#[tokio::test]
async fn a_gang_holds_its_nodes_until_its_steps_have_stopped_on_all() {
    let mut site = Site::start("", &["a --cpus 1", "b --cpus 1"]).await;
    site.broker.sandbox.write("rank", HOLD);
    site.submit("--processes 2", "allot exec --node b -- sh rank & until [ -e end ]; do sleep 0.02; done")
        .await;
    let [_, rank] = site.started("1_0.1").await;
    site.kill_agent("b");
    site.broker.sandbox.write("end", "");
    let stopping = async || {
        site.broker.run("watch --from 1 --no-follow").await.stdout.contains("attempt_stopping").then_some(())
    };
    eventually("the script's end", stopping).await;
    site.broker.kill_and_boot().await;
    assert!(site.job(1).await["state"] == "running" && is_alive(rank));
    site.start_agent("b").await;
    assert_eq!((&site.ended(1).await["state"], is_alive(rank)), (&"succeeded".into(), false));
}
