//! Max-norm regularisation (Srivastava et al., "Dropout", 2014) of each layer's change, as kohya's `scale_weight_norms`.
//!
//! A layer's factor is a continuous function of its own weights, and shrinks them. So workers whose weights differ by
//! rounding stay that close, as they do under the optimizer's own update.

use std::collections::BTreeMap;

use coord_model::adapter::LayerAdapter;
use coord_model::parameters::ParameterKind;
use coord_model::resources::OPTIMIZER_CHUNK;
use tch::{Kind, Tensor};

use crate::nn::adapter::Change;
use crate::parameters::Parameters;
use crate::torch::decay_and_subtract;

pub struct MaxNorm {
    limit: f64,
    batches: Vec<Batch>,
    /// What the last step multiplied each layer's tensors by, in the order of the batches.
    pub factors: Tensor,
    /// For each parameter that is rescaled, its layer's index in `factors`.
    layer_of: Vec<Option<usize>>,
}

/// Layers of one shape. They are rescaled together, since a model has hundreds.
struct Batch {
    adapter: LayerAdapter,
    /// For each of the adapter's parameters, its flat view in each layer.
    tensors: Vec<Vec<Tensor>>,
    /// The indices of the parameters that are rescaled.
    rescaled: Vec<usize>,
    first_layer: i64,
}

impl MaxNorm {
    pub fn new(limit: f64, parameters: &Parameters) -> Self {
        let mut by_shape = BTreeMap::<_, Vec<_>>::new();
        for (adapter, positions) in
            parameters.adapters().filter(|(adapter, _)| adapter.scaled_factor().is_some())
        {
            let shapes = Vec::from_iter(adapter.parameters.iter().map(|own| &own.shape));
            by_shape.entry((shapes, adapter.alpha.to_bits())).or_default().push((adapter, positions));
        }
        let views = Vec::from_iter(parameters.views(&parameters.values).map(|(_, view)| view.view(-1)));
        let (mut batches, mut layer_of, mut count) = (Vec::new(), vec![None; views.len()], 0);
        for layers in by_shape.values() {
            let adapter = layers[0].0;
            let all_factors = || adapter.factors().map(|(index, _)| index).collect();
            let rescaled =
                adapter.index_of(ParameterKind::Scalar).map_or_else(all_factors, |scalar| vec![scalar]);
            for layers in layers.chunks((OPTIMIZER_CHUNK / adapter.values_for_norm()).max(1) as usize) {
                let of_parameter =
                    |index: usize| layers.iter().map(|(_, own)| views[own[index]].shallow_clone()).collect();
                let tensors = (0..adapter.parameters.len()).map(of_parameter).collect();
                batches.push(Batch {
                    adapter: adapter.clone(),
                    tensors,
                    rescaled: rescaled.clone(),
                    first_layer: count as i64,
                });
                for (_, positions) in layers {
                    rescaled.iter().for_each(|&index| layer_of[positions[index]] = Some(count));
                    count += 1;
                }
            }
        }
        Self {
            limit,
            batches,
            factors: Tensor::ones([count as i64], (Kind::Float, parameters.values.device())),
            layer_of,
        }
    }

    pub fn parts(&self) -> usize {
        self.batches.len()
    }

    /// Allocates all that it needs before it changes anything, so it can be repeated if memory runs out.
    pub fn apply_part(&self, part: usize) {
        let Batch { adapter, tensors, rescaled, first_layer } = &self.batches[part];
        let (layers, stacked) =
            (tensors[0].len() as i64, Vec::from_iter(tensors.iter().map(|own| Tensor::stack(own, 0))));
        let squares = Change::new(adapter, &[layers], |index| stacked[index].shallow_clone()).row_squares();
        let excess = squares.sum_dim_intlist(-1, true, None).g_div_scalar_(self.limit.powi(2)).clamp_min_(1);
        let factors = excess.pow_tensor_scalar(-0.5 / rescaled.len() as f64);
        let growth = &factors - 1.0;
        for &index in rescaled {
            decay_and_subtract(&tensors[index], 1.0, &stacked[index].shallow_clone().g_mul_(&growth), -1.0);
        }
        self.factors.narrow(0, *first_layer, layers).copy_(&factors.view(-1));
    }

    /// Each parameter's factor, from a copy of [`Self::factors`] on the host.
    pub fn by_parameter(&self, factors: &[f32]) -> Vec<f32> {
        self.layer_of.iter().map(|layer| layer.map_or(1.0, |layer| factors[layer])).collect()
    }
}
