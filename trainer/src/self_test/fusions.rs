//! Compares each fused kernel with libtorch's on a GPU, forwards and backwards, for its values and its speed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use coord_proto::v1::KernelCheck;
use tch::{Kind, Tensor};

use super::operations::Target;
use crate::fused::{Fusion, Gate, Kernels};
use crate::nn::layers::{GroupNormConfig, channels_last, gated, group_norm};
use crate::nn::norms::{modulated_layer_norm, modulations};
use crate::torch::{Backend, Stream, catch_panic};

/// A timing that is shorter than this would measure the host's launches, so it is repeated on more work.
const MIN_TIME: Duration = Duration::from_millis(3);
const MAX_SIDE: i64 = 128;
const MIN_SPEEDUP: f64 = 1.03;

/// An input, and the work to do on it.
type Case = (Tensor, Box<dyn Fn(&Tensor) -> Tensor>);

/// `side` is that of an image, whose pixels are the tokens of a transformer.
fn case(fusion: Fusion, target: Target, [batch, side]: [i64; 2], is_fused: bool) -> Case {
    match fusion {
        // The layout changes the convolutions' speed too, so one is timed with the norms.
        Fusion::GroupNorm => {
            let layout = |tensor: Tensor| if is_fused { channels_last(&tensor) } else { tensor };
            let kernel = layout(target.weight("kernel", &[320, 320, 3, 3], 9 * 320));
            let [gain, bias] = ["gain", "bias"].map(|name| target.constant(name, &[320]));
            let work = move |x: &Tensor| {
                let norm =
                    |x, silu| group_norm(x, [&gain, &bias], GroupNormConfig { groups: 32, eps: 1e-5 }, silu);
                norm(&norm(x, true).conv2d(&kernel, None::<Tensor>, [1, 1], [1, 1], [1, 1], 1), false)
            };
            (layout(target.constant("image", &[batch, 320, side, side]) + 3.0), Box::new(work))
        }
        Fusion::Gate => (
            target.constant("tokens", &[batch, side * side, 2560 + 8]),
            Box::new(|x| gated(&gated(&x.narrow(2, 8, 2560), Gate::GeGlu), Gate::SwiGlu)),
        ),
        Fusion::Modulation => {
            let [scale, shift] = modulations(&target.constant("modulation", &[batch, 2 * 3072]));
            let work = move |x: &Tensor| {
                modulated_layer_norm(&modulated_layer_norm(x, &scale, Some(&shift)), &shift, None)
            };
            (target.constant("tokens", &[batch, side * side, 3072]) + 3.0, Box::new(work))
        }
    }
}

/// The output and the input's gradient. `probe` gives the output's gradient.
fn run((input, work): &Case, probe: impl Fn(&Tensor) -> Tensor) -> Result<[Tensor; 2]> {
    let input = input.detach().set_requires_grad(true);
    let output = work(&input);
    crate::torch::backward_from(&output, &probe(&output))?;
    Ok([output.detach(), input.grad()])
}

fn speedup(kernels: &Arc<Kernels>, fusion: Fusion, target: Target) -> Result<f64> {
    let prepare = |size, is_fused: bool| {
        kernels.enable(&[fusion][..usize::from(is_fused)]);
        case(fusion, target, size, is_fused)
    };
    // These sizes leave a block and a slice partly filled.
    let [plain, fused] = [false, true]
        .map(|is_fused| run(&prepare([2, 7], is_fused), |output| target.constant("probe", &output.size())));
    for (plain, fused) in plain?.into_iter().zip(fused?) {
        let [plain, fused] = [plain, fused].map(|values| values.to_kind(Kind::Float));
        let (error, tolerance) =
            (((fused - &plain).norm() / plain.norm()).double_value(&[]), crate::tolerance(target.kind));
        ensure!(error < tolerance, "it is wrong (off by {error:.1e}, where {tolerance:.0e} is allowed)");
    }
    // The shortest run by the GPU's clock and by the host's, after one that warms the kernels up.
    let time = |side, is_fused| {
        let case = prepare([1, side], is_fused);
        let once = |_| {
            let started = Instant::now();
            let (outcome, seconds) = Stream::compute().time(|| run(&case, Tensor::detach));
            outcome.map(|_| (seconds, started.elapsed()))
        };
        let runs = (0..4).map(once).collect::<Result<Vec<_>>>()?;
        anyhow::Ok(
            runs[1..]
                .iter()
                .fold((f64::INFINITY, Duration::MAX), |best, run| (best.0.min(run.0), best.1.min(run.1))),
        )
    };
    let mut side = 16;
    loop {
        let (plain, waited) = time(side, false)?;
        if waited >= MIN_TIME || side == MAX_SIDE {
            return Ok(plain / time(side, true)?.0);
        }
        side *= 2;
    }
}

/// The checks' precisions are left for the caller to fill in.
pub fn check(backend: Backend, kind: Kind) -> Result<[KernelCheck; 3]> {
    let kernels = Kernels::compile(backend.vendor, kind)?;
    let target = Target { device: backend.device, kind, is_full_size: true };
    Ok(Fusion::ALL.map(|fusion| {
        let (speedup, failure) = match catch_panic(|| speedup(&kernels, fusion, target)) {
            Ok(speedup) if speedup >= MIN_SPEEDUP => (speedup, String::new()),
            Ok(speedup) => (speedup, format!("it has {speedup:.2} times the speed of libtorch's kernels")),
            Err(error) => (0.0, format!("{error:#}")),
        };
        KernelCheck { name: fusion.name().into(), speedup, failure, ..Default::default() }
    }))
}
