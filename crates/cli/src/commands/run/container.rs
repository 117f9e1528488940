//! The arguments that put a Docker or Podman container inside a grant.

use std::{env, ffi::OsString, path::Path};

use allotment_client::pb;
use allotment_supervisor::{ALLOCATION_LABEL, Containers, Mark, call_runtime, runtime_program};
use rustix::process::{getegid, geteuid};

use crate::print::human;
use allotment_supervisor::{
    share::{Share, processes},
    variables::{
        DEFAULTS_VARIABLE, DEVICES_VARIABLE, Environment, HOSTFILE_VARIABLES, MPS_DIRECTORY_VARIABLE,
        SCRATCH_VARIABLE, Variables,
    },
};

pub const ARGUMENTS_VARIABLE: &str = "ALLOT_CONTAINER_ARGS";

/// Tells apart the containers of several runs in one allocation.
const RUN_LABEL: &str = "allot.run";

/// The least limits that Docker accepts.
const LEAST_CPU_MILLIS: i64 = 10;
const LEAST_MEMORY: i64 = 6 << 20;

const USUAL_MPS_DIRECTORY: &str = "/tmp/nvidia-mps";

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Kind {
    Docker,
    Podman,
}

impl From<Kind> for pb::ContainerRuntime {
    fn from(kind: Kind) -> Self {
        match kind {
            Kind::Docker => Self::Docker,
            Kind::Podman => Self::Podman,
        }
    }
}

impl Kind {
    fn program(self) -> &'static str {
        runtime_program(self.into()).expect("each kind is a runtime")
    }
}

pub struct Runtime {
    pub kind: Kind,
    program: OsString,
    /// Where the arguments go, if the command is the runtime's own `run`.
    pub insert_at: Option<usize>,
    /// This run's, among those of its allocation.
    run: String,
    /// Whether the container's network is for `run` to choose: its command line is known, and names none.
    may_choose_network: bool,
    /// Whether the request named its CPUs.
    pub has_asked_for_cpus: bool,
}

impl Runtime {
    /// The one that the command calls, or else the one that was `named`.
    pub fn of(command: &[OsString], named: Option<Kind>, run: &str) -> Option<Self> {
        let called =
            |kind: &Kind| Path::new(&command[0]).file_name().is_some_and(|name| name == kind.program());
        let insert_at = match command {
            [_, run, ..] if run == "run" => Some(2),
            [_, container, run, ..] if container == "container" && run == "run" => Some(3),
            _ => None,
        };
        let (kind, program, insert_at) =
            match [Kind::Docker, Kind::Podman].into_iter().find(called).filter(|_| insert_at.is_some()) {
                Some(kind) => (kind, command[0].clone(), insert_at),
                None => (named?, named?.program().into(), None),
            };
        let is_about_network = |word: &OsString| {
            ["--net", "--pod", "--publish", "-p", "-P"]
                .iter()
                .any(|flag| word.to_string_lossy().starts_with(flag))
        };
        let may_choose_network = insert_at.is_some() && !command.iter().any(is_about_network);
        Some(Self {
            kind,
            program,
            insert_at,
            run: run.to_owned(),
            may_choose_network,
            has_asked_for_cpus: false,
        })
    }

    /// All of the allocation's, for the run that releases it.
    pub fn containers_of_allocation(&self, id: &str) -> Containers {
        Containers::new(&self.program, ALLOCATION_LABEL, id)
    }

    pub fn containers_of_run(&self) -> Containers {
        Containers::new(&self.program, RUN_LABEL, &self.run)
    }

    /// No word has a space, so that a script can use them all unquoted. For that, variables go by name alone.
    pub fn arguments(
        &self,
        share: &Share,
        variables: &Variables,
        mark: Option<Mark>,
        is_confined: bool,
    ) -> Vec<String> {
        let id = &share.allocation.id;
        let mut arguments =
            vec![format!("--label={ALLOCATION_LABEL}={id}"), format!("--label={RUN_LABEL}={}", self.run)];
        // An agent finds its processes by this, whoever's runtime has started them.
        arguments.extend(mark.map(|mark| format!("--ulimit=locks={}", mark.on_work())));
        if is_confined && self.kind == Kind::Podman {
            // It then stays in the allocation's cgroup.
            arguments.push("--cgroups=disabled".to_owned());
        } else {
            arguments.extend(self.limits(share, is_confined));
        }
        arguments.extend(self.cards(share));

        // A container on a bridge does not have the node's address.
        let is_alone = share.launchers() == 1;
        if share.launchers() > 1 && !share.own.is_empty() && self.may_choose_network {
            arguments.push("--network=host".to_owned());
        }
        let names_master = ["MASTER_ADDR", "PET_MASTER_ADDR"];
        let is_own_master =
            is_alone && names_master.iter().all(|name| Environment::own().users(name).is_none());
        for (name, value) in variables.iter().filter_map(|(name, value)| Some((name, value.as_ref()?))) {
            match name.as_str() {
                // It sees only its own cards, under other indexes.
                DEVICES_VARIABLE if !share.gpus.is_empty() => {}
                DEFAULTS_VARIABLE => {}
                SCRATCH_VARIABLE if is_plain_path(value) => {
                    arguments.extend([format!("--volume={value}:{value}"), format!("--env={name}")]);
                }
                SCRATCH_VARIABLE => {}
                name if HOSTFILE_VARIABLES.contains(&name) => {}
                name if is_own_master && names_master.contains(&name) => {
                    arguments.push(format!("--env={name}=127.0.0.1"));
                }
                name => arguments.push(format!("--env={name}")),
            }
        }
        arguments
    }

