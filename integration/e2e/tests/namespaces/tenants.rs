//! A namespace's project owns what is made for it.

use kuryr_integration::{
    Json, Lab,
    annotation::{EGRESS_BANDWIDTH, FLOATING_IP, FLOATING_IP_ADDRESS},
    client::Client,
    env, neutron,
    node::{NODE1, NODE2},
    pod::HTTP_PORT,
    wait::{eventually, such_that},
};

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn two_projects_own_their_networks_ports_balancers_and_floating_ips_on_the_shared_router() {
        let lab = Lab::shared();
        let [a, b] = lab.tenants();
        let sides = [(a, "a", NODE1), (b, "b", NODE2)].map(|(tenant, name, node)| {
            let namespace = tenant.namespace();
            let service = lab.service("web").within(&namespace).public().create();
            let pod = namespace.pod(name).on(node).backend().declaring(&[HTTP_PORT]);
            let pod = pod.annotated(FLOATING_IP, "auto").annotated(EGRESS_BANDWIDTH, "1G").create();
            (tenant, namespace, service, pod)
        });

        for (tenant, namespace, service, pod) in &sides {
            pod.serves();
            let (of_pod, of_service) = (pod.annotation(FLOATING_IP_ADDRESS), service.await_published());
            Client::outside().reaches(&of_pod, HTTP_PORT, &[&pod.name]);
            Client::outside().reaches(&of_service, 80, &[&format!("{}:7001", pod.name)]);

            namespace.has_pieces([1, 1, 1]).unwrap();
            let subnet = namespace.made("subnet").remove(0);
            assert!(subnet["subnetpool_id"] == env("LAB_SUBNET_POOL"), "{subnet}");
            tenant.owns(&subnet);
            tenant.owns(&namespace.made("network")[0]);
            let port = eventually("the pod's port has a QoS policy", || {
                such_that(neutron::get("port", &pod.port().id), |port| port["qos_policy_id"].is_string())
            });
            tenant.owns(&port);
            tenant.owns(&neutron::qos_policy(port["qos_policy_id"].text()).expect("the port's policy"));
            for port in neutron::pod_ports_beside(&subnet) {
                tenant.owns(&port);
            }
            tenant.owns(&eventually("there is one load balancer", || {
                such_that(service.balancers(), |found| found.len() == 1).map(|mut found| found.remove(0))
            }));
            for address in [of_pod, of_service] {
                tenant.owns(&neutron::list("floatingip", &format!("floating_ip_address={address}"))[0]);
            }
        }

        let [(.., pod_a), (_, _, service_b, pod_b)] = &sides;
        pod_a.reaches(pod_b);
        Client::inside(pod_a).reaches(&service_b.ip, 80, &["b:7001"]);
        // Together, so that the two load balancers go side by side.
        for (_, _, service, _) in &sides {
            service.delete();
        }
    }
}
