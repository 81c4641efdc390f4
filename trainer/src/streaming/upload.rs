//! Copies streamed weights to a GPU while it computes.
//!
//! The host queues kernels much sooner than the GPU runs them. So by the time that it asks for a weight, the GPU is still
//! at work on earlier blocks, and a copy in a second stream overlaps that work. Nothing needs to know the order of the
//! weights. The buffer's size bounds how far ahead the copies get, and it keeps a recomputed block for its backward pass.

use std::collections::VecDeque;
use std::ops::Range;

use anyhow::Result;
use coord_model::resources::STAGING_BYTES;
use tch::{Device, Kind, Tensor};

use super::overlap::copy_stream;
use super::ring::{Ring, aligned};
use crate::torch::{Event, Stream, host_buffer};

const STAGING_BUFFERS: u64 = 8;

pub(super) struct Uploader {
    copies: Stream,
    buffer: Tensor,
    ring: Ring<Event>,
    /// The weight that was fetched last.
    in_use: Option<usize>,
    /// Pinned buffers, from the least recently used, each with the end of its last copy.
    staging: VecDeque<(Tensor, Option<Event>)>,
}

impl Uploader {
    /// `lengths` are those of all the weights, in bytes.
    pub fn new(device: Device, wanted_bytes: u64, lengths: impl Iterator<Item = u64> + Clone) -> Self {
        let largest = lengths.clone().map(aligned).max().unwrap_or(0);
        let capacity = wanted_bytes.min(lengths.map(aligned).sum()).max(largest);
        let (copies, buffer) = (copy_stream(device), Tensor::empty(capacity as i64, (Kind::Uint8, device)));
        // Kernels that are still queued may use this memory for the tensor that had it before.
        copies.wait(&Stream::compute().record());
        let pinned = |_| {
            (host_buffer((STAGING_BYTES / STAGING_BUFFERS).min(largest) as i64, Kind::Uint8, device), None)
        };
        Self {
            copies,
            buffer,
            ring: Ring::new(capacity),
            in_use: None,
            staging: (0..STAGING_BUFFERS).map(pinned).collect(),
        }
    }

    /// `read` fills a host tensor with a range of the weight's bytes. After an error, the uploader must be dropped.
    pub fn fetch(
        &mut self,
        id: usize,
        length: u64,
        read: impl Fn(Range<u64>, &mut Tensor) -> Result<()>,
    ) -> Result<Tensor> {
        if let Some(entry) = self.in_use.replace(id).and_then(|previous| self.ring.find(previous)) {
            entry.last_use = Some(Stream::compute().record());
        }
        if let Some(entry) = self.ring.find(id) {
            return Ok(self.buffer.narrow(0, entry.start as i64, length as i64));
        }
        let (start, last_uses) = self.ring.insert(id, length);
        last_uses.iter().for_each(|last_use| self.copies.wait(last_use));
        let (weight, mut first) = (self.buffer.narrow(0, start as i64, length as i64), 0);
        for piece in weight.split(self.staging[0].0.size()[0], 0) {
            let ((staging, copied), count) = (&mut self.staging[0], piece.numel() as u64);
            copied.iter().for_each(Event::synchronize);
            let mut filled = staging.narrow(0, 0, count as i64);
            read(first..first + count, &mut filled)?;
            self.copies.copy(&piece, &filled);
            *copied = Some(self.copies.record());
            self.staging.rotate_left(1);
            first += count;
        }
        Stream::compute().wait(&self.copies.record());
        Ok(weight)
    }
}
