//! Stable Diffusion's networks. Field names are the names of the weights.

mod attention;
mod clip;
pub mod dropout;
mod hypernetwork;
mod layers;
mod loader;
mod lora;
mod resnet;
mod runner;
mod stage;
mod stored;
mod text;
mod tiles;
mod transformer;
mod unet;
mod vae;
mod weight;

pub use attention::{AttentionKernel, attend};
pub use dropout::Dropout;
pub use loader::{Loader, Placement};
pub use runner::BlockRunner;
pub use stored::{read_stored, read_weight, sides};
pub use text::{Encoded, TextEncoders};
pub use unet::Unet;
pub use vae::{Decoder, Encoder};
