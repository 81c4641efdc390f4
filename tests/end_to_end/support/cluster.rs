//! Starts coordinators and agents, and submits and checks jobs on them.

use std::process::Command;

use coord_test_servers::{Etcd, S3, own_loopback};
use serde_json::Value;

use super::{AGREEMENT, Daemon, Finished, TestDir, disagreement, wait_for};

/// Coordinators and a user's working directory. Each coordinator and agent has its own data folder.
pub struct Cluster {
    /// Never empty.
    pub coordinators: Vec<Coordinator>,
    pub etcd: Option<(Etcd, S3)>,
    /// Extra options for `coord serve`. As in a shell, words such as `NAME=value` before them are variables.
    pub options: String,
    /// The coordinator's `HF_ENDPOINT`. Without one it is offline.
    pub hub: Option<String>,
    pub dir: TestDir,
}

pub struct Coordinator {
    pub process: Option<Daemon>,
    pub address: String,
}

impl Coordinator {
    pub fn process(&mut self) -> &mut Daemon {
        self.process.as_mut().unwrap()
    }
}

/// Runs each test twice: with a standalone coordinator, and with etcd and S3.
#[macro_export]
macro_rules! on_both_stores {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            #[test]
            fn alone() {
                super::$case($crate::support::Cluster::start());
            }

            #[test]
            fn with_etcd() {
                super::$case($crate::support::Cluster::with_etcd(1, 1));
            }
        }
    )*};
}

impl Cluster {
    pub fn start() -> Self {
        Self::at(TestDir::new(), &own_loopback().to_string(), "")
    }

    pub fn at(dir: TestDir, host: &str, options: &str) -> Self {
        let coordinators = vec![Coordinator { process: None, address: format!("{host}:0") }];
        let mut cluster = Self { coordinators, etcd: None, options: options.into(), hub: None, dir };
        cluster.restart(0);
        cluster
    }

    /// The first coordinator leads, and its tokens list every coordinator's address.
    pub fn with_etcd(members: usize, coordinators: usize) -> Self {
        Self::on_etcd(Etcd::start(members), coordinators, "")
    }

    pub fn on_etcd(etcd: Etcd, count: usize, options: &str) -> Self {
        let coordinator = |_| Coordinator { process: None, address: format!("{}:0", own_loopback()) };
        let (coordinators, etcd) = ((0..count).map(coordinator).collect(), Some((etcd, S3::start())));
        let mut cluster =
            Self { coordinators, etcd, options: options.into(), hub: None, dir: TestDir::new() };
        cluster.restart(0);
        cluster.coordinators[0].process().wait_for_stderr("leading the cluster");
        (1..count).for_each(|at| cluster.restart(at));
        let is_complete = |role| {
            let text = std::fs::read_to_string(cluster.dir.path(&format!("server/{role}.token"))).unwrap();
            text.parse::<coord_proto::Token>().unwrap().addresses.len() == count
        };
        wait_for("every address in the tokens", || {
            ["admin", "agent"].into_iter().all(is_complete).then_some(())
        });
        // Copies the tokens as a user would, since the leader rewrites its own when a coordinator leaves.
        for role in ["admin", "agent"] {
            std::fs::copy(
                cluster.dir.path(&format!("server/{role}.token")),
                cluster.dir.path(&format!("{role}.token")),
            )
            .unwrap();
        }
        cluster
    }

    pub fn serve_command(&self, at: usize) -> Command {
        let folder = if at == 0 { "server".into() } else { format!("server{at}") };
        let (variables, options) =
            self.options.split_at(self.options.find("--").unwrap_or(self.options.len()));
        let line = format!("serve --listen {} --data-dir {folder} {options}", self.coordinators[at].address);
        let mut command = self.dir.command(&line);
        command.envs(variables.split_whitespace().map(|word| word.split_once('=').unwrap()));
        if let Some((etcd, s3)) = &self.etcd {
            command.args(["--etcd", &etcd.urls.join(","), "--blobs", S3::URL]).envs(s3.variables());
            command.env("COORD_ETCD_PASSWORD", "hush");
        }
        match &self.hub {
            Some(url) => command.env("HF_ENDPOINT", url).env("NO_PROXY", "*"),
            None => command.env("HF_HUB_OFFLINE", "1"),
        };
        command.env("HF_HOME", self.dir.path("server-hub"));
        command.env("COORD_LOG", "warn,coord=info,coord_coordinator=debug");
        command
    }

    /// Kills a coordinator with SIGKILL, and restarts it at the same address.
    pub fn restart(&mut self, at: usize) {
        self.coordinators[at].process = None;
        let process = Daemon::start(&mut self.serve_command(at));
        let coordinator = &mut self.coordinators[at];
        coordinator.address = coordinator.process.insert(process).wait_for_stderr("listening on ");
    }

    pub fn token(&self, role: &str) -> String {
        format!("--token-file {}{role}.token", if self.etcd.is_some() { "" } else { "server/" })
    }

