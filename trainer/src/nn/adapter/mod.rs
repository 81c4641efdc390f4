//! Adapters: trainable updates to a frozen layer, one module for each kind.

mod lora;

use anyhow::Result;
use coord_model::trainable::TrainableSpec;
use tch::Tensor;

use super::Loader;
use super::weight::BaseWeight;

/// An adapter computes its whole layer, so that it can rescale the frozen output or fuse both into one operation.
pub trait LinearAdapter {
    fn forward(&self, base: &dyn BaseWeight, bias: Option<&Tensor>, rows: &Tensor) -> Tensor;
}

pub trait ConvAdapter {
    fn forward(&self, base: &dyn BaseWeight, bias: &Tensor, x: &Tensor, params: ConvParams) -> Tensor;
}

/// A convolution's stride and padding, which are the same for height and width.
#[derive(Clone, Copy)]
pub struct ConvParams {
    pub stride: i64,
    pub padding: i64,
}

impl ConvParams {
    pub fn convolve(self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Tensor {
        x.conv2d(weight, bias, [self.stride; 2], [self.padding; 2], [1, 1], 1)
    }
}

/// Loads one adapter for a group of fused linear layers. Returns `None` if the job does not adapt them.
pub(super) fn for_linear(layers: &[Loader]) -> Result<Option<Box<dyn LinearAdapter>>> {
    match layers[0].trainable() {
        Some(TrainableSpec::Lora(_)) => lora::for_linear(layers),
        _ => Ok(None),
    }
}

pub(super) fn for_conv(layer: &Loader) -> Option<Box<dyn ConvAdapter>> {
    match layer.trainable() {
        Some(TrainableSpec::Lora(_)) => lora::for_conv(layer),
        _ => None,
    }
}
