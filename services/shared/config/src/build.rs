//! Turns checked values into the settings structs, and applies the rules that span options.

use std::collections::BTreeMap;

use crate::{
    Config,
    options::Key,
    report::{Origin, Report},
    resolve::Values,
    section::Section,
    value::Value,
};

const LISTENERS: [Key; 11] = [
    Key::new("health_server", "port"),
    Key::new("cni_health_server", "port"),
    Key::new("prometheus_exporter", "controller_exporter_port"),
    Key::new("prometheus_exporter", "cni_exporter_port"),
    Key::new("watcher", "port"),
    Key::new("watcher", "health_port"),
    Key::new("watcher", "metrics_port"),
    Key::new("lb", "health_port"),
    Key::new("lb", "metrics_port"),
    Key::new("policy", "health_port"),
    Key::new("policy", "metrics_port"),
];

pub(crate) fn build(mut values: Values, program: &str, mut report: Report) -> Config {
    cap_pool_min(&mut values, &mut report);
    warn_of_shared_ports(&values, &mut report);
    let old = Key::new("vif_pool", "pools_vif_drivers");
    if values[&old].value != Value::Unset {
        report.warn(&values[&old].origin, format!("{old}: deprecated; write vif_pool_mapping"));
    }
    Config::new(values, program, report.warnings())
}

fn cap_pool_min(values: &mut Values, report: &mut Report) {
    let pool = Section::new(values, "vif_pool");
    let min: u32 = pool.get("ports_pool_min");
    if let Some(max) = pool.get::<Option<u32>>("ports_pool_max").filter(|max| *max < min) {
        let key = Key::new("vif_pool", "ports_pool_max");
        let setting = values[&key].clone();
        let warning = format!("{key}: {max} is below ports_pool_min, {min}; the maximum wins");
        report.warn(&setting.origin, warning);
        values.insert(Key::new("vif_pool", "ports_pool_min"), setting);
    }
}

/// Only a warning: the two programs may never run on the same host.
fn warn_of_shared_ports(values: &Values, report: &mut Report) {
    let mut listeners = LISTENERS;
    // Defaults go first, so that the warning points at a line.
    listeners.sort_by_key(|key| values[key].origin != Origin::Default);
    let mut taken = BTreeMap::new();
    for key in listeners {
        if let Value::Int(port @ 1..) = values[&key].value
            && let Some(other) = taken.insert(port, key)
        {
            report
                .warn(&values[&key].origin, format!("{key}: {port} is also {other}; on one host they clash"));
        }
    }
}
