//! ClusterNetworkPolicy: what the conformance profile of network-policy-api covers, and what must not get past a Deny.
//!
//! The subject is `xa`. Every table has both directions and all three protocols, and the two directions name different
//! peers, so that neither can stand in for the other.

use kuryr_integration::{
    Json, Lab,
    client::Client,
    command::kuryr,
    env, neutron,
    node::{NODE1, NODE2},
    packets::Port,
    pod::HTTP_PORT,
    policy::ClusterPolicy,
    wait::{eventually, such_that},
    web,
};
use serde_json::{Value, json};

use super::{
    first_packet::first_answer,
    specs::{ingress, pods},
    world::{OUTSIDE, TCP_1, TCP_2, UDP_1, World, pod_spec},
};

const TIERS: [&str; 2] = ["Admin", "Baseline"];

struct Cluster<'a> {
    lab: &'a Lab,
    world: World,
}

fn is_first(port: Port) -> bool {
    matches!(port, Port::Tcp(7001) | Port::Udp(7001) | Port::Sctp(7001))
}

/// `peers` stands for `from` and `to`.
fn rule(action: &str, peer: &Value) -> Value {
    json!({"action": action, "peers": [peer]})
}

/// For the first port of each protocol.
fn at_first(mut rule: Value) -> Value {
    let (number, range) = (json!({"number": 7001}), json!({"range": {"start": 6990, "end": 7001}}));
    let ports = [("tcp", &number), ("udp", &range), ("sctp", &number)];
    rule["protocols"] = ports.map(|(protocol, port)| json!({protocol: {"destinationPort": port}})).into();
    rule
}

impl<'a> Cluster<'a> {
    fn new(lab: &'a Lab) -> Self {
        let world = World::of(lab, &["xa", "ya", "za", "xb"]).with_all_protocols();
        world.is_open();
        Self { lab, world }
    }

    fn of(&self, letters: &[&str]) -> Value {
        json!({"namespaces": self.world.namespaces(letters)})
    }

    fn set(&self, name: &str, (tier, priority): (&str, u32), rules: [Vec<Value>; 2]) -> ClusterPolicy {
        let subject =
            json!({"pods": {"namespaceSelector": self.world.namespaces(&["x"]), "podSelector": pods("a")}});
        let mut spec = json!({"tier": tier, "priority": priority, "subject": subject});
        for ((direction, peers), mut rules) in [("ingress", "from"), ("egress", "to")].into_iter().zip(rules)
        {
            rules
                .iter_mut()
                .for_each(|rule| rule[peers] = rule.as_object_mut().unwrap().remove("peers").unwrap());
            spec[direction] = rules.into();
        }
        self.lab.set_cluster_policy(name, spec)
    }

    /// `rules` are given two namespaces: `y` and `z` for ingress, and the other way round for egress.
    fn set_both(
        &self,
        name: &str,
        rank: (&str, u32),
        rules: impl Fn(&Value, &Value) -> Vec<Value>,
    ) -> ClusterPolicy {
        let (y, z) = (self.of(&["y"]), self.of(&["z"]));
        self.set(name, rank, [rules(&y, &z), rules(&z, &y)])
    }

    /// `open` says for a port whether the first and the second of those namespaces are allowed.
    #[track_caller]
    fn shows(&self, what: &str, open: impl Fn(Port) -> [bool; 2] + Sync) {
        self.world.shows(what, |from, to, port| match (from, to) {
            ("ya", "xa") | ("xa", "za") => open(port)[0],
            ("za", "xa") | ("xa", "ya") => open(port)[1],
            _ => true,
        });
    }

    fn order_and_ports(&self, tier: &str) {
        let rules = |a: &Value, b: &Value| {
            vec![rule("Accept", a), rule("Deny", a), rule("Deny", b), rule("Accept", b), rule("Pass", b)]
        };
        let policy = self.set_both("case", (tier, 5), rules);
        self.shows("that the first Accept or Deny wins", |_| [true, false]);
        assert_eq!(policy.condition()["status"], "True");
        self.set_both("case", (tier, 5), |a, b| {
            vec![rule("Pass", b), rule("Deny", b), at_first(rule("Accept", a)), rule("Deny", a)]
        });
        self.shows("a Pass before a Deny, and an Accept at a port", |port| [is_first(port), true]);
        self.set_both("case", (tier, 5), |a, b| {
            vec![at_first(rule("Deny", a)), at_first(rule("Pass", b)), rule("Deny", b)]
        });
        self.shows("a Deny and a Pass at a port", |port| [!is_first(port), is_first(port)]);
    }

