//! Gives each custom rule of a request its companion, or says why the request cannot have them.

use std::sync::Arc;

use allotment_resources::text::printable;
use allotment_resources::{BUILTIN, Demand, Name, Need, ProfilerRuleConfiguration};

use super::placement::{self, Companions, Misfit};
use super::{Cluster, Planner};
use crate::RejectionKind::{self, Never, NotNow};
use crate::{CompanionShortfall, Constraint, Error, Placements, Rejection, Rule};

/// Enough to spot a misspelling, in a message that still fits a gRPC trailer.
const IMAGES_NAMED: usize = 8;

type Met = Result<Placements, Box<Rejection>>;

impl Planner<'_> {
    /// The rules as a new allocation has them, but for their companions.
    pub(crate) fn start_rules(&self, rules: &[Arc<ProfilerRuleConfiguration>]) -> Result<Box<[Rule]>, Error> {
        let is_unmapped = |rule: &Arc<ProfilerRuleConfiguration>| {
            !rule.is_builtin() && self.nodes.index().with_evaluator(&rule.rule_evaluator_image).is_clear()
        };
        match rules.iter().position(is_unmapped) {
            Some(at) => Err(Error::Unfit {
                field: format!("request.profiler_rules[{at}].rule_evaluator_image"),
                problem: format!(
                    "is {:?}, which no node maps to a command (`allot agent --evaluator` does); \
                     choose from: {}",
                    rules[at].rule_evaluator_image,
                    self.evaluator_choices(),
                ),
            }),
            None => Ok(rules.iter().map(Rule::new).collect()),
        }
    }

    fn evaluator_choices(&self) -> String {
        let mut images: Vec<&Name> = self.nodes.index().evaluator_images().collect();
        images.sort_unstable();
        let more = images.len().checked_sub(IMAGES_NAMED).filter(|&more| more > 0);
        let named = images.iter().take(IMAGES_NAMED).map(|image| printable(image));
        let choices = [BUILTIN.into()].into_iter().chain(named);
        choices.chain(more.map(|more| format!("and {more} more").into())).collect::<Vec<_>>().join(", ")
    }
}

/// Turns the answer for the job `alone` into that for the job and its companions, which it puts
/// in `rules`.
pub(super) fn accompany(cluster: &Cluster<'_>, need: &Need, alone: Met, rules: &mut [Rule]) -> Met {
    let (mut custom, demands): (Vec<&mut Rule>, Vec<Demand>) =
        rules.iter_mut().filter_map(|rule| rule.configuration.companion().map(|it| (rule, it))).unzip();
    if custom.is_empty() || alone.as_ref().is_err_and(|rejection| rejection.kind == Never) {
        return alone;
    }
    let companions = Companions::new(cluster, need, &demands);
    let now = match alone.map(|job| companions.fit(job.into_vec())) {
        Ok(Ok((job, placed))) => {
            custom.iter_mut().zip(placed).for_each(|(rule, it)| rule.companion = Some(Box::new(it)));
            return Ok(job.into());
        }
        Ok(Err(misfit)) => Ok(misfit),
        Err(of_job) => Err(of_job),
    };
    let (kind, misfit) = match companions.misfit_when_empty() {
        Some(misfit) if misfit != Misfit::SearchLimit => (Never, misfit),
        _ => (NotNow, now?),
    };
    let mut rejection = Rejection::new(kind, cluster.len());
    rejection.companions = Some(match misfit {
        Misfit::Together => CompanionShortfall::Together,
        Misfit::SearchLimit => CompanionShortfall::SearchLimit,
        Misfit::Alone { part, .. } => {
            explain_companion(cluster, &demands[part], kind, &mut rejection);
            CompanionShortfall::Alone(custom[part].verdict.name.clone())
        }
    });
    Err(Box::new(rejection))
}

fn explain_companion(cluster: &Cluster<'_>, demand: &Demand, kind: RejectionKind, rejection: &mut Rejection) {
    (rejection.constraints, rejection.near_miss) = placement::explain(cluster, demand, kind);
    let counted = rejection.constraints.iter_mut().map(|count| &mut count.constraint);
    let missed = rejection.near_miss.iter_mut().flat_map(|miss| &mut miss.shortfalls).map(|it| &mut it.of);
    // The caller wrote no selector, and would look for one in vain.
    for constraint in counted.chain(missed).filter(|it| **it == Constraint::Selector) {
        *constraint = Constraint::InstanceType;
    }
}
