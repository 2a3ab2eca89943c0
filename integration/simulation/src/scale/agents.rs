//! An agent's subscription for each node, over TLS. A pod runs as soon as its node hears of its port.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use kuryr_config::Config;
use kuryr_proto::{Kind, object::Body};
use kuryr_records::Ledger;
use kuryr_runtime::{
    Service, Stop,
    k8s::Cluster,
    stream::{
        Change,
        subscription::{Source, Subscription},
    },
};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;

use super::{
    cluster::{Shape, node_name},
    server::Server,
};
use crate::kubernetes::key;

pub struct Agents {
    server: Arc<Server>,
    /// When each pod that has no port yet was created.
    waiting: Mutex<HashMap<(String, String), Instant>>,
    waits: Mutex<Vec<Duration>>,
    /// Each pod's address.
    pub running: Mutex<Vec<((String, String), String)>>,
    pub stop: Stop,
}

impl Agents {
    pub async fn start(server: &Arc<Server>, config: &Config, shape: Shape) -> Result<Arc<Self>> {
        let (waiting, waits, stop) = (Mutex::default(), Mutex::default(), Stop::new());
        let agents =
            Arc::new(Self { server: server.clone(), waiting, waits, running: Mutex::default(), stop });
        let source = Source::shared(config, &Cluster::new(&config.kubernetes).await?).context("no token")?;
        for node in (0..shape.nodes).map(node_name) {
            let (agents, service) = (agents.clone(), Service::new("agent", Stop::new()));
            let mut subscription =
                Subscription::new(&service, source.clone(), &[Kind::Pod, Kind::KuryrNode], &node);
            tokio::spawn(agents.stop.clone().run_until_cancelled_owned(async move {
                loop {
                    for change in subscription.next().await {
                        agents.hear(change).await;
                    }
                }
            }));
        }
        Ok(agents)
    }

    async fn hear(&self, change: Change) {
        let Change::Upsert(Body::KuryrNode(record)) = change else { return };
        for mut port in Ledger::from_wire(record).expect("a ledger that Kuryr wrote").ports {
            let Some(key) = port.holder.take().map(|holder| (holder.namespace, holder.name)) else {
                continue;
            };
            let Some(created) = self.waiting.lock().get(&key).copied() else { continue };
            self.waits.lock().push(created.elapsed());
            let ip = port.addresses[0].ip.to_string();
            self.server.api.run_pod(&key, &ip).await;
            self.running.lock().push((key.clone(), ip));
            self.waiting.lock().remove(&key);
        }
    }

    pub fn add(&self, pod: Value) {
        self.waiting.lock().insert(key(&pod), Instant::now());
        let server = self.server.clone();
        tokio::spawn(async move { server.api.create("pods", pod).await });
    }

    pub fn waiting(&self) -> usize {
        self.waiting.lock().len()
    }

    /// Those since the last call, sorted.
    pub fn take_waits(&self) -> Vec<Duration> {
        let mut waits = std::mem::take(&mut *self.waits.lock());
        waits.sort();
        waits
    }
}
