//! The one table of options. The sections themselves are in the submodules.

mod kubernetes;
mod openstack;
mod process;

use std::fmt;

use crate::{
    feature::Feature,
    value::{Choice, Kind, Remarks, Value},
};

pub(crate) const DEFAULT: &str = "DEFAULT";

pub(crate) const SECTIONS: &[(&str, &[Opt])] = &[
    (DEFAULT, process::DEFAULT),
    ("kubernetes", kubernetes::KUBERNETES),
    ("neutron", openstack::NEUTRON),
    ("neutron_defaults", openstack::NEUTRON_DEFAULTS),
    ("vif_pool", kubernetes::VIF_POOL),
    ("watcher", process::WATCHER),
    ("lb", process::LB),
    ("policy", process::POLICY),
    ("cni_daemon", process::CNI_DAEMON),
    ("os_vif_ovs", process::OS_VIF_OVS),
    ("health_server", process::HEALTH_SERVER),
    ("cni_health_server", process::CNI_HEALTH_SERVER),
    ("prometheus_exporter", process::PROMETHEUS_EXPORTER),
    ("tracing", process::TRACING),
    ("octavia_defaults", openstack::OCTAVIA_DEFAULTS),
    ("namespace_subnet", openstack::NAMESPACE_SUBNET),
    ("tenants", openstack::TENANTS),
    ("namespace_sg", openstack::NAMESPACE_SG),
    ("pod_vif_nested", openstack::POD_VIF_NESTED),
    ("host_port", openstack::HOST_PORT),
    ("ingress", openstack::INGRESS),
    ("binding", process::BINDING),
    ("pool_manager", process::POOL_MANAGER),
    ("vhostuser", process::VHOSTUSER),
    ("nested_dpdk", process::NESTED_DPDK),
    ("sriov", process::SRIOV),
];

/// Sections of the original's Python libraries, accepted unread. `*` stands for any text.
pub(crate) const IGNORED_SECTIONS: &[&str] =
    &["cache", "cache_defaults", "*_caching", "oslo_concurrency", "vif_plug_*_privileged"];

/// Keys accepted unread in any section: oslo.log's, and those that DevStack writes and nothing reads.
pub(crate) const IGNORED_KEYS: &[&str] = &[
    "pod_subnets",
    "service_subnets",
    "pod_subnet_pools",
    "controller_ha_port",
    "default_log_levels",
    "fatal_deprecations",
    "instance_format",
    "instance_uuid_format",
    "log_color",
    "log_date_format",
    "log_rotate_interval",
    "log_rotate_interval_type",
    "log_rotation_type",
    "logging_*",
    "max_logfile_count",
    "max_logfile_size_mb",
    "publish_errors",
    "rate_limit_*",
    "syslog_log_facility",
    "use_eventlog",
    "verbose",
    "watch_log_file",
];

const PORT: Kind = Kind::Int(0, 65_535);
const COUNT: Kind = Kind::Int(0, 1_000_000);
const POSITIVE: Kind = Kind::Int(1, 1_000_000);
/// A year at most, so that adding one to the present time cannot overflow.
const SECONDS: Kind = Kind::Int(1, 31_536_000);
const SECONDS_OR_ZERO: Kind = Kind::Int(0, 31_536_000);
const ANY_INT: Kind = Kind::Int(i32::MIN as i64, i32::MAX as i64);

/// The identity of an option in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    pub section: &'static str,
    pub name: &'static str,
}

impl Key {
    pub const fn new(section: &'static str, name: &'static str) -> Self {
        Self { section, name }
    }

    pub fn definition(self) -> &'static Opt {
        all().find(|(key, _)| *key == self).map(|(_, opt)| opt).expect("keys come from the table")
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}] {}", self.section, self.name)
    }
}

