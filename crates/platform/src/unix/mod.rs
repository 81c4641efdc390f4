mod files;
pub mod own_process;

/// The command line, with wildcards and `~` expanded.
pub use std::env::args_os as arguments;
use std::io;
use std::process::ExitStatus;

pub use files::*;
use tokio::process::{Child, Command};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::{Adapter, Crash};

/// The variable with the folders in which a program's libraries are looked for.
pub const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";
/// The variable that names the folder for temporary files.
pub const TEMPORARY_FOLDER: &str = "TMPDIR";
/// How users know the start of [`data_dir`](crate::data_dir).
pub const DATA_DIR_PREFIX: &str = "~/.local/share/coord/";
pub const NVML_LIBRARY: &str = "libnvidia-ml.so.1";

/// Listens for requests to stop: SIGINT and SIGTERM. None is missed once this exists.
pub struct Interruptions([Signal; 2]);

impl Interruptions {
    pub fn listen() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    pub async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! { _ = interrupt.recv() => (), _ = terminate.recv() => () }
    }
}

/// Starts a child that the terminal's Ctrl-C does not reach. It must exit when its standard input ends.
pub fn spawn_supervised(command: &mut Command) -> io::Result<Child> {
    command.process_group(0).spawn()
}

/// Why the system has ended a child, if it did not exit by itself.
pub fn explain_crash(status: ExitStatus) -> Option<Crash> {
    use std::os::unix::process::ExitStatusExt;
    status.signal().map(|signal| match signal {
        libc::SIGKILL => {
            Crash::Explained("was killed (SIGKILL), by someone or by the kernel for lack of memory")
        }
        _ => Crash::Unexplained(status.to_string()),
    })
}

/// Keeps the machine from going to sleep for lack of input, where the system offers that.
#[must_use]
pub struct StayAwake;

impl StayAwake {
    pub fn begin(_reason: &str) -> Self {
        Self
    }
}

/// Whether standard error is a terminal that shows colours.
pub fn enable_colours() -> bool {
    io::IsTerminal::is_terminal(&io::stderr())
}

/// Whether the program has a console window to itself, which closes when it exits.
pub fn was_double_clicked() -> bool {
    false
}

/// A library of the C++ runtime that libtorch needs, and that this system does not come with.
pub fn missing_cpp_library() -> Option<&'static str> {
    None
}

/// The GPUs, on a system that lists them itself.
pub fn adapters() -> io::Result<Vec<Adapter>> {
    Ok(Vec::new())
}
