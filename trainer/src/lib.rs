//! The networks, the optimizer and the step loop. Internal: only `coord-trainer` and its tests use it.

mod audit;
mod checkpoint;
pub mod engine;
pub mod export;
pub mod family;
mod inputs;
pub mod job;
pub mod latents;
mod local;
mod loss_scale;
mod memory_plans;
pub mod networks;
pub mod nn;
pub mod optimizer;
pub mod parameters;
mod prefetch;
pub mod self_test;
pub mod session;
pub mod state;
pub mod tensor_file;
pub mod torch;
mod vendor_library;
mod watchdog;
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
