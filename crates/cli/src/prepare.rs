//! Builds a job's manifests with `coord_job::bundle`, and shows the progress and the warnings.

use std::path::Path;

use coord_job::bundle::{Bundle, ScannedJobs};
use coord_job::{JobFile, Override};
use coord_model::Download;

use crate::failure::{Failure, Outcome};
use crate::terminal::{print_status, print_warnings};
use crate::{earlier_results, progress, results};

pub fn read(path: &Path, overrides: &[Override]) -> Outcome<Vec<JobFile>> {
    let mut jobs = JobFile::read(path, overrides).map_err(Failure::bad_input)?;
    jobs.iter().try_for_each(|job| results::check_name(job.name.as_str()))?;
    // A job that starts from its own earlier result moves that file, and must find it again to resume.
    for start in jobs.iter_mut().filter_map(|job| job.model.start.as_mut()) {
        if let Some(moved) = earlier_results::moved_to(start) {
            print_status(format_args!("`start` has been moved, so {} is used", moved.display()));
            *start = moved;
        }
    }
    Ok(jobs)
}

pub fn scan(jobs: Vec<JobFile>) -> Outcome<ScannedJobs> {
    let mut warnings = Vec::new();
    let scanned = ScannedJobs::scan(jobs, &progress::counts("reading images"), &mut warnings);
    print_warnings(&warnings);
    scanned.map_err(Failure::bad_input)
}

pub async fn build(scanned: ScannedJobs, download: Download) -> Outcome<Vec<Bundle>> {
    build_with(scanned, download, print_warnings).await
}

/// Builds the jobs a second time, with the whole model and without repeating their warnings.
pub async fn download_model(scanned: ScannedJobs) -> Outcome<Vec<Bundle>> {
    build_with(scanned, Download::Everything, |_| ()).await
}

async fn build_with(scanned: ScannedJobs, download: Download, show: fn(&[String])) -> Outcome<Vec<Bundle>> {
    let build = move || {
        let (digests, mut warnings) = (coord_platform::data_dir("digests"), Vec::new());
        let bundles = scanned.build(&digests, download, &mut progress::downloads(), &mut warnings);
        show(&warnings);
        bundles.map_err(|error| if error.is_bad_input() { Failure::bad_input(error) } else { error.into() })
    };
    tokio::task::spawn_blocking(build).await?
}
