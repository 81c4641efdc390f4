//! Runs the scheduler whenever the queue or the fleet has changed, and applies its decisions.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use crate::cluster::Cluster;
use crate::lock;
use crate::queue::{Allocation, DeviceRequest};
use crate::scheduler::{Assignment, Decision, schedule};

pub async fn run(cluster: Arc<Cluster>) -> Infallible {
    loop {
        cluster.queue.changed().await;
        let (cluster, started) = (cluster.clone(), Instant::now());
        let _ = tokio::task::spawn_blocking(move || pass(&cluster)).await;
        // Sleeping as long as the pass took limits scheduling to half a core.
        tokio::time::sleep(started.elapsed()).await;
    }
}

fn pass(cluster: &Cluster) {
    let started = Instant::now();
    let (waiting, running): (Vec<_>, Vec<_>) =
        cluster.queue.open_requests().into_iter().partition(|request| request.team.is_empty());
    let devices = cluster.fleet.devices();
    let schedule = schedule(
        &Vec::from_iter(waiting.iter().map(|request| &request.demand)),
        &Vec::from_iter(running.iter().map(|request| (&request.demand, &request.team))),
        &devices,
    );
    waiting
        .iter()
        .zip(schedule.decisions)
        .for_each(|(request, decision)| apply_decision(cluster, request, decision));
    for (request, assignments) in
        running.iter().zip(schedule.additions).filter(|(_, assignments)| !assignments.is_empty())
    {
        allocate(cluster, request, assignments, Vec::new());
    }
    if schedule.is_partial {
        cluster.queue.wake();
    }
    let (jobs, devices, seconds) = (waiting.len(), devices.len(), started.elapsed().as_secs_f64());
    tracing::debug!(jobs, devices, seconds, "a scheduling pass");
}

fn apply_decision(cluster: &Cluster, request: &Arc<DeviceRequest>, decision: Decision) {
    let show_waiting =
        |reason| request.job.set_reason(&lock(&request.job.rent_status).clone().unwrap_or(reason));
    match decision {
        Decision::Start(placement) => allocate(cluster, request, placement.assignments, placement.left_out),
        Decision::Preempt(devices) => {
            let reason =
                format!("job {} has a higher priority, or its owner has fewer devices", request.job.id);
            devices.iter().for_each(|device| cluster.fleet.evict(device, &reason));
            request.job.set_reason("waiting for other jobs to make room");
        }
        Decision::Unschedulable(reason) if !request.waits_for_new_devices => {
            cluster.queue.answer(request, || Some(Err(reason)));
        }
        Decision::Unschedulable(reason) => show_waiting(reason.to_string()),
        Decision::Wait(reason) => show_waiting(reason.to_string()),
    }
}

fn allocate(
    cluster: &Cluster,
    request: &Arc<DeviceRequest>,
    assignments: Vec<Assignment>,
    left_out: Vec<(String, String)>,
) {
    let lease = |assignment: Assignment| {
        cluster.fleet.lease(&assignment.device.key, &request.holder).map(|lease| (assignment, lease))
    };
    let lease_all = || {
        Some(Ok(Allocation {
            assignments: assignments.into_iter().map(lease).collect::<Option<_>>()?,
            left_out,
        }))
    };
    cluster.queue.answer(request, lease_all);
}
