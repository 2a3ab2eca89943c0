//! What a namespace may use. Kuryr's account can reach every project, and a pod's author must not.

use std::{collections::BTreeSet, net::IpAddr};

use kuryr_config::{Config, ProjectDriver};
use kuryr_proto::Namespace;
use kuryr_records::ledger::Subnet;

use super::{Reason, Stall, Wanted, refuse};
use crate::{
    class::sorted,
    facts::{Answer, Question, Resource},
    view::View,
};

/// Judges one object's choices by what the view knows, and notes what it needed to know.
pub struct Guard<'a> {
    pub view: &'a View,
    pub config: &'a Config,
    pub namespace: Option<&'a Namespace>,
    pub asked: BTreeSet<Question>,
}

impl<'a> Guard<'a> {
    pub fn new(view: &'a View, namespace: &str) -> Self {
        let namespace = view.namespace(namespace).object.as_ref();
        Self { view, config: &view.config, namespace, asked: BTreeSet::new() }
    }

    pub fn project(&self, driver: ProjectDriver) -> Wanted<String> {
        // Watches of two kinds have no order, so a pod can be seen before its namespace.
        if driver == ProjectDriver::Annotation && self.namespace.is_none() {
            return Err(Stall::Pending);
        }
        let annotation = self.namespace.and_then(|namespace| namespace.project.as_deref());
        self.config
            .neutron_defaults
            .project_of(driver, annotation)
            .or_else(|why| refuse(Reason::Invalid, why))
    }

    /// The project whose resources the namespace may name. An operator who gives namespaces projects in any
    /// way does not mean them to use the cluster's own.
    pub fn tenant(&self) -> Wanted<String> {
        match self.config.kubernetes.pod_project_driver {
            ProjectDriver::Default => self.project(self.config.kubernetes.namespace_project_driver),
            driver => self.project(driver),
        }
    }

    fn ask(&mut self, question: &Question) -> Wanted<&'a Answer> {
        self.asked.insert(question.clone());
        match self.view.answer(question) {
            None => Err(Stall::Pending),
            Some(Answer::Failed(why)) => refuse(Reason::Unavailable, format!("cannot get {question}: {why}")),
            Some(answer) => Ok(answer),
        }
    }

    /// With no check of who may use it.
    pub fn find_subnet(&mut self, id: &str) -> Wanted<Option<&'a Subnet>> {
        if let Some(subnet) = self.view.listed_subnet(id) {
            return Ok(Some(subnet));
        }
        let answer = self.ask(&Question::Subnet(id.to_owned()))?;
        Ok(if let Answer::Subnet(subnet) = answer { Some(subnet) } else { None })
    }

    pub fn resource(&mut self, question: &Question) -> Wanted<Option<&'a Resource>> {
        Ok(if let Answer::Resource(resource) = self.ask(question)? { Some(resource) } else { None })
    }

    /// One network's subnets, at most one of each family.
    pub fn subnets(&mut self, ids: &[String]) -> Wanted<Vec<&'a Subnet>> {
        let subnets: Vec<_> = ids.iter().map(|id| self.subnet(id)).collect();
        let subnets = subnets.into_iter().collect::<Wanted<Vec<_>>>()?;
        if let [a, b] = subnets[..]
            && (a.network_id != b.network_id || a.cidr.addr().is_ipv4() == b.cidr.addr().is_ipv4())
        {
            let why = format!("{} and {} are not the IPv4 and IPv6 subnets of one network", a.id, b.id);
            return refuse(Reason::Invalid, why);
        }
        Ok(subnets)
    }

    fn subnet(&mut self, id: &String) -> Wanted<&'a Subnet> {
        let Config { neutron_defaults: defaults, tenants, pod_vif_nested: nodes, .. } = self.config;
        let (project, question) = (self.tenant()?, Question::Subnet(id.clone()));
        let Some(subnet) = self.find_subnet(id)? else { return not_owned(&question, &project) };
        let mut mapped =
            defaults.subnet_mapping.values().chain(self.config.sriov.default_physnet_subnets.values());
        let configured = defaults.pod_subnets().contains(id) || mapped.any(|at| at == id);
        if configured || self.namespace.is_some_and(|namespace| namespace.uid == subnet.namespace) {
            return Ok(subnet);
        }
        let allowed = tenants.allowed_subnets.contains(id);
        if subnet.project != project && !allowed {
            return not_owned(&question, &project);
        }
        let deny = |why: &str| refuse(Reason::NotAllowed, format!("{question} {why}"));
        let of_machines =
            self.view.machines.values().map(|machine| &machine.subnet_id).filter(|id| !id.is_empty());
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
        if self.view.node_addresses().any(|address| subnet.cidr.contains(&address)) {
            deny("holds the address of a node")
        } else if !subnet.namespace.is_empty() {
            deny("belongs to another namespace")
        } else if subnet.external && !allowed {
            deny("is on an external network, and not in [tenants] allowed_subnets")
        } else {
            Ok(subnet)
        }
    }

    pub fn group(&mut self, name: String) -> Wanted<String> {
        let project = self.tenant()?;
        let question = Question::Group { project: project.clone(), name };
        let open =
            [&self.config.tenants.allowed_security_groups, &self.config.neutron_defaults.pod_security_groups];
        match self.resource(&question)? {
            Some(group) if group.project == project && group.managed => {
                refuse(Reason::NotAllowed, format!("{question} is one that Kuryr keeps for a NetworkPolicy"))
            }
            Some(group) if group.project == project || open.iter().any(|ids| ids.contains(&group.id)) => {
                Ok(group.id.clone())
            }
            _ => not_owned(&question, &project),
        }
    }

    pub fn floating_ip(&mut self, address: IpAddr) -> Wanted<&'a Resource> {
        let (project, question) = (self.tenant()?, Question::FloatingIp(address));
        let allowed = self.config.tenants.allowed_floating_ips.contains(&address);
        match self.resource(&question)?.filter(|ip| ip.project == project || allowed) {
            Some(ip) if ip.managed => {
                refuse(Reason::NotAllowed, format!("{question} was allocated for a Service or a pod"))
            }
            Some(ip) => Ok(ip),
            None => not_owned(&question, &project),
        }
    }
}

/// The same words for what does not exist, so that nobody can probe other projects.
fn not_owned<T>(question: &Question, project: &str) -> Wanted<T> {
    refuse(
        Reason::NotAllowed,
        format!("{question} is not one of the project {project}, nor allowed in [tenants]"),
    )
}
