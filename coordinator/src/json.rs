//! The shapes of `--json` and report.json. Keys may be added; none is ever renamed or removed.

use coord_proto::v1::{
    Agent, Capability, Device, DevicePlan, Job, JobPlan, KernelCheck, ListRentalsResponse, LogLine,
    LossHistory, PrecisionCheck, RentChoice, RentOffer, RentPlan, Rental, ResultFile, SyncPlan, TokenInfo,
    Worker,
};
use serde_json::{Value, json};

/// The model with the lowest loss on the held-out images, and that loss.
pub fn best_model(job: &Job) -> Option<(&ResultFile, f64)> {
    job.files.iter().filter_map(|file| Some((file, file.validation_loss?))).min_by(|a, b| a.1.total_cmp(&b.1))
}

fn some(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

pub fn job(job: &Job) -> Value {
    json!({
        "id": job.id,
        "name": job.name,
        "owner": job.owner,
        "state": job.state().name(),
        "step": job.step,
        "reached_step": job.last_step(),
        "steps": job.steps,
        "reason": some(&job.reason),
        "recent_loss": job.loss,
        "seconds_per_step": Some(job.seconds_per_step).filter(|&seconds| seconds > 0.0),
        "submitted_at": job.submitted_at,
        "cost": job.cost,
        "rent_cost": job.rent_cost,
        "rent": job.rent.map(|rent| json!({"deadline_seconds": rent.deadline_seconds, "no_spot": rent.no_spot})),
        "sweep": some(&job.sweep),
        "stored_bytes": job.stored_bytes,
        "workers": job.workers.iter().map(worker).collect::<Value>(),
    })
}

pub fn job_with_files(status: &Job) -> Value {
    let mut value = job(status);
    value["files"] = status.files.iter().map(|file| file.path.as_str()).collect();
    let mut measured: Vec<_> = status.files.iter().filter(|file| file.validation_loss.is_some()).collect();
    measured.sort_by_key(|file| file.step);
    let untrained =
        status.untrained_validation_loss.map(|loss| json!({"step": 0, "loss": loss, "file": null}));
    let trained = measured
        .iter()
        .map(|file| json!({"step": file.step, "loss": file.validation_loss, "file": file.path}));
    value["validation"] = untrained.into_iter().chain(trained).collect();
    value["best"] = best_model(status).map(|(file, _)| file.path.as_str()).into();
    value
}

pub fn report(status: &Job, history: &LossHistory) -> Value {
    let mut value = job_with_files(status);
    let LossHistory { loss, learning_rate, gradient_norm } = history;
    for (key, steps) in [("loss", loss), ("learning_rate", learning_rate), ("gradient_norm", gradient_norm)] {
        // Converting through text keeps an fp32 number from being padded to seventeen digits.
        value[key] = steps.iter().map(|number| number.to_string().parse::<f64>().ok()).collect();
    }
    value
}

fn worker(worker: &Worker) -> Value {
    json!({
        "name": worker.name,
        "device": worker.device,
        "samples": worker.samples,
        "share": worker.share,
        "compute_seconds": worker.compute_seconds,
        "predicted_bytes": worker.predicted_bytes,
        "peak_bytes": worker.peak_bytes,
    })
}

pub fn agent(agent: &Agent) -> Value {
    let devices: Value = agent.devices.iter().map(device).collect();
    json!({"name": agent.name, "address": agent.address, "draining": agent.draining, "devices": devices,
        "site": some(&agent.site), "rented_for": some(&agent.rented_for),
         "bytes_per_second": agent.bytes_per_second, "round_trip_seconds": agent.round_trip_seconds})
}

pub fn device(device: &Device) -> Value {
    json!({
        "device": device.id,
        "model": device.model,
        "total_bytes": device.total_bytes,
        "usable_bytes": device.usable_bytes,
        "usable_host_bytes": Some(device.usable_host_bytes).filter(|&bytes| bytes > 0),
        "duty": device.duty,
        "price_per_hour": device.price_per_hour,
        "job": some(&device.job),
        "set_aside": some(&device.set_aside),
        "capability": device.capability.as_ref().map(capability),
    })
}

fn capability(capability: &Capability) -> Value {
    let precision = |check: &PrecisionCheck| {
        json!({
            "precision": check.precision().name(),
            "failure": some(&check.failure),
            "flops": check.flops,
            "fused_attention": check.fused_attention,
        })
    };
    let kernel = |check: &KernelCheck| {
        json!({
            "name": check.name,
            "precision": check.precision().name(),
            "failure": some(&check.failure),
            "speedup": check.speedup,
        })
    };
    json!({
        "runtime": capability.runtime,
        "runtime_bytes": capability.runtime_bytes,
        "collective": some(&capability.collective),
        "upload_bytes_per_second": capability.upload_bytes_per_second,
        "copies_overlap": capability.copies_overlap,
        "graphs": capability.graphs,
        "graphs_failure": some(&capability.graphs_failure),
        "kernels": capability.kernels.iter().map(kernel).collect::<Value>(),
        "kernels_failure": some(&capability.kernels_failure),
        "precisions": capability.precisions.iter().map(precision).collect::<Value>(),
    })
}

pub fn token(token: &TokenInfo) -> Value {
    json!({"id": token.id, "name": token.name, "role": token.role, "created_at": token.created_at})
}

pub fn log_line(line: &LogLine) -> Value {
    json!({"time": line.unix_millis as f64 / 1e3, "text": line.text, "warning": line.warning})
}

pub fn plan(plan: &JobPlan) -> Value {
    let device = |device: &DevicePlan| {
        json!({
            "name": device.agent,
            "device": device.device,
            "left_out": some(&device.left_out),
            "share": device.share,
            "precision": some(&device.precision),
            "micro_batch": device.micro_batch,
            "savers": device.savers,
            "predicted_bytes": device.predicted_bytes,
            "usable_bytes": device.usable_bytes,
            "predicted_host_bytes": Some(device.predicted_host_bytes).filter(|&bytes| bytes > 0),
            "usable_host_bytes": Some(device.usable_host_bytes).filter(|&bytes| bytes > 0),
        })
    };
    let mode = |mode: &SyncPlan| {
        json!({
            "sync": mode.sync,
            "workers": mode.workers,
            "sync_every": Some(mode.sync_every).filter(|&steps| steps > 0),
            "seconds_per_step": mode.seconds_per_step,
            "total_seconds": mode.total_seconds,
            "cost": mode.cost,
            "recommended": mode.recommended,
        })
    };
    let if_it_runs = |figure: f64| plan.obstacle.is_empty().then_some(figure);
    json!({
        "obstacle": some(&plan.obstacle),
        "seconds_per_step": if_it_runs(plan.seconds_per_step),
        "sync_seconds": if_it_runs(plan.sync_seconds),
        "total_seconds": if_it_runs(plan.total_seconds),
        "cost": if_it_runs(plan.cost),
        "rent": plan.rent.as_ref().map(rent_plan),
        "modes": plan.modes.iter().map(mode).collect::<Value>(),
        "devices": plan.devices.iter().map(device).collect::<Value>(),
    })
}

fn rent_offer(offer: &RentOffer) -> Value {
    json!({
        "provider": offer.provider,
        "description": offer.description,
        "gpu": offer.gpu,
        "gpus": offer.gpus,
        "memory_bytes": offer.memory_bytes,
        "price_per_hour": offer.price_per_hour,
        "spot": offer.spot,
    })
}

pub fn rent_plan(plan: &RentPlan) -> Value {
    let choice = |choice: &RentChoice| {
        json!({
            "offer": choice.offer.as_ref().map(rent_offer),
            "own_devices": choice.own_devices,
            "start_seconds": choice.start_seconds,
            "seconds_per_step": choice.seconds_per_step,
            "total_seconds": choice.total_seconds,
            "cost": choice.cost,
            "left_out": some(&choice.left_out),
            "chosen": choice.chosen,
        })
    };
    let choices: Value = plan.choices.iter().map(choice).collect();
    json!({"choices": choices, "reason": plan.reason, "refused": plan.refused, "warnings": plan.warnings})
}

pub fn rental(rental: &Rental) -> Value {
    json!({
        "name": rental.name,
        "job": rental.job,
        "owner": rental.owner,
        "offer": rental.offer.as_ref().map(rent_offer),
        "machine": some(&rental.machine),
        "state": rental.state,
        "reason": some(&rental.reason),
        "requested_at": rental.requested_at,
        "seconds": rental.seconds,
        "cost": rental.cost,
    })
}

pub fn rentals(list: &ListRentalsResponse) -> Value {
    json!({
        "rentals": list.rentals.iter().map(rental).collect::<Value>(),
        "price_per_hour": list.price_per_hour,
        "limit_per_hour": list.limit_per_hour,
        "obstacle": some(&list.obstacle),
        "warnings": list.warnings,
    })
}
