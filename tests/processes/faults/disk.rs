//! One broker on SQLite.

use std::fs;
use std::path::Path;

use allotment_tests::*;
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use tokio::net::TcpStream;

use super::load::{self, FLAGS, Load, now, pause};
use super::{isolated, kills, rounds, shell};

/// What a disk writes whole.
const SECTOR: usize = 512;

async fn loaded(broker: &Broker) -> Load {
    let load = Load::start(broker.brokers(), broker.brokers(), None);
    load.progress().await;
    load
}

/// `meanwhile` has the data directory to itself.
async fn restart(broker: &mut Broker, load: &Load, meanwhile: impl AsyncFnOnce(&Broker)) {
    broker.kill();
    let killed = now();
    meanwhile(broker).await;
    load.history().note_outage(killed, now());
    broker.boot().await;
}

#[test]
fn kills_lose_nothing() {
    isolated("disk::kills_lose_nothing", async {
        let mut broker = Broker::plain(FLAGS).await;
        let mut load = loaded(&broker).await;
        for round in 0..kills() {
            // Some live long enough for leases to run out, and some die as they start.
            pause(if round % 10 == 1 { 2000..4000 } else { 0..400 }).await;
            restart(&mut broker, &load, async |broker| {
                let starting = (round % 3 == 0).then(|| broker.serve());
                pause(0..30).await;
                drop(starting);
            })
            .await;
            if round % 5 == 0 {
                load.kill_an_agent();
            }
        }
        load.finish(&format!("{} kills of a broker on SQLite", kills())).await;
    });
}

/// Leaves each sector that was written since the file's last sync as it was then, or with `tears` either way.
fn cut_power(file: &Path, tears: bool) {
    let kept = file.with_added_extension("synced");
    let (mut left, written) = (fs::read(&kept).unwrap_or_default(), fs::read(file).unwrap());
    if tears {
        left.resize(left.len().max(written.len()), 0);
        let sectors =
            left.chunks_mut(SECTOR).zip(written.chunks(SECTOR)).filter(|_| rand::random_ratio(9, 10));
        sectors.for_each(|(old, new)| old[..new.len()].copy_from_slice(new));
    }
    [file, &kept].iter().for_each(|path| fs::write(path, &left).unwrap());
}

/// `kill -9` leaves the page cache. Here a reply that went before its sync would be of a grant that is gone.
#[test]
fn power_cuts_lose_nothing_that_was_acknowledged() {
    isolated("disk::power_cuts_lose_nothing_that_was_acknowledged", async {
        let mut broker = Broker::stopped_plain(FLAGS).with_faults().booted().await;
        let files = ["journal.db", "journal.db-wal"].map(|name| broker.data_dir().join(name));
        broker.kill();
        files.iter().for_each(|file| _ = fs::copy(file, file.with_added_extension("synced")).unwrap());
        broker.faults().keep_synced();
        broker.boot().await;
        let load = loaded(&broker).await;
        for round in 0..2 * rounds() {
            pause(100..700).await;
            broker.faults().set_disk(Disk::Stalled);
            broker.faults().struck().await;
            let stalled = now();
            pause(100..300).await;
            assert!(load.last_grant_was_sent() <= stalled, "a grant was answered while no sync could end");
            restart(&mut broker, &load, async |broker| {
                files.iter().for_each(|file| cut_power(file, round % 2 == 1));
                fs::remove_file(broker.data_dir().join("journal.db-shm")).unwrap();
                broker.faults().set_disk(Disk::Working);
            })
            .await;
            load.progress().await;
        }
        load.finish(&format!("{} power cuts", 2 * rounds())).await;
    });
}

