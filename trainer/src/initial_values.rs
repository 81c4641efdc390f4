//! The parameters' values before the first step: from the `start` file, or else seeded.

use std::collections::HashMap;

use anyhow::Result;
use coord_job::settings::Settings;
use coord_job::{Purpose, Randomness};
use coord_model::adapter::LayerAdapter;
use coord_model::files::START;
use coord_model::layer::join;
use coord_model::parameters::{Factor, Init, Parameter, ParameterKind};
use coord_model::stored::Index;
use coord_model::trainable::TrainableSpec;
use coord_model::{DORA_METADATA, Model, starting_values};
use tch::{Device, Kind, Tensor};

use crate::job::JobError;
use crate::nn::adapter::{Change, merged_norms};
use crate::parameters::{Parameters, leading_part};
use crate::watchdog;
use crate::weight_files::{dims, read_pieces, read_weight};

/// The standard deviation with which A1111 initializes a hypernetwork's weights.
const HYPERNETWORK_STD_DEV: f64 = 0.01;

pub fn initialize(parameters: &Parameters, model: &Model, settings: &Settings) -> Result<()> {
    let loaded = match &parameters.trainable {
        TrainableSpec::Nothing => HashMap::new(),
        trainable => starting_values(model, trainable).map_err(|error| JobError(error.to_string()))?,
    };
    let mut views = Vec::new();
    for (parameter, mut view) in parameters.views(&parameters.values) {
        match loaded.get(&parameter.name) {
            Some(loaded) => leading_part(view.shallow_clone(), &loaded.shape).copy_(&read_pieces(loaded)?),
            None => view.copy_(&initial_value(parameter, model, settings)?),
        }
        views.push(view);
        watchdog::mark_progress();
    }
    let is_for_comfyui = settings.lora.dora
        && model.files.0.get(START).is_some_and(|path| {
            Index::read(path).is_ok_and(|index| {
                index.metadata.get(DORA_METADATA.0).is_some_and(|own| own == DORA_METADATA.1)
            })
        });
    for (adapter, positions) in parameters.adapters() {
        let Some(index) = adapter.index_of(ParameterKind::Magnitude) else { continue };
        let is_loaded = loaded.contains_key(&adapter.parameters[index].name);
        if !is_loaded || is_for_comfyui {
            let on_host = |index: usize| views[positions[index]].to_device(Device::Cpu);
            let [base, merged] = dora_norms(model, adapter, on_host)?;
            // With the merged weight's own norms as magnitudes, DoRA changes nothing at first.
            let magnitudes = if is_loaded { on_host(index) * merged / base } else { merged };
            views[positions[index]].copy_(&magnitudes);
        }
    }
    Ok(())
}

/// The norms of a layer's rows in the model's file, without and with its change, in the shape of DoRA's magnitudes.
/// `tensor` gives the adapter's parameters by index, on the host.
pub fn dora_norms(
    model: &Model,
    adapter: &LayerAdapter,
    tensor: impl Fn(usize) -> Tensor,
) -> Result<[Tensor; 2]> {
    let weight = read_weight(model.weights(adapter.component), &join(&adapter.layer.path, "weight"))?;
    let shape = [vec![-1], vec![1; weight.dim() - 1]].concat();
    watchdog::mark_progress();
    Ok(merged_norms(weight.to_kind(Kind::Float), &Change::new(adapter, &[], tensor))
        .map(|norms| norms.view(&shape[..])))
}

/// An adapter is initialized as in kohya's trainer and LyCORIS, and the rest as in A1111.
fn initial_value(parameter: &Parameter, model: &Model, settings: &Settings) -> Result<Tensor> {
    let (count, shape) = (parameter.count() as usize, dims(&parameter.shape));
    let randomness =
        Randomness::new(settings.train.seed, parameter.name.trim_end_matches(".lora_down.weight"), 0);
    let shaped = |values: Vec<f32>| Tensor::from_slice(&values).view(&shape[..]);
    let normal = |std_dev: f64| shaped(randomness.normal(Purpose::Initialization, count)) * std_dev;
    Ok(match parameter.kind {
        ParameterKind::Factor(Factor { init: Init::Kaiming, .. }) => {
            let bound = ((count as i64 / shape[0]) as f32).sqrt().recip();
            shaped(randomness.uniform(Purpose::Initialization, count, bound))
        }
        ParameterKind::Factor(Factor { init: Init::Normal(std_dev), .. }) => normal(std_dev),
        ParameterKind::Factor(Factor { init: Init::Zero, .. })
        | ParameterKind::Magnitude
        | ParameterKind::NormChange
        | ParameterKind::HyperBias => Tensor::from(0f32),
        ParameterKind::HyperNormWeight | ParameterKind::Scalar => Tensor::from(1f32),
        ParameterKind::HyperWeight => normal(HYPERNETWORK_STD_DEV),
        ParameterKind::Weight => read_weight(model.weights(parameter.component), &parameter.path)?,
        ParameterKind::Vectors => match &model.tokenizer.words(&settings.embedding.init)?[..] {
            [] => Tensor::from(0f32),
            words => {
                let rows = (0..shape[0])
                    .map(|vector| i64::from(words[(vector * words.len() as i64 / shape[0]) as usize]));
                let table =
                    read_weight(model.weights(parameter.component), "embeddings.token_embedding.weight")?;
                table.index_select(0, &Tensor::from_slice(&rows.collect::<Vec<_>>()))
            }
        },
    })
}
