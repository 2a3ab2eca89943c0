//! What is done in the same way to each kind of our own resources.

use serde::de::DeserializeOwned;
use serde_json::json;

use super::{
    AddressGroup, FloatingIp, Network, Neutron, Port, QosPolicy, Resource, Router, SecurityGroup, Subnet,
    SubnetPool,
};
use crate::{
    error::Result,
    ownership::{Mark, Marked, Owned, Ownership},
};

pub trait Kind: Marked + DeserializeOwned {
    const RESOURCE: Resource;
}

pub trait Tagged: Kind {
    fn tags(&mut self) -> &mut Vec<String>;
}

/// Each with its names in Neutron, the method that lists it, and its field for tags.
macro_rules! kinds {
    ($($kind:ty = $one:literal, $many:literal, $fault:literal
        $(, fn $list:ident)? $(, .$tags:ident)?;)*) => {$(
        impl Kind for $kind {
            const RESOURCE: Resource =
                Resource { one: $one, many: $many, tags: concat!($one, "_tags"), not_found: $fault };
        }

        $(impl Neutron {
            /// All that match. A `limit` among the filters sets the size of a page.
            pub async fn $list(&self, filters: &[(&str, &str)]) -> Result<Vec<$kind>> {
                self.sift(filters.to_vec(), Some).await
            }
        })?

        impl Marked for $kind {
            fn id(&self) -> &str {
                &self.id
            }

            fn description(&self) -> &str {
                &self.description
            }
        }

        $(impl Tagged for $kind {
            fn tags(&mut self) -> &mut Vec<String> {
                &mut self.$tags
            }
        })?
    )*};
}

kinds! {
    Port = "port", "ports", "PortNotFound";
    Network = "network", "networks", "NetworkNotFound", fn networks, .tags;
    Subnet = "subnet", "subnets", "SubnetNotFound", fn subnets, .tags;
    SubnetPool = "subnetpool", "subnetpools", "SubnetPoolNotFound", fn subnet_pools;
    Router = "router", "routers", "RouterNotFound", fn routers, .tags;
    SecurityGroup = "security_group", "security-groups", "SecurityGroupNotFound", fn security_groups, .tags;
    AddressGroup = "address_group", "address-groups", "AddressGroupNotFound", fn address_groups;
    FloatingIp = "floatingip", "floatingips", "FloatingIPNotFound", fn floating_ips, .tags;
    QosPolicy = "policy", "qos/policies", "QosPolicyNotFound", fn qos_policies;
}

impl Neutron {
    /// All that have the mark and match. The database compares without case, and a Neutron may ignore a filter, so
    /// only the mark is certain.
    pub async fn marked<T: Kind>(
        &self,
        ownership: &Ownership,
        mark: Mark<'_>,
        filters: &[(&str, &str)],
    ) -> Result<Vec<Owned<T>>> {
        let description = ownership.describe(mark);
        let filters = [filters, &[("description", &description)]].concat();
        self.sift(filters, |found| ownership.claim(found, mark)).await
    }

    /// Few create calls take tags.
    pub async fn complete_tags<T: Tagged>(
        &self,
        ownership: &Ownership,
        Owned(own): &mut Owned<T>,
    ) -> Result<()> {
        if let Some(tags) = ownership.completed_tags(own.tags()) {
            self.set_tags(T::RESOURCE, own.id(), &tags).await?;
            *own.tags() = tags;
        }
        Ok(())
    }

    /// Gives an adopted resource its mark, and a name if there is one.
    pub async fn relabel<T: Kind>(
        &self,
        Owned(own): &mut Owned<T>,
        description: &str,
        name: Option<&str>,
    ) -> Result<()> {
        let mut change = json!({ "description": description });
        name.into_iter().for_each(|name| change["name"] = json!(name));
        if name.is_some() || own.description() != description {
            *own = self.update(own.id(), change, None).await?;
        }
        Ok(())
    }

    /// Fails as `Conflict` while it is in use. A network takes its subnets with it. Succeeds also if it is already gone.
    pub async fn delete<T: Kind>(&self, own: &Owned<T>) -> Result<()> {
        self.remove(T::RESOURCE, own.id()).await
    }
}
