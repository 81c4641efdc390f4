//! coord's own GPU kernels, each of which does the work of several of libtorch's. They are compiled at run time, and a
//! trainer uses only those that its card's self-test has found to be right and faster.

mod operations;

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, PoisonError, RwLock};

use anyhow::Result;
use coord_proto::v1::Vendor;
pub use operations::{Gate, gated, group_norm, modulated_layer_norm};
use tch::{Kind, Tensor};

use crate::torch::Module;

const THREADS: i64 = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fusion {
    /// A group norm with its SiLU. It takes channels-last images, so it decides the layout of the UNet.
    GroupNorm,
    Gate,
    Modulation,
}

impl Fusion {
    pub const ALL: [Self; 3] = [Self::GroupNorm, Self::Gate, Self::Modulation];

    pub fn name(self) -> &'static str {
        match self {
            Self::GroupNorm => "channels-last group norm",
            Self::Gate => "gated activation",
            Self::Modulation => "modulated layer norm",
        }
    }
}

/// The kernels for one dtype.
pub struct Kernels {
    module: Module,
    kind: Kind,
}

static ENABLED: RwLock<Vec<(Fusion, Arc<Kernels>)>> = RwLock::new(Vec::new());

/// `Arguments` in kernels.cu.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Arguments {
    input: *mut c_void,
    gradient: *mut c_void,
    gain: *mut c_void,
    bias: *mut c_void,
    moments: *mut c_void,
    sums: *mut c_void,
    output: *mut c_void,
    images: i64,
    rows: i64,
    width: i64,
    groups: i64,
    input_stride: i64,
    gain_stride: i64,
    bias_stride: i64,
    eps: f32,
    activation: Activation,
}

#[derive(Clone, Copy, Default)]
#[repr(i32)]
enum Activation {
    #[default]
    Identity,
    Silu,
    Gelu,
}

fn address(tensor: Option<&Tensor>) -> *mut c_void {
    tensor.map_or(ptr::null_mut(), Tensor::data_ptr)
}

fn type_name(kind: Kind) -> &'static str {
    match kind {
        Kind::BFloat16 => "Bf16",
        Kind::Half => "Fp16",
        _ => "Fp32",
    }
}

impl Kernels {
    pub fn compile(vendor: Vendor, kind: Kind) -> Result<Arc<Self>> {
        let source = format!("{}\nKERNELS({})\n", include_str!("kernels.cu"), type_name(kind));
        Ok(Arc::new(Self { module: Module::compile(vendor, &source)?, kind }))
    }

    /// Makes this process use these fusions, and no others.
    pub fn enable(self: &Arc<Self>, fusions: &[Fusion]) {
        *ENABLED.write().unwrap_or_else(PoisonError::into_inner) =
            fusions.iter().map(|&fusion| (fusion, self.clone())).collect();
    }

    fn enabled(fusion: Fusion, kind: Kind) -> Option<Arc<Self>> {
        let all = ENABLED.read().unwrap_or_else(PoisonError::into_inner);
        all.iter().find(|(own, kernels)| (*own, kernels.kind) == (fusion, kind)).map(|(_, own)| own.clone())
    }

    /// Queues a kernel that fills `output`. Like tch's operations it fails by panicking.
    fn fill(&self, name: &str, blocks: i64, arguments: Arguments, output: Tensor) -> Tensor {
        let (name, arguments) = (
            format!("{name}_{}", type_name(self.kind)),
            Arguments { output: output.data_ptr(), ..arguments },
        );
        self.module.launch(&name, blocks as u32, THREADS as u32, &arguments);
        output
    }
}

pub fn is_enabled(fusion: Fusion, kind: Kind) -> bool {
    Kernels::enabled(fusion, kind).is_some()
}
