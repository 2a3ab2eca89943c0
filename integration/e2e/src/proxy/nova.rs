//! A stand-in for the two calls of Nova that plug a port into a server. The lab has no Nova.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::TcpStream,
    os::unix::net::UnixStream,
    sync::Arc,
};

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::http::{Request, Response};
use crate::{
    Json, Lab, keystone, neutron,
    node::{HYPERVISOR, NODE5, tap},
    parse,
    vm::Parent,
    wait::eventually,
};

const PORT: u16 = 18774;
const SERVER: &str = "5e27e200-0000-4000-8000-000000000005";

/// It hot-plugs one virtio NIC into [`NODE5`].
#[derive(Clone, Default)]
pub struct FakeNova(Arc<Mutex<Option<String>>>);

impl FakeNova {
    /// It is in the catalog of new tokens until the test ends. Once in a process.
    pub fn start(lab: &Lab) -> Self {
        let nova = Self::default();
        let handler = nova.clone();
        super::serve(super::listen(PORT), move |client| handler.handle(&client));
        keystone::provide(lab, "service", json!({"name": "nova", "type": "compute"}));
        keystone::add_endpoint(lab, "compute", "RegionOne", "public", PORT);
        nova
    }

    /// Makes the guest a server of this Nova.
    pub fn adopt_guest(&self) {
        neutron::update("port", &Parent::of(NODE5).id, json!({"device_id": SERVER}));
    }

    /// The ID of the port that is plugged in.
    pub fn plugged(&self) -> Option<String> {
        self.0.lock().clone()
    }

    fn handle(&self, client: &TcpStream) -> io::Result<()> {
        let request = Request::read(client)?;
        let mut plugged = self.0.lock();
        let rest = request.path.strip_prefix(&format!("/v2.1/servers/{SERVER}/os-interface"));
        let (status, body) = match (request.method.as_str(), rest) {
            ("POST", Some("")) if plugged.is_some() => {
                (409, json!({"conflictingRequest": {"message": "in use"}}))
            }
            ("POST", Some("")) => {
                let port = parse(&request.body)["interfaceAttachment"]["port_id"].text().to_owned();
                plug(plugged.insert(port));
                (200, json!({"interfaceAttachment": {"port_id": *plugged}}))
            }
            ("DELETE", Some(port)) if plugged.is_some() && port.strip_prefix('/') == plugged.as_deref() => {
                unplug(&port[1..]);
                *plugged = None;
                (202, Value::Null)
            }
            _ => (404, json!({"itemNotFound": {"message": format!("no {}", request.path)}})),
        };
        let mut response = Response::error(status);
        response.replace("text/plain", "application/json");
        response.body = if body.is_null() { String::new() } else { body.to_string() };
        response.send(client)
    }
}

fn bind(port: &str, device: &str, owner: &str, host: &str) {
    neutron::update(
        "port",
        port,
        json!({"device_id": device, "device_owner": owner, "binding:host_id": host}),
    );
}

fn plug(port: &str) {
    bind(port, SERVER, "compute:nova", HYPERVISOR.name);
    let (tap, mac) = (tap(port), neutron::get("port", port)["mac_address"].take());
    let script = format!(
        "ip tuntap add {tap} mode tap; ip link set {tap} arp off up
         ovs-vsctl add-port br-int {tap} -- set interface {tap} external_ids:iface-id={port}"
    );
    HYPERVISOR.script(&script).run();
    let cable = json!({"type": "tap", "id": tap, "ifname": tap, "script": "no", "downscript": "no"});
    qemu("netdev_add", cable);
    qemu(
        "device_add",
        json!({"driver": "virtio-net-pci", "id": "hot", "netdev": tap, "mac": mac, "bus": "slot0"}),
    );
}

fn unplug(port: &str) {
    let tap = tap(port);
    qemu("device_del", json!({"id": "hot"}));
    eventually("the guest lets go of the NIC", || {
        let devices = qemu("qom-list", json!({"path": "/machine/peripheral"}));
        crate::wait::check(devices.items().iter().all(|device| device["name"] != "hot"), &devices)
    });
    qemu("netdev_del", json!({"id": tap}));
    HYPERVISOR.script(&format!("ovs-vsctl del-port {tap}; ip link delete {tap}")).run();
    bind(port, "", "", "");
}

/// One command of the QEMU Machine Protocol.
fn qemu(command: &str, arguments: Value) -> Value {
    let mut socket = UnixStream::connect(format!("/data/{}/qmp.sock", NODE5.name)).expect("the guest runs");
    let commands =
        [json!({"execute": "qmp_capabilities"}), json!({"execute": command, "arguments": arguments})];
    commands.iter().try_for_each(|command| writeln!(socket, "{command}")).expect("a writable socket");
    let lines = BufReader::new(socket).lines().map(|line| parse(&line.expect("a readable socket")));
    let mut replies = lines.filter(|line| line.get("QMP").or(line.get("event")).is_none());
    let mut reply = replies.nth(1).expect("a reply");
    assert!(reply["error"].is_null(), "{command}: {reply}");
    reply["return"].take()
}
