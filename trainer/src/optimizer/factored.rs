//! What Adafactor and CAME share: running means that are factored by row and column, over batches of tensors.

use std::collections::BTreeMap;
use std::ops::Range;

use coord_model::resources::OPTIMIZER_CHUNK;
use tch::{Device, Kind, Tensor};

use super::{Flat, ParamSlice, Update, transfer};
use crate::torch::decay_and_subtract;

const EPS: f64 = 1e-30;

/// Tensors of one shape and learning rate. They are updated together, as the rows of a matrix, since a LoRA has hundreds
/// that are small.
pub(super) struct Batch(Vec<ParamSlice>);

/// A running mean of squares: in full for a vector, and otherwise averaged over each of the last two dimensions. The
/// first dimension is the batch.
pub(super) struct Means(pub Vec<Tensor>);

impl Batch {
    pub fn all(tensors: &[ParamSlice]) -> Vec<Self> {
        let mut by_group_and_shape = BTreeMap::<_, Vec<ParamSlice>>::new();
        tensors.iter().for_each(|tensor| {
            by_group_and_shape.entry((tensor.group, &tensor.shape)).or_default().push(tensor.clone())
        });
        let batches = by_group_and_shape.values().flat_map(|tensors| {
            let values = tensors[0].range.end - tensors[0].range.start;
            tensors.chunks((OPTIMIZER_CHUNK as i64 / values).max(1) as usize)
        });
        batches.map(|tensors| Self(tensors.into())).collect()
    }

    pub fn group(&self) -> usize {
        self.0[0].group
    }

    pub fn ranges(&self) -> Vec<Range<i64>> {
        self.0.iter().map(|tensor| tensor.range.clone()).collect()
    }

    /// The batch's size, followed by the shape of each tensor.
    pub fn shape(&self) -> Vec<i64> {
        [&[self.0.len() as i64], &self.0[0].shape[..]].concat()
    }

    pub fn zero_means(&self, device: Device) -> Means {
        let shapes = match &self.shape()[..] {
            [outer @ .., rows, columns] if !outer.is_empty() => {
                vec![[outer, &[*rows, 1]].concat(), [outer, &[1, *columns]].concat()]
            }
            whole => vec![whole.to_vec()],
        };
        Means(shapes.into_iter().map(|shape| Tensor::zeros(shape, (Kind::Float, device))).collect())
    }

    fn views(&self, flat: &dyn Flat) -> Vec<Tensor> {
        self.0.iter().map(|tensor| flat.part(&tensor.range)).collect()
    }

    /// A copy of the batch's part of `flat`, in fp32.
    pub fn rows(&self, flat: &dyn Flat, device: Device) -> Tensor {
        transfer(&Tensor::stack(&self.views(flat), 0), device).to_kind(Kind::Float)
    }

    /// The gradient divided by the root of its mean square, after `means` have moved towards that by `weight`. Each row is
    /// then scaled down to a root mean square of at most 1. Also returns the new means.
    pub fn normalized_gradient(&self, update: &Update, means: &Means, weight: f64) -> (Tensor, Means) {
        let mut rows = self.rows(update.grad_sum, means.0[0].device()).g_mul_scalar_(update.gradient_scale);
        let mut shaped = rows.view(&self.shape()[..]);
        let means = means.lerp(&shaped.square().g_add_scalar_(EPS), weight);
        means.divide_by_root(&mut shaped);
        rows /= root_mean_squares(&rows).clamp_min_(1);
        (rows, means)
    }

    /// Applies weight decay at learning rate `rate`, and subtracts `rate` times `rows`.
    pub fn subtract(&self, update: &Update, rate: f64, mut rows: Tensor) {
        if update.rounding.is_some() {
            update.subtract_from_each(&self.0, rate, &rows.g_mul_scalar_(rate));
        } else {
            let (keep, rows) =
                (1.0 - rate * update.weight_decay, transfer(&rows, update.parameters.device()));
            decay_and_subtract(&self.views(update.parameters), keep, &rows, rate);
        }
    }

    /// Each tensor's part of each of `batched`, named by its offset.
    pub fn named(&self, name: &str, batched: &[Tensor]) -> Vec<(String, Tensor)> {
        let named = |(factor, batched): (usize, &Tensor)| {
            self.0
                .iter()
                .map(move |tensor| format!("{name}.{}.{factor}", tensor.range.start))
                .zip(batched.unbind(0))
        };
        batched.iter().enumerate().flat_map(named).collect()
    }
}

pub(super) fn root_mean_squares(rows: &Tensor) -> Tensor {
    rows.norm_scalaropt_dim(2, 1, true).g_div_scalar_((rows.size()[1] as f64).sqrt())
}

impl Means {
    pub fn is_factored(&self) -> bool {
        self.0.len() == 2
    }

    pub fn lerp(&self, squares: &Tensor, weight: f64) -> Self {
        Self(match &self.0[..] {
            [rows, columns] => {
                vec![
                    rows.lerp(&squares.mean_dim(-1, true, None), weight),
                    columns.lerp(&squares.mean_dim(-2, true, None), weight),
                ]
            }
            whole => whole.iter().map(|mean| mean.lerp(squares, weight)).collect(),
        })
    }

    pub fn divide_by_root(&self, values: &mut Tensor) {
        if let [rows, columns] = &self.0[..] {
            *values *= (rows / rows.mean_dim(-2, true, None)).rsqrt_();
            *values *= columns.rsqrt();
        } else {
            *values *= self.0[0].rsqrt();
        }
    }
}
