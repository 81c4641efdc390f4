//! Compares a job's time under each sync mode, and recommends one.

use coord_job::settings::SyncMode;
use coord_proto::v1::SyncPlan;

use super::{Demand, Offer, place};

/// A lossier mode is recommended only if it takes at most this fraction of a more exact mode's time.
const MAX_TIME_RATIO: f64 = 0.8;
/// It must also save this many seconds, since a shorter wait is not worth a different result.
const MIN_SAVED_SECONDS: f64 = 300.0;

pub(super) fn compare(demand: &Demand, devices: &[&Offer]) -> Vec<SyncPlan> {
    let plan = |sync: SyncMode| {
        let placement = place(&demand.with_sync(sync), devices, devices.len()).ok()?;
        let (estimate, workers) = (placement.estimate, placement.assignments.len() as u32);
        Some(SyncPlan {
            sync: sync.name().into(),
            workers,
            sync_every: estimate.interval,
            seconds_per_step: estimate.seconds_per_step,
            total_seconds: estimate.total_seconds,
            cost: estimate.cost,
            recommended: false,
        })
    };
    let mut plans: Vec<_> =
        [SyncMode::Exact, SyncMode::Compressed, SyncMode::Local].into_iter().filter_map(plan).collect();
    let is_clearly_faster = |best: &SyncPlan, other: &SyncPlan| {
        let is_faithful = other.sync_every == 0 || other.workers as usize <= demand.max_local_workers;
        let limit = (MAX_TIME_RATIO * best.total_seconds).min(best.total_seconds - MIN_SAVED_SECONDS);
        is_faithful && other.total_seconds <= limit
    };
    if let Some(best) =
        plans.iter_mut().reduce(|best, other| if is_clearly_faster(best, other) { other } else { best })
    {
        best.recommended = true;
    }
    plans
}
