//! The calls about what waits for nodes.

use std::sync::Arc;

use allotment_api::check::{self, Within};
use allotment_api::{IntoProto, Invalid, int, pb};
use allotment_ledger::{Ledger, MachineGroup, View};
use allotment_resources::ResourceAvailable;
use allotment_resources::limits::{MAX_GROUPS, MAX_MACHINES};
use prost::Message;
use tonic::Status;

use super::pages::MAX_PAGE;
use super::{MESSAGE_WEIGHT, Services};
use crate::access::Caller;
use crate::status::unavailable;

/// As many as fit one message.
fn first<M: Message>(all: impl Iterator<Item = M>) -> Vec<M> {
    let mut weight = 0;
    let fits = |item: &M| {
        weight += item.encoded_len();
        weight - item.encoded_len() < MESSAGE_WEIGHT
    };
    all.take(MAX_PAGE).take_while(fits).collect()
}

impl Services {
    pub(super) async fn demand(&self, caller: Caller) -> Result<pb::GetDemandResponse, Status> {
        let list = move |view: &View| {
            let all = allotment_jobs::demand(view, crate::unix_ms(), |tenant| caller.sees_tenant(tenant));
            let demand = first(all.iter().map(IntoProto::into_proto));
            pb::GetDemandResponse { shapes_left_out: int(all.len() - demand.len()), demand }
        };
        self.read(list).await
    }

    pub(super) async fn plan(
        &self,
        call: pb::PlanMachinesRequest,
    ) -> Result<pb::PlanMachinesResponse, Status> {
        let (expect, usable) = (call.will_start, Vec::from_iter(call.groups.iter().map(|it| it.usable)));
        let groups = self.threads.read(move || groups(&call.groups)).await??;
        let expected = groups.iter().zip(usable).filter(|it| it.1);
        let expected = Vec::from_iter(expected.map(|(it, _)| ResourceAvailable::new(it.template.clone())));
        let look = |ledger: &mut Ledger| {
            if expect {
                ledger.expect(expected);
            }
            (ledger.reserved_nodes(), ledger.view())
        };
        let (reserved, view) = self.engine.call(look).await.map_err(unavailable)?;
        let plan = move || {
            let mut demand = allotment_jobs::demand(&view, crate::unix_ms(), |_| true);
            demand.truncate(first::<pb::Demand>(demand.iter().map(IntoProto::into_proto)).len());
            let plan = view.plan_machines(demand, &groups, &reserved);
            pb::PlanMachinesResponse {
                demand: plan.demand.iter().map(|it| (it, &groups[..]).into_proto()).collect(),
                needed: plan.needed.iter().map(ToString::to_string).collect(),
            }
        };
        self.threads.read(plan).await
    }
}

fn groups(groups: &[pb::MachineGroup]) -> Result<Vec<MachineGroup>, Invalid> {
    check::at_most("groups", groups.len(), MAX_GROUPS)?;
    check::at_most("groups.machines", groups.iter().map(|it| it.machines.len()).sum(), MAX_MACHINES)?;
    let one = |group: &pb::MachineGroup, earlier: &[pb::MachineGroup]| {
        let template = group.template.as_ref().ok_or_else(|| Invalid::new("template", "must be set"))?;
        if earlier.iter().filter_map(|it| it.template.as_ref()).any(|it| it.name == template.name) {
            return Err(Invalid::new("template.name", "is that of an earlier group; rename one"));
        }
        if !(group.cost.is_normal() && group.cost > 0.0) {
            return Err(Invalid::new("cost", "must be a number above 0"));
        }
        let mut template = check::node(template).within("template")?.capacity;
        // Each machine has cards of its own, and a whole UUID could be on only one.
        for card in &mut Arc::make_mut(&mut template).gpus {
            card.id = format!("{}+", card.id).into();
        }
        let machines = check::names("machines", &group.machines, MAX_MACHINES)?;
        Ok(MachineGroup { template, cost: group.cost, room: group.max_new as usize, machines })
    };
    check::each("groups", groups, one)
}
