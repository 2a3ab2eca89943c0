//! The real programs, over real sockets and in real time, with a generated cluster and the fake cloud.

mod agents;
mod api;
mod cluster;
mod programs;
mod proxies;
mod server;

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Result, ensure};
use serde_json::json;
use tokio::time::{Instant, interval, sleep};

use self::{
    agents::Agents,
    api::{Api, Real},
    cluster::{OPEN, PODS_PER_NODE, Shape},
    programs::Programs,
    proxies::Proxies,
    server::Server,
};
use crate::{kubernetes::ApiServer, process::ROLES};

const SECOND: Duration = Duration::from_secs(1);
/// Pods a second.
const TARGET_RATE: u32 = 500;
const PATIENCE: Duration = Duration::from_secs(1800);

struct Trial {
    shape: Shape,
    server: Arc<Server>,
    agents: Arc<Agents>,
    programs: Programs,
    figures: Vec<(String, String)>,
}

/// Gives each figure's name and value.
pub async fn measure(program: &str, nodes: usize, has_real_api: bool) -> Result<Vec<(String, String)>> {
    kuryr_runtime::allow_open_files();
    let api = match has_real_api {
        true => Api::Real(Real::connect().await?),
        false => Api::Fake(ApiServer::new(fastrand::Rng::with_seed(1)).into()),
    };
    let (shape, server) = (Shape { nodes }, Server::start(api).await?);
    let mut programs = Programs::new(program, &shape.found(&server).await)?;
    programs.start()?;
    let agents = Agents::start(&server, &programs.config()?, shape).await?;
    let mut trial = Trial { shape, server, agents, programs, figures: Vec::new() };
    trial.fill().await?;
    trial.cold_start().await?;
    for offered in [TARGET_RATE, 200, 100] {
        trial.assign_from_the_pool(offered).await?;
    }
    trial.start_under_policy().await?;
    trial.note_peak_memory("Peak memory since the cold start")?;
    trial.note("Watches on the API server", trial.server.watches());
    trial.follow_services().await?;
    trial.agents.stop.cancel();
    trial.programs.discard_logs();
    Ok(trial.figures)
}

impl Trial {
    fn note(&mut self, name: &str, value: impl ToString) {
        eprintln!("{name}: {}", value.to_string());
        self.figures.push((name.into(), value.to_string()));
    }

    fn note_peak_memory(&mut self, name: &str) -> Result<()> {
        let each = Vec::from_iter(self.programs.peak_memory()?.iter().map(|bytes| (bytes >> 20).to_string()));
        self.note(&format!("{name}: {}", ROLES.join(", ")), format!("{} MiB", each.join(", ")));
        Ok(())
    }

    fn note_processor_times(&mut self, name: &str, before: &[Duration], factor: f64) -> Result<()> {
        let used =
            self.programs.processor_times()?.into_iter().zip(before).map(|(now, before)| now - *before);
        let each = Vec::from_iter(used.map(|time| format!("{:.1}", time.as_secs_f64() * factor)));
        self.note(&format!("{name}: {}, the fakes", ROLES.join(", ")), each.join(", "));
        Ok(())
    }

    async fn until(&mut self, what: &str, is_done: impl AsyncFn(&Self) -> bool) -> Result<()> {
        let start = Instant::now();
        while !is_done(self).await {
            self.programs.check()?;
            ensure!(start.elapsed() < PATIENCE, "waited in vain until {what}");
            sleep(SECOND / 20).await;
        }
        eprintln!("{what} after {:.1?}", start.elapsed());
        Ok(())
    }

    async fn until_quiet(&mut self) -> Result<()> {
        // The pool budget is shared out less often in a larger cluster.
        let (start, lull) = (Instant::now(), 10 * SECOND + SECOND * self.shape.nodes as u32 / 500);
        let is_quiet = async |it: &Self| start.max(*it.server.last_write.lock()).elapsed() > lull;
        self.until("nothing is written", is_quiet).await
    }

    async fn until_served(&mut self) -> Result<()> {
        self.until("every pod is served", async |it| it.agents.waiting() == 0).await
    }

    /// Kuryr itself makes all records and resources.
    async fn fill(&mut self) -> Result<()> {
        let (shape, pods) = (self.shape, self.shape.nodes * PODS_PER_NODE);
        self.note("Nodes", shape.nodes);
        shape.add_policies(&self.server.api).await;
        self.until_quiet().await?;
        let start = Instant::now();
        for number in 0..pods {
            self.agents.add(shape.pod(number));
            if number % 1000 == 999 {
                let what = format!("most of {} pods are served", number + 1);
                self.until(&what, async |it| it.agents.waiting() < 2000).await?;
            }
        }
        self.until_served().await?;
        self.until("every pod has its record", async |it| it.server.api.count("kuryrports").await == pods)
            .await?;
        let running = std::mem::take(&mut *self.agents.running.lock());
        shape.add_services(&self.server.api, running).await;
        let (services, policies) = (shape.services(), self.server.api.count("networkpolicies").await);
        let balancers = |it: &Self| it.server.cloud.lock().octavia.all("loadbalancer").count();
        self.until("every Service has a load balancer", async |it| {
            it.server.api.count("kuryrloadbalancers").await == services && balancers(it) >= services
        })
        .await?;
        self.until_quiet().await?;
        ensure!(balancers(self) == services, "{services} Services have {} load balancers", balancers(self));
        self.note("Pods, Services, policies", format!("{pods}, {services}, {policies}"));
        self.note(
            "Time to make all their resources and records",
            format!("{:.0?}", *self.server.last_write.lock() - start),
        );
        self.note_peak_memory("↳ peak memory")?;
        self.agents.take_waits();
        Ok(())
    }

