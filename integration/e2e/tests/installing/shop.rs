//! A workload that the original serves, and that must notice nothing.

use std::collections::BTreeSet;

use kuryr_integration::{
    Json,
    client::Client,
    command::cmd,
    kube::{self, KURYR},
    namespace::Namespace,
    neutron,
    node::{NODE1, Node},
    octavia::{self, Tree},
    packets::{Connections, Drops, Port},
    pod::{self, HTTP_PORT, Pod},
    service::Service,
    wait::{Seen, check, such_that, within},
};
use serde_json::{Value, json};

use crate::SLOW;

pub const ECHO_PORT: u16 = 9000;

pub struct Shop {
    pub namespace: Namespace,
    pub server: Pod,
    /// Its policies allow no egress. The original's group for its ingress policy allows all.
    pub jailed: Pod,
    /// No policy selects it, and none admits it.
    pub stranger: Pod,
    pub web: Service,
    floating_ip: String,
    /// Each holds a connection open, and makes new ones.
    traffic: Vec<Connections>,
    drops: Drops,
    identities: Value,
}

#[track_caller]
pub fn await_running(pod: &Pod) -> String {
    within(SLOW, &format!("{} is ready", pod.name), || such_that(pod.object(), kube::is_ready));
    pod.ip()
}

pub fn port_of(pod: &Pod) -> String {
    pod::vif(&pod.active_record())["id"].text().to_owned()
}

/// The original writes a policy's rules before a new peer has its address, and not again until this changes.
fn prod_the_original(namespace: &Namespace) {
    let path = format!("/apis/networking.k8s.io/v1/namespaces/{}/networkpolicies/server", namespace.name);
    let metadata = &kube::get(&path)["metadata"];
    if !metadata["finalizers"].items().is_empty() {
        let counter = json!({"openstack.org/kuryr-counter": metadata["resourceVersion"]});
        kube::patch(&path, &json!({"metadata": {"annotations": counter}}));
    }
}

impl Shop {
    /// Installs the original with these further options of `/lab/peer`.
    pub fn open(options: &str, [near, far]: [Node; 2]) -> Self {
        cmd("/lab/peer kuryr pool policy pods").words(options).run();
        let namespace = Namespace::lasting();
        let policy = |name, pod: &str, kind: &str, rules: Value| {
            let spec = json!({"podSelector": {"matchLabels": {"pod": pod}}, "policyTypes": [kind], kind.to_lowercase(): rules});
            namespace.set_policy(name, spec);
        };
        let hosts =
            [NODE1.cloud_address, "192.168.77.1"].map(|ip| json!({"ipBlock": {"cidr": format!("{ip}/32")}}));
        let from = json!([{"podSelector": {"matchLabels": {"pod": "client"}}}, hosts[0], hosts[1]]);
        policy(
            "server",
            "server",
            "Ingress",
            json!([{"from": from, "ports": [{"port": 7001}, {"port": ECHO_PORT}]}]),
        );
        policy("no-way-in", "jailed", "Ingress", json!([]));
        policy("no-way-out", "jailed", "Egress", json!([]));
        let start = |name, node| namespace.pod(name).labelled("pod", name).on(node).create();
        let echo = format!("nc -ll -p {ECHO_PORT} -e cat");
        let server = namespace
            .pod("server")
            .backend()
            .labelled("pod", "server")
            .beginning_with(&echo)
            .on(near)
            .create();
        let (client, jailed, stranger) =
            (start("client", near), start("jailed", near), start("stranger", far));
        let ports =
            json!([{"name": "web", "port": 80, "targetPort": 7001}, {"name": "echo", "port": ECHO_PORT}]);
        let web = namespace.service("web").public().with("ports", ports).create();
        let [server_ip, ..] = [&server, &client, &jailed, &stranger].map(await_running);
        let floating_ip =
            within(SLOW, "the Service is published", || web.published().ok_or("not yet".into()));

        prod_the_original(&namespace);

        // A guest can stall for longer than a new connection may take, so there the host is the client.
        let inside = if near.is_guest() { Client::on(NODE1) } else { Client::inside(&client) };
        let routes =
            [(&inside, &server_ip, 7001), (&inside, &web.ip, 80), (&Client::outside(), &floating_ip, 80)];
        let mut traffic = Vec::new();
        for (client, ip, port) in routes {
            within(SLOW, &format!("{ip} answers"), || {
                client.fetch(ip, port)?;
                such_that(client.probe([(&**ip, Port::Tcp(ECHO_PORT))])?, |open| open[0])
            });
            traffic.push(client.keep_talking(ip, ECHO_PORT));
            traffic.extend((!near.is_guest()).then(|| client.keep_connecting(ip, port)));
        }
        let drops = Drops::watch([&server, &client].map(Client::inside).iter().map(|pod| (pod, "eth0")));
        let mut shop = Self {
            namespace,
            server,
            jailed,
            stranger,
            web,
            floating_ip,
            traffic,
            drops,
            identities: json!(null),
        };
        shop.identities = within(SLOW, "the original is at rest", || shop.identities());
        shop
    }

