//! The layers that every model family is built from, and the interfaces beneath them: how a frozen weight is stored,
//! which adapter modifies it, and how a block of layers is run.

mod activations;
pub mod adapter;
pub mod assistant;
pub mod attention;
pub mod dropout;
mod hypernetwork;
pub mod layers;
pub mod loader;
pub mod norms;
pub mod rotary;
pub mod runner;
pub mod weight;

pub use attention::{AttentionKernel, attend};
pub use dropout::Dropout;
pub use loader::{Loader, Placement};
pub use runner::{BlockRunner, Checkpointed, Plain};
