//! `coord submit`, `rerun` and `fetch`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use coord_coordinator::NEEDS_MAX_COST;
use coord_job::bundle::{Bundle, ScannedJobs};
use coord_model::Download;
use coord_proto::v1::{
    Job, JobRequest, ListAgentsRequest, ListJobsRequest, ListRentalsRequest, RentRequest, RerunRequest,
    RerunResponse, SubmitRequest,
};
use coord_proto::{Connection, counted, printable};

use super::inspect::no_such_sweep;
use super::plan::plan_on_cluster;
use crate::arguments::{Access, Delivery, Rerun, Submit};
use crate::failure::{Failure, Outcome};
use crate::follow::follow_all;
use crate::results::{Results, default_out, default_out_for_file, folder_name};
use crate::terminal::{print, print_status, print_warnings};
use crate::upload::{fetch_on_coordinator, upload};
use crate::{prepare, ranking};
use coord_platform::Interruptions;

pub async fn submit(
    Submit { job, mut changes, delivery: Delivery { out, detach, access }, renting }: Submit,
) -> Outcome {
    changes.set.extend(renting.max_cost.clone());
    let scanned = prepare::scan(prepare::read(&job, &changes.set)?)?;
    let out = out.unwrap_or_else(|| default_out_for_file(&job, scanned.jobs()));
    run_on_cluster(scanned, &out, access, detach, renting.request()).await
}

pub async fn rerun(
    Rerun { job, changes, delivery: Delivery { out, detach, access }, renting }: Rerun,
) -> Outcome {
    let connection = access.connect().await?;
    out.iter().filter(|_| !detach).try_for_each(|out| Results::open(out).map(drop))?;
    let set = changes.set.iter().chain(&renting.max_cost).map(ToString::to_string).collect();
    let RerunResponse { jobs, warnings } =
        connection.jobs().rerun(RerunRequest { job, set, rent: renting.request() }).await?.into_inner();
    print_warnings(&warnings);
    let name = jobs.first().map_or("", |job| if jobs.len() > 1 { &job.sweep } else { &job.name });
    let out = out.unwrap_or_else(|| default_out(name));
    deliver(&connection, jobs, &out, detach).await
}

#[tracing::instrument(name = "submit", skip_all)]
pub async fn run_on_cluster(
    scanned: ScannedJobs,
    out: &Path,
    access: Access,
    detach: bool,
    rent: Option<RentRequest>,
) -> Outcome {
    let connection = access.connect().await?;
    // This call reports a wrong token before a model is downloaded.
    connection.fleet().list_agents(ListAgentsRequest {}).await?;
    let mut bundles = prepare::build(scanned.clone(), Download::Headers).await?;
    if !detach {
        Results::open(out)?;
    }
    if rent.is_some() {
        check_renting(&connection, &bundles, rent).await?;
    }
    if !fetch_on_coordinator(&bundles, &connection).await? && !bundles.iter().all(Bundle::has_whole_model) {
        bundles = prepare::download_model(scanned).await?;
    }
    deliver(&connection, send(&connection, &bundles, rent).await?, out, detach).await
}

/// The coordinator checks each job too, but only after its upload, and when the sweep's earlier jobs are already spending.
async fn check_renting(connection: &Connection, bundles: &[Bundle], rent: Option<RentRequest>) -> Outcome {
    let spending = connection.rentals().list_rentals(ListRentalsRequest { all: false }).await?.into_inner();
    let (mut total, mut price, mut waiting) = (0.0, spending.price_per_hour, 0);
    for bundle in bundles {
        let max_cost =
            bundle.manifest.settings.cluster.max_cost.ok_or(Failure::bad_input(anyhow!(NEEDS_MAX_COST)))?;
        let plan = plan_on_cluster(connection, bundle, rent).await?.rent.unwrap_or_default();
        print_warnings(&plan.warnings);
        if plan.refused {
            return Err(Failure::bad_input(anyhow!(
                "{} was not submitted: {}",
                bundle.manifest.name,
                plan.reason
            )));
        }
        print_status(format_args!("{}: {}", bundle.manifest.name, printable(&plan.reason)));
        total += max_cost.get();
        for offer in plan.choices.into_iter().filter(|choice| choice.chosen).filter_map(|choice| choice.offer)
        {
            price += offer.price_per_hour;
            waiting += usize::from(price > spending.limit_per_hour);
        }
    }
    if waiting > 0 {
        let (jobs, limit) = (counted(waiting, "job"), spending.limit_per_hour);
        print_warnings(&[format!(
            "{jobs} must wait or take a cheaper machine, and may miss a deadline: all rentals may cost only ${limit:.2} an hour"
        )]);
    }
    if bundles.len() > 1 {
        print_status(format_args!("`max_cost` is for each job, so the sweep may cost up to ${total:.2}"));
    }
    Ok(())
}

