//! AdamW over the flat buffer, in plain tensor operations, which every vendor has.

mod moment;

use std::ops::Range;

use anyhow::Result;
use coord_job::settings::Optimizer;
use coord_model::needs::OPTIMIZER_PIECE;
use moment::Moment;
use tch::{Device, Tensor};

use crate::tensor_file::TensorFile;

const BETAS: (f64, f64) = (0.9, 0.999);
const EPS: f64 = 1e-8;

/// One update of one group of parameters.
pub struct Update {
    /// Counted from 1.
    pub step: u32,
    pub rate: f64,
    pub weight_decay: f64,
    /// Turns the total into the gradient: the division by the batch, and the clipping.
    pub gradient_scale: f64,
}

/// A stretch of the flat buffer that is updated at once, which bounds the temporaries.
struct Piece {
    range: Range<i64>,
    mean: Moment,
    square: Moment,
}

/// The optimizer of the parameters in one range, which share a learning rate.
pub struct AdamW {
    pieces: Vec<Piece>,
    device: Device,
}

impl AdamW {
    /// The state may be on another device than the parameters.
    pub fn new(optimizer: Optimizer, range: Range<i64>, device: Device) -> Self {
        let piece = |start: i64| {
            let range = start..range.end.min(start + OPTIMIZER_PIECE as i64);
            let [mean, square] = Moment::pair(optimizer, range.end - range.start, device);
            Piece { range, mean, square }
        };
        Self { pieces: range.clone().step_by(OPTIMIZER_PIECE as usize).map(piece).collect(), device }
    }

    pub fn move_to(&mut self, device: Device) {
        self.device = device;
        self.tensors().for_each(|(_, tensor)| *tensor = tensor.to_device(device));
    }

    pub fn update(&mut self, parameters: &Tensor, total: &Tensor, update: &Update) {
        let corrections = [BETAS.0, BETAS.1].map(|beta| 1.0 - beta.powf(update.step.into()));
        for Piece { range, mean, square } in &mut self.pieces {
            let piece = |flat: &Tensor| flat.slice(0, range.start, range.end, 1);
            let mut gradient = piece(total).to_device(self.device) * update.gradient_scale;
            let mean = mean.blend(&gradient, 1.0 - BETAS.0);
            let square = square.blend(&gradient.square_(), 1.0 - BETAS.1);

            let mut denominator = square.sqrt();
            denominator /= corrections[1].sqrt();
            denominator += EPS;
            let mut change = mean / denominator;
            change *= update.rate / corrections[0];

            let mut values = piece(parameters);
            values *= 1.0 - update.rate * update.weight_decay;
            values -= change.to_device(values.device());
        }
    }

    pub fn state(&mut self) -> Vec<(String, Tensor)> {
        self.tensors().map(|(name, tensor)| (name, tensor.shallow_clone())).collect()
    }

    pub fn restore(&mut self, saved: &TensorFile) -> Result<()> {
        self.tensors().try_for_each(|(name, own)| saved.copy_into(&name, own))
    }

    /// Named by where they start, so the size of a piece is part of the checkpoint format.
    fn tensors(&mut self) -> impl Iterator<Item = (String, &mut Tensor)> {
        self.pieces.iter_mut().flat_map(|Piece { range, mean, square }| {
            let start = range.start;
            let moments = [("exp_avg", mean), ("exp_avg_sq", square)].into_iter();
            moments.flat_map(move |(name, moment)| {
                moment.tensors().map(move |(part, tensor)| (format!("{name}.{start}.{part}"), tensor))
            })
        })
    }
}

/// The factor that brings a gradient of this norm within `max_norm`, as PyTorch reckons it.
pub fn clip_factor(norm: f64, max_norm: f64) -> f64 {
    if max_norm > 0.0 { (max_norm / (norm + 1e-6)).min(1.0) } else { 1.0 }
}