    fn named_ports(&self, tier: &str) {
        let named = |peer: &Value| {
            let protocols = ["web", "echo"].map(|name| json!({"destinationNamedPort": name}));
            vec![json!({"action": "Accept", "peers": [peer], "protocols": protocols}), rule("Deny", peer)]
        };
        self.set("case", (tier, 5), [named(&self.of(&["x"])), named(&self.of(&["x", "y"]))]);
        self.world.shows("that a name means the number of the pod that is called", |from, to, port| {
            match (from, to) {
                ("xa", "xb") => port == TCP_2 || port == UDP_1,
                ("xb", "xa") | ("xa", "ya") => port == TCP_1 || port == UDP_1,
                _ => true,
            }
        });
    }

    fn networks(&self, tier: &str) {
        let host = |ip: &str| json!({"networks": [format!("{ip}/32")]});
        let (all, y) = (json!({"networks": ["0.0.0.0/0", "::/0"]}), self.of(&["y"]));
        self.set("case", (tier, 5), [vec![], vec![rule("Accept", &y), rule("Deny", &all)]]);
        self.world.shows("that a network takes in pods too", |from, to, _| from != "xa" || to == "ya");
        let rules = [host(self.world.ip("za")), host(&env("CONTROL"))].map(|it| rule("Accept", &it));
        self.set("case", (tier, 5), [vec![], rules.into_iter().chain([rule("Deny", &all)]).collect()]);
        self.world
            .shows("an Accept of two addresses", |from, to, _| from != "xa" || to == "za" || to == OUTSIDE);
    }

    fn nodes(&self, tier: &str) {
        let second = json!({"nodes": {"matchLabels": {"kubernetes.io/hostname": NODE2.name}}});
        let number = |port| json!([{"tcp": {"destinationPort": {"number": port}}}]);
        let [accept, pass] = [("Accept", 7001), ("Pass", 7002)]
            .map(|(action, port)| json!({"action": action, "peers": [second], "protocols": number(port)}));
        self.set("case", (tier, 5), [vec![], vec![accept, pass, rule("Deny", &second)]]);
        eventually(
            "only the ports that were accepted or passed are open, and only that node is closed",
            || {
                let targets = [NODE1, NODE2]
                    .into_iter()
                    .flat_map(|node| [7001, 7002, 7003].map(|it| (node.cloud_address, Port::Tcp(it))));
                such_that(self.world.client("xa").probe(targets)?, |open| {
                    open[..] == [true, true, true, true, true, false]
                })
            },
        );
        self.world.is_open();
    }

