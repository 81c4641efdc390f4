//! `coord jobs`, `agents`, `status` and `logs`.

use coord_coordinator::{JobFilter, json};
use coord_proto::v1::{
    Agent, Device, Job, JobRequest, JobState, ListAgentsRequest, ListJobsRequest, LogLine, LogsRequest,
};

use crate::arguments::{Filter, Listing};
use crate::failure::{Failure, Outcome};
use crate::progress::summary;
use crate::retry::RetryPolicy;
use crate::terminal::{print, print_json, print_status, print_table, size, timestamp};

/// A running job's progress, or the reason for any other state.
fn details(job: &Job) -> String {
    if job.state() == JobState::Running { summary(job) } else { job.reason.clone() }
}

impl From<Filter> for JobFilter {
    fn from(Filter { state: states, name, owner, sweep, older_than, newer_than }: Filter) -> Self {
        Self { states, owner, name, sweep, older_than, newer_than }
    }
}

pub async fn jobs(filter: Filter, listing: Listing) -> Outcome {
    let mut jobs =
        listing.access.connect().await?.jobs().list_jobs(ListJobsRequest {}).await?.into_inner().jobs;
    JobFilter::from(filter).apply(&mut jobs);
    if listing.json {
        print_json(&jobs.iter().map(json::job).collect());
    } else {
        print_jobs(&jobs);
    }
    Ok(())
}

pub fn no_such_sweep(name: &str) -> Failure {
    Failure::bad_input(anyhow::anyhow!(
        "there is no sweep `{name}`; its name is the start of its jobs' names in `coord jobs`"
    ))
}

pub fn print_jobs(jobs: &[Job]) {
    let row = |job: &Job| {
        [
            job.id.clone(),
            job.name.clone(),
            job.owner.clone(),
            job.state().name().into(),
            if job.steps > 0 { format!("{}/{}", job.step, job.steps) } else { "samples".into() },
            format!("{:.16}", timestamp(job.submitted_at)).replace('T', " "),
            job.loss.map_or("-".into(), |loss| format!("{loss:.4}")),
            if job.cost > 0.0 { format!("{:.2}", job.cost) } else { "-".into() },
            size(job.stored_bytes),
            details(job),
        ]
    };
    print_table(
        ["ID", "NAME", "OWNER", "STATE", "STEP", "SUBMITTED (UTC)", "LOSS", "COST", "DISK", ""],
        jobs.iter().map(row),
    );
    let stored = jobs.iter().map(|job| job.stored_bytes).fold(0, u64::saturating_add);
    if jobs.len() > 1 && stored > 0 {
        print_status(format_args!("{} jobs, with {} of results and checkpoints", jobs.len(), size(stored)));
    }
}

pub async fn agents(listing: Listing) -> Outcome {
    let agents =
        listing.access.connect().await?.fleet().list_agents(ListAgentsRequest {}).await?.into_inner().agents;
    if listing.json {
        print_json(&agents.iter().map(json::agent).collect());
        return Ok(());
    }
    let row = |agent: &Agent, device: &Device| {
        let working = device.capability.iter().flat_map(|capability| capability.working());
        [
            agent.name.clone(),
            device.id.clone(),
            device.model.clone(),
            format!("{} of {}", size(device.usable_bytes), size(device.total_bytes)),
            working.map(|check| check.precision().name()).collect::<Vec<_>>().join(" "),
            device_status(agent, device),
        ]
    };
    let rows = agents.iter().flat_map(|agent| agent.devices.iter().map(|device| row(agent, device)));
    print_table(["AGENT", "DEVICE", "MODEL", "USABLE MEMORY", "PRECISIONS", "JOB"], rows);
    Ok(())
}

fn device_status(agent: &Agent, device: &Device) -> String {
    match (device.job.as_str(), agent.draining) {
        ("", _) if !device.set_aside.is_empty() => format!("quarantined {}", device.set_aside),
        ("", true) => "drained".into(),
        ("", false) => "idle".into(),
        (job, true) => format!("{job} (draining)"),
        (job, false) => job.into(),
    }
}

pub async fn status(job: String, listing: Listing) -> Outcome {
    let job = listing.access.connect().await?.jobs().get_job(JobRequest { job }).await?.into_inner();
    if listing.json {
        print_json(&json::job_with_files(&job));
        return Ok(());
    }
    print(format_args!("{} ({}): {}, step {}/{}", job.name, job.id, job.state().name(), job.step, job.steps));
    let cost = if job.cost > 0.0 { format!("cost so far: {:.2}", job.cost) } else { String::new() };
    let gone = match job.last_step() {
        reached if reached > job.step => format!("it had reached step {reached}, which no checkpoint holds"),
        _ => String::new(),
    };
    [details(&job), gone, cost].iter().filter(|line| !line.is_empty()).for_each(print);
    if !job.workers.is_empty() {
        print("");
        let rows = job.workers.into_iter().map(|worker| {
            let (share, samples) = (worker.share.to_string(), worker.samples.to_string());
            [
                worker.name,
                worker.device,
                share,
                samples,
                size(worker.predicted_bytes),
                size(worker.peak_bytes),
            ]
        });
        print_table(["AGENT", "DEVICE", "SHARE", "SAMPLES", "PREDICTED", "PEAK"], rows);
    }
    if !job.files.is_empty() {
        print("");
        print_table(
            ["FILE", "SIZE"],
            job.files.into_iter().map(|file| [file.path, size(file.blob.map_or(0, |blob| blob.size))]),
        );
    }
    Ok(())
}

/// Prints a job's log. With `--json`, each line is one object.
pub async fn logs(job: String, follow: bool, listing: Listing) -> Outcome {
    let (connection, retry) = (listing.access.connect().await?, RetryPolicy::default());
    // Retries use the id, since the name could come to mean a newer job.
    let id = connection.jobs().get_job(JobRequest { job }).await?.into_inner().id;
    let mut first_line = 0;
    loop {
        let read = async {
            let request = LogsRequest { job: id.clone(), follow, first_line };
            let mut lines = connection.jobs().get_logs(request).await?.into_inner();
            retry.reset();
            while let Some(line) = lines.message().await? {
                first_line += 1;
                print(if listing.json { json::log_line(&line).to_string() } else { log_text(&line) });
            }
            Ok(())
        };
        let Err(status) = read.await else { return Ok(()) };
        retry.wait_to_retry(status, &id, print_status).await?;
    }
}

fn log_text(line: &LogLine) -> String {
    let kind = if line.warning && !line.is_last { "warning: " } else { "" };
    format!("{} {kind}{}", timestamp(line.unix_millis / 1000), line.text)
}