async fn deliver(connection: &Connection, jobs: Vec<Job>, out: &Path, detach: bool) -> Outcome {
    if detach {
        jobs.iter().for_each(|job| print(&job.id));
        return Ok(());
    }
    let mut interruptions = Interruptions::listen()?;
    jobs.iter().for_each(|job| {
        print_status(format_args!("submitted {} as job {}", printable(&job.name), printable(&job.id)))
    });
    tokio::select! {
        outcome = follow_all(connection, jobs, out) => outcome,
        () = interruptions.next() => {
            print_status("detached, which does not stop the job. See `coord jobs`, and later `coord fetch JOB`");
            Ok(())
        }
    }
}

pub async fn send(
    connection: &Connection,
    bundles: &[Bundle],
    rent: Option<RentRequest>,
) -> Outcome<Vec<Job>> {
    let mut manifests = Vec::new();
    for bundle in bundles {
        manifests.push(upload(bundle, connection, |_| true).await?);
    }
    let mut jobs = Vec::new();
    for (manifest, bundle) in manifests.into_iter().zip(bundles) {
        let (inputs, sweep) = (bundle.inputs.clone(), bundle.sweep.iter().map(ToString::to_string).collect());
        let request = SubmitRequest { manifest: Some(manifest.into()), inputs, sweep, rent };
        jobs.push(connection.jobs().submit(request).await?.into_inner());
    }
    Ok(jobs)
}

pub async fn fetch(job: String, out: Option<PathBuf>, access: Access) -> Outcome {
    let connection = access.connect().await?;
    let job = connection.jobs().get_job(JobRequest { job }).await?.into_inner();
    fetch_into(&out.unwrap_or_else(|| default_out(&job.name)), &connection, &job).await
}

/// Fetches the newest job of each name in a sweep, and ranks them.
pub async fn fetch_sweep(sweep: String, out: Option<PathBuf>, access: Access) -> Outcome {
    let (connection, out) = (access.connect().await?, out.unwrap_or_else(|| default_out(&sweep)));
    let listed = connection.jobs().list_jobs(ListJobsRequest {}).await?.into_inner();
    let mut members =
        Vec::from_iter(listed.jobs.into_iter().filter(|job| !sweep.is_empty() && job.sweep == sweep));
    let has_own = members.iter().any(|job| job.owner == listed.caller_name);
    members.retain(|job| !has_own || job.owner == listed.caller_name);
    members.sort_by_key(|job| job.submitted_at);
    let ids = BTreeMap::from_iter(members.into_iter().map(|job| (job.name, job.id)));
    if ids.is_empty() {
        return Err(no_such_sweep(&sweep));
    }
    let mut fetched = Vec::new();
    for job in ids.into_values() {
        let job = connection.jobs().get_job(JobRequest { job }).await?.into_inner();
        let folder = out.join(folder_name(&job.name));
        fetch_into(&folder, &connection, &job).await?;
        fetched.push((job, folder));
    }
    ranking::show(&connection, fetched, &out).await
}

async fn fetch_into(folder: &Path, connection: &Connection, job: &Job) -> Outcome {
    let mut results = Results::open(folder)?;
    results.fetch_files(connection, job).await?;
    results.write_report(connection, job).await?;
    let (files, folder, state) = (job.files.len(), results.folder.display(), job.state().name());
    print_status(format_args!(
        "fetched report.json and {files} more into {folder} ({state}, step {}/{})",
        job.step, job.steps
    ));
    Ok(())
}
