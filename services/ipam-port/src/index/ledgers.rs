//! The indexes over all ledgers.

use std::sync::Arc;

use kuryr_records::{
    Ledger, StoredLedger,
    ledger::{Port, State, Subnet},
};

use super::{Index, Touched};

/// Who has the addresses of one subnet.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    /// Ports in the ledgers.
    pub listed: u64,
    /// Those of them that pods hold or keep.
    pub held: u64,
    /// Other people's ports, as last read.
    pub foreign: u64,
}

impl Usage {
    pub fn unused(self, size: u64) -> u64 {
        size.saturating_sub(self.listed + self.foreign)
    }

    /// With the addresses that the pools would give up.
    pub fn free(self, size: u64) -> u64 {
        size.saturating_sub(self.held + self.foreign)
    }
}

impl Index {
    pub fn usage(&self, subnet: &str) -> Usage {
        self.usage.get(subnet).copied().unwrap_or_default()
    }

    pub fn ports_of_project(&self, project: &str) -> u64 {
        self.project_ports.get(project).copied().unwrap_or_default()
    }

    pub fn set_foreign(&mut self, subnet: &String, foreign: u64, touched: &mut Touched) {
        if self.usage(subnet).foreign != foreign {
            self.count(subnet, touched, |usage| usage.foreign = foreign);
        }
    }

    /// A ledger's copy. One from before ledgers named the project cannot stand in for Neutron's word.
    pub fn listed_subnet(&self, id: &str) -> Option<&Subnet> {
        self.subnets.get(id).filter(|subnet| !subnet.project.is_empty())
    }

    pub fn listed_subnets(&self) -> impl Iterator<Item = &Subnet> {
        self.subnets.values()
    }

    pub fn is_kept_for(&self, pod: &kuryr_proto::ObjectName) -> bool {
        self.kept_on.has(pod)
    }

    pub fn is_listed_elsewhere(&self, node: &str, port_id: &str) -> bool {
        let lists = |entry: &super::NodeEntry| entry.ports().iter().any(|port| port.id == port_id);
        !lists(self.node(node)) && self.nodes().any(|(_, entry)| lists(entry))
    }

    pub fn store(&mut self, name: &str, stored: Option<Arc<StoredLedger>>, touched: &mut Touched) {
        self.index_node_addresses(name, false);
        let node = self.edit(name, touched);
        let before = std::mem::replace(&mut node.stored, stored);
        node.counts = node.ledger().map(Ledger::counts).unwrap_or_default();
        touched.audits.extend((before.is_some() && node.stored.is_none()).then(|| name.to_owned()));
        let last = before.as_ref().map(|it| it.resource_version).or(node.lost_version);
        node.lost_version = last.filter(|_| node.stored.is_none() && node.node.is_some());
        let order = last.zip(node.stored.as_ref()).map(|(old, new)| new.resource_version.cmp(&old));
        node.is_restored = order
            .is_some_and(|order| order.is_lt() || (order.is_eq() && (node.is_restored || before.is_none())));
        let before = before.as_ref().and_then(|stored| stored.ledger.as_ref().ok());
        if before.is_none() {
            touched.pods.extend(node.pod_names());
        }
        self.index_node_addresses(name, true);
        let (before, after) = (before.map_or(&[][..], |ledger| &ledger.ports), self.node(name).clone());
        let (arrived, left) = (lacking(after.ports(), before), lacking(before, after.ports()));
        left.iter().for_each(|port| self.index(name, port, false));
        // One index entry can stand for several ports, and one of them may have just left.
        let shares = |port: &&Port| {
            let is_at = |ip| left.iter().flat_map(|gone| &gone.addresses).any(|address| address.ip == ip);
            port.keep.is_some() || port.addresses.iter().any(|address| is_at(address.ip))
        };
        let present = after.ports().iter().filter(shares).chain(arrived.iter().copied());
        present.for_each(|port| self.index(name, port, true));
        let subnets = after.ledger().into_iter().flat_map(|ledger| &ledger.subnets);
        self.subnets.extend(subnets.map(|subnet| (subnet.id.clone(), subnet.clone())));
        arrived.iter().for_each(|port| self.note_change(port, true, touched));
        left.iter().for_each(|port| self.note_change(port, false, touched));
    }

    fn index(&mut self, node: &str, port: &Port, present: bool) {
        let node = &node.to_owned();
        port.addresses.iter().for_each(|address| self.homes.set(&address.ip, node, present));
        if let Some(keep) = &port.keep {
            self.kept_on.set(&keep.pod(), node, present);
            self.senders.set(&keep.moving_to, node, present && !keep.moving_to.is_empty());
        }
    }

    fn note_change(&mut self, port: &Port, present: bool, touched: &mut Touched) {
        let step = |count: &mut u64, applies: bool| match present {
            true => *count += u64::from(applies),
            false => *count -= u64::from(applies),
        };
        let of_project = self.project_ports.entry(port.project.clone()).or_default();
        step(of_project, true);
        if *of_project == 0 {
            self.project_ports.remove(&port.project);
        }
        for address in &port.addresses {
            self.count(&address.subnet, touched, |usage| {
                step(&mut usage.listed, true);
                step(&mut usage.held, port.state == State::Held || port.keep.is_some());
            });
            touched.nodes.extend(self.coveters.get(address).filter_map(|pod| self.node_of(pod)).cloned());
        }
        if let Some(holder) = &port.holder {
            touched.pods.insert(holder.pod());
            self.stale.insert(holder.pod());
        }
        if let Some(keep) = &port.keep {
            let concerned = self.kept_on.get(&keep.pod()).chain(self.node_of(&keep.pod()));
            touched.nodes.extend(concerned.chain([&keep.moving_to]).cloned());
        }
    }

    fn count(&mut self, subnet: &String, touched: &mut Touched, change: impl FnOnce(&mut Usage)) {
        let usage = self.usage.entry(subnet.clone()).or_default();
        change(usage);
        if usage.listed == 0 {
            self.subnets.remove(subnet);
        }
        if *usage == Usage::default() {
            self.usage.remove(subnet);
        }
        for network in self.networks.get(subnet) {
            touched.networks.insert(network.clone());
            touched.namespaces.insert(network.namespace.clone());
        }
    }
}

/// Those of `ports` that `others` do not have in the same state. Most are at the same position in both.
fn lacking<'a>(ports: &'a [Port], others: &[Port]) -> Vec<&'a Port> {
    let is_lacking = |(at, port): &(usize, &Port)| others.get(*at) != Some(port) && !others.contains(port);
    ports.iter().enumerate().filter(is_lacking).map(|(_, port)| port).collect()
}
