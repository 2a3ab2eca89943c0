//! A few pods, and the truth table of who reaches whom.
//!
//! A pod's name is two letters: `yb` is in the namespace `y`, and has the label `pod=b`. The pods `b` are on
//! one node, and the others on the other; in `y` the nodes are swapped.

use std::{collections::BTreeMap, net::TcpListener, sync::LazyLock, thread};

use kuryr_integration::{
    Lab,
    client::Client,
    command::Process,
    env,
    namespace::Namespace,
    node::{NODE1, NODE2},
    packets::Port,
    pod::{Pod, PodSpec},
    policy::Policy,
    wait::{Seen, check, eventually},
};
use serde_json::{Value, json};

use super::specs::expression;

/// Named `web` in all pods but `b`.
pub const TCP_1: Port = Port::Tcp(7001);
/// Named `web` in the pods `b`.
pub const TCP_2: Port = Port::Tcp(7002);
/// Named `echo`.
pub const UDP_1: Port = Port::Udp(7001);

/// The one destination in a table that is no pod: a TCP port of the control host.
pub const OUTSIDE: &str = "outside";

static OUTSIDE_PORT: LazyLock<u16> = LazyLock::new(|| {
    let listener = TcpListener::bind((env("CONTROL").as_str(), 0)).expect("a free port");
    let port = listener.local_addr().expect("a bound socket").port();
    thread::spawn(move || listener.incoming().for_each(drop));
    port
});

pub fn pod_spec(namespace: &Namespace, name: &str) -> PodSpec {
    let is_b = name.ends_with('b');
    let node = if is_b == name.starts_with('y') { NODE1 } else { NODE2 };
    let web = if is_b { 7002 } else { 7001 };
    let ports = json!([{"name": "web", "containerPort": web}, {"name": "echo", "containerPort": 7001, "protocol": "UDP"}]);
    namespace.pod(name).on(node).backend().labelled("pod", &name[1..]).with_container("ports", ports)
}

pub struct Member {
    pub pod: Pod,
    pub client: Client,
    pub ips: Vec<String>,
    servers: Vec<Process>,
}

pub struct World {
    namespaces: BTreeMap<String, Namespace>,
    members: BTreeMap<String, Member>,
    ports: Vec<Port>,
}

impl World {
    /// Starts the pods, and waits until they run. The namespace `x` is the test's own.
    pub fn of(lab: &Lab, names: &[&str]) -> Self {
        let mut namespaces = BTreeMap::new();
        let mut pods = Vec::new();
        for name in names {
            let letter = &name[..1];
            let namespace = namespaces.entry(letter.to_owned()).or_insert_with(|| {
                let namespace = if letter == "x" { lab.home() } else { lab.add_namespace(&[]) };
                // The key is this test's alone, so that its selectors match no other test's namespaces.
                namespace.label(&lab.namespace, Some(letter));
                namespace
            });
            pods.push(pod_spec(namespace, name).create());
        }
        let mut world = Self { namespaces, members: BTreeMap::new(), ports: vec![TCP_1, TCP_2, UDP_1] };
        for pod in pods {
            world.join(pod);
        }
        world
    }

    /// Gives the table two ports of each protocol, for the pods that it has now.
    pub fn with_all_protocols(mut self) -> Self {
        for Member { client, servers, .. } in self.members.values_mut() {
            servers.extend([client.echo(7002), client.answer_sctp()]);
        }
        self.ports.extend([Port::Udp(7002), Port::Sctp(7001), Port::Sctp(7002)]);
        self
    }

    pub fn whole(lab: &Lab) -> Self {
        Self::of(lab, &["xa", "ya", "za", "xb", "yb", "zb"])
    }

    /// Waits until the pod runs, and adds it to the table.
    pub fn join(&mut self, pod: Pod) {
        let (client, ips) = (Client::inside(&pod), pod.ips());
        let servers = vec![client.echo(7001)];
        self.members.insert(pod.name.clone(), Member { pod, client, ips, servers });
    }

    pub fn start(&mut self, name: &str) {
        let pod = pod_spec(self.namespace(&name[..1]), name).create();
        self.join(pod);
    }

    /// Takes the pod out of the table, and leaves it running.
    pub fn leave(&mut self, name: &str) -> Pod {
        self.members.remove(name).expect("a member").pod
    }

    pub fn member(&self, name: &str) -> &Member {
        &self.members[name]
    }

    pub fn pod(&self, name: &str) -> &Pod {
        &self.member(name).pod
    }

    pub fn client(&self, name: &str) -> &Client {
        &self.member(name).client
    }

    pub fn ip(&self, name: &str) -> &str {
        &self.member(name).ips[0]
    }

    pub fn namespace(&self, letter: &str) -> &Namespace {
        &self.namespaces[letter]
    }

    /// A selector of these namespaces.
    pub fn namespaces(&self, letters: &[&str]) -> Value {
        expression(&self.namespace("x").name, "In", letters)
    }

    /// Makes this the spec of the policy `case` in `x`, and waits for the table. It should differ from the one
    /// before, or it proves nothing.
    #[track_caller]
    pub fn case(&self, what: &str, spec: Value, allows: impl Fn(&str, &str, Port) -> bool + Sync) -> Policy {
        let policy = self.namespace("x").enforce("case", spec);
        self.shows(what, allows);
        policy
    }

    /// Waits until just those connections work that `allows(from, to, port)`.
    #[track_caller]
    pub fn shows(&self, what: &str, allows: impl Fn(&str, &str, Port) -> bool + Sync) {
        // Twice in a row, since a slow answer looks like a closed port.
        eventually(&format!("the table shows {what}"), || {
            self.matches(&allows).and_then(|()| self.matches(&allows))
        });
    }

    #[track_caller]
    pub fn is_open(&self) {
        self.shows("that all is open", |_, _, _| true);
    }

    fn matches(&self, allows: &(impl Fn(&str, &str, Port) -> bool + Sync)) -> Seen {
        let rows: Seen<Vec<Vec<String>>> = thread::scope(|scope| {
            let probes: Vec<_> =
                self.members.keys().map(|from| scope.spawn(move || self.wrong_cells(from, allows))).collect();
            probes.into_iter().map(|probe| probe.join().expect("a row")).collect()
        });
        let wrong = rows?.concat();
        check(wrong.is_empty(), wrong)
    }

    fn wrong_cells(&self, from: &str, allows: &impl Fn(&str, &str, Port) -> bool) -> Seen<Vec<String>> {
        let control = env("CONTROL");
        let mut cells = vec![(OUTSIDE, control.as_str(), Port::Tcp(*OUTSIDE_PORT))];
        for (to, member) in self.members.iter().filter(|(to, _)| to.as_str() != from) {
            for ip in &member.ips {
                cells.extend(self.ports.iter().map(|port| (to.as_str(), ip.as_str(), *port)));
            }
        }
        let answered = self.client(from).probe(cells.iter().map(|&(_, ip, port)| (ip, port)))?;
        assert_eq!(answered.len(), cells.len(), "the verdicts from {from}");
        let mut wrong = Vec::new();
        for ((to, ip, port), open) in cells.into_iter().zip(answered) {
            if open != allows(from, to, port) {
                wrong.push(format!(
                    "{from} to {to} ({ip}) {port:?} is {}",
                    if open { "open" } else { "closed" }
                ));
            }
        }
        Ok(wrong)
    }
}
