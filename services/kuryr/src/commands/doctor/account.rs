//! What the cloud offers to the account: roles, extensions, Octavia's provider and quota.

use anyhow::Result;
use kuryr_cloud::{
    Error, ErrorKind,
    abilities::{AMPHORA, Extension, Feature, OVN, provider_name},
};
use kuryr_config::{GroupsDriver, ProjectDriver, VifDriver};
use kuryr_lb::Need;

use super::Doctor;
use crate::{operator::QUOTAS, terminal::Finding};

/// Less than a tenth is left, which is where port pools stop growing.
fn shortage(what: &str, used: u64, limit: u64, fix: String) -> Option<Finding> {
    let details = format!("{used} of the project's {limit} {what}s are in use");
    match used >= limit {
        true => Some(Finding::failure(details, fix)),
        false => (10 * (limit - used) < limit).then(|| Finding::warning(details, fix)),
    }
}

impl Doctor<'_> {
    /// By OpenStack's default policies, which a cloud can have changed.
    pub(super) async fn roles(&self) -> Result<Vec<Finding>> {
        let (account, extensions) = (&self.account, self.neutron.extensions().await?);
        let binders =
            if extensions.has(Extension::BindingByService) { &["admin", "service"][..] } else { &["admin"] };
        let (settings, project) = (&self.config.kubernetes, self.config.neutron_defaults.project.as_ref());
        let by_annotation =
            [settings.pod_project_driver, settings.service_project_driver, settings.namespace_project_driver];
        let for_others =
            by_annotation.contains(&ProjectDriver::Annotation) || project != Some(&account.project);
        let needs: [(bool, &str, &[&str]); 4] = [
            (true, "creating anything", &["member", "admin"]),
            (self.uses(VifDriver::NeutronVif), "binding ports to nodes", binders),
            (for_others, "creating resources in another project than the token's", &["admin"]),
            (self.makes_balancers(), "creating load balancers", &["load-balancer_member", "member", "admin"]),
        ];
        let lacks = |roles: &[&str]| !roles.iter().any(|role| self.has_role(role));
        let unmet = needs.into_iter().filter(|(applies, _, roles)| *applies && lacks(roles));
        let finding = |(_, work, roles): (bool, &str, &[&str])| {
            Finding::failure(
                format!("{work} needs the role {}; the account has {:?}", roles.join(" or "), account.roles),
                format!("openstack role add --user USER --project {} {}", account.project, roles[0]),
            )
        };
        Ok(unmet.map(finding).collect())
    }

    pub(super) async fn extensions(&self) -> Result<Vec<Finding>> {
        let (settings, offered) = (&self.config.kubernetes, self.neutron.extensions().await?);
        let forwards = self.config.cni_daemon.node_ports && settings.groups_driver != GroupsDriver::Default;
        let needs = [
            (true, Extension::Descriptions, "Kuryr's marks"),
            (true, Extension::Tags, "Kuryr's tags"),
            (true, Extension::SecurityGroups, "pod_security_groups"),
            (
                settings.services || settings.namespace_subnets,
                Extension::Routers,
                "Services and namespaces' subnets",
            ),
            (settings.namespace_subnets, Extension::SubnetPools, "pod_subnets_driver = namespace"),
            (self.config.policy.address_groups, Extension::AddressGroups, "[policy] peers"),
            (self.uses(VifDriver::NeutronVif), Extension::Binding, "neutron-vif"),
            (self.uses(VifDriver::NestedVlan), Extension::Trunks, "nested-vlan"),
            (forwards && self.uses(VifDriver::NestedVlan), Extension::AddressPairs, "node ports on VMs"),
            (self.uses(VifDriver::NestedMacvlan), Extension::AddressPairs, "nested-macvlan"),
        ];
        let finding = |(_, extension, user): (bool, Extension, &str)| {
            Finding::failure(
                format!("Neutron lacks the extension {}, for {user}", extension.alias()),
                "enable it in Neutron's service_plugins or extension_drivers, or do without that feature",
            )
        };
        let unmet = needs.into_iter().filter(|(applies, extension, _)| *applies && !offered.has(*extension));
        let doubt = offered.doubt_about_address_groups().filter(|_| self.config.policy.address_groups);
        let doubt = doubt
            .map(|doubt| Finding::warning(doubt, "remove [policy] peers, unless the cloud has that fix"));
        Ok(unmet.map(finding).chain(doubt).collect())
    }

    pub(super) async fn provider(&self) -> Result<Vec<Finding>> {
        let (settings, octavia) = (&self.config.kubernetes, &self.config.octavia_defaults);
        if !settings.services {
            return Ok(Vec::new());
        }
        if !self.makes_balancers() {
            return Ok(vec![self.without_balancers()]);
        }
        let is_absent = |error: &anyhow::Error| error.downcast_ref().is_some_and(Error::is_not_in_catalog);
        let (offer, provider) = match self.discovery().offer().await {
            Ok(offer) => offer,
            Err(error) if is_absent(&error) && !self.config.lb.balances_all => {
                return Ok(vec![self.without_balancers()]);
            }
            Err(error) if error.downcast_ref().map(Error::kind) == Some(ErrorKind::Forbidden) => {
                let fix = format!(
                    "openstack role add --user {} --project {} load-balancer_member",
                    self.account.user, self.account.project
                );
                return Ok(vec![Finding::failure(format!("{error:#}"), fix)]);
            }
            Err(error) => {
                let fix = "to do without Octavia, set [lb] load_balancers = needed, and remove [neutron_defaults] \
                           service_subnet";
                return Ok(vec![Finding::failure(format!("{error:#}"), fix)]);
            }
        };
        let (is_ovn, mut found) = (provider == OVN, Vec::new());
        if let Some(algorithm) =
            octavia.lb_algorithm.as_ref().filter(|it| is_ovn != (*it == "SOURCE_IP_PORT"))
        {
            let details = format!("the provider {provider} does not take the algorithm {algorithm}");
            found.push(Finding::warning(details, "remove [octavia_defaults] lb_algorithm"));
        }
        if !is_ovn && settings.groups_driver == GroupsDriver::Policy {
            let details =
                format!("no Service of the provider {provider} can reach a pod that a policy isolates");
            if let Err(cause) = Feature::SourceRanges.check(&provider, offer.version) {
                found.push(Finding::failure(details, format!("upgrade Octavia: allowed_cidrs {cause}")));
            } else if !octavia.enforce_sg_rules {
                found.push(Finding::warning(details, "set [octavia_defaults] enforce_sg_rules = true"));
            }
        }
        let mut summary = format!("{provider}, API {}.{}", offer.version.0, offer.version.1);
        if provider_name(&provider) == AMPHORA {
            let count = self.needing_balancers().count();
            summary += &format!("; the Services take {count} VM(s), or {} with ACTIVE_STANDBY", 2 * count);
        }
        found.insert(0, Finding::success(summary));
        Ok(found)
    }

    fn needing_balancers(&self) -> impl Iterator<Item = &kuryr_proto::ObjectName> {
        let services = self.cluster.services.iter();
        services.filter(|(_, it)| Need::of(it, self.config).balancer.is_some()).map(|(name, _)| name)
    }

    fn without_balancers(&self) -> Finding {
        let services = self.cluster.services.iter().filter(|(_, it)| {
            it.r#type == "LoadBalancer"
                && it.ingress.is_empty()
                && self.config.lb.exposes(&it.load_balancer_class)
        });
        match Vec::from_iter(services.map(|(name, _)| name.to_string())) {
            names if names.is_empty() => Finding::success("none; the nodes serve all Services"),
            names => Finding::warning(
                "these LoadBalancer Services get no external address",
                "use their node ports, or a cloud with Octavia and set [neutron_defaults] service_subnet",
            )
            .about(names),
        }
    }

    pub(super) async fn quota(&self) -> Result<Vec<Finding>> {
        let Some(project) = &self.config.neutron_defaults.project else { return Ok(Vec::new()) };
        let quotas = self.neutron.quotas(project).await?;
        let mut found = Vec::from_iter(QUOTAS.into_iter().filter_map(|(resource, flag)| {
            let quota = quotas.get(resource)?;
            let (used, limit) =
                ((quota.used + quota.reserved).try_into().ok()?, quota.limit.try_into().ok()?);
            shortage(resource, used, limit, format!("openstack quota set {flag} NUMBER {project}"))
        }));
        if self.makes_balancers() {
            let limit = match self.octavia.balancer_quota(project).await {
                // The provider's check names a missing Octavia, and not every role may read quotas.
                Err(error) if matches!(error.kind(), ErrorKind::Config | ErrorKind::Forbidden) => None,
                limit => limit?,
            };
            if let Some(limit) = limit {
                let present = self.octavia.load_balancers(&[("project_id", project)]).await?;
                let names = std::collections::HashSet::<_>::from_iter(present.iter().map(|it| &it.name));
                let due =
                    self.needing_balancers().filter(|name| !names.contains(&name.to_string())).count() as u64;
                let used = present.len() as u64;
                let fix = format!("openstack loadbalancer quota set --loadbalancer NUMBER {project}");
                let details = format!(
                    "Services need {due} more load balancers, and {used} of the project's {limit} are in use"
                );
                let excess = (due > 0 && used + due > limit).then(|| Finding::failure(details, fix.clone()));
                found.extend(excess.or_else(|| shortage("load balancer", used, limit, fix)));
            }
        }
        Ok(found)
    }
}
