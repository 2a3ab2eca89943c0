//! Proof of ownership for resources that have no mark. Each rule rests on the cloud's own fields, or on a record
//! that is not namespaced.

use std::net::IpAddr;

use kuryr_config::Ingress;
use kuryr_proto::{KuryrGroupSet, NetworkPolicy, ObjectName};
use kuryr_records::{ledger, router};

use crate::{
    barbican::Secret,
    error::Error,
    neutron::{FloatingIp, Network, Port, SecurityGroup, Subnet},
    octavia::{Lent, LoadBalancer, Managed, Octavia},
    ownership::{Marked, Owned, Ownership},
};

const VIP_PORT_PREFIXES: [&str; 3] = ["ovn-lb-vip-additional-1-", "ovn-lb-vip-", "octavia-lb-"];

fn owned_if<T>(is_proven: bool, found: T) -> Option<Owned<T>> {
    is_proven.then_some(Owned(found))
}

impl Ownership {
    /// Whether it can be the original's, or one of ours whose description somebody has changed.
    fn may_adopt(&self, description: &str, tags: &[String]) -> bool {
        let is_tagged = self.tags.last().is_some_and(|cluster| tags.contains(cluster));
        !Self::is_marked(description) && (self.follows_original || is_tagged)
    }

    /// `subnets` are the service subnets.
    pub fn adopt_balancer(
        &self,
        found: LoadBalancer,
        service: &ObjectName,
        project: &str,
        subnets: &[String],
    ) -> Option<Owned<LoadBalancer>> {
        let fits = found.name == service.to_string()
            && found.project_id == project
            && subnets.contains(&found.vip_subnet_id);
        owned_if(fits && self.may_adopt(&found.description, &found.tags), found)
    }

    pub fn adopt_floating_ip(
        &self,
        found: FloatingIp,
        on: &Owned<LoadBalancer>,
    ) -> Option<Owned<FloatingIp>> {
        let is_made = found.description == "kuryr_lb" || self.completed_tags(&found.tags).is_none();
        let fits = is_made && found.port_id.as_ref() == Some(&on.vip_port_id);
        owned_if(fits && self.may_adopt(&found.description, &found.tags), found)
    }

    /// `name` holds the namespace's UID. The original's early name does not, so there the project must fit too.
    pub fn adopt_network(
        &self,
        found: Network,
        name: &str,
        namespace: &str,
        project: Option<&str>,
    ) -> Option<Owned<Network>> {
        let is_early = found.name == format!("ns/{namespace}-net") && project == Some(&found.project_id);
        owned_if((found.name == name || is_early) && self.may_adopt(&found.description, &found.tags), found)
    }

    pub fn adopt_group(
        &self,
        found: SecurityGroup,
        policy: &NetworkPolicy,
        project: &str,
    ) -> Option<Owned<SecurityGroup>> {
        let is_named = ["sg/", "sg-"].iter().any(|start| {
            format!("{start}{}-{}", policy.namespace, policy.name).chars().take(255).eq(found.name.chars())
        });
        let fits =
            is_named && found.description.starts_with("Kuryr-Kubernetes ") && found.project_id == project;
        owned_if(fits && self.follows_original, found)
    }

    /// One that the original made for a pod, and that nothing is plugged into.
    pub fn adopt_port(&self, found: Port, on: &Owned<Network>) -> Option<Owned<Port>> {
        let fits =
            found.network_id == on.id && found.device_owner == "compute:kuryr" && found.status != "ACTIVE";
        owned_if(fits && self.may_adopt(&found.description, &found.tags), found)
    }

    /// An installer's, on the API server's cluster IP.
    pub fn borrow_balancer(found: LoadBalancer, service: &ObjectName, vip: IpAddr) -> Option<Managed> {
        let fits =
            *service == ObjectName::new("default", "kubernetes") && found.vip_address.parse() == Ok(vip);
        (fits && !Self::is_marked(&found.description)).then_some(Managed::Lent(Lent(found)))
    }

    /// An operator's, which the configuration names or has named.
    pub fn borrow_router(found: LoadBalancer, settings: &Ingress, record: &router::Spec) -> Option<Managed> {
        let is_named =
            settings.l7_router_uuid.as_ref() == Some(&found.id) || record.load_balancer_id == found.id;
        is_named.then_some(Managed::Lent(Lent(found)))
    }

    /// It has nothing but the ID.
    pub fn recorded_port(entry: &ledger::Port) -> Owned<Port> {
        Owned(Port { id: entry.id.clone(), ..Port::default() })
    }

