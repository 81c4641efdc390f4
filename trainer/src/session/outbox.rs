//! Writes a trainer's files into the agent's cache, and reports them. While that disk is full, results wait in
//! memory and training goes on.

use std::collections::VecDeque;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use coord_blobs::{Blob, BlobFolder, FolderError};
use coord_proto::v1::ResultFile;
use coord_proto::worker::report::Body;

use super::pipes::Reporter;
use crate::tensor_file::Content;
use crate::watchdog::waiting;

const FULL_DISK_PAUSE: Duration = Duration::from_secs(1);

/// What to do with a result that fits neither on the disk nor in memory.
#[derive(Clone, Copy, PartialEq)]
pub enum IfFull {
    Wait,
    Skip,
}

pub struct Outbox {
    blobs: BlobFolder,
    reporter: Reporter,
    /// The results that wait for disk space, oldest first.
    held: VecDeque<(ResultFile, Content<'static>)>,
    max_held_bytes: u64,
}

impl Outbox {
    pub fn new(blobs: BlobFolder, reporter: Reporter, max_held_bytes: u64) -> Self {
        Self { blobs, reporter, held: VecDeque::new(), max_held_bytes }
    }

    pub fn put(&self, content: &Content) -> Result<Blob, FolderError> {
        let as_io = |error: anyhow::Error| error.downcast().unwrap_or_else(std::io::Error::other);
        self.blobs.put_with(content.bytes(), |out| content.write(out).map_err(as_io))
    }

    /// Waits for space on a full disk, and shows that in the job's status.
    pub fn put_when_there_is_room(&self, content: &Content) -> Result<Blob> {
        let mut has_warned = false;
        loop {
            match self.put(content) {
                Err(error) if error.is_full() => {
                    let text = format!("{error}, and the job will go on");
                    if !std::mem::replace(&mut has_warned, true) {
                        self.reporter.send(Body::Warning(text.clone()));
                    }
                    self.reporter.send(Body::Blocked(text));
                    waiting(|| thread::sleep(FULL_DISK_PAUSE));
                }
                outcome => return Ok(outcome?),
            }
        }
    }

    /// Returns false if the result was skipped.
    pub fn publish(&mut self, file: ResultFile, content: &Content, if_full: IfFull) -> Result<bool> {
        let written = match if_full {
            IfFull::Wait => Ok(self.put_when_there_is_room(content)?),
            IfFull::Skip => self.put(content),
        };
        match written {
            Err(error) if error.is_full() => {
                let held: u64 = self.held.iter().map(|(_, content)| content.bytes()).sum();
                let fits = held + content.bytes() <= self.max_held_bytes;
                let fate = if fits { "waits in memory" } else { "is skipped" };
                self.reporter.send(Body::Warning(format!("{} {fate}: {error}", file.path)));
                if fits {
                    self.held.push_back((file, Content::Bytes(content.to_bytes()?)));
                }
                Ok(fits)
            }
            written => {
                self.announce(file, written?);
                Ok(true)
            }
        }
    }

    /// Publishes the held results. Unless it waits, it stops at the first that has no room.
    pub fn publish_held(&mut self, if_full: IfFull) -> Result<()> {
        while let Some((file, content)) = self.held.front() {
            let blob = match self.put(content) {
                Err(error) if error.is_full() && if_full == IfFull::Skip => break,
                Err(error) if error.is_full() => self.put_when_there_is_room(content)?,
                written => written?,
            };
            self.announce(file.clone(), blob);
            self.held.pop_front();
        }
        Ok(())
    }

    fn announce(&self, file: ResultFile, blob: Blob) {
        self.reporter.send_with(Body::File(ResultFile { blob: Some(blob.into()), ..file }), Some(blob));
    }
}
