use anyhow::{Context, Result};
use coord_job::settings::FrozenWeights;
use coord_model::blocks::join;
use coord_model::{Element, WeightFile};
use tch::{Device, Kind, Tensor};

use super::AttentionKernel;
use super::frozen::Frozen;
use crate::lora::{Adapter, Adapters};
use crate::torch::with_host_bytes;

/// Where and how a network runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Placement {
    pub device: Device,
    pub compute: Kind,
    pub rounding: FrozenWeights,
    /// Leave 8- and 16-bit weights as they are, and widen each only while it is used.
    pub narrow_weights: bool,
    pub attention: AttentionKernel,
}

impl Placement {
    pub fn plain(device: Device) -> Self {
        Self {
            device,
            compute: Kind::Float,
            rounding: FrozenWeights::Saved,
            narrow_weights: false,
            attention: AttentionKernel::Fused,
        }
    }

    pub fn put(&self, tensor: &Tensor) -> Tensor {
        tensor.to_device(self.device).to_kind(self.compute)
    }
}

/// A position among a network's weights.
#[derive(Clone)]
pub struct Loader<'a> {
    file: &'a WeightFile,
    adapters: Option<&'a Adapters>,
    pub(super) placement: Placement,
    path: String,
}

impl<'a> Loader<'a> {
    pub fn new(file: &'a WeightFile, placement: Placement, adapters: Option<&'a Adapters>) -> Self {
        Self { file, adapters, placement, path: String::new() }
    }

    pub(super) fn at(&self, name: &str) -> Self {
        Self { path: join(&self.path, name), ..self.clone() }
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.file.info(&join(&self.path, name)).is_some()
    }

    pub(super) fn adapter(&self) -> Option<Adapter> {
        self.adapters?.adapter(&self.path)
    }

    /// A small weight, kept in the compute precision.
    pub(super) fn tensor(&self, name: &str) -> Result<Tensor> {
        Ok(self.placement.put(&self.read(name)?))
    }

    pub(super) fn frozen(&self, name: &str) -> Result<Frozen> {
        Ok(Frozen::new(self.read(name)?, self.placement))
    }

    fn read(&self, name: &str) -> Result<Tensor> {
        let name = join(&self.path, name);
        let info = self.file.info(&name).with_context(|| format!("the model has no {name}"))?;
        let kind = match info.element {
            Element::F32 => Kind::Float,
            Element::F16 => Kind::Half,
            Element::Bf16 => Kind::BFloat16,
        };
        let shape: Vec<_> = info.shape.iter().map(|&side| i64::from(side)).collect();
        let mut tensor = Tensor::empty(shape, (kind, Device::Cpu));
        with_host_bytes(&mut tensor, |bytes| self.file.read(info, bytes))?
            .with_context(|| format!("cannot read the model's {name}"))?;
        Ok(tensor)
    }
}
