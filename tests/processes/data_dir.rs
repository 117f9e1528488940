//! The broker's data directory: what it refuses to open, and how large it grows.

use std::{
    fs,
    path::{Path, PathBuf},
};

use allotment_tests::*;

fn contents(dir: &Path) -> Vec<(Vec<u8>, PathBuf)> {
    files_under(dir).into_iter().map(|path| (fs::read(&path).unwrap(), path)).collect()
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

/// Spoils every occurrence of `text`.
fn corrupt(bytes: &mut [u8], text: &str) {
    let places: Vec<_> = (0..bytes.len()).filter(|at| bytes[*at..].starts_with(text.as_bytes())).collect();
    assert!(!places.is_empty(), "`{text}` is stored");
    places.into_iter().for_each(|at| bytes[at] ^= 1);
}

async fn broker_with_a_grant() -> Broker {
    let broker = Broker::start("").await;
    broker.report([node("a", 4)]).await;
    broker.grant(keyed("a-key-to-look-for")).await;
    broker
}

/// Spoils the stopped broker's directory, expects a refusal, and puts the directory back.
async fn assert_refused_untouched(broker: &Broker, cause: &str, spoil: impl FnOnce(&Path)) {
    let dir = broker.data_dir();
    let sound = contents(&dir);
    spoil(&dir);
    let spoiled = contents(&dir);

    broker.serve().finish().await.exits(1).complains(&[dir.to_str().unwrap(), cause]);
    assert!(contents(&dir) == spoiled, "the directory has changed");
    sound.into_iter().for_each(|(bytes, path)| fs::write(path, bytes).unwrap());
}

#[tokio::test]
async fn a_second_broker_is_refused_and_the_first_goes_on() {
    let mut broker = broker_with_a_grant().await;
    let second = broker.sandbox.run("serve --listen 127.0.0.1:0 --data-dir data").await;
    second.exits(1).complains(&[broker.data_dir().to_str().unwrap(), "in use"]);

    broker.grant(cores(1)).await;
    broker.kill_and_boot().await;
    assert_eq!(broker.audit().await.allocations.len(), 2);
}

#[tokio::test]
async fn a_damaged_directory_is_refused_and_left_as_it_is() {
    let mut broker = broker_with_a_grant().await;
    let picture = broker.audit().await;

    // After `kill -9` the newest commits are in the log.
    broker.kill();
    let damages: [fn(&Path); 2] = [delete, |log| edit(log, |bytes| corrupt(bytes, "a-key-to-look-for"))];
    for damage in damages {
        assert_refused_untouched(&broker, "damaged", |dir| damage(&dir.join("journal.db-wal"))).await;
    }

    broker.boot().await;
    broker.terminate().await.exits(0);
    let damages: [fn(&Path); 5] = [
        delete,
        |database| edit(database, Vec::clear),
        |database| edit(database, |bytes| bytes.truncate(bytes.len() / 2)),
        |database| edit(database, |bytes| bytes.fill(0x5a)),
        |database| edit(database, |bytes| corrupt(bytes, "a-key-to-look-for")),
    ];
    for damage in damages {
        assert_refused_untouched(&broker, "damaged", |dir| damage(&dir.join("journal.db"))).await;
    }

    broker.boot().await;
    assert_eq!(broker.audit().await, picture);
}

#[tokio::test]
async fn a_directory_that_lost_its_log_and_the_means_to_tell_is_refused() {
    let mut broker = broker_with_a_grant().await;
    let picture = broker.audit().await;
    broker.kill();
    let names = ["journal.db-wal", "high-water", "journal.db-shm", "format", "lock"];
    for lost in [&names[..2], &names] {
        let lose = |dir: &Path| lost.iter().for_each(|name| delete(&dir.join(name)));
        assert_refused_untouched(&broker, "`allot restore`", lose).await;
    }
    broker.boot().await;
    assert_eq!(broker.audit().await, picture);
}

fn delete(path: &Path) {
    fs::remove_file(path).unwrap();
}

#[tokio::test]
async fn a_newer_directory_is_refused_and_left_as_it_is() {
    let mut broker = broker_with_a_grant().await;
    broker.terminate().await.exits(0);
    let mark = |dir: &Path| fs::write(dir.join("format"), "allotment journal\nformat 999\n").unwrap();
    assert_refused_untouched(&broker, "newer format 999", mark).await;
}

#[tokio::test]
async fn disk_use_follows_the_live_state_and_not_the_history() {
    const KILOBYTES: usize = 64;
    const CYCLES: usize = 10;
    const ROUNDS: usize = 80;
    let mut broker = Broker::start("--keep-events 20 --keep-keys 20").await;
    broker.report([node("a", 1000)]).await;
    broker.grant(keyed("lasting")).await;

    let mut pipeline = Pipeline::open(&broker).await;
    for round in 0..ROUNDS {
        pipeline
            .cycle(
                (0..CYCLES).map(|n| pb::ResourceRequest { key: format!("{round}-{n}"), ..padded(KILOBYTES) }),
            )
            .await;
    }
    let history = (ROUNDS * CYCLES * KILOBYTES * 1000) as u64;
    let on_disk: u64 =
        files_under(&broker.data_dir()).iter().map(|path| path.metadata().unwrap().len()).sum();
    assert!(on_disk < history / 2, "{on_disk} bytes on disk for {history} of history");

    let picture = broker.audit().await;
    broker.kill_and_boot().await;
    assert_eq!(broker.audit().await, picture);
    assert!(broker.request(keyed("lasting")).await.unwrap().repeated);
    assert!(broker.status().await.oldest_seq > 1);
}
