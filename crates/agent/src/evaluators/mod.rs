//! Custom evaluators: runs the command that the operator has mapped to a rule's image, feeds it samples, and
//! reads its verdict.
//!
//! A request chooses among the mappings and nothing else. All that it says reaches the command as JSON on
//! standard input, and never as an argument, a variable or a path.

mod group;
mod mapping;
mod protocol;
mod session;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use allotment_api::pb;
pub use mapping::{EvaluatorError, EvaluatorOptions, Mapping};
use parking_lot::Mutex;
use session::{Input, Session};
use tokio::sync::{Notify, Semaphore, mpsc};

use crate::confine::Confinement;

/// As many as a broker lists for a node. Their companions take over a hundred CPUs.
const MAX_RUNNING: usize = 1024;

/// Dropping it ends every evaluator.
pub(crate) struct Evaluators {
    mappings: Vec<Mapping>,
    timeout: Duration,
    scratch: PathBuf,
    confinement: Option<Arc<Confinement>>,
    /// By allocation and rule. One that has exited stays while it is listed, so that it does not run again.
    listed: BTreeMap<(String, String), Listed>,
    slots: Arc<Semaphore>,
    changed: Arc<Notify>,
}

struct Listed {
    /// Dropping it ends the evaluator. Its task moves input at once to a buffer that has a limit.
    input: mpsc::UnboundedSender<Input>,
    outbox: Arc<Outbox>,
}

/// An evaluation's newest result.
struct Outbox {
    allocation_id: String,
    name: String,
    /// With whether the broker has yet to hear of it.
    result: Mutex<Option<(pb::EvaluationResult, bool)>>,
    changed: Arc<Notify>,
}

impl Outbox {
    fn post(&self, verdict: pb::Verdict, exited: bool) {
        let verdict = Some(pb::Verdict { name: self.name.clone(), ..verdict });
        let result = pb::EvaluationResult { allocation_id: self.allocation_id.clone(), verdict, exited };
        *self.result.lock() = Some((result, true));
        self.changed.notify_one();
    }
}

impl Evaluators {
    /// Clears `scratch` of what the evaluators of a killed agent left.
    pub fn new(options: EvaluatorOptions, scratch: PathBuf, confinement: Option<Arc<Confinement>>) -> Self {
        session::remove_scratch(&scratch);
        Self {
            timeout: options.timeout_or_default(),
            mappings: options.mappings,
            scratch,
            confinement,
            listed: BTreeMap::new(),
            slots: Semaphore::new(MAX_RUNNING).into(),
            changed: Arc::default(),
        }
    }

    /// Starts those that are new, feeds all, and ends those that are no longer listed.
    pub fn follow(&mut self, evaluations: Vec<pb::Evaluation>) {
        let mut before = std::mem::take(&mut self.listed);
        for evaluation in evaluations {
            let key = (evaluation.allocation_id.clone(), evaluation.name.clone());
            let listed = before.remove(&key).unwrap_or_else(|| self.start(&evaluation));
            if evaluation.last || !evaluation.samples.is_empty() {
                let lines = evaluation.samples.iter().map(protocol::sample).collect();
                // One that has exited needs no more.
                let _ = listed.input.send(Input { lines, last: evaluation.last });
            }
            self.listed.insert(key, listed);
        }
    }

    /// Waits until [`Self::results`] has something new. Cancel-safe.
    pub async fn changed(&mut self) {
        while !self.listed.values().any(|listed| matches!(*listed.outbox.result.lock(), Some((_, true)))) {
            self.changed.notified().await;
        }
    }

    /// Those that have changed since the last call, or `all` that there are.
    pub fn results(&mut self, all: bool) -> Vec<pb::EvaluationResult> {
        let take = |listed: &Listed| {
            let mut slot = listed.outbox.result.lock();
            let (result, news) = slot.as_mut()?;
            (std::mem::take(news) || all).then(|| result.clone())
        };
        self.listed.values().filter_map(take).collect()
    }

    fn start(&self, evaluation: &pb::Evaluation) -> Listed {
        let outbox = Arc::new(Outbox {
            allocation_id: evaluation.allocation_id.clone(),
            name: evaluation.name.clone(),
            result: Mutex::default(),
            changed: self.changed.clone(),
        });
        let (input, inputs) = mpsc::unbounded_channel();
        match self.prepare(evaluation, outbox.clone()) {
            Ok(session) => drop(tokio::spawn(session.run(inputs))),
            Err(cause) => outbox.post(protocol::error(&cause), true),
        }
        Listed { input, outbox }
    }

    fn prepare(&self, evaluation: &pb::Evaluation, outbox: Arc<Outbox>) -> Result<Session, String> {
        let rule = evaluation.rule.as_ref().ok_or("the broker has not told the agent of the rule")?;
        let image = &rule.rule_evaluator_image;
        // The agent may have restarted with other mappings since the grant.
        let mapping = self.mappings.iter().find(|mapping| mapping.image == *image);
        let mapping = mapping.ok_or_else(|| format!("the agent has no command for the image {image:?}"))?;
        let slot = self.slots.clone().try_acquire_owned().map_err(|_| {
            format!("the agent runs {MAX_RUNNING} evaluators already, which is its limit; map the image on more nodes")
        })?;
        Ok(Session {
            mapping: mapping.clone(),
            scratch: self.scratch.clone(),
            confinement: self.confinement.clone(),
            timeout: self.timeout,
            opening: protocol::opening(evaluation, rule),
            outbox,
            slot,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn evaluators(command: &str, scratch: &tempfile::TempDir) -> Evaluators {
        let mappings = vec![format!("image={command}").parse().unwrap()];
        Evaluators::new(EvaluatorOptions { mappings, timeout: None }, scratch.path().join("scratch"), None)
    }

    fn evaluation(number: usize) -> pb::Evaluation {
        let rule =
            pb::ProfilerRuleConfiguration { rule_evaluator_image: "image".into(), ..Default::default() };
        pb::Evaluation { allocation_id: number.to_string(), rule: Some(rule), ..Default::default() }
    }

    async fn only_message(evaluators: &mut Evaluators) -> String {
        evaluators.changed().await;
        let [result] = &evaluators.results(false)[..] else { panic!("not one result") };
        assert_eq!(result.verdict.as_ref().unwrap().status(), pb::RuleStatus::Error);
        result.verdict.clone().unwrap().message
    }

    #[tokio::test]
    async fn one_past_the_limit_is_an_error_and_is_told_again_to_a_new_stream() {
        let scratch = tempfile::tempdir().unwrap();
        let mut evaluators = evaluators("sh -c 'cat >/dev/null'", &scratch);
        evaluators.slots.forget_permits(MAX_RUNNING - 2);
        evaluators.follow((0..=2).map(evaluation).collect());
        assert!(only_message(&mut evaluators).await.contains("1024 evaluators already"));
        assert_eq!((evaluators.results(false).len(), evaluators.results(true).len()), (0, 1));
    }

    #[tokio::test]
    async fn unread_input_has_a_limit() {
        let scratch = tempfile::tempdir().unwrap();
        let mut evaluators = evaluators("sleep 60", &scratch);
        let gpus = vec![pb::GpuSample { id: "x".repeat(250), ..Default::default() }; 100];
        let samples = vec![pb::Sample { gpus, ..Default::default() }; 400];
        evaluators.follow(vec![pb::Evaluation { samples, ..evaluation(1) }]);
        assert!(only_message(&mut evaluators).await.contains("8 MiB behind"));
    }
}
