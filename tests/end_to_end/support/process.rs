//! Child processes and their output.

use std::fs;
use std::process::{Child, Command, Stdio};

use serde_json::Value;
use tempfile::NamedTempFile;

use super::wait_for;

#[derive(Debug)]
pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.succeeded().stdout).unwrap()
    }

    /// Asserts the exit code, and exactly one error that contains all `words`, with no panic or backtrace.
    #[track_caller]
    pub fn failed(self, code: i32, words: &[&str]) -> Self {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        let [_, message] = self.stderr.split("error: ").collect::<Vec<_>>()[..] else {
            panic!("{}", self.stderr)
        };
        assert!(words.iter().all(|word| message.contains(word)), "{message}");
        assert!(
            !["panicked", "backtrace"].iter().any(|sign| self.stderr.to_lowercase().contains(sign)),
            "{}",
            self.stderr
        );
        assert_no_internals(&self.stderr);
        self
    }
}

/// Asserts that no message repeats what a library says about its own workings.
#[track_caller]
pub fn assert_no_internals(text: &str) {
    let internals = ["close_notify", "would block", "docs.rs", "h2 protocol", "transport error", "early eof"];
    assert!(!internals.iter().any(|words| text.contains(words)), "{text}");
}

/// A process that is killed when the test ends.
pub struct Daemon {
    child: Child,
    output: [NamedTempFile; 2],
}

impl Daemon {
    pub fn start(command: &mut Command) -> Self {
        let output = [(); 2].map(|()| NamedTempFile::new().unwrap());
        command.stdin(Stdio::null()).stdout(output[0].reopen().unwrap()).stderr(output[1].reopen().unwrap());
        Self { child: command.spawn().unwrap(), output }
    }

    /// Starts an agent, and waits until it is connected.
    pub fn agent(command: &mut Command) -> Self {
        let mut agent = Self::start(command);
        agent.wait_for_stderr("connected to ");
        agent
    }

    pub fn stdout(&self) -> String {
        fs::read_to_string(&self.output[0]).unwrap()
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(&self.output[1]).unwrap()
    }

    /// Waits for a complete line of standard error that contains `words`, and returns the rest of that line.
    pub fn wait_for_stderr(&mut self, words: &str) -> String {
        wait_for(words, || {
            let has_ended = self.child.try_wait().unwrap().is_some();
            let rest = self
                .stderr()
                .split_once(words)
                .and_then(|(_, rest)| Some(rest.split_once('\n')?.0.to_owned()));
            assert!(rest.is_some() || !has_ended, "it ended without saying {words:?}:\n{}", self.stderr());
            rest
        })
    }

    pub fn finish(mut self) -> Finished {
        let status = wait_for("a process to end", || self.child.try_wait().unwrap());
        Finished { code: status.code(), stdout: self.stdout(), stderr: self.stderr() }
    }

    pub fn children(&self) -> Vec<u32> {
        let is_child = |id: &u32| {
            let status = fs::read_to_string(format!("/proc/{id}/status")).unwrap_or_default();
            status.lines().any(|line| line == format!("PPid:\t{}", self.id()))
        };
        let ids =
            fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        ids.filter(is_child).collect()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // Stopped trainers get SIGCONT, or they would never notice that their agent has exited.
        let children = if self.child.try_wait().is_ok_and(|status| status.is_none()) {
            self.children()
        } else {
            Vec::new()
        };
        let _ = self.child.kill();
        let wake = children.iter().map(|child| format!("kill -CONT {child};")).collect::<String>();
        let _ = Command::new("sh").args(["-c", &wake]).stderr(Stdio::null()).status();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let output = self.stderr();
            let lines: Vec<_> = output.lines().filter(|line| !line.contains(" DEBUG ")).collect();
            eprintln!("--- process {} output:\n{}", self.id(), lines.join("\n"));
        }
    }
}
