//! What this release's defaults close or refuse in a cluster, for its operator to see before it runs there.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use kube::Client;
use kuryr_cloud::neutron::Neutron;
use kuryr_config::{Config, GroupsDriver};
use kuryr_proto::{Kind, Routing, Service, object::Body};
use kuryr_records::{
    annotations::{FLOATING_CHOICES, FLOATING_NETWORK, FLOATING_SUBNET, INTERNAL, SECURITY_GROUPS},
    grants::{GRANT, is_granted},
    group_set::Owner,
    router,
};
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
    let found = [
        policies(config, cluster),
        floating_ips(config, cluster),
        endpoints(client, cluster).await?,
        routing(client, config).await?,
    ];
    Ok(found.into_iter().flatten().chain(groups(config, cluster, neutron).await?).collect())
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

async fn endpoints(client: &Client, cluster: &Snapshot) -> Result<Option<Finding>> {
    let of_pods = cluster
        .pods
        .values()
        .flat_map(|pod| pod.addresses.iter().map(|address| (address, pod.namespace.as_str())));
    let holders = BTreeMap::from_iter(
        of_pods.chain(cluster.nodes.values().flat_map(|node| &node.addresses).map(|address| (address, ""))),
    );
    let mut names = BTreeSet::new();
    for body in list_once(client, Kind::EndpointSlice, None).await? {
        let Body::EndpointSlice(slice) = body else { continue };
        let name = kuryr_proto::ObjectName::new(&slice.namespace, &slice.service);
        let is_foreign = slice
            .endpoints
            .iter()
            .any(|it| holders.get(&it.address).is_some_and(|holder| *holder != slice.namespace));
        let is_exposed = cluster.balancers.get(&name).is_some_and(|it| it.floating_ip.is_some());
        names.extend((is_foreign && is_exposed && slice.service_uid.is_empty()).then(|| name.to_string()));
    }
    Ok(warning(
        "these Services' floating IPs will not lead to nodes or to other namespaces' pods",
        "move each Service to its pods' namespace",
        names,
    ))
}

async fn routing(client: &Client, config: &Config) -> Result<Option<Finding>> {
    let mut names = Vec::new();
    for (kind, _) in
        [(Kind::Ingress, config.ingress.ingresses), (Kind::OpenshiftRoute, config.ingress.routes)]
            .into_iter()
            .filter(|(_, is_on)| *is_on)
    {
        for body in list_once(client, kind, None).await? {
            let (Body::Ingress(it) | Body::OpenshiftRoute(it)) = body else { continue };
            let Routing { namespace, name, problem, class, .. } = it;
            names.extend(
                (!problem.is_empty() && ["", router::NAME].contains(&&*class))
                    .then(|| format!("{namespace}/{name}: {problem}")),
            );
        }
    }
    Ok(warning(
        "these Ingresses and Routes will lead nowhere",
        "remove the cause, or give them to another controller",
        names,
    ))
}

async fn groups(config: &Config, cluster: &Snapshot, neutron: &Neutron) -> Result<Vec<Finding>> {
    let open = [&config.tenants.allowed_security_groups, &config.neutron_defaults.pod_security_groups];
    let mut users = BTreeMap::<_, BTreeSet<_>>::new();
    for pod in cluster.pods.values().filter(|pod| pod.annotations.contains_key(SECURITY_GROUPS)) {
        for id in cluster
            .held_by(pod)
            .iter()
            .flat_map(|port| &port.groups)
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
        if !lacking.is_empty() && neutron.is_named_as_remote(&id).await? {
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
