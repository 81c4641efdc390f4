//! The coordinator: scheduling, job state, the gRPC services and the dashboard.
//!
//! `server` starts it. `rpc` and `web` take requests, and `lifecycle` applies them to `jobs`, which `store`
//! persists. `supervise` has one task for each job, which asks `queue` for devices and trains with `run`.
//! `dispatch` answers the queue by calling `scheduler`, a pure function, on the agents in `fleet`. `drafts` holds
//! the jobs that users are putting together in a browser. `renting` rents machines for jobs, and keeps them in `rentals`.
//!
//! May import: blobs, collective, job, model, platform, proto, rent, step, telemetry.

mod access;
mod cluster;
mod continuing;
mod dispatch;
mod drafts;
mod failover;
mod failures;
mod fleet;
mod gc;
mod hub_models;
mod job_filter;
mod jobs;
pub mod json;
mod kubernetes;
mod lifecycle;
mod metrics;
mod migrate;
mod pools;
mod queue;
mod rentals;
mod renting;
mod rerun;
mod rpc;
mod run;
pub mod scheduler;
mod server;
mod status;
mod store;
mod supervise;
mod tokens;
mod web;

pub use access::Role;
pub use drafts::DraftOptions;
pub use failover::serve_with_etcd;
pub use job_filter::JobFilter;
pub use migrate::migrate_to_etcd;
pub use pools::Pool;
pub use rentals::RentOptions;
pub use renting::NEEDS_MAX_COST;
pub use server::{Config, Coordinator};
pub use store::EtcdConfig;
pub use tokens::{TokenFiles, write_private};

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Ignores poisoning, so that a panic in one task does not stop the others.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn unix_time() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}
