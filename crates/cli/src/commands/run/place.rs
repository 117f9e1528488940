//! Which node stands for this machine.

use allotment_api::{check::split_terms, pb};
use allotment_client::Client;
use allotment_resources::text::printable;
use allotment_supervisor::{Machine, Share};

use crate::{args::flags, exit::bad_input, print::human};

/// The nodes that may stand for this machine, the likeliest first.
pub struct Here {
    machine: Machine,
    nodes: Vec<pb::Node>,
}

impl Here {
    pub async fn find(client: &Client, machine: &Machine) -> anyhow::Result<Self> {
        Ok(Self::new(machine.clone(), client.find_nodes(&machine.boot_id, &machine.host).await?))
    }

    fn new(machine: Machine, mut nodes: Vec<pb::Node>) -> Self {
        let mut here = Self { machine, nodes: Vec::new() };
        nodes.sort_by_key(|node| std::cmp::Reverse(here.likelihood(node)));
        here.nodes = nodes;
        here
    }

    fn likelihood(&self, node: &pb::Node) -> (bool, bool, bool) {
        (self.is_seen_by(node), node.state() == pb::NodeState::Ready, node.name == self.machine.host)
    }

    fn is_seen_by(&self, node: &pb::Node) -> bool {
        node.machine.as_ref().is_some_and(|theirs| {
            theirs.pid_namespace != 0
                && (&theirs.boot_id, theirs.pid_namespace)
                    == (&self.machine.boot_id, self.machine.pid_namespace)
        })
    }

    /// The likeliest of those that are `eligible`. A tie is for the user to settle.
    pub fn choose(&self, eligible: impl Fn(&str) -> bool) -> anyhow::Result<Option<&str>> {
        let nodes: Vec<_> = self.nodes.iter().filter(|node| eligible(&node.name)).collect();
        let equals = nodes.iter().take_while(|node| self.likelihood(node) == self.likelihood(nodes[0]));
        match equals.map(|node| node.name.as_str()).collect::<Vec<_>>()[..] {
            [] => Ok(None),
            [name] => Ok(Some(name)),
            ref names => Err(bad_input(format_args!(
                "several nodes stand for this machine ({}); choose one with --node",
                printable(&names.join(", "))
            ))),
        }
    }

    /// The likeliest of those that are `eligible`, where any will do.
    pub fn any(&self, eligible: impl Fn(&str) -> bool) -> Option<&str> {
        self.nodes.iter().map(|node| node.name.as_str()).find(|name| eligible(name))
    }

    pub fn node(&self, name: &str) -> Option<&pb::Node> {
        self.nodes.iter().find(|node| node.name == name)
    }

    /// The nodes whose agent sees this process, and so the same cards.
    pub fn beside(&self) -> impl Iterator<Item = &pb::Node> {
        self.nodes.iter().filter(|node| self.is_seen_by(node))
    }

    /// One of those that is ready: `preferred` if it is one.
    pub fn answerer(&self, preferred: Option<&str>) -> Option<&pb::Node> {
        let able = self.beside().filter(|node| node.state() == pb::NodeState::Ready);
        able.min_by_key(|node| Some(node.name.as_str()) != preferred)
    }

    /// Whether the agent of a node that was named says that it runs on another machine.
    pub async fn is_elsewhere(&self, client: &Client, name: &str) -> bool {
        self.nodes.iter().all(|node| node.name != name)
            && client.node(name).await.is_ok_and(|node| {
                node.machine.is_some_and(|theirs| {
                    !theirs.boot_id.is_empty() && theirs.boot_id != self.machine.boot_id
                })
            })
    }

    /// The node to take resources on. One `--node` is taken at its word, since not every agent says where it runs.
    pub fn own_node(&self, named: &[String]) -> anyhow::Result<String> {
        if let [name] = named {
            return Ok(name.clone());
        }
        match self.choose(|name| named.is_empty() || named.iter().any(|named| named == name))? {
            Some(name) => Ok(name.to_owned()),
            None if named.is_empty() => anyhow::bail!(
                "the broker knows no node for this machine ({}); run on a node with `allot exec` or `allot \
                 submit`, or start `allot agent` here, or name this machine's node with --node",
                printable(&self.machine.host)
            ),
            None => Err(bad_input(
                "none of those in --node is this machine; give one, or run there with `allot exec`",
            )),
        }
    }
}

