//! `kuryr sweep`: has every replica compare the cloud with the cluster now.

use std::{path::Path, time::Duration};

use anyhow::{Result, anyhow, bail, ensure};
use kuryr_proto::{
    SweepGroupsRequest, SweepRequest, SweepServicesRequest, ipam_port_client::IpamPortClient,
    lb_client::LbClient, policy_client::PolicyClient,
};
use serde::{Deserialize, Serialize};
use tonic::Code;

use crate::{
    cli::{Output, SweepArgs},
    operator::{connect, dial},
    pods::{self, RUNTIME_DIR},
    terminal::{progress, table},
};

/// Networks and groups can go only after their ports, so ipam-port comes first, and again.
const ORDER: [&str; 4] = ["ipam-port", "lb", "ipam-port", "policy"];
const DEADLINE: Duration = Duration::from_secs(600);

#[derive(Default, Serialize, Deserialize)]
struct Swept {
    service: String,
    node: String,
    /// Its ports, load balancers or groups.
    resources: u32,
    withheld: u32,
}

pub async fn run(SweepArgs { max_orphans, operator: args }: SweepArgs) -> Result<()> {
    let client = connect(args.kubeconfig.as_deref(), &args.settings.config.sources).await?;
    let (mut all, bar) = (Vec::<Swept>::new(), progress("Sweeping", ORDER.len()));
    for service in ORDER {
        all.retain(|it| it.service != service);
        let replicas = pods::serving(&client, service, None).await?;
        if replicas.is_empty() {
            all.push(sweep(service, max_orphans).await?);
        }
        for pod in &replicas {
            let json =
                pods::run(&client, pod, &["local", "sweep", service, &max_orphans.to_string()], DEADLINE)
                    .await?;
            all.push(Swept { node: pods::node_of(pod).into(), ..serde_json::from_str(&json)? });
        }
        bar.inc(1);
    }
    drop(bar);
    let row =
        |it: &Swept| [it.service.clone(), it.node.clone(), it.resources.to_string(), it.withheld.to_string()];
    args.output.show(&all, || table(["SERVICE", "NODE", "RESOURCES", "WITHHELD"], all.iter().map(row)))?;
    let advice = "see them with `kuryr audit`, and consent with --max-orphans";
    ensure!(all.iter().all(|it| it.withheld == 0), "some orphans are held back; {advice}");
    Ok(())
}

pub async fn of_this_host(service: &str, max_orphans: u32) -> Result<()> {
    Output::Json.show(&sweep(service, max_orphans).await?, String::new)
}

async fn sweep(service: &str, max_orphans: u32) -> Result<Swept> {
    let advice = "no pod runs it either; see `kuryr status`, or run this on the controller's host";
    let channel = dial(Path::new(RUNTIME_DIR), service, service, advice).await?;
    let counts = match service {
        "ipam-port" => IpamPortClient::new(channel)
            .sweep(SweepRequest { max_orphans })
            .await
            .map(|it| (it.get_ref().ports, it.get_ref().withheld)),
        "lb" => LbClient::new(channel)
            .sweep(SweepServicesRequest { max_orphans })
            .await
            .map(|it| (it.get_ref().load_balancers, it.get_ref().withheld)),
        "policy" => PolicyClient::new(channel)
            .sweep(SweepGroupsRequest { max_orphans })
            .await
            .map(|it| (it.get_ref().groups, it.get_ref().withheld)),
        _ => bail!("{service} does not sweep"),
    };
    let (resources, withheld) = match counts {
        // The configuration has turned it off.
        Err(status) if status.code() == Code::Unimplemented => (0, 0),
        counts => counts.map_err(|status| anyhow!("{service}: {}", status.message()))?,
    };
    Ok(Swept { service: service.into(), resources, withheld, ..Swept::default() })
}
