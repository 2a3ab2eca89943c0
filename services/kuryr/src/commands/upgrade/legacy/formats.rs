//! From the old formats to records. No I/O.

use anyhow::{Context, Result, bail};
use kube::ResourceExt;
use kuryr_config::Config;
use kuryr_proto::{Namespace, NetworkPolicy, Service};
use kuryr_records::{
    KuryrLoadBalancer, KuryrNetwork, KuryrNetworkPolicy, load_balancer, network, owner, vif,
};
use serde_json::{Value, json};

const DATA: &str = "versioned_object.data";

/// Without the wrappers of oslo's versioned objects.
fn unwrapped(value: &Value) -> Value {
    match value.get(DATA).unwrap_or(value) {
        Value::Object(fields) => fields.iter().map(|(key, value)| (key.clone(), unwrapped(value))).collect(),
        Value::Array(items) => items.iter().map(unwrapped).collect(),
        other => other.clone(),
    }
}

/// A KuryrPort's `vifs`, and whether the annotation is one bare VIF.
pub fn vifs(text: &str) -> Result<(Value, bool)> {
    let state: Value = serde_json::from_str(text)?;
    let is_bare = match state["versioned_object.name"].as_str() {
        Some("PodState") => false,
        Some(name) if name.starts_with("VIF") => true,
        _ => bail!("it is neither a PodState nor a VIF"),
    };
    let extras = state[DATA]["additional_vifs"].as_object().into_iter().flatten();
    let mut vifs =
        Value::from_iter(extras.map(|(name, vif)| (name.clone(), json!({"default": false, "vif": vif}))));
    vifs[vif::MAIN] =
        json!({"default": true, "vif": if is_bare { &state } else { &state[DATA]["default_vif"] }});
    vif::main_interface(&vifs)?;
    Ok((vifs, is_bare))
}

/// `None` for a state with no load balancer. The spec, listeners and pools are left for lb to write.
pub fn balancer(service: &Service, text: &str) -> Result<Option<KuryrLoadBalancer>> {
    let mut state = unwrapped(&serde_json::from_str(text)?);
    let Some(balancer) = state.get_mut("loadbalancer").and_then(Value::as_object_mut) else {
        return Ok(None);
    };
    // Older releases lack these.
    for (key, empty) in [("port_id", json!("")), ("provider", json!("")), ("security_groups", json!([]))] {
        if balancer.get(key).is_none_or(Value::is_null) {
            balancer.insert(key.into(), empty);
        }
    }
    let kept = ["loadbalancer", "service_pub_ip_info"].map(|key| (key, state[key].clone()));
    let status: load_balancer::Status = serde_json::from_value(Value::from_iter(kept))?;
    let (ip, provider) =
        status.loadbalancer.as_ref().map(|it| (it.ip.clone(), it.provider.clone())).unwrap_or_default();
    let mut record =
        KuryrLoadBalancer::new(&service.name, load_balancer::Spec { ip, provider, ..Default::default() });
    let members =
        state["members"].as_array().into_iter().flatten().filter_map(|member| member["ip"].as_str());
    let addresses = Vec::from_iter(members).join(",");
    record.annotations_mut().insert(load_balancer::MEMBER_ADDRESSES.into(), addresses);
    record.finalizers_mut().push(load_balancer::FINALIZER.into());
    record.owner_references_mut().push(owner("Service", &service.name, &service.uid));
    record.status = Some(status);
    Ok(Some(record))
}

pub fn network(namespace: &Namespace, kuryr_net: &Value, config: &Config) -> Result<KuryrNetwork> {
    let status: network::Status = serde_json::from_value(kuryr_net.clone())?;
    status.net_id.as_ref().context("its KuryrNet has no netId")?;
    let (ns_name, ns_labels) = (Some(namespace.name.clone()), Some(namespace.labels.clone()));
    // The original's CRD, which is still installed, requires all three.
    let driver = config.kubernetes.namespace_project_driver;
    let project = config.neutron_defaults.project_of(driver, namespace.project.as_deref());
    let project_id = Some(project.map_err(anyhow::Error::msg)?);
    let spec = network::Spec { ns_name, project_id, ns_labels, ..Default::default() };
    let mut record = KuryrNetwork::new(&namespace.name, spec);
    record.finalizers_mut().push(network::FINALIZER.into());
    record.status = Some(status);
    Ok(record)
}

/// Only the group's ID counts; policy writes the rest.
pub fn policy(policy: &NetworkPolicy, kuryr_net_policy: &Value) -> Result<KuryrNetworkPolicy> {
    let id =
        kuryr_net_policy["securityGroupId"].as_str().context("its KuryrNetPolicy has no securityGroupId")?;
    let spec = json!({"podSelector": {}, "policyTypes": [], "ingressSgRules": [], "egressSgRules": []});
    let mut record = KuryrNetworkPolicy::new(&policy.name, serde_json::from_value(spec)?);
    let status = json!({"securityGroupId": id, "securityGroupRules": [], "podSelector": {}});
    record.status = Some(serde_json::from_value(status)?);
    Ok(record)
}

/// What a Route's state names on the HTTP router.
pub fn route_parts(text: &str) -> String {
    let state = unwrapped(&serde_json::from_str(text).unwrap_or_default());
    format!("the L7 policy {} and the pool {}", state["l7_policy"]["id"], state["router_pool"]["id"])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn object(name: &str, data: Value) -> Value {
        json!({"versioned_object.name": name, "versioned_object.version": "1.0", DATA: data})
    }

    #[test]
    fn both_formats_of_a_pod_s_annotation_give_its_ports_and_any_other_is_refused() {
        let [main, extra] = ["a", "b"].map(|id| object("VIFOpenVSwitch", json!({"id": id})));
        let state = object("PodState", json!({"default_vif": main, "additional_vifs": {"eth1": extra}}));
        let (all, is_bare) = vifs(&state.to_string()).unwrap();
        assert_eq!((vif::extra_ports(&all)["eth1"].as_str(), is_bare), ("b", false));
        assert_eq!(vifs(&main.to_string()).unwrap(), (json!({"eth0": all["eth0"]}), true));
        for text in ["", "{", "[]", "7", &object("PodState", json!({})).to_string()] {
            assert!(vifs(text).is_err(), "{text}");
        }
    }

    #[test]
    fn an_old_load_balancer_keeps_its_id_its_floating_ip_and_its_members_addresses() {
        let known = json!({"id": "lb", "name": "n", "project_id": "p", "ip": "10.0.0.1", "subnet_id": "s", "provider": null});
        let state = json!({
            "loadbalancer": object("LBaaSLoadBalancer", known),
            "members": [object("LBaaSMember", json!({"ip": "10.1.0.2"}))],
            "service_pub_ip_info": object("LBaaSPubIp", json!({"ip_id": "f", "ip_addr": "192.0.2.9", "alloc_method": "user"})),
        });
        let convert =
            |state| balancer(&Service::default(), &object("LBaaSState", state).to_string()).unwrap();
        let record = load_balancer::summarize(&json!(convert(state)));
        assert_eq!((&*record.load_balancer_id, record.member_addresses), ("lb", vec!["10.1.0.2".to_owned()]));
        assert!(record.floating_ip.is_some_and(|ip| ip.id == "f" && !ip.allocated));
        assert!(convert(json!({"loadbalancer": null})).is_none());
    }
}
