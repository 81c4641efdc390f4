//! Builds a job's manifest, and lists the local files that must be uploaded with it.
//!
//! The way is [`JobFile::read`], [`ScannedJobs::scan`], [`ScannedJobs::build`]. The last two block, and append
//! warnings to a list of the caller's, who thus has them after an error too.

mod digests;
mod images;
mod lints;
mod rate_lints;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coord_blobs::Blob;
use coord_model::files::is_config_file;
use coord_model::{Download, Model, ModelError, ModelSpec, Source};
pub(crate) use digests::DigestCache;
pub use images::{FolderSummary, ScanErrors};
use images::{JobImages, Scans};

use crate::settings::{Count, JobName, NonNegative, Size};
use crate::{
    BucketError, ClassGeneration, DataSource, JobFile, MANIFEST_FORMAT, Manifest, ManifestError, ModelRef,
    dataset,
};

/// The local path of each blob.
type Files = BTreeMap<Blob, PathBuf>;

/// The jobs of one job.toml, with their images found and checked. Scanning is quick and needs no network, so
/// it is a step of its own that can come before anything slow.
#[derive(Clone)]
pub struct ScannedJobs {
    jobs: Vec<JobFile>,
    scans: Arc<Scans>,
}

/// One job's manifest and files, ready to upload.
pub struct Bundle {
    pub manifest: Manifest,
    /// The text of [`JobFile::inputs`].
    pub inputs: String,
    pub sweep: Option<JobName>,
    pub spec: Arc<dyn ModelSpec>,
    /// With [`Download::Headers`], it lacks the weights that are only on the hub.
    pub files: Files,
    pub folders: Vec<FolderSummary>,
    /// Keeps alive the temporary folders that hold generated configs and unpacked zips.
    _temporary_files: (Arc<Source>, Arc<Scans>),
}

