//! Stable Diffusion's networks. Field names are the names of the weights.

mod attention;
mod clip;
mod frozen;
mod layers;
mod loader;
mod resnet;
mod stage;
mod tape;
mod tiles;
mod transformer;
mod unet;
mod vae;

pub use attention::{AttentionKernel, attend};
pub use clip::TextEncoder;
pub use loader::{Loader, Placement};
pub use tape::Tape;
pub use unet::Unet;
pub use vae::{Decoder, Encoder};
