//! For tests that have a whole lab to themselves, and install Kuryr as its users do.

use serde_json::json;

use crate::{
    client::Client,
    command::{Cmd, cmd},
    env, kube,
    namespace::Namespace,
    node::Node,
    packets::Port,
    pod::Pod,
    service::Service,
    wait::{eventually, such_that, within},
};

/// `within` for a wait on a guest or on the original, which take their time.
pub const SLOW: u64 = 300;

/// As the cloud `empty` of `/lab/empty-project`.
pub fn kuryr(line: &str) -> Cmd {
    let path = env("PATH");
    cmd(&format!(
        "env OS_CLIENT_CONFIG_FILE=/data/clouds.yaml OS_CLOUD=empty PATH=/data/bin:{path} kubectl kuryr"
    ))
    .words(line)
}

#[track_caller]
pub fn await_nothing_amiss() {
    eventually("the doctor finds nothing", || such_that(kuryr("doctor").findings(), |(code, _)| *code == 0));
    kuryr("status --wait --timeout 1m").run();
}

#[track_caller]
pub fn await_ready(pod: &Pod) {
    within(SLOW, &format!("{} is ready", pod.name), || such_that(pod.object(), kube::is_ready));
}

/// A backend with a probe, a client beside it, one on another node, and a Service with a node port.
pub struct Application {
    pub namespace: Namespace,
    pub pods: [Pod; 3],
    pub service: Service,
}

impl Application {
    pub fn start(node: Node, other: Node) -> Self {
        let namespace = Namespace::lasting();
        let probe = json!({"tcpSocket": {"port": 7001}, "periodSeconds": 2, "timeoutSeconds": 5});
        let backend = namespace.pod("a").on(node).backend().with_container("readinessProbe", probe).create();
        let pods = [
            backend,
            namespace.start("near", node),
            namespace.pod("far").labelled("role", "friend").on(other).create(),
        ];
        Self { service: namespace.service("web").with("type", json!("NodePort")).create(), namespace, pods }
    }

    pub fn clients(&self) -> [Client; 2] {
        self.pods.iter().for_each(await_ready);
        [&self.pods[1], &self.pods[2]].map(Client::inside)
    }

    /// Pod to pod with packets of full size, the cluster IP from pods and from the node, and the API server.
    pub fn works(&self) {
        let (clients, ip) = (self.clients(), self.pods[0].ip());
        for client in &clients {
            client.reaches(&ip, 7001, &["a:7001"]);
            let size = client.link("eth0")["mtu"].as_u64().expect("an MTU") - 28;
            eventually("a packet of full size arrives", || {
                client.cmd(&format!("ping -c1 -W2 -M do -s {size} {ip}")).attempt()
            });
        }
        for client in clients.iter().chain([&Client::on(self.pods[0].node())]) {
            client.reaches(&self.service.ip, 80, &["a:7001"]);
            client.reaches_api_server();
        }
    }

    /// Admits only the far client to the backend.
    pub fn isolate(&self) {
        let from = json!([{"podSelector": {"matchLabels": {"role": "friend"}}}]);
        let spec = json!({"podSelector": {"matchLabels": {"selected": "true"}}, "ingress": [{"from": from}]});
        self.namespace.enforce("friends", spec);
    }

    pub fn is_isolated(&self) {
        let ([near, far], ip) = (self.clients(), self.pods[0].ip());
        within(SLOW, "the near client is shut out", || {
            such_that(near.probe([(&*ip, Port::Tcp(7001)), (&*self.service.ip, Port::Tcp(80))])?, |open| {
                !open.contains(&true)
            })
        });
        far.reaches(&self.service.ip, 80, &["a:7001"]);
        Client::on(self.pods[0].node()).reaches(&ip, 7001, &["a:7001"]);
    }
}