#[derive(Debug, thiserror::Error)]
pub enum BuildError {
    #[error(transparent)]
    Model(#[from] ModelError),
    #[error(transparent)]
    Buckets(#[from] BucketError),
    #[error(transparent)]
    Manifest(#[from] ManifestError),
    /// A setting does not suit the model; see [`Manifest::mismatch`].
    #[error("{0}")]
    Incompatible(String),
    #[error("no caption has the embedding's word; write `{0}` or [name] in them, or in `prompt`")]
    UnusedToken(String),
    #[error("{} is no longer the file that the hub published; delete it, and it is downloaded again", .0.display())]
    DamagedDownload(PathBuf),
    #[error("cannot read {}: {cause}", path.display())]
    Hash { path: PathBuf, cause: io::Error },
}

impl Bundle {
    /// Whether every file of the model is on this machine.
    pub fn has_whole_model(&self) -> bool {
        self.manifest.model.files.values().all(|blob| self.files.contains_key(blob))
    }
}

impl BuildError {
    /// Whether the job must be corrected. Otherwise a download or the disk failed, and a retry may succeed.
    pub fn is_bad_input(&self) -> bool {
        !matches!(self, Self::Model(ModelError::Download(_) | ModelError::HubAnswer(_)) | Self::Hash { .. })
    }
}

impl ScannedJobs {
    /// Reads and checks the jobs' image folders. A job without `data` only generates its samples.
    pub fn scan(
        jobs: Vec<JobFile>,
        progress: dataset::Progress,
        warnings: &mut Vec<String>,
    ) -> Result<Self, ScanErrors> {
        let read = |source: &_, others: &_| dataset::scan(source, others, progress);
        Ok(Self { scans: Scans::of(&jobs, read, warnings)?.into(), jobs })
    }

    /// Like [`Self::scan`], but it goes on without the files that cannot be used, which [`Self::scans`] lists.
    pub(crate) fn survey(
        jobs: Vec<JobFile>,
        overlay: &dataset::Overlay,
        warnings: &mut Vec<String>,
    ) -> Result<Self, ScanErrors> {
        let read = |source: &_, others: &_| dataset::survey(source, others, overlay, &|_, _| ());
        Ok(Self { scans: Scans::of(&jobs, read, warnings)?.into(), jobs })
    }

    pub(crate) fn scans(&self) -> &[(DataSource, dataset::Scan)] {
        &self.scans.0
    }

    pub fn jobs(&self) -> &[JobFile] {
        &self.jobs
    }

    /// Finds, checks and hashes each job's model, and downloads it first if necessary. `digest_cache` is a folder
    /// that keeps the hashes of large files between calls.
    pub fn build(
        self,
        digest_cache: &Path,
        download: Download,
        progress: coord_download::Progress,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<Bundle>, BuildError> {
        let mut digests = DigestCache::new(digest_cache);
        let bundle = |job: &JobFile| {
            let source = coord_model::locate(&job.model, download, progress)?;
            self.bundle(job, source.into(), &mut digests, warnings)
        };
        self.jobs.iter().map(bundle).collect()
    }

    pub(crate) fn bundle(
        &self,
        job: &JobFile,
        source: Arc<Source>,
        digests: &mut DigestCache,
        warnings: &mut Vec<String>,
    ) -> Result<Bundle, BuildError> {
        let model = source.open()?;
        let (mut files, mut settings) = (Files::new(), job.settings.clone());
        let size = *settings.train.resolution.get_or_insert(native_size(&model));
        let JobImages { trained, classes, validation, augmentations, folders } =
            self.scans.images(job, size, &mut files)?;
        let mut manifest = Manifest {
            format: MANIFEST_FORMAT,
            name: job.name.clone(),
            model: model_ref(&source, &model, digests, &mut files)?,
            images: trained,
            class_images: classes,
            class_generation: ClassGeneration::default(),
            validation_images: validation,
            augmentations,
            only_samples: job.data.is_empty(),
            sample_numbering: job.sample_numbering,
            prior_weight: NonNegative::ONE,
            prompt_tokens: None,
            settings,
        };
        warnings.extend(source.warnings.iter().cloned());
        complete(&mut manifest, job, &model, warnings)?;
        Ok(Bundle {
            manifest,
            inputs: job.inputs.to_string(),
            sweep: job.sweep.clone(),
            spec: model.spec,
            files,
            folders,
            _temporary_files: (source, self.scans.clone()),
        })
    }
}

pub(crate) fn native_size(model: &Model) -> Size {
    let side = model.spec.native_resolution();
    Size { width: side, height: side }
}

/// Fills in what depends on the model, and checks the job against it.
pub(crate) fn complete(
    manifest: &mut Manifest,
    job: &JobFile,
    model: &Model,
    warnings: &mut Vec<String>,
) -> Result<(), BuildError> {
    let settings = &mut manifest.settings;
    if let Some(lora) = settings.trainable().lora()
        && let Some(saved) = coord_model::saved_layout(model, lora)?
    {
        let taken = settings.lora.take_layout(saved).map_err(BuildError::Incompatible)?;
        warnings.extend(taken.filter(|_| !job.data.is_empty()));
    }
    if !job.data.is_empty() || job.model.start.is_some() {
        coord_model::starting_values(model, &settings.trainable())?;
    }
    coord_model::assistant_factors(model)?;
    let (prior, multiple) = (job.prior.as_ref(), model.spec.size_multiple());
    let rounded = BTreeSet::from_iter(settings.samples.round_sizes(multiple));
    if !rounded.is_empty() {
        warnings.push(format!(
            "a sample's sides are multiples of {multiple}, so {}",
            Vec::from_iter(rounded).join(", ")
        ));
    }
    manifest.prior_weight = prior.and_then(|prior| prior.weight).unwrap_or(NonNegative::ONE);
    manifest.fill_defaults(&*model.spec, prior);
    manifest.prompt_tokens = longest_prompt(manifest, model)?;
    manifest.check()?;
    let why_nothing_learns = || manifest.why_nothing_learns(&*model.spec);
    if let Some(problem) = manifest.mismatch(&*model.spec).or_else(why_nothing_learns) {
        return Err(BuildError::Incompatible(problem));
    }
    if lints::is_token_unused(manifest, model) {
        return Err(BuildError::UnusedToken(manifest.token().into()));
    }
    warnings.extend(lints::list(job, manifest, model));
    Ok(())
}

/// The tokens that the transformer gets for the longest prompt of a flow-matching job. Stable Diffusion pads every prompt alike.
fn longest_prompt(manifest: &Manifest, model: &Model) -> Result<Option<u32>, ModelError> {
    let prompts = model.spec.flow_matching().and_then(|_| manifest.prompts(&*model.spec));
    let lengths = prompts.iter().flatten().map(|prompt| {
        let tokens = model.tokenizer.encode(prompt, manifest.tokenize_options(&manifest.trainable()))?;
        Ok(model.tokenizer.context_length(&tokens.ids) as u32)
    });
    Ok(lengths.collect::<Result<Vec<_>, ModelError>>()?.into_iter().max())
}

fn model_ref(
    source: &Source,
    model: &Model,
    digests: &mut DigestCache,
    files: &mut Files,
) -> Result<ModelRef, BuildError> {
    let mut blobs = BTreeMap::new();
    for (name, path) in &source.files.0 {
        let listed = source.published.get(name);
        let published =
            listed.and_then(|file| Some(Blob { sha256: file.sha256.parse().ok()?, size: file.size }));
        if let Some(blob) = published.filter(|_| listed.is_some_and(|file| file.is_header_only)) {
            blobs.insert(name.clone(), blob);
            continue;
        }
        let blob = digests.blob(path).map_err(|cause| BuildError::Hash { path: path.clone(), cause })?;
        if published.is_some_and(|published| published != blob) {
            return Err(BuildError::DamagedDownload(path.canonicalize().unwrap_or(path.clone())));
        }
        blobs.insert(name.clone(), blob);
        files.insert(blob, path.clone());
    }
    let element = |component| {
        if model.weights(component).element_bytes() == 4 { Count::of::<4>() } else { Count::of::<2>() }
    };
    let weights = source.files.0.iter().filter(|(name, _)| !is_config_file(name));
    let place = |name: &String, path| {
        source
            .published
            .get(name)
            .map(|file| file.hub_path.clone())
            .or_else(|| coord_model::place_on_hub(path))
    };
    let hub = weights.filter_map(|(name, path)| Some((name.clone(), place(name, path.as_path())?))).collect();
    let weight_bytes = Some([model.spec.denoiser(), model.spec.largest_text_encoder()].map(element));
    Ok(ModelRef {
        name: source.name.clone(),
        revision: source.revision.clone(),
        weight_bytes,
        weight_bits: model.quantized_bits(),
        files: blobs,
        hub,
    })
}