    pub fn recorded_certificate(entry: &router::Certificate) -> Owned<Secret> {
        Owned(Secret { reference: entry.reference.clone(), name: String::new() })
    }

    /// A tenant can rename a group of theirs, and it is still the one that pods carry.
    pub fn recorded_group<T: Marked>(found: T, record: &KuryrGroupSet) -> Option<Owned<T>> {
        owned_if(record.groups.values().chain(&record.others).any(|id| id == found.id()), found)
    }
}

impl Owned<Network> {
    pub fn subnet(&self, found: Subnet) -> Option<Owned<Subnet>> {
        owned_if(found.network_id == self.id, found)
    }

    pub fn router_interface(&self, found: Port) -> Option<Owned<Port>> {
        owned_if(found.network_id == self.id && found.is_router_interface(), found)
    }
}

impl Port {
    /// The ID of the load balancer for which Octavia has made it, in this project.
    pub fn vip_of(&self, project: &str) -> Option<&str> {
        let id = VIP_PORT_PREFIXES.iter().find_map(|prefix| self.name.strip_prefix(prefix))?;
        (id.len() == 36 && self.project_id == project).then_some(id)
    }
}

impl Octavia {
    /// The port, if it is a VIP's whose load balancer does not exist, as a failed create leaves it.
    pub async fn leftover(&self, found: Port, project: &str) -> Result<Option<Owned<Port>>, Error> {
        let Some(id) = found.vip_of(project) else { return Ok(None) };
        Ok(owned_if(self.load_balancer(id).await?.is_none(), found))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ownership(follows_original: bool) -> Ownership {
        Ownership::new("a", vec!["kuryr-cluster=a".into()], follows_original)
    }

    fn original_s() -> LoadBalancer {
        let [name, project_id, vip_subnet_id, vip_port_id] = ["shop/web", "p", "s", "vip"].map(String::from);
        LoadBalancer { name, project_id, vip_subnet_id, vip_port_id, ..LoadBalancer::default() }
    }

    #[test]
    fn an_unmarked_load_balancer_is_adopted_only_after_a_takeover_and_if_name_project_and_subnet_fit() {
        let adopts = |follows_original, found| {
            let service = ObjectName::new("shop", "web");
            ownership(follows_original).adopt_balancer(found, &service, "p", &["s".into()]).is_some()
        };
        assert!(adopts(true, original_s()) && !adopts(false, original_s()));
        assert!(adopts(false, LoadBalancer { tags: ownership(false).tags, ..original_s() }));
        for foreign in [
            LoadBalancer { name: "other/web".into(), ..original_s() },
            LoadBalancer { project_id: "q".into(), ..original_s() },
            LoadBalancer { vip_subnet_id: "t".into(), ..original_s() },
            LoadBalancer { description: "kuryr cluster=b service=u".into(), ..original_s() },
        ] {
            assert!(!adopts(true, foreign));
        }
    }

    #[test]
    fn a_floating_ip_is_adopted_only_with_the_originals_description_and_on_our_own_vip() {
        let adopts = |follows_original, description: &str, port: &str| {
            let ip = FloatingIp {
                description: description.into(),
                port_id: Some(port.into()),
                ..Default::default()
            };
            ownership(follows_original).adopt_floating_ip(ip, &Owned(original_s())).is_some()
        };
        assert!(adopts(true, "kuryr_lb", "vip"));
        assert!(
            !adopts(false, "kuryr_lb", "vip")
                && !adopts(true, "kuryr_lb", "other")
                && !adopts(true, "", "vip")
        );
        assert!(!adopts(true, "kuryr_lb cluster=b service=u", "vip"));
    }

    #[test]
    fn a_group_is_adopted_only_with_the_name_description_and_project_that_the_original_gives_it() {
        let policy = NetworkPolicy { namespace: "shop".into(), name: "web".into(), ..Default::default() };
        let adopts = |name: &str, description: &str, project: &str| {
            let [name, description, project_id] = [name, description, project].map(String::from);
            let group = SecurityGroup { name, description, project_id, ..Default::default() };
            ownership(true).adopt_group(group, &policy, "p").is_some()
        };
        let made = "Kuryr-Kubernetes Network Policy shop/web SG";
        assert!(adopts("sg/shop-web", made, "p") && adopts("sg-shop-web", made, "p"));
        assert!(
            !adopts("sg/shop-db", made, "p")
                && !adopts("sg/shop-web", "", "p")
                && !adopts("sg/shop-web", made, "q")
        );
    }
}
