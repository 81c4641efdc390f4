//! Loads a module's frozen weights and trainable parameters by name.

use std::rc::Rc;

use anyhow::{Context, Result};
use coord_job::settings::FrozenWeights;
use coord_model::adapter::LayerAdapter;
use coord_model::layer::join;
use coord_model::parameters::Parameter;
use coord_model::trainable::TrainableSpec;
use coord_model::{Component, Model, TensorInfo, Weights};
use tch::{Device, Kind, Tensor};

use super::AttentionKernel;
use super::adapter::Strength;
use super::assistant::{Assistant, FrozenLora};
use super::dropout::Dropout;
use super::hypernetwork::Mlp;
use super::weight::{BaseWeight, Dense, load_frozen};
use crate::parameters::Parameters;
use crate::streaming::WeightStream;
use crate::torch::upload;
use crate::weight_files::{concatenate, read_stored};

/// The device, dtypes and kernels with which a component runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Placement {
    pub device: Device,
    pub compute: Kind,
    pub rounding: FrozenWeights,
    /// Keep quantised and 16-bit weights as they are stored, and decode each only while it is used.
    pub narrow_weights: bool,
    pub attention: AttentionKernel,
    /// Keep the outputs that gradient checkpointing saves in host memory.
    pub offloaded_activations: bool,
    /// Compute with one 16-bit copy of all the parameters, instead of converting each where it is used.
    pub working_copy: bool,
    /// The bytes of a large text encoder's blocks that stay on the device between prompts.
    pub resident_text_bytes: u64,
    /// Keep convolutions' weights, and so their images, channels-last.
    pub channels_last: bool,
}

impl Placement {
    pub fn plain(device: Device) -> Self {
        Self {
            device,
            compute: Kind::Float,
            rounding: FrozenWeights::Saved,
            narrow_weights: false,
            attention: AttentionKernel::Fused,
            offloaded_activations: false,
            working_copy: false,
            resident_text_bytes: u64::MAX,
            channels_last: false,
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
    assistant: Option<&'a Assistant>,
    stream: Option<&'a Rc<WeightStream>>,
    pub strength: Strength,
    pub placement: Placement,
    path: String,
}

impl<'a> Loader<'a> {
    pub fn new(model: &'a Model, component: Component, placement: Placement) -> Self {
        Self::of(model.weights(component), component, placement)
    }

    pub fn of(weights: &'a Weights, component: Component, placement: Placement) -> Self {
        Self {
            weights,
            component,
            training: None,
            assistant: None,
            stream: None,
            strength: Strength::default(),
            placement,
            path: String::new(),
        }
    }

    pub fn weights(&self) -> &'a Weights {
        self.weights
    }

    pub fn component(&self) -> Component {
        self.component
    }

    pub fn assisted(self, assistant: &'a Assistant) -> Self {
        Self { assistant: Some(assistant), ..self }
    }

    pub fn scaled(self, strength: &Strength) -> Self {
        Self { strength: strength.clone(), ..self }
    }

    pub fn streamed(self, stream: Option<&'a Rc<WeightStream>>) -> Self {
        Self { stream, ..self }
    }

    pub fn training(self, parameters: &'a Parameters, dropout: &'a Rc<Dropout>) -> Self {
        Self { training: Some((parameters, dropout)), ..self }
    }

    pub fn child(&self, name: &str) -> Self {
        Self { path: join(&self.path, name), ..self.clone() }
    }

    pub fn has(&self, name: &str) -> bool {
        self.weights.parts(&join(&self.path, name)).is_some() || self.parameter(name).is_some()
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
        self.parameter_at(join(&self.path, name))
    }

    /// This layer's adapter, and its parameters.
    pub fn adapter(&self) -> Option<(&'a LayerAdapter, Vec<Dense>)> {
        let adapter = self.training?.0.adapter(self.component, &self.path)?;
        let tensors = adapter.parameters.iter().map(|own| Some(self.parameter_at(own.path.clone())?.1));
        Some((adapter, tensors.collect::<Option<_>>()?))
    }

    fn parameter_at(&self, path: String) -> Option<(&'a Parameter, Dense)> {
        let parameters = self.training?.0;
        let position = parameters.position(self.component, path)?;
        let weight = Dense::new(parameters.leaf_at(position), self.placement.compute);
        Some((&parameters.list[position], weight.logged(parameters.uses.clone(), position)))
    }

    /// The hypernetwork's MLPs for keys and for values, chosen by the input dimension of `key_layer`.
    pub fn hypernetwork(&self, key_layer: &str) -> Result<Option<[Mlp; 2]>> {
        match self.trainable() {
            Some(TrainableSpec::Hypernetwork(config)) if !self.component.is_text_encoder() => {
                let weight = self.weights.parts(&join(&self.child(key_layer).path, "weight"));
                let width = weight
                    .and_then(|parts| parts.first()?.shape.get(1))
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
            None => {
                let parts = self
                    .saved(name)?
                    .iter()
                    .map(|part| Ok(upload(&read_stored(part)?, device).to_kind(compute)));
                Ok(Dense::new(concatenate(parts.collect::<Result<_>>()?), compute))
            }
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
        let Self { path, placement, stream, .. } = &layers[0];
        load_frozen(&Vec::from_iter(saved.into_iter().flatten()), path, *placement, *stream)
            .with_context(|| format!("cannot load the model's {}", join(path, name)))
    }

    /// The assistant adapter's part for these layers, each of which has so many `outputs`.
    pub(super) fn assistant(layers: &[Self], outputs: i64) -> Result<Option<FrozenLora>> {
        let Self { assistant: Some(assistant), component, placement, .. } = layers[0] else {
            return Ok(None);
        };
        assistant.for_layers(
            component,
            &Vec::from_iter(layers.iter().map(|layer| &layer.path[..])),
            outputs,
            placement,
        )
    }

    fn saved(&self, name: &str) -> Result<&'a [TensorInfo]> {
        let name = join(&self.path, name);
        self.weights.parts(&name).with_context(|| format!("the model has no {name}"))
    }
}