    pub fn balancer(&self) -> Seen<Tree> {
        let named = octavia::balancers(&format!("name={}", self.web.key()));
        Tree::active(such_that(named, |found| found.len() == 1)?[0]["id"].text())
    }

    /// All that must be neither restarted nor made anew.
    fn identities(&self) -> Seen<Value> {
        let pods = [&self.server, &self.jailed, &self.stranger].map(|pod| {
            let (status, ip) = (&pod.object()["status"], pod.ip());
            let port = neutron::port_ids(&format!("fixed_ips=ip_address={ip}"));
            json!([ip, status["containerStatuses"][0]["containerID"], port])
        });
        let floating = neutron::list("floatingip", &format!("floating_ip_address={}", self.floating_ip));
        let network = kube::get(&format!("{KURYR}/namespaces/{0}/kuryrnetworks/{0}", self.namespace.name));
        let balancer = such_that(self.balancer()?, |tree| tree.members().count() == 2)?;
        let parts = BTreeSet::from_iter(balancer.ids());
        Ok(json!([pods, parts, floating[0]["id"], self.web.published(), network["status"]["netId"]]))
    }

    #[track_caller]
    pub fn noticed_nothing(&self, during: &str) {
        let lost = Vec::from_iter(self.traffic.iter().flat_map(Connections::losses));
        self.drops.explain(lost.len(), 0, self.server.overflows(), &format!("{during}: {lost:?}"));
        let now = within(SLOW, "the load balancer is at rest", || self.identities());
        assert_eq!(now, self.identities, "after {during}");
        Client::inside(&self.stranger).is_shut_out(&self.server.ip(), 7001).unwrap();
        println!("nothing was disturbed during {during}; the server or its link has dropped {lost:?}");
    }

    pub fn jail_leaks(&self) -> Seen {
        Client::inside(&self.jailed).fetch(&self.stranger.ip(), HTTP_PORT).map(drop)
    }

    /// The ports on the namespace's network that are, or can become, a pod's.
    pub fn ports(&self) -> Vec<Value> {
        let network = &neutron::get("port", &port_of(&self.server))["network_id"];
        let mut ports = neutron::ports(&format!("network_id={}", network.text()));
        ports.retain(|port| ["compute:kuryr", "trunk:subport"].contains(&port["device_owner"].text()));
        ports
    }

    /// A new pod starts on the node, serves, is admitted by its label, and goes cleanly.
    #[track_caller]
    pub fn starts_and_stops_a_pod(&self, name: &str, node: Node) {
        let pod = self.namespace.pod(name).labelled("pod", "client").on(node).create();
        let ip = await_running(&pod);
        let inside = Client::inside(&pod);
        prod_the_original(&self.namespace);
        within(SLOW, &format!("{name} reaches the Service"), || inside.fetch(&self.web.ip, 80));
        NODE1.reaches(&ip, name);
        pod.delete();
        within(SLOW, &format!("{name} has gone"), || {
            check(pod.object().is_null() && pod.record().is_null(), name)
        });
    }
}
