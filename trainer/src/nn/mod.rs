//! The layers that every family builds its networks from, and the seams below a layer: how its frozen weight is
//! stored, which adapter changes it, and how a block of layers is run.

pub mod adapter;
pub mod attention;
pub mod dropout;
mod hypernetwork;
pub mod layers;
pub mod loader;
pub mod runner;
pub mod weight;

pub use attention::{AttentionKernel, attend};
pub use dropout::Dropout;
pub use loader::{Loader, Placement};
pub use runner::{BlockRunner, Checkpointed, Plain};
