//! Frozen weights that stay in their files, and are read each time that they are used. The operating system's page
//! cache holds them, so the trainers on one machine share one copy.

mod overlap;
mod ring;
mod upload;

use std::cell::{Cell, OnceCell, RefCell};
use std::fs;
use std::ops::Range;
use std::rc::Rc;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use coord_blobs::{BlobFolder, Digest, Scratch};
use coord_model::Extent;
pub use overlap::{copies_overlap, copy_stream};
use rayon::prelude::*;
use tch::{Device, Kind, Tensor};
use upload::Uploader;

use crate::torch::{raise, with_host_bytes};

/// Several threads read pieces of this size, since one alone copies more slowly than PCIe does.
const READ_BYTES: usize = 4 << 20;

/// Where a job's converted weights are written if they are streamed. It is opened only then.
pub struct ConvertedWeights {
    blobs: BlobFolder,
    key: Digest,
    opened: OnceCell<Scratch>,
}

impl ConvertedWeights {
    /// `key` is equal for jobs that convert the same weights alike.
    pub fn new(blobs: BlobFolder, key: Digest) -> Self {
        Self { blobs, key, opened: OnceCell::new() }
    }
}

/// The bytes of one weight, as the concatenation of parts of files.
struct StreamedWeight(Vec<(Extent, Option<SystemTime>)>);

/// When a user's own file was last written. A blob in the cache never changes, though its time does.
fn last_change(extent: &Extent) -> Option<SystemTime> {
    fs::metadata(&extent.file).and_then(|file| file.modified()).ok().filter(|_| extent.file.is_symlink())
}

impl StreamedWeight {
    fn length(&self) -> u64 {
        self.0.iter().map(|(extent, _)| extent.length).sum()
    }

    /// Fills a host tensor with these bytes of the weight.
    fn read(&self, range: Range<u64>, to: &mut Tensor) -> Result<()> {
        with_host_bytes(to, |mut rest| {
            let mut end = 0;
            for (extent, changed) in &self.0 {
                let start = end;
                end += extent.length;
                let first = range.start.clamp(start, end);
                let own;
                (own, rest) = rest.split_at_mut((range.end.clamp(start, end) - first) as usize);
                let read = |(number, piece)| extent.read(first - start + (number * READ_BYTES) as u64, piece);
                let hint = "leave the model's files in place while a job streams its weights from them";
                own.par_chunks_mut(READ_BYTES)
                    .enumerate()
                    .try_for_each(read)
                    .with_context(|| format!("cannot read a weight; {hint}"))?;
                ensure!(last_change(extent) == *changed, "a weight's file has changed; {hint}");
            }
            Ok(())
        })?
    }
}

pub struct WeightStream {
    device: Device,
    percent: u32,
    buffer_bytes: u64,
    converted: Rc<ConvertedWeights>,
    /// How many more bytes should have been streamed, of the weights that were loaded so far.
    shortfall: Cell<i64>,
    weights: RefCell<Vec<StreamedWeight>>,
    uploader: RefCell<Option<Uploader>>,
}

impl WeightStream {
    /// At least `percent` of the bytes that are offered will be streamed, through a buffer on a GPU of `buffer_bytes`.
    pub fn new(device: Device, percent: u32, buffer_bytes: u64, converted: Rc<ConvertedWeights>) -> Self {
        let (shortfall, weights, uploader) = Default::default();
        Self { device, percent, buffer_bytes, converted, shortfall, weights, uploader }
    }

    /// Whether the next weight is to be streamed. Those that are lie evenly among the others, so that every copy has
    /// work to overlap with.
    pub fn takes(&self, bytes: u64) -> bool {
        let shortfall = self.shortfall.get() + (bytes * u64::from(self.percent)).div_ceil(100) as i64;
        self.shortfall.set(if shortfall > 0 { shortfall - bytes as i64 } else { shortfall });
        shortfall > 0
    }

    pub fn scratch(&self) -> Result<&Scratch> {
        let ConvertedWeights { blobs, key, opened } = &*self.converted;
        match opened.get() {
            Some(scratch) => Ok(scratch),
            None => Ok(blobs.scratch(*key).map(|scratch| opened.get_or_init(|| scratch))?),
        }
    }

    /// Returns the weight's id. All must be added before any is fetched.
    pub fn add(&self, extents: Vec<Extent>) -> usize {
        let mut weights = self.weights.borrow_mut();
        weights.push(StreamedWeight(
            extents.into_iter().map(|extent| (extent.clone(), last_change(&extent))).collect(),
        ));
        weights.len() - 1
    }

    /// The weight's bytes on the device. The kernels that read them must be queued before the next call.
    pub fn fetch(&self, id: usize) -> Tensor {
        let weights = self.weights.borrow();
        let (weight, length) = (&weights[id], weights[id].length());
        let fetched = if self.device.is_cuda() {
            let new =
                || Uploader::new(self.device, self.buffer_bytes, weights.iter().map(StreamedWeight::length));
            self.uploader
                .borrow_mut()
                .get_or_insert_with(new)
                .fetch(id, length, |range, to| weight.read(range, to))
        } else {
            let mut bytes = Tensor::empty(length as i64, (Kind::Uint8, self.device));
            weight.read(0..length, &mut bytes).map(|()| bytes)
        };
        fetched.unwrap_or_else(|error| raise(error))
    }
}
