//! Resolves the `[model]` table of job.toml to local files.

use std::path::{Path, PathBuf};

use coord_download::Progress;
use serde_json::{Map, Value};
use tempfile::TempDir;

use crate::config::Prediction;
use crate::families::{InferredConfigs, infer_configs, read_spec, select_files};
use crate::files::{
    SCHEDULER, SINGLE_FILE, START, SelectedFiles, Variant, is_config_file, list, select_weights,
};
use crate::hub::Hub;
use crate::stored::Index;
use crate::{Component, ModelError, ModelFiles};

const EXTENSIONS: [&str; 5] = [".safetensors", ".ckpt", ".bin", ".pt", ".pth"];

/// A path or a hub id.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelLocation {
    pub name_or_path: String,
    /// `name_or_path`, resolved as a local path.
    pub path: PathBuf,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ModelRequest {
    pub base: ModelLocation,
    /// The hub branch, tag or commit of `base`.
    pub revision: Option<String>,
    pub vae: Option<ModelLocation>,
    pub start: Option<PathBuf>,
    pub prediction: Option<Prediction>,
    pub zero_terminal_snr: Option<bool>,
}

/// A model whose files are all local.
pub struct Source {
    /// The hub id, or the name of the folder or the file.
    pub name: String,
    /// The commit hash, for a model from the hub.
    pub revision: Option<String>,
    pub files: ModelFiles,
    pub warnings: Vec<String>,
    /// Holds the configs that were inferred or overridden.
    temp_dir: TempDir,
}

/// Finds the requested model's files, and downloads those from the hub that are not cached.
pub fn locate(request: &ModelRequest, progress: Progress<'_>) -> Result<Source, ModelError> {
    let temp_dir = tempfile::tempdir().map_err(|error| ModelError::file("temporary folder", error))?;
    let canonical = request.base.path.canonicalize().unwrap_or_default();
    let name =
        canonical.file_name().map_or(request.base.name_or_path.clone(), |name| name.to_string_lossy().into());
    let (files, revision) =
        find(&request.base, request.revision.as_deref(), SINGLE_FILE, select_files, progress)?;
    let mut source = Source { name, revision, files, warnings: Vec::new(), temp_dir };

    if let Some(path) = source.files.0.get(SINGLE_FILE).cloned() {
        let index = Index::read(&path)
            .map_err(|problem| ModelError::file(&format!("file {}", source.name), problem))?;
        let InferredConfigs { texts, warning } = infer_configs(&index, &path, request.vae.is_some())?;
        source.warnings.extend(warning.filter(|_| request.prediction.is_none()));
        texts.into_iter().try_for_each(|(name, text)| source.write(&name, text))?;
    }
    if let Some(vae) = &request.vae {
        let choose = |listed: &[String], prefer| {
            select_weights(listed, "", Component::Vae, prefer)
                .or_else(|_| select_weights(listed, "vae/", Component::Vae, prefer))
        };
        source.files.0.retain(|name, _| !name.starts_with("vae/") || is_config_file(name));
        source.files.0.extend(find(vae, None, Component::Vae.weights(), choose, progress)?.0.0);
    }
    if request.prediction.is_some() || request.zero_terminal_snr.is_some() {
        let mut config: Map<String, Value> = source.files.json(SCHEDULER)?;
        config.extend(request.prediction.map(|kind| ("prediction_type".into(), kind.name().into())));
        config.extend(
            request.zero_terminal_snr.map(|enabled| ("rescale_betas_zero_snr".into(), enabled.into())),
        );
        source.write(SCHEDULER, format!("{:#}\n", Value::from(config)))?;
    }
    source.files.0.extend(request.start.clone().map(|path| (START.into(), path)));
    Ok(source)
}

impl Source {
    fn write(&mut self, name: &str, text: String) -> Result<(), ModelError> {
        let path = self.temp_dir.path().join(name.replace('/', "-"));
        std::fs::write(&path, text).map_err(|error| ModelError::file(name, error))?;
        self.files.0.insert(name.into(), path);
        Ok(())
    }
}

/// A single file is listed as `single_file_name`. In a folder or a hub repository, `choose` picks the files.
fn find(
    location: &ModelLocation,
    revision: Option<&str>,
    single_file_name: &str,
    choose: impl Fn(&[String], Variant) -> Result<SelectedFiles, ModelError>,
    progress: Progress<'_>,
) -> Result<(ModelFiles, Option<String>), ModelError> {
    let ModelLocation { name_or_path, path } = location;
    if path.is_dir() {
        return Ok((ModelFiles::under(path, &choose(&list(path), Variant::Full)?), None));
    }
    if path.is_file() {
        return Ok((ModelFiles([(single_file_name.into(), path.clone())].into()), None));
    }
    // `models/sd` where `models` exists is a mistyped path, not a hub id.
    let first_folder = path.ancestors().nth(name_or_path.matches('/').count());
    let (id, file) = hub_id(name_or_path)
        .filter(|_| !first_folder.is_some_and(Path::is_dir))
        .ok_or(ModelError::NoSuchPath(path.clone()))?;
    let choose = |listed: &[String]| match file {
        Some(file) if listed.iter().any(|listed| listed == file) => {
            Ok(vec![(single_file_name.into(), file.into())])
        }
        Some(file) => Err(ModelError::Missing(file.into())),
        // fp16 halves the download, and mixed-precision training would round to it anyway.
        None => choose(listed, Variant::Fp16),
    };
    // A model that cannot be trained is refused before gigabytes of it are downloaded.
    let validate = |configs: &ModelFiles| {
        if configs.0.contains_key(SCHEDULER) { read_spec(configs).map(drop) } else { Ok(()) }
    };
    let (files, commit) =
        Hub::from_environment().fetch(id, revision.unwrap_or("main"), choose, validate, progress)?;
    Ok((files, Some(commit)))
}

/// Parses `owner/model`, optionally followed by the path of a file in that repository.
fn hub_id(name_or_path: &str) -> Option<(&str, Option<&str>)> {
    let is_name = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let is_file = EXTENSIONS.iter().any(|extension| name_or_path.ends_with(extension));
    let parts: Vec<_> = name_or_path.split('/').collect();
    match parts[..] {
        _ if !parts.iter().all(|part| is_name(part)) => None,
        [_, _] if !is_file => Some((name_or_path, None)),
        [owner, model, _, ..] if is_file => name_or_path
            .split_at_checked(owner.len() + model.len() + 1)
            .map(|(id, file)| (id, Some(&file[1..]))),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_not_taken_for_hub_ids() {
        assert_eq!(hub_id("owner/sd-v1.5"), Some(("owner/sd-v1.5", None)));
        assert_eq!(hub_id("owner/sd/fp16/a.safetensors"), Some(("owner/sd", Some("fp16/a.safetensors"))));
        for path in ["sd15", "../sd15", "/models/sd15", "~/sd15", "a/b/c", "my models/sd", "a/b.safetensors"]
        {
            assert_eq!(hub_id(path), None, "{path}");
        }
    }
}
