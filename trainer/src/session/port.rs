//! The pipes to the agent: each message is a big-endian length and a protobuf.

use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use coord_blobs::Blob;
use coord_proto::worker::{Command, Empty, Report, command, report};
use prost::Message;
use tokio::sync::mpsc;

use crate::torch::{Backend, process};
use crate::watchdog;

const HEARTBEAT: Duration = Duration::from_secs(1);

/// Reads commands on a thread of its own, so that the trainer ends with its agent even in mid-step.
pub fn commands() -> mpsc::UnboundedReceiver<command::Body> {
    let (sender, receiver) = mpsc::unbounded_channel();
    thread::spawn(move || {
        while let Ok(Command { body: Some(body), .. }) = read_command(&mut io::stdin().lock()) {
            let _ = sender.send(body);
        }
        process::exit_now(1)
    });
    receiver
}

fn read_command(input: &mut impl Read) -> io::Result<Command> {
    let mut length = [0; 4];
    input.read_exact(&mut length)?;
    let mut bytes = Vec::new();
    input.take(u32::from_be_bytes(length).into()).read_to_end(&mut bytes)?;
    Ok(Command::decode(&bytes[..])?)
}

#[derive(Clone)]
pub struct Reporter {
    output: Arc<Mutex<File>>,
    backend: Backend,
}

impl Reporter {
    pub fn new(output: File, backend: Backend) -> Self {
        let reporter = Self { output: Arc::new(Mutex::new(output)), backend };
        let beating = reporter.clone();
        thread::spawn(move || {
            loop {
                beating.send(report::Body::Heartbeat(Empty {}));
                if watchdog::is_stuck() {
                    eprintln!(
                        "the device hangs: no work has finished for {} minutes",
                        watchdog::PATIENCE.as_secs() / 60
                    );
                    process::exit_now(1)
                }
                thread::sleep(HEARTBEAT);
            }
        });
        reporter
    }

    pub fn send(&self, body: report::Body) {
        self.send_with(body, None);
    }

    /// The agent uploads `made` before it passes the report on.
    pub fn send_with(&self, body: report::Body, made: Option<Blob>) {
        let is_on_step_path = matches!(body, report::Body::Holding(_));
        let peak_bytes = if is_on_step_path { 0 } else { self.backend.peak_bytes() };
        let made = made.into_iter().map(Into::into).collect();
        let bytes = Report { worker: 0, made, peak_bytes, body: Some(body) }.encode_to_vec();
        let frame = [&(bytes.len() as u32).to_be_bytes()[..], &bytes].concat();
        if self.output.lock().unwrap_or_else(PoisonError::into_inner).write_all(&frame).is_err() {
            process::exit_now(1)
        }
    }
}
