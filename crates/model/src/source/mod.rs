//! Resolves the `[model]` table of job.toml to local files.

mod parts;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use coord_download::Progress;
use serde_json::{Map, Value};
use tempfile::TempDir;

use crate::config::Prediction;
use crate::families::flow::transformer::kind_in;
use crate::families::flow::{self, Kind};
use crate::families::{InferredConfigs, infer_configs, is_flow_transformer, read_spec, select_files};
use crate::files::{
    ASSISTANT, PIPELINE, SCHEDULER, SINGLE_FILE, START, SelectedFiles, Variant, is_config_file, list,
    select_weights,
};
use crate::hub::{Fetched, Hub, HubAccess, HubAddress, Published, has_header};
use crate::spec::FlowDefaults;
use crate::stored::Index;
use crate::{Component, Model, ModelError, ModelFiles};

/// The name under which a single file's `.yaml` config is downloaded. It is no part of the model.
const YAML: &str = "checkpoint.yaml";

/// How much of a model on the hub is needed on this machine.
#[derive(Clone, Copy, PartialEq)]
pub enum Download {
    Everything,
    /// Enough to check and plan a job. Weights that are not safetensors or GGUF are still downloaded, since they have no
    /// header, and so is a file whose config must be guessed from its values.
    Headers,
    /// The same without those exceptions, for a server, whose disk has a limit.
    HeadersOnly,
}

/// No config or tokenizer is larger.
const MAX_CONFIG_BYTES: u64 = 64 << 20;

/// A path, a hub id or a URL on the hub.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ModelLocation {
    pub name_or_path: String,
    /// `name_or_path`, resolved as a local path.
    pub path: PathBuf,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ModelRequest {
    pub base: ModelLocation,
    /// The hub branch, tag or commit of `base`.
    pub revision: Option<String>,
    pub vae: Option<ModelLocation>,
    pub text_encoders: Vec<ModelLocation>,
    pub tokenizers: Vec<ModelLocation>,
    pub assistant: Option<ModelLocation>,
    pub distilled: Option<bool>,
    pub start: Option<PathBuf>,
    pub prediction: Option<Prediction>,
    pub zero_terminal_snr: Option<bool>,
    /// Files that take the place of `base`, with every config that the model needs.
    pub stored: Option<ModelFiles>,
    pub access: HubAccess,
}

impl ModelRequest {
    /// The same flow-matching model with another transformer file. Parts that came from the base still do.
    pub fn with_transformer(self, transformer: ModelLocation) -> Self {
        // FLUX.1 has two text encoders, of which a job may name one. Later ones replace earlier ones.
        let has_parts = !has_header(&self.base.name_or_path) || self.text_encoders.is_empty();
        let from_base = has_parts.then(|| self.base.clone());
        Self {
            base: transformer,
            text_encoders: from_base.into_iter().chain(self.text_encoders).collect(),
            vae: self.vae.or(Some(self.base)),
            tokenizers: self.tokenizers,
            ..Default::default()
        }
    }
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
    let mut source = Source::empty(&request.base)?;
    let headers = (download != Download::Everything).then(|| source.temp_dir.path().to_owned());
    // A flow-matching model's text encoder is gigabytes, so it is not downloaded if the job names its own.
    let choose = |listed: &[String], prefer| {
        let mut selected = select_files(listed, prefer)?;
        let has = |component: Component| selected.iter().any(|(name, _)| name == component.config());
        if has(Component::Transformer)
            && request.text_encoders.len() > usize::from(has(Component::TextEncoder2))
        {
            selected.retain(|(name, _)| !name.starts_with("text_encoder"));
        }
        Ok(selected)
    };
    let mut hub = Hub::from_environment().with_access(request.access);
    if download == Download::HeadersOnly {
        hub.size_limit = MAX_CONFIG_BYTES;
    }
    let (hub, revision) = (&hub, request.revision.as_deref());
    let base = match request.stored.clone() {
        Some(files) => Fetched { files, commit: request.revision.clone(), ..Default::default() },
        None => find(hub, &request.base, revision, SINGLE_FILE, choose, headers.as_deref(), progress)?,
    };
    source.revision = base.commit.clone();
    source.add(base);
    source.published.remove(YAML);
    let yaml = source.files.0.remove(YAML);

