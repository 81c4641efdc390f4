//! Checks that a GPU can capture a small forward and backward pass as a graph, and replay it on new inputs.

use anyhow::{Result, ensure};
use tch::{Kind, Tensor};

use super::operations::Target;
use crate::nn::{AttentionKernel, attend};
use crate::torch::{Backend, GraphPool, Stream};

/// Calls a convolution, an attention and a matrix product, which come from three different libraries.
fn gradient(image: &Tensor, kernel: &Tensor) -> Tensor {
    let image = image.detach().set_requires_grad(true);
    let hidden = image.conv2d(kernel, None::<Tensor>, [1, 1], [1, 1], [1, 1], 1);
    let rows = hidden.group_norm(8, None::<Tensor>, None, 1e-5, true).silu().flatten(2, 3).transpose(1, 2);
    let heads = || rows.matmul(&kernel.select(3, 0).select(2, 0)).unsqueeze(1);
    attend(AttentionKernel::Fused, &[heads(), heads(), heads()], false).square().sum(None).backward();
    image.grad()
}

pub fn check(backend: Backend, kind: Kind) -> Result<()> {
    let target = Target { device: backend.device, kind, is_full_size: true };
    let [mut image, next] = ["image", "next"].map(|name| target.constant(name, &[1, 64, 8, 8]));
    let kernel = target.weight("kernel", &[64, 64, 3, 3], 9 * 64);
    let expected = gradient(&next, &kernel).to_kind(Kind::Float);
    let (mut pool, mut result) = (GraphPool::new(backend.vendor)?, expected.zeros_like());
    backend.synchronize();
    let graph = pool.capture(|| {
        result.copy_(&gradient(&image, &kernel));
        Ok(())
    })?;
    image.copy_(&next);
    // A job times its graphs, so that must work too.
    Stream::compute().time(|| graph.replay()).0?;
    let tolerance = crate::tolerance(kind);
    let error = ((result - &expected).norm() / expected.norm()).double_value(&[]);
    ensure!(error < tolerance, "a replay is wrong (off by {error:.1e}, where {tolerance:.0e} is allowed)");
    Ok(())
}
