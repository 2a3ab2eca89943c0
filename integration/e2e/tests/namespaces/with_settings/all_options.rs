//! `create_in_advance`, `router_per_project`, `max_networks` and the `[tenants]` lists, in one deployment.

use kuryr_integration::{
    Json, Lab,
    annotation::{FLOATING_IP, NETWORK, SECURITY_GROUPS},
    client::Client,
    command::cmd,
    env,
    kube::{self, KURYR},
    namespace::Namespace,
    network::Network,
    neutron,
    node::{NODE1, NODE2},
    pod::Pod,
    wait::{eventually, such_that},
    workload,
};
use serde_json::{Value, json};

const ECHO_PORT: u16 = 19998;

/// The cluster's own namespaces get networks too. They can go only once the option is off.
fn defer_removal_of_new_networks(lab: &Lab) {
    let all = || kube::list(&format!("{KURYR}/kuryrnetworks"));
    let before: Vec<_> = all().iter().map(|network| kube::uid(network).to_owned()).collect();
    lab.defer(move || {
        for network in all().iter().filter(|network| !before.iter().any(|uid| uid == kube::uid(network))) {
            Network::from(network).delete();
        }
    });
    lab.defer_standard_deployment();
}

fn routers_of(project: &str) -> Vec<Value> {
    neutron::list("router", &format!("name=kuryr/{project}"))
}

/// The address from which the control host sees the pod connect.
fn outside_address(pod: &Pod) -> String {
    let control = env("CONTROL");
    let _echo = cmd(&format!("socat TCP4-LISTEN:{ECHO_PORT},bind={control},reuseaddr,fork"))
        .arg("SYSTEM:printenv SOCAT_PEERADDR")
        .spawn();
    let ask =
        Client::inside(pod).cmd(&format!("socat -T 2 -u TCP4:{control}:{ECHO_PORT},connect-timeout=2 -"));
    eventually("the pod reaches the outside", || such_that(ask.attempt()?, |address| !address.is_empty()))
}

/// Leaves the namespace's first network, which has no pod yet, with one address.
fn shrink(namespace: &Namespace) {
    let network = namespace.first_network();
    let subnet = network.await_routed();
    let taken = neutron::ports(&format!("network_id={}", network.status("netId")));
    let is_free = |ip: &String| taken.iter().all(|port| port["fixed_ips"][0]["ip_address"] != *ip);
    let only = (100..110).map(|offset| network.address(offset)).find(is_free).expect("a free address");
    neutron::update("subnet", &subnet, json!({"allocation_pools": [{"start": only, "end": only}]}));
    workload::sweep().unwrap();
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn networks_come_in_advance_behind_project_routers_within_the_operators_limits() {
        let lab = Lab::exclusive();
        let [ours, theirs] = lab.tenants();
        let (subnet, group, floating_ip) =
            (theirs.subnet("10.201.6"), theirs.group(7001), theirs.floating_ip());
        let floating_address = floating_ip["floating_ip_address"].text();
        lab.operator().route(&subnet);
        defer_removal_of_new_networks(&lab);
        lab.deploy(&[
            "namespace_subnet.create_in_advance=true",
            "namespace_subnet.router_per_project=true",
            "namespace_subnet.max_networks=1",
            &format!("tenants.allowed_subnets={}", subnet["id"].text()),
            &format!("tenants.allowed_security_groups={}", group["id"].text()),
            &format!("tenants.allowed_floating_ips={floating_address}"),
        ]);
        let (home, namespace) = (lab.home(), ours.namespace());

        // Neither has a pod.
        shrink(&home);
        namespace.first_network().await_routed();
        namespace.has_pieces([1, 1, 1]).unwrap();
        let router = such_that(routers_of(&ours.project), |routers| routers.len() == 1).unwrap().remove(0);
        ours.owns(&router);

        let web = lab.service("web").create();
        let (server, client) = (home.pod("a").on(NODE1).backend().create(), namespace.start("client", NODE2));
        let opened = namespace.add_network("opened", json!({"existingSubnets": [subnet["id"]]}));
        let guest = namespace.pod("guest").on(NODE1).backend().annotated(NETWORK, "opened");
        let guest = guest
            .annotated(SECURITY_GROUPS, group["id"].text())
            .annotated(FLOATING_IP, floating_address)
            .create();

        namespace.first_network().hosts(&client);
        client.serves();
        client.reaches(&server);
        server.reaches(&client);
        Client::inside(&client).reaches(&web.ip, 80, &["a:7001"]);
        let gateway = &router["external_gateway_info"]["external_fixed_ips"][0];
        assert_eq!(outside_address(&client), gateway["ip_address"].text(), "the router is {router}");

        opened.hosts(&guest);
        Client::outside().reaches(floating_address, 7001, &["guest:7001"]);
        assert_eq!(neutron::get("port", &guest.port().id)["security_groups"], json!([group["id"]]));

        home.start("surplus", NODE1).is_held_back(&["SubnetExhausted"], "");
        assert_eq!(home.network_names(), [home.name.as_str()]);

        namespace.delete();
        namespace.await_removed_whole();
        eventually("the project's router is gone", || such_that(routers_of(&ours.project), Vec::is_empty));
        assert_eq!(
            routers_of(&lab.operator().project).len(),
            1,
            "the routers of a project that has networks"
        );
        server.serves();
    }
}
