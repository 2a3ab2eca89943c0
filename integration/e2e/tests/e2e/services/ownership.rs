//! What is not Kuryr's own: others' load balancers, an installer's, and the operator's subnet.

use kuryr_integration::{
    Json, Lab,
    client::Client,
    env, kube, neutron,
    node::NODE1,
    octavia::{self, Tree},
    proxy::Call,
    service::{self, Service},
    wait::{eventually, such_that},
};
use serde_json::json;

const NO_SUCH_SERVICE: &str = "00000000-0000-4000-8000-000000000000";

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn the_sweep_takes_our_orphan_and_touches_no_load_balancer_of_others() {
        let lab = Lab::exclusive();
        lab.backend("a", NODE1);
        let (ours, name) = (kube::cluster_id(), format!("{}/web", lab.namespace));
        // Our ID is a prefix of this one.
        let theirs = format!("cluster={ours}-2 service={NO_SUCH_SERVICE}");
        let foreign =
            [json!({"name": name}), octavia::marked(&name, &theirs)].map(|it| octavia::create(&lab, it));
        let address = neutron::floating_ip(&lab, &format!("kuryr_lb {theirs}"));
        let read = || {
            let balancers = foreign.each_ref().map(|id| octavia::get("loadbalancer", id));
            (balancers, neutron::get("floatingip", address["id"].text()))
        };
        let (before, writes) = (read(), lab.octavia().record_writes());

        let web = lab.service("web").public().create();
        assert_ne!(web.await_published(), address["floating_ip_address"]);
        Client::vm(&lab).reaches(&web.ip, 80, &["a:7001"]);
        web.remove();
        lab.octavia().take_down();
        let orphan = octavia::create(&lab, octavia::marked(&name, &web.mark()));
        lab.octavia().heal();
        service::sweep_until("the orphan is deleted", || octavia::gone(&orphan));

        assert_eq!(read(), before);
        assert!(!writes().iter().any(|call| foreign.iter().any(|id| call.mentions(id))), "{:?}", writes());
    }

    #[test]
    #[ignore = "needs the lab"]
    fn an_installers_load_balancer_for_the_api_server_is_kept_right_and_never_deleted() {
        let lab = Lab::exclusive();
        let (api, ours) = (Service::api_server(), service::await_lb("ovn"));
        lab.defer(|| drop(service::await_lb("ovn")));
        lab.octavia().take_down();
        octavia::delete_balancer(ours.id());
        let stale =
            json!({"address": "10.244.200.1", "protocol_port": 6443, "subnet_id": env("LAB_POD_SUBNET")});
        let pool =
            json!({"name": "api", "protocol": "TCP", "lb_algorithm": "SOURCE_IP_PORT", "members": [stale]});
        let listener = json!({"name": "api", "protocol": "TCP", "protocol_port": 443, "default_pool": pool});
        let id =
            octavia::create(&lab, json!({"name": "api", "vip_address": api.ip, "listeners": [listener]}));
        let writes = lab.octavia().record_writes();

        lab.octavia().heal();

        service::sweep_until("it is adopted, and leads to the API server alone", || {
            such_that(api.record(), |record| record["status"]["loadbalancer"]["id"] == id)?;
            such_that(Tree::active(&id)?, |tree| {
                tree.members().map(|it| it["address"].text()).eq([env("CONTROL")])
            })
        });
        Client::vm(&lab).reaches_api_server();

        // One of Kuryr's own would now be rebuilt.
        octavia::fail("load_balancer", &id);
        service::sweep().unwrap();
        service::sweep_until("lb reports the failure", || {
            such_that(api.summary()?, |summary| !summary["problem"].text().is_empty())
        });
        let deletes = |call: &Call| call.method == "DELETE" && call.mentions(&id);
        assert!(!writes().iter().any(|call| call.creates_balancer() || deletes(call)), "{:?}", writes());
        assert_eq!(octavia::get("loadbalancer", &id)["provisioning_status"], "ERROR");
    }

    #[test]
    #[ignore = "needs the lab"]
    fn each_mistake_in_the_service_subnet_gets_an_event_with_its_fix() {
        let lab = Lab::exclusive();
        service::await_lb("ovn");
        let id = env("LAB_SERVICE_SUBNET");
        let subnet = neutron::get("subnet", &id);
        let right =
            json!({"gateway_ip": subnet["gateway_ip"], "allocation_pools": subnet["allocation_pools"]});
        // The OVN provider loses a load balancer for good if the subnet is back before it has dealt with the removal.
        let vm = Client::vm(&lab);
        vm.reaches_api_server();
        neutron::route(&id, false);
        eventually("the provider has followed", || such_that(vm.call_api_server(), Result::is_err).map(drop));
        lab.defer(move || {
            let id = env("LAB_SERVICE_SUBNET");
            neutron::update("subnet", &id, right);
            neutron::route(&id, true);
            service::sweep().unwrap();
            vm.reaches_api_server();
        });
        let pools = json!([{"start": "10.96.127.1", "end": "10.96.255.253"}]);
        neutron::update("subnet", &id, json!({"gateway_ip": "10.96.126.1", "allocation_pools": pools}));
        let address = json!([{"ip_address": "10.96.126.2"}]);
        let fields =
            json!({"network_id": subnet["network_id"], "device_owner": "network:dhcp", "fixed_ips": address});
        let dhcp = neutron::create("port", fields);
        lab.defer(move || neutron::delete("port", dhcp["id"].text()));

        service::sweep().unwrap();

        Service::api_server().warns(
            "KuryrServiceNetworkProblem",
            &["gateway", "DHCP", "allocation pool", "openstack subnet set", "openstack router add subnet"],
        );
    }
}
