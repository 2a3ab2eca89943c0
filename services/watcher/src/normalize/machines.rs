//! OpenShift's Machines, for the subnets of their nodes.

use kuryr_proto::{self as proto, object::Body};
use serde::Deserialize;
use serde_json::Value;

use super::{Object, Unused, Watched, text};

pub type Machine = Object<MachineSpec, Unused>;

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineSpec {
    provider_spec: Value,
}

impl Watched for Machine {
    const VERSION: &str = "v1beta1";

    fn normalize(self) -> Body {
        let spec = &self.spec.provider_spec["value"];
        let first = &spec["networks"][0]["subnets"][0];
        let (name, tags) = (text(&first["filter"]["name"]), text(&first["filter"]["tags"]));
        // A port is a trunk if it says so, or if the Machine does and it does not object.
        let is_trunk = |port: &&Value| port["trunk"].as_bool().or(spec["trunk"].as_bool()) == Some(true);
        let trunk = spec["ports"].as_array().into_iter().flatten().find(is_trunk);
        let of_trunk =
            trunk.filter(|_| name.is_empty() && tags.is_empty()).map(|it| &it["fixedIPs"][0]["subnetID"]);
        let ids =
            [&spec["primarySubnet"], &first["uuid"], &first["filter"]["id"]].into_iter().chain(of_trunk);
        Body::Machine(proto::Machine {
            namespace: self.metadata.namespace.unwrap_or_default(),
            name: self.metadata.name.unwrap_or_default(),
            subnet_id: ids.map(text).find(|id| !id.is_empty()).unwrap_or_default().to_lowercase(),
            subnet_name: name,
            subnet_tags: tags,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_primary_subnet_wins_over_the_first_network_and_that_over_a_trunk_port() {
        let ports =
            json!([{"trunk": false, "fixedIPs": [{"subnetID": "x"}]}, {"fixedIPs": [{"subnetID": "c"}]}]);
        let networks = |subnet| json!([{"subnets": [subnet]}]);
        for (value, expected) in [
            (json!({"primarySubnet": "a", "networks": networks(json!({"uuid": "b"}))}), ("a", "")),
            (json!({"networks": networks(json!({"uuid": "b"})), "trunk": true, "ports": ports}), ("b", "")),
            (
                json!({"networks": networks(json!({"filter": {"name": "n"}})), "trunk": true, "ports": ports}),
                ("", "n"),
            ),
            (json!({"trunk": true, "ports": ports}), ("c", "")),
            (json!("of another cloud"), ("", "")),
        ] {
            let object = json!({"metadata": {}, "spec": {"providerSpec": {"value": value}}});
            let Body::Machine(machine) = serde_json::from_value::<Machine>(object).unwrap().normalize()
            else {
                panic!("not a Machine")
            };
            assert_eq!((&*machine.subnet_id, &*machine.subnet_name), expected, "{value}");
        }
    }
}