#[test]
fn a_full_disk_failing_syncs_and_a_lack_of_descriptors_pass() {
    isolated("disk::a_full_disk_failing_syncs_and_a_lack_of_descriptors_pass", async {
        let mut broker = Broker::stopped_plain(FLAGS).with_faults().booted().await;
        broker.kill();
        let (dir, filler) = (broker.data_dir(), broker.data_dir().join("filler"));
        shell(&format!("mount -t tmpfs -o size=64m tmpfs {}", dir.display()));
        broker.boot().await;
        let load = loaded(&broker).await;
        for _ in 0..rounds() {
            // A log that has just been emptied must grow again, which a full disk refuses.
            restart(&mut broker, &load, async |_| ()).await;
            assert_eq!(
                fs::write(&filler, vec![0; 64 << 20]).unwrap_err().kind(),
                std::io::ErrorKind::StorageFull
            );
            broker.health_becomes(false).await;
            pause(0..1500).await;
            fs::remove_file(&filler).unwrap();
            load.progress().await;

            broker.faults().set_disk(Disk::FailingSyncs);
            broker.health_becomes(false).await;
            // It must open the journal again to recover, and now cannot.
            let pid = Pid::from_raw(broker.process().id() as i32);
            let few =
                Rlimit { current: Some(64), maximum: rustix::process::getrlimit(Resource::Nofile).maximum };
            prlimit(pid, Resource::Nofile, few).unwrap();
            let crowd =
                futures_util::future::join_all((0..100).map(|_| TcpStream::connect(broker.address()))).await;
            let open = || fs::read_dir(format!("/proc/{}/fd", pid.unwrap())).unwrap().count();
            eventually("the descriptors to run out", async || (open() >= 64).then_some(())).await;
            broker.faults().set_disk(Disk::Working);
            pause(1200..2500).await;
            drop(crowd);
            load.progress().await;
        }
        load.finish(&format!("{} each of full disks, failing syncs and lacks of descriptors", rounds()))
            .await;
    });
}

fn damage(dir: &Path, round: usize) {
    let file =
        dir.join(["journal.db-wal", "journal.db", "journal.db-wal", "high-water", "format"][round / 2 % 5]);
    let mut bytes = fs::read(&file).unwrap();
    let at = rand::random_range(0..bytes.len());
    if round.is_multiple_of(2) {
        bytes.truncate(at);
    } else {
        bytes[at] ^= 1 << rand::random_range(0..8);
    }
    fs::write(file, bytes).unwrap();
}

/// Whether a broker served it. It must then have all that `seen` has.
async fn try_damaged(copy: &Broker, seen: &[pb::Event]) -> bool {
    let mut process = copy.serve();
    let is_up = async || {
        if process.stderr().contains("listening on") {
            Some(true)
        } else {
            (!process.is_running()).then_some(false)
        }
    };
    if !eventually("a start or a refusal", is_up).await {
        let refusal = process.finish().await.exits(1);
        // A flipped bit can make the format's number that of a later release.
        let is_named = ["is damaged", "has the newer format"].iter().any(|it| refusal.stderr.contains(it));
        assert!(is_named, "{refusal:?}");
        return false;
    }
    let (listed, last) = (load::list(copy).await.unwrap(), seen.len() as u64);
    assert!(listed.seq >= last, "it serves up to event {}, and {last} was seen", listed.seq);
    let later = copy.history(last + 1).await.unwrap().into_iter().filter(|event| event.seq <= listed.seq);
    let mut expected = Picture::default();
    seen.iter().cloned().chain(later).for_each(|event| expected.apply(event));
    assert_eq!(Picture::from_snapshot(&[listed]).without_sums(), expected.without_sums());
    true
}

#[test]
fn damaged_files_are_refused_or_serve_the_whole_ledger() {
    isolated("disk::damaged_files_are_refused_or_serve_the_whole_ledger", async {
        let mut broker = Broker::plain(FLAGS).await;
        let (load, mut served) = (loaded(&broker).await, 0);
        for _ in 0..rounds() {
            pause(300..1500).await;
            restart(&mut broker, &load, async |broker| {
                let seen: Vec<_> = load.history().events().cloned().collect();
                for round in 0..10 {
                    let copy = Broker::stopped_plain(FLAGS);
                    shell(&format!("cp -r {} {}", broker.data_dir().display(), copy.data_dir().display()));
                    damage(&copy.data_dir(), round);
                    served += usize::from(try_damaged(&copy, &seen).await);
                }
            })
            .await;
            load.progress().await;
        }
        assert!(served < 10 * rounds(), "no damage was ever noticed");
        load.finish(&format!(
            "{} damaged copies, of which {served} were whole and the rest refused",
            10 * rounds()
        ))
        .await;
    });
}
