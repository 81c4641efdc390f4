use std::sync::atomic::{AtomicU8, Ordering};

use serde_json::Value;

use super::{Daemon, Desk, Finished, wait_for};

/// A coordinator, and a user at a desk. It and each agent have a folder of their own.
pub struct Cluster {
    server: Option<Daemon>,
    pub address: String,
    pub desk: Desk,
}

impl Cluster {
    pub fn start() -> Self {
        // A loopback address to itself, so that nothing takes its port while it restarts.
        static NEXT: AtomicU8 = AtomicU8::new(2);
        let address = format!("127.0.0.{}:0", NEXT.fetch_add(1, Ordering::Relaxed));
        let mut cluster = Self { server: None, address, desk: Desk::new() };
        cluster.restart();
        cluster
    }

    /// Kills the coordinator without warning, and starts it again where it was.
    pub fn restart(&mut self) {
        self.server = None;
        let server = self.desk.start(&format!("serve --listen {} --data-dir server", self.address));
        self.address = self.server.insert(server).wait_to_say("listening on ");
    }

    pub fn agent(&self, name: &str, options: &str) -> Daemon {
        let device = if options.contains("--device") { "" } else { "--device cpu" };
        let line =
            format!("agent --name {name} --data-dir {name} --token-file server/agent.token --threads 1");
        let mut agent = self.desk.start(&format!("{line} {device} {options}"));
        agent.wait_to_say("connected to ");
        agent
    }

    pub fn start_coord(&self, line: &str) -> Daemon {
        self.desk.start(&format!("{line} --token-file server/admin.token"))
    }

    pub fn coord(&self, line: &str) -> Finished {
        self.start_coord(line).finish()
    }

    pub fn status(&self, job: &str) -> Value {
        self.coord(&format!("status {job} --json")).json()
    }

    /// Returns the job's id.
    pub fn detach(&self, name: &str, train: &str) -> String {
        self.desk.job(name, train);
        self.coord(&format!("submit {name}.toml --detach")).succeeded().stdout.trim().to_owned()
    }

    pub fn wait_until(&self, job: &str, is_so: impl Fn(&Value) -> bool) -> Value {
        wait_for(job, || {
            let status = self.status(job);
            let has_ended = ["succeeded", "failed", "cancelled"].contains(&status["state"].as_str().unwrap());
            assert!(is_so(&status) || !has_ended, "{status:#}");
            is_so(&status).then_some(status)
        })
    }

    pub fn wait_for_state(&self, job: &str, state: &str) -> Value {
        self.wait_until(job, |status| status["state"] == state)
    }

    pub fn wait_for_step(&self, job: &str, step: u64) {
        self.wait_until(job, |status| status["step"].as_u64().unwrap() >= step);
    }

    pub fn fetch_when_done(&self, job: &str) {
        self.wait_for_state(job, "succeeded");
        self.coord(&format!("fetch {job}")).succeeded();
    }

    pub fn logs(&self, job: &str) -> String {
        self.coord(&format!("logs {job}")).succeeded().stdout
    }
}
