//! Two nodes, the real index, pool budget and planner, and a model of Neutron.

use std::{collections::HashSet, net::IpAddr, sync::Arc};

use kuryr_config::Config;
use kuryr_proto::{Key, Kind, KuryrPort, Node, StatefulSet, object::Body};
use kuryr_records::{StoredLedger, binding::Kind as Via, ledger::Address};
use kuryr_runtime::stream::Change;

use super::super::{creates::PARALLEL_CREATES, *};
use crate::{
    index::Index,
    model::{
        class::PortRequest,
        lookup::{Answer, Lookup},
        port::{Cause, Failure},
        settings::PoolLimits,
    },
    node::state::Report,
    pool::budget::{Room, Tallies, share_budget},
};

pub const SUBNET: &str = "11111111-1111-4111-8111-111111111111";
pub const GROUP: &str = "22222222-2222-4222-8222-222222222222";
pub const FORWARDING: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(10, 250, 0, 9));
pub const NODES: [&str; 2] = ["a", "b"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Succeeds,
    Refused,
    ReplyLost,
}

pub struct World {
    pub settings: Settings,
    pub index: Index,
    tallies: Tallies,
    pub state: BTreeMap<&'static str, NodeState>,
    pub now: Timestamp,
    /// Each port with the node that it is bound to.
    pub neutron: BTreeMap<String, (&'static str, ObservedPort)>,
    /// The ports that have a floating IP.
    pub floating: BTreeSet<String>,
    /// The nested ports that hang on their VM: as subports, or by address pairs.
    pub hanging: BTreeSet<String>,
    pub running: Vec<(&'static str, Job)>,
    /// Every job so far.
    pub log: Vec<Job>,
    /// The port that each pod started on, by its UID.
    pub started: BTreeMap<String, String>,
    subnets: BTreeMap<String, Subnet>,
    serial: u32,
}

impl World {
    /// With the first `nodes` of `NODES`.
    pub fn new(limits: PoolLimits, name_ports: bool, nodes: usize) -> Self {
        let text = format!(
            "[neutron_defaults]\nproject = p\npod_subnet = {SUBNET}\npod_security_groups = {GROUP}\nexternal_svc_net = {GROUP}"
        );
        let config = Config::from_text(&text).unwrap();
        let cidr = "10.0.0.0/16".parse().unwrap();
        let subnet =
            Subnet { id: SUBNET.into(), cidr, project: "p".into(), size: 65_000, ..Subnet::default() };
        let mut world = Self {
            settings: Settings { limits, name_ports, ..Settings::new(&config) },
            index: Index::new(Arc::new(config)),
            tallies: Tallies::default(),
            state: NODES[..nodes].iter().map(|node| (*node, NodeState::default())).collect(),
            now: Timestamp::from_second(1_000_000).unwrap(),
            neutron: BTreeMap::new(),
            floating: BTreeSet::new(),
            hanging: BTreeSet::new(),
            running: Vec::new(),
            log: Vec::new(),
            started: BTreeMap::new(),
            subnets: BTreeMap::from([(SUBNET.to_owned(), subnet)]),
            serial: 0,
        };
        world.add_surroundings();
        NODES[..nodes].iter().for_each(|node| world.set_ready(node, true));
        world
    }

    /// The pods' namespace, and policy's word that their group needs no stand-in behind a floating IP.
    fn add_surroundings(&mut self) {
        let carriers = [(GROUP.to_owned(), Default::default())].into();
        self.put(Body::KuryrGroupSet(kuryr_proto::KuryrGroupSet {
            name: "exposed".into(),
            carriers,
            ..Default::default()
        }));
        self.put(Body::Namespace(kuryr_proto::Namespace {
            name: "ns".into(),
            uid: "ns".into(),
            ..Default::default()
        }));
    }

    /// Before anything runs.
    pub fn with_driver(mut self, driver: VifDriver) -> Self {
        self.settings.default_driver = driver;
        let mut config = Config::clone(&self.index.config);
        config.kubernetes.pod_vif_driver = driver;
        self.index = Index::new(Arc::new(config));
        self.add_surroundings();
        Vec::from_iter(self.state.keys().copied()).into_iter().for_each(|node| self.set_ready(node, true));
        self
    }

    pub fn put(&mut self, body: Body) {
        self.index.apply(vec![Change::Upsert(body)]);
    }

    pub fn remove(&mut self, kind: Kind, name: &str) {
        let namespace = if matches!(kind, Kind::Node | Kind::KuryrNode) { "" } else { "ns" };
        self.index.apply(vec![Change::Remove(Key { kind, namespace: namespace.into(), name: name.into() })]);
    }

    pub fn set_ready(&mut self, node: &str, ready: bool) {
        self.put(Body::Node(Node { name: node.into(), ready, ..Default::default() }));
    }

    pub fn scale(&mut self, replicas: u32) {
        self.put(Body::StatefulSet(StatefulSet {
            namespace: "ns".into(),
            name: "web".into(),
            first_ordinal: 0,
            replicas,
        }));
    }

    /// A name that starts with `web-` makes it a member of that StatefulSet.
    pub fn add_named(&mut self, name: &str, node: &str, annotations: &[(&str, &str)]) -> Pod {
        self.serial += 1;
        let pod = Pod {
            namespace: "ns".into(),
            name: name.into(),
            uid: format!("uid-{}", self.serial),
            node: node.into(),
            life: Life::Live.into(),
            stateful_set: if name.starts_with("web-") { "web".into() } else { String::new() },
            annotations: annotations.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect(),
            ..Default::default()
        };
        self.put(Body::Pod(pod.clone()));
        pod
    }

    pub fn add_pod(&mut self) -> Pod {
        self.add_named(&format!("pod-{}", self.serial), "a", &[])
    }

    pub fn pods(&self) -> Vec<Pod> {
        self.index.pods_in("ns").cloned().collect()
    }

    pub fn remove_pods(&mut self) {
        self.pods().iter().for_each(|pod| self.remove(Kind::Pod, &pod.name));
    }

    pub fn ports(&self) -> Vec<&Port> {
        self.index.ports().collect()
    }

    pub fn port_of(&self, pod: &Pod) -> Option<&Port> {
        self.index.node(&pod.node).held_by(pod).first().copied()
    }

    /// kubelet starts the pods that have ports, and their records are written.
    pub fn start_pods(&mut self) {
        for mut pod in self.pods() {
            let Some(port) = self.port_of(&pod).cloned() else { continue };
            pod.addresses = vec![port.addresses[0].ip.to_string()];
            self.started.insert(pod.uid.clone(), port.id.clone());
            let Pod { namespace, name, uid: pod_uid, node, .. } = pod.clone();
            self.put(Body::KuryrPort(KuryrPort {
                namespace,
                name,
                pod_uid,
                node,
                port_id: port.id.clone(),
                ..Default::default()
            }));
            self.put(Body::Pod(pod));
        }
    }

    pub fn lose_ledger(&mut self, node: &str) {
        self.remove(Kind::KuryrNode, node);
        self.state.get_mut(node).unwrap().require_audit();
    }

    pub fn reconcile(&mut self) {
        for lookup in
            Vec::from_iter(self.index.lookups().filter(|it| self.index.answer(it).is_none()).cloned())
        {
            let answer = match lookup {
                Lookup::Claim { .. } => Answer::Claim(Ok(())),
                _ => Answer::Subnet(self.subnets[SUBNET].clone()),
            };
            self.index.change(|index, touched| index.learn(&lookup, answer, touched));
        }
        self.state.keys().copied().collect::<Vec<_>>().into_iter().for_each(|node| self.reconcile_node(node));
    }

    fn reconcile_node(&mut self, node: &'static str) {
        let (index, around) = (self.index.node(node), &self.index.surroundings(node));
        let state = self.state.get_mut(node).unwrap();
        state.cleared = index.behind_barrier().iter().map(|pod| (pod.uid.clone(), BTreeMap::new())).collect();
        let confirmed = &Confirmed {
            node_gone: index.node.is_none(),
            pods_gone: missing_holders(index, state, self.now)
                .into_iter()
                .map(|holder| (holder.pod(), holder.uid))
                .collect(),
            scaled_away: around.scaled_away.iter().map(|keep| keep.pod()).collect(),
        };
        let room = |_: &_| Some(Room { capacity: u64::MAX, fresh: true });
        let share = |tallies: &mut Tallies| {
            share_budget(&self.index.snapshot(), &self.settings, tallies, room, self.now)
        };
        let budget = share(&mut self.tallies);
        assert_eq!(budget, share(&mut Tallies::default()), "what is kept of the last sharing is out of date");
        let (grants, forecasts) = (&budget.grants.get(node).cloned().unwrap_or_default(), &budget.forecasts);
        let (settings, subnets, now) = (&self.settings, &self.subnets, self.now);
        let plan = plan(
            &Input { settings, entry: index, confirmed, around, grants, forecasts, subnets, now },
            state,
        );
        state.settle();
        plan.jobs.iter().for_each(|job| state.begin(job));
        assert!(state.creates() <= PARALLEL_CREATES);
        self.check(node, &plan);
        if index.stored.is_some() || !plan.ledger.is_empty() {
            let stored = Some(Arc::new(StoredLedger { resource_version: 0, ledger: Ok(plan.ledger) }));
            self.index.change(|index, touched| index.store(node, stored, touched));
        }
        self.log.extend(plan.jobs.clone());
        self.running.extend(plan.jobs.into_iter().map(|job| (node, job)));
        let refills = self
            .running
            .iter()
            .filter(|(of, job)| *of == node && matches!(job, Job::Create { urgent: false, .. }));
        assert!(refills.count() <= 1);
    }

    fn check(&self, node: &str, plan: &Plan) {
        let (index, mut holders) = (self.index.node(node), HashSet::new());
        let elsewhere = |id: &String| {
            self.index
                .nodes()
                .any(|(name, other)| name != node && other.ports().iter().any(|it| it.id == *id))
        };
        for port in &plan.ledger.ports {
            assert!(
                port.holder.as_ref().is_none_or(|holder| holders.insert(&holder.uid)),
                "a pod has two ports"
            );
            assert!(port.holder.is_none() || !elsewhere(&port.id), "a held port is in two ledgers: {port:?}");
            let owner = index.pods().find(|pod| self.started.get(&pod.uid) == Some(&port.id));
            if let Some(pod) = owner.filter(|pod| pod.life() != Life::Finished) {
                assert!(port.is_held_by(&pod.uid), "{} lost its port: {port:?}", pod.name);
            }
        }
        for crate::node::plan::Served { pod, .. } in &plan.served {
            let port = plan.ledger.held_by(&pod.object_name(), pod.runtime_uid())[0];
            assert_eq!(
                self.neutron.get(&port.id).map(|(host, _)| *host),
                Some(node),
                "{} got {port:?}",
                pod.name
            );
            let old = index.ports().iter().find(|old| old.id == port.id);
            assert!(old.is_none_or(|old| old.holder.is_none()), "no cooling");
            assert!(
                old.is_none_or(|old| old.floating.is_none() || !self.floating.contains(&old.id)),
                "a floating IP"
            );
            assert!(!index.desired_of(pod).unwrap().differs_from(&[port]), "{} got {port:?}", pod.name);
        }
        for job in &plan.jobs {
            match job {
                Job::Delete { id } => {
                    assert!(plan.ledger.port(id).unwrap().state == State::Deleting && !elsewhere(id))
                }
                Job::Create { count, .. } => assert!((1..=self.settings.limits.batch).contains(count)),
                _ => {}
            }
        }
    }

    pub fn as_bound(&self, node: &str, port: ObservedPort) -> ObservedPort {
        let (kind, hangs) = (driver::kind(port.driver), self.hanging.contains(&port.id));
        let nested = Binding { kind, carrier: node.into(), ..Binding::default() };
        match kind {
            Via::Vlan if !hangs => ObservedPort { binding: Err(String::new()), ..port },
            Via::Vlan | Via::Macvlan => ObservedPort { binding: Ok(nested), active: Some(hangs), ..port },
            _ => port,
        }
    }

    fn look(&self, node: &str, id: &String) -> Finding {
        match self.neutron.get(id).cloned() {
            Some((host, port)) if host == node => Finding::Seen(self.as_bound(node, port)),
            Some((_, port)) => {
                Finding::Seen(ObservedPort { binding: Err(String::new()), intact: false, ..port })
            }
            None => Finding::Gone(id.clone()),
        }
    }

    fn call(&mut self, node: &'static str, job: &Job) -> Result<Vec<Finding>, Cause> {
        Ok(match job {
            Job::Create { request, count, name, urgent } => {
                let taken = self.neutron.values().any(|(_, port)| port.addresses == request.addresses);
                let tagged = !urgent || self.settings.default_driver.is_nested() || request.is_particular();
                let made = (0..*count).map(|_| {
                    let port = ObservedPort { tagged, ..self.create(node, request, name) };
                    self.neutron.insert(port.id.clone(), (node, port.clone()));
                    Finding::Seen(port)
                });
                if taken { Err(Cause::AddressTaken) } else { Ok(made.collect()) }?
            }
            Job::Repair { id, name, class, .. } => {
                if let Some((host, port)) = self.neutron.get_mut(id) {
                    (*host, port.name, port.groups) = (node, name.clone(), class.groups.clone());
                    port.tagged = true;
                }
                if self.neutron.contains_key(id) && self.settings.default_driver == VifDriver::NestedVlan {
                    self.hanging.insert(id.clone());
                }
                vec![self.look(node, id), Finding::Repaired(id.clone())]
            }
            Job::Connect { id } => {
                self.hanging.insert(id.clone());
                vec![Finding::Active(id.clone())]
            }
            Job::Disconnect { ids } => {
                self.hanging.retain(|id| !ids.contains(id));
                ids.iter().cloned().map(Finding::Disconnected).collect()
            }
            Job::Host { .. } => unreachable!("these nodes have no ports of their own"),
            Job::Server => vec![Finding::Server(vec![[10, 250, 0, 3].into()])],
            Job::Forwarding { wanted } => {
                vec![Finding::Forwarding(Vec::from_iter(wanted.then_some(FORWARDING)))]
            }
            Job::Rename { id, name } => {
                self.neutron.get_mut(id).into_iter().for_each(|(_, port)| port.name.clone_from(name));
                vec![Finding::Named { id: id.clone(), name: name.clone() }]
            }
            Job::Attach { id, floating, .. } => {
                self.floating.insert(id.clone());
                let attached = Some(IpAddr::from([192, 0, 2, 1]));
                vec![Finding::Floated { id: id.clone(), floating: Some(Floating { attached, ..*floating }) }]
            }
            Job::Detach { id, .. } => {
                self.floating.remove(id);
                vec![Finding::Floated { id: id.clone(), floating: None }]
            }
            Job::Delete { id } => {
                self.neutron.remove(id);
                self.floating.remove(id);
                vec![Finding::Gone(id.clone())]
            }
            Job::Inspect { ids } => {
                let ports = self.index.node(node).ports().iter().filter(|it| ids.contains(&it.id));
                ports
                    .map(|it| Finding::Inspected {
                        id: it.id.clone(),
                        since: it.since,
                        is_clean: !self.floating.contains(&it.id),
                    })
                    .collect()
            }
            Job::Poll { ids } => ids.iter().cloned().map(Finding::Active).collect(),
            Job::Audit { ids, .. } => {
                let marked = self.neutron.iter().filter(|(_, (host, _))| *host == node).map(|(id, _)| id);
                let ids = ids.iter().chain(marked).filter(|id| !self.index.is_listed_elsewhere(node, id));
                ids.map(|id| self.look(node, id)).collect()
            }
        })
    }

    pub fn create(&mut self, node: &'static str, request: &PortRequest, name: &str) -> ObservedPort {
        self.serial += 1;
        let next = Address { subnet: SUBNET.into(), ip: (0x0a00_0000 + self.serial).to_be_bytes().into() };
        let port = ObservedPort {
            id: format!("port-{}", self.serial),
            mac: format!("mac-{}", self.serial),
            addresses: vec![request.addresses.first().cloned().unwrap_or(next)],
            project: request.class.project.clone(),
            groups: request.class.groups.clone(),
            qos_policy: String::new(),
            name: name.to_owned(),
            driver: self.settings.default_driver,
            binding: Ok(Binding { ovn: true, ..Default::default() }),
            active: None,
            enabled: true,
            bespoke: request.is_particular(),
            unmarked: false,
            intact: true,
            tagged: true,
        };
        self.neutron.insert(port.id.clone(), (node, port.clone()));
        self.hanging.extend((port.driver == VifDriver::NestedVlan).then(|| port.id.clone()));
        self.as_bound(node, port)
    }

    pub fn finish(&mut self, which: usize, fate: Fate) {
        if self.running.is_empty() {
            return;
        }
        let (node, job) = self.running.remove(which % self.running.len());
        let outcome = if fate == Fate::Refused { Err(Cause::Other) } else { self.call(node, &job) };
        let failure = |cause| {
            Some(Failure { cause, message: String::new(), may_have_applied: fate == Fate::ReplyLost })
        };
        let report = match outcome {
            Ok(findings) if fate == Fate::Succeeds => Report { findings, failure: None },
            other => Report { findings: Vec::new(), failure: failure(other.err().unwrap_or(Cause::Other)) },
        };
        self.state.get_mut(node).unwrap().finish(job, report, self.now);
    }

    pub fn restart(&mut self) {
        while !self.running.is_empty() {
            self.finish(0, Fate::ReplyLost);
        }
        self.state.values_mut().for_each(|state| *state = NodeState::default());
    }

    pub fn sweep(&mut self) {
        self.state.values_mut().for_each(NodeState::want_audit);
    }

    /// Lets time pass with nothing going wrong, and returns the jobs of that time.
    pub fn run_for(&mut self, seconds: u32) -> Vec<Job> {
        let start = self.log.len();
        for _ in 0..seconds {
            self.reconcile();
            while !self.running.is_empty() {
                self.finish(0, Fate::Succeeds);
            }
            self.start_pods();
            self.now += Duration::from_secs(1);
        }
        self.log[start..].to_vec()
    }
}
