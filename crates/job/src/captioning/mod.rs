//! Captions images with a vision model behind an OpenAI-compatible endpoint.

mod endpoint;
mod files;
mod text;

pub use endpoint::{CaptionError, Endpoint, EndpointUrl};
pub use files::{CaptionFolder, Pending};
pub use text::{Instructions, Style};
