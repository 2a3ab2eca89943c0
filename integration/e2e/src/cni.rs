//! Playing the container runtime.

use std::{
    fs,
    sync::atomic::{AtomicU32, Ordering},
};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    command::{Cmd, Process},
    node::Node,
    parse,
    pod::{HTTP_PORT, Pod},
};

const CNI_PATH: &str = "CNI_PATH=/opt/cni/bin:/usr/lib/cni";

pub fn config(network: &str, version: &str) -> Value {
    json!({"cniVersion": version, "name": network, "type": "kuryr-cni"})
}

/// Runs the installed shim. Gives its result, null if it prints none, or its error object.
pub fn shim(node: Node, command: &str, variables: &str, config: &Value) -> Result<Value, Value> {
    let line = format!("env {CNI_PATH} CNI_COMMAND={command} {variables} /opt/cni/bin/kuryr-cni");
    let outcome = node.cmd(&line).input(config).outcome();
    match (outcome.success, outcome.stdout.as_str()) {
        (true, "") => Ok(Value::Null),
        (true, result) => Ok(parse(result)),
        (false, "") => panic!("{command} failed without an error object: {outcome:?}"),
        (false, error) => Err(parse(error)),
    }
}

/// A network namespace for a pod, with a web server that answers with the sandbox's ID.
///
/// It is on a CNI network of its own, so that a GC cannot reach other pods.
pub struct Sandbox {
    pub id: String,
    node: Node,
    args: String,
    files: TempDir,
    _server: Process,
}

impl Sandbox {
    pub fn new(pod: &Pod) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let id = format!("e2e-{}-{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        let (node, files) = (pod.node(), TempDir::new().expect("a temporary folder"));
        fs::write(files.path().join("index.html"), &id).expect("a writable folder");
        node.cmd("ip netns add").arg(&id).run();
        let server = format!("nsenter --net=/run/netns/{id} busybox httpd -f -p {HTTP_PORT} -h");
        let _server = node.cmd(&server).arg(files.path().display()).spawn();
        let Pod { namespace, name, uid, .. } = pod;
        let args = format!(
            "CNI_ARGS=IgnoreUnknown=1;K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name};K8S_POD_UID={uid}"
        );
        Self { id, node, args, files, _server }
    }

    pub fn netns(&self) -> String {
        format!("/run/netns/{}", self.id)
    }

    pub fn cmd(&self, line: &str) -> Cmd {
        self.node.cmd(&format!("nsenter --net={} {line}", self.netns()))
    }

    /// What `ip address` says of `eth0`, or null if there is none.
    pub fn eth0(&self) -> Value {
        let links = self.cmd("ip -j address").json();
        links
            .as_array()
            .into_iter()
            .flatten()
            .find(|link| link["ifname"] == "eth0")
            .cloned()
            .unwrap_or_default()
    }

    pub fn config(&self, version: &str) -> Value {
        config(&self.id, version)
    }

    /// Calls the shim for this sandbox's container, with any namespace path and configuration.
    pub fn call_with(&self, command: &str, netns: &str, config: &Value) -> Result<Value, Value> {
        let variables =
            format!("CNI_CONTAINERID={} CNI_IFNAME=eth0 CNI_NETNS={netns} {}", self.id, self.args);
        shim(self.node, command, &variables, config)
    }

    pub fn call(&self, command: &str) -> Result<Value, Value> {
        self.call_with(command, &self.netns(), &self.config("1.1.0"))
    }

    /// ADD and CHECK, each twice. Gives the result.
    #[track_caller]
    pub fn add_and_check_twice(&self) -> Value {
        let result = self.call("ADD").unwrap();
        assert_eq!(self.call("ADD").unwrap(), result, "the second ADD");
        for _ in 0..2 {
            self.check(&result).unwrap();
        }
        result
    }

    pub fn check(&self, result: &Value) -> Result<Value, Value> {
        let mut config = self.config("1.1.0");
        config["prevResult"] = result.clone();
        self.call_with("CHECK", &self.netns(), &config)
    }

    /// DEL twice, after which CHECK must fail.
    #[track_caller]
    pub fn delete_twice(&self, result: &Value) {
        for _ in 0..2 {
            self.call("DEL").unwrap();
        }
        self.check(result).unwrap_err();
    }

    /// `cnitool VERB` with Kuryr and then the `chained` plugins. It names the container itself.
    pub fn cnitool(&self, verb: &str, chained: &[Value], capabilities: &Value) -> Cmd {
        let plugins = [&[json!({"type": "kuryr-cni"})], chained].concat();
        let list = json!({"cniVersion": "1.0.0", "name": self.id, "plugins": plugins});
        fs::write(self.files.path().join("network.conflist"), list.to_string()).expect("a writable folder");
        self.node
            .cmd(&format!("env {CNI_PATH} {} NETCONFPATH={}", self.args, self.files.path().display()))
            .arg(format!("CAP_ARGS={capabilities}"))
            .words(&format!("cnitool {verb} {} {}", self.id, self.netns()))
    }

    /// GC of this sandbox's network, with the containers that the runtime still knows.
    pub fn collect_garbage(&self, valid: &[&str]) -> Result<Value, Value> {
        let mut config = self.config("1.1.0");
        config["cni.dev/valid-attachments"] =
            valid.iter().map(|id| json!({"containerID": id, "ifname": "eth0"})).collect();
        shim(self.node, "GC", "", &config)
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // Not through `collect_garbage`, which can panic.
        let mut config = self.config("1.1.0");
        config["cni.dev/valid-attachments"] = json!([]);
        self.node
            .cmd(&format!("env {CNI_PATH} CNI_COMMAND=GC /opt/cni/bin/kuryr-cni"))
            .input(config)
            .outcome();
        self.node.cmd("ip netns delete").arg(&self.id).outcome();
    }
}
