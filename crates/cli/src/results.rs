//! Downloads a job's files and writes its report.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use coord_blobs::{Blob, Remote, write_atomically};
use coord_job::JobFile;
use coord_proto::Connection;
use coord_proto::v1::{Job, JobRequest, JobSettings};

use crate::earlier_results::{self, REPORT, is_made_by};
use crate::failure::{Failure, Outcome};
use crate::retry::with_retry;
use crate::settings_file::{self, SETTINGS_FILE};
use crate::tensorboard;
use crate::terminal::print_status;
use coord_coordinator::json;

/// The results folder of a job when `--out` is not given.
pub fn default_out(name: &str) -> PathBuf {
    Path::new("out").join(folder_name(name))
}

/// A name from another machine must not lead out of its parent folder.
pub fn folder_name(name: &str) -> String {
    name.replace(['/', '\\', ':'], "_").trim_start_matches('.').into()
}

/// Refuses a job's name, or a path that is made of it, if this system has no such files. Writing to `nul` would lose the model.
pub fn check_name(name: &str) -> Outcome {
    coord_platform::System::THIS.allows_path(name).then_some(()).ok_or_else(|| {
        Failure::bad_input(anyhow!(
            "Windows allows no file named `{name}`; give the job another `name`, or download a finished job's files in the browser"
        ))
    })
}

/// The same as [`default_out`], for the job.toml at `path`.
pub fn default_out_for_file(path: &Path, jobs: &[JobFile]) -> PathBuf {
    let by_file_name = Path::new("out").join(path.file_stem().unwrap_or_default());
    let by_sweep_name = jobs.first().and_then(|job| Some(default_out(job.sweep.as_ref()?.as_str())));
    // Releases up to 15ebad3 ran a sweep in the folder of the file's name, where its checkpoints still are.
    let has_begun_there = by_file_name.join(".coord").is_dir()
        && jobs.iter().any(|job| by_file_name.join(job.name.as_str()).is_dir());
    match (jobs, by_sweep_name) {
        ([only], _) => default_out(only.name.as_str()),
        (_, Some(folder)) if !has_begun_there => folder,
        _ => by_file_name,
    }
}

/// If a command has several jobs, each gets its own folder within `out`.
pub fn folder_within(out: &Path, job: &Job, jobs: usize) -> PathBuf {
    if jobs > 1 { out.join(folder_name(&job.name)) } else { out.to_owned() }
}

/// The name of the file or folder that holds the model of `step`.
pub fn model_at(job: &Job, step: u32) -> Option<&str> {
    let files = job.files.iter().filter(|file| file.step == step && !file.path.ends_with(".png"));
    files.filter_map(|file| file.path.split('/').next()).next_back()
}

pub async fn get_settings(connection: &Connection, job: &Job) -> Outcome<JobSettings> {
    with_retry(&job.id, async || connection.jobs().get_settings(JobRequest { job: job.id.clone() }).await)
        .await
}

/// The results folder of one job. Its files are written atomically, and never over another result.
pub struct Results {
    pub folder: PathBuf,
    fetched: HashSet<(String, Blob)>,
    has_written: bool,
    /// Where an earlier run's files have been moved.
    earlier: Option<PathBuf>,
}

impl Results {
    /// Fails now, not after hours of training, if the folder cannot be written to.
    pub fn open(folder: &Path) -> Outcome<Self> {
        fs::create_dir_all(folder)
            .and_then(|()| tempfile::tempfile_in(folder))
            .with_context(|| {
                format!("cannot write results to {}; choose another folder with --out", folder.display())
            })
            .map_err(Failure::bad_input)?;
        Ok(Self { folder: folder.to_owned(), fetched: HashSet::new(), has_written: false, earlier: None })
    }

    /// Clears the folder only when the job first has something to write, so that the earlier result stays in
    /// place while the job waits.
    async fn prepare_to_write(&mut self, connection: &Connection, job: &Job) -> Outcome {
        if std::mem::replace(&mut self.has_written, true) {
            return Ok(());
        }
        let settings = settings_file::with_checksum(&get_settings(connection, job).await?.toml);
        self.move_away(&earlier_results::find(job, &self.folder))?;
        // The images of `coord sample` carry their own settings.
        if job.steps == 0 {
            return Ok(());
        }
        let path = self.folder.join(SETTINGS_FILE);
        if path.exists() && !settings_file::is_unedited(&self.folder) {
            self.move_away(&[SETTINGS_FILE.into()])?;
        }
        Ok(write_atomically(&path, settings.as_bytes())?)
    }

    fn move_away(&mut self, files: &[String]) -> Outcome {
        if !files.is_empty() {
            let last_used = self.earlier.take();
            let target = earlier_results::move_away(&self.folder, files, last_used.clone())?;
            if last_used.as_ref() != Some(&target) {
                print_status(format_args!("moved earlier result files to {}", target.display()));
            }
            self.earlier = Some(target);
        }
        Ok(())
    }

    /// Downloads the job's files that are not here yet.
    pub async fn fetch_files(&mut self, connection: &Connection, job: &Job) -> Outcome {
        for file in &job.files {
            let blob = Blob::from_wire(file.blob.as_ref())?;
            if !coord_job::is_result_path(&file.path) {
                return Err(
                    anyhow!("the coordinator offers a file with a forbidden name: {:?}", file.path).into()
                );
            }
            check_name(&file.path)?;
            self.prepare_to_write(connection, job).await?;
            let path = self.folder.join(&file.path);
            if self.fetched.insert((file.path.clone(), blob))
                && !Blob::of_file(&path).is_ok_and(|here| here == blob)
            {
                if path.exists() && !is_made_by(job, &path) {
                    self.move_away(std::slice::from_ref(&file.path))?;
                }
                let parent = path.parent().unwrap_or(&self.folder);
                fs::create_dir_all(parent).with_context(|| format!("cannot make {}", parent.display()))?;
                Remote(connection.clone()).download(&blob, &path, &|_, _| ()).await?;
            }
        }
        Ok(())
    }

    pub async fn write_report(&mut self, connection: &Connection, job: &Job) -> Outcome {
        let get_loss = async || connection.jobs().get_loss(JobRequest { job: job.id.clone() }).await;
        let mut history = with_retry(&job.id, get_loss).await?;
        for steps in [&mut history.loss, &mut history.learning_rate, &mut history.gradient_norm] {
            steps.truncate(job.last_step() as usize);
        }
        self.prepare_to_write(connection, job).await?;
        tensorboard::write(&self.folder, job, &history).context("cannot write the TensorBoard events")?;
        let report = format!("{:#}\n", json::report(job, &history));
        Ok(write_atomically(&self.folder.join(REPORT), report.as_bytes())?)
    }
}
