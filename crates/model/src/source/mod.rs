//! Resolves the `[model]` table of job.toml to local files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use coord_download::Progress;
use serde_json::{Map, Value};
use tempfile::TempDir;

use crate::config::Prediction;
use crate::families::{InferredConfigs, infer_configs, read_spec, select_files};
use crate::files::{
    SCHEDULER, SINGLE_FILE, START, SelectedFiles, Variant, is_config_file, list, select_weights,
};
use crate::hub::{Fetched, Hub, HubAddress, Published};
use crate::stored::Index;
use crate::{Component, ModelError, ModelFiles};

/// The name under which a single file's `.yaml` config is downloaded. It is no part of the model.
const YAML: &str = "checkpoint.yaml";

/// How much of a model on the hub is needed on this machine.
#[derive(Clone, Copy, PartialEq)]
pub enum Download {
    Everything,
    /// Enough to check and plan a job. Weights that are not safetensors are still downloaded, since they have no
    /// header, and so is a file whose config must be guessed from its values.
    Headers,
}

/// A path, a hub id or a URL on the hub.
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

/// A model whose files are all local, though some may hold only their header.
pub struct Source {
    /// The hub id, or the name of the folder or the file.
    pub name: String,
    /// The commit hash, for a model from the hub.
    pub revision: Option<String>,
    pub files: ModelFiles,
    /// What the hub lists for the weight files that come from there.
    pub published: BTreeMap<String, Published>,
    pub warnings: Vec<String>,
    /// Holds the configs that were inferred or overridden, and the headers.
    temp_dir: TempDir,
}

/// Finds the requested model's files, and downloads those from the hub that are not cached.
pub fn locate(
    request: &ModelRequest,
    download: Download,
    progress: Progress<'_>,
) -> Result<Source, ModelError> {
    let temp_dir = tempfile::tempdir().map_err(|error| ModelError::file("temporary folder", error))?;
    let canonical = request.base.path.canonicalize().unwrap_or_default();
    let name =
        canonical.file_name().map_or(request.base.name_or_path.clone(), |name| name.to_string_lossy().into());
    let headers = (download == Download::Headers).then(|| temp_dir.path().to_owned());
    let base = find(
        &request.base,
        request.revision.as_deref(),
        SINGLE_FILE,
        select_files,
        headers.as_deref(),
        progress,
    )?;
    let Fetched { mut files, commit: revision, mut published, warning } = base;
    published.remove(YAML);
    let yaml = files.0.remove(YAML);
    let mut source = Source { name, revision, files, published, warnings: Vec::from_iter(warning), temp_dir };

    if let Some(path) = source.files.0.get(SINGLE_FILE).cloned() {
        let index = Index::read(&path)
            .map_err(|problem| ModelError::file(&format!("file {}", source.name), problem))?;
        let InferredConfigs { texts, warning } =
            infer_configs(&index, &yaml.unwrap_or(path), request.vae.is_some())?;
        if warning.is_some() && source.published.values().any(|file| file.is_header_only) {
            return locate(request, Download::Everything, progress);
        }
        source.warnings.extend(warning.filter(|_| request.prediction.is_none()));
        texts.into_iter().try_for_each(|(name, text)| source.write(&name, text))?;
    }
    if let Some(vae) = &request.vae {
        let choose = |listed: &[String], prefer| {
            select_weights(listed, "", Component::Vae, prefer)
                .or_else(|_| select_weights(listed, "vae/", Component::Vae, prefer))
        };
        source.files.0.retain(|name, _| !name.starts_with("vae/") || is_config_file(name));
        source.published.retain(|name, _| !name.starts_with("vae/"));
        let found = find(vae, None, Component::Vae.weights(), choose, headers.as_deref(), progress)?;
        source.files.0.extend(found.files.0);
        source.published.extend(found.published);
        source.warnings.extend(found.warning);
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
    header_folder: Option<&Path>,
    progress: Progress<'_>,
) -> Result<Fetched, ModelError> {
    let ModelLocation { name_or_path, path } = location;
    let choose = |place: &str, listed: &[String], prefer| {
        let is_single = |file: &&String| {
            !file.contains('/') && [".safetensors", ".ckpt"].iter().any(|end| file.ends_with(end))
        };
        let files = Vec::from_iter(listed.iter().filter(is_single).take(20).cloned());
        match choose(listed, prefer) {
            Err(ModelError::Missing(_))
                if !files.is_empty() && !listed.iter().any(|file| file == "model_index.json") =>
            {
                Err(ModelError::OnlySingleFiles { place: place.into(), files })
            }
            chosen => chosen,
        }
    };
    let local = |files| Ok(Fetched { files, ..Default::default() });
    if path.is_dir() {
        return local(ModelFiles::under(path, &choose(name_or_path, &list(path), Variant::Full)?));
    }
    if path.is_file() {
        return local(ModelFiles([(single_file_name.into(), path.clone())].into()));
    }
    // `models/sd` where `models` exists is a mistyped path, not a hub id.
    let first_folder = path.ancestors().nth(name_or_path.matches('/').count());
    let HubAddress { id, revision: in_url, file } = HubAddress::from_url(name_or_path)
        .or_else(|| HubAddress::from_id(name_or_path).filter(|_| !first_folder.is_some_and(Path::is_dir)))
        .ok_or(ModelError::NoSuchPath(path.clone()))?;
    let choose = |listed: &[String]| match &file {
        Some(file) if listed.contains(file) => {
            // The `.yaml` beside a file is the only record that an SD 1 model predicts velocity.
            let yaml = file.rsplit_once('.').map(|(stem, _)| format!("{stem}.yaml"));
            let yaml = yaml.filter(|yaml| single_file_name == SINGLE_FILE && listed.contains(yaml));
            Ok(yaml
                .map(|yaml| (YAML.into(), yaml))
                .into_iter()
                .chain([(single_file_name.into(), file.clone())])
                .collect())
        }
        Some(file) => Err(ModelError::Missing(file.into())),
        // fp16 halves the download, and mixed-precision training would round to it anyway.
        None => choose(&id, listed, Variant::Fp16),
    };
    // A model that cannot be trained is refused before gigabytes of it are downloaded.
    let validate = |configs: &ModelFiles| {
        if configs.0.contains_key(SCHEDULER) { read_spec(configs).map(drop) } else { Ok(()) }
    };
    let revision = revision.or(in_url.as_deref()).unwrap_or("main");
    Hub::from_environment().fetch((&id, revision), choose, validate, header_folder, progress)
}
