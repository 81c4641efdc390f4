//! From what `[model]` says to files on this machine.

use std::path::{Path, PathBuf};

use coord_download::Progress;
use serde_json::{Map, Value};
use tempfile::TempDir;

use crate::config::Prediction;
use crate::families::{InferredConfigs, infer_configs, read_spec};
use crate::files::{Chosen, Prefer, SCHEDULER, SINGLE_FILE, START, is_text, list, select, select_weights};
use crate::hub::Hub;
use crate::stored::Index;
use crate::{Component, ModelError, ModelFiles};

const EXTENSIONS: [&str; 5] = [".safetensors", ".ckpt", ".bin", ".pt", ".pth"];

/// A path or a hub id.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelLocation {
    pub written: String,
    /// The same, read as a path.
    pub path: PathBuf,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ModelRequest {
    pub base: ModelLocation,
    /// Of `base` on the hub: a branch, a tag or a commit.
    pub revision: Option<String>,
    pub vae: Option<ModelLocation>,
    pub start: Option<PathBuf>,
    pub prediction: Option<Prediction>,
    pub zero_terminal_snr: Option<bool>,
}

/// A model on this machine.
pub struct Source {
    /// The hub id, or the name of the folder or the file.
    pub name: String,
    /// The hub's commit.
    pub revision: Option<String>,
    pub files: ModelFiles,
    pub warnings: Vec<String>,
    /// Holds the configs that were worked out or changed.
    scratch: TempDir,
}

/// Whatever is on the hub is downloaded unless it is cached.
pub fn locate(wanted: &ModelRequest, progress: Progress<'_>) -> Result<Source, ModelError> {
    let scratch = tempfile::tempdir().map_err(|error| ModelError::file("temporary folder", error))?;
    let whole = wanted.base.path.canonicalize().unwrap_or_default();
    let name = whole.file_name().map_or(wanted.base.written.clone(), |name| name.to_string_lossy().into());
    let (files, revision) = find(&wanted.base, wanted.revision.as_deref(), SINGLE_FILE, select, progress)?;
    let mut source = Source { name, revision, files, warnings: Vec::new(), scratch };

    if let Some(path) = source.files.0.get(SINGLE_FILE).cloned() {
        let index = Index::read(&path)
            .map_err(|problem| ModelError::file(&format!("file {}", source.name), problem))?;
        let InferredConfigs { texts, guess } = infer_configs(&index, &path, wanted.vae.is_some())?;
        source.warnings.extend(guess.filter(|_| wanted.prediction.is_none()));
        texts.into_iter().try_for_each(|(name, text)| source.write(&name, text))?;
    }
    if let Some(vae) = &wanted.vae {
        let choose = |listed: &[String], prefer| {
            select_weights(listed, "", Component::Vae, prefer)
                .or_else(|_| select_weights(listed, "vae/", Component::Vae, prefer))
        };
        source.files.0.retain(|name, _| !name.starts_with("vae/") || is_text(name));
        source.files.0.extend(find(vae, None, Component::Vae.weights(), choose, progress)?.0.0);
    }
    if wanted.prediction.is_some() || wanted.zero_terminal_snr.is_some() {
        let mut config: Map<String, Value> = source.files.json(SCHEDULER)?;
        config.extend(wanted.prediction.map(|kind| ("prediction_type".into(), kind.name().into())));
        config.extend(wanted.zero_terminal_snr.map(|is_so| ("rescale_betas_zero_snr".into(), is_so.into())));
        source.write(SCHEDULER, format!("{:#}\n", Value::from(config)))?;
    }
    source.files.0.extend(wanted.start.clone().map(|path| (START.into(), path)));
    Ok(source)
}

impl Source {
    fn write(&mut self, name: &str, text: String) -> Result<(), ModelError> {
        let path = self.scratch.path().join(name.replace('/', "-"));
        std::fs::write(&path, text).map_err(|error| ModelError::file(name, error))?;
        self.files.0.insert(name.into(), path);
        Ok(())
    }
}

/// One file goes by the name `alone`; of a folder, `choose` picks the files.
fn find(
    named: &ModelLocation,
    revision: Option<&str>,
    alone: &str,
    choose: impl Fn(&[String], Prefer) -> Result<Chosen, ModelError>,
    progress: Progress<'_>,
) -> Result<(ModelFiles, Option<String>), ModelError> {
    let ModelLocation { written, path } = named;
    if path.is_dir() {
        return Ok((ModelFiles::under(path, &choose(&list(path), Prefer::Full)?), None));
    }
    if path.is_file() {
        return Ok((ModelFiles([(alone.into(), path.clone())].into()), None));
    }
    // `models/sd` where `models` exists is a mistyped path, not a hub id.
    let first_folder = path.ancestors().nth(written.matches('/').count());
    let (id, file) = hub_id(written)
        .filter(|_| !first_folder.is_some_and(Path::is_dir))
        .ok_or(ModelError::NoSuchPath(path.clone()))?;
    let choose = |listed: &[String]| match file {
        Some(file) if listed.iter().any(|listed| listed == file) => Ok(vec![(alone.into(), file.into())]),
        Some(file) => Err(ModelError::Missing(file.into())),
        // Half the download, and what mixed-precision training would round to anyway.
        None => choose(listed, Prefer::Fp16),
    };
    // A model that cannot be trained is refused before gigabytes of it are downloaded.
    let vet = |configs: &ModelFiles| {
        if configs.0.contains_key(SCHEDULER) { read_spec(configs).map(drop) } else { Ok(()) }
    };
    let (files, commit) =
        Hub::from_environment().fetch(id, revision.unwrap_or("main"), choose, vet, progress)?;
    Ok((files, Some(commit)))
}

/// `owner/model`, and perhaps the path of one file in it.
fn hub_id(written: &str) -> Option<(&str, Option<&str>)> {
    let is_name = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let is_file = EXTENSIONS.iter().any(|extension| written.ends_with(extension));
    let parts: Vec<_> = written.split('/').collect();
    match parts[..] {
        _ if !parts.iter().all(|part| is_name(part)) => None,
        [_, _] if !is_file => Some((written, None)),
        [owner, model, _, ..] if is_file => {
            written.split_at_checked(owner.len() + model.len() + 1).map(|(id, file)| (id, Some(&file[1..])))
        }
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