pub(crate) struct Opt {
    pub name: &'static str,
    pub kind: Kind,
    /// As a file would have it; empty for none.
    pub default: &'static str,
    /// What it does or, if it is obsolete, why it does nothing.
    pub help: &'static str,
    pub old_names: &'static [&'static str],
    /// Read from the section that `auth_section` names, if it names one.
    pub auth: bool,
    /// The default is a path, and applies only if that file exists.
    pub default_if_present: bool,
    /// The original has no such option.
    pub new: bool,
    /// An empty value turns it off, although it has a default.
    optional: bool,
    /// The feature that reads it; `None` if nothing ever will.
    reader: Option<Feature>,
}

const fn opt(name: &'static str, kind: Kind, default: &'static str, help: &'static str) -> Opt {
    Opt {
        name,
        kind,
        default,
        help,
        old_names: &[],
        auth: false,
        default_if_present: false,
        new: false,
        optional: false,
        reader: Some(Feature::Pods),
    }
}

/// An option of the original that this design has no use for.
const fn obsolete(name: &'static str, kind: Kind, reason: &'static str) -> Opt {
    Opt { reader: None, ..opt(name, kind, "", reason) }
}

const fn choice(name: &'static str, needs: Feature) -> Choice {
    Choice { name, needs, means: &[] }
}

/// A choice that asks for no feature.
const fn plain(name: &'static str) -> Choice {
    choice(name, Feature::Pods)
}

impl Choice {
    const fn meaning(self, means: &'static [&'static str]) -> Self {
        Self { means, ..self }
    }
}

impl Opt {
    const fn formerly(self, old_names: &'static [&'static str]) -> Self {
        Self { old_names, ..self }
    }

    const fn auth(self) -> Self {
        Self { auth: true, ..self }
    }

    const fn if_present(self) -> Self {
        Self { default_if_present: true, optional: true, ..self }
    }

    const fn added(self) -> Self {
        Self { new: true, ..self }
    }

    const fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    /// A plain parameter of `feature`: checked and accepted even while that is not built.
    const fn of(self, feature: Feature) -> Self {
        Self { reader: Some(feature), ..self }
    }

    pub fn answers_to(&self, key: &str) -> bool {
        self.name == key || self.old_names.contains(&key)
    }

    pub fn may_be_empty(&self) -> bool {
        match self.kind {
            Kind::Bool | Kind::Switch(..) => false,
            Kind::List(_) | Kind::Dict(..) => true,
            _ => self.default.is_empty() || self.optional || self.why_no_effect().is_some(),
        }
    }

    pub fn why_no_effect(&self) -> Option<String> {
        match self.reader {
            None => Some(self.help.into()),
            Some(feature) => {
                (!feature.is_built()).then(|| format!("It is for {feature}, which is not built yet."))
            }
        }
    }

    /// The default without what is not built, and what was left out.
    pub fn default_value(&self) -> (Value, Remarks) {
        let mut remarks = Remarks::default();
        let value = match self.default {
            "" => Value::Unset,
            text => self.kind.parse(text, &mut remarks).expect("the table's defaults are valid"),
        };
        (value, remarks)
    }
}

pub(crate) fn all() -> impl Iterator<Item = (Key, &'static Opt)> {
    SECTIONS.iter().flat_map(|(section, opts)| opts.iter().map(|opt| (Key::new(section, opt.name), opt)))
}

pub(crate) fn find(section: &str, name: &str) -> Option<Key> {
    all().find(|(key, opt)| key.section == section && opt.answers_to(name)).map(|(key, _)| key)
}

/// Whether any section has such a key.
pub(crate) fn is_known_key(key: &str) -> bool {
    all().any(|(_, opt)| opt.answers_to(key)) || matches_any(IGNORED_KEYS, key)
}

pub(crate) fn is_ignored(section: &str, key: &str) -> bool {
    matches_any(IGNORED_SECTIONS, section) || matches_any(IGNORED_KEYS, key)
}

fn matches_any(patterns: &[&str], name: &str) -> bool {
    patterns.iter().any(|pattern| match pattern.split_once('*') {
        Some((start, end)) => name.starts_with(start) && name.ends_with(end),
        None => *pattern == name,
    })
}
