//! `kuryr doctor`. Each check gives its findings, and one that cannot run hides no other.

mod account;
pub mod changes;
pub mod layout;
mod nodes;

use std::process::ExitCode;

use anyhow::Result;
use kube::Client;
use kuryr_cloud::{Account, Cloud, Priority, neutron::Neutron, octavia::Octavia};
use kuryr_config::{Config, VifDriver};
use kuryr_proto::Node;

use crate::{
    cli::OperatorArgs,
    installation::Installation,
    kube_proxy, node_local_dns,
    operator::connect,
    snapshot::Snapshot,
    terminal::{Finding, Verdict, exit_code, plain, progress},
};

struct Doctor<'a> {
    config: &'a Config,
    client: &'a Client,
    cluster: &'a Snapshot,
    neutron: Neutron,
    octavia: Octavia,
    account: Account,
}

#[derive(Default)]
struct Report(Vec<Finding>);

impl Report {
    fn add(&mut self, check: &'static str, found: Result<Vec<Finding>>) {
        let unable =
            |error| Finding::failure(format!("{error:#}"), "put that right, so that this check can run");
        let mut found = found.unwrap_or_else(|error| vec![unable(error)]);
        found.extend(found.is_empty().then(|| Finding::success("")));
        self.0.extend(found.into_iter().map(|finding| Finding { check, ..finding }));
    }

    fn for_people(&self) -> String {
        let lines = self.0.iter().flat_map(|finding| {
            let result = format!("{:?}", finding.result);
            let head = format!("{result:9}{:15}{}", finding.check, plain(&finding.details));
            [head].into_iter().chain(finding.notes().into_iter().map(|note| format!("{:24}{note}", "")))
        });
        lines.map(|line| line.trim_end().to_owned() + "\n").collect()
    }
}

pub async fn run(args: OperatorArgs) -> Result<ExitCode> {
    let client = connect(args.kubeconfig.as_deref(), &args.settings.config.sources).await?;
    let installation = Installation::read(&client, &args.settings).await?;
    let (config, mut report) = (&installation.config, Report::default());
    let cluster = Snapshot::read(&client, None).await?;
    report.add("configuration", Ok(configuration(config)));
    let login = async {
        let cloud = installation.cloud()?;
        anyhow::Ok((cloud.authenticate().await?, cloud))
    };
    match login.await {
        Err(error) => {
            let fix =
                "correct [neutron] or clouds.yaml; `openstack token issue` must work with the same values";
            report.add("credentials", Ok(vec![Finding::failure(format!("{error:#}"), fix)]));
        }
        Ok((account, cloud)) => {
            let doctor = Doctor::new(config, &client, &cluster, &cloud, account);
            let busy = progress("Checking the cloud", 0);
            report.add("credentials", doctor.roles().await);
            doctor.check_abilities(&mut report).await;
            report.add("changes", changes::list(&client, config, &cluster, &doctor.neutron).await);
            doctor.check_layout(&mut report).await;
            drop(busy);

            report.add("agents", Ok(doctor.agents().await));
        }
    }
    report.add("kube-proxy", kube_proxy::check(&client, config, &cluster).await.map(Vec::from_iter));
    report.add("DNS", node_local_dns::check(&client, &cluster).await.map(Vec::from_iter));
    report.add("services", Ok(services(&cluster)));
    args.output.show(&report.0, || report.for_people())?;
    Ok(exit_code(&report.0))
}

/// What `kuryr init` has to say of the cloud and the cluster, for the settings that it has written.
pub async fn preflight(
    config: &Config,
    client: &Client,
    cluster: &Snapshot,
    cloud: &Cloud,
    node_groups: Option<Finding>,
) -> Result<String> {
    let (doctor, mut report) =
        (Doctor::new(config, client, cluster, cloud, cloud.authenticate().await?), Report::default());
    doctor.check_abilities(&mut report).await;
    report.add("node groups", Ok(Vec::from_iter(node_groups)));
    report.add("kube-proxy", kube_proxy::check(client, config, cluster).await.map(Vec::from_iter));
    report.add("DNS", node_local_dns::check(client, cluster).await.map(Vec::from_iter));
    report.add("pod network", Ok(other_network(cluster)));
    report
        .0
        .retain(|it| it.result != Verdict::Success || (it.check == "provider" && doctor.makes_balancers()));
    Ok(report.for_people())
}

pub fn configuration(config: &Config) -> Vec<Finding> {
    let fix = "edit kuryr.conf; `kuryr check-config` shows the effective settings";
    let gaps = config.require_controller().err().map(|gaps| gaps.to_string()).unwrap_or_default();
    let warnings = config.warnings.iter().cloned().chain(config.controller_warnings());
    let failures = gaps.lines().map(|gap| Finding::failure(gap, fix));
    failures.chain(warnings.map(|it| Finding::warning(it, fix))).collect()
}

/// A node is ready only once it has a pod network.
fn other_network(cluster: &Snapshot) -> Vec<Finding> {
    let ready = cluster.nodes.values().filter(|node| node.ready && cluster.workers.is_empty());
    let ready = Vec::from_iter(ready.map(|node| node.name.clone()));
    let fix = "uninstall it, and remove its file from each node's /etc/cni/net.d; the runtime takes the first by name";
    let finding = Finding::warning("these nodes have a pod network already", fix);
    Vec::from_iter((!ready.is_empty()).then(|| finding.about(ready)))
}

fn services(cluster: &Snapshot) -> Vec<Finding> {
    if cluster.workers.is_empty() {
        return vec![Finding::warning("Kuryr has not run in this cluster yet", "apply the overlay")];
    }
    let roles =
        cluster.workers.keys().map(String::as_str).filter(|role| *role != "watcher").chain(["watcher"]);
    let down = |role| {
        let fix = format!("see `kubectl -n kube-system logs deployment/kuryr-{role}`");
        Finding::failure(format!("no replica of {role} runs"), fix)
    };
    roles.filter(|role| !cluster.is_running(role)).map(down).collect()
}

impl<'a> Doctor<'a> {
    fn new(
        config: &'a Config,
        client: &'a Client,
        cluster: &'a Snapshot,
        cloud: &Cloud,
        account: Account,
    ) -> Self {
        let (neutron, octavia) = (cloud.neutron(Priority::Urgent), cloud.octavia(&config.octavia_defaults));
        Self { config, client, cluster, neutron, octavia, account }
    }

    async fn check_abilities(&self, report: &mut Report) {
        report.add("extensions", self.extensions().await);
        report.add("provider", self.provider().await);
        report.add("quota", self.quota().await);
        report.add("switches", self.switches().await);
    }

    fn has_role(&self, role: &str) -> bool {
        self.account.roles.iter().any(|it| it == role)
    }

    /// With no service subnet, the nodes serve every Service alone.
    fn makes_balancers(&self) -> bool {
        self.config.kubernetes.services && !self.config.neutron_defaults.service_subnets().is_empty()
    }

    fn driver_of(&self, node: &Node) -> VifDriver {
        VifDriver::parse(&node.vif_driver).unwrap_or(self.config.kubernetes.pod_vif_driver)
    }

    fn nodes_with(&self, driver: VifDriver) -> Vec<&Node> {
        let nodes = self.cluster.nodes.values().filter(|_| self.config.kubernetes.pods);
        nodes.filter(|node| self.driver_of(node) == driver).collect()
    }

    fn uses(&self, driver: VifDriver) -> bool {
        !self.nodes_with(driver).is_empty()
    }
}
