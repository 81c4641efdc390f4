//! The trainable parameters, as views into one flat buffer. Their gradients accumulate in an fp32 buffer of the
//! same layout, so the all-reduce, clipping and the optimizer each see one tensor.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use coord_job::settings::{Settings, TrainedWeights};
use coord_model::adapter::LayerAdapter;
use coord_model::parameters::{Parameter, ParameterKind, RateSource};
use coord_model::trainable::TrainableSpec;
use coord_model::{Component, Model};
use tch::{Device, Kind, Tensor};

use crate::torch::set_gradient;
use crate::weight_files::dims;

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

/// By the component's folder and the layer's path.
type Adapters = BTreeMap<(&'static str, String), LayerAdapter>;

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
    adapters: Rc<Adapters>,
}

impl Parameters {
    /// The values are all zero, and there is no gradient buffer yet.
    pub fn new(model: &Model, trainable: TrainableSpec, settings: &Settings, device: Device) -> Self {
        let (list, spec) = (trainable.parameters(&*model.spec), &*model.spec);
        let adapters = trainable.lora().map(|lora| lora.adapters(spec)).unwrap_or_default().into_iter();
        let adapters =
            adapters.map(|adapter| ((adapter.component.folder(), adapter.layer.path.clone()), adapter));
        let kind =
            if settings.train.trained_weights == TrainedWeights::Bf16 { Kind::BFloat16 } else { Kind::Float };
        let parameters = Self::zeros(trainable, Rc::new(adapters.collect()), list, (kind, device));
        // When only the text encoders are fine-tuned, the denoiser's gradient must not count towards clipping.
        for (parameter, leaf) in parameters.list.iter().zip(&parameters.leaves) {
            if parameter.kind == ParameterKind::Weight
                && parameter.rate.source == RateSource::Main
                && settings.rate().is_zero()
            {
                let _ = leaf.set_requires_grad(false);
            }
        }
        parameters
    }

    /// The same parameters in another order and type, all zero.
    pub(crate) fn zeros_like(&self, list: Vec<Parameter>, kind: Kind) -> Self {
        Self::zeros(self.trainable.clone(), self.adapters.clone(), list, (kind, self.values.device()))
    }

    fn zeros(
        trainable: TrainableSpec,
        adapters: Rc<Adapters>,
        list: Vec<Parameter>,
        options: (Kind, Device),
    ) -> Self {
        let count: u64 = list.iter().map(Parameter::count).sum();
        let [values, grad] = [count as i64, 0].map(|length| Tensor::zeros([length], options));
        let positions = list
            .iter()
            .zip(0..)
            .map(|(one, position)| ((one.component, one.path.clone()), position))
            .collect();
        let parameters = Self {
            values,
            grad,
            trainable,
            adapters,
            list,
            uses: UseLog::default(),
            leaves: Vec::new(),
            positions,
        };
        let leaf = |(parameter, view): (&Parameter, Tensor)| {
            view.detach().set_requires_grad(
                parameter.kind != ParameterKind::Scalar && !parameters.trainable.is_redundant(parameter),
            )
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

    pub fn adapter(&self, component: Component, layer: &str) -> Option<&LayerAdapter> {
        self.adapters.get(&(component.folder(), layer.to_owned()))
    }

    /// Each layer's adapter, with the positions of its parameters.
    pub fn adapters(&self) -> impl Iterator<Item = (&LayerAdapter, Vec<usize>)> {
        self.adapters.values().map(|adapter| {
            let positions =
                adapter.parameters.iter().filter_map(|own| self.position(own.component, own.path.clone()));
            (adapter, positions.collect())
        })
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

/// The part of a factor that a `start` file of lower rank fills. Otherwise it is the whole tensor.
pub fn leading_part(tensor: Tensor, shape: &[u32]) -> Tensor {
    (0..).zip(shape).fold(tensor, |part, (dim, &length)| part.narrow(dim, 0, length.into()))
}
