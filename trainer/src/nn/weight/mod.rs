//! The formats in which a layer's weight is kept in memory.

mod load;
mod packed;
mod source;

pub use load::load_frozen;
use tch::{Kind, Tensor};

use super::adapter::ConvParams;
use crate::parameters::UseLog;
use crate::torch::{InputGradient, onednn};

/// A base model's weight, with its outputs along dimension 0. Every result is in the compute dtype.
pub trait BaseWeight {
    fn size(&self) -> Vec<i64>;

    /// The result must be used before another weight is dequantized, which may overwrite a streamed one.
    fn dequantize(&self) -> Tensor;

    /// Dequantizes only these rows, for an embedding lookup.
    fn rows(&self, indices: &Tensor) -> Tensor;

    /// The weight of a linear layer or of a 1x1 convolution, as a matrix.
    fn matrix(&self) -> Tensor {
        let weight = self.dequantize();
        if weight.dim() == 2 { weight } else { weight.flatten(1, -1) }
    }

    /// Multiplies a gradient by [`Self::matrix`]. `None` if the backward pass may keep the matrix itself.
    fn linear_backward(&self) -> Option<InputGradient> {
        None
    }

    fn linear(&self, rows: &Tensor, bias: Option<&Tensor>) -> Tensor {
        onednn::linear(rows, self.matrix(), bias)
    }

    fn convolve(&self, x: &Tensor, bias: Option<&Tensor>, params: ConvParams) -> Tensor {
        params.convolve(x, &self.dequantize(), bias)
    }
}

/// A floating-point weight, cast to the compute dtype at each use. Trainable parameters use this format.
pub struct Dense {
    pub stored: Tensor,
    compute: Kind,
    /// For a parameter, the log of uses and its position in the list of parameters.
    log: Option<(UseLog, usize)>,
}

impl Dense {
    pub fn new(stored: Tensor, compute: Kind) -> Self {
        Self { stored, compute, log: None }
    }

    pub fn logged(self, log: UseLog, position: usize) -> Self {
        Self { log: Some((log, position)), ..self }
    }

    /// Whatever computes with `stored` itself must call this.
    pub fn note_use(&self) {
        self.log.iter().for_each(|(log, position)| log.note(*position));
    }

    fn convert(&self, values: Tensor) -> Tensor {
        self.note_use();
        if values.kind() == self.compute { values } else { values.to_kind(self.compute) }
    }
}

impl BaseWeight for Dense {
    fn size(&self) -> Vec<i64> {
        self.stored.size()
    }

    fn dequantize(&self) -> Tensor {
        self.convert(self.stored.shallow_clone())
    }

    fn rows(&self, indices: &Tensor) -> Tensor {
        self.convert(self.stored.index_select(0, indices))
    }
}
