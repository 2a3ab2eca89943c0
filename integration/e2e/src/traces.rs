//! An OTLP/gRPC receiver.

use std::{net::TcpListener, sync::Arc};

use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    common::v1::any_value::Value,
    trace::v1::ResourceSpans,
};
use parking_lot::Mutex;
use tonic::{
    Request, Response, Status,
    transport::{Server, server::TcpIncoming},
};

use crate::web::RUNTIME;

#[derive(Clone, Debug)]
pub struct Span {
    /// In hexadecimal.
    pub trace: String,
    pub service: String,
    pub name: String,
}

#[derive(Clone, Default)]
pub struct Collector(Arc<Mutex<Vec<Span>>>);

impl Collector {
    pub(crate) fn start(listener: TcpListener) -> Self {
        let _runtime = RUNTIME.enter();
        listener.set_nonblocking(true).expect("a non-blocking socket");
        let incoming = TcpIncoming::from(tokio::net::TcpListener::from_std(listener).expect("a listener"));
        let collector = Self::default();
        RUNTIME.spawn(
            Server::builder().serve_with_incoming(TraceServiceServer::new(collector.clone()), incoming),
        );
        collector
    }

    pub fn trace(&self, id: &str) -> Vec<Span> {
        self.0.lock().iter().filter(|span| span.trace == id).cloned().collect()
    }
}

fn service_name(batch: &ResourceSpans) -> Option<&str> {
    let attribute = batch.resource.as_ref()?.attributes.iter().find(|pair| pair.key == "service.name")?;
    match attribute.value.as_ref()?.value.as_ref()? {
        Value::StringValue(name) => Some(name),
        _ => None,
    }
}

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        for batch in request.into_inner().resource_spans {
            self.0.lock().extend(batch.scope_spans.iter().flat_map(|scope| &scope.spans).map(|span| Span {
                trace: span.trace_id.iter().map(|byte| format!("{byte:02x}")).collect(),
                service: service_name(&batch).unwrap_or_default().to_owned(),
                name: span.name.clone(),
            }));
        }
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}
