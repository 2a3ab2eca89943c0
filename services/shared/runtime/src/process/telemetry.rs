//! Logs, and traces over OTLP.
//!
//! A pod's start is one trace whose ID is the pod's UID. Each service derives that ID by itself, so the
//! trace needs no context in any record, and an operator finds it from `kubectl get pod`.

use std::{
    cell::Cell,
    fs::File,
    sync::{Arc, OnceLock},
    time::SystemTime,
};

use anyhow::{Context as _, Result};
use kuryr_config::Config;
use opentelemetry::{
    Context,
    trace::{
        Span as _, SpanBuilder, SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId, TraceState,
        TracerProvider,
    },
};
use opentelemetry_otlp::{SpanExporter, WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::{
    Resource,
    trace::{IdGenerator, RandomIdGenerator, SdkTracerProvider},
};
use tonic::transport::ClientTlsConfig;
use tracing::{Level, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::{
    Layer,
    filter::{Targets, filter_fn},
    fmt,
    layer::SubscriberExt,
    util::SubscriberInitExt,
};

static ENDPOINT: OnceLock<String> = OnceLock::new();

/// Keeps the exporter running.
pub struct Telemetry(Option<SdkTracerProvider>);

impl Telemetry {
    /// `program` is the `service.name` of the spans.
    pub fn start(program: &'static str, config: &Config) -> Result<Self> {
        let settings = &config.default;
        let level = if settings.debug { Level::DEBUG } else { Level::INFO };
        // Other crates' debug output can hold requests, and so secrets.
        let ours = Targets::new().with_target("kuryr", level).with_default(Level::WARN);
        let file = settings.log_file.as_ref().map(|path| {
            let file = File::options().create(true).append(true).open(path);
            file.with_context(|| format!("cannot open the log file {}", path.display()))
        });
        let file = file.transpose()?.map(|file| fmt::layer().with_target(false).with_writer(Arc::new(file)));
        let console = settings.use_stderr || file.is_none();
        let console = console.then(|| fmt::layer().with_target(false).with_writer(std::io::stderr));

        let endpoint = config.tracing.otlp_endpoint.as_ref().map(|url| ENDPOINT.get_or_init(|| url.clone()));
        let provider = endpoint.map(|url| provider(program, url)).transpose()?;
        let spans = provider.as_ref().map(|provider| {
            let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("kuryr"));
            // The exporter's own calls must make no spans.
            let only_ours = filter_fn(|meta| meta.target().starts_with("kuryr"));
            layer.with_location(false).with_threads(false).with_filter(only_ours)
        });
        tracing_subscriber::registry().with(ours).with(console).with(file).with(spans).try_init()?;
        Ok(Self(provider))
    }

    /// Sends the last spans, if the receiver takes them quickly.
    pub async fn finish(self) {
        if let Some(provider) = self.0 {
            let flush = move || provider.shutdown_with_timeout(std::time::Duration::from_secs(1));
            let _ = tokio::task::spawn_blocking(flush).await;
        }
    }
}

fn provider(program: &'static str, url: &str) -> Result<SdkTracerProvider> {
    let mut exporter = SpanExporter::builder().with_tonic().with_endpoint(url);
    if url.starts_with("https:") {
        exporter = exporter.with_tls_config(ClientTlsConfig::new().with_enabled_roots());
    }
    let exporter = exporter.build().with_context(|| format!("[tracing] otlp_endpoint {url:?}"))?;
    let resource = Resource::builder().with_service_name(program).build();
    let builder = SdkTracerProvider::builder().with_batch_exporter(exporter);
    Ok(builder.with_id_generator(Ids).with_resource(resource).build())
}

/// The trace of one pod's start.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PodTrace(TraceId, SpanId);

impl PodTrace {
    /// Takes the UID that the pod's CNI calls carry.
    pub fn of(uid: &str) -> Self {
        let id = u128::from_str_radix(&uid.replace('-', ""), 16).unwrap_or_default();
        Self(id.into(), (id as u64).into())
    }

    /// Makes a span that has not started the trace's root.
    pub fn begin(self, span: &Span) {
        NEXT_IDS.set(Some(self));
        // Asking for the context starts the span, and so draws its IDs.
        let _ = span.context();
        NEXT_IDS.set(None);
    }

    /// Puts a span that has not started under the trace's root.
    pub fn join(self, span: Span) -> Span {
        // This fails only if tracing is off.
        let _ = span.set_parent(self.root());
        span
    }

    fn root(self) -> Context {
        let root = SpanContext::new(self.0, self.1, TraceFlags::SAMPLED, true, TraceState::NONE);
        Context::new().with_remote_span_context(root)
    }
}

/// Reports spans for a program too small to carry an exporter.
pub struct Proxy(Option<SdkTracerProvider>);

impl Proxy {
    pub fn new(program: &'static str) -> Result<Self> {
        Ok(Self(ENDPOINT.get().map(|url| provider(program, url)).transpose()?))
    }

    /// Runs `work` as the child of a span that began at `start`, and ends with it.
    pub async fn around<T>(
        &self,
        name: &'static str,
        trace: PodTrace,
        start: SystemTime,
        child: Span,
        work: impl Future<Output = T>,
    ) -> T {
        let _ends_on_drop = self.0.as_ref().map(|provider| {
            let builder = SpanBuilder::from_name(name).with_start_time(start);
            let span = builder.start_with_context(&provider.tracer("kuryr"), &trace.root());
            let _ = child.set_parent(Context::new().with_remote_span_context(span.span_context().clone()));
            span
        });
        tracing::Instrument::instrument(work, child).await
    }
}

thread_local! {
    static NEXT_IDS: Cell<Option<PodTrace>> = const { Cell::new(None) };
}

/// Random IDs, except for the root of a pod's trace. The SDK offers no other way to choose them.
#[derive(Debug)]
struct Ids;

impl IdGenerator for Ids {
    fn new_trace_id(&self) -> TraceId {
        NEXT_IDS.get().map_or_else(|| RandomIdGenerator::default().new_trace_id(), |trace| trace.0)
    }

    fn new_span_id(&self) -> SpanId {
        NEXT_IDS.get().map_or_else(|| RandomIdGenerator::default().new_span_id(), |trace| trace.1)
    }
}

/// Prometheus's encoder escapes nothing.
pub fn label_value(text: &str) -> String {
    text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}
