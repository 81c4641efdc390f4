//! `coord submit` and `fetch`.

use std::path::{Path, PathBuf};

use coord_job::bundle::{Bundle, ScannedJobs};
use coord_model::Download;
use coord_proto::v1::{Job, JobRequest, ListAgentsRequest, SubmitRequest};
use coord_proto::{Connection, printable};

use crate::arguments::{Access, Submit};
use crate::failure::Outcome;
use crate::follow::follow_all;
use crate::prepare;
use crate::results::{Results, default_out, default_out_for_file};
use crate::terminal::{print, print_status};
use crate::upload::{fetch_on_coordinator, upload};
use coord_platform::Interruptions;

pub async fn submit(arguments: Submit) -> Outcome {
    let scanned = prepare::scan(prepare::read(&arguments.job)?)?;
    let out = arguments.out.unwrap_or_else(|| default_out_for_file(&arguments.job, scanned.jobs()));
    run_on_cluster(scanned, &out, arguments.access, arguments.detach).await
}

#[tracing::instrument(name = "submit", skip_all)]
pub async fn run_on_cluster(scanned: ScannedJobs, out: &Path, access: Access, detach: bool) -> Outcome {
    let connection = access.connect().await?;
    // This call reports a wrong token before a model is downloaded.
    connection.fleet().list_agents(ListAgentsRequest {}).await?;
    let mut bundles = prepare::build(scanned.clone(), Download::Headers).await?;
    if !detach {
        Results::open(out)?;
    }
    if !fetch_on_coordinator(&bundles, &connection).await? && !bundles.iter().all(Bundle::has_whole_model) {
        bundles = prepare::download_model(scanned).await?;
    }
    let jobs = send(&connection, &bundles).await?;
    if detach {
        jobs.iter().for_each(|job| print(&job.id));
        return Ok(());
    }
    let mut interruptions = Interruptions::listen()?;
    jobs.iter().for_each(|job| {
        print_status(format_args!("submitted {} as job {}", printable(&job.name), printable(&job.id)))
    });
    tokio::select! {
        outcome = follow_all(&connection, jobs, out) => outcome,
        () = interruptions.next() => {
            print_status("detached, which does not stop the job. See `coord jobs`, and later `coord fetch JOB`");
            Ok(())
        }
    }
}

pub async fn send(connection: &Connection, bundles: &[Bundle]) -> Outcome<Vec<Job>> {
    let mut manifests = Vec::new();
    for bundle in bundles {
        manifests.push(upload(bundle, connection, |_| true).await?);
    }
    let mut jobs = Vec::new();
    for manifest in manifests {
        jobs.push(
            connection.jobs().submit(SubmitRequest { manifest: Some(manifest.into()) }).await?.into_inner(),
        );
    }
    Ok(jobs)
}

pub async fn fetch(job: String, out: Option<PathBuf>, access: Access) -> Outcome {
    let connection = access.connect().await?;
    let job = connection.jobs().get_job(JobRequest { job }).await?.into_inner();
    let mut results = Results::open(&out.unwrap_or_else(|| default_out(&job.name)))?;
    results.fetch_files(&connection, &job).await?;
    results.write_report(&connection, &job).await?;
    let (files, folder, state) = (job.files.len(), results.folder.display(), job.state().name());
    print_status(format_args!(
        "fetched report.json and {files} more into {folder} ({state}, step {}/{})",
        job.step, job.steps
    ));
    Ok(())
}
