//! Churn under the profile `namespaces`, while one process after another is taken away. `integration/soak` runs it.

use std::{
    collections::BTreeSet,
    thread::sleep,
    time::{Duration, Instant},
};

use kuryr_integration::{
    Json, Lab,
    command::{cmd, kubectl},
    kube,
    namespace::Namespace,
    neutron,
    node::{NODE1, NODE2, NODES, Node},
    octavia,
    pod::Pod,
    pool,
    service::Service,
    wait::{Seen, check, such_that, within},
    workload::{self, WORKLOADS, Workload},
};
use serde_json::{Value, json};

const LENGTH: Duration = Duration::from_secs(30 * 60);
/// Longer than a Lease, and shorter than a liveness probe's patience.
const OUTAGE: u64 = 12;
const PATIENCE: u64 = 300;

#[derive(Clone, Copy, Debug)]
enum Victim {
    Ours(Workload),
    Server(&'static str),
    Switch(Node, &'static str),
}

impl Victim {
    fn upset(self, is_killed: bool) {
        let line = format!("/lab/upset {}", if is_killed { "kill" } else { "freeze" });
        match self {
            Self::Ours(workload) if is_killed => Workload::kill(&workload.pods()[0]),
            Self::Ours(workload) => {
                let pod = workload.pods().remove(0);
                Workload::signal(&pod, "SIGSTOP");
                sleep(Duration::from_secs(OUTAGE));
                Workload::signal(&pod, "SIGCONT");
            }
            Self::Server(name) => drop(cmd(&line).arg(name).arg(OUTAGE).run()),
            Self::Switch(node, name) => {
                drop(node.cmd(&line).arg(format!("{}-{name}", node.name)).arg(OUTAGE).run())
            }
        }
        within(PATIENCE, "the servers answer", || {
            kubectl("get --raw /readyz").attempt()?;
            cmd("/lab/api network /v2.0/networks").attempt()?;
            cmd("/lab/api load-balancer /v2/lbaas/providers").attempt()
        });
    }
}

/// A namespace with a backend, a public Service, and a policy that admits one of two clients.
struct Tenant {
    namespace: Namespace,
    service: Service,
    friend: Pod,
    stranger: Pod,
}

impl Tenant {
    fn create(lab: &Lab, node: Node) -> Self {
        let namespace = lab.add_namespace(&[]);
        let rule = json!({"from": [{"podSelector": {"matchLabels": {"role": "friend"}}}]});
        namespace.set_policy(
            "a",
            json!({"podSelector": {"matchLabels": {"selected": "true"}}, "ingress": [rule]}),
        );
        namespace.pod("backend").on(node).backend().create();
        Self {
            friend: namespace.pod("friend").on(node.other()).labelled("role", "friend").create(),
            stranger: namespace.start("stranger", node),
            service: lab.service("a").within(&namespace).public().create(),
            namespace,
        }
    }

    fn works(&self) -> Seen {
        let fetch = |pod: &Pod| pod.exec(&format!("wget -qO- -T 2 http://{}", self.service.ip)).attempt();
        such_that(fetch(&self.friend)?, |page| page == "backend:7001")?;
        such_that(self.service.published(), Option::is_some)?;
        self.stranger.exec("true").attempt()?;
        assert!(fetch(&self.stranger).is_err(), "the policy lets a stranger in");
        Ok(())
    }
}

/// All that the cloud and the nodes hold, apart from the pool.
fn inventory() -> BTreeSet<String> {
    let kinds =
        ["network", "subnet", "router", "port", "floatingip", "security_group", "security_group_rule"];
    let describe = |kind: &str, it: &Value| format!("{kind} {} {}", it["id"].text(), it["name"].text());
    let mut all = BTreeSet::from_iter(octavia::balancers("").iter().map(|it| describe("load balancer", it)));
    for kind in kinds {
        all.extend(neutron::list(kind, "").iter().map(|it| describe(kind, it)));
    }
    for node in NODES {
        let held =
            node.script("ls /sys/class/net /var/lib/kuryr/attachments; ovs-vsctl list-ports br-int").run();
        all.extend(held.lines().map(|line| format!("{} {line}", node.name)));
    }
    // Kubernetes can finalize a namespace too early while its API server restarts. Nobody can then change its records.
    let namespaces = kube::list("/api/v1/namespaces");
    let is_in_reach = |record: &&Value| {
        let namespace = record["metadata"]["namespace"].as_str();
        namespace.is_none_or(|name| namespaces.iter().any(|it| kube::name(it) == name))
    };
    for plural in ["kuryrports", "kuryrnetworks", "kuryrloadbalancers", "kuryrgroupsets"] {
        let records = kube::list(&format!("{}/{plural}", kube::KURYR));
        all.extend(records.iter().filter(is_in_reach).map(|it| format!("{plural} {}", kube::name(it))));
    }
    let pool = Vec::from_iter(NODES.into_iter().flat_map(pool::idle));
    all.retain(|line| !pool.iter().any(|port| line.contains(&port.id[..11])));
    all
}

#[test]
#[ignore = "needs the lab"]
fn after_churn_and_faults_all_is_as_before() {
    let lab = Lab::with_settings(&["kubernetes.watch_reconcile_period=30"]);
    // These make the groups that stay: the shared ones, and one for each node.
    for tenant in NODES.map(|node| Tenant::create(&lab, node)) {
        within(PATIENCE, "the first tenants work", || tenant.works());
        tenant.namespace.delete();
        tenant.namespace.await_removed_whole();
    }
    let before = within(PATIENCE, "the first policies' groups are gone", || {
        such_that(inventory(), |all| !all.iter().any(|line| line.contains(" policy.")))
    });

    let servers = ["neutron", "octavia", "keystone", "kube-apiserver"].map(Victim::Server);
    let switches = [Victim::Switch(NODE1, "ovsdb"), Victim::Switch(NODE2, "vswitchd")];
    let victims = [&WORKLOADS.map(Victim::Ours)[..], &servers, &switches].concat();
    let (start, mut last) = (Instant::now(), None::<Tenant>);
    for (round, victim) in victims.iter().cycle().enumerate().take_while(|_| start.elapsed() < LENGTH) {
        let (is_killed, processes) =
            ((round / victims.len()).is_multiple_of(2), WORKLOADS.map(Workload::containers));
        println!("{:.0?}: {victim:?}, killed: {is_killed}", start.elapsed());
        last.iter().for_each(|tenant| tenant.namespace.delete());
        let tenant = last.insert(Tenant::create(&lab, NODES[round % 2]));
        // The fault meets the work at another stage in each round.
        sleep(Duration::from_millis(round as u64 * 1700 % 8000));
        victim.upset(is_killed);
        within(PATIENCE, "the tenant works", || tenant.works());
        workload::await_all();
        if !matches!(victim, Victim::Ours(_)) {
            assert_eq!(WORKLOADS.map(Workload::containers), processes, "{victim:?} restarted one of ours");
        }
    }
    last.iter().for_each(|tenant| tenant.namespace.delete());
    within(PATIENCE, "all is as before", || {
        let differences = &inventory() ^ &before;
        check(differences.is_empty(), differences)
    });
}
