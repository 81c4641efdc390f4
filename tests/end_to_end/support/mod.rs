//! Helpers shared by the end-to-end tests and the cluster benchmarks.

mod cluster;
mod lora;
mod network;
mod process;
mod small_disk;
mod test_dir;
mod trainer_proxy;
mod vision;
mod web;

use std::path::{Path, PathBuf};

pub use cluster::Cluster;
pub use coord_test_servers::{signal, wait_for};
pub use lora::{Lora, disagreement};
pub use network::{Cleanup, Network, shell};
pub use process::{Daemon, Finished, assert_no_internals};
pub use small_disk::SmallDisk;
pub use test_dir::TestDir;
pub use trainer_proxy::{ProxyEvent, TrainerProxy};
pub use vision::MockVisionServer;
pub use web::MockHttpServer;

/// The largest [`disagreement`] allowed between runs of one job on different fleets.
pub const AGREEMENT: f64 = 1e-3;

/// The folders of the small flow-matching models among the references.
pub const FLOW_FAMILIES: [&str; 6] = ["z-image", "klein", "flux1", "qwen-image", "krea2", "anima"];

/// Settings for jobs that run until [`Cluster::finish_endless_job`]. Tests slow their agents with
/// `--duty`, so that there are few steps to compare.
pub const ENDLESS: &str = "steps = 1000000\nbatch = 4\n";
pub const PAIR: &str = "steps = 1000000\nbatch = 4\n[cluster]\nworkers = 2\n";

/// The GPU kit runs these tests on another machine, so a variable can override each compiled-in path.
fn folder(variable: &str, built_in: &str, levels_up: usize) -> PathBuf {
    let usual = || Path::new(built_in).ancestors().nth(levels_up).unwrap().into();
    std::env::var_os(variable).map_or_else(usual, PathBuf::from)
}

pub fn repository(path: &str) -> PathBuf {
    folder("COORD_TEST_REPOSITORY", env!("CARGO_MANIFEST_DIR"), 2).join(path)
}

pub fn program(name: &str) -> PathBuf {
    folder("COORD_TEST_BIN", env!("CARGO_BIN_EXE_coord"), 1).join(name)
}
