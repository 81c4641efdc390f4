//! The model families, one module each. Code outside those modules knows a model only by its [`ModelSpec`].

pub mod flow;
pub mod sd;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use crate::files::{SelectedFiles, Variant, list};
use crate::spec::ModelSpec;
use crate::stored::Index;
use crate::{ModelError, ModelFiles};

/// An unrecognised model falls back to Stable Diffusion, whose errors name what kind of model it is.
const FAMILIES: [Family; 2] = [sd::FAMILY, flow::FAMILY];

/// The metadata key under which coord's own single files store their configs.
pub const CONFIGS_METADATA_KEY: &str = "coord.files";

/// How a family recognises its models, and reads their configs.
struct Family {
    /// Takes the relative paths of a model's files, in a folder, on the hub or in a manifest.
    owns_files: fn(&[String]) -> bool,
    select_files: fn(&[String], Variant) -> Result<SelectedFiles, ModelError>,
    read_spec: fn(&ModelFiles) -> Result<Arc<dyn ModelSpec>, ModelError>,
    owns_single_file: fn(&Index) -> bool,
    /// Takes the arguments of [`infer_configs`].
    infer_configs: fn(&Index, &Path, bool) -> Result<InferredConfigs, ModelError>,
}

pub(crate) struct InferredConfigs {
    /// The text of each config, by its path in a diffusers folder.
    pub texts: BTreeMap<String, String>,
    /// Set if the prediction type had to be guessed.
    pub warning: Option<String>,
}

fn owner_of(names: &[String]) -> Family {
    FAMILIES.into_iter().find(|family| (family.owns_files)(names)).unwrap_or(sd::FAMILY)
}

/// Selects the files that coord needs from those of a diffusers folder, configs first.
pub(crate) fn select_files(listed: &[String], prefer: Variant) -> Result<SelectedFiles, ModelError> {
    (owner_of(listed).select_files)(listed, prefer)
}

impl ModelFiles {
    pub fn in_folder(folder: &Path) -> Result<Self, ModelError> {
        Ok(Self::under(folder, &select_files(&list(folder), Variant::Full)?))
    }
}

/// Reads only the configs, so a job can be planned before its weights are uploaded.
pub fn read_spec(files: &ModelFiles) -> Result<Arc<dyn ModelSpec>, ModelError> {
    (owner_of(&Vec::from_iter(files.0.keys().cloned())).read_spec)(files)
}

/// Whether a single file is a flow-matching transformer, which needs its other parts named beside it.
pub fn is_flow_transformer(index: &Index) -> bool {
    (flow::FAMILY.owns_single_file)(index)
}

/// Infers the configs of a single-file checkpoint from the names and shapes of its tensors.
pub(crate) fn infer_configs(
    index: &Index,
    path: &Path,
    has_separate_vae: bool,
) -> Result<InferredConfigs, ModelError> {
    let family = FAMILIES.into_iter().find(|family| (family.owns_single_file)(index)).unwrap_or(sd::FAMILY);
    (family.infer_configs)(index, path, has_separate_vae)
}
