//! Whether the cloud is what the cluster asks for, judged without Kuryr's own code.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use kuryr_integration::{
    Json,
    kube::{name, uid},
};
use serde_json::Value;

use crate::{
    controllers::has_labels,
    kubernetes::{is_deleting, key},
    site::is_ours,
    workload::{closes, selects},
    world::World,
};

fn texts<'a>(all: impl IntoIterator<Item = &'a Value>, field: &str) -> BTreeSet<String> {
    all.into_iter().map(|it| it[field].text().to_owned()).collect()
}

fn is_spare(record: &Value) -> bool {
    key(record).0 == "kube-system" && name(record).starts_with("kuryr-spare-")
}

impl World {
    pub fn ours<'a>(&'a self, kind: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
        self.cloud.neutron.all(kind).filter(|it| is_ours(it))
    }

    pub fn is_as_desired(&self) -> Result<()> {
        for plural in ["pods", "services", "namespaces"] {
            let ending = self.api.all(plural).into_iter().find(|it| is_deleting(it));
            ensure!(ending.is_none(), "this is still being deleted: {}", ending.unwrap_or_default());
        }
        self.ports_are_right()?;
        self.networks_are_right()?;
        self.balancers_are_right()?;
        self.groups_are_right()
    }

    fn ports_are_right(&self) -> Result<()> {
        let ledgers = self.api.all("kuryrnodes");
        let entries = Vec::from_iter(ledgers.iter().flat_map(|it| it["spec"]["ports"].items()));
        let (reserving, of_pods): (Vec<_>, Vec<_>) =
            self.ours("port").partition(|it| it["device_owner"] == "compute:kuryr:forwarding");
        self.forwarding_is_right(&reserving)?;
        let (listed, present) = (texts(entries.iter().copied(), "id"), texts(of_pods, "id"));
        ensure!(listed == present, "the ledgers and Neutron differ in {:?}", &listed ^ &present);
        for pod in self.api.all("pods") {
            let sandbox =
                self.running.get(uid(&pod)).with_context(|| format!("{:?} has not started", key(&pod)))?;
            let held = Vec::from_iter(entries.iter().filter(|it| it["holder"]["uid"] == uid(&pod)));
            ensure!(held.len() == 1 && held[0]["id"] == sandbox.port, "{sandbox:?} runs, and holds {held:?}");
            let record = self.api.get("kuryrports", &key(&pod)).unwrap_or_default();
            ensure!(record["spec"]["podUid"] == uid(&pod), "{:?} has no KuryrPort", key(&pod));
        }
        for entry in entries {
            let is_used = self.running.contains_key(entry["holder"]["uid"].text());
            ensure!(is_used || entry["state"] == "Idle", "no pod runs on {entry}");
        }
        let homeless = ledgers.iter().find(|it| self.api.get("nodes", &key(it)).is_none());
        ensure!(homeless.is_none(), "its node is gone: {homeless:?}");
        Ok(())
    }

    fn forwarding_is_right(&self, reserving: &[&Value]) -> Result<()> {
        let (ledgers, profile) = (self.api.all("kuryrnodes"), &self.site.profile);
        let published = ledgers.iter().flat_map(|it| it["spec"]["forwarding"].items());
        let published = BTreeSet::from_iter(published.map(|ip| ip.text().to_owned()));
        let reserved = texts(reserving.iter().flat_map(|it| it["fixed_ips"].items()), "ip_address");
        let pairs = self.cloud.neutron.all("port").flat_map(|it| it["allowed_address_pairs"].items());
        let mut paired = texts(pairs, "ip_address");
        // Once its port and its node or ledger are gone, nothing shows that a pair is Kuryr's.
        paired.retain(|ip| reserved.contains(ip) || !self.tampered.contains(ip));
        let nodes = if profile.nested && profile.policy { self.api.all("nodes").len() } else { 0 };
        ensure!(
            published.len() == nodes && published == reserved && reserved == paired,
            "{nodes} nodes forward as {published:?}, with the ports {reserved:?} and the pairs {paired:?}"
        );
        Ok(())
    }

    fn port_of(&self, pod: &Value) -> Result<&Value> {
        self.cloud.neutron.get("port", &self.running[uid(pod)].port).ok().context("a port is gone")
    }

    fn networks_are_right(&self) -> Result<()> {
        let records = self.api.all("kuryrnetworks");
        for (kind, field) in [("network", "netId"), ("subnet", "subnetId")] {
            let (wanted, present) =
                (texts(records.iter().map(|it| &it["status"]), field), texts(self.ours(kind), "id"));
            ensure!(
                wanted == present,
                "the records and Neutron differ in the {kind}s {:?}",
                &wanted ^ &present
            );
        }
        let distinct = texts(records.iter().map(|it| &it["status"]), "netId").len();
        ensure!(distinct == records.len(), "two records name one network: {records:?}");
        let spares = records.iter().filter(|it| is_spare(it)).count();
        ensure!(spares == 2 * usize::from(self.site.profile.namespace_subnets), "there are {spares} spares");
        for pod in self.api.all("pods").iter().filter(|_| self.site.profile.namespace_subnets) {
            let port = self.port_of(pod)?;
            let mut own = records.iter().filter(|it| key(it).0 == key(pod).0 && !is_spare(it));
            ensure!(
                own.any(|it| it["status"]["netId"] == port["network_id"]),
                "{:?} is on another's network",
                key(pod)
            );
        }
        Ok(())
    }

    fn balancers_are_right(&self) -> Result<()> {
        let (octavia, services) = (&self.cloud.octavia, self.api.all("services"));
        let balancers = Vec::from_iter(octavia.all("loadbalancer").filter(|it| is_ours(it)));
        ensure!(balancers.len() == services.len(), "{} Services have {balancers:?}", services.len());
        let mut public = BTreeSet::new();
        for service in &services {
            let own = balancers.iter().find(|it| it["description"].text().ends_with(uid(service)));
            let own = own.with_context(|| format!("{:?} has no load balancer", key(service)))?;
            let serves = own["provisioning_status"] == "ACTIVE"
                || (own["provisioning_status"] == "ERROR" && own["operating_status"] == "ONLINE");
            ensure!(serves && own["vip_address"] == service["spec"]["clusterIP"], "{own}");
            let listeners =
                octavia.all("listener").filter(|it| it["balancer"] == own["id"]).map(|listener| {
                    let members =
                        octavia.all("member").filter(|it| it["parent"] == listener["default_pool_id"]);
                    (listener["protocol_port"].as_u64(), texts(members, "address"))
                });
            let wanted = service["spec"]["ports"]
                .items()
                .iter()
                .map(|it| (it["port"].as_u64(), self.backends(service)));
            let (present, wanted) = (BTreeSet::from_iter(listeners), BTreeSet::from_iter(wanted));
            ensure!(present == wanted, "{:?} has {present:?}, not {wanted:?}", key(service));
            let attached = self.cloud.neutron.with("floatingip", "port_id", own["vip_port_id"].text());
            let published = texts(service["status"]["loadBalancer"]["ingress"].items(), "ip");
            let count = usize::from(service["spec"]["type"] == "LoadBalancer");
            let is_right = published.len() == count && published == texts(&attached, "floating_ip_address");
            ensure!(is_right, "{} has {attached:?}, and shows {published:?}", name(service));
            public.extend(published);
        }
        ensure!(
            texts(self.ours("floatingip"), "floating_ip_address") == public,
            "a floating IP is left over"
        );
        Ok(())
    }

    fn groups_are_right(&self) -> Result<()> {
        let records = self.api.all("kuryrgroupsets");
        let owners = ["networkpolicies", "nodes", "services"].map(|plural| self.api.all(plural)).concat();
        let is_owned = |it: &str| it == "defaults" || owners.iter().any(|owner| it.ends_with(uid(owner)));
        ensure!(records.iter().all(|it| is_owned(name(it))), "a KuryrGroupSet has outlived its owner");
        let groups = records.iter().flat_map(|it| it["spec"]["groups"].as_object().into_iter().flatten());
        let (wanted, present) =
            (groups.map(|(_, id)| id.text().into()).collect(), texts(self.ours("security_group"), "id"));
        ensure!(present == wanted, "the records and Neutron differ in the groups {:?}", &present ^ &wanted);
        let named = texts(self.cloud.neutron.all("security_group_rule"), "remote_address_group_id");
        ensure!(texts(self.ours("address_group"), "id").is_subset(&named), "an address group is left over");

        let pods = self.api.all("pods");
        for (pod, peer) in
            pods.iter().flat_map(|a| pods.iter().filter(move |b| uid(a) != uid(b)).map(move |b| (a, b)))
        {
            let port = self.port_of(pod)?;
            for (direction, peers) in [("Ingress", "from"), ("Egress", "to")] {
                let admitted = self.cloud.neutron.admits(
                    port,
                    &direction.to_lowercase(),
                    &self.running[uid(peer)].address,
                );
                let is_right = admitted == self.allows(pod, direction, peers, peer);
                ensure!(
                    is_right,
                    "{direction} of {:?} {peers} {:?} is admitted: {admitted}",
                    key(pod),
                    key(peer)
                );
            }
        }
        Ok(())
    }

    /// By the specification of NetworkPolicy, as far as the workload uses it, for a call to port 80.
    fn allows(&self, pod: &Value, direction: &str, peers: &str, peer: &Value) -> bool {
        let mut policies = self.api.all("networkpolicies");
        policies.retain(|it| self.site.profile.policy && selects(it, pod) && closes(it, direction));
        let rules = policies.iter().flat_map(|it| it["spec"][direction.to_lowercase()].items());
        let called = if direction == "Ingress" { pod } else { peer };
        let is_http = called["spec"]["containers"][0]["ports"][0]["containerPort"] == 80;
        policies.is_empty()
            || rules
                .filter(|rule| is_http || rule["ports"].is_null())
                .flat_map(|rule| rule[peers].items())
                .any(|named| {
                    let is_near = key(peer).0 == key(pod).0 || named["namespaceSelector"].is_object();
                    is_near && has_labels(peer, &named["podSelector"]["matchLabels"])
                })
    }

    /// With no users' objects and no nodes, only the API server's load balancer, the shared groups and the spares may be left.
    pub fn is_bare(&self) -> Result<()> {
        self.is_as_desired()?;
        let groups =
            texts(self.ours("security_group").filter(|it| it["name"].text().contains(" defaults/")), "id");
        let vips = texts(self.cloud.octavia.all("loadbalancer"), "vip_port_id");
        let records = self.api.all("kuryrnetworks");
        let spares = texts(records.iter().filter(|it| is_spare(it)).map(|it| &it["status"]), "netId");
        let mut new =
            self.cloud.neutron.everything().filter(|(_, it)| !self.foreign.contains_key(it["id"].text()));
        let left = new.find(|(_, it)| {
            !["id", "security_group_id"].iter().any(|field| groups.contains(it[field].text()))
                && !vips.contains(it["id"].text())
                && !["id", "network_id"].iter().any(|field| spares.contains(it[field].text()))
        });
        ensure!(left.is_none(), "this has leaked: {left:?}");
        Ok(())
    }
}
