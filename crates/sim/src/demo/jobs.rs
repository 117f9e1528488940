//! The jobs that the demo's own user submits. One of each kind is live at a time, so their number is bounded.

use allotment_api::pb::{self, job_service_client::JobServiceClient, submit_response::Result as Answer};
use allotment_client::{Channel, Request};

use super::programs::{self, Program};

struct Kind {
    program: &'static Program,
    tenant: &'static str,
    selector: &'static str,
    cores: u32,
    gpu_millis: u32,
    walltime_minutes: i64,
    /// How many tasks, and how many of them run at once.
    array: Option<(u32, u32)>,
    retries: u32,
    /// The place in [`KINDS`] of the job that must succeed first.
    after: Option<usize>,
    hold: bool,
    /// In ticks, from its end to the next of its kind.
    pause: u64,
}

const SMALL: Kind = Kind {
    program: &programs::TEST,
    tenant: "ci",
    selector: "class in (cpu, mem)",
    cores: 2,
    gpu_millis: 0,
    walltime_minutes: 1,
    array: None,
    retries: 0,
    after: None,
    hold: false,
    pause: 20,
};

const LANGUAGE: Kind =
    Kind { tenant: "language", selector: "class=h100", cores: 8, gpu_millis: 1000, ..SMALL };

const KINDS: [Kind; 9] = [
    Kind { program: &programs::TRAIN, cores: 96, gpu_millis: 8000, walltime_minutes: 6 * 60, ..LANGUAGE },
    Kind { program: &programs::EVALUATE, walltime_minutes: 5, after: Some(0), ..LANGUAGE },
    Kind { program: &programs::ALIGN, tenant: "genomics", cores: 1, array: Some((20_000, 24)), ..SMALL },
    Kind {
        program: &programs::SWEEP,
        tenant: "vision",
        selector: "class=l4",
        gpu_millis: 250,
        array: Some((12, 4)),
        retries: 2,
        ..SMALL
    },
    Kind { program: &programs::EXPORT, tenant: "vision", pause: 150, ..SMALL },
    Kind { program: &programs::MERGE, tenant: "genomics", pause: 240, ..SMALL },
    Kind { program: &programs::SOLVE, tenant: "physics", cores: 8, pause: 45, ..SMALL },
    Kind { program: &programs::PUBLISH, tenant: "research", hold: true, ..SMALL },
    SMALL,
];

#[derive(Clone, Copy)]
enum Slot {
    Live(u32),
    /// At this tick.
    Due(u64),
}

pub(super) struct Jobs {
    broker: JobServiceClient<Channel>,
    slots: [Slot; KINDS.len()],
}

impl Jobs {
    pub fn new(channel: Channel) -> Self {
        Self { broker: JobServiceClient::new(channel), slots: [Slot::Due(0); _] }
    }

    pub async fn tend(&mut self, tick: u64) {
        for (at, kind) in KINDS.iter().enumerate() {
            let live = match self.slots[at] {
                Slot::Due(due) if tick < due => continue,
                Slot::Due(_) => self.submit(kind).await,
                Slot::Live(id) => self.is_live(id).await.then_some(id),
            };
            self.slots[at] = live.map_or(Slot::Due(tick + kind.pause), Slot::Live);
        }
    }

    async fn is_live(&mut self, id: u32) -> bool {
        match self.broker.get_job(pb::GetJobRequest { id, page_size: 1, ..Default::default() }).await {
            Ok(found) => found.into_inner().job.is_some_and(|job| job.ended_unix_ms.is_none()),
            Err(status) => status.code() != tonic::Code::NotFound,
        }
    }

    /// A refusal means only that a visitor has changed the cluster, or that the broker is `--insecure` and knows no user.
    async fn submit(&mut self, kind: &Kind) -> Option<u32> {
        let mut call = kind.call();
        if let Some(at) = kind.after {
            let Slot::Live(job) = self.slots[at] else { return None };
            call.dependencies.push(pb::Dependency { job, kind: pb::DependencyKind::Success.into() });
        }
        let Answer::Job(job) = self.broker.submit(call).await.ok()?.into_inner().result? else { return None };
        Some(job.id)
    }
}

impl Kind {
    fn call(&self) -> pb::SubmitRequest {
        let mut request = Request::new().cpus(self.cores).memory_bytes(u64::from(self.cores) << 32);
        if self.gpu_millis > 0 {
            request = request.gpus(self.gpu_millis / 1000).gpu_millis(self.gpu_millis % 1000);
        }
        // Ahead of the other load, so that the arrays keep moving.
        let request = request.selector(self.selector).tenant(self.tenant).priority(1).as_pb().clone();
        let command = self.program.command.split(' ').map(str::to_owned).collect();
        pb::SubmitRequest {
            request: Some(pb::ResourceRequest {
                walltime_ms: Some(self.walltime_minutes * 60_000),
                ..request
            }),
            work: Some(pb::Work { command, ..Default::default() }),
            name: self.program.name.to_owned(),
            array: Vec::from_iter(self.array.map(|(tasks, _)| pb::IndexRange {
                first: 0,
                last: tasks - 1,
                step: 1,
            })),
            max_running: self.array.map_or(0, |(_, most)| most),
            retries: self.retries,
            hold: self.hold,
            ..Default::default()
        }
    }
}
