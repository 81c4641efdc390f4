//! Changes to an image's Gaussian noise, as in kohya's trainer. That draws some values once for a whole batch. Here each
//! image has its own, so that they do not depend on which images share a pass.

use coord_job::settings::{Count, Loss, NonNegative, Probability};
use coord_job::{Purpose, Randomness};
use tch::Tensor;

use crate::family::normal;

fn strength(full: f64, is_random: bool, randomness: Randomness, purpose: Purpose) -> f64 {
    full * randomness.fractions(purpose).next().filter(|_| is_random).map_or(1.0, f64::from)
}

/// Offset noise (Guttenberg, 2023). `offset` has one standard normal value for each channel.
pub fn with_offset(
    loss: &Loss,
    noise: Tensor,
    offset: Tensor,
    latents: &Tensor,
    randomness: Randomness,
) -> Tensor {
    let strength = strength(
        loss.noise_offset.get(),
        loss.noise_offset_random_strength,
        randomness,
        Purpose::OffsetStrength,
    );
    match loss.adaptive_noise_scale.0 {
        _ if loss.noise_offset.get() == 0.0 => noise,
        0.0 => noise + offset * strength,
        scale => {
            noise + offset * (latents.mean_dim(&[2, 3][..], true, None).abs() * scale + strength).clamp_min(0)
        }
    }
}

/// The layers of multi-resolution noise (Whitaker, 2023) for latents of `size`. Each is 2 to 4 times as coarse for every
/// layer before it.
pub fn pyramid(loss: &Loss, size: &[i64], randomness: Randomness) -> Vec<Tensor> {
    let mut layers = Vec::new();
    let count = loss.multires_noise_iterations.map_or(0, Count::get) as i32;
    for (level, fraction) in (0..count).zip(randomness.fractions(Purpose::PyramidScale)) {
        let sides = [size[2], size[3]]
            .map(|side| ((side as f64 / f64::from(2.0 + 2.0 * fraction).powi(level)) as i64).max(1));
        let own = randomness.within(&format!("pyramid {level}"));
        layers.push(normal(own, Purpose::Noise, &[&size[..2], &sides].concat()));
        if sides.contains(&1) {
            break;
        }
    }
    layers
}

/// Adds the layers of a [`pyramid`], and scales the sum back to a standard deviation of 1.
pub fn with_pyramid(loss: &Loss, noise: Tensor, layers: &[Tensor]) -> Tensor {
    if layers.is_empty() {
        return noise;
    }
    let (size, discount) = (noise.size(), loss.multires_noise_discount.map_or(0.3, Probability::get));
    let sum = (0..).zip(layers).fold(noise, |sum, (level, layer)| {
        sum + layer.upsample_bilinear2d(&size[2..], false, None, None) * discount.powi(level)
    });
    &sum / sum.std(true)
}

/// The noise that only the input gets (Ning et al., "Input Perturbation Reduces Exposure Bias", 2023).
pub fn perturbation(loss: &Loss, size: &[i64], randomness: Randomness) -> Option<Tensor> {
    let gamma = loss.ip_noise_gamma.map(NonNegative::get).filter(|&gamma| gamma > 0.0)?;
    let strength =
        strength(gamma, loss.ip_noise_gamma_random_strength, randomness, Purpose::PerturbationStrength);
    Some(normal(randomness, Purpose::InputPerturbation, size) * strength)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn for_slots<T>(loss: &str, draw: impl Fn(&Loss, Randomness) -> T) -> Vec<T> {
        let loss = serde_json::from_str(loss).unwrap();
        (0..300).map(|slot| draw(&loss, Randomness::new(1, "slot", slot))).collect()
    }

    #[test]
    fn a_pyramid_shrinks_by_two_to_four_for_each_layer_and_ends_at_one_pixel() {
        let pyramids = for_slots(r#"{"multires_noise_iterations": 10}"#, |loss, slot| {
            pyramid(loss, &[1, 4, 64, 96], slot)
        });
        for layers in &pyramids {
            let heights = Vec::from_iter(layers.iter().map(|layer| layer.size()[2]));
            assert!(heights[0] == 64 && (16..=32).contains(&heights[1]) && (4..=16).contains(&heights[2]));
            assert_eq!(heights.iter().position(|&height| height == 1), Some(heights.len() - 1));
        }
        assert_ne!(pyramids[0][0], pyramids[1][0]);
    }

    #[test]
    fn a_random_strength_is_half_the_full_one_on_average() {
        for (is_random, expected) in [(false, 0.2), (true, 0.1)] {
            let loss = format!(r#"{{"ip_noise_gamma": 0.2, "ip_noise_gamma_random_strength": {is_random}}}"#);
            let deviations =
                for_slots(&loss, |loss, slot| perturbation(loss, &[1000], slot).unwrap().std(true));
            assert!((Tensor::stack(&deviations, 0).mean(None).double_value(&[]) - expected).abs() < 0.01);
        }
    }
}
