//! The pipes to the agent: each message is a big-endian length and a protobuf.

use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Instant;

use coord_blobs::Blob;
use coord_proto::HEARTBEAT;
use coord_proto::worker::{Command, Empty, Fault, Report, command, report};
use coord_step::ToLeader;
use prost::Message;
use tokio::sync::mpsc;

use crate::torch::{Backend, process};
use crate::watchdog;

/// Reads commands on a separate thread, so that the trainer exits with its agent even in mid-step.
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
    last_peak_query: Arc<Mutex<Instant>>,
}

impl Reporter {
    pub fn new(output: File, backend: Backend) -> Self {
        let reporter = Self {
            output: Arc::new(Mutex::new(output)),
            backend,
            last_peak_query: Arc::new(Instant::now().into()),
        };
        let heartbeat = reporter.clone();
        thread::spawn(move || {
            loop {
                heartbeat.send(report::Body::Heartbeat(Empty {}));
                if let Some(pause) = watchdog::overdue() {
                    let cause = format!("the device hangs: no work has finished for {} s", pause.as_secs());
                    // Report before exiting, since a process that is stuck in a driver may never exit.
                    heartbeat.send(report::Body::Fault(Fault { cause: cause.clone(), ..Default::default() }));
                    eprintln!("{cause}");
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

    /// The pipe blocks while the agent is stopped, which must not count as a device hang.
    pub fn send_to_leader(&self, message: Option<ToLeader>) {
        message.into_iter().for_each(|message| watchdog::waiting(|| self.send(message.into())));
    }

    /// Reading peak memory takes time and the allocator's lock, so heartbeats skip it and steps rate-limit it.
    fn peak_bytes(&self, body: &report::Body) -> u64 {
        match body {
            report::Body::Heartbeat(_) | report::Body::Fault(_) => return 0,
            report::Body::ToLeader(_) => {
                let mut last_peak_query = self.last_peak_query.lock().unwrap_or_else(PoisonError::into_inner);
                if last_peak_query.elapsed() < HEARTBEAT {
                    return 0;
                }
                *last_peak_query = Instant::now();
            }
            _ => {}
        }
        self.backend.peak_bytes()
    }

    /// The agent uploads the blob `made` before it forwards the report.
    pub fn send_with(&self, body: report::Body, made: Option<Blob>) {
        let peak_bytes = self.peak_bytes(&body);
        let made = made.into_iter().map(Into::into).collect();
        let bytes = Report { worker: 0, made, peak_bytes, body: Some(body) }.encode_to_vec();
        let frame = [&(bytes.len() as u32).to_be_bytes()[..], &bytes].concat();
        if self.output.lock().unwrap_or_else(PoisonError::into_inner).write_all(&frame).is_err() {
            process::exit_now(1)
        }
    }
}
