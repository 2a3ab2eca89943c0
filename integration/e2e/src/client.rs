//! The places from which tests send packets to Services.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicU8, Ordering},
};

use serde_json::Value;

use crate::{
    Json, Lab,
    command::{Cmd, cmd},
    env, kube,
    node::{HYPERVISOR, NODE2, Node},
    pod::Pod,
    wait::{Seen, check, eventually},
    web,
};

/// A network namespace, with the lab's programs.
#[derive(Clone)]
pub struct Client(Cmd);

impl Client {
    /// The control host, which reaches floating IPs and no cluster IP.
    pub fn outside() -> Self {
        Self(cmd(""))
    }

    pub fn on(node: Node) -> Self {
        Self(node.cmd(""))
    }

    /// One of `ip netns`.
    pub fn in_namespace(node: Node, name: &str) -> Self {
        Self(node.cmd("ip netns exec").arg(name))
    }

    /// A VM on the pod subnet, until the test ends. Nothing translates for it, so its calls go through Octavia.
    pub fn vm(lab: &Lab) -> Self {
        static LAST_OCTET: AtomicU8 = AtomicU8::new(1);
        let octet = LAST_OCTET.fetch_add(1, Ordering::Relaxed);
        let (name, host) =
            (format!("e2e-vm-{octet}").leak(), if NODE2.is_guest() { HYPERVISOR } else { NODE2 });
        let vm = Self::in_namespace(host, name);
        host.plug_vm(lab, name, &env("LAB_POD_NET"), &format!("10.244.201.{octet}"));
        eventually("the VM's port passes traffic", || vm.cmd("ping -c1 -W1 10.244.0.1").attempt());
        vm
    }

    /// Waits until the pod runs.
    #[track_caller]
    pub fn inside(pod: &Pod) -> Self {
        pod.ip();
        let object = pod.object();
        let container = object["status"]["containerStatuses"][0]["containerID"].text();
        let container = container.trim_start_matches("containerd://");
        let tasks = pod.node().cmd("ctr -n k8s.io tasks list").run();
        let pid = tasks.split_whitespace().skip_while(|word| *word != container).nth(1);
        let pid = pid.unwrap_or_else(|| panic!("{} has no task among {tasks}", pod.name));
        let enter = format!("nsenter --net --target {pid}");
        Self(if pod.node().is_guest() { pod.node().cmd(&enter) } else { cmd(&enter) })
    }

    pub fn cmd(&self, line: &str) -> Cmd {
        self.0.clone().words(line)
    }

    /// What `ip address` says of a link.
    #[track_caller]
    pub fn link(&self, name: &str) -> Value {
        self.cmd("ip -j address show dev").arg(name).json()[0].take()
    }

    /// The links that have Kuryr's eBPF program, each with the hook: `eth0 ingress`.
    #[track_caller]
    pub fn programs(&self) -> Vec<String> {
        let script = r#"for link in $(ip -j link | jq -r '.[].ifname'); do for hook in ingress egress; do
            if [[ $(tc filter show dev "$link" $hook) == *kuryr* ]]; then echo "$link $hook"; fi
        done; done"#;
        self.cmd("bash -c").arg(script).run().lines().map(String::from).collect()
    }

    /// The first address of its `eth0`.
    #[track_caller]
    pub fn address(&self) -> String {
        self.link("eth0")["addr_info"][0]["local"].text().to_owned()
    }

    /// One request, with no second try.
    pub fn fetch(&self, ip: &str, port: u16) -> Seen<String> {
        self.cmd("curl -fsS --max-time 2").arg(web::url(ip, port)).attempt()
    }

    /// The distinct answers to twenty connections, if none fails.
    pub fn answers(&self, ip: &str, port: u16) -> Seen<BTreeSet<String>> {
        let urls = format!("{} ", web::url(ip, port)).repeat(20);
        let pages = self.cmd("curl -fsS --fail-early --max-time 2").words(&urls).attempt();
        Ok(pages.map_err(|failure| failure.replace(&urls, ""))?.lines().map(String::from).collect())
    }

    /// Waits until each of these backends answers, and no other.
    #[track_caller]
    pub fn reaches(&self, ip: &str, port: u16, backends: &[&str]) {
        let wanted: BTreeSet<_> = backends.iter().map(|&backend| backend.to_owned()).collect();
        eventually(&format!("{ip}:{port} leads to {backends:?}"), || {
            self.answers(ip, port).and_then(|answers| check(answers == wanted, answers))
        });
    }

    /// Succeeds if the API server answers one request on its cluster IP, with a valid certificate.
    pub fn call_api_server(&self) -> Seen {
        let service = kube::get("/api/v1/namespaces/default/services/kubernetes");
        let url = format!("https://{}/livez", service["spec"]["clusterIP"].text());
        let page = self.cmd("curl -fsS --max-time 3 --cacert").arg(kube::CA_FILE).arg(url).attempt()?;
        check(page == "ok", page)
    }

    #[track_caller]
    pub fn reaches_api_server(&self) {
        eventually("the API server answers on its cluster IP", || self.call_api_server());
    }
}
