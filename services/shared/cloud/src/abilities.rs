//! What a cloud can do. `kuryr init`, `kuryr doctor` and the services all ask here.

use std::collections::BTreeSet;

use crate::{Error, ErrorKind, error::Result, octavia::Octavia};

/// What Neutron can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extension {
    Descriptions,
    Tags,
    /// A bulk create stores the new ports' tags. It takes an optional ML2 driver.
    TagsOnCreate,
    SecurityGroups,
    StatelessGroups,
    AddressGroups,
    /// Before 2025.1, but for backports, OVN and the iptables firewalls take such a rule to admit everyone.
    ObeyedAddressGroups,
    Routers,
    SubnetPools,
    Binding,
    /// From 2024.1, `service` binds ports, as only `admin` did before.
    BindingByService,
    Trunks,
    AddressPairs,
    PortForwarding,
}

impl Extension {
    /// Neutron tells no version, so an extension that came with a release stands for that release's behaviour.
    pub fn alias(self) -> &'static str {
        match self {
            Self::Descriptions => "standard-attr-description",
            Self::Tags => "standard-attr-tag",
            Self::TagsOnCreate => "tag-ports-during-bulk-creation",
            Self::SecurityGroups => "security-group",
            Self::StatelessGroups => "stateful-security-group",
            Self::AddressGroups => "security-groups-remote-address-group",
            Self::ObeyedAddressGroups => "quota-check-limit-default",
            Self::Routers => "router",
            Self::SubnetPools => "subnet_allocation",
            Self::Binding => "binding",
            Self::BindingByService => "security-groups-rules-belongs-to-default-sg",
            Self::Trunks => "trunk",
            Self::AddressPairs => "allowed-address-pairs",
            Self::PortForwarding => "floating-ip-port-forwarding",
        }
    }
}

/// What one Neutron has.
#[derive(Debug, Default)]
pub struct Extensions(pub(crate) BTreeSet<String>);

impl Extensions {
    pub fn has(&self, extension: Extension) -> bool {
        self.0.contains(extension.alias())
    }

    /// Why a rule that names an address group may admit everyone here.
    pub fn doubt_about_address_groups(&self) -> Option<&'static str> {
        let doubt = "this Neutron is older than 26 (2025.1): under OVN before 24.2 and 25.2, and under the iptables \
                     firewalls before 25, a rule that names an address group admits everyone";
        (!self.has(Extension::ObeyedAddressGroups)).then_some(doubt)
    }
}

/// Of Octavia's API.
pub type Version = (u32, u32);

/// What a load balancer can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    Tags,
    RedirectPrefix,
    SourceRanges,
    TcpAndUdpOnOnePort,
    Sctp,
    Affinity,
    SecondVip,
}

impl Feature {
    /// Fails with the cause. The OVN provider takes some of these, and ignores them, until a later release.
    pub fn check(self, provider: &str, version: Version) -> Result<(), String> {
        let since = match (self, provider == OVN) {
            (Self::SourceRanges, true) => return Err("is not in the provider ovn".into()),
            (Self::Affinity, true) => (2, 27),
            (Self::SecondVip, true) => (2, 28),
            (Self::Affinity, false) => (2, 0),
            (Self::Tags, _) => (2, 5),
            (Self::RedirectPrefix, _) => (2, 9),
            (Self::SourceRanges, _) => (2, 12),
            (Self::TcpAndUdpOnOnePort, _) => (2, 13),
            (Self::Sctp, _) => (2, 23),
            (Self::SecondVip, _) => (2, 26),
        };
        match version >= since {
            true => Ok(()),
            false => Err(format!("needs Octavia's API {}.{} with the provider {provider}", since.0, since.1)),
        }
    }

    pub fn is_in(self, provider: &str, version: Version) -> bool {
        self.check(provider, version).is_ok()
    }
}

pub const OVN: &str = "ovn";
pub const AMPHORA: &str = "amphora";

/// The name to compare by: Amphora has had three.
pub fn provider_name(provider: &str) -> &str {
    if matches!(provider, "octavia" | "amphorav2") { AMPHORA } else { provider }
}

/// What one Octavia has.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Offer {
    pub version: Version,
    /// As they are enabled. Empty if the API is too old to list them.
    pub providers: Vec<String>,
}

impl Offer {
    /// The name that a create must use for this provider.
    pub fn enabled_name<'a>(&'a self, provider: &'a str) -> &'a str {
        let aliases = self.providers.iter().filter(|it| provider_name(it) == provider_name(provider));
        aliases.min_by_key(|it| *it != provider).map_or(provider, String::as_str)
    }

    /// The enabled name of `wanted`, or else of `preferred` or any other. `None` if `wanted` is not there.
    pub fn choose<'a>(&'a self, wanted: Option<&'a str>, preferred: &'a str) -> Option<&'a str> {
        let usual = [preferred, AMPHORA, OVN].into_iter().chain(self.providers.iter().map(String::as_str));
        let candidates = wanted.map_or_else(|| usual.collect(), |name| vec![name]);
        let is_enabled =
            |name: &&str| self.providers.is_empty() || self.providers.iter().any(|it| it == name);
        candidates.into_iter().map(|name| self.enabled_name(name)).find(is_enabled)
    }
}

impl Octavia {
    pub async fn offer(&self) -> Result<Offer> {
        let version = self.version().await?;
        let advise = |error: Error| match error.kind {
            ErrorKind::Forbidden => {
                let advice = "this Octavia asks for the role load-balancer_member; give it to the account, and make \
                              its application credential again";
                Error { text: format!("{advice} ({error})"), ..error }
            }
            _ => error,
        };
        let providers = if version >= (2, 6) { self.providers().await.map_err(advise)? } else { Vec::new() };
        Ok(Offer { version, providers })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_provider_is_chosen_by_any_of_its_names_and_called_as_it_is_enabled() {
        for (wanted, enabled, chosen) in [
            (None, &["ovn", "octavia"][..], Some("octavia")),
            (None, &["ovn"], Some("ovn")),
            (None, &["f5"], Some("f5")),
            (Some("ovn"), &["amphora", "ovn"], Some("ovn")),
            (Some("ovn"), &["amphora"], None),
            (Some("amphora"), &["amphorav2"], Some("amphorav2")),
            (Some("amphorav2"), &["amphora", "amphorav2"], Some("amphorav2")),
            (Some("amphorav2"), &["amphora"], Some("amphora")),
        ] {
            let offer =
                Offer { version: (2, 28), providers: enabled.iter().map(|it| it.to_string()).collect() };
            assert_eq!(offer.choose(wanted, AMPHORA), chosen, "{wanted:?} of {enabled:?}");
        }
    }

    #[test]
    fn ovn_gets_affinity_and_a_second_vip_later_than_the_api_does() {
        let since = |feature: Feature, provider| (0..40).find(|minor| feature.is_in(provider, (2, *minor)));
        let features = [Feature::Affinity, Feature::SecondVip, Feature::SourceRanges];
        assert_eq!(features.map(|it| since(it, OVN)), [Some(27), Some(28), None]);
        assert_eq!(features.map(|it| since(it, AMPHORA)), [Some(0), Some(26), Some(12)]);
    }
}
