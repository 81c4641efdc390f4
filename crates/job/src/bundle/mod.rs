//! From a job.toml to its manifests and the files that they name. Only here are its paths read.

mod digests;
mod images;
mod lints;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, anyhow};
use coord_blobs::{Blob, Remote};
use coord_job::settings::{Count, NonNegative, Size};
use coord_job::{ClassGeneration, JobFile, LocalPaths, MANIFEST_FORMAT, Manifest, ModelRef};
use coord_model::files::is_text;
use coord_model::{Architecture, Model, ModelError, Network, Source};
use coord_proto::Connection;
pub use images::{Folder, scan};
use images::{Images, Scans};

use crate::failure::{Failure, Outcome};
use crate::progress;
use crate::terminal::{tell, warning};

/// Where each blob is on this machine.
type Files = BTreeMap<Blob, PathBuf>;

/// A job file whose images have been found and checked. That is quick and needs no network, so
/// it comes before anything that is slow.
pub struct Draft {
    jobs: Vec<JobFile>,
    scans: Arc<Scans>,
}

/// One job, ready to send.
pub struct Bundle {
    pub manifest: Manifest,
    pub architecture: Architecture,
    pub files: Files,
    pub folders: Vec<Folder>,
    /// Some of the files last only as long as these do.
    _origins: (Source, Arc<Scans>),
}

impl Draft {
    pub fn read(path: &Path) -> Outcome<Self> {
        Self::of(JobFile::read(path, &LocalPaths).map_err(Failure::bad_input)?)
    }

    /// A job without `data` only draws its samples.
    pub fn of(jobs: Vec<JobFile>) -> Outcome<Self> {
        Ok(Self { scans: Scans::of(&jobs).map_err(Failure::bad_input)?.into(), jobs })
    }

    /// The results folder that is used when none is named.
    pub fn usual_out(&self, path: &Path) -> PathBuf {
        match &self.jobs[..] {
            [only] => usual_out(only.name.as_str()),
            _ => Path::new("out").join(path.file_stem().unwrap_or_default()),
        }
    }

    /// Finds the model, downloading it if need be, and checks it.
    pub async fn finish(self) -> Outcome<Vec<Bundle>> {
        let finish = move || {
            let mut digests = HashMap::new();
            self.jobs.iter().map(|job| self.bundle(job, &mut digests)).collect()
        };
        tokio::task::spawn_blocking(finish).await?
    }

    fn bundle(&self, job: &JobFile, digests: &mut HashMap<PathBuf, Blob>) -> Outcome<Bundle> {
        let source = coord_model::locate(&job.model, &mut progress::downloads()).map_err(model_failure)?;
        let model = Model::open(&source.files).map_err(model_failure)?;
        if !job.data.is_empty() || job.model.start.is_some() {
            coord_model::starting_values(&model, &job.settings.trainable()).map_err(model_failure)?;
        }
        let (mut files, side) = (Files::new(), model.architecture.native_resolution());
        let mut settings = job.settings.clone();
        let size = settings.train.resolution.unwrap_or(Size { width: side, height: side });
        settings.train.resolution = Some(size);
        let Images { trained, classes, held_out, augmentations, folders } =
            self.scans.images(job, size, &mut files).map_err(Failure::bad_input)?;
        let (prior, usual) = (job.prior.as_ref(), ClassGeneration::default());
        let manifest = Manifest {
            format: MANIFEST_FORMAT,
            name: job.name.clone(),
            model: refer_to(&source, &model, digests, &mut files)?,
            images: trained,
            class_images: classes,
            class_generation: ClassGeneration {
                steps: prior.and_then(|prior| prior.steps).unwrap_or(usual.steps),
                guidance: prior.and_then(|prior| prior.guidance).unwrap_or(usual.guidance),
            },
            validation_images: held_out,
            augmentations,
            only_samples: job.data.is_empty(),
            prior_weight: prior.and_then(|prior| prior.weight).unwrap_or(NonNegative::ONE),
            settings,
        };
        manifest.check().map_err(Failure::bad_input)?;
        if let Some(problem) =
            manifest.misfit(&model.architecture).or_else(|| lints::idle_embedding(&manifest, &model))
        {
            return Err(Failure::bad_input(anyhow!(problem)));
        }
        source
            .warnings
            .iter()
            .chain(&lints::list(job, &manifest, &model))
            .for_each(|text| tell(warning(text)));
        Ok(Bundle {
            manifest,
            architecture: model.architecture,
            files,
            folders,
            _origins: (source, self.scans.clone()),
        })
    }
}

fn refer_to(
    source: &Source,
    model: &Model,
    digests: &mut HashMap<PathBuf, Blob>,
    files: &mut Files,
) -> Outcome<ModelRef> {
    let mut blobs = BTreeMap::new();
    for (name, path) in &source.files.0 {
        let blob = match digests.get(path) {
            Some(&known) => known,
            None => digests::blob_of(path, &coord_platform::data_dir("digests"), SystemTime::now())
                .with_context(|| format!("cannot read {}", path.display()))?,
        };
        digests.insert(path.clone(), blob);
        blobs.insert(name.clone(), blob);
        files.insert(blob, path.clone());
    }
    let element = |network| {
        if model.weights(network).element_bytes() == 4 { Count::of::<4>() } else { Count::of::<2>() }
    };
    let weights = source.files.0.iter().filter(|(name, _)| !is_text(name));
    let hub =
        weights.filter_map(|(name, path)| Some((name.clone(), coord_model::place_on_hub(path)?))).collect();
    let weight_bytes = Some([Network::Unet, Network::TextEncoder].map(element));
    Ok(ModelRef {
        name: source.name.clone(),
        revision: source.revision.clone(),
        weight_bytes,
        files: blobs,
        hub,
    })
}

pub fn usual_out(name: &str) -> PathBuf {
    Path::new("out").join(name.replace(['/', '\\'], "_").trim_start_matches('.'))
}

fn model_failure(error: ModelError) -> Failure {
    if matches!(error, ModelError::Download(_) | ModelError::HubAnswer(_)) {
        error.into()
    } else {
        Failure::bad_input(error)
    }
}

impl Bundle {
    /// Uploads the manifest and those of its files that `wanted` picks. Returns the manifest's blob.
    #[tracing::instrument(skip_all)]
    pub async fn upload(&self, connection: &Connection, wanted: impl Fn(&Blob) -> bool) -> Outcome<Blob> {
        let json = serde_json::to_vec(&self.manifest)?;
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, &json)?;
        let manifest = Blob::of(&json);
        let files =
            self.files.iter().filter(|(blob, _)| wanted(blob)).map(|(blob, path)| (*blob, path.clone()));
        let files: Vec<_> = files.chain([(manifest, file.path().to_owned())]).collect();
        let progress = progress::transfers("uploading", files.iter().map(|(blob, _)| *blob).collect());
        Remote(connection.clone()).upload(files, &progress).await?;
        Ok(manifest)
    }
}
