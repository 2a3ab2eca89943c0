//! What a namespace may use. Kuryr's account can reach every project, and a pod's author must not.

use std::{collections::BTreeSet, net::IpAddr};

use kuryr_config::{Config, ProjectDriver};
use kuryr_proto::Namespace;
use kuryr_records::{
    grants::{self, GRANT},
    ledger::{Address, Subnet},
};

use super::{Inputs, Reason, Resolved, Stall, refuse};
use crate::model::{
    class::sorted,
    lookup::{Answer, Lookup, Resource},
    namespace::NamespaceEntry,
};

/// Judges one object's choices by what is known, and notes what it needed to know.
pub struct Tenant<'a> {
    pub inputs: Inputs<'a>,
    pub config: &'a Config,
    pub namespace: Option<&'a Namespace>,
    pub asked: BTreeSet<Lookup>,
}

impl<'a> Tenant<'a> {
    pub fn new(inputs: Inputs<'a>, namespace: &str) -> Self {
        let namespace = NamespaceEntry::of(inputs.namespaces, namespace).object.as_ref();
        Self { inputs, config: inputs.config, namespace, asked: BTreeSet::new() }
    }

    pub fn entry(&self, namespace: &str) -> &'a NamespaceEntry {
        NamespaceEntry::of(self.inputs.namespaces, namespace)
    }

    pub fn project(&self, driver: ProjectDriver) -> Resolved<String> {
        // Watches of two kinds have no order, so a pod can be seen before its namespace.
        if driver == ProjectDriver::Annotation && self.namespace.is_none() {
            return Err(Stall::Pending);
        }
        let annotation = self.namespace.and_then(|namespace| namespace.project.as_deref());
        let project = self.config.neutron_defaults.project_of(driver, annotation);
        project.or_else(|why| refuse(Reason::Invalid, why))
    }

    /// The one in which its networks are made.
    pub fn network_project(&self) -> Resolved<String> {
        self.project(self.config.kubernetes.namespace_project_driver)
    }

    /// The project whose resources the namespace may name. An operator who gives namespaces projects in any
    /// way does not mean them to use the cluster's own.
    pub fn own_project(&self) -> Resolved<String> {
        match self.config.kubernetes.pod_project_driver {
            ProjectDriver::Default => self.network_project(),
            driver => self.project(driver),
        }
    }

    fn ask(&mut self, lookup: &Lookup) -> Resolved<&'a Answer> {
        self.asked.insert(lookup.clone());
        match self.inputs.answers.get(lookup) {
            None => Err(Stall::Pending),
            Some(Answer::Failed(why)) => refuse(Reason::Unavailable, format!("cannot get {lookup}: {why}")),
            Some(answer) => Ok(answer),
        }
    }

    /// With no check of who may use it.
    pub fn find_subnet(&mut self, id: &str) -> Resolved<Option<&'a Subnet>> {
        if let Some(subnet) =
            self.inputs.subnets.get(id).filter(|it| !it.project.is_empty() && !it.is_spare())
        {
            return Ok(Some(subnet));
        }
        let answer = self.ask(&Lookup::Subnet(id.to_owned()))?;
        Ok(if let Answer::Subnet(subnet) = answer { Some(subnet) } else { None })
    }

    pub fn resource(&mut self, lookup: &Lookup) -> Resolved<Option<&'a Resource>> {
        Ok(if let Answer::Resource(resource) = self.ask(lookup)? { Some(resource) } else { None })
    }

    /// One network's subnets, at most one of each family.
    pub fn subnets(&mut self, ids: &[String]) -> Resolved<Vec<&'a Subnet>> {
        let subnets: Vec<_> = ids.iter().map(|id| self.subnet(id)).collect();
        let subnets = subnets.into_iter().collect::<Resolved<Vec<_>>>()?;
        if let [a, b] = subnets[..]
            && (a.network_id != b.network_id || a.cidr.addr().is_ipv4() == b.cidr.addr().is_ipv4())
        {
            let why = format!("{} and {} are not the IPv4 and IPv6 subnets of one network", a.id, b.id);
            return refuse(Reason::Invalid, why);
        }
        Ok(subnets)
    }

    fn subnet(&mut self, id: &String) -> Resolved<&'a Subnet> {
        let Config { neutron_defaults: defaults, tenants, pod_vif_nested: nodes, .. } = self.config;
        let (project, lookup) = (self.own_project()?, Lookup::Subnet(id.clone()));
        let Some(subnet) = self.find_subnet(id)? else { return not_owned(&lookup, &project) };
        let mut mapped =
            defaults.subnet_mapping.values().chain(self.config.sriov.default_physnet_subnets.values());
        let configured = defaults.pod_subnets().contains(id) || mapped.any(|at| at == id);
        if configured || self.namespace.is_some_and(|namespace| namespace.uid == subnet.namespace) {
            return Ok(subnet);
        }
        let allowed = tenants.allowed_subnets.contains(id);
        if subnet.project != project && !allowed {
            return not_owned(&lookup, &project);
        }
        let deny = |why: &str| refuse(Reason::NotAllowed, format!("{lookup} {why}"));
        let of_machines =
            self.inputs.machines.values().map(|machine| &machine.subnet_id).filter(|id| !id.is_empty());
        let of_hosts = &self.config.host_port.subnets;
        let of_nodes =
            nodes.worker_nodes_subnets.iter().chain(of_machines).chain(of_hosts).cloned().collect();
        let reserved = [("service", defaults.service_subnets()), ("nodes'", sorted(of_nodes))];
        for (whose, id) in reserved.iter().flat_map(|(whose, ids)| ids.iter().map(move |id| (whose, id))) {
            let clashes = |other: &Subnet| {
                other.network_id == subnet.network_id
                    || other.cidr.contains(&subnet.cidr)
                    || subnet.cidr.contains(&other.cidr)
            };
            if self.find_subnet(id)?.is_some_and(clashes) {
                return deny(&format!("is on the {whose} network, or overlaps its range"));
            }
        }
        if self.inputs.node_addresses.keys().any(|address| subnet.cidr.contains(address)) {
            deny("holds the address of a node")
        } else if !subnet.namespace.is_empty() {
            deny("belongs to another namespace")
        } else if subnet.external && !allowed {
            deny("is on an external network, and not in [tenants] allowed_subnets")
        } else {
            Ok(subnet)
        }
    }

    pub fn group(&mut self, name: String) -> Resolved<String> {
        let project = self.own_project()?;
        let lookup = Lookup::Group { project: project.clone(), name };
        let open =
            [&self.config.tenants.allowed_security_groups, &self.config.neutron_defaults.pod_security_groups];
        match self.resource(&lookup)? {
            Some(group) if group.project == project && group.managed => {
                refuse(Reason::NotAllowed, format!("{lookup} is one that Kuryr keeps for a NetworkPolicy"))
            }
            Some(group) if open.iter().any(|ids| ids.contains(&group.id)) => Ok(group.id.clone()),
            Some(group) if group.project == project => {
                let name = &self.namespace.ok_or(Stall::Pending)?.name;
                if group.is_trusted && !grants::is_granted(&group.tags, name) {
                    let why = format!(
                        "{lookup} is one that a rule names as its remote, so its members are trusted; the operator can give it the tag {GRANT}{name}"
                    );
                    return refuse(Reason::NotAllowed, why);
                }
                Ok(group.id.clone())
            }
            _ => not_owned(&lookup, &project),
        }
    }

    /// `is_held` by the pod that names it, it is only claimed, and never refused.
    pub fn claim(&mut self, address: &Address, is_held: bool) -> Resolved<()> {
        let Namespace { name, uid, .. } = self.namespace.ok_or(Stall::Pending)?;
        if self.find_subnet(&address.subnet)?.is_some_and(|subnet| subnet.namespace == *uid) {
            return Ok(());
        }
        let lookup = Lookup::Claim { address: address.clone(), namespace: name.clone(), uid: uid.clone() };
        match self.ask(&lookup) {
            _ if is_held => Ok(()),
            Ok(Answer::Claim(Err(why))) => refuse(Reason::NotAllowed, format!("{lookup} {why}")),
            answer => answer.map(drop),
        }
    }

    /// Whether a floating IP with these tags is free for this namespace.
    pub fn may_take(&self, address: IpAddr, tags: &[String]) -> Resolved<()> {
        let Namespace { name, uid, .. } = self.namespace.ok_or(Stall::Pending)?;
        let exists =
            |uid: &str| self.inputs.namespaces.values().flat_map(|it| &it.object).any(|it| it.uid == uid);
        grants::refusal(tags, name, uid, exists)
            .map_or(Ok(()), |why| refuse(Reason::NotAllowed, format!("the floating IP {address} {why}")))
    }

    pub fn floating_ip(&mut self, address: IpAddr) -> Resolved<&'a Resource> {
        let (project, lookup) = (self.own_project()?, Lookup::FloatingIp(address));
        let allowed = self.config.tenants.allowed_floating_ips.contains(&address);
        match self.resource(&lookup)?.filter(|ip| ip.project == project || allowed) {
            Some(ip) if ip.managed => {
                refuse(Reason::NotAllowed, format!("{lookup} was allocated for a Service or a pod"))
            }
            Some(ip) => Ok(ip),
            None => not_owned(&lookup, &project),
        }
    }
}

/// The same words for what does not exist, so that nobody can probe other projects.
fn not_owned<T>(lookup: &Lookup, project: &str) -> Resolved<T> {
    let why = format!("{lookup} is not one of the project {project}, nor allowed in [tenants]");
    refuse(Reason::NotAllowed, why)
}
