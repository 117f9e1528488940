//! The demo's bookings and its scheduled drain.

use std::time::{Duration, SystemTime};

use allotment_client::{Answer, Book, Client, Error, Filter, Job, Request};

use super::fleet;

/// Its name and its tenant. It starts at once, and is used.
pub(super) const COURSE: (&str, &str) = ("ml-course", "teaching");
/// Nobody uses the others, so they soon give their hardware back.
const UNUSED_AFTER: Duration = Duration::from_mins(2);

/// Each has its name, its tenant, what it keeps, and in minutes how far ahead it starts and how long it lasts.
fn all() -> [(&'static str, &'static str, Request, u64, u64); 4] {
    let node = |class, cores: u32| {
        Request::new().selector(format!("class={class}")).cpus(cores).memory_bytes(u64::from(cores) << 32)
    };
    [
        (COURSE.0, COURSE.1, node("a100", 48).gpus(4).user("lecturer"), 0, 120),
        ("load-test", "ci", node("cpu", 64).user("runner-1"), 10, 20),
        ("release-evaluation", "language", node("h100", 96).gpus(8).user("trainer"), 90, 150),
        (
            "overnight-run",
            "physics",
            node("cpu", 64).job(Job::new().processes(3)).user("solver"),
            8 * 60,
            9 * 60,
        ),
    ]
}

/// Makes those that have ended, or that a visitor has cancelled.
pub(super) async fn renew(client: &Client) -> Result<(), Error> {
    let present = client.bookings(&Filter::new()).await?;
    let ahead = |minutes| SystemTime::now() + Duration::from_mins(minutes);
    for (name, tenant, request, from, length) in all() {
        if present.iter().any(|it| it.name == name) {
            continue;
        }
        let book = Book::new(name, request.tenant(tenant), Duration::from_mins(length));
        let book = book.whole_tenant(true).unused_after(UNUSED_AFTER);
        let book = if from > 0 { book.start(ahead(from)) } else { book };
        // A busy cluster seldom has a whole node free at once.
        if let Answer::Rejected(rejection) = client.book(&book).await?
            && let Some(earliest) = rejection.earliest_unix_ms
        {
            _ = client
                .book(&book.start(SystemTime::UNIX_EPOCH + Duration::from_millis(earliest as u64)))
                .await?;
        }
    }
    if !present.iter().any(|it| it.drain && it.placements.iter().any(|it| it.node == fleet::TO_DRAIN)) {
        client
            .schedule_drain(fleet::TO_DRAIN, "replace a fan", Some(ahead(40)), Some(Duration::from_hours(1)))
            .await?;
    }
    Ok(())
}
