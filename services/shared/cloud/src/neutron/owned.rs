//! What is done in the same way to each kind of our own resources.

use serde::de::DeserializeOwned;
use serde_json::json;

use super::{
    AddressGroup, FloatingIp, Network, Neutron, PORT, Port, QosPolicy, Resource, Router, SecurityGroup,
    Subnet, SubnetPool, floating, groups, networks, qos,
};
use crate::{
    error::Error,
    ownership::{Mark, Marked, Owned, Ownership},
};

pub trait Kind: Marked + DeserializeOwned {
    const RESOURCE: Resource;
}

pub trait Tagged: Kind {
    fn tags(&mut self) -> &mut Vec<String>;
}

macro_rules! kinds {
    ($($kind:ty = $resource:path $(, $tags:ident)?;)*) => {$(
        impl Kind for $kind {
            const RESOURCE: Resource = $resource;
        }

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
    Port = PORT;
    Network = networks::NETWORK, tags;
    Subnet = networks::SUBNET, tags;
    SubnetPool = networks::POOL;
    Router = networks::ROUTER, tags;
    SecurityGroup = groups::GROUP, tags;
    AddressGroup = groups::ADDRESS_GROUP;
    FloatingIp = floating::FLOATING_IP, tags;
    QosPolicy = qos::POLICY;
}

impl Neutron {
    /// All that have the mark and match. The database compares without case, and a Neutron may ignore a filter, so
    /// only the mark is certain.
    pub async fn marked<T: Kind>(
        &self,
        ownership: &Ownership,
        mark: Mark<'_>,
        filters: &[(&str, &str)],
    ) -> Result<Vec<Owned<T>>, Error> {
        let description = ownership.describe(mark);
        let filters = [filters, &[("description", &description)]].concat();
        self.sift(T::RESOURCE, filters, |found| ownership.claim(found, mark)).await
    }

    /// Few create calls take tags.
    pub async fn complete_tags<T: Tagged>(
        &self,
        ownership: &Ownership,
        Owned(own): &mut Owned<T>,
    ) -> Result<(), Error> {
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
    ) -> Result<(), Error> {
        let mut change = json!({ "description": description });
        name.into_iter().for_each(|name| change["name"] = json!(name));
        if name.is_some() || own.description() != description {
            *own = self.update(T::RESOURCE, own.id(), change, None).await?;
        }
        Ok(())
    }

    /// Fails as `Conflict` while it is in use. A network takes its subnets with it. Succeeds also if it is already gone.
    pub async fn delete<T: Kind>(&self, own: &Owned<T>) -> Result<(), Error> {
        self.remove(T::RESOURCE, own.id()).await
    }
}
