//! Starts a trainer process so that it sees one libtorch and one card.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::{env, io};

use coord_libtorch::Runtime;
use coord_model::resources::GPU_WORKSPACE_BYTES;
use coord_platform::{Crash, IS_UNIX, LIBRARY_PATH};
use coord_proto::printable;
use coord_proto::v1::Vendor;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::allocator;
use crate::discovery::{Card, FILTER_VARIABLES, Machine};
use crate::selection::Candidate;

/// The variable that limits cuDNN's convolution workspace, in MiB.
const WORKSPACE_LIMIT: &str = "CUDNN_CONV_WSCAP_DBG";

/// The `coord-trainer` program.
#[derive(Clone, Debug)]
pub struct Trainer(pub PathBuf);

impl Trainer {
    /// The program that `COORD_TRAINER` names, or else the one beside this program.
    pub fn find() -> Self {
        let beside = || {
            env::current_exe()
                .unwrap_or_default()
                .with_file_name(format!("coord-trainer{}", env::consts::EXE_SUFFIX))
        };
        Self(env::var_os("COORD_TRAINER").map_or_else(beside, PathBuf::from))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct LaunchConfig {
    pub trainer: Trainer,
    pub runtime: Runtime,
    pub candidate: Candidate,
    /// The environment variables that the self-test has shown this card to need.
    pub tweaks: Vec<(&'static str, String)>,
}

impl LaunchConfig {
    /// `neighbours` is how many trainers will compute on this machine's CPU, as far as is known.
    /// `gpu_bytes` limits what the trainer's tensors may take of a card.
    pub fn command(&self, neighbours: u32, gpu_bytes: Option<u64>) -> Command {
        let mut command = Command::new(&self.trainer.0);
        command.args(["--vendor", self.candidate.vendor().name()]);
        // OpenMP's idle threads spin, so having more threads than cores is many times slower.
        let even_share = (cores() / self.candidate.devices_sharing.max(neighbours.into())).max(1);
        command.arg(format!("--threads={}", self.candidate.limits.threads.map_or(even_share, u64::from)));
        let inherited = env::var_os(LIBRARY_PATH).unwrap_or_default();
        let others = env::split_paths(&inherited).filter(|path| !path.as_os_str().is_empty());
        let libraries = self.runtime.libraries().into_iter().chain(others);
        command.env(LIBRARY_PATH, env::join_paths(libraries).unwrap_or_default());
        for library in self.runtime.preloads() {
            command.arg("--preload").arg(library);
        }
        for name in FILTER_VARIABLES.into_iter().chain(["COORD_TOKEN", "HF_TOKEN"]) {
            command.env_remove(name);
        }
        command
            .envs(self.candidate.card.iter().flat_map(|card| card.isolation.clone()))
            .envs(self.tweaks.clone());
        if let Some(card) = &self.candidate.card {
            self.configure_memory(&mut command, card, gpu_bytes);
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        command
    }

    fn configure_memory(&self, command: &mut Command, card: &Card, bytes: Option<u64>) {
        // WSL2's drivers have had faults in the calls that expandable segments need, and libtorch for Windows has none.
        let default = (card.vendor == Vendor::Nvidia && IS_UNIX && !Machine::this().is_wsl())
            .then_some(allocator::EXPANDABLE);
        let inherited = allocator::VARIABLES.into_iter().find_map(|name| env::var(name).ok());
        let tweaks = self.tweaks.iter().filter(|(name, _)| *name == allocator::VARIABLE);
        let lists =
            default.into_iter().chain(inherited.as_deref()).chain(tweaks.map(|(_, list)| list.as_str()));
        let settings = allocator::settings(lists, bytes.map(|bytes| bytes as f64 / card.total_bytes as f64));
        for name in allocator::VARIABLES {
            command.env_remove(name);
        }
        command.env(allocator::VARIABLE, settings);
        // cuDNN otherwise takes its first choice of algorithm, however large that one's workspace is.
        if env::var_os(WORKSPACE_LIMIT).is_none() {
            command.env(WORKSPACE_LIMIT, (GPU_WORKSPACE_BYTES >> 20).to_string());
        }
    }

    pub fn spawn(&self, command: &mut Command) -> Result<Child, SpawnError> {
        // The agent handles Ctrl-C, and stops its trainers itself.
        coord_platform::spawn_supervised(command)
            .map_err(|cause| SpawnError { program: self.trainer.0.clone(), cause: cause.into() })
    }
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{} does not start: {cause}; it belongs beside `coord`, where a release and `make build` put it", program.display())]
pub struct SpawnError {
    program: PathBuf,
    cause: Arc<io::Error>,
}

/// Physical cores, as libtorch itself would count, within any limit on this process.
fn cores() -> u64 {
    let allowed = std::thread::available_parallelism().map_or(1, |count| count.get());
    sysinfo::System::physical_core_count().map_or(allowed, |physical| physical.min(allowed)) as u64
}

/// Reads a trainer's standard error to its end, and returns the last lines.
pub(crate) async fn stderr_tail(stderr: impl AsyncRead + Unpin) -> String {
    const LINES: usize = 4;
    const LINE_BYTES: u64 = 600;
    let mut stderr = BufReader::new(stderr);
    let mut lines = VecDeque::new();
    let mut line = Vec::new();
    while let Ok(1..) = (&mut stderr).take(LINE_BYTES).read_until(b'\n', &mut line).await {
        let text = printable(String::from_utf8_lossy(&line).trim());
        tracing::debug!("trainer: {text}");
        lines.extend(Some(text).filter(|text| !text.is_empty()));
        if lines.len() > LINES {
            lines.pop_front();
        }
        line.clear();
    }
    Vec::from(lines).join(" ")
}

/// Explains a trainer's exit to a user who cannot see that machine.
pub(crate) fn describe_exit(status: ExitStatus, stderr_tail: &str) -> String {
    match (coord_platform::explain_crash(status), stderr_tail) {
        (None, "") => format!("the trainer ended with {status}"),
        (None, _) => stderr_tail.to_owned(),
        (Some(Crash::Explained(text)), _) => format!("the trainer {text}"),
        (Some(Crash::Unexplained(code)), "") => {
            format!("the trainer crashed ({code}); `coord doctor` checks its device")
        }
        (Some(Crash::Unexplained(code)), _) => format!("the trainer crashed ({code}): {stderr_tail}"),
    }
}
