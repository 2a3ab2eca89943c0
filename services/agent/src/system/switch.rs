//! Open vSwitch: a live copy of its bridges and interfaces, and the changes that the agent makes.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use kuryr_config::{OsVifOvs, Ovsdb};
use kuryr_records::binding::Kind;
use kuryr_runtime::{Service, process::backoff::Backoff};
use serde_json::{Value, json};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, sleep, timeout},
};

use super::ovsdb::{self, Call, pairs};
use crate::index::wiring::{Tag, Wiring};

/// In an interface's `external_ids`: the node whose agent made it.
const OWNER: &str = "kuryr-node";
/// Where Neutron's agent keeps a port that it has not wired.
const DEAD_VLAN: u64 = 4095;
/// How long OVN gets to forget the connections of a port's last holder.
const FORGET_DEADLINE: Duration = Duration::from_secs(30);
const RECONNECT: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));

#[derive(Clone, Debug, Default)]
pub struct Interface {
    pub name: String,
    pub port_id: String,
    pub ours: bool,
    /// vswitchd has opened the link.
    pub open: bool,
    pub ovn_installed: bool,
    /// Why vswitchd cannot open it.
    pub error: String,
}

/// Rows by their UUIDs.
#[derive(Default)]
pub struct State {
    /// Why there is no connection, while there is none. The rows are then empty.
    lost: Option<String>,
    calls: Option<mpsc::UnboundedSender<Call>>,
    bridges: HashMap<String, String>,
    ports: HashMap<String, String>,
    /// The ports, by name, that Neutron's agent has put on a local VLAN.
    tagged: HashSet<String>,
    interfaces: HashMap<String, Interface>,
    /// Counts what makes the agent's wiring worth another look: connections, and interfaces that went away.
    pub upsets: u64,
}

impl State {
    pub fn connected(&self) -> Result<&mpsc::UnboundedSender<Call>> {
        let why = self.lost.as_deref().unwrap_or("not yet");
        self.calls.as_ref().with_context(|| format!("no connection to the switch: {why}"))
    }

    pub fn has_bridge(&self, name: &str) -> bool {
        self.bridges.values().any(|bridge| bridge == name)
    }

    pub fn interfaces(&self) -> impl Iterator<Item = &Interface> {
        self.interfaces.values()
    }

    pub fn interface(&self, wiring: &Wiring) -> Option<&Interface> {
        let name = wiring.link_on_switch();
        self.interfaces().find(|interface| interface.name == name && interface.port_id == wiring.port_id)
    }

    /// Why the port passes no traffic. `active` is the ledger's word for it, which counts only where this node
    /// runs no OVN, and may date from an earlier plug: the VLAN shows that Neutron's agent has seen this one.
    pub fn hindrance(&self, wiring: &Wiring, active: bool) -> Option<String> {
        let inactive = || match wiring.kind {
            Kind::Macvlan => "the VM's port has no address pair for it".into(),
            _ => "Neutron does not report it ACTIVE".into(),
        };
        if !wiring.kind.is_on_switch() {
            return (!active).then(inactive);
        }
        match self.interface(wiring) {
            None => Some("the switch has lost it".into()),
            Some(it) if !it.open => Some(format!("ovs-vswitchd has not opened it: {:?}", it.error)),
            Some(it) if it.ovn_installed => None,
            Some(_) if wiring.ovn => Some("ovn-controller has not installed its flows".into()),
            Some(it) => (!active || !self.tagged.contains(&it.name)).then(inactive),
        }
    }

