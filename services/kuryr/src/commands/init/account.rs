//! What the project needs beside its networks: room in its quotas, and a login that is not the operator's.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use kuryr_cloud::{Delegation, identity::Identity, neutron::Neutron};

use super::Step;
use crate::{cli::InitArgs, operator::QUOTAS};

/// Enough for a cluster's first few dozen namespaces and policies.
fn least_quota(resource: &str, nodes: i64, is_flat: bool) -> i64 {
    match resource {
        "port" => 50 + 20 * nodes,
        "network" | "subnet" if !is_flat => 50,
        "security_group" => 50 + nodes,
        "security_group_rule" => 1000 + 10 * nodes,
        _ => 0,
    }
}

pub async fn raise_quotas(
    neutron: &Neutron,
    project: &str,
    nodes: usize,
    args: &InitArgs,
) -> Result<Vec<Step>> {
    let (quotas, mut limits, mut flags) = (neutron.quotas(project).await?, BTreeMap::new(), String::new());
    for (resource, flag) in QUOTAS {
        let least = least_quota(resource, nodes as i64, args.flat);
        if quotas.get(resource).is_some_and(|it| (0..least).contains(&it.limit)) {
            limits.insert(resource, least);
            flags += &format!(" {flag} {least}");
        }
    }
    if !limits.is_empty() && !args.dry_run {
        let advice = || {
            format!(
                "the project's quotas are too small; have an administrator run `openstack quota set{flags} {project}`"
            )
        };
        neutron.set_quotas(project, &limits).await.with_context(advice)?;
    }
    let outcome = if args.dry_run { "would be raised" } else { "raised" };
    Ok(limits
        .iter()
        .map(|(resource, limit)| Step {
            kind: "quota",
            name: format!("{resource} = {limit}"),
            id: String::new(),
            outcome,
        })
        .collect())
}

/// By OpenStack's default policies. A cloud with roles of its own gets all that the operator has.
fn least_roles(held: &[String], binds_ports: bool) -> Vec<&str> {
    let has = |role: &&str| held.iter().any(|it| it == role);
    if !has(&"member") {
        return held.iter().map(String::as_str).collect();
    }
    let binding = ["admin", "service"].into_iter().find(|role| binds_ports && has(role));
    ["reader", "member", "load-balancer_member", "creator"].into_iter().filter(has).chain(binding).collect()
}

/// `None` if the operator's login is an application credential already.
pub async fn delegate(
    identity: &Identity,
    mark: &str,
    binds_ports: bool,
    args: &InitArgs,
    steps: &mut Vec<Step>,
) -> Result<Option<Delegation>> {
    if identity.account.is_delegated {
        return Ok(None);
    }
    let advice =
        "cannot make an application credential; make one, and name its entry of clouds.yaml with --cloud";
    let present = identity.credentials().await.context(advice)?;
    let earlier = kuryr_cloud::exported(&args.cloud, &args.dir.join("secret/clouds.yaml"));
    // One whose secret is not here may be in use elsewhere, so it stays, and its name is taken.
    let name = (1..)
        .map(|number| format!("kuryr-{number}"))
        .find(|name| present.iter().all(|it| it.name != *name))
        .unwrap_or_default();
    let found = earlier.and_then(|own| Some((present.iter().find(|it| it.id == own.id)?.name.clone(), own)));
    let ((name, delegation), outcome) = match found {
        Some(found) => (found, "found"),
        None if args.dry_run => ((name, Delegation::default()), "would be created"),
        None => {
            let made = identity
                .delegate(&name, mark, &least_roles(&identity.account.roles, binds_ports))
                .await
                .context(advice)?;
            ((name, made), "created")
        }
    };
    steps.push(Step { kind: "application credential", name, id: delegation.id.clone(), outcome });
    Ok(Some(delegation))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_cluster_that_binds_ports_gets_the_admin_role() {
        let held = ["admin", "manager", "member", "reader"].map(String::from);
        assert_eq!(least_roles(&held, false), ["reader", "member"]);
        assert_eq!(least_roles(&held, true), ["reader", "member", "admin"]);
        assert_eq!(least_roles(&["_member_".into()], false), ["_member_"]);
    }
}