    pub fn agent_command(&self, name: &str, options: &str) -> Command {
        let device = if options.contains("--device") { "" } else { "--device cpu" };
        let token = self.token("agent");
        self.dir
            .command(&format!("agent --name {name} --data-dir {name} {token} --threads 1 {device} {options}"))
    }

    pub fn agent(&self, name: &str, options: &str) -> Daemon {
        Daemon::agent(&mut self.agent_command(name, options))
    }

    pub fn start_coord(&self, line: &str) -> Daemon {
        self.dir.start(&format!("{line} {}", self.token("admin")))
    }

    pub fn coord(&self, line: &str) -> Finished {
        self.start_coord(line).finish()
    }

    pub fn status(&self, job: &str) -> Value {
        self.coord(&format!("status {job} --json")).json()
    }

    pub fn step(&self, job: &str) -> u64 {
        self.status(job)["step"].as_u64().unwrap()
    }

    /// Submits a job with `--detach`, and returns its id.
    pub fn detach(&self, name: &str, train: &str) -> String {
        self.dir.job(name, train);
        self.coord(&format!("submit {name}.toml --detach")).succeeded().stdout.trim().to_owned()
    }

    pub fn wait_until(&self, job: &str, condition: impl Fn(&Value) -> bool) -> Value {
        wait_for(job, || {
            let status = self.status(job);
            let has_ended = ["succeeded", "failed", "cancelled"].contains(&status["state"].as_str().unwrap());
            assert!(condition(&status) || !has_ended, "{status:#}");
            condition(&status).then_some(status)
        })
    }

    pub fn wait_for_state(&self, job: &str, state: &str) -> Value {
        self.wait_until(job, |status| status["state"] == state)
    }

    pub fn wait_for_step(&self, job: &str, step: u64) {
        self.wait_until(job, |status| status["step"].as_u64().unwrap() >= step);
    }

    pub fn wait_for_progress(&self, job: &str) {
        self.wait_for_step(job, self.step(job) + 2);
    }

    /// Waits until exactly these agents had a share of the latest step.
    pub fn wait_for_workers(&self, job: &str, names: &[&str]) {
        self.wait_until(job, |status| {
            let working =
                || status["workers"].as_array().unwrap().iter().filter(|worker| worker["share"] != 0);
            working().count() == names.len()
                && working().all(|worker| names.iter().any(|&name| worker["name"] == name))
        });
    }

    pub fn wait_for_no_agents(&self) {
        wait_for("the agents to leave", || {
            self.coord("agents --json").json().as_array()?.is_empty().then_some(())
        });
    }

    pub fn fetch_when_done(&self, job: &str) {
        self.wait_for_state(job, "succeeded");
        self.coord(&format!("fetch {job}")).succeeded();
    }

    pub fn logs(&self, job: &str) -> String {
        self.coord(&format!("logs {job}")).succeeded().stdout
    }

    pub fn wait_for_log(&self, job: &str, words: &str) -> String {
        wait_for(words, || Some(self.logs(job)).filter(|logs| logs.contains(words)))
    }

    #[track_caller]
    pub fn assert_nothing_redone(&self, job: &str) {
        let logs = self.logs(job);
        assert!(!logs.contains("resuming from") && !logs.contains("from step 0"), "{logs}");
    }

    /// Lets an endless job finish after three more steps, and returns its total steps.
    pub fn finish_endless_job(&self, job: &str) -> u64 {
        self.coord(&format!("pause {job}")).succeeded();
        let steps = self.step(job) + 3;
        self.coord(&format!("resume {job} --steps {steps}")).succeeded();
        self.fetch_when_done(job);
        steps
    }

    /// Finishes the named job, and compares it with a fault-free run on one worker.
    pub fn assert_agrees(&self, name: &str) {
        let (dir, steps) = (&self.dir, self.finish_endless_job(name));
        let job = std::fs::read_to_string(dir.path(&format!("{name}.toml"))).unwrap();
        let train = job.split("[train]\n").nth(1).unwrap().split('[').next().unwrap();
        let baseline =
            dir.train_alone("baseline", &train.replace("steps = 1000000", &format!("steps = {steps}")));
        assert!(disagreement(&dir.untrained(false), &baseline, &dir.lora(name)) < AGREEMENT);
        assert_eq!(dir.samples(name).iter().sum::<u64>(), dir.samples("baseline")[0]);

        let [ours, baseline] =
            [name, "baseline"].map(|name| dir.report(name)["loss"].as_array().unwrap().clone());
        let differs = |(ours, baseline): &(&Value, &Value)| {
            ours.as_f64().is_none_or(|ours| (ours / baseline.as_f64().unwrap() - 1.0).abs() > 1e-3)
        };
        assert_eq!(
            (ours.len(), Vec::from_iter(ours.iter().zip(&baseline).filter(differs))),
            (baseline.len(), vec![])
        );
    }
}
