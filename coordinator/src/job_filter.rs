//! Chooses among jobs, for `coord jobs`, `coord rm` and the dashboard.

use std::time::Duration;

use coord_proto::v1::{Job, JobState};

/// A job must meet every condition that is set.
#[derive(Default, PartialEq)]
pub struct JobFilter {
    pub states: Vec<JobState>,
    pub owner: Option<String>,
    /// A part of the name, in any case, or the start of the id.
    pub name: Option<String>,
    pub sweep: Option<String>,
    /// This and `newer_than` count from the submission.
    pub older_than: Option<Duration>,
    pub newer_than: Option<Duration>,
}

impl JobFilter {
    pub fn apply(&self, jobs: &mut Vec<Job>) {
        let now = crate::unix_time();
        jobs.retain(|job| self.matches(job, now));
    }

    fn matches(&self, job: &Job, now: Duration) -> bool {
        let age = now.saturating_sub(Duration::from_secs(job.submitted_at));
        (self.states.is_empty() || self.states.contains(&job.state()))
            && self.owner.as_ref().is_none_or(|owner| *owner == job.owner)
            && self.name.as_ref().is_none_or(|part| {
                job.name.to_lowercase().contains(&part.to_lowercase()) || job.id.starts_with(part)
            })
            && self.sweep.as_ref().is_none_or(|sweep| !sweep.is_empty() && *sweep == job.sweep)
            && self.older_than.is_none_or(|least| age >= least)
            && self.newer_than.is_none_or(|most| age < most)
    }
}
