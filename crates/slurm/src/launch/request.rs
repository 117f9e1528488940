//! From the options to a job, and from a refusal to Slurm's words for it.

use std::time::Duration;

use allotment_client::pb::{self, DependencyKind};
use allotment_client::{Answer, Client, Error, JobFilter, NodeFilter, Request, Submission};
use anyhow::{Context as _, anyhow, bail};
use itertools::Itertools;

use super::context::{Context, TAG, Warning};
use super::shape::{Counts, Shape, node_names};
use crate::text::options::Options;
use crate::text::{hostlist, time, values};
use crate::{DEFAULT_PARTITION, explain, tell};

/// Slurm's `KillWait`.
pub const GRACE: Duration = Duration::from_secs(30);

/// All of a job but its shape and its work.
pub struct Plan<'a> {
    options: &'a Options,
    pub counts: Counts,
    pub name: String,
    pub warning: Option<Warning>,
    request: Request,
}

/// As a selector has a value.
fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}

fn is_in<'a>(label: &str, values: impl IntoIterator<Item = &'a str>) -> String {
    format!("{label} in ({})", values.into_iter().map(quoted).join(","))
}

/// A feature is a label's key, or `KEY=VALUE`.
fn features(constraint: &str) -> anyhow::Result<String> {
    if constraint.contains(['[', ']', '*']) {
        bail!(
            "Allotment cannot honour counts or brackets in --constraint; join features with &, | and parentheses"
        );
    }
    let piece = |piece: &str| {
        let feature = piece.trim_end_matches(['&', '|', ',', '(', ')', '!']);
        let sign = piece[feature.len()..].replace(['&', ','], " and ").replace('|', " or ");
        feature.trim().split_terminator('=').map(quoted).join("=") + &sign
    };
    Ok(format!("({})", constraint.split_inclusive(['&', '|', ',', '(', ')', '!']).map(piece).join("")))
}

/// `[B:]SIGNAL[@SECONDS]`. One that would come as the job starts comes half-way.
pub fn warning(options: &Options, walltime: Option<u64>) -> anyhow::Result<Option<Warning>> {
    let read = |text: &str| {
        let (flags, rest) = text.split_once(':').unwrap_or(("", text));
        let (signal, seconds) = rest.split_once('@').unwrap_or((rest, "60"));
        let (signal, seconds) = (values::signal(signal)?, seconds.parse::<u16>().ok()?.into());
        flags.chars().all(|it| "BbRr".contains(it)).then(|| Warning {
            signal,
            seconds,
            is_for_script: flags.contains(['B', 'b']),
        })
    };
    let mut warning = options.read("signal", read)?;
    if let Some((warning, walltime)) =
        warning.as_mut().zip(walltime).filter(|(it, walltime)| it.seconds >= *walltime)
    {
        warning.seconds = walltime / 2;
        tell(&format!(
            "warning: --signal would come as the job starts, so it comes {} s before the time limit",
            warning.seconds
        ));
    }
    Ok(warning)
}

impl<'a> Plan<'a> {
    pub fn new(options: &'a Options, usual_name: &str) -> anyhow::Result<Self> {
        let (counts, walltime) = (Counts::of(options)?, options.read("time", time::limit)?.flatten());
        let mut request = Request::new().grace(GRACE).tenant(options.get("account").unwrap_or_default());
        request = request.booking(options.get("reservation").unwrap_or_default());
        request = walltime.into_iter().map(Duration::from_secs).fold(request, Request::walltime);
        let nice = options
            .read("nice", |text| if text.is_empty() { Some(100) } else { text.parse::<i32>().ok() })?;
        let priority = options.read("priority", |text| text.parse::<i32>().ok())?;
        request = request.priority(priority.unwrap_or(0).saturating_sub(nice.unwrap_or(0)));
        for licence in options.read("licenses", values::gres)?.unwrap_or_default() {
            request = request.pool(licence.name, licence.count);
        }
        if let Some(seconds) = options
            .read("immediate", |text| if text.is_empty() { Some(1) } else { text.parse::<u32>().ok() })?
        {
            request = request.wait(Duration::from_secs(seconds.max(1).into()));
        }

        let (partitions, excluded) = (options.list("partition"), node_names(options, "exclude")?);
        let selectors = [
            (!partitions.is_empty() && !partitions.contains(&DEFAULT_PARTITION))
                .then(|| is_in("partition", partitions)),
            (!counts.node_list.is_empty()).then(|| is_in("name", counts.node_list.iter().map(|it| &**it))),
            (!excluded.is_empty()).then(|| format!("not {}", is_in("name", excluded.iter().map(|it| &**it)))),
            options.get("constraint").filter(|it| !it.is_empty()).map(features).transpose()?,
        ];
        request = request.selector(selectors.into_iter().flatten().join(" and "));

        // For listings, which give back what was asked in the words in which it was.
        let shown = "partition comment wckey constraint gres gpus gpus-per-node gpus-per-task cpus-per-task mem-per-cpu no-requeue";
        for (name, value) in shown.split(' ').filter_map(|name| Some((name, options.get(name)?))) {
            request = request.tag(format!("{TAG}{name}"), value);
        }
        for (name, nodes) in [("nodelist", &counts.node_list), ("exclude", &excluded)] {
            let list = hostlist::compress(nodes.iter().map(|it| &**it));
            if (1..1000).contains(&list.len()) {
                request = request.tag(format!("{TAG}{name}"), list);
            }
        }
        let name = options
            .get("job-name")
            .map(str::trim)
            .filter(|it| !it.is_empty())
            .unwrap_or(usual_name)
            .to_owned();
        Ok(Self { options, counts, name, warning: warning(options, walltime)?, request })
    }

