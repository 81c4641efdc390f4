//! All tensor work: the networks, the optimizers and the step loop. It is the only crate that uses libtorch, and
//! only `coord-trainer` and its tests use it.
//!
//! May import: blobs, collective, job, model, platform, proto, step, telemetry.

mod blockwise;
pub mod buckets;
mod checkpoint;
pub mod engine;
pub mod export;
pub mod families;
pub mod family;
pub mod fused;
mod gradient_check;
mod initial_values;
mod inputs;
pub mod job;
pub mod latents;
mod local_sgd;
mod loss;
mod loss_scale;
mod max_norm;
mod memory_plans;
pub mod networks;
pub mod nn;
mod noise;
pub mod optimizer;
pub mod parameters;
mod pass_graphs;
mod prefetch;
pub mod quantized;
mod sampler;
pub mod self_test;
pub mod session;
pub mod state;
pub mod streaming;
pub mod tensor_file;
pub mod text_cache;
pub mod torch;
mod vendor_library;
mod watchdog;
pub mod weight_files;
mod working_copy;

use coord_proto::v1::Precision;
use tch::Kind;

pub fn kind_of(precision: Precision) -> Kind {
    match precision {
        Precision::Bf16 => Kind::BFloat16,
        Precision::Fp16 => Kind::Half,
        Precision::Fp32 | Precision::Unspecified => Kind::Float,
    }
}

/// The relative error that a correct kernel may have. Those that add with atomics do not even round the same way twice.
fn tolerance(kind: Kind) -> f64 {
    if kind == Kind::Float { 1e-4 } else { 5e-2 }
}
