//! KuryrNetworks.

use std::net::Ipv4Addr;

use serde_json::{Value, json};

use crate::{
    Json,
    command::kubectl,
    kube::{self, KURYR},
    namespace::Namespace,
    pod::Pod,
    wait::{check, eventually, such_that},
};

impl Namespace {
    /// The KuryrNetwork of this name, which need not exist yet.
    pub fn network(&self, name: &str) -> Network {
        Network { namespace: self.name.clone(), name: name.to_owned() }
    }

    pub fn first_network(&self) -> Network {
        self.network(&self.name)
    }

    /// Does not wait.
    pub fn add_network(&self, name: &str, spec: Value) -> Network {
        let object = json!({
            "apiVersion": "openstack.org/v1",
            "kind": "KuryrNetwork",
            "metadata": {"name": name},
            "spec": spec,
        });
        kube::create(&self.networks_path(), &object);
        self.network(name)
    }

    pub fn network_names(&self) -> Vec<String> {
        kube::list(&self.networks_path()).iter().map(|network| kube::name(network).to_owned()).collect()
    }

    fn networks_path(&self) -> String {
        format!("{KURYR}/namespaces/{}/kuryrnetworks", self.name)
    }
}

#[derive(Clone, Debug)]
pub struct Network {
    namespace: String,
    pub name: String,
}

impl From<&Value> for Network {
    fn from(object: &Value) -> Self {
        Self {
            namespace: object["metadata"]["namespace"].text().to_owned(),
            name: kube::name(object).to_owned(),
        }
    }
}

impl Network {
    pub fn path(&self) -> String {
        format!("{KURYR}/namespaces/{}/kuryrnetworks/{}", self.namespace, self.name)
    }

    /// The KuryrNetwork now, or null.
    pub fn object(&self) -> Value {
        kube::get(&self.path())
    }

    /// Waits until its status has the field.
    #[track_caller]
    pub fn status(&self, field: &str) -> String {
        let status = eventually(&format!("the KuryrNetwork {} has a {field}", self.name), || {
            such_that(self.object()["status"].clone(), |status| !status[field].text().is_empty())
        });
        status[field].text().to_owned()
    }

    /// Waits until it is routed, and gives the ID of its subnet.
    #[track_caller]
    pub fn await_routed(&self) -> String {
        self.status("routerId");
        self.status("subnetId")
    }

    /// The address so far into its IPv4 subnet.
    #[track_caller]
    pub fn address(&self, offset: u32) -> String {
        let cidr = self.status("subnetCIDR");
        let first = cidr.split_once('/').and_then(|(first, _)| first.parse::<Ipv4Addr>().ok());
        let first = first.unwrap_or_else(|| panic!("not an IPv4 prefix: {cidr}"));
        Ipv4Addr::from_bits(first.to_bits() + offset).to_string()
    }

    /// Waits until the pod runs, and checks that its address is from this network.
    #[track_caller]
    pub fn hosts(&self, pod: &Pod) {
        let (ip, port, subnet) = (pod.ip(), pod.port(), self.status("subnetId"));
        assert!(port.is_on(&subnet) && port.ip() == ip, "{ip} of {port:?} is not from {}", self.object());
    }

    /// Waits until `kubectl get` shows its CIDR and these counts.
    #[track_caller]
    pub fn shows(&self, used: u32, free: u32) {
        let wanted =
            [("CIDR", self.status("subnetCIDR")), ("USED", used.to_string()), ("FREE", free.to_string())];
        eventually(&format!("kubectl shows {wanted:?}"), || {
            let table =
                kubectl(&format!("get kuryrnetworks -n {} {}", self.namespace, self.name)).attempt()?;
            let (head, row) = table.split_once('\n').unwrap_or_default();
            let cells: Vec<_> = head.split_whitespace().zip(row.split_whitespace()).collect();
            check(wanted.iter().all(|(column, value)| cells.contains(&(*column, value.as_str()))), &table)
        });
    }

    /// Waits for the Event `KuryrNotAllowed`, and for a problem in its status.
    #[track_caller]
    pub fn is_refused(&self) {
        let selector = format!("involvedObject.uid={}", kube::uid(&self.object()));
        kube::await_event(&self.name, &selector, &["KuryrNotAllowed"], "");
        self.status("problem");
    }

    /// Does not wait.
    pub fn delete(&self) {
        kube::delete(&self.path());
    }

    #[track_caller]
    pub fn await_gone(&self) {
        eventually(&format!("the KuryrNetwork {} is gone", self.name), || {
            such_that(self.object(), Value::is_null)
        });
    }
}
