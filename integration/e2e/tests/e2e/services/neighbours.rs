//! What other controllers and Kubernetes' conformance tests expect of a Service.

use kuryr_integration::{
    Json, Lab,
    command::kubectl,
    kube, neutron,
    service::sweep,
    wait::{eventually, such_that},
};
use serde_json::json;

#[test]
#[ignore = "needs the lab"]
fn services_are_gone_when_their_deletion_returns_and_their_load_balancers_follow() {
    let lab = Lab::shared();
    let services = ["a", "b", "c"].map(|name| lab.service(name).create());
    services.iter().for_each(|it| drop(it.converges(&["TCP:80"])));
    services[..2].iter().for_each(|it| it.change_metadata(json!({"labels": {"doomed": "true"}})));
    let all = format!("/api/v1/namespaces/{}/services", lab.namespace);
    kube::delete(&format!("{all}?labelSelector=doomed"));
    assert_eq!(Vec::from_iter(kube::list(&all).iter().map(kube::name)), ["c"]);

    let heir = lab.service("heir").with("clusterIP", json!(services[0].ip)).create();
    services[..2].iter().for_each(|it| it.remove());
    heir.converges(&["TCP:80"]);
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn another_controller_s_address_gets_an_event_and_no_write_until_it_is_cleared() {
        let lab = Lab::shared();
        let write = |name: &str, ingress| {
            let status = json!({"status": {"loadBalancer": {"ingress": ingress}}});
            let line = format!(
                "patch service {name} -n {} --subresource status --type merge --field-manager other -p",
                lab.namespace
            );
            kubectl(&line).arg(status).run()
        };
        let [first, second] = ["first", "second"].map(|name| lab.service(name).public().create());
        write("second", json!([{"ip": "192.0.2.8"}]));
        let ours = first.await_published();
        write("first", json!([{"ip": "192.0.2.7"}]));
        for service in [&first, &second] {
            service.warns("KuryrLoadBalancerContested", &["\"other\"", "serves = class"]);
            service.converges(&["TCP:80"]);
        }
        eventually("lb has looked again", sweep);
        assert_eq!([&first, &second].map(|it| it.published().unwrap()), ["192.0.2.7", "192.0.2.8"]);
        assert!(neutron::floating_ips().iter().all(|ip| !ip["description"].text().contains(&second.uid)));

        write("first", json!(null));
        eventually("it shows the floating IP that it kept", || {
            such_that(first.published(), |it| it.as_ref() == Some(&ours))
        });
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_service_with_a_hundred_ports_is_told_that_it_waits_and_can_be_deleted_meanwhile() {
        let lab = Lab::exclusive();
        let ports = (1..=100).map(|port| json!({"name": format!("p{port}"), "port": port}));
        let wide = lab.service("wide").with("ports", ports.collect()).create();
        wide.warns("KuryrWaitingForCloud", &[]);
        wide.delete();
        kuryr_integration::wait::within(600, "its load balancer is gone", || {
            such_that(wide.balancers(), Vec::is_empty)
        });
    }
}
