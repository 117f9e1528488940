//! Waiting in the Rust client.

use std::time::{Duration, Instant};

use allotment_client::{Error, Filter, Rejected, Request, Resize, Stop};
use tokio::time::{sleep, timeout};

use super::*;

const HOUR: Duration = Duration::from_secs(3600);

#[tokio::test]
async fn a_lease_counts_from_its_collection_and_a_preemptible_grant_has_one() {
    let (broker, holder) = full("").await;
    let client = connect(&broker);
    let mut ticket = client.submit_leased(&Request::new().ttl(HOUR).wait(None)).unwrap();
    let waiting = ticket.queued().await.unwrap();
    assert_eq!((waiting.reason(), ticket.waiting()), (pb::WaitReason::Resources, Some(waiting)));
    let freed = Instant::now();
    broker.release(&holder).await.unwrap();
    let lease = soon("a grant", ticket.answer()).await.unwrap().into_result().unwrap();
    assert!(lease.deadline().unwrap() >= freed + HOUR && !lease.repeated());

    let grant = client.request(&Request::new().preemptible(true)).await.unwrap().into_result().unwrap();
    assert_eq!(grant.allocation.ttl_ms, Some(60_000));
}

#[tokio::test]
async fn a_wait_ends_in_a_typed_timeout_or_cancellation_also_without_a_broker() {
    let (mut broker, _) = full("").await;
    let client = connect(&broker);
    let brief = Request::new().wait(Duration::from_millis(200));
    let answer = client.acquire(&brief).await.unwrap().into_result();
    assert!(
        matches!(&answer, Err(Rejected::TimedOut(it)) if it.message.contains("does not fit")),
        "{answer:?}"
    );

    let mut ticket = client.submit(&Request::new().wait(None)).unwrap();
    client.cancel(&ticket.queued().await.unwrap().id).await.unwrap();
    assert!(matches!(soon("an answer", ticket.answer()).await, Err(Error::Cancelled(_))));

    let mut ticket = client.submit(&Request::new().wait(Duration::from_secs(2))).unwrap();
    ticket.queued().await.unwrap();
    broker.kill();
    let answer = soon("an answer", ticket.answer()).await.unwrap().into_result();
    assert!(matches!(answer, Err(Rejected::TimedOut(_))), "{answer:?}");
}

#[tokio::test]
async fn a_lost_place_is_asked_for_again_with_what_is_left_of_the_timeout() {
    let (mut broker, _) = full("").await;
    broker.run("backup ledger").await.exits(0);
    let client = Client::builder(broker.brokers()).timeout(Duration::from_secs(1)).build();
    let mut ticket = client.submit(&Request::new().wait(HOUR)).unwrap();
    let first = ticket.queued().await.unwrap();
    broker.kill();
    // Longer than any other call of this client would try.
    sleep(Duration::from_millis(1500)).await;
    broker.boot().await;
    crate::backup::restore(&mut broker, "ledger").await;
    let second = soon("a new place", ticket.queued()).await.unwrap();
    assert_ne!(first.id, second.id);
    assert!(second.wait.unwrap().timeout_ms.unwrap() <= 3_598_500);
    assert_eq!((ticket.cancel().await, broker.queue().await), (Ok(None), vec![]));
}

#[tokio::test]
async fn dropping_a_wait_at_any_moment_of_its_grant_leaks_nothing() {
    // Neither a grace nor a lease is to hide a leak.
    let (broker, mut holder) = full(PATIENT).await;
    let client = connect(&broker);
    for round in 0..60 {
        let request = Request::new().cpus(2).wait(None);
        let request = if round % 2 == 0 { request } else { request.key(format!("k{round}")) };
        let mut ticket = client.submit(&request).unwrap();
        if round % 3 != 0 {
            ticket.queued().await.unwrap();
        }
        let leave = async {
            for _ in 0..round / 6 {
                broker.status().await;
            }
            drop(ticket);
        };
        tokio::join!(broker.release(&holder), leave).0.unwrap();
        let next = soon("the CPUs to return", client.request(&request.key(format!("h{round}")))).await;
        holder = next.unwrap().into_result().unwrap().allocation.id;
    }
    assert!(timeout(Duration::from_millis(300), client.acquire(&Request::new().wait(None))).await.is_err());
    broker.comes_to(1, 0).await;
}

#[tokio::test]
async fn one_client_has_more_waits_than_a_connection_has_streams() {
    const WAITS: usize = 4200;
    let (broker, holder) = full(PATIENT).await;
    // A busy machine may take long over so many cancellations.
    let client = Client::builder(broker.brokers()).timeout(HOUR).build();
    let mut tickets = Vec::new();
    while tickets.len() < WAITS {
        let from = tickets.len();
        tickets.extend((0..100).map(|_| client.submit(&Request::new().cpus(2).wait(None)).unwrap()));
        for ticket in &mut tickets[from..] {
            soon("a place", ticket.queued()).await.unwrap();
        }
    }
    assert_eq!(client.queue(&Filter::new()).await.unwrap().len(), WAITS);
    let mut urgent = client.submit_leased(&Request::new().cpus(2).priority(1).wait(None)).unwrap();
    soon("a place", urgent.queued()).await.unwrap();
    client.release(&holder).await.unwrap();
    let lease = soon("a grant", urgent.answer()).await.unwrap().into_result().unwrap();
    drop(tickets);
    broker.comes_to(1, 0).await;
    lease.release().await.unwrap();
}

#[tokio::test]
async fn a_guard_honours_a_longer_walltime_at_once_whoever_asks_for_it() {
    let broker = Broker::start("").await;
    broker.report([node("a", 2)]).await;
    let client = connect(&broker);
    let unleased = broker.grant(pb::ResourceRequest { walltime_ms: Some(3_600_000), ..cores(1) }).await;
    // No renewal falls due in the test.
    let leased = client.acquire(&Request::new().ttl(100 * HOUR).walltime(HOUR)).await.unwrap();
    for lease in [client.adopt(&unleased.id).await.unwrap(), leased.into_result().unwrap()] {
        let hours_left = || (lease.deadline().unwrap() - Instant::now()).as_secs().div_ceil(3600);
        broker.run(&format!("resize {} --walltime 2h", lease.id())).await.exits(0);
        eventually("a later deadline", async || (hours_left() == 2).then_some(())).await;
        lease.resize(&Resize::new().walltime(5 * HOUR)).await.unwrap().into_result().unwrap();
        assert_eq!((hours_left(), lease.must_stop()), (5, None::<Stop>));
    }
}
