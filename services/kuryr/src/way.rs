//! A connection's whole way: its translation, and for each backend its egress, routing and ingress.

mod cloud;
mod ends;
pub mod policies;
mod steps;
mod translation;

use anyhow::{Context, Result};
use kube::Client;
use kuryr_cloud::{Priority, abilities::OVN};
use kuryr_config::GroupsDriver;
use kuryr_policy::Direction;
use kuryr_proto::Kind;

use self::{cloud::Inspector, translation::Entrance};
pub use self::{
    ends::{Called, End, Name},
    steps::{Leg, Step, Way},
};
use crate::{installation::Installation, operator::selector_of, snapshot::Snapshot};

/// Of one Service. The others are likely to fare alike.
const MOST_LEGS: usize = 16;

/// Without an installation, or where its cloud does not answer, the way is Kubernetes' alone.
pub async fn trace(
    client: &Client,
    installation: Result<&Installation, String>,
    from: &Name,
    to: &Name,
    port: &str,
) -> Result<Way> {
    let mut namespaces = Vec::from_iter([from, to].into_iter().filter_map(Name::namespace));
    namespaces.dedup();
    namespaces.extend(namespaces.is_empty().then(|| client.default_namespace()));
    let mut cluster = Snapshot::for_traffic(client, &namespaces).await?;
    if let Some(key) = ends::service_called(&cluster, to).cloned() {
        let selector = selector_of(client, &key).await?;
        cluster.services.entry(key).and_modify(|service| service.selector = selector);
    }
    let with_cloud = async |installation: &Installation| {
        let cloud = installation.cloud()?;
        let inspector = Inspector::new(
            cloud.neutron(Priority::Urgent),
            cloud.octavia(&installation.config.octavia_defaults),
        );
        let is_policed = installation.config.kubernetes.groups_driver != GroupsDriver::Default;
        follow(&cluster, Some(inspector), is_policed, from, to, port).await
    };
    let unasked = match installation {
        Ok(installation) => match with_cloud(installation).await {
            Err(error) if error.is::<kuryr_cloud::Error>() => format!("{error:#}"),
            way => return way,
        },
        Err(why) => why,
    };
    let mut way = follow(&cluster, None, false, from, to, port).await?;
    way.notes.push(format!("This is Kubernetes' verdict alone, since Neutron cannot be asked: {unasked}"));
    if cluster.hidden.contains(&Kind::ClusterNetworkPolicy) {
        way.notes
            .push("You cannot see ClusterNetworkPolicies. If there are any, they can overrule this.".into());
    }
    if cluster.hidden.contains(&Kind::Pod) {
        way.notes.push(
            "An address that is another namespace's pod counts as outside here, since you cannot see it."
                .into(),
        );
    }
    Ok(way)
}

async fn follow(
    cluster: &Snapshot,
    mut cloud: Option<Inspector>,
    is_policed: bool,
    from: &Name,
    to: &Name,
    port: &str,
) -> Result<Way> {
    let mut resolve = async |name: &Name| match (ends::in_cluster(cluster, name)?, &mut cloud) {
        (Some(called), _) => anyhow::Ok(called),
        (None, Some(cloud)) => cloud.find(cluster, name).await.map(Called::Ends),
        (None, None) => ends::outside(name).map(|end| Called::Ends(vec![end])),
    };
    let Called::Ends(sources) = resolve(from).await? else {
        anyhow::bail!("a Service makes no calls; name one of its pods")
    };
    let called = resolve(to).await?;
    let (protocol, port) = called.port(cluster, port)?;
    let source = sources.into_iter().find(|it| called.has_family_of(it.address));
    let source = source.context("the two have no addresses of one IP family")?;
    let translation = translation::translate(cluster, &source, called, &protocol, port);
    let mut way = Way::new(&source, &translation.called, format!("{port}/{protocol}"), translation.steps);

    let mut caller = source.clone();
    match (&translation.entrance, &mut cloud) {
        (Entrance::Node { node, forwarder }, cloud) => {
            if let Some(cloud) = cloud {
                way.steps.splice(..0, hop(cluster, Some(cloud), &source, node, &protocol, port).await?);
            }
            if is_policed && forwarder.node.is_some() {
                let details = "under policy, a node with no forwarding address admits no outside caller, who would pass for the node";
                way.steps.push(Step::stops(
                    "translation",
                    details,
                    "see `kuryr doctor`; a node that is no VM needs [host_port] subnets",
                ));
                return Ok(way.concluded());
            }
            caller = forwarder.clone();
        }
        (Entrance::Balancer { id, at }, Some(cloud)) => {
            way.steps
                .extend(cloud.filter(&source, at, Direction::Egress, &protocol, port).await?.map(Step::from));
            way.steps.push(cloud.route(&source, at).await?);
            let (step, provider) =
                cloud.balancer(id, &source, &protocol, port, &translation.backends).await?;
            way.steps.push(step);
            if provider != OVN {
                way.notes.push(
                    "An amphora calls the backends from its own address, which their groups must admit."
                        .into(),
                );
                return Ok(way.concluded());
            }
        }
        _ => {}
    }
    for (backend, port) in translation.backends.iter().take(MOST_LEGS) {
        let mut steps = hop(cluster, cloud.as_mut(), &caller, backend, &protocol, *port).await?;
        // The load balancer has brought it there.
        steps.retain(|step| {
            step.stage != "routing" || !matches!(translation.entrance, Entrance::Balancer { .. })
        });
        way.legs.push(Leg { to: backend.to_string(), port: *port, steps });
    }
    let more = translation.backends.len().checked_sub(MOST_LEGS + 1);
    way.notes.extend(more.map(|more| format!("{} more backends were not followed.", more + 1)));
    Ok(way.concluded())
}

async fn hop(
    cluster: &Snapshot,
    mut cloud: Option<&mut Inspector>,
    from: &End,
    to: &End,
    protocol: &str,
    port: u32,
) -> Result<Vec<Step>> {
    if from.pod.is_some() && from.pod == to.pod {
        return Ok(vec![Step::passes("routing", "a pod's call to itself meets no group")]);
    }
    let mut steps = Vec::new();
    for direction in [Direction::Egress, Direction::Ingress] {
        let (mut groups, mut by_groups) = (None, None);
        if let Some(cloud) = &mut cloud {
            groups = Some(cloud.groups_of(if direction == Direction::Egress { to } else { from }).await?);
            by_groups = cloud.filter(from, to, direction, protocol, port).await?;
            if direction == Direction::Ingress {
                steps.push(cloud.route(from, to).await?);
            }
        }
        let by_policy = policies::judge(cluster, [from, to], groups, direction, protocol, port);
        steps.extend(match (by_policy, by_groups) {
            (Some(step), Some(groups)) => Some(step.checked_against(groups)),
            (step, groups) => step.or(groups.map(Step::from)),
        });
    }
    Ok(steps)
}
