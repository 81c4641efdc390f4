//! Runs the VAE on overlapping tiles, and blends them. Its norms and attention then see a tile instead of the whole
//! image, so the result differs slightly. That is why tiling is set for the whole job.

use coord_model::resources::VAE_TILE;
use tch::{Device, Kind, Tensor};

const TILE: i64 = VAE_TILE as i64;
const OVERLAP: i64 = TILE / 4;

/// `from` and `to` are the input's and the output's pixels per latent pixel, along each dimension.
pub(super) fn run_tiled(input: &Tensor, [from, to]: [i64; 2], run: impl Fn(&Tensor) -> Tensor) -> Tensor {
    let size = input.size();
    let (height, width) = (size[2] / from, size[3] / from);
    let options = (Kind::Float, Device::Cpu);
    let weights = Tensor::zeros([1, 1, height * to, width * to], options);
    let mut total: Option<Tensor> = None;
    for top in starts(height) {
        for left in starts(width) {
            let window = |tensor: &Tensor, scale: i64| {
                tensor.narrow(2, top * scale, TILE.min(height) * scale).narrow(
                    3,
                    left * scale,
                    TILE.min(width) * scale,
                )
            };
            let tile = run(&window(input, from).contiguous());
            let shape = tile.size();
            let weight = blend_weights(shape[2], OVERLAP * to).outer(&blend_weights(shape[3], OVERLAP * to));
            let total = total
                .get_or_insert_with(|| Tensor::zeros([shape[0], shape[1], height * to, width * to], options));
            let _ = window(total, to).addcmul_(&tile, &weight);
            let _ = window(&weights, to).g_add_(&weight);
        }
    }
    total.unwrap_or_default() / weights
}

/// The tiles' offsets along one dimension. The last tile is shifted back so that it is full-size.
fn starts(length: i64) -> impl Iterator<Item = i64> {
    let last = (length - TILE).max(0);
    (0..last).step_by((TILE - OVERLAP) as usize).chain([last])
}

fn blend_weights(length: i64, ramp: i64) -> Tensor {
    let weights: Vec<_> = (0..length).map(|index| (index + 1).min(length - index).min(ramp) as f32).collect();
    Tensor::from_slice(&weights)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_of_a_local_operation_join_without_seams() {
        let pool = |x: &Tensor| x.avg_pool2d([8, 8], [8, 8], [0, 0], false, true, None);
        for (height, width) in [(8, 8), (TILE, TILE + 1), (75, 3 * TILE)] {
            let image = Tensor::rand([1, 3, 8 * height, 8 * width], (Kind::Float, Device::Cpu));
            assert!(run_tiled(&image, [8, 1], pool).allclose(&pool(&image), 1e-5, 1e-6, false));
        }
    }
}
