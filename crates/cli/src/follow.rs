//! Shows a job until it ends, and fetches its files as they are made.

use std::path::Path;

use anyhow::anyhow;
use coord_coordinator::json::best_model;
use coord_proto::v1::{Job, JobRequest, JobState, LogsRequest};
use coord_proto::{Connection, printable};
use tokio::sync::watch;
use tonic::Status;

use crate::failure::Outcome;
use crate::progress::JobBar;
use crate::ranking;
use crate::results::{Results, folder_within, model_at};
use crate::retry::RetryPolicy;
use crate::terminal::{print_status, warning};

/// Follows the jobs in turn, and fails if any did not succeed.
pub async fn follow_all(connection: &Connection, jobs: Vec<Job>, out: &Path) -> Outcome {
    let count = jobs.len();
    let (mut failures, mut measured, mut ended) = (Vec::new(), Vec::new(), Vec::new());
    for job in jobs {
        let mut results = Results::open(&folder_within(out, &job, count))?;
        let job = follow(connection, job, &mut results).await?;
        let name = printable(&job.name);
        match job.state() {
            JobState::Succeeded => {
                print_status(format_args!(
                    "{name} succeeded: {}",
                    results.folder.join(printable(model_at(&job, job.steps).unwrap_or("samples"))).display()
                ));
                measured.extend(
                    best_model(&job).map(|(best, loss)| (results.folder.join(printable(&best.path)), loss)),
                );
            }
            JobState::Cancelled => failures.push(format!("{name} was cancelled at step {}", job.last_step())),
            _ => failures.push(format!(
                "{name} failed at step {}: {}",
                job.last_step(),
                printable(&job.reason)
            )),
        }
        ended.push((job, results.folder));
    }
    if count > 1 && ended.iter().all(|(job, _)| !job.sweep.is_empty()) {
        ranking::show(connection, ended, out).await?;
    }
    if let Some((path, loss)) = measured.iter().min_by(|a, b| a.1.total_cmp(&b.1)) {
        let among = if count > 1 { format!(" of the {} jobs", measured.len()) } else { String::new() };
        print_status(format_args!(
            "the lowest held-out loss{among}, {loss:.5}, is that of {}",
            path.display()
        ));
    }
    if failures.is_empty() { Ok(()) } else { Err(anyhow!(failures.join("\n")).into()) }
}

async fn follow(connection: &Connection, job: Job, results: &mut Results) -> Outcome<Job> {
    let (latest, mut changes) = watch::channel(job);
    let fetch = async {
        loop {
            let job = changes.borrow_and_update().clone();
            results.fetch_files(connection, &job).await?;
            if job.state().has_ended() {
                results.write_report(connection, &job).await?;
                return Outcome::Ok(job);
            }
            changes.changed().await?;
        }
    };
    Ok(tokio::try_join!(show(connection, &latest), fetch)?.1)
}

async fn show(connection: &Connection, latest: &watch::Sender<Job>) -> Outcome {
    let id = latest.borrow().id.clone();
    let mut bar = JobBar::new(&latest.borrow());
    let print_line = bar.printer();
    // This skips the lines that an earlier `coord run` of the same job has shown.
    let mut first_line = latest.borrow().log_lines;
    let retry = RetryPolicy::default();
    loop {
        let statuses = async {
            let mut stream = connection.jobs().watch_job(JobRequest { job: id.clone() }).await?.into_inner();
            while let Some(job) = stream.message().await? {
                retry.reset();
                bar.show(&job);
                latest.send_replace(job);
            }
            Ok::<_, Status>(())
        };
        let lines = async {
            let mut stream = connection
                .jobs()
                .get_logs(LogsRequest { job: id.clone(), follow: true, first_line })
                .await?
                .into_inner();
            while let Some(line) = stream.message().await? {
                first_line += 1;
                // The caller prints the closing line, together with the exit status.
                if !line.is_last {
                    print_line(if line.warning { warning(&line.text) } else { printable(&line.text) });
                }
            }
            Ok(())
        };
        let status = match tokio::try_join!(statuses, lines) {
            Ok(_) if latest.borrow().state().has_ended() => return Ok(()),
            Ok(_) => Status::unavailable("the coordinator has stopped"),
            Err(status) => status,
        };
        retry.wait_to_retry(status, &id, &print_line).await?;
    }
}
