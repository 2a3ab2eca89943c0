//! `kuryr explain`. The policy service has both the cluster and the cloud in reach, so this only asks it.

use anyhow::{Context, Result, anyhow, ensure};
use kuryr_proto::{ExplainRequest, explain_response::Side, policy_client::PolicyClient};

use crate::{cli::ExplainArgs, operator::dial, terminal::print};

pub async fn run(ExplainArgs { source, destination, port, runtime_dir }: ExplainArgs) -> Result<()> {
    let (number, protocol) = port.split_once('/').unwrap_or((&port, "TCP"));
    let (number, protocol) =
        (number.parse().with_context(|| format!("{port:?} is not a port"))?, protocol.to_uppercase());
    let advice = "with policy on, run `kubectl exec -n kube-system deploy/kuryr-policy -- kuryr explain ...`";
    let channel = dial(&runtime_dir, "policy", "policy service", advice).await?;
    let request = ExplainRequest {
        source: source.clone(),
        destination: destination.clone(),
        protocol: protocol.clone(),
        port: number,
    };
    let answer = PolicyClient::new(channel).explain(request).await;
    let answer = answer.map_err(|status| anyhow!("{}", status.message()))?.into_inner();
    let (egress, ingress) = (answer.egress.unwrap_or_default(), answer.ingress.unwrap_or_default());
    print(&format!(
        "{source} ({}) to {destination} ({}) on {number}/{protocol}: {}\negress: {}\ningress: {}\n",
        answer.source_address,
        answer.destination_address,
        if egress.allowed && ingress.allowed { "allowed" } else { "denied" },
        describe(&egress, &source),
        describe(&ingress, &destination),
    ))?;
    ensure!(agrees(&egress) && agrees(&ingress), "Neutron disagrees with the policies");
    Ok(())
}

fn agrees(side: &Side) -> bool {
    side.allowed != side.rule_id.is_empty()
}

fn describe(side: &Side, pod: &str) -> String {
    let verdict = match (side.isolated_by.is_empty(), side.allowed) {
        (true, _) => format!("allowed, as no policy isolates {pod}"),
        (false, true) => format!("allowed by rule {} of the policy {}", side.policy_rule, side.policy),
        (false, false) => format!("denied, as no rule of {} allows it", side.isolated_by.join(" or ")),
    };
    let rule = match side.rule_id.as_str() {
        "" => "no rule of the port's groups allows it".to_owned(),
        id => format!("the rule {id} of the group {}", side.group_id),
    };
    format!("{verdict}\n  Neutron {}: {rule}", if agrees(side) { "agrees" } else { "disagrees" })
}
