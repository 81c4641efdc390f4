use std::collections::HashMap;
use std::env;
use std::time::Duration;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};
use tokio::runtime::Runtime;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

const HEADER: &str = "traceparent";
/// Limits the last flush, so that an unreachable collector does not keep a device or a user waiting.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub(crate) enum SetupError {
    #[error(transparent)]
    Runtime(#[from] std::io::Error),
    #[error(transparent)]
    Exporter(#[from] opentelemetry_otlp::ExporterBuildError),
}

pub struct Traces {
    provider: SdkTracerProvider,
    /// Runs OTLP over gRPC. It is separate from the program's runtime, which may shut down before the last
    /// flush.
    runtime: Option<Runtime>,
}

impl Traces {
    /// `None` unless an OTLP endpoint is set and tracing is not disabled.
    pub(crate) fn from_environment(service: &'static str) -> Result<Option<Self>, SetupError> {
        let variable = |name: &str| env::var(name).unwrap_or_default().to_lowercase();
        let has_endpoint = ["OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"]
            .iter()
            .any(|name| !variable(name).is_empty());
        if !has_endpoint
            || variable("OTEL_SDK_DISABLED") == "true"
            || variable("OTEL_TRACES_EXPORTER") == "none"
        {
            return Ok(None);
        }
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let exporter = {
            let _within = runtime.enter();
            SpanExporter::builder().build()?
        };
        let resource = if variable("OTEL_SERVICE_NAME").is_empty() {
            Resource::builder().with_service_name(service)
        } else {
            Resource::builder()
        };
        let provider = SdkTracerProvider::builder()
            .with_resource(resource.build())
            .with_batch_exporter(exporter)
            .build();
        Ok(Some(Self { provider, runtime: Some(runtime) }))
    }

    pub(crate) fn tracer(&self) -> SdkTracer {
        self.provider.tracer("coord")
    }
}

impl Drop for Traces {
    fn drop(&mut self) {
        let _ = self.provider.shutdown_with_timeout(FLUSH_TIMEOUT);
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

fn traceparent(span: &Span) -> Option<String> {
    let mut headers = HashMap::new();
    TraceContextPropagator::new().inject_context(&span.context(), &mut headers);
    headers.remove(HEADER)
}

/// The current span's W3C `traceparent`, to send with a request to another process.
pub fn current_trace() -> Option<String> {
    traceparent(&Span::current())
}

/// Makes `span` a child of a `traceparent` from another process, and returns the one to pass on. A process
/// that exports no traces passes on what it was given, so that the other processes' spans stay in one trace.
pub fn continue_trace(span: &Span, parent: &str) -> String {
    let headers = HashMap::from([(HEADER.to_owned(), parent.to_owned())]);
    let _ =
        span.set_parent(TraceContextPropagator::new().extract_with_context(&Default::default(), &headers));
    traceparent(span).unwrap_or_else(|| parent.chars().take(55).collect())
}
