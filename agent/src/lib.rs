//! The agent: it finds and tests a machine's devices, keeps the connection to the coordinator, fetches and
//! uploads blobs, and supervises one trainer process on each device that has a job.
//!
//! May import: blobs, collective, libtorch, model, platform, proto, telemetry.

mod allocator;
mod context;
mod control;
mod devices;
pub mod discovery;
mod fetch;
mod launch;
mod peer_blobs;
mod pool;
mod probe;
mod request;
mod selection;
mod self_test;
mod self_test_cache;
mod uploader;
mod verified;
mod worker;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use control::{Agent, AttachError, RentalLink};
pub use devices::{Checked, ReadyDevice, check_devices, survey, usable_devices};
pub use launch::{SpawnError, Trainer};
pub use request::{DeviceOptions, DeviceRequest, OptionError, ResourceLimits, parse_duty, parse_memory};
pub use selection::SelectionError;
pub use self_test::DeviceError;
pub use self_test_cache::SelfTestCache;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn host_name() -> String {
    sysinfo::System::host_name().unwrap_or_else(|| "agent".into())
}
