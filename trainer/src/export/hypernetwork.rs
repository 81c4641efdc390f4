//! Writes a hypernetwork in A1111's format: a pickled dictionary, with each context width as an integer key.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use coord_job::Manifest;
use coord_model::stored::{Value, write_archive};
use coord_model::trainable::Hypernetwork;
use tch::Device;

use super::metadata::toml_name;
use crate::state::State;

/// The weights are always fp32, as A1111 stores them.
pub(super) fn archive(shape: &Hypernetwork, state: &State, manifest: &Manifest) -> Result<Vec<u8>> {
    let mut pairs = BTreeMap::<i32, [Vec<_>; 2]>::new();
    for (parameter, view) in state.parameters.views(&state.parameters.values) {
        let [width, module, name] = parameter
            .name
            .splitn(3, '.')
            .collect::<Vec<_>>()
            .try_into()
            .ok()
            .context("a malformed parameter name")?;
        let tensor = Value::Tensor(parameter.shape.clone(), view.to_device(Device::Cpu).view(-1).try_into()?);
        pairs.entry(width.parse()?).or_default()[usize::from(module == "1")]
            .push((Value::Text(name.into()), tensor));
    }
    let reals = |numbers: Vec<f64>| Value::List(numbers.into_iter().map(Value::Real).collect());
    let fields = [
        ("name", Value::Text(manifest.name.to_string())),
        ("step", Value::Integer(state.step as i32)),
        ("layer_structure", reals(shape.layers.clone())),
        ("activation_func", Value::Text(toml_name(shape.activation))),
        ("is_layer_norm", Value::Flag(shape.layer_norm)),
        ("weight_initialization", Value::Text("Normal".into())),
        // A1111 and ComfyUI disagree about what its absence means.
        ("activate_output", Value::Flag(false)),
        ("use_dropout", Value::Flag(false)),
        ("last_layer_dropout", Value::Flag(false)),
        ("dropout_structure", reals(vec![0.0; shape.layers.len()])),
        ("sd_checkpoint", Value::None),
        ("sd_checkpoint_name", Value::Text(manifest.model.name.clone())),
        ("optional_info", Value::None),
    ];
    let pairs = pairs
        .into_iter()
        .map(|(width, modules)| (Value::Integer(width), Value::Tuple(modules.map(Value::Dictionary).into())));
    Ok(write_archive(&Value::Dictionary(
        pairs.chain(fields.map(|(key, value)| (Value::Text(key.into()), value))).collect(),
    ))?)
}
