//! Retries calls while the coordinator is unreachable.

use std::cell::Cell;
use std::time::Instant;

use anyhow::anyhow;
use coord_proto::{RETRY_PATIENCE, RETRY_PAUSE, explain, is_transient};
use tonic::{Response, Status};

use crate::failure::Outcome;
use crate::terminal::{print_status, warning};

/// Retries transient errors for as long as a restart or an election may take. The limit applies to each
/// outage, since a stream can fail many times in one job.
#[derive(Default)]
pub struct RetryPolicy {
    lost_at: Cell<Option<Instant>>,
}

impl RetryPolicy {
    pub fn reset(&self) {
        self.lost_at.set(None);
    }

    /// Waits and returns `Ok` if the call should be made again.
    pub async fn wait_to_retry(&self, status: Status, job: &str, print_line: impl Fn(String)) -> Outcome {
        match self.lost_at.get() {
            _ if !is_transient(&status) => return Err(status.into()),
            None => {
                print_line(warning(&format!("{}; trying again", explain(&status))));
                self.lost_at.set(Some(Instant::now()));
            }
            Some(since) if since.elapsed() > RETRY_PATIENCE => {
                return Err(
                    anyhow!("{}. The job is not lost: see `coord status {job}`", explain(&status)).into()
                );
            }
            Some(_) => {}
        }
        tokio::time::sleep(RETRY_PAUSE).await;
        Ok(())
    }
}

/// Makes one call about `job` under that policy.
pub async fn with_retry<T>(job: &str, call: impl AsyncFn() -> Result<Response<T>, Status>) -> Outcome<T> {
    let retry = RetryPolicy::default();
    loop {
        match call().await {
            Ok(answer) => return Ok(answer.into_inner()),
            Err(status) => retry.wait_to_retry(status, job, print_status).await?,
        }
    }
}
