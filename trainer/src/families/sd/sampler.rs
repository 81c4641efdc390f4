//! From pure noise to an image's latents, as diffusers' schedulers of the same names go.

use coord_job::settings::Sampler;
use coord_model::config::Prediction;
use tch::Tensor;

use super::Diffusion;

/// A level with no signal at all would have an infinite sigma.
const LEAST_SIGNAL: f64 = 1.0 / (1 << 24) as f64;

/// The factors of the image and of the noise.
#[derive(Clone, Copy)]
struct Level(f64, f64);

impl Level {
    fn of(signal: f64) -> Self {
        Self(signal.sqrt(), (1.0 - signal).sqrt())
    }

    fn sigma(self) -> f64 {
        self.1 / self.0
    }
}

/// Each step's timestep, its level, and the level that it leads to.
fn course(diffusion: &Diffusion, sampler: Sampler, steps: u32) -> Vec<(u32, Level, Level)> {
    let (count, steps) = (diffusion.timesteps(), steps.min(diffusion.timesteps()));
    let trailing =
        |index| (f64::from(count) * f64::from(steps - index) / f64::from(steps)).round_ties_even() as u32 - 1;
    let step = |index: u32| match sampler {
        Sampler::Ddim => {
            // A model that was trained on pure noise must start from it.
            let leading = ((steps - 1 - index) * (count / steps) + 1).min(count - 1);
            let timestep = if diffusion.signal(count) > 0.0 { leading } else { trailing(index) };
            let level = |timestep| Level::of(diffusion.signal(timestep));
            (timestep, level(timestep), level(timestep.saturating_sub(count / steps)))
        }
        _ => {
            let level = |index| {
                Level::of(if index < steps {
                    diffusion.signal(trailing(index)).max(LEAST_SIGNAL)
                } else {
                    1.0
                })
            };
            (trailing(index), level(index), level(index + 1))
        }
    };
    (0..steps).map(step).collect()
}

/// `noise` gives what to start from for 0, and then what to add after each step.
pub fn denoise(
    diffusion: &Diffusion,
    sampler: Sampler,
    steps: u32,
    noise: impl Fn(u32) -> Tensor,
    predict: impl Fn(&Tensor, u32) -> Tensor,
) -> Tensor {
    let course = course(diffusion, sampler, steps);
    let mut latents =
        noise(0) * if matches!(sampler, Sampler::Euler | Sampler::EulerA) { course[0].1.1 } else { 1.0 };
    let mut before: Option<(Tensor, f64)> = None;
    for ((timestep, now, next), number) in course.into_iter().zip(1..) {
        let answer = predict(&latents, timestep);
        let (image, seen) = match diffusion.prediction {
            Prediction::Epsilon => ((&latents - &answer * now.1) / now.0, answer),
            Prediction::V => (&latents * now.0 - &answer * now.1, answer * now.0 + &latents * now.1),
        };
        latents = match sampler {
            Sampler::Ddim | Sampler::Euler => image * next.0 + seen * next.1,
            Sampler::EulerA => {
                let kept = next.sigma() / now.sigma();
                image * next.0 + (seen * kept + noise(number) * (1.0 - kept * kept).sqrt()) * next.1
            }
            Sampler::Dpmpp2m => {
                let (kept, stride) = (next.sigma() / now.sigma(), (now.sigma() / next.sigma()).ln());
                let aim = match before.take().filter(|_| stride.is_finite()) {
                    Some((last, last_stride)) => &image + (&image - last) * (stride / last_stride / 2.0),
                    None => image.shallow_clone(),
                };
                before = Some((image, stride));
                latents * (next.1 / now.1) + aim * (next.0 * (1.0 - kept))
            }
        };
    }
    latents
}
