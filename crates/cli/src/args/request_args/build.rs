//! Turns flags and keys into a request, and names the one at fault when that cannot be done.

use allotment_client::{Gang, Job, Request, pb::Layout};
use allotment_resources::{Amount, Resources, Scaled};

use allotment_supervisor::confinement::Enforced;

use super::spec::{Cpus, Gpus, Spec, Wait};
use crate::{args::flags, exit::bad_input, print::output};

/// The start of a field's path in the API's request, and the fields of [`Spec`] that can set it. An
/// [`Amount`] that is not here has a field of its own name.
const SOURCES: [(&str, &[&str]); 32] = [
    ("claim_pid", &["claim"]),
    ("cpu_millis", &["cpus"]),
    ("max_cpu_millis", &["cpus"]),
    ("gpu.shares", &["gpu_shares"]),
    ("gpu.memory_bytes", &["gpu_memory"]),
    ("gpu.models", &["gpu_model"]),
    ("gpu", &["gpus", "gpu_shares", "gpu_memory"]),
    ("resources", &["resource"]),
    ("pools", &["pool"]),
    ("preferred_nodes", &["prefer"]),
    ("selector", &["select", "node"]),
    ("image", &["image"]),
    ("exclusive", &["exclusive"]),
    ("min_performance", &["min_performance"]),
    ("job.threads_per_process", &["threads_per_process"]),
    ("job.gpus_per_process", &["gpus_per_process"]),
    ("job.memory_per_cpu_mb", &["memory_per_cpu"]),
    ("job.memory_per_gpu_mb", &["memory_per_gpu"]),
    ("job", &["processes"]),
    ("directories", &["directories"]),
    ("gang.processes_per_node", &["processes_per_node"]),
    ("gang.within", &["within"]),
    ("parts", &["parts"]),
    ("ttl_ms", &["ttl"]),
    ("walltime_ms", &["walltime"]),
    ("profiler_rules", &["rule", "profiler_rules"]),
    ("booking", &["booking"]),
    ("grace_ms", &["grace"]),
    ("key", &["key"]),
    ("tags", &["tag"]),
    ("tenant", &["tenant"]),
    ("user", &["user"]),
];

impl Spec {
    pub fn checked_request(mut self) -> anyhow::Result<Request> {
        if self.directories.is_some() && !self.is_job() && self.parts.is_empty() && self.origins.is_empty() {
            return Err(bad_input(
                "--directories multiplies the amounts of a file; add --workflow or --file",
            ));
        }
        if self.preemptible && self.ttl.is_none() {
            let name = self.name("preemptible");
            return Err(bad_input(format_args!(
                "{name} needs a lease; add --ttl, such as --ttl 60s, and renew it"
            )));
        }
        let request = self.request()?;
        // The broker checks too, but it cannot name the flag.
        match allotment_api::check::request(request.as_pb()) {
            Ok(_) => Ok(request),
            Err(invalid) => Err(bad_input(format_args!("invalid {}: {invalid}", self.blame(&invalid.field)))),
        }
    }

    /// Names the source of a field of the API's request, such as `parts[1].resources["a"]`.
    fn blame(&self, field: &str) -> String {
        let in_part = || {
            let (index, rest) = field.strip_prefix("parts[")?.split_once("].")?;
            Some(self.parts.get(index.parse::<usize>().ok()?)?.blame(rest))
        };
        let own = || {
            let (_, sources) = SOURCES.iter().find(|(prefix, _)| field.starts_with(prefix))?;
            let in_file = sources.iter().find(|&&source| self.origins.contains_key(source));
            Some(self.name(in_file.unwrap_or(&sources[0])))
        };
        let amount = Amount::ALL.into_iter().find(|amount| field.starts_with(amount.field()));
        let of_amount = || amount.map(|amount| self.name(amount.name()));
        in_part().or_else(own).or_else(of_amount).unwrap_or_else(|| "request".to_owned())
    }