    pub fn update(&mut self, tables: &Value, node: &str) {
        let rows = |table: &str| {
            tables[table].as_object().into_iter().flatten().map(|(uuid, row)| (uuid, &row["new"]))
        };
        for row in tables["Port"].as_object().into_iter().flat_map(|rows| rows.values()) {
            match (row["new"]["name"].as_str(), row["old"]["name"].as_str()) {
                (Some(name), _) if row["new"]["tag"].as_u64().is_some_and(|tag| tag != DEAD_VLAN) => {
                    self.tagged.insert(name.to_owned())
                }
                (new, old) => self.tagged.remove(new.or(old).unwrap_or_default()),
            };
        }
        for (table, names) in [("Bridge", &mut self.bridges), ("Port", &mut self.ports)] {
            for (uuid, row) in rows(table) {
                match row["name"].as_str() {
                    Some(name) => names.insert(uuid.clone(), name.to_owned()),
                    None => names.remove(uuid),
                };
            }
        }
        for (uuid, row) in rows("Interface") {
            let Some(name) = row["name"].as_str() else {
                self.upsets += u64::from(self.interfaces.remove(uuid).is_some_and(|it| it.ours));
                continue;
            };
            let ids: HashMap<_, _> = pairs(&row["external_ids"]).collect();
            let interface = Interface {
                name: name.to_owned(),
                port_id: ids.get("iface-id").copied().unwrap_or_default().to_owned(),
                ours: ids.get(OWNER) == Some(&node),
                open: row["ofport"].as_i64().is_some_and(|number| number > 0),
                ovn_installed: ids.get("ovn-installed") == Some(&"true"),
                error: row["error"].as_str().unwrap_or_default().to_owned(),
            };
            self.interfaces.insert(uuid.clone(), interface);
        }
    }
}

pub struct Switch {
    pub state: watch::Receiver<State>,
    node: String,
    deadline: Duration,
}

impl Switch {
    pub fn start(service: &mut Service, settings: &OsVifOvs, node: &str) -> Self {
        let usual =
            || vec![Ovsdb::Unix("/run/openvswitch/db.sock".into()), Ovsdb::Tcp("127.0.0.1:6640".into())];
        let addresses = settings.ovsdb_connection.clone().map_or_else(usual, |address| vec![address]);
        let (sender, state) = watch::channel(State::default());
        service.spawn(stay_connected(addresses, node.to_owned(), sender));
        Self { state, node: node.to_owned(), deadline: settings.ovs_vsctl_timeout }
    }

    async fn transact(&self, operations: Vec<Value>) -> Result<Vec<Value>> {
        let (reply, answer) = oneshot::channel();
        let params = std::iter::once(json!("Open_vSwitch")).chain(operations).collect();
        let _ = self.state.borrow().connected()?.send(Call { method: "transact", params, reply });
        let answer = timeout(self.deadline, answer).await.context("the switch does not answer")?;
        ovsdb::results(answer.context("the connection to the switch broke")??)
    }

    /// For a port that has been unplugged. Plugged again before OVN has seen it go, it would keep its last
    /// holder's connections.
    pub async fn plug_afresh(&self, wiring: &Wiring, socket: Option<&Path>) -> Result<()> {
        let deadline = Instant::now() + FORGET_DEADLINE;
        while wiring.ovn && self.tracks(wiring).await? {
            let is_early = Instant::now() < deadline;
            ensure!(is_early, "OVN still tracks the port's old connections; is ovn-controller running?");
            sleep(Duration::from_millis(20)).await;
        }
        self.plug(wiring, socket).await
    }

