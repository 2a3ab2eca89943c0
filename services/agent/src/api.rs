//! The Agent gRPC service.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use anyhow::anyhow;
use futures::{StreamExt, future::join_all, stream::BoxStream};
use kuryr_proto::{
    self as proto, AddRequest, AddResponse, AttachmentId, add_response, agent_server::AgentServer,
    list_ports_response::WiredPort, port,
};
use kuryr_records::ledger::is_link_name;
use kuryr_runtime::{
    Service, Stop,
    process::{
        health::{Health, Probe},
        telemetry::{PodTrace, Proxy},
    },
};
use prometheus_client::metrics::{family::Family, histogram::Histogram};
use tonic::{Request, Response, Status, service::Routes};
use tracing::{Instrument, info_span};

use crate::{
    binding::Attached,
    index::wiring::{Tag, Wiring},
    port::cni::{Cni, Error},
};

type Reply<T> = Result<Response<T>, Status>;

struct Api {
    cni: Arc<Cni>,
    health: Health,
    stop: Stop,
    shim: Proxy,
    durations: Family<[(&'static str, &'static str); 2], Histogram>,
}

/// The original's buckets, and below them those in which our calls end.
fn histogram() -> Histogram {
    let quick = [0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0];
    let slow = (1..=18).map(|n| f64::from(n * 10));
    Histogram::new(quick.into_iter().chain(slow))
}

pub fn routes(cni: Cni, service: &mut Service) -> anyhow::Result<Routes> {
    let api = Api {
        cni: cni.into(),
        health: service.health.clone(),
        stop: service.stop.clone(),
        shim: Proxy::new("kuryr-cni")?,
        durations: Family::new_with_constructor(histogram),
    };
    let help = "Time of one CNI call";
    service.registry.register("kuryr_cni_request_duration_seconds", help, api.durations.clone());
    Ok(Routes::new(AgentServer::new(api)))
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        match &error {
            Error::Invalid(_) => Self::invalid_argument(error.to_string()),
            Error::Gone(_) => Self::not_found(error.to_string()),
            Error::TryLater(_) => Self::unavailable(error.to_string()),
            Error::Failed(_) => Self::internal(error.to_string()),
        }
    }
}

fn checked(id: Option<AttachmentId>) -> Result<AttachmentId, Error> {
    let id = id.filter(|id| !id.container_id.is_empty());
    let id = id.ok_or_else(|| Error::Invalid("CNI_CONTAINERID is empty".into()))?;
    // It becomes part of file names.
    if id.container_id.contains('/') {
        return Err(Error::Invalid(format!("CNI_CONTAINERID {:?} has a slash", id.container_id)));
    }
    if !is_link_name(&id.ifname) {
        return Err(Error::Invalid(format!("CNI_IFNAME {:?} is not a name that a link can have", id.ifname)));
    }
    Ok(id)
}

impl Api {
    /// A caller that hangs up must not leave a change half made, so the work runs as a task of its own.
    async fn carry_out<T: Send + 'static>(
        &self,
        command: &'static str,
        subject: String,
        work: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Result<T, Error> {
        let started = Instant::now();
        let result =
            tokio::spawn(work.in_current_span()).await.unwrap_or_else(|panic| Err(anyhow!(panic).into()));
        let labels = [("command", command), ("error", if result.is_ok() { "False" } else { "True" })];
        self.durations.get_or_create(&labels).observe(started.elapsed().as_secs_f64());
        result.inspect_err(|error| tracing::warn!("{command} for {subject:?} failed: {error}"))
    }

    async fn remove(&self, id: AttachmentId) -> Result<(), Error> {
        let cni = self.cni.clone();
        self.carry_out("DEL", id.container_id.clone(), async move { cni.del(&id).await }).await
    }
}

#[tonic::async_trait]
impl proto::agent_server::Agent for Api {
    async fn add(&self, request: Request<AddRequest>) -> Reply<AddResponse> {
        let (mut request, started) = (request.into_inner(), Instant::now());
        let id = checked(request.attachment.take())?;
        let pod = format!("{}/{}", request.pod_namespace, request.pod_name);
        let (trace, span) = (PodTrace::of(&request.pod_uid), info_span!("add", pod));
        let shim_started = match request.shim_started_ns {
            0 => SystemTime::now(),
            nanoseconds => SystemTime::UNIX_EPOCH + Duration::from_nanos(nanoseconds),
        };
        let (cni, abandoned) = (self.cni.clone(), self.stop.child_token());
        let _on_hang_up = abandoned.clone().drop_guard();
        let work = self.carry_out("ADD", pod.clone(), async move { cni.add(id, request, abandoned).await });
        let links = self.shim.around("ADD", trace, shim_started, span, work).await?;
        let ports: Vec<_> = links.iter().map(|(attachment, _)| attachment.wiring.port_id.as_str()).collect();
        let (ports, milliseconds) = (ports.join(", "), started.elapsed().as_millis());
        tracing::info!("pod {pod}: plugged the port {ports} in {milliseconds} ms");
        let mut interfaces = links.into_iter().map(added);
        let main = interfaces.next().unwrap_or_default();
        Ok(Response::new(AddResponse { extra: interfaces.collect(), ..main }))
    }