    fn request(&mut self) -> anyhow::Result<Request> {
        self.check_contradictions()?;
        self.warn_of_idle_memory();
        let mut request = self.amounts()?;
        let insists = (self.confined && self.parts.is_empty()).then(Enforced::selector_of_confined);
        let selectors = self.select.iter().cloned().chain(insists).collect();
        request = request.selector(flags::combined_selector(selectors, &self.node));
        request = with(request, &self.prefer, Request::preferred_node);
        request = with(request, self.gpu_model.iter().map(|model| model.trim()), Request::gpu_model);
        request = with(request, &self.image, Request::image);
        request = with(request, self.min_performance, Request::min_performance);

        if self.is_job() {
            request = with(request.job(self.job()), self.directories, Request::directories);
        }
        let mut gang = with(Gang::new(), self.spread.then_some(Layout::Spread), Gang::layout);
        gang = with(gang, self.processes_per_node, Gang::processes_per_node);
        gang = with(gang, &self.within, Gang::within);
        if gang != Gang::new() {
            request = request.gang(gang);
        }
        for part in &mut self.parts {
            part.confined |= self.confined;
            part.directories = part.directories.or(self.directories);
            request = request.part(part.request()?);
        }

        if let Some(walltime) = self.walltime {
            let job = Resources { walltime: Some(walltime), ..Resources::default() };
            let total = job.total_walltime(self.directories.unwrap_or(1));
            request = request.walltime(total.map_err(|cause| self.invalid("walltime", cause))?);
        }
        request = with(request, self.ttl, Request::ttl);
        request = with(request, self.grace, Request::grace);
        request = with(request, &self.key, Request::key);
        request =
            with(request, flags::distinct(&self.name("tag"), self.tag.clone())?, |r, (k, v)| r.tag(k, v));
        request = with(request, &self.booking, Request::booking);
        request = with(request, &self.tenant, Request::tenant);
        request = with(request, &self.user, Request::user);
        request = with(
            request,
            self.profiler_rules.iter().chain(&self.rule).map(|rule| rule.clone().into()),
            Request::rule,
        );
        if let Some(Wait::Yes(timeout)) = self.wait {
            request = request.wait(timeout);
        }
        if self.wait_for_nodes {
            request = request.wait_for_nodes();
        }
        Ok(with(request.preemptible(self.preemptible), self.priority, Request::priority))
    }

    fn amounts(&self) -> anyhow::Result<Request> {
        let mut request = Request::new().exclusive(self.exclusive);
        request = match self.cpus {
            Some(Cpus::Exactly(millis)) => request.cpu_millis(millis),
            Some(Cpus::Range(least, most)) => request.cpu_millis_range(least, most),
            None => request,
        };
        request = match self.gpus {
            Some(Gpus::Cards(count)) => request.gpus(count),
            Some(Gpus::Thousandths(millis)) => request.gpu_millis(millis),
            Some(Gpus::None) | None => request,
        };
        request = with(request, self.memory, Request::memory_bytes);
        request = with(request, self.scratch, Request::scratch_bytes);
        request = with(request, self.bandwidth, Request::bandwidth_mbps);
        request = with(request, self.claim, Request::claim);
        request = with(request, self.gpu_shares, Request::gpu_shares);
        request = with(request, self.gpu_memory, Request::gpu_memory_bytes);
        let resources = flags::distinct(&self.name("resource"), self.resource.clone())?;
        request = with(request, resources, |request, (name, count)| request.resource(name, count));
        let pools = flags::distinct(&self.name("pool"), self.pool.clone())?;
        Ok(with(request, pools, |request, (name, count)| request.pool(name, count)))
    }

    fn is_job(&self) -> bool {
        let counts =
            [self.threads_per_process, self.gpus_per_process, self.memory_per_cpu, self.memory_per_gpu];
        self.processes.is_some() || counts.iter().any(Option::is_some)
    }

    fn job(&self) -> Job {
        let mut job = match self.processes {
            Some(Scaled::PerSubmission(count)) => Job::new().processes(count),
            Some(Scaled::PerDirectory(count)) => Job::new().processes_per_directory(count),
            None => Job::new(),
        };
        job = with(job, self.threads_per_process, Job::threads_per_process);
        job = with(job, self.gpus_per_process, Job::gpus_per_process);
        job = with(job, self.memory_per_cpu, Job::memory_per_cpu_mb);
        with(job, self.memory_per_gpu, Job::memory_per_gpu_mb)
    }

