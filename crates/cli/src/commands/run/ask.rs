//! Asks the broker for a run's grant. Whatever interrupts that leaves nothing granted or waiting.

use std::{pin::pin, process::ExitCode, time::Duration};

use allotment_api::pb;
use allotment_client::{Answer, Error as ClientError, Request};
use allotment_resources::text::printable;
use allotment_supervisor::{Grant, Moment};

use super::launch::{Halt, Launch, Wish};
use crate::{
    exit,
    print::{grant, human, json::Json, output, waiting},
};

/// The lease where no agent answers for the command, or it is preemptible, or its machine may vanish.
pub const LEASE: Duration = Duration::from_secs(60);
/// Makes a keyed request this run's alone, so that two runs never get one grant.
const RUN_TAG: &str = "allot.run";

/// A grant, and when it was asked for.
pub struct Granted(pub pb::Allocation, pub Moment);

impl Launch {
    /// `agent` is the node whose agent sees this process.
    pub async fn ask(
        &self,
        request: &Request,
        wish: &Wish,
        agent: Option<&pb::Node>,
    ) -> Result<Result<Granted, pb::Rejection>, Halt> {
        let mut request = request.clone().supervised(true);
        self.hold(request.as_pb_mut(), agent);
        let sent = Moment::now();
        match self.answer(&request, wish.dry_run).await? {
            Err(ClientError::KeyConflict(_)) => {
                Err(anyhow::anyhow!("that --key has been used, and a key admits one run; give a new one")
                    .into())
            }
            Err(error) => Err(error.into()),
            Ok(Answer::Granted(grant)) if wish.dry_run => {
                let (amounts, nodes) = (human::total(&grant.allocation), human::nodes_of(&grant.allocation));
                let aside = human::join(" on ", [amounts.to_string(), nodes]);
                Err(wish.would(
                    &human::with_aside("It would be granted", &aside),
                    &grant.allocation,
                    grant.repeated,
                ))
            }
            Ok(Answer::Granted(grant)) => Ok(Ok(Granted(grant.allocation, sent))),
            Ok(Answer::Rejected(rejection)) => Ok(Err(rejection)),
            Ok(other) => Err(anyhow::anyhow!("unexpected answer from the broker: {other:?}").into()),
        }
    }

    /// Tells the user, and ends the run.
    pub async fn rejected(&self, rejection: &pb::Rejection, request: &Request, wish: &Wish) -> Halt {
        let json = serde_json::json!({ "rejection": Json(rejection), "dry_run": wish.dry_run });
        if let Err(error) = wish.say(&grant::rejected(rejection), json) {
            return Halt::Failed(error);
        }
        if !wish.json {
            if let Err(halt) = self.interruptible(waiting::advise(rejection, &self.client, request)).await {
                return halt;
            }
            if !wish.any_node && (request.as_pb().job.is_some() || !request.as_pb().parts.is_empty()) {
                output::note(
                    "The gang must fit this machine's node. To run on several, use `allot exec` or `allot submit`.",
                );
            }
        }
        Halt::Answered(exit::of_rejection(rejection))
    }

    /// Has the agent answer for the request, and gives it a lease unless that agent is sure to outlast the work.
    /// The mark is on this process before the agent can hear of it.
    fn hold(&self, request: &mut pb::ResourceRequest, agent: Option<&pb::Node>) {
        if !request.key.is_empty() {
            request.tags.insert(RUN_TAG.to_owned(), self.name.clone());
        }
        let held = agent.zip(self.mark());
        let runtime = self.runtime.as_ref().map(|runtime| pb::ContainerRuntime::from(runtime.kind));
        request.holder = held.map(|(node, mark)| pb::Holder {
            node: node.name.clone(),
            boot_id: self.machine.boot_id.clone(),
            pid_namespace: self.machine.pid_namespace,
            mark: mark.0,
            container_runtime: runtime.unwrap_or_default().into(),
        });
        let comes_back = held.is_some_and(|(node, mark)| {
            !node.ephemeral && (!self.machine.is_container() || mark.is_announced() == Some(true))
        });
        if !comes_back {
            request.ttl_ms.get_or_insert(LEASE.as_millis() as i64);
        }
    }

    async fn answer(&self, request: &Request, dry_run: bool) -> Result<Result<Answer, ClientError>, Halt> {
        if dry_run {
            return self.interruptible(self.client.dry_run(request)).await;
        }
        if request.waits().is_some() {
            let mut ticket = self.client.submit(request)?;
            return match self.interruptible(waiting::announce(&mut ticket, &self.client, request)).await {
                Ok(()) => Ok(ticket.answer().await),
                Err(halt) => {
                    waiting::cancel(ticket).await;
                    Err(halt)
                }
            };
        }
        let (sent, mut asking) = (Moment::now(), pin!(self.client.request(request)));
        let answer = self.interruptible(&mut asking).await;
        if answer.is_err()
            && let Ok(Ok(Answer::Granted(grant))) = tokio::time::timeout(waiting::LAST_CHANCE, asking).await
        {
            self.wrapper.release(&Grant::owned(self.client.clone(), grant.allocation, sent)).await;
        }
        answer
    }
}

impl Wish {
    /// Ends a dry run.
    pub fn would(&self, text: &str, allocation: &pb::Allocation, repeated: bool) -> Halt {
        let json =
            serde_json::json!({ "allocation": Json(allocation), "repeated": repeated, "dry_run": true });
        self.say(&printable(text), json).map_or_else(Halt::Failed, |()| Halt::Answered(ExitCode::SUCCESS))
    }

    /// Standard output is the command's, unless none is to run.
    fn say(&self, text: &str, json: serde_json::Value) -> anyhow::Result<()> {
        let said = if self.json { json.to_string() } else { text.to_owned() };
        if self.dry_run {
            return output::even_if_closed(output::print_line(said));
        }
        output::note(said);
        Ok(())
    }
}
