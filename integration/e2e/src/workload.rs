//! Kuryr's own workloads in the cluster.

use serde_json::{Value, json};

use crate::{
    Json, Lab,
    command::Cmd,
    kube,
    node::{NODES, Node},
    parse,
    pod::Pod,
    wait::{Seen, check, eventually, such_that, within},
    web,
};

#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub component: &'static str,
    resource: &'static str,
    pub health_port: u16,
    pub metrics_port: u16,
}

pub const WATCHER: Workload = Workload {
    component: "watcher",
    resource: "deployments/kuryr-watcher",
    health_port: 8083,
    metrics_port: 9656,
};
pub const IPAM_PORT: Workload = Workload {
    component: "ipam-port",
    resource: "deployments/kuryr-ipam-port",
    health_port: 8082,
    metrics_port: 9654,
};
pub const LB: Workload =
    Workload { component: "lb", resource: "deployments/kuryr-lb", health_port: 8084, metrics_port: 9657 };
pub const POLICY: Workload = Workload {
    component: "policy",
    resource: "deployments/kuryr-policy",
    health_port: 8085,
    metrics_port: 9658,
};
pub const AGENT: Workload = Workload {
    component: "agent",
    resource: "daemonsets/kuryr-cni-ds",
    health_port: 8090,
    metrics_port: 9655,
};
pub const WORKLOADS: [Workload; 5] = [WATCHER, IPAM_PORT, LB, POLICY, AGENT];

impl Workload {
    fn path(self) -> String {
        format!("/apis/apps/v1/namespaces/kube-system/{}", self.resource)
    }

    fn objects(self) -> Vec<Value> {
        let selector = format!("app.kubernetes.io/name=kuryr,app.kubernetes.io/component={}", self.component);
        kube::list(&format!("/api/v1/namespaces/kube-system/pods?labelSelector={selector}"))
    }

    pub fn pods(self) -> Vec<Pod> {
        self.objects().iter().map(Pod::from).collect()
    }

    #[track_caller]
    pub fn pod_on(self, node: Node) -> Pod {
        self.pods().into_iter().find(|pod| pod.node() == node).expect("a pod on the node")
    }

    /// Succeeds if just the wanted pods exist, and they are healthy now, whatever kubelet last saw.
    fn ready(self) -> Seen {
        let spec = &kube::get(&self.path())["spec"];
        let stopped = spec["template"]["spec"]["nodeSelector"][NOWHERE].is_string();
        let wanted = spec["replicas"].as_u64().map_or(if stopped { 0 } else { workers() }, |n| n as usize);
        let pods = self.objects();
        check(pods.len() == wanted, format_args!("{} has {} of {wanted} pods", self.component, pods.len()))?;
        pods.iter().try_for_each(|pod| {
            let running = pod["metadata"]["deletionTimestamp"].is_null() && kube::is_ready(pod);
            check(running, (kube::name(pod), &pod["status"]))?;
            web::healthy(pod["status"]["hostIP"].text(), self.health_port)
        })
    }

    #[track_caller]
    pub fn await_ready(self) {
        within(120, &format!("the pods of {} are as wanted", self.component), || self.ready());
    }

    fn resize(self, replicas: Option<u64>, running: bool) {
        let selector = json!({NOWHERE: (!running).then_some("true")});
        let spec = match replicas {
            Some(replicas) => json!({"replicas": if running { replicas } else { 0 }}),
            None => json!({"template": {"spec": {"nodeSelector": selector}}}),
        };
        kube::patch(&self.path(), &json!({"spec": spec}));
    }

    /// Restores the number of pods when the test ends, and gives the present one of a Deployment.
    fn borrow(self, lab: &Lab) -> Option<u64> {
        let replicas = kube::get(&self.path())["spec"]["replicas"].as_u64();
        lab.defer(move || self.resize(replicas, true));
        replicas
    }