    async fn order(&self, client: &Client, mut job: Submission) -> anyhow::Result<Submission> {
        let (now, text) = (jiff::ZonedDateTime::now, self.options.get("dependency").unwrap_or_default());
        if let Some(begin) = self.options.read("begin", |text| time::date(text, &now(), true))? {
            job = job.begin(begin.try_into()?);
        }
        if text.contains('?') {
            bail!(
                "Allotment cannot honour `?` in --dependency; join them with commas, so that all must be met"
            );
        }
        for item in text.split(',').map(str::trim).filter(|it| !it.is_empty()) {
            let (kind, ids) = item.split_once(':').unwrap_or(("afterany", item));
            let kind = match &*kind.to_lowercase() {
                _ if item.eq_ignore_ascii_case("singleton") => {
                    let earlier = client.jobs(&JobFilter::new().own(true).name(&self.name)).await?;
                    job = earlier.iter().fold(job, |job, it| job.after(it.id, DependencyKind::Any));
                    continue;
                }
                "afterok" => DependencyKind::Success,
                "afterany" => DependencyKind::Any,
                "afternotok" => DependencyKind::Failure,
                "aftercorr" => DependencyKind::Each,
                other => bail!(
                    "Allotment cannot honour {other} in --dependency; use afterok, afterany, afternotok, aftercorr or singleton"
                ),
            };
            for id in ids.split(':') {
                let problem = || {
                    format!(
                        "Job dependency problem: {id:?} in --dependency is no id of a whole job; aftercorr goes task by task"
                    )
                };
                job = job.after(id.trim_end_matches("_*").parse().ok().with_context(problem)?, kind);
            }
        }
        Ok(job.name(&self.name).hold(self.options.has("hold")))
    }

    /// Submits it in the first shape in which it could run. `failed` begins the message of a refusal.
    pub async fn submit<T>(
        &self,
        client: &Client,
        job: Submission,
        failed: &str,
        send: impl AsyncFn(Submission, &Context) -> Result<Answer<T>, Error>,
    ) -> anyhow::Result<(T, Context)> {
        let refuse = |error: Error| match &error {
            Error::UnknownJob(_) => anyhow!("{failed}: Job dependency problem\n{error}"),
            Error::UnknownBooking(_) => anyhow!("{failed}: Requested reservation is invalid\n{error}"),
            _ => anyhow!("{failed}: {}", explain(&error)),
        };
        let job =
            self.order(client, job).await.map_err(|error| error.downcast().map_or_else(|it| it, refuse))?;
        let (mut first, mut request) = (None::<pb::Rejection>, self.request.clone());
        for shape in self.counts.shapes()? {
            if first.as_ref().zip(shape.nodes).is_some_and(|(it, nodes)| i64::from(nodes) > it.nodes) {
                break;
            }
            let context = Context::planned(self.options, self, shape);
            let send = async |request: &Request| {
                anyhow::Ok(send(job.clone().request(self.shaped(request, shape)?), &context).await)
            };
            let mut answer = send(&request).await?;
            if matches!(&answer, Err(Error::Invalid(it)) if it.message.contains("max_grace")) {
                request = request.grace(Duration::ZERO);
                answer = send(&request).await?;
            }
            match answer.map_err(refuse)? {
                Answer::Granted(job) => return Ok((job, context)),
                Answer::Rejected(rejection) => _ = first.get_or_insert(rejection),
                _ => bail!("{failed}: the broker's answer is unknown; upgrade allot"),
            }
        }
        let rejection = first.unwrap_or_default();
        for partition in self.options.list("partition").into_iter().filter(|&it| it != DEFAULT_PARTITION) {
            if client
                .nodes(&NodeFilter::new().selector(is_in("partition", [partition])))
                .await
                .is_ok_and(|it| it.is_empty())
            {
                bail!("invalid partition specified: {partition}\n{failed}: Invalid partition name specified");
            }
        }
        let words = match &rejection {
            it if !it.quota.is_empty() => {
                "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
            }
            it if !it.pools.is_empty() => "Invalid license specification",
            _ => "Requested node configuration is not available",
        };
        bail!("{failed}: {words}\n{}", rejection.message)
    }

    fn shaped(&self, request: &Request, shape: Shape) -> anyhow::Result<Request> {
        let counts = [("ntasks", Some(shape.tasks)), ("nodes", shape.nodes)].into_iter();
        let tags = counts.filter_map(|(name, count)| Some((name, count.filter(|&it| it > 1)?)));
        let request = tags.fold(request.clone(), |request, (name, count)| {
            request.tag(format!("{TAG}{name}"), count.to_string())
        });
        self.counts.apply(shape, request)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn features_become_a_selector() {
        assert_eq!(super::features("(a|not)&zone=b").unwrap(), r#"(("a" or "not") and "zone"="b")"#);
        assert!(super::features("[rack1|rack2]").is_err());
    }
}
