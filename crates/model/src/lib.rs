//! Describes a model without libtorch: its files, configs, layer shapes and tokenizer, the parameters that a job
//! trains, and the memory that training takes. Each family implements [`ModelSpec`] in [`families`].
//!
//! May import: download, platform.

pub mod adapter;
pub mod config;
mod error;
pub mod families;
pub mod files;
mod frozen;
mod frozen_size;
mod hub;
pub mod layer;
mod layout;
mod model;
pub mod parameters;
pub mod resources;
mod source;
mod spec;
mod start;
pub mod stored;
mod tokens;
pub mod trainable;
mod weights;
mod workload;

pub use adapter::LoraFormat;
pub use error::{ModelError, StartError};
pub use families::read_spec;
pub use files::{Component, ModelFiles};
pub use frozen::{FrozenWeights, WeightBits};
pub use hub::{HubAccess, Published, cached_hub_file, download_from_hub, place_on_hub};
pub use model::Model;
pub use source::{Download, FlowIdentity, ModelLocation, ModelRequest, Source, identify_flow, locate};
pub use spec::{Costs, ExportNames, FlowDefaults, ModelSpec, Shift};
pub use start::{
    DORA_METADATA, SavedFactors, SavedLayout, StartingValue, assistant_factors, saved_layout, starting_values,
};
pub use stored::{BlockFormat, Element, Extent, TensorInfo};
pub use tokens::{NEW_TOKEN, TokenizeOptions, Tokenizer, Tokens};
pub use weights::Weights;