    /// Sets a Deployment's replicas until the test ends.
    pub fn scale(self, lab: &Lab, replicas: u64) {
        self.borrow(lab);
        self.resize(Some(replicas), true);
        self.await_ready();
    }

    /// Stops every pod, until [`Stopped::start`] or the end of the test.
    pub fn stop(self, lab: &Lab) -> Stopped {
        let replicas = self.borrow(lab);
        self.resize(replicas, false);
        self.await_ready();
        Stopped { workload: self, replicas }
    }

    /// Replaces every pod, gracefully.
    pub fn restart(self) {
        self.pods().iter().for_each(Pod::delete);
        self.await_ready();
    }

    pub fn signal(pod: &Pod, signal: &str) {
        let id = pod.object()["status"]["containerStatuses"][0]["containerID"].clone();
        pod.node().signal_container(id.text().trim_start_matches("containerd://"), signal);
    }

    /// Kills the process of one pod, and waits until kubelet has seen it end.
    pub fn kill(pod: &Pod) {
        let container = || pod.object()["status"]["containerStatuses"][0].clone();
        let id = container()["containerID"].clone();
        Self::signal(pod, "SIGKILL");
        eventually("kubelet sees the process end", || {
            such_that(container(), |now| now["containerID"] != id || now["state"]["running"].is_null())
        });
    }

    /// Changes whenever one of its processes is replaced.
    pub fn containers(self) -> Vec<Value> {
        self.objects()
            .iter()
            .map(|pod| pod["status"]["containerStatuses"][0]["containerID"].clone())
            .collect()
    }
}

/// How many nodes have a kubelet, which sets this label.
fn workers() -> usize {
    kube::list("/api/v1/nodes?labelSelector=kubernetes.io/os").len()
}

/// A label that no node has.
const NOWHERE: &str = "lab.test/nowhere";

pub struct Stopped {
    workload: Workload,
    replicas: Option<u64>,
}

impl Stopped {
    pub fn start(self) {
        self.workload.resize(self.replicas, true);
        self.workload.await_ready();
    }
}

/// `grpcurl` with the given options, up to the address of a component's socket.
pub fn grpcurl(node: Node, component: &str, options: &str) -> Cmd {
    node.cmd(&format!("grpcurl -plaintext {options} unix:///run/kuryr/{component}/grpc.sock"))
}

/// Calls a method whose request is empty.
pub fn grpc(node: Node, component: &str, method: &str) -> Seen<Value> {
    grpcurl(node, component, "-max-time 60").arg(method).attempt().map(|reply| parse(&reply))
}

fn ask_each_replica(method: &str) -> Seen<Vec<Value>> {
    IPAM_PORT.pods().iter().map(|pod| grpc(pod.node(), IPAM_PORT.component, method)).collect()
}

/// Each ipam-port replica's reply to `Sweep`.
pub fn sweep() -> Seen<Vec<Value>> {
    ask_each_replica("kuryr.v1.IpamPort/Sweep")
}

/// Each ipam-port replica's reply to `ListNodes`, if together they serve each node once.
pub fn shares() -> Seen<Vec<Value>> {
    such_that(ask_each_replica("kuryr.v1.IpamPort/ListNodes")?, |replies| {
        let served = || replies.iter().flat_map(|reply| reply["nodes"].items());
        NODES.iter().all(|node| served().filter(|summary| summary["name"] == node.name).count() == 1)
    })
}

/// The Leases in which the watchers publish their addresses.
pub fn watcher_leases() -> Vec<Value> {
    kube::list(
        "/apis/coordination.k8s.io/v1/namespaces/kuryr-system/leases?labelSelector=kuryr.openstack.org/role=watcher",
    )
}

/// Waits until all of Kuryr is ready and every node is served.
#[track_caller]
pub fn await_all() {
    for workload in WORKLOADS {
        workload.await_ready();
    }
    eventually("every node is served", shares);
}