    async fn cold_start(&mut self) -> Result<()> {
        self.programs.stop().await?;
        let (start, writes) = (Instant::now(), self.server.cloud_writes.load(Relaxed));
        self.agents.add(cluster::pod(OPEN, "first", "any", self.shape.nodes - 1));
        self.programs.start()?;
        let before = self.programs.processor_times()?;
        self.until_served().await?;
        self.note("Cold start, until a new pod is served", format!("{:.1?}", start.elapsed()));
        self.note_processor_times("↳ CPU time, in s", &before, 1.0)?;
        self.programs.until_ready().await?;
        self.note("↳ until each service has compared all with the cloud", format!("{:.1?}", start.elapsed()));
        self.until_quiet().await?;
        self.note("↳ cloud writes", self.server.cloud_writes.load(Relaxed) - writes);
        self.agents.take_waits();
        Ok(())
    }

    /// For ten seconds at most. No node gets more pods than it has in the pool.
    async fn assign_from_the_pool(&mut self, offered: u32) -> Result<()> {
        let (start, mut pace, count) =
            (Instant::now(), interval(SECOND / offered), (10 * offered as usize).min(2 * self.shape.nodes));
        let before = self.programs.processor_times()?;
        for number in 0..count {
            pace.tick().await;
            self.agents.add(cluster::pod(
                OPEN,
                &format!("warm-{offered}-{number}"),
                "any",
                number % self.shape.nodes,
            ));
        }
        self.until_served().await?;
        let (rate, waits) = (count as f64 / start.elapsed().as_secs_f64(), self.agents.take_waits());
        self.note(&format!("Pods served from the pool a second, of {offered} offered"), format!("{rate:.0}"));
        let [median, tail] = [50, 99].map(|share| waits[waits.len() * share / 100]);
        self.note("↳ creation until the agent hears: median, p99", format!("{median:.0?}, {tail:.0?}"));
        self.until_quiet().await?;
        // At the lower rates, most of it would be the time between the pods.
        if offered == TARGET_RATE {
            self.note_processor_times("↳ CPU time for a pod, in ms", &before, 1000.0 / count as f64)?;
        }
        Ok(())
    }

    /// A change is a new EndpointSlice with one endpoint, for a Service that is not there, so that only the watcher works.
    async fn follow_services(&mut self) -> Result<()> {
        const CHANGES: usize = 20;
        let (agents, watcher_s) =
            (self.shape.nodes, |it: &Self| anyhow::Ok(it.programs.processor_times()?[0]));
        let (start, before) = (Instant::now(), watcher_s(self)?);
        let proxies = Proxies::start(&self.programs.config()?, agents).await?;
        let (time, bytes) =
            ((watcher_s(self)? - before) / agents as u32, proxies.bytes.swap(0, Relaxed) / agents);
        self.note("Every agent takes all Services at once", format!("{:.1?}", start.elapsed()));
        self.note("↳ the watcher's CPU time and bytes for each", format!("{time:.1?}, {} KiB", bytes >> 10));

        let before = watcher_s(self)?;
        for number in 1..=CHANGES {
            let metadata = json!({"namespace": OPEN, "name": format!("change-{number}")});
            let endpoints = json!([{"addresses": ["192.0.2.1"]}]);
            let slice = json!({"metadata": metadata, "addressType": "IPv4", "endpoints": endpoints});
            self.server.api.create("endpointslices", slice).await;
            self.until("every agent has the change", async |_| {
                proxies.changes.load(Relaxed) >= number * agents
            })
            .await?;
        }
        let count = CHANGES * agents;
        let (time, bytes) = ((watcher_s(self)? - before) / count as u32, proxies.bytes.load(Relaxed) / count);
        self.note(
            "One change: the watcher's CPU time and bytes for each agent",
            format!("{time:.0?}, {bytes} B"),
        );
        self.note_peak_memory("↳ peak memory")?;
        proxies.stop.cancel();
        Ok(())
    }

    /// Each is a peer of two policies. What the services use meanwhile with nothing to do is taken off.
    async fn start_under_policy(&mut self) -> Result<()> {
        const COUNT: usize = 500;
        let (start, before, mut pace) =
            (Instant::now(), self.programs.processor_time()?, interval(SECOND / 50));
        for number in 0..COUNT {
            pace.tick().await;
            self.agents.add(self.shape.peer(number));
        }
        self.until_served().await?;
        self.until_quiet().await?;
        let (time, after) = (start.elapsed(), self.programs.processor_time()?);
        sleep(time).await;
        let idle = self.programs.processor_time()? - after;
        let each = (after - before).saturating_sub(idle) / COUNT as u32;
        self.note("CPU time of all services for one pod under policy", format!("{each:.1?}"));
        self.note(
            "Their share of one core when idle",
            format!("{:.0}%", 100.0 * idle.div_duration_f64(time)),
        );
        Ok(())
    }
}
