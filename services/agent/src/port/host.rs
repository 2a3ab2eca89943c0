//! The port through which the node itself reaches pods and Services. Its sandbox is the host.

use anyhow::{Context, Result};
use kuryr_records::binding::HOST_LINK;
use rtnetlink::Handle;
use tokio::sync::watch;

use crate::{
    binding,
    index::{
        Index,
        wiring::{Tag, Wiring},
    },
    system::{
        Locked, System, addressing,
        attachments::{Attachment, HOST},
        links,
    },
};

pub struct Host<'a> {
    pub system: &'a System,
    pub index: &'a watch::Receiver<Index>,
}

impl Host<'_> {
    /// False if the port is not the host's.
    pub async fn tend(&self, port: &Locked<'_>) -> Result<bool> {
        let present = self.system.attachments.of_port(&port.tag).filter(Attachment::is_hosts);
        let (wanted, given_up) = {
            let index = self.index.borrow();
            let host = index.ledger().and_then(|ledger| ledger.host.as_ref());
            let wanted = host.filter(|host| Tag::of(&host.port_id) == port.tag);
            // A ledger that is lost, or being rebuilt, must not cut the node off.
            let unwanted = index.ledger().filter(|_| index.is_stored).is_some_and(|ledger| {
                let is_nested = self.system.driver(ledger).is_nested();
                self.system.config.host_port.subnets.is_empty() || (is_nested && !ledger.ports.is_empty())
            });
            let attachment = |host| {
                let wiring = Wiring::of_host(host, &self.system.defaults);
                Attachment::new(HOST.to_owned(), HOST_LINK.to_owned(), wiring, index.ledger_version)
            };
            (wanted.map(attachment), unwanted)
        };
        match (wanted, present) {
            (None, None) => return Ok(false),
            (None, Some(_)) if given_up => port.detach().await?,
            (None, Some(present)) => self.plug(port, present.clone(), Some(present)).await?,
            (Some(wanted), None) if self.is_plugged_by_another(&wanted.wiring) => {
                self.route_through(wanted.wiring).await?
            }
            (Some(wanted), present) => self.plug(port, wanted, present).await?,
        }

        Ok(true)
    }

    async fn plug(&self, port: &Locked<'_>, wanted: Attachment, present: Option<Attachment>) -> Result<()> {
        let (host, binding, new) = (&self.system.host, binding::of(&wanted.wiring), wanted.wiring.clone());
        let link = host.link(HOST_LINK.into()).await?;
        let fits = link.is_some_and(|link| link.mac == new.mac && link.mtu == new.mtu);
        let Some(present) = present.filter(|_| fits) else {
            binding.plug(port, &new).await?;
            port.attach(wanted, host).await?;
            tracing::info!("plugged the host's port {} as {HOST_LINK}", new.port_id);
            return Ok(());
        };
        // In place, so that no connection of the host's breaks.
        binding.mend(port, &wanted).await?;
        if present.wiring != new || binding.check(port, &wanted, host).await.is_err() {
            let update = async move |handle: &Handle| {
                addressing::retire(handle, HOST_LINK, &present.wiring, &new).await?;
                addressing::configure(handle, HOST_LINK, &new).await
            };
            host.run(update).await?;
            self.system.attachments.save(wanted)?;
        }
        Ok(())
    }

    fn is_plugged_by_another(&self, wiring: &Wiring) -> bool {
        self.system.switch.state.borrow().interfaces().any(|it| it.port_id == wiring.port_id && !it.ours)
    }

    /// The operator's own link gets only the routes that it lacks.
    async fn route_through(&self, wiring: Wiring) -> Result<()> {
        let add = async move |handle: &Handle| {
            let link = links::with_mac(handle, &wiring.mac).await?;
            let link = link.with_context(|| {
                format!("the host's port is on the switch, but no link has its MAC {}", wiring.mac)
            })?;
            addressing::add_routes(handle, link.index, &wiring.routes, &wiring).await
        };
        self.system.host.run(add).await
    }
}