    async fn del(&self, request: Request<proto::DelRequest>) -> Reply<proto::DelResponse> {
        self.remove(request.into_inner().attachment.unwrap_or_default()).await?;
        Ok(Response::new(proto::DelResponse {}))
    }

    async fn check(&self, request: Request<proto::CheckRequest>) -> Reply<proto::CheckResponse> {
        let request = request.into_inner();
        self.cni.check(&checked(request.attachment)?, &request.netns).await?;
        Ok(Response::new(proto::CheckResponse {}))
    }

    async fn gc(&self, request: Request<proto::GcRequest>) -> Reply<proto::GcResponse> {
        let proto::GcRequest { network, valid } = request.into_inner();
        let mut stale = self.cni.system.attachments.all();
        stale.retain(|it| it.network == network && !it.is_hosts() && !valid.contains(&it.id()));
        let results = join_all(stale.iter().map(|attachment| self.remove(attachment.id()))).await;
        let failures: Vec<_> =
            results.into_iter().filter_map(|result| Some(result.err()?.to_string())).collect();
        if !failures.is_empty() {
            return Err(Status::internal(failures.join("; ")));
        }
        Ok(Response::new(proto::GcResponse {}))
    }

    async fn status(&self, _: Request<proto::StatusRequest>) -> Reply<proto::StatusResponse> {
        self.health.check(Probe::Alive).map_err(Status::unavailable)?;
        Ok(Response::new(proto::StatusResponse {}))
    }

    type ListTableStream = BoxStream<'static, Result<proto::TableEntry, Status>>;

    async fn list_table(&self, request: Request<proto::ListTableRequest>) -> Reply<Self::ListTableStream> {
        let entries = self.cni.proxy.list(request.into_inner()).await.map_err(Error::Failed)?;
        Ok(Response::new(Box::pin(futures::stream::iter(entries.into_iter().map(Ok)))))
    }

    type ListFlowsStream = BoxStream<'static, Result<proto::FailedFlow, Status>>;

    async fn list_flows(&self, request: Request<proto::ListFlowsRequest>) -> Reply<Self::ListFlowsStream> {
        let why = "this node notes no flows: that needs the eBPF program, and [cni_daemon] record_flows";
        let flows = self.cni.proxy.flows.as_ref().ok_or_else(|| Status::failed_precondition(why))?;
        let stopped = self.stop.clone().cancelled_owned();
        Ok(Response::new(flows.list(request.into_inner()).map(Ok).take_until(stopped).boxed()))
    }

    async fn list_ports(&self, _: Request<proto::ListPortsRequest>) -> Reply<proto::ListPortsResponse> {
        let Cni { index, system, .. } = &*self.cni;
        let (index, switch) = (index.borrow(), system.switch.state.borrow());
        let mut ports = BTreeMap::<Tag, WiredPort>::new();
        if let Some(ledger) = index.ledger() {
            for entry in &ledger.ports {
                let wiring = Wiring::new(ledger, entry, &system.defaults);
                let programmed = switch.hindrance(&wiring, entry.active).is_none();
                let (id, state) = (entry.id.clone(), port::State::from(entry.state).into());
                ports.insert(Tag::of(&id), WiredPort { id, state, programmed, ..Default::default() });
            }
        }
        for attachment in system.attachments.all() {
            let port = ports.entry(attachment.wiring.tag()).or_default();
            port.programmed = switch.hindrance(&attachment.wiring, true).is_none();
            (port.attachment, port.id, port.pod) =
                (Some(attachment.id()), attachment.wiring.port_id, attachment.pod);
        }
        Ok(Response::new(proto::ListPortsResponse { ports: ports.into_values().collect() }))
    }
}

fn added((attachment, host): Attached) -> AddResponse {
    let (ifname, wiring) = (attachment.link_name().to_owned(), attachment.wiring);
    let addresses = wiring.addresses.iter().map(|each| add_response::InterfaceAddress {
        address: each.address.to_string(),
        gateway: each.gateway.map(|gateway| gateway.to_string()).unwrap_or_default(),
    });
    AddResponse {
        addresses: addresses.collect(),
        routes: wiring.routes.iter().map(Into::into).collect(),
        nameservers: wiring.nameservers.iter().map(ToString::to_string).collect(),
        host: host.map(|host| add_response::Link { name: host.name, mac: host.mac, mtu: host.mtu }),
        pod: Some(add_response::Link { name: ifname, mac: wiring.mac, mtu: wiring.mtu }),
        extra: Vec::new(),
    }
}