    /// `socket` is where the pod has that of a vhost-user port.
    pub async fn plug(&self, wiring: &Wiring, socket: Option<&Path>) -> Result<()> {
        let name = wiring.link_on_switch();
        let ids = [
            ("iface-id", wiring.port_id.as_str()),
            ("iface-status", "active"),
            ("attached-mac", &wiring.mac),
            ("vm-uuid", "kuryr"),
            (OWNER, &self.node),
        ];
        let mut interface = json!({"name": name, "external_ids": ["map", ids]});
        match socket {
            None => {}
            Some(_) if wiring.vhost_client => interface["type"] = json!("dpdkvhostuser"),
            Some(path) => {
                interface["type"] = json!("dpdkvhostuserclient");
                interface["options"] = json!(["map", [["vhost-server-path", path]]]);
            }
        }
        let port = json!({"name": name, "interfaces": ["named-uuid", "interface"]});
        let results = self.transact(vec![
            json!({"op": "insert", "table": "Interface", "uuid-name": "interface", "row": interface}),
            json!({"op": "insert", "table": "Port", "uuid-name": "port", "row": port}),
            json!({"op": "mutate", "table": "Bridge", "where": [["name", "==", wiring.bridge]],
                   "mutations": [["ports", "insert", ["named-uuid", "port"]]]}),
        ]);
        let results = results.await.with_context(|| format!("cannot add {name} to the switch"))?;
        let has_bridge = results.get(2).is_some_and(|result| result["count"] == 1);
        ensure!(has_bridge, "the switch has no bridge {}", wiring.bridge);
        Ok(())
    }

    /// The database drops a port, and its interface, once no bridge refers to it.
    pub async fn unplug(&self, tag: &Tag) -> Result<()> {
        let names = tag.on_switch();
        let removals: Vec<_> = {
            let state = self.state.borrow();
            state.connected()?;
            let ports = state.ports.iter().filter(|(_, name)| names.contains(name));
            let removal = |(uuid, _)| {
                json!({"op": "mutate", "table": "Bridge", "where": [["ports", "includes", ["uuid", uuid]]],
                       "mutations": [["ports", "delete", ["uuid", uuid]]]})
            };
            ports.map(removal).collect()
        };
        if !removals.is_empty() {
            let removed = self.transact(removals).await;
            removed.with_context(|| format!("cannot remove {} from the switch", names[0]))?;
        }
        Ok(())
    }

    /// Leaves the port on the switch, as if the original had plugged it.
    pub async fn disown(&self, wiring: &Wiring) -> Result<()> {
        let mutation = json!({"op": "mutate", "table": "Interface", "where": [["name", "==", wiring.link_on_switch()]],
                              "mutations": [["external_ids", "delete", ["set", [OWNER]]]]});
        self.transact(vec![mutation]).await.map(drop)
    }

    /// Whether OVN still keeps a connection tracking zone for the port. It flushes a zone when it lets go of it.
    async fn tracks(&self, wiring: &Wiring) -> Result<bool> {
        let select = json!({"op": "select", "table": "Bridge", "where": [["name", "==", wiring.bridge]], "columns": ["external_ids"]});
        let (results, zone) = (self.transact(vec![select]).await?, format!("ct-zone-{}", wiring.port_id));
        Ok(results.iter().any(|result| pairs(&result["rows"][0]["external_ids"]).any(|(key, _)| key == zone)))
    }
}

async fn stay_connected(addresses: Vec<Ovsdb>, node: String, state: watch::Sender<State>) -> Result<()> {
    let mut backoff = RECONNECT;
    loop {
        let mut failures = Vec::new();
        for address in &addresses {
            let (calls, queue) = mpsc::unbounded_channel();
            let tables = json!({
                "Bridge": {"columns": ["name"]},
                "Port": {"columns": ["name", "tag"]},
                "Interface": {"columns": ["name", "ofport", "error", "external_ids"]},
            });
            let mut calls = Some(calls);
            let on_update = |tables: &Value| {
                state.send_modify(|state| {
                    if let Some(calls) = calls.take() {
                        (state.calls, state.upsets) = (Some(calls), state.upsets + 1);
                    }
                    state.update(tables, &node);
                });
            };
            let session =
                async { ovsdb::converse(ovsdb::connect(address).await?, tables, queue, on_update).await };
            failures.extend(session.await.err().map(|error| format!("{address}: {error:#}")));
            if calls.is_none() {
                backoff.reset();
                break;
            }
        }
        let lost = Some(failures.join("; "));
        state.send_modify(|state| *state = State { lost, upsets: state.upsets, ..State::default() });
        sleep(backoff.failed()).await;
    }
}
