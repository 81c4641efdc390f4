//! Logs, OpenTelemetry traces and health probes, the same for every program.
//!
//! May import: platform.

mod health;
mod traces;

use std::io;

pub use health::serve_health;
pub use traces::{Traces, continue_trace, current_trace};
use tracing::Level;
use tracing_subscriber::filter::{FilterExt, filter_fn};
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, fmt};

/// Logs to standard error with `filter`, unless `COORD_LOG` overrides it, and exports traces as the `OTEL_*`
/// variables say. Dropping the result flushes the traces.
pub fn start(service: &'static str, filter: &str) -> Option<Traces> {
    let filter = EnvFilter::try_from_env("COORD_LOG").unwrap_or_else(|_| EnvFilter::new(filter));
    let lines = fmt::layer().with_target(false).with_writer(io::stderr);
    let lines = match std::env::var("COORD_LOG_FORMAT").as_deref() {
        Ok("json") => lines.json().flatten_event(true).with_current_span(false).with_span_list(false).boxed(),
        _ => lines.with_ansi(coord_platform::enable_colours()).boxed(),
    };
    let (traces, problem) = Traces::from_environment(service)
        .map_or_else(|problem| (None, Some(problem)), |traces| (traces, None));
    let is_ours =
        filter_fn(|callsite| callsite.target().starts_with("coord") && *callsite.level() <= Level::INFO);
    tracing_subscriber::registry()
        .with(lines.with_filter(filter.and(filter_fn(|callsite| callsite.is_event()))))
        .with(
            traces.as_ref().map(|traces| {
                tracing_opentelemetry::layer().with_tracer(traces.tracer()).with_filter(is_ours)
            }),
        )
        .init();
    problem.inspect(|problem| tracing::error!("no traces are sent: {problem}; check the OTEL_* variables"));
    traces
}
