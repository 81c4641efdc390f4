//! The coordinator: a scheduler that is a pure function, and around it gRPC and the store.

mod access;
mod cluster;
mod dispatch;
mod failover;
mod failures;
mod fleet;
mod gc;
mod jobs;
pub mod json;
mod kubernetes;
mod lifecycle;
mod metrics;
mod queue;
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
pub use failover::serve_with_etcd;
pub use server::{Config, Coordinator};
pub use store::EtcdConfig;
pub use tokens::TokenFiles;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// A panic elsewhere is no reason to stop serving.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn unix_time() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}