/// Keeps all of a request on one node.
pub fn pin(request: &mut pb::ResourceRequest, node: &str) {
    if request.parts.is_empty() {
        let given = Some(std::mem::take(&mut request.selector)).filter(|selector| !selector.is_empty());
        request.selector = flags::combined_selector(Vec::from_iter(given), &[node.to_owned()]);
    }
    request.parts.iter_mut().for_each(|part| pin(part, node));
}

/// Whether it asks for pools and nothing that concerns a node.
pub fn is_for_pools_alone(request: &pb::ResourceRequest) -> bool {
    let cpu_millis = request.cpu_millis.filter(|&millis| millis == 0);
    !request.pools.is_empty()
        && split_terms(request).1 == pb::ResourceRequest { cpu_millis, ..Default::default() }
}

/// The one placement that is meant by `--node` and `--part`, or that is on this machine.
pub async fn find_share(
    allocation: &pb::Allocation,
    client: &Client,
    machine: &Machine,
    node: Option<&str>,
    part: Option<u16>,
) -> anyhow::Result<Share> {
    let (id, placements) = (printable(&allocation.id), &allocation.placements);
    if placements.is_empty() && node.is_none() && part.is_none() {
        return Ok(Share::of_node(allocation, None));
    }
    let in_part =
        |placement: &pb::ResourceAllocated| part.is_none_or(|part| placement.part == i32::from(part));
    let placed = |name: &str| placements.iter().any(|placement| placement.node == name && in_part(placement));
    let here = if node.is_none() { Some(Here::find(client, machine).await?) } else { None };
    let chosen = here.as_ref().map_or(Ok(node), |here| here.choose(placed))?;
    let share = Share::new(allocation, |it| Some(it.node.as_str()) == chosen && in_part(it));
    match share.own[..] {
        [_] => Ok(share),
        [] => Err(bad_input(format_args!(
            "{id} has nothing{} on {}; its nodes are [{}]: run there, or name one with --node",
            part.map(|part| format!(" of part {part}")).unwrap_or_default(),
            printable(node.unwrap_or("this machine")),
            printable(&share.node_names().join(", ")),
        ))),
        _ => Err(bad_input(format_args!(
            "{id} has several parts on this node ({}); choose one with --part",
            human::join(", ", share.placements().map(|placement| placement.part.to_string()))
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn here(nodes: &[(&str, u64, pb::NodeState)]) -> Here {
        let node = |&(name, pid_namespace, state): &(&str, u64, pb::NodeState)| pb::Node {
            name: name.into(),
            state: state.into(),
            machine: Some(pb::Machine { host: "h".into(), boot_id: "b".into(), pid_namespace }),
            ..Default::default()
        };
        Here::new(
            Machine { host: "h".into(), boot_id: "b".into(), pid_namespace: 7 },
            nodes.iter().map(node).collect(),
        )
    }

    #[test]
    fn the_namespace_counts_first_then_readiness_then_the_name() {
        use pb::NodeState::{Lost, Ready};
        assert_eq!(here(&[("h", 8, Ready), ("a", 7, Lost)]).own_node(&[]).unwrap(), "a");
        assert_eq!(here(&[("h", 7, Lost), ("a", 7, Ready)]).own_node(&[]).unwrap(), "a");
        assert_eq!(here(&[("a", 7, Ready), ("h", 7, Ready)]).own_node(&[]).unwrap(), "h");
        let twins = here(&[("a", 7, Ready), ("b", 7, Ready), ("c", 0, Ready)]);
        assert!(twins.own_node(&[]).unwrap_err().to_string().contains("(a, b); choose one with --node"));
        assert_eq!(twins.own_node(&["b".into(), "far".into()]).unwrap(), "b");
        assert_eq!(["b", "c"].map(|name| &twins.answerer(Some(name)).unwrap().name), ["b", "a"]);
        assert_eq!(here(&[("a", 7, Lost), ("b", 8, Ready)]).answerer(None), None);
    }
}
