//! Adafactor (Shazeer and Stern, 2018). It matches transformers' with `scale_parameter=False, relative_step=False`, the
//! usual settings for Stable Diffusion.

use std::collections::BTreeMap;
use std::ops::Range;

use coord_model::resources::OPTIMIZER_CHUNK;
use tch::{Device, Kind, Tensor};

use super::{Flat, Optimizer, ParamSlice, Update, transfer};
use crate::torch::decay_and_subtract;

const EPS: f64 = 1e-30;
const DECAY: f64 = -0.8;

pub(super) struct Adafactor(Vec<Batch>);

/// Tensors of one shape and learning rate. They are updated together, since a LoRA has hundreds that are small.
struct Batch {
    tensors: Vec<ParamSlice>,
    /// The running mean of the squared gradient: in full for a vector, and otherwise averaged over each of the last two
    /// dimensions. The first dimension is the batch.
    means: Vec<Tensor>,
}

impl Adafactor {
    pub fn new(tensors: &[ParamSlice], device: Device) -> Self {
        let mut by_group_and_shape = BTreeMap::<_, Vec<ParamSlice>>::new();
        tensors.iter().for_each(|tensor| {
            by_group_and_shape.entry((tensor.group, &tensor.shape)).or_default().push(tensor.clone())
        });
        let batches = by_group_and_shape.values().flat_map(|tensors| {
            let values = tensors[0].range.end - tensors[0].range.start;
            tensors.chunks((OPTIMIZER_CHUNK as i64 / values).max(1) as usize)
        });
        Self(batches.map(|tensors| Batch::new(tensors, device)).collect())
    }
}

impl Batch {
    fn new(tensors: &[ParamSlice], device: Device) -> Self {
        let count = &[tensors.len() as i64][..];
        let shapes = match &tensors[0].shape[..] {
            [outer @ .., rows, columns] => {
                vec![[count, outer, &[*rows, 1]].concat(), [count, outer, &[1, *columns]].concat()]
            }
            whole => vec![[count, whole].concat()],
        };
        let means = shapes.into_iter().map(|shape| Tensor::zeros(shape, (Kind::Float, device))).collect();
        Self { tensors: tensors.into(), means }
    }

    fn views(&self, flat: &dyn Flat) -> Vec<Tensor> {
        self.tensors.iter().map(|tensor| flat.part(&tensor.range)).collect()
    }
}

impl Optimizer for Adafactor {
    fn parts(&self) -> usize {
        self.0.len()
    }

    fn ranges(&self, part: usize) -> Option<Vec<Range<i64>>> {
        Some(self.0[part].tensors.iter().map(|tensor| tensor.range.clone()).collect())
    }

    fn update_part(&mut self, part: usize, update: &Update) {
        let (batch, weight) = (&mut self.0[part], f64::from(update.step).powf(DECAY));
        let (ParamSlice { shape, group, .. }, device) = (&batch.tensors[0], batch.means[0].device());
        // One row for each tensor. It starts as the gradient.
        let mut delta = transfer(&Tensor::stack(&batch.views(update.grad_sum), 0), device)
            .g_mul_scalar_(update.gradient_scale);
        let mut shaped = delta.view(&[&[-1], &shape[..]].concat()[..]);
        let square = shaped.square().g_add_scalar_(EPS);
        let means = if let [rows, columns] = &batch.means[..] {
            let rows = rows.lerp(&square.mean_dim(-1, true, None), weight);
            let columns = columns.lerp(&square.mean_dim(-2, true, None), weight);
            shaped *= (&rows / rows.mean_dim(-2, true, None)).rsqrt_();
            shaped *= columns.rsqrt();
            vec![rows, columns]
        } else {
            let mean = batch.means[0].lerp(&square, weight);
            shaped *= mean.rsqrt();
            vec![mean]
        };
        let (rate, sqrt_numel) = (update.rates[*group], (delta.size()[1] as f64).sqrt());
        // Each update is scaled down to a root mean square of at most 1.
        delta /= delta.norm_scalaropt_dim(2, 1, true).clamp_min_(sqrt_numel);
        if update.rounding.is_some() {
            update.subtract_from_each(&batch.tensors, rate, &delta.g_mul_scalar_(rate * sqrt_numel));
        } else {
            let (keep, deltas) =
                (1.0 - rate * update.weight_decay, transfer(&delta, update.parameters.device()));
            decay_and_subtract(&batch.views(update.parameters), keep, &deltas, rate * sqrt_numel);
        }
        batch.means = means;
    }

    fn buffers(&mut self) -> Vec<&mut Tensor> {
        self.0.iter_mut().flat_map(|batch| &mut batch.means).collect()
    }

    fn state(&mut self) -> Vec<(String, Tensor)> {
        let mut named = Vec::new();
        for Batch { tensors, means } in &self.0 {
            for (factor, means) in means.iter().enumerate() {
                let names =
                    tensors.iter().map(|tensor| format!("exp_avg_sq.{}.{factor}", tensor.range.start));
                named.extend(names.zip(means.unbind(0)));
            }
        }
        named
    }
}
