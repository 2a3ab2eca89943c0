//! `kuryr upgrade`: what comes before a takeover from the original.

mod legacy;
mod preview;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use comfy_table::{Table, presets};

use crate::{
    cli::OperatorArgs,
    installation::Installation,
    operator::connect,
    snapshot::Snapshot,
    terminal::{Finding, exit_code, plain, progress, table},
};

pub async fn check(args: OperatorArgs) -> Result<ExitCode> {
    let client = connect(args.kubeconfig.as_deref(), &args.settings.config.sources).await?;
    let (cluster, installation) =
        (Snapshot::read(&client, None).await?, Installation::read(&client, &args.settings).await?);
    let mut findings = legacy::Legacy::read(&client, &cluster, &installation.config).await?.findings();
    let problems = super::doctor::configuration(&installation.config);
    findings.extend(problems.into_iter().map(|finding| Finding { check: "Configuration", ..finding }));
    if installation.config.require_controller().is_ok() {
        findings.extend(preview::read(&installation, &cluster).await?);
        let neutron = installation.cloud()?.neutron(kuryr_cloud::Priority::Urgent);
        let changes = super::doctor::changes::list(&client, &installation.config, &cluster, &neutron).await?;
        findings.extend(changes.into_iter().map(|finding| Finding { check: "Safe defaults", ..finding }));
    }
    args.output.show(&findings, || as_the_original_s(&findings))?;
    Ok(exit_code(&findings))
}

/// Scripts read this layout.
fn as_the_original_s(findings: &[Finding]) -> String {
    let mut table = Table::new();
    table.load_style(presets::ASCII_FULL).set_header(["Upgrade Check Results"]);
    for finding in findings {
        let Finding { check, result, details, .. } = finding;
        let head = format!("Check: {check}\nResult: {result:?}\nDetails: {}", plain(details));
        table.add_row([[vec![head], finding.notes()].concat().join("\n")]);
    }
    table.trim_fmt() + "\n"
}

pub async fn convert(args: OperatorArgs) -> Result<()> {
    let client = connect(args.kubeconfig.as_deref(), &args.settings.config.sources).await?;
    let (cluster, installation) =
        (Snapshot::read(&client, None).await?, Installation::read(&client, &args.settings).await?);
    let legacy = legacy::Legacy::read(&client, &cluster, &installation.config).await?;
    let (bar, mut written) = (progress("Converting", legacy.records.len()), Vec::new());
    for record in bar.wrap_iter(legacy.records.iter()) {
        record.create(&client).await?;
        written.push(record.to_string());
    }
    drop(bar);
    args.output.show(&written, || table(["CREATED"], written.iter().map(|name| [name.clone()])))?;
    ensure!(legacy.malformed.is_empty(), "these cannot be read:\n{}", plain(&legacy.malformed.join("; ")));
    Ok(())
}
