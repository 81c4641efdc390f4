//! The bindings to libtorch and the C library. All of the trainer's `unsafe` code is here.
#![allow(unsafe_code)]

mod backend;
mod failure;
mod graph;
pub mod hip;
mod host_bytes;
mod host_pool;
mod module;
pub mod onednn;
mod operators;
mod reduce_buffers;
mod shim;
mod streams;
mod transfer;

pub use backend::{AttentionKernels, Backend};
pub use coord_platform::own_process as process;
pub use failure::{Bug, catch_panic, raise, silence_panics};
pub use graph::{Graph, GraphMethods, GraphPool};
pub use host_bytes::{host_floats, with_host_bytes, with_host_floats};
pub use module::Module;
pub use operators::{
    AdamWSettings, InputGradient, LoraFactors, Operand, backward_within, chunked_attention,
    convolution_gradient, decay_and_subtract, fused_adamw, lora_linear, with_backward, with_input_gradient,
};
pub use reduce_buffers::ReduceBuffers;
pub use shim::{backward_from, identity, is_only_handle, set_gradient};
pub use streams::{Event, Stream};
pub use transfer::{download, host_buffer, upload};
