//! Loads a module's frozen weights and trainable parameters by name.

use std::rc::Rc;

use anyhow::{Context, Result};
use coord_job::settings::FrozenWeights;
use coord_model::layer::join;
use coord_model::parameters::Parameter;
use coord_model::trainable::TrainableSpec;
use coord_model::{Component, Model, TensorInfo, Weights};
use tch::{Device, Kind, Tensor};

use super::AttentionKernel;
use super::dropout::Dropout;
use super::hypernetwork::Mlp;
use super::weight::{BaseWeight, Dense, load_frozen};
use crate::parameters::Parameters;
use crate::torch::upload;
use crate::weight_files::read_to_device;

/// The device, dtypes and kernels with which a component runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Placement {
    pub device: Device,
    pub compute: Kind,
    pub rounding: FrozenWeights,
    /// Keep 8- and 16-bit weights in their stored dtype, and upcast each only while it is used.
    pub narrow_weights: bool,
    pub attention: AttentionKernel,
    /// Compute with one 16-bit copy of all the parameters, instead of converting each where it is used.
    pub working_copy: bool,
}

impl Placement {
    pub fn plain(device: Device) -> Self {
        Self {
            device,
            compute: Kind::Float,
            rounding: FrozenWeights::Saved,
            narrow_weights: false,
            attention: AttentionKernel::Fused,
            working_copy: false,
        }
    }

    pub fn put(&self, tensor: &Tensor) -> Tensor {
        upload(&tensor.to_kind(self.compute), self.device)
    }
}

/// A module's path within a component, from which its weights and parameters are loaded.
#[derive(Clone)]
pub struct Loader<'a> {
    weights: &'a Weights,
    component: Component,
    training: Option<(&'a Parameters, &'a Rc<Dropout>)>,
    pub placement: Placement,
    path: String,
}

impl<'a> Loader<'a> {
    pub fn new(model: &'a Model, component: Component, placement: Placement) -> Self {
        Self { weights: model.weights(component), component, training: None, placement, path: String::new() }
    }

    pub fn training(self, parameters: &'a Parameters, dropout: &'a Rc<Dropout>) -> Self {
        Self { training: Some((parameters, dropout)), ..self }
    }

    pub fn child(&self, name: &str) -> Self {
        Self { path: join(&self.path, name), ..self.clone() }
    }

    pub fn has(&self, name: &str) -> bool {
        self.weights.info(&join(&self.path, name)).is_some() || self.parameter(name).is_some()
    }

    /// Whether this module or any submodule has trainable parameters.
    pub fn trains(&self) -> bool {
        let is_within = |path: &str| {
            self.path.is_empty() || path.strip_prefix(&self.path).is_some_and(|rest| rest.starts_with('.'))
        };
        let mut list = self.training.iter().flat_map(|(parameters, _)| &parameters.list);
        list.any(|parameter| parameter.component == self.component && is_within(&parameter.path))
    }

    /// `None` for a component that is loaded only for inference.
    pub fn trainable(&self) -> Option<&'a TrainableSpec> {
        self.training.map(|(parameters, _)| &parameters.trainable)
    }

    pub fn dropout(&self) -> Option<&'a Rc<Dropout>> {
        self.training.map(|(_, dropout)| dropout)
    }

    pub fn parameter(&self, name: &str) -> Option<(&'a Parameter, Dense)> {
        let (parameter, leaf) = self.training?.0.leaf(self.component, join(&self.path, name))?;
        Some((parameter, Dense::new(leaf, self.placement.compute)))
    }

    /// The hypernetwork's MLPs for keys and for values, chosen by the input dimension of `key_layer`.
    pub fn hypernetwork(&self, key_layer: &str) -> Result<Option<[Mlp; 2]>> {
        match self.trainable() {
            Some(TrainableSpec::Hypernetwork(config)) if !self.component.is_text_encoder() => {
                let weight = self.weights.info(&join(&self.child(key_layer).path, "weight"));
                let width = weight
                    .and_then(|info| info.shape.get(1))
                    .context("the model lacks an attention key projection")?;
                let mlp =
                    |index| Mlp::load(Self { path: format!("{width}.{index}"), ..self.clone() }, config);
                Ok(Some([mlp(0)?, mlp(1)?]))
            }
            _ => Ok(None),
        }
    }

    /// Loads a small tensor, such as a bias or a norm's weight, which is never quantized.
    pub fn dense(&self, name: &str) -> Result<Dense> {
        let Placement { device, compute, .. } = self.placement;
        match self.parameter(name) {
            Some((_, trained)) => Ok(trained),
            None => Ok(Dense::new(read_to_device(self.saved(name)?, compute, device)?, compute)),
        }
    }

    /// Loads the weight `name` of these layers as one tensor. Only frozen weights can be concatenated.
    pub fn base_weight(layers: &[Self], name: &str) -> Result<Box<dyn BaseWeight>> {
        if let [only] = layers
            && let Some((_, trained)) = only.parameter(name)
        {
            return Ok(Box::new(trained));
        }
        let saved: Vec<_> = layers.iter().map(|loader| loader.saved(name)).collect::<Result<_>>()?;
        load_frozen(&saved, layers[0].placement)
            .with_context(|| format!("cannot read the model's {}", join(&layers[0].path, name)))
    }

    fn saved(&self, name: &str) -> Result<&'a TensorInfo> {
        let name = join(&self.path, name);
        self.weights.info(&name).with_context(|| format!("the model has no {name}"))
    }
}
