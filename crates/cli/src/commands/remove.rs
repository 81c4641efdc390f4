//! `coord rm`.

use std::io::{self, IsTerminal};

use bytesize::ByteSize;
use console::Term;
use coord_coordinator::{JobFilter, Role};
use coord_proto::v1::{Job, JobRequest, ListJobsRequest, ListJobsResponse};
use coord_proto::{Connection, RETRY_PAUSE, counted, explain, printable};
use tonic::Code;

use super::inspect::{no_such_sweep, print_jobs};
use crate::arguments::Remove;
use crate::failure::Outcome;
use crate::terminal::{print_status, print_warnings};

pub async fn remove(Remove { jobs: named, dry_run, yes, filter, access }: Remove) -> Outcome {
    let connection = access.connect().await?;
    let jobs = if named.is_empty() {
        select(&connection, filter.into()).await?
    } else {
        find(&connection, &named).await?
    };
    if jobs.is_empty() {
        print_status("no job matches, so nothing is removed");
        return Ok(());
    }
    let asks = named.is_empty() && !yes && io::stdin().is_terminal();
    if dry_run || asks {
        print_jobs(&jobs);
    }
    if dry_run || asks && !is_confirmed(jobs.len())? {
        print_status("nothing was removed");
        return Ok(());
    }
    let (mut removed, mut freed, mut refusals) = (0, 0u64, Vec::new());
    for job in &jobs {
        let outcome = loop {
            match connection.jobs().remove(JobRequest { job: job.id.clone() }).await {
                // A long list can exceed a user's rate of calls.
                Err(status) if status.code() == Code::ResourceExhausted => {
                    tokio::time::sleep(RETRY_PAUSE).await
                }
                outcome => break outcome,
            }
        };
        match outcome {
            Ok(answer) => {
                print_status(format_args!("removed {} ({})", printable(&job.name), printable(&job.id)));
                (removed, freed) = (removed + 1, freed.saturating_add(answer.get_ref().freed_bytes));
            }
            Err(status) => refusals.push(status),
        }
    }
    if removed > 0 {
        print_status(format_args!(
            "freed {} on the coordinator by removing {}",
            ByteSize(freed),
            counted(removed, "job")
        ));
    }
    let last = refusals.pop();
    print_warnings(&Vec::from_iter(refusals.iter().map(explain)));
    last.map_or(Ok(()), |status| Err(status.into()))
}

/// Looks every name up first, so that a mistyped one removes nothing, and a repeated one no second job.
async fn find(connection: &Connection, named: &[String]) -> Outcome<Vec<Job>> {
    let mut jobs: Vec<Job> = Vec::new();
    for job in named.iter().cloned() {
        let job = connection.jobs().get_job(JobRequest { job }).await?.into_inner();
        jobs.extend(Some(job).filter(|job| jobs.iter().all(|other| other.id != job.id)));
    }
    Ok(jobs)
}

async fn select(connection: &Connection, mut filter: JobFilter) -> Outcome<Vec<Job>> {
    let ListJobsResponse { mut jobs, caller_name, caller_role } =
        connection.jobs().list_jobs(ListJobsRequest {}).await?.into_inner();
    if let Some(sweep) = filter.sweep.as_ref().filter(|&sweep| jobs.iter().all(|job| job.sweep != *sweep)) {
        return Err(no_such_sweep(sweep));
    }
    filter.owner = filter.owner.or((caller_role != Role::Admin.name()).then_some(caller_name));
    filter.apply(&mut jobs);
    let matching = jobs.len();
    jobs.retain(|job| job.state().has_ended() || !filter.states.is_empty());
    if jobs.len() < matching {
        print_status(format_args!("leaving out {}", counted(matching - jobs.len(), "unfinished job")));
    }
    Ok(jobs)
}

fn is_confirmed(count: usize) -> io::Result<bool> {
    Term::stderr()
        .write_str(&format!("Remove {}, with all results and checkpoints? [y/N] ", counted(count, "job")))?;
    let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}