    fn priorities_and_tiers(&self) {
        let both = |action: &'static str| move |a: &Value, b: &Value| vec![rule(action, a), rule(action, b)];
        self.set_both("case", ("Admin", 50), both("Deny"));
        self.set_both("baseline", ("Baseline", 0), |a, b| vec![rule("Accept", a), rule("Deny", b)]);
        self.set_both("early", ("Admin", 60), both("Pass"));
        self.shows("that the lower number goes first", |_| [false, false]);
        self.set_both("early", ("Admin", 40), both("Pass"));
        self.shows("that a Pass leaves it to the baseline", |_| [true, false]);

        let peer = |letter| json!([{"namespaceSelector": self.world.namespaces(&[letter, "x"])}, {"ipBlock": {"cidr": format!("{}/32", env("CONTROL"))}}]);
        let spec = json!({"podSelector": pods("a"), "ingress": [{"from": peer("z")}], "egress": [{"to": peer("y")}]});
        self.world.namespace("x").enforce("own", spec);
        self.shows("that a NetworkPolicy goes before the baseline", |_| [false, true]);
        self.set_both("early", ("Admin", 40), |a, b| vec![rule("Accept", a), rule("Deny", b)]);
        self.shows("that the admin tier goes before a NetworkPolicy", |_| [true, false]);
    }
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_deny_holds_from_the_first_packet_and_beats_a_policy_a_chosen_group_and_a_service() {
        let lab = Lab::exclusive();
        let cluster = Cluster { lab: &lab, world: World::of(&lab, &["xa", "ya", "xb"]) };
        let (world, y) = (&cluster.world, cluster.of(&["y"]));
        let (x, open) = (world.namespace("x"), env("LAB_POD_SECURITY_GROUP"));
        let service = world.namespace("y").service("web").create();
        world.client("xa").reaches(&service.ips()[0], 80, &["ya:7001"]);
        let neighbour = x.first_network();
        NODE2.plug_vm(&lab, "neighbour", &neighbour.status("netId"), &neighbour.address(250));
        let vm = Client::in_namespace(NODE2, "neighbour");
        x.enforce("open", ingress(pods("a"), json!([{}])));

        let names = json!({"action": "Accept", "peers": [{"domainNames": ["example.org"]}]});
        let policy =
            cluster.set("case", ("Admin", 1), [vec![rule("Deny", &y)], vec![names, rule("Deny", &y)]]);
        let hasty = |name: &str, from, to: &str| {
            let request = format!(
                "(timeout 2 wget -qO- {} || echo blocked) >/www/first",
                web::url(world.ip(to), HTTP_PORT)
            );
            pod_spec(world.namespace(from), name).beginning_with(&request)
        };
        // These come before any group can be complete.
        let early = hasty("early-a", "x", "ya").labelled("pod", "a").create();
        assert_eq!(first_answer(&early), "blocked");
        world.shows("the Deny, and nothing else", |from, to, _| {
            !matches!((from, to), ("xa", "ya") | ("ya", "xa"))
        });
        assert_eq!(first_answer(&hasty("denied", "y", "xa").create()), "blocked");
        assert_eq!(first_answer(&hasty("allowed", "x", "xa").create()), "xa");
        world.client("xa").await_shut_out(&service.ips()[0], 80);
        assert_eq!(vm.fetch(world.ip("xa"), HTTP_PORT).as_deref(), Ok("xa"), "a VM among the pods is no pod");
        let condition = policy.condition();
        assert!(
            condition["status"] == "False" && condition["message"].text().contains("domainNames"),
            "{condition}"
        );
        let explained =
            kuryr(&format!("explain {}/ya {}/xa 7001", world.namespace("y").name, x.name)).outcome();
        assert!(
            explained.stdout.contains("denied by rule 1 of the ClusterNetworkPolicy case"),
            "{explained:?}"
        );

        x.set_policy("open", ingress(pods("none"), json!([])));
        let chosen = hasty("chosen", "x", "ya")
            .labelled("pod", "a")
            .annotated("openstack.org/kuryr-security-groups", &open)
            .create();
        assert_eq!(first_answer(&chosen), "blocked");
        world.pod("xb").reaches(&chosen);
        chosen.reaches(world.pod("xb"));
        world.client("ya").await_shut_out(&chosen.ip(), HTTP_PORT);

        policy.remove();
        world.is_open();
        eventually("no group is left of it", || {
            let names = neutron::list("security_group", "fields=name")
                .into_iter()
                .map(|it| it["name"].text().to_owned());
            such_that(
                Vec::from_iter(names.filter(|it| it.contains('~') || it.contains(" cluster/"))),
                Vec::is_empty,
            )
        });
    }

    #[test]
    #[ignore = "needs the lab"]
    fn the_conformance_profile_s_cases_hold() {
        let lab = Lab::exclusive();
        let cluster = Cluster::new(&lab);
        let hosts = [NODE1, NODE2].map(|node| lab.pod(node.name).on(node).host_network().backend().create());
        hosts.iter().for_each(|pod| drop(pod.ip()));
        for tier in TIERS {
            cluster.order_and_ports(tier);
            cluster.named_ports(tier);
            cluster.networks(tier);
            cluster.nodes(tier);
        }
        cluster.priorities_and_tiers();
    }
}
