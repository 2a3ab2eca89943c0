//! What this release's defaults close or refuse in a cluster, for its operator to see before it runs there.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use kube::Client;
use kuryr_cloud::neutron::Neutron;
use kuryr_config::{Config, GroupsDriver};
use kuryr_proto::{Kind, ObjectName, Pod, Routing, Service, object::Body};
use kuryr_records::{
    Ledger,
    annotations::{
        FLOATING_CHOICES, FLOATING_IP, FLOATING_NETWORK, FLOATING_SUBNET, INTERNAL, SECURITY_GROUPS,
    },
    grants::{GRANT, is_granted},
    group_set::Owner,
    prefixes::parse_ip,
    router,
};
use kuryr_runtime::stream::holders::{Holders, Verdict};
use kuryr_watcher::list_once;

use crate::{snapshot::Snapshot, terminal::Finding};

fn warning(details: &str, fix: &str, names: impl IntoIterator<Item = String>) -> Option<Finding> {
    let names = Vec::from_iter(names);
    (!names.is_empty()).then(|| Finding::warning(details, fix).about(names))
}

pub async fn list(
    client: &Client,
    config: &Config,
    cluster: &Snapshot,
    neutron: &Neutron,
) -> Result<Vec<Finding>> {
    let routes = routes(client, config).await?;
    let found = [
        policies(config, cluster),
        cluster_policies(config, cluster),
        floating_ips(config, cluster),
        open_ports(config, cluster),
        endpoints(client, cluster, &routes).await?,
        routing(&routes),
    ];
    Ok(found.into_iter().flatten().chain(groups(config, cluster, neutron).await?).collect())
}

fn cluster_policies(config: &Config, cluster: &Snapshot) -> Option<Finding> {
    let is_enforced = config.kubernetes.groups_driver == GroupsDriver::Policy;
    let dormant = cluster.cluster_policies.values().filter(|it| is_enforced && it.condition.is_none());
    warning(
        "these ClusterNetworkPolicies will be enforced",
        "delete those that should not be",
        dormant.map(|it| it.name.clone()),
    )
}

fn policies(config: &Config, cluster: &Snapshot) -> Option<Finding> {
    let is_implied =
        config.kubernetes.groups_driver == GroupsDriver::Policy && !config.kubernetes.insists_on_groups;
    let dormant = cluster.policies.iter().filter(|(_, it)| {
        is_implied && !cluster.group_sets.contains_key(&Owner::Policy(it.uid.clone()).to_string())
    });
    let selected = |(name, policy): (_, &kuryr_proto::NetworkPolicy)| {
        format!(
            "{name} ({} pods)",
            cluster
                .pods
                .values()
                .filter(|pod| pod.namespace == policy.namespace && policy.selects(pod))
                .count()
        )
    };
    warning(
        "these NetworkPolicies will be enforced, and close what they do not allow",
        "to keep it all open, set [kubernetes] pod_security_groups_driver = default",
        dormant.map(selected),
    )
}

fn floating_ips(config: &Config, cluster: &Snapshot) -> Option<Finding> {
    let (defaults, no) = (&config.neutron_defaults, Some("false".to_owned()));
    let harmless = [
        (INTERNAL, &no),
        (FLOATING_NETWORK, &defaults.external_svc_net),
        (FLOATING_SUBNET, &defaults.external_svc_subnet),
    ];
    let is_restricted = |service: &Service| {
        harmless.into_iter().chain(FLOATING_CHOICES.map(|key| (key, &None))).any(|(key, harmless)| {
            service.annotations.get(key).is_some_and(|value| Some(value.trim().to_lowercase()) != *harmless)
        })
    };
    let exposed = cluster.balancers.iter().filter(|(name, it)| {
        it.floating_ip.is_some() && cluster.services.get(name).is_some_and(is_restricted)
    });
    warning(
        "these Services will lose their floating IPs, as their annotations ask",
        "to keep one, remove the annotation that makes it internal or chooses its network",
        exposed.map(|(name, _)| name.to_string()),
    )
}

fn open_ports(config: &Config, cluster: &Snapshot) -> Option<Finding> {
    let is_new = !cluster.group_sets.contains_key(&Owner::Exposed.to_string());
    let is_exposed = |pod: &&Pod| {
        let is_isolated = cluster.policies.values().any(|it| it.ingress.is_some() && it.selects(pod));
        pod.annotations.contains_key(FLOATING_IP)
            && !pod.annotations.contains_key(SECURITY_GROUPS)
            && !is_isolated
    };
    let pods = cluster.pods.values().filter(is_exposed).map(|pod| {
        format!(
            "{} (declares {:?})",
            pod.object_name(),
            Vec::from_iter(pod.named_ports.iter().map(|it| it.port))
        )
    });
    let is_own = |ledger: &Ledger| {
        config.host_port.security_groups.is_empty() && ledger.host.as_ref().is_some_and(|it| !it.adopted)
    };
    let hosts =
        cluster.ledgers().filter(|it| is_own(it.1)).map(|(node, _)| format!("the host's port of {node}"));
    warning(
        "if pod_security_groups admit everything, outside will reach only declared ports and Services' targets here",
        "declare each pod's containerPorts; for hosts, name groups in [host_port] security_groups",
        pods.chain(hosts).filter(|_| is_new),
    )
}

