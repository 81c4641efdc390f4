//! As transformers' Adafactor with `scale_parameter=False, relative_step=False`, which is how it is
//! used for Stable Diffusion.

use tch::{Device, Kind, Tensor};

use super::{Optimizer, Stretch, Update};

const EPS: f64 = 1e-30;
const DECAY: f64 = -0.8;

/// Each tensor with the running mean of its squared gradient: whole for a vector, and otherwise
/// along its last side and along the one before.
pub(super) struct Adafactor(Vec<(Stretch, Vec<Tensor>)>);

impl Adafactor {
    pub fn new(tensors: &[Stretch], device: Device) -> Self {
        let means = |tensor: &Stretch| {
            let shapes = match &tensor.shape[..] {
                [outer @ .., rows, columns] => {
                    vec![[outer, &[*rows, 1]].concat(), [outer, &[1, *columns]].concat()]
                }
                whole => vec![whole.into()],
            };
            (
                tensor.clone(),
                shapes.into_iter().map(|shape| Tensor::zeros(shape, (Kind::Float, device))).collect(),
            )
        };
        Self(tensors.iter().map(means).collect())
    }
}

impl Optimizer for Adafactor {
    fn update(&mut self, update: &Update) {
        let weight = f64::from(update.step).powf(DECAY);
        for (tensor, means) in &mut self.0 {
            let (mut change, rate) = (update.gradient(tensor, means[0].device()), update.rates[tensor.group]);
            let square = change.square().g_add_scalar_(EPS);
            if let [rows, columns] = &mut means[..] {
                let rows = rows.lerp_(&square.mean_dim(-1, true, None), weight);
                let columns = columns.lerp_(&square.mean_dim(-2, true, None), weight);
                change *= (&rows / rows.mean_dim(-2, true, None)).rsqrt_();
                change *= columns.rsqrt();
            } else {
                change *= means[0].lerp_(&square, weight).rsqrt();
            }
            let size = change.norm() / (change.numel() as f64).sqrt();
            change *= size.clamp_min(1.0).reciprocal() * rate;
            update.step_by(tensor, rate, change);
        }
    }

    fn tensors(&mut self) -> Vec<(String, &mut Tensor)> {
        let each = self.0.iter_mut().flat_map(|(tensor, means)| {
            means
                .iter_mut()
                .zip(0..)
                .map(|(mean, side)| (format!("exp_avg_sq.{}.{side}", tensor.range.start), mean))
        });
        each.collect()
    }
}