    /// Row ignores such a field, and a gang that is granted no memory is seldom what was meant.
    fn warn_of_idle_memory(&self) {
        let per_process = self.gpus_per_process.is_some_and(|gpus| gpus > 0);
        let cards = per_process || matches!(self.gpus, Some(Gpus::Cards(_)));
        let (idle, why) = match (self.memory_per_cpu, self.memory_per_gpu) {
            (Some(_), None) if per_process => {
                ("memory_per_cpu", "a gang with GPUs per process takes its memory per GPU")
            }
            (None, Some(_)) if !cards => ("memory_per_gpu", "the gang has no whole GPUs"),
            _ => return,
        };
        output::note(format_args!(
            "warning: {} does not apply, so no memory is asked for: {why}",
            self.name(idle)
        ));
    }

    fn check_contradictions(&self) -> anyhow::Result<()> {
        let (cpus, memory) = (("cpus", self.cpus.is_some()), ("memory", self.memory.is_some()));
        let (gpus, shares) = (("gpus", self.gpus.is_some()), ("gpu_shares", self.gpu_shares.is_some()));
        let processes = ("processes", self.processes.is_some());
        let threads = ("threads_per_process", self.threads_per_process.is_some());
        let cards = ("gpus_per_process", self.gpus_per_process.is_some());
        let per_cpu = ("memory_per_cpu", self.memory_per_cpu.is_some());
        let per_gpu = ("memory_per_gpu", self.memory_per_gpu.is_some());
        let gpu_memory = ("gpu_memory", self.gpu_memory.is_some());
        let (spread, per_node) =
            (("spread", self.spread), ("processes_per_node", self.processes_per_node.is_some()));
        let rivals = [
            (cpus, threads),
            (memory, per_cpu),
            (memory, per_gpu),
            (gpus, shares),
            (gpus, cards),
            (shares, cards),
            (shares, gpu_memory),
            (spread, per_node),
            (("wait", self.wait == Some(Wait::No)), ("wait_for_nodes", self.wait_for_nodes)),
        ];
        if let Some(((one, _), (other, _))) = rivals.into_iter().find(|((_, one), (_, other))| *one && *other)
        {
            return Err(bad_input(format_args!(
                "{} does not go with {}; drop one",
                self.name(one),
                self.name(other)
            )));
        }
        let first =
            |fields: &[(&str, bool)]| fields.iter().find(|(_, set)| *set).map(|(field, _)| self.name(field));
        if !self.parts.is_empty() {
            let own =
                [cpus, memory, gpus, shares, processes, threads, cards, per_cpu, per_gpu, spread, per_node];
            if let Some(name) = first(&own) {
                return Err(bad_input(format_args!("{name} does not go with parts; set it in each part")));
            }
        } else if let Some(name) = first(&[spread, per_node, ("within", self.within.is_some())])
            && !self.is_job()
        {
            return Err(bad_input(format_args!("{name} needs --processes, or the key of that name")));
        }
        self.check_gpus()
    }

    fn check_gpus(&self) -> anyhow::Result<()> {
        let some_gpu = !matches!(self.gpus, Some(Gpus::None) | None)
            || self.gpu_shares.is_some()
            || self.gpu_memory.is_some()
            || self.gpus_per_process.is_some_and(|gpus| gpus > 0);
        let (gpus, memory) = (self.name("gpus"), self.name("gpu_memory"));
        Err(bad_input(match (self.gpus, self.gpu_memory) {
            (Some(Gpus::None), Some(_)) => format!("{memory} contradicts {gpus} 0; drop one"),
            (Some(Gpus::Thousandths(_)), Some(_)) => {
                format!("{memory} and a fraction in {gpus} both size a part of a card; drop one")
            }
            _ if !some_gpu && !self.gpu_model.is_empty() && self.parts.is_empty() => {
                format!("{} needs an amount of GPU; add one, such as --gpus 1", self.name("gpu_model"))
            }
            _ => return Ok(()),
        }))
    }

    fn invalid(&self, field: &str, cause: impl std::fmt::Display) -> anyhow::Error {
        bad_input(format_args!("invalid {}: {cause}", self.name(field)))
    }
}

/// Applies a setter once for each value that was given.
fn with<B, T>(builder: B, values: impl IntoIterator<Item = T>, set: fn(B, T) -> B) -> B {
    values.into_iter().fold(builder, set)
}
