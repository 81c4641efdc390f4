use std::path::Path;

use coord_download::Progress;

use crate::hub::Hub;
use crate::{ModelError, ModelFiles};

/// A model on this machine.
pub struct Source {
    /// The hub id, or the folder's name.
    pub name: String,
    pub files: ModelFiles,
}

/// Finds what `model.base` names: the folder at `path` if there is one, or else a model on the
/// hub, which is downloaded unless it is cached.
pub fn locate(base: &str, path: &Path, progress: Progress<'_>) -> Result<Source, ModelError> {
    if path.is_dir() {
        let whole = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let name = whole.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Source { name, files: ModelFiles::in_folder(path)? })
    } else if path.exists() {
        Err(ModelError::SingleFile(path.to_owned()))
    } else if is_hub_id(base) && !path.parent().is_some_and(Path::is_dir) {
        Ok(Source { name: base.to_owned(), files: Hub::from_environment().fetch(base, progress)? })
    } else {
        // That includes `models/sd` where `models` exists: a mistyped folder, not a hub id.
        Err(ModelError::NoFolder(path.to_owned()))
    }
}

fn is_hub_id(base: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let is_file = [".safetensors", ".ckpt"].iter().any(|extension| base.ends_with(extension));
    !is_file && base.split_once('/').is_some_and(|(owner, model)| is_name(owner) && is_name(model))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_not_taken_for_hub_ids() {
        assert!(is_hub_id("stable-diffusion-v1-5/stable-diffusion-v1-5"));
        for path in ["sd15", "../sd15", "/models/sd15", "~/sd15", "a/b/c", "my models/sd", "a/b.safetensors"]
        {
            assert!(!is_hub_id(path), "{path}");
        }
    }
}