async fn endpoints(client: &Client, cluster: &Snapshot, routes: &[Routing]) -> Result<Option<Finding>> {
    let mut holders = Holders::default();
    for kind in [Kind::KuryrNode, Kind::Node, Kind::Service, Kind::Pod] {
        for body in
            list_once(client, kind, None, (kind == Kind::Pod).then(|| "spec.hostNetwork=true".into())).await?
        {
            holders.set(&body.key(), Some(&body));
            if let Body::Pod(pod) = &body {
                holders.set_pod(&pod.object_name(), Some(&body));
            }
        }
    }
    let floating = cluster.balancers.iter().filter(|it| it.1.floating_ip.is_some()).map(|it| it.0.clone());
    let mut public = BTreeSet::from_iter(floating);
    public.extend(cluster.services.iter().filter(|it| !it.1.node_ports.is_empty()).map(|it| it.0.clone()));
    for route in routes {
        let backends = route.rules.iter().flat_map(|rule| &rule.backends).chain(&route.default_backend);
        public.extend(backends.map(|it| ObjectName::new(&route.namespace, &it.service)));
    }
    let mut names = BTreeSet::new();
    for body in list_once(client, Kind::EndpointSlice, None, None).await? {
        let Body::EndpointSlice(slice) = body else { continue };
        let name = ObjectName::new(&slice.namespace, &slice.service);
        let mut addresses = slice.endpoints.iter().filter_map(|it| parse_ip(&it.address));
        let is_foreign =
            addresses.any(|ip| matches!(holders.judge(ip, &slice.namespace, 0, true), Verdict::Foreign(_)));
        names.extend((is_foreign && public.contains(&name)).then(|| name.to_string()));
    }
    Ok(warning(
        "these Services will not lead from outside to nodes, or to other namespaces' pods and Services",
        "move each Service to its pods' namespace",
        names,
    ))
}

/// The Ingresses and Routes that the router may serve.
async fn routes(client: &Client, config: &Config) -> Result<Vec<Routing>> {
    let kinds = [
        config.ingress.ingresses.then_some(Kind::Ingress),
        config.ingress.routes.then_some(Kind::OpenshiftRoute),
    ];
    let mut routes = Vec::new();
    for kind in kinds.into_iter().flatten() {
        for body in list_once(client, kind, None, None).await? {
            let (Body::Ingress(it) | Body::OpenshiftRoute(it)) = body else { continue };
            routes.extend(["", router::NAME].contains(&&*it.class).then_some(it));
        }
    }
    Ok(routes)
}

fn routing(routes: &[Routing]) -> Option<Finding> {
    let closed = routes.iter().filter(|it| !it.problem.is_empty());
    warning(
        "these Ingresses and Routes will lead nowhere",
        "remove the cause, or give them to another controller",
        closed.map(|it| format!("{}/{}: {}", it.namespace, it.name, it.problem)),
    )
}

async fn groups(config: &Config, cluster: &Snapshot, neutron: &Neutron) -> Result<Vec<Finding>> {
    let open = [&config.tenants.allowed_security_groups, &config.neutron_defaults.pod_security_groups];
    let mut users = BTreeMap::<_, BTreeSet<_>>::new();
    for pod in cluster.pods.values().filter(|pod| pod.annotations.contains_key(SECURITY_GROUPS)) {
        for id in cluster
            .held_by(pod)
            .iter()
            .flat_map(|port| port.groups.iter())
            .filter(|id| !open.iter().any(|all| all.contains(id)))
        {
            users.entry(id.clone()).or_default().insert(&pod.namespace);
        }
    }
    let mut found = Vec::new();
    for (id, namespaces) in users {
        let Some(group) = neutron.security_groups(&[("id", &id)]).await?.pop() else { continue };
        let lacking =
            Vec::from_iter(namespaces.into_iter().filter(|name| !is_granted(&group.tags, name)).cloned());
        if !lacking.is_empty() && !neutron.groups_naming(&id).await?.is_empty() {
            let tags = String::from_iter(lacking.iter().map(|name| format!(" --tag {GRANT}{name}")));
            let details = format!(
                "new pods of these namespaces will be refused the group {:?}, which a rule names as its remote",
                group.name
            );
            found.extend(warning(&details, &format!("openstack security group set{tags} {id}"), lacking));
        }
    }
    Ok(found)
}
