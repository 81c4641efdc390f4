//! Schedule-free AdamW (Defazio et al., "The Road Less Scheduled", 2024), as in the schedulefree package.
//!
//! Steps move `z`. The result is `x`, a weighted average of all `z` so far. The parameters hold `y`, which lies between
//! the two, and at which the gradient is taken. `x` is not stored, since it follows from the others.

use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::{Optimizer, ParamSlice, Update, flat_chunks, transfer};

pub(super) struct ScheduleFree {
    chunks: Vec<Chunk>,
    betas: [f64; 2],
    eps: f64,
}

struct Chunk {
    slice: ParamSlice,
    z: Tensor,
    square: Tensor,
    /// The highest learning rate so far, and the sum of the average's weights. They are on the host.
    scalars: Tensor,
}

impl ScheduleFree {
    pub fn new(tensors: &[ParamSlice], betas: [f64; 2], eps: f64, device: Device) -> Self {
        let chunk = |slice: ParamSlice| {
            let [z, square] = [(); 2].map(|()| Tensor::zeros(&slice.shape, (Kind::Float, device)));
            Chunk { slice, z, square, scalars: Tensor::from_slice(&[0f64; 2]) }
        };
        Self { chunks: flat_chunks(tensors).map(chunk).collect(), betas, eps }
    }
}

impl Optimizer for ScheduleFree {
    fn parts(&self) -> usize {
        self.chunks.len()
    }

    fn ranges(&self, part: usize) -> Option<Vec<Range<i64>>> {
        Some(vec![self.chunks[part].slice.range.clone()])
    }

    fn update_part(&mut self, part: usize, update: &Update) {
        let Chunk { slice, z, square, scalars } = &mut self.chunks[part];
        let (rate, [highest, weights]) =
            (update.rates[slice.group], [0, 1].map(|at| scalars.double_value(&[at])));
        if rate == 0.0 {
            return;
        }
        let (y, mut step) = (update.values(slice, z.device()), update.gradient(slice, z.device()));
        if weights == 0.0 {
            z.copy_(&y);
        }
        let next_square = square.lerp(&step.square(), 1.0 - self.betas[1]);
        step /=
            (&next_square / (1.0 - self.betas[1].powf(update.step.into()))).sqrt_().g_add_scalar_(self.eps);
        if update.weight_decay != 0.0 {
            step += &y * update.weight_decay;
        }
        step *= rate;
        let highest = highest.max(rate);
        let weights = weights + highest * highest;
        let share = highest * highest / weights;
        let delta = (y - &*z).g_mul_scalar_(share).g_add_(&(&step * (1.0 - self.betas[0] * (1.0 - share))));
        Update { weight_decay: 0.0, ..*update }.decay_and_subtract(slice, rate, delta);
        *z -= step;
        *square = next_square;
        scalars.copy_(&Tensor::from_slice(&[highest, weights]));
    }

    fn write_average(&self, parameters: &Tensor) {
        for Chunk { slice, z, .. } in
            self.chunks.iter().filter(|chunk| chunk.scalars.double_value(&[1]) > 0.0)
        {
            let mut y = slice.of(parameters);
            y.copy_(&y.to_kind(Kind::Float).lerp(&transfer(z, y.device()), 1.0 - 1.0 / self.betas[0]));
        }
    }

    fn buffers(&mut self) -> Vec<&mut Tensor> {
        self.chunks.iter_mut().flat_map(|chunk| [&mut chunk.z, &mut chunk.square]).collect()
    }

    fn state(&mut self) -> Vec<(String, Tensor)> {
        let named = |Chunk { slice, z, square, scalars }: &Chunk| {
            [("z", z), ("exp_avg_sq", square), ("scalars", scalars)]
                .map(|(name, tensor)| (format!("{name}.{}", slice.range.start), tensor.shallow_clone()))
        };
        self.chunks.iter().flat_map(named).collect()
    }
}
