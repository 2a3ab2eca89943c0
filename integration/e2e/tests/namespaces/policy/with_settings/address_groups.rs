//! Peers as address groups, on one dual-stack pod subnet.

use kuryr_integration::{Lab, env};
use serde_json::json;

use crate::policy::{
    specs::{ingress, pods},
    tables,
    world::World,
};

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn the_sample_holds_in_both_families_on_a_flat_subnet_and_a_new_peer_writes_no_rule() {
        let lab = Lab::with_settings(&[
            "policy.peers=address_groups",
            "kubernetes.pod_subnets_driver=default",
            &format!("neutron_defaults.pod_subnet={}", env("LAB_POD_SUBNET")),
            &format!("neutron_defaults.pod_subnet_v6={}", env("LAB_POD_SUBNET_V6")),
        ]);
        let mut world = World::whole(&lab);
        let ips = &world.member("xa").ips;
        assert!(
            ips.len() == 2 && ips[0].starts_with("10.244.") && ips[1].starts_with("fd00:244:"),
            "{ips:?}"
        );
        tables::sample(&world);

        let spec = ingress(pods("a"), json!([{"from": [{"namespaceSelector": world.namespaces(&["y"])}]}]));
        let policy =
            world.case("a namespace as the peer", spec, |from, to, _| to != "xa" || from.starts_with('y'));
        assert_eq!(policy.rules().len(), 2, "one for each family: {:?}", policy.rules());

        let calls = lab.neutron().record();
        world.start("yc");
        world.shows("that the new peer is admitted", |from, to, _| to != "xa" || from.starts_with('y'));
        let wrote = |kind: &str| calls().iter().any(|call| call.is_write() && call.path.contains(kind));
        assert!(wrote("address-groups") && !wrote("security-group-rules"), "{:?}", calls());
    }
}
