//! `kuryr explain`. It needs only the caller's own rights, and tells as much as those show.

use anyhow::{Result, ensure};

use crate::{
    cli::ExplainArgs,
    installation::Installation,
    operator::connect,
    terminal::progress,
    way::{self, Name},
};

pub async fn run(ExplainArgs { from, to, port, namespace, operator: args }: ExplainArgs) -> Result<()> {
    let client = connect(args.kubeconfig.as_deref(), &args.settings.config.sources).await?;
    let namespace = namespace.as_deref().unwrap_or(client.default_namespace());
    let (from, to, busy) =
        (Name::parse(&from, namespace)?, Name::parse(&to, namespace)?, progress("Following it", 0));
    let installation = Installation::read(&client, &args.settings).await;
    let way =
        way::trace(&client, installation.as_ref().map_err(|error| format!("{error:#}")), &from, &to, &port)
            .await?;
    drop(busy);
    args.output.show(&way, || way.to_string())?;
    ensure!(way.has_neutron_s_consent(), "Neutron disagrees with the policies");
    Ok(())
}
