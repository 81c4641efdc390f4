//! A real etcd and a real S3 server, started from the programs that `make test` puts on the PATH.
//!
//! May import: collective.
#![allow(clippy::unwrap_used)]

mod etcd;
mod nccl;
mod s3;

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

pub use etcd::Etcd;
pub use nccl::{StandInNccl, compile_with_nccl, nvidia_file};
pub use s3::S3;

/// A path in the Makefile's cache, which holds the reference libraries' Python and their reference values.
pub fn cached(name: &str) -> PathBuf {
    let usual = || dirs::cache_dir().unwrap().join("coord");
    let path = std::env::var_os("COORD_TEST_CACHE").map_or_else(usual, PathBuf::from).join(name);
    assert!(path.exists(), "{} is missing; run the tests through make", path.display());
    path
}

/// The deadline only turns a hang into a failure; no test depends on being fast.
pub fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(300);
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(25));
    }
}

pub fn signal(process: u32, name: &str) {
    assert!(Command::new("sh").args(["-c", &format!("kill -{name} {process}")]).status().unwrap().success());
}

/// A random loopback address for one server, so that nothing takes its port while it restarts.
pub fn own_loopback() -> Ipv4Addr {
    let [b, c, d] = [(); 3].map(|()| rand::random_range(1..255));
    Ipv4Addr::new(127, b, c, d)
}

/// An unused address, for programs that must be told their port before they start.
fn free_address() -> SocketAddr {
    TcpListener::bind((own_loopback(), 0)).unwrap().local_addr().unwrap()
}

/// A process that can be killed and started again.
pub struct Server {
    command: Command,
    log: PathBuf,
    child: Option<Child>,
}

impl Server {
    fn new(mut command: Command, log: &Path) -> Self {
        let file = File::create(log).unwrap();
        command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file);
        let mut server = Self { command, log: log.to_owned(), child: None };
        server.start();
        server
    }

    pub fn start(&mut self) {
        let program = self.command.get_program().to_owned();
        let child = self.command.spawn();
        self.child =
            Some(child.unwrap_or_else(|error| panic!("{program:?}: {error}; `make test` installs it")));
    }

    pub fn id(&self) -> u32 {
        self.child.as_ref().unwrap().id()
    }

    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    fn assert_alive(&mut self) {
        let has_ended = self.child.as_mut().is_some_and(|child| child.try_wait().unwrap().is_some());
        assert!(!has_ended, "{}", fs::read_to_string(&self.log).unwrap());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}
