//! The trainable parameters, as views into one flat buffer. Their gradients accumulate in an fp32 buffer of the
//! same layout, so the all-reduce, clipping and the optimizer each see one tensor.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use coord_job::settings::{Settings, TrainedWeights};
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

/// Records which parameters a forward pass uses, while it is switched on.
#[derive(Clone, Default)]
pub struct UseLog(Rc<RefCell<Option<Vec<usize>>>>);

impl UseLog {
    pub fn note(&self, position: usize) {
        self.0.borrow_mut().iter_mut().for_each(|used| used.push(position));
    }

    /// Returns the positions that were used since the last call, and goes on recording if `is_on`.
    pub fn take(&self, is_on: bool) -> Vec<usize> {
        self.0.replace(is_on.then(Vec::new)).unwrap_or_default()
    }
}

pub struct Parameters {
    /// In fp32, or in bf16 if the job asks for that.
    pub values: Tensor,
    /// The gradient, summed over this worker's slots. It is empty if updates are block-wise.
    pub grad: Tensor,
    pub trainable: TrainableSpec,
    pub list: Vec<Parameter>,
    pub uses: UseLog,
    /// The autograd leaf tensors that the networks use, in the order of `list`.
    leaves: Vec<Tensor>,
    positions: HashMap<(Component, String), usize>,
}

impl Parameters {
    /// The result has no gradient buffer yet.
    pub fn new(model: &Model, trainable: TrainableSpec, settings: &Settings, device: Device) -> Result<Self> {
        let list = trainable.parameters(&*model.spec);
        let loaded = match trainable {
            TrainableSpec::Nothing => HashMap::new(),
            _ => starting_values(model, &trainable).map_err(|error| JobError(error.to_string()))?,
        };
        let is_bf16 = settings.train.trained_weights == TrainedWeights::Bf16;
        let parameters =
            Self::zeros(trainable, list, (if is_bf16 { Kind::BFloat16 } else { Kind::Float }, device));
        for (parameter, mut view) in parameters.views(&parameters.values) {
            match loaded.get(&parameter.name) {
                Some(loaded) => leading_part(view, &loaded.shape).copy_(&read_pieces(loaded)?),
                None => view.copy_(&initial_value(parameter, model, settings)?),
            }
            watchdog::mark_progress();
        }
        Ok(parameters)
    }

    pub(crate) fn zeros(trainable: TrainableSpec, list: Vec<Parameter>, options: (Kind, Device)) -> Self {
        let count: u64 = list.iter().map(Parameter::count).sum();
        let [values, grad] = [count as i64, 0].map(|length| Tensor::zeros([length], options));
        let positions = list
            .iter()
            .zip(0..)
            .map(|(one, position)| ((one.component, one.path.clone()), position))
            .collect();
        let parameters =
            Self { values, grad, trainable, list, uses: UseLog::default(), leaves: Vec::new(), positions };
        let leaf = |(parameter, view): (_, Tensor)| {
            view.detach().set_requires_grad(!parameters.trainable.is_redundant(parameter))
        };
        Self { leaves: parameters.views(&parameters.values).map(leaf).collect(), ..parameters }
    }

    pub fn allocate_gradient(&mut self, kind: Kind) -> Result<()> {
        self.grad = Tensor::zeros(self.values.size(), (kind, self.values.device()));
        Ok(self
            .leaves
            .iter()
            .zip(self.views(&self.grad))
            .try_for_each(|(leaf, (_, view))| set_gradient(leaf, &view))?)
    }

    pub fn free_gradient(&mut self) -> Result<()> {
        self.grad = Tensor::zeros([0], (Kind::Float, self.values.device()));
        Ok(self.leaves.iter().try_for_each(|leaf| set_gradient(leaf, &Tensor::new()))?)
    }

    /// A parameter's index in `list`.
    pub fn position(&self, component: Component, path: String) -> Option<usize> {
        self.positions.get(&(component, path)).copied()
    }

    pub fn leaf_at(&self, position: usize) -> Tensor {
        self.leaves[position].shallow_clone()
    }

    pub fn leaf(&self, component: Component, path: String) -> Option<(&Parameter, Tensor)> {
        self.position(component, path).map(|position| (&self.list[position], self.leaf_at(position)))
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