    /// Docker makes its cgroups only where its daemon is told to, so a container has limits of its own.
    fn limits(&self, share: &Share, is_confined: bool) -> impl Iterator<Item = String> {
        let pb::Amounts { cpu_millis, memory_bytes, .. } =
            human::sum(&Vec::from_iter(share.placements().cloned()));
        // A request that names no CPUs gets one for each process, and an exclusive one gets them all.
        let is_implied =
            cpu_millis == 1000 * processes(share.placements()) || share.placements().any(|it| it.exclusive);
        let is_capped = cpu_millis > 0 && (self.has_asked_for_cpus || !is_implied);
        let cpus = is_capped.then(|| format!("--cpus={}", human::millis(cpu_millis.max(LEAST_CPU_MILLIS))));
        let sized = ["memory"]
            .into_iter()
            .chain(is_confined.then_some("memory-swap"))
            .filter(move |_| memory_bytes > 0);
        cpus.into_iter().chain(sized.map(move |flag| format!("--{flag}={}", memory_bytes.max(LEAST_MEMORY))))
    }

    fn cards(&self, share: &Share) -> Vec<String> {
        let ids: Vec<_> = share.gpus.iter().map(|gpu| gpu.id.as_str()).collect();
        if ids.is_empty() {
            // CUDA's images ask for every GPU, which an engine with NVIDIA's runtime as its default gives.
            return vec!["--env=NVIDIA_VISIBLE_DEVICES=void".to_owned()];
        }
        let engine = self.engine();
        let mut arguments = match engine {
            // Docker reads the value as CSV, so the quotes are a part of it.
            Kind::Docker => vec![format!("--gpus=\"device={}\"", ids.join(","))],
            Kind::Podman => ids.iter().map(|id| format!("--device=nvidia.com/gpu={id}")).collect(),
        };
        if share.gpus.iter().any(|gpu| gpu.sharing() == pb::GpuSharingStrategy::Mps) {
            arguments.extend(self.mps(engine));
        }
        arguments
    }

    /// A client shares memory with the MPS server, which serves one user: the caller, as outside a container.
    fn mps(&self, engine: Kind) -> Vec<String> {
        // A rootless container's root is the caller, and so is that of root's Podman.
        let root_is_caller = engine == Kind::Podman
            || self.says(&["info", "--format={{.SecurityOptions}}"]).contains("rootless");
        let (uid, gid) = if root_is_caller { (0, 0) } else { (geteuid().as_raw(), getegid().as_raw()) };
        let mut arguments = vec!["--ipc=host".to_owned(), format!("--user={uid}:{gid}")];
        let directory = env::var(MPS_DIRECTORY_VARIABLE).unwrap_or_else(|_| USUAL_MPS_DIRECTORY.to_owned());
        if is_plain_path(&directory) && Path::new(&directory).is_dir() {
            arguments.push(format!("--volume={directory}:{USUAL_MPS_DIRECTORY}"));
        }
        arguments
    }

    /// `docker` may be a script or a link that runs Podman, or a client of Podman's socket.
    fn engine(&self) -> Kind {
        let is_podman = self.kind == Kind::Podman
            || ["--version", "version"]
                .iter()
                .any(|verb| self.says(&[verb]).to_lowercase().contains("podman"));
        if is_podman { Kind::Podman } else { Kind::Docker }
    }

    fn says(&self, arguments: &[&str]) -> String {
        call_runtime(&self.program, arguments, None).unwrap_or_default()
    }
}

/// Whether it can go in a `--volume`.
fn is_plain_path(path: &str) -> bool {
    path.starts_with('/') && !path.contains(|c: char| c == ':' || c.is_whitespace())
}
