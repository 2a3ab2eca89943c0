//! Kuryr's account can use anything in the cloud. A namespace cannot.

use kuryr_integration::{
    Json, Lab,
    annotation::{ATTACHMENTS, FLOATING_IP, NETWORK, SECURITY_GROUPS},
    env, kube,
    namespace::Namespace,
    neutron,
    node::{NODE1, NODE2},
    wait::{check, eventually},
    workload,
};
use serde_json::{Value, json};

const NOT_ALLOWED: &str = "KuryrNotAllowed";
/// Either is true of a pod whose KuryrNetwork is refused.
const NETWORK_REFUSED: [&str; 2] = [NOT_ALLOWED, "KuryrNetworkUnavailable"];

/// Asks for each subnet through a KuryrNetwork and through an attachment, both under the given name.
#[track_caller]
fn cannot_use(namespace: &Namespace, subnets: &[(&str, Value)]) {
    let attempts: Vec<_> = subnets
        .iter()
        .map(|(name, subnet)| {
            let network = namespace.add_network(name, json!({"existingSubnets": [subnet["id"]]}));
            namespace.define_attachment(name, subnet["id"].as_str());
            (network, namespace.pod(name).on(NODE1).annotated(ATTACHMENTS, name).create(), subnet)
        })
        .collect();
    for (network, pod, subnet) in attempts {
        network.is_refused();
        pod.is_held_back(&[NOT_ALLOWED], subnet["id"].text());
        let ports = neutron::pod_ports_beside(subnet);
        assert!(ports.is_empty(), "{} has got {ports:?}", network.name);
    }
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_tenant_gets_no_subnet_group_or_floating_ip_of_another() {
        let lab = Lab::shared();
        let [ours, theirs] = lab.tenants();
        let namespace = ours.namespace();
        let bystander = namespace.start("bystander", NODE2);
        let (group, floating_ip) = (theirs.group(7001), theirs.floating_ip());
        let asking =
            |name: &str, key: &str, value: &str| namespace.pod(name).on(NODE1).annotated(key, value).create();
        let groups = ["id", "name"].map(|field| (asking(field, SECURITY_GROUPS, group[field].text()), field));
        let floating = asking("floating", FLOATING_IP, floating_ip["floating_ip_address"].text());

        let nothing = "00000000-0000-4000-8000-000000000000";
        let absent = json!({"id": nothing, "network_id": nothing});
        cannot_use(&namespace, &[("theirs", theirs.subnet("10.201.4")), ("absent", absent)]);
        asking("choosy", NETWORK, "theirs").is_held_back(&NETWORK_REFUSED, "");

        for (pod, field) in groups {
            pod.is_held_back(&[NOT_ALLOWED], group[field].text());
        }
        floating.event(NOT_ALLOWED);
        let untouched = neutron::get("floatingip", floating_ip["id"].text());
        assert!(untouched["port_id"].is_null(), "{untouched}");

        // A live pod keeps what it has.
        bystander.serves();
        bystander.annotate(SECURITY_GROUPS, group["id"].as_str());
        bystander.event(NOT_ALLOWED);
        let port = neutron::get("port", &bystander.port().id);
        assert_eq!(port["security_groups"], json!([env("LAB_POD_SECURITY_GROUP")]));
        bystander.serves();
    }

    #[test]
    #[ignore = "needs the lab"]
    fn ownership_opens_neither_the_clusters_subnets_nor_a_way_round_a_network_policy() {
        let lab = Lab::shared();
        let (namespace, owner) = (lab.home(), lab.operator());
        let policies = format!("/apis/networking.k8s.io/v1/namespaces/{}/networkpolicies", namespace.name);
        let spec = json!({"podSelector": {"matchLabels": {"selected": "true"}}, "policyTypes": ["Ingress"]});
        kube::create(&policies, &json!({"metadata": {"name": "closed"}, "spec": spec}));
        let neighbour = lab.add_namespace(&[]);
        let of_neighbour = neighbour.add_network(&neighbour.name, json!({}));
        let group = owner.group(7001);
        let grouped =
            |name: &str| namespace.pod(name).on(NODE2).annotated(SECURITY_GROUPS, group["id"].text());
        let (selected, unselected) = (grouped("selected").backend().create(), grouped("unselected").create());

        let public = neutron::list("subnet", &format!("network_id={}", env("LAB_PUBLIC_NET"))).remove(0);
        let subnets = [
            ("nodes", neutron::get("subnet", &env("LAB_NODE_SUBNET"))),
            ("services", neutron::get("subnet", &env("LAB_SERVICE_SUBNET"))),
            ("public", public),
            ("in-service-range", owner.subnet("10.96.5")),
            ("around-node-addresses", owner.subnet("192.168.77")),
            ("neighbour", neutron::get("subnet", &of_neighbour.await_routed())),
        ];
        cannot_use(&namespace, &subnets);

        selected.is_held_back(&[NOT_ALLOWED], "NetworkPolicy");
        namespace.first_network().hosts(&unselected);
        kube::delete(&format!("{policies}/closed"));
        let ip = selected.ip();
        eventually("the pod answers once no policy selects it", || NODE1.fetch(&ip, 7001));
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_forged_status_neither_opens_nor_deletes_another_tenants_subnet() {
        let lab = Lab::shared();
        let [ours, theirs] = lab.tenants();
        let namespace = ours.namespace();
        let network = namespace.add_network(&namespace.name, json!({}));
        let target = theirs.subnet("10.201.5");
        let genuine = network.await_routed();

        let forgery = json!({
            "spec": {"projectId": theirs.project},
            "status": {"netId": target["network_id"], "subnetId": target["id"], "subnetCIDR": target["cidr"]},
        });
        let forge = || {
            // The first takes only the spec, and the second only the status.
            kube::patch(&network.path(), &forgery);
            kube::patch(&format!("{}/status", network.path()), &forgery);
        };
        forge();
        let pod = namespace.start("forger", NODE1);

        // Kuryr may put the status right, or refuse the pod.
        let events = format!("/api/v1/events?fieldSelector=involvedObject.uid={}", pod.uid);
        eventually("the pod is on its namespace's own subnet, or refused", || {
            let (ports, events) = (pod.held_ports(), kube::list(&events));
            let refused = events.iter().any(|event| NETWORK_REFUSED.contains(&event["reason"].text()));
            check(refused || ports.iter().any(|port| port.is_on(&genuine)), (&ports, &events))
        });
        workload::sweep().unwrap();
        let ports = neutron::ports(&format!("fixed_ips=subnet_id%3D{}", target["id"].text()));
        assert!(ports.is_empty(), "the other tenant's subnet has got {ports:?}");
        for port in neutron::pod_ports_beside(&neutron::get("subnet", &genuine)) {
            ours.owns(&port);
        }

        forge();
        namespace.delete();
        namespace.await_removed_whole();
        assert_eq!(neutron::get("subnet", target["id"].text())["cidr"], target["cidr"]);
    }
}
