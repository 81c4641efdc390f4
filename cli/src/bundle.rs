//! From a job.toml to its manifests and the files that they name. Only here are its paths read.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use anyhow::Context;
use coord_blobs::{Blob, Remote};
use coord_job::dataset::{self, Found};
use coord_job::settings::{Count, NonNegative, Size};
use coord_job::{JobFile, MANIFEST_FORMAT, Manifest, ModelRef, Picture};
use coord_model::{Architecture, Model, ModelError};
use coord_proto::Connection;

use crate::failure::{Failure, Outcome};
use crate::progress;
use crate::terminal::{tell, warning};

/// A job file whose pictures have been found and checked. That is quick and needs no network, so
/// it comes before anything that is slow.
pub struct Draft {
    pub jobs: Vec<JobFile>,
    scans: HashMap<(PathBuf, Option<String>), Vec<Found>>,
}

/// One job, ready to send.
pub struct Bundle {
    pub manifest: Manifest,
    pub architecture: Architecture,
    /// Where each blob of the manifest is.
    pub files: BTreeMap<Blob, PathBuf>,
}

impl Draft {
    pub fn read(path: &Path) -> Outcome<Self> {
        let jobs = JobFile::read(path).map_err(Failure::bad_input)?;
        let mut scans = HashMap::new();
        for job in &jobs {
            let data = job.data.iter().map(|data| (data.images.clone(), data.prompt.clone()));
            for source in
                data.chain(job.prior.iter().map(|prior| (prior.images.clone(), prior.prompt.clone())))
            {
                if let Entry::Vacant(unseen) = scans.entry(source) {
                    let (folder, prompt) = unseen.key();
                    let scan = dataset::scan(folder, prompt.as_deref()).map_err(Failure::bad_input)?;
                    scan.warnings.iter().for_each(|text| tell(warning(text)));
                    unseen.insert(scan.pictures);
                }
            }
        }
        Ok(Self { jobs, scans })
    }

    /// The results folder that is used when none is named.
    pub fn usual_out(&self, path: &Path) -> PathBuf {
        match &self.jobs[..] {
            [only] => usual_out(&only.name.to_string()),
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
        let source = coord_model::locate(&job.base, &job.base_path, &mut progress::downloads())
            .map_err(model_failure)?;
        let model = Model::open(&source.files).map_err(model_failure)?;
        let mut files = BTreeMap::new();
        let mut model_ref = ModelRef { name: source.name, files: BTreeMap::new() };
        for (name, path) in source.files.0 {
            let blob = match digests.get(&path) {
                Some(&known) => known,
                None => Blob::of_file(&path).with_context(|| format!("cannot read {}", path.display()))?,
            };
            digests.insert(path.clone(), blob);
            model_ref.files.insert(name, blob);
            files.insert(blob, path);
        }

        let side = model.architecture.native_resolution();
        let size = job.settings.train.resolution.unwrap_or(Size { width: side, height: side });
        let mut pictures = |folder: &PathBuf, prompt: &Option<String>, repeats, most: Option<u32>| {
            let found =
                self.scans[&(folder.clone(), prompt.clone())].iter().take(most.unwrap_or(u32::MAX) as usize);
            let picture = |found: &Found| {
                files.insert(found.file, found.path.clone());
                Picture {
                    name: found.name.clone(),
                    file: found.file,
                    caption: found.caption.clone(),
                    size,
                    repeats,
                }
            };
            found.map(picture).collect::<Vec<_>>()
        };
        let prior = job.prior.as_ref();
        let manifest = Manifest {
            format: MANIFEST_FORMAT,
            name: job.name.clone(),
            model: model_ref,
            pictures: job
                .data
                .iter()
                .flat_map(|data| pictures(&data.images, &data.prompt, data.repeats, None))
                .collect(),
            class_pictures: prior
                .map(|prior| {
                    pictures(&prior.images, &prior.prompt, Count::of::<1>(), prior.count.map(Count::get))
                })
                .unwrap_or_default(),
            prior_weight: prior.and_then(|prior| prior.weight).unwrap_or(NonNegative::ONE),
            settings: job.settings.clone(),
        };
        manifest.check().map_err(Failure::bad_input)?;
        surprises(job, &manifest, &model).iter().for_each(|text| tell(warning(text)));
        Ok(Bundle { manifest, architecture: model.architecture, files })
    }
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

/// Where the job will do less than its file seems to say.
fn surprises(job: &JobFile, manifest: &Manifest, model: &Model) -> Vec<String> {
    let mut surprises = Vec::new();
    let is_cut = |prompt: &&str| model.tokenizer.encode(prompt).is_ok_and(|tokens| tokens.cut > 0);
    let cut: Vec<_> = manifest.prompts().into_iter().filter(is_cut).collect();
    if let Some(first) = cut.first() {
        let (room, start) = (model.architecture.text.max_position_embeddings - 2, first.chars().take(40));
        surprises.push(format!(
            "{} of the captions and prompts are cut at {room} tokens, such as \"{}...\"",
            cut.len(),
            String::from_iter(start)
        ));
    }
    let classes = manifest.class_pictures.len() as u32;
    if let Some(count) =
        job.prior.as_ref().and_then(|prior| prior.count).filter(|count| count.get() > classes)
    {
        surprises.push(format!(
            "[prior] asks for {} pictures, and its folder has {classes}; those are used",
            count.get()
        ));
    }
    let train = &manifest.settings.train;
    if train.learning_rate.last_step() == Some(manifest.steps())
        && train.steps.map(Count::get) != Some(manifest.steps())
    {
        surprises.push(format!(
            "the list of learning rates ends at step {}, and so does the job",
            manifest.steps()
        ));
    }
    surprises
}

impl Bundle {
    /// Uploads the manifest and those of its files that `wanted` picks. Returns the manifest's blob.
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
