//! The trainable parameters, as views into one flat fp32 buffer. Their gradients accumulate in a second buffer of the
//! same layout, so the all-reduce, clipping and the optimizer each see one tensor.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;
use coord_job::settings::Settings;
use coord_job::{Purpose, Randomness};
use coord_model::parameters::{Parameter, ParameterKind};
use coord_model::trainable::TrainableSpec;
use coord_model::{Component, Model, starting_values};
use tch::{Device, Kind, Tensor};

use crate::job::JobError;
use crate::torch::set_gradient;
use crate::watchdog;
use crate::weight_files::{dims, read_pieces, read_weight};

/// The standard deviation with which A1111 initializes a hypernetwork's weights.
const HYPERNETWORK_STD_DEV: f64 = 0.01;

pub struct Parameters {
    pub values: Tensor,
    /// The gradient, summed over this worker's slots.
    pub grad: Tensor,
    pub trainable: TrainableSpec,
    pub list: Vec<Parameter>,
    /// The autograd leaf tensors that the networks use, each with its index in `list`.
    leaves: HashMap<(Component, String), (usize, Tensor)>,
}

impl Parameters {
    pub fn new(model: &Model, trainable: TrainableSpec, settings: &Settings, device: Device) -> Result<Self> {
        let list = trainable.parameters(&*model.spec);
        let loaded = match trainable {
            TrainableSpec::Nothing => HashMap::new(),
            _ => starting_values(model, &trainable).map_err(|error| JobError(error.to_string()))?,
        };
        let parameters = Self::zeros(trainable, list, (Kind::Float, device))?;
        for (parameter, mut view) in parameters.views(&parameters.values) {
            match loaded.get(&parameter.name) {
                Some(loaded) => leading_part(view, &loaded.shape).copy_(&read_pieces(loaded)?),
                None => view.copy_(&initial_value(parameter, model, settings)?),
            }
            watchdog::mark_progress();
        }
        Ok(parameters)
    }

    pub(crate) fn zeros(
        trainable: TrainableSpec,
        list: Vec<Parameter>,
        options: (Kind, Device),
    ) -> Result<Self> {
        let count: u64 = list.iter().map(Parameter::count).sum();
        let [values, grad] = [(); 2].map(|()| Tensor::zeros([count as i64], options));
        let (mut parameters, mut leaves) =
            (Self { values, grad, trainable, list, leaves: HashMap::new() }, HashMap::new());
        let views = parameters.views(&parameters.values).zip(parameters.views(&parameters.grad));
        for (position, ((parameter, view), (_, gradient))) in views.enumerate() {
            let leaf = view.detach().set_requires_grad(!parameters.trainable.is_redundant(parameter));
            set_gradient(&leaf, &gradient)?;
            leaves.insert((parameter.component, parameter.path.clone()), (position, leaf));
        }
        parameters.leaves = leaves;
        Ok(parameters)
    }

    pub fn leaf(&self, component: Component, path: String) -> Option<(&Parameter, Tensor)> {
        self.leaves
            .get(&(component, path))
            .map(|(position, leaf)| (&self.list[*position], leaf.shallow_clone()))
    }

    /// Each parameter's part of the flat buffers.
    pub fn ranges(&self) -> impl Iterator<Item = (&Parameter, Range<i64>)> {
        self.list.iter().scan(0, |end, parameter| {
            let start = std::mem::replace(end, *end + parameter.count() as i64);
            Some((parameter, start..*end))
        })
    }

    pub fn views<'a>(&'a self, flat: &'a Tensor) -> impl Iterator<Item = (&'a Parameter, Tensor)> {
        self.ranges().map(|(parameter, range)| {
            (parameter, flat.slice(0, range.start, range.end, 1).view(&dims(&parameter.shape)[..]))
        })
    }
}

/// The part of a LoRA factor that a `start` file of lower rank fills. Otherwise it is the whole tensor.
pub fn leading_part(tensor: Tensor, shape: &[u32]) -> Tensor {
    (0..).zip(shape).fold(tensor, |part, (dim, &length)| part.narrow(dim, 0, length.into()))
}

/// A LoRA is initialized as in kohya's trainer and PEFT, and the rest as in A1111.
fn initial_value(parameter: &Parameter, model: &Model, settings: &Settings) -> Result<Tensor> {
    let (count, shape) = (parameter.count() as usize, dims(&parameter.shape));
    let randomness =
        Randomness::new(settings.train.seed, parameter.name.trim_end_matches(".lora_down.weight"), 0);
    let shaped = |values: Vec<f32>| Tensor::from_slice(&values).view(&shape[..]);
    Ok(match parameter.kind {
        ParameterKind::Down(_) => {
            let bound = ((count as i64 / shape[0]) as f32).sqrt().recip();
            shaped(randomness.uniform(Purpose::Initialization, count, bound))
        }
        ParameterKind::Up | ParameterKind::HyperBias => Tensor::from(0f32),
        ParameterKind::HyperNormWeight => Tensor::from(1f32),
        ParameterKind::HyperWeight => {
            shaped(randomness.normal(Purpose::Initialization, count)) * HYPERNETWORK_STD_DEV
        }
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
