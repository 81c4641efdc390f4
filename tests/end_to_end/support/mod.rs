mod cluster;
mod desk;
mod lora;
mod process;
mod web;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use cluster::Cluster;
pub use desk::Desk;
pub use lora::{Lora, disagreement};
pub use process::{Daemon, Finished, signal};
pub use web::StandInServer;

/// Promise 1's bound on how far two fleets' weight changes may differ.
pub const AGREEMENT: f64 = 1e-3;

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}

/// The deadline only turns a hang into a failure; no test depends on being fast.
pub fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(600);
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(25));
    }
}
