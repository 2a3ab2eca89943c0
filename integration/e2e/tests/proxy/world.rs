//! What these tests share: a namespace, servers that name their callers, and clients that say what they saw.

use std::{collections::BTreeSet, ops::Deref};

use kuryr_integration::{
    Lab,
    client::Client,
    command::{Cmd, Process, kubectl},
    node::{Node, await_forwarding, workers_route_ipv6},
    pod::{Pod, PodSpec},
    service::{Service, ServiceSpec},
    wait::{Seen, check, eventually, such_that, within},
};
use serde_json::{Value, json};

pub const PROTOCOLS: [&str; 2] = ["tcp", "udp"];
/// Of every [`Server`], for both protocols.
pub const PORT: u16 = 7009;

pub struct World {
    lab: Lab,
    pub is_policed: bool,
}

impl Deref for World {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.lab
    }
}

pub fn families() -> &'static [&'static str] {
    if workers_route_ipv6() { &["IPv4", "IPv6"] } else { &["IPv4"] }
}

pub fn block(ip: &str) -> Value {
    json!({"ipBlock": {"cidr": format!("{ip}/{}", if ip.contains(':') { 128 } else { 32 })}})
}

/// Waits until the node has one in each family.
pub fn forwarding_addresses(node: Node) -> Vec<String> {
    await_forwarding(node.name, families().len())
}

impl World {
    pub fn shared(is_policed: bool) -> Self {
        Self::new(Lab::shared(), is_policed)
    }

    pub fn new(lab: Lab, is_policed: bool) -> Self {
        let world = Self { lab, is_policed };
        world.admit(&[]);
        world
    }

    /// Under policy, its pods talk with each other, and with these peers besides.
    pub fn admit(&self, more: &[Value]) {
        if self.is_policed {
            let peers = [&[json!({"podSelector": {}})], more].concat();
            let spec = json!({"podSelector": {}, "ingress": [{"from": peers}], "egress": [{"to": peers}]});
            self.home().enforce("own", spec);
        }
    }

    /// From port 80 to the servers, for TCP and UDP in each family. Both get the same node port.
    pub fn service(&self, name: &str) -> ServiceSpec<'_> {
        let service = self.lab.service(name).families(families()).annotated("load-balancer", "false");
        service.with("ports", ports(json!(PORT)))
    }

    pub fn server(&self, name: &str, node: Node) -> Server {
        Server::start(self.pod(name).on(node))
    }

    pub fn client(&self, name: &str, node: Node) -> (Client, Vec<String>) {
        let pod = self.start(name, node);
        (Client::inside(&pod), pod.ips())
    }

    /// Writes the slices of a Service that has no selector. An endpoint is an address and its other fields.
    pub fn set_endpoints(&self, service: &Service, port: u16, endpoints: &[(&str, Value)]) {
        for family in families() {
            let alike = endpoints.iter().filter(|(ip, _)| ip.contains(':') == (*family == "IPv6"));
            let endpoint = |(ip, rest): &(&str, Value)| {
                let mut endpoint = rest.clone();
                endpoint["addresses"] = json!([ip]);
                endpoint
            };
            let name = format!("{}-{}", service.name, family.to_lowercase());
            let slice = json!({
                "apiVersion": "discovery.k8s.io/v1",
                "kind": "EndpointSlice",
                "metadata": {"name": name, "labels": {"kubernetes.io/service-name": service.name}},
                "addressType": family,
                "ports": PROTOCOLS.map(|it| json!({"name": it, "protocol": it.to_uppercase(), "port": port})),
                "endpoints": Value::from_iter(alike.map(endpoint)),
            });
            kubectl("apply -f - -n").arg(&service.namespace).input(slice).run();
        }
    }
}

pub fn ports(target: Value) -> Value {
    json!(
        PROTOCOLS
            .map(|it| json!({"name": it, "protocol": it.to_uppercase(), "port": 80, "targetPort": target}))
    )
}

/// A pod that Services select. It answers each message with its name and the caller's address.
pub struct Server {
    pub pod: Pod,
    pub inside: Client,
    _process: Process,
}

impl Server {
    pub fn start(spec: PodSpec) -> Self {
        let pod = spec.labelled("selected", "true").create();
        let inside = Client::inside(&pod);
        Self { _process: inside.serve(&pod.name, PORT), pod, inside }
    }
}

pub trait Sockets {
    fn sockets(&self, command: &str) -> Cmd;

    fn serve(&self, name: &str, port: u16) -> Process {
        let process = self.sockets("serve").arg(name).arg(port).spawn();
        process.await_log("listening");
        process
    }

    /// What one new socket gets: `NAME ADDRESS`, `refused` or `silence`. The source port 0 is any.
    fn ask_from(&self, source_port: u16, protocol: &str, ip: &str, port: u16, size: usize) -> String {
        self.sockets(&format!("ask {protocol} {ip} {port} 1 {size} {source_port}")).run()
    }

    fn ask(&self, protocol: &str, ip: &str, port: u16) -> String {
        self.ask_from(0, protocol, ip, port, 1)
    }

    /// As `ask_from`, but again if the lab has lost a packet between its workers.
    #[track_caller]
    fn answer(&self, source_port: u16, protocol: &str, ip: &str, port: u16, size: usize) -> String {
        let ask = || such_that(self.ask_from(source_port, protocol, ip, port, size), |it| it != "silence");
        within(10, &format!("{ip}:{port} answers"), ask)
    }

    /// Succeeds if thirty new sockets of each protocol get just these first words between them.
    fn meets(&self, ip: &str, port: u16, wanted: &[&str]) -> Seen {
        PROTOCOLS.iter().try_for_each(|protocol| {
            let answers = self.sockets(&format!("ask {protocol} {ip} {port} 30 1 0")).attempt()?;
            let met = BTreeSet::from_iter(answers.lines().filter_map(|line| line.split(' ').next()));
            check(met == BTreeSet::from_iter(wanted.iter().copied()), (protocol, ip, port, met))
        })
    }

    #[track_caller]
    fn await_meeting(&self, ips: &[String], port: u16, wanted: &[&str]) {
        for ip in ips {
            eventually(&format!("{ip}:{port} leads to {wanted:?}"), || self.meets(ip, port, wanted));
        }
    }

    /// One socket, which sends twenty messages a second.
    #[track_caller]
    fn hold(&self, protocol: &str, ip: &str, port: u16) -> Held {
        let held = Held(self.sockets(&format!("hold {protocol} {ip} {port}")).spawn());
        held.0.await_log("\n");
        held
    }
}

impl Sockets for Client {
    fn sockets(&self, command: &str) -> Cmd {
        self.cmd("python3 -IS integration/e2e/tests/proxy/sockets.py").words(command)
    }
}

pub struct Held(Process);

impl Held {
    /// Each exchange's time, and the first word of its outcome.
    pub fn history(&self) -> Vec<(f64, String)> {
        let entry = |line: &str| {
            let mut words = line.split(' ');
            Some((words.next()?.parse().ok()?, words.next()?.to_owned()))
        };
        self.0.log().lines().filter_map(entry).collect()
    }

    /// Waits for some more exchanges, and checks that all so far were answered by that server.
    #[track_caller]
    pub fn assert_unbroken(&self, server: &str) {
        let so_far = self.history().len();
        eventually("the socket goes on", || such_that(self.history().len(), |now| *now >= so_far + 5));
        let others = Vec::from_iter(self.history().into_iter().filter(|(_, word)| word != server));
        assert!(others.is_empty(), "not from {server}: {others:?}");
    }
}