    if let Some(path) = source.files.0.get(SINGLE_FILE).cloned().filter(|_| request.stored.is_none()) {
        let index = source.read_index(&path)?;
        // A header that was fetched alone lies under its hash, and a flow-matching model's name tells if it is distilled.
        let named =
            if is_flow_transformer(&index) { source.name.clone().into() } else { yaml.unwrap_or(path) };
        let InferredConfigs { texts, warning } = infer_configs(&index, &named, request.vae.is_some())?;
        if warning.is_some() && source.published.values().any(|file| file.is_header_only) {
            if download == Download::HeadersOnly {
                return Err(ModelError::file(
                    &format!("file {}", source.name),
                    "its header does not tell what it predicts; use `coord submit`, or its diffusers folder",
                ));
            }
            return locate(request, Download::Everything, progress);
        }
        source.warnings.extend(warning.filter(|_| request.prediction.is_none()));
        texts.into_iter().try_for_each(|(name, text)| source.write(&name, text))?;
    }
    let is_flow = source.files.0.contains_key(Component::Transformer.config());
    let keys = [
        ("prediction", request.prediction.is_some() && is_flow),
        ("zero_terminal_snr", request.zero_terminal_snr.is_some() && is_flow),
        ("text_encoder", !request.text_encoders.is_empty() && !is_flow),
        ("tokenizer", !request.tokenizers.is_empty() && !is_flow),
        ("assistant", request.assistant.is_some() && !is_flow),
        ("distilled", request.distilled.is_some() && !is_flow),
    ];
    if let Some((key, _)) = keys.into_iter().find(|&(_, is_unused)| is_unused) {
        let model = if is_flow { kind_in(&source.files)?.name() } else { "Stable Diffusion" };
        return Err(ModelError::UnusedKey { model, key });
    }
    if let Some(assistant) = &request.assistant {
        let no_folder = |_: &[String], _| Err(ModelError::Missing(ASSISTANT.into()));
        source.add(find(hub, assistant, None, ASSISTANT, no_folder, None, progress)?);
    }
    if is_flow {
        parts::Assembly { source: &mut source, hub, header_folder: headers.as_deref(), progress }
            .complete(request)?;
    } else if let Some(vae) = &request.vae {
        let choose = |listed: &[String], prefer| {
            select_weights(listed, "", Component::Vae, prefer)
                .or_else(|_| select_weights(listed, "vae/", Component::Vae, prefer))
        };
        source.files.0.retain(|name, _| !name.starts_with("vae/") || is_config_file(name));
        source.published.retain(|name, _| !name.starts_with("vae/"));
        source.add(find(hub, vae, None, Component::Vae.weights(), choose, headers.as_deref(), progress)?);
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

/// What `coord init` needs to know of a flow-matching model.
pub struct FlowIdentity {
    pub kind: Kind,
    pub defaults: FlowDefaults,
    pub is_single_file: bool,
}

/// Reads a model's configs or its header, and nothing else. `None` if it is not a flow-matching model.
pub fn identify_flow(base: &ModelLocation) -> Result<Option<FlowIdentity>, ModelError> {
    let mut source = Source::empty(base)?;
    let wanted = [Component::Transformer.config(), SCHEDULER, PIPELINE];
    let choose = |listed: &[String], _| {
        let found = listed.iter().filter(|name| wanted.contains(&name.as_str()));
        let selected = SelectedFiles::from_iter(found.map(|name| (name.clone(), name.clone())));
        if selected.is_empty() { Err(ModelError::Missing(PIPELINE.into())) } else { Ok(selected) }
    };
    let header_folder = source.temp_dir.path().to_owned();
    source.add(find(
        &Hub::from_environment(),
        base,
        None,
        SINGLE_FILE,
        choose,
        Some(&header_folder),
        &mut |_, _, _| (),
    )?);
    let index = source.files.0.get(SINGLE_FILE).map(|path| source.read_index(path)).transpose()?;
    if let Some(index) = index.as_ref().filter(|index| is_flow_transformer(index)) {
        let inferred = infer_configs(index, Path::new(&source.name), true)?;
        inferred.texts.into_iter().try_for_each(|(name, text)| source.write(&name, text))?;
    }
    source.flow_identity()
}

impl Source {
    /// `None` if it is not a flow-matching model.
    pub fn flow_identity(&self) -> Result<Option<FlowIdentity>, ModelError> {
        let is_single_file = self.files.0.contains_key(SINGLE_FILE);
        let identity = |(kind, _, defaults)| FlowIdentity { kind, defaults, is_single_file };
        let is_flow = self.files.0.contains_key(Component::Transformer.config());
        is_flow.then(|| flow::identify(&self.files).map(identity)).transpose()
    }

    /// Opens the model. An error in a file that the job names by itself gives that file's path.
    pub fn open(&self) -> Result<Model, ModelError> {
        let is_own =
            |name: &str, path: &Path| !path.ends_with(name) && !path.starts_with(self.temp_dir.path());
        Model::open(&self.files).map_err(|error| match error {
            ModelError::File { file, problem } => match self.files.0.get(&file) {
                Some(path) if is_own(&file, path) => {
                    ModelError::file(&format!("file {}", path.display()), problem)
                }
                _ => ModelError::File { file, problem },
            },
            other => other,
        })
    }

    fn read_index(&self, single_file: &Path) -> Result<Index, ModelError> {
        Index::read(single_file).map_err(|problem| ModelError::file(&format!("file {}", self.name), problem))
    }

    fn empty(base: &ModelLocation) -> Result<Self, ModelError> {
        let temp_dir = tempfile::tempdir().map_err(|error| ModelError::file("temporary folder", error))?;
        let canonical = coord_platform::resolve(&base.path).unwrap_or_default();
        let name =
            canonical.file_name().map_or(base.name_or_path.clone(), |name| name.to_string_lossy().into());
        let (revision, files, published, warnings) = Default::default();
        Ok(Self { name, revision, files, published, warnings, temp_dir })
    }

    fn add(&mut self, found: Fetched) {
        self.files.0.extend(found.files.0);
        self.published.extend(found.published);
        self.warnings.extend(found.warning);
    }

    fn write(&mut self, name: &str, text: String) -> Result<(), ModelError> {
        let path = self.temp_dir.path().join(name.replace('/', "-"));
        std::fs::write(&path, text).map_err(|error| ModelError::file(name, error))?;
        self.files.0.insert(name.into(), path);
        Ok(())
    }
}

/// A single file is listed as `single_file_name`. In a folder or a hub repository, `choose` picks the files.
fn find(
    hub: &Hub,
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
            !file.contains('/') && [".safetensors", ".gguf", ".ckpt"].iter().any(|end| file.ends_with(end))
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
        let has = |name: &str| configs.0.contains_key(name);
        match has(SCHEDULER).then(|| read_spec(configs)) {
            // The job may name a flow-matching model's other parts apart from it.
            Some(Err(ModelError::Missing(_))) if has(Component::Transformer.config()) => Ok(()),
            outcome => outcome.transpose().map(drop),
        }
    };
    let revision = revision.or(in_url.as_deref()).unwrap_or("main");
    hub.fetch((&id, revision), choose, validate, header_folder, progress)
}
