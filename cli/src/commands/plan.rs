//! `coord plan`.

use coord_agent::{DeviceOptions, ReadyDevice, SelectionError, Trainer, host_name, usable_devices};
use coord_coordinator::scheduler::{self, Demand, DeviceKey, Offer};
use coord_job::Manifest;
use coord_model::files::is_text;
use coord_proto::Connection;
use coord_proto::v1::{DevicePlan, JobPlan, SubmitRequest};
use serde_json::Value;

use crate::arguments::Plan;
use crate::bundle::{Bundle, Draft};
use crate::failure::{Failure, Outcome};
use crate::json;
use crate::terminal::{print, print_json, print_table, size, span, speed};

enum Fleet {
    Cluster(Connection),
    ThisMachine(Vec<ReadyDevice>),
    /// The job's data is still worth showing.
    Nothing(String),
}

pub async fn plan(arguments: Plan) -> Outcome {
    let draft = Draft::read(&arguments.job)?;
    let (access, devices) = (arguments.listing.access, DeviceOptions::from(arguments.devices));
    let fleet = if access.has_token() && devices.requests.is_empty() {
        Fleet::Cluster(access.connect().await?)
    } else {
        match usable_devices(&Trainer::find(), &devices).await {
            Ok(devices) => Fleet::ThisMachine(devices),
            Err(error @ SelectionError::NoGpu(_)) => Fleet::Nothing(error.to_string()),
            Err(error) => return Err(Failure::bad_input(error)),
        }
    };
    let mut plans = Vec::new();
    for bundle in draft.finish().await? {
        let plan = fleet.plan(&bundle).await?;
        if arguments.listing.json {
            plans.push(as_json(&bundle.manifest, &plan));
        } else {
            show(&bundle, plan);
        }
    }
    match &plans[..] {
        [] => {}
        [only] => print_json(only),
        _ => print_json(&plans.into()),
    }
    Ok(())
}

impl Fleet {
    async fn plan(&self, bundle: &Bundle) -> Outcome<JobPlan> {
        let model = &bundle.manifest.model.files;
        match self {
            Self::Cluster(connection) => {
                let is_config = |blob: &_| model.iter().any(|(name, file)| file == blob && is_text(name));
                let manifest = Some(bundle.upload(connection, is_config).await?.into());
                Ok(connection.jobs().plan(SubmitRequest { manifest }).await?.into_inner())
            }
            Self::ThisMachine(devices) => {
                let offer = |(index, device): (usize, &ReadyDevice)| Offer {
                    key: DeviceKey { agent: host_name(), index },
                    host: host_name(),
                    device: device.description.clone(),
                    tenancy: Default::default(),
                    link: Default::default(),
                    cached: std::sync::Arc::new(model.values().map(|blob| blob.sha256).collect()),
                    slowdowns: Default::default(),
                };
                let offers: Vec<_> = devices.iter().enumerate().map(offer).collect();
                Ok(scheduler::preview(&Demand::new(&bundle.manifest, bundle.architecture.clone()), &offers))
            }
            Self::Nothing(reason) => Ok(JobPlan { obstacle: reason.clone(), ..Default::default() }),
        }
    }
}

fn as_json(manifest: &Manifest, plan: &JobPlan) -> Value {
    let mut value = json::plan(plan);
    let size = manifest.resolution();
    value["name"] = manifest.name.to_string().into();
    value["model"] = manifest.model.name.clone().into();
    value["revision"] = manifest.model.revision.clone().into();
    value["pictures"] = manifest.pictures.len().into();
    value["class_pictures"] = manifest.class_pictures.len().into();
    value["resolution"] = [size.width, size.height].into();
    value["steps"] = manifest.steps().into();
    value["batch"] = manifest.settings.train.batch.get().into();
    value
}

fn show(Bundle { manifest, architecture, .. }: &Bundle, plan: JobPlan) {
    let (steps, batch) = (manifest.steps(), manifest.settings.train.batch.get());
    let epochs = f64::from(steps) * f64::from(batch) / manifest.epoch_slots() as f64;
    let (pictures, classes) = (manifest.pictures.len(), manifest.class_pictures.len());
    print(format_args!(
        "{}: {} for {} ({})",
        manifest.name,
        manifest.settings.method.noun(),
        manifest.model.name,
        architecture.family.name()
    ));
    print(format_args!("{pictures} pictures and {classes} class pictures at {}", manifest.resolution()));
    print(format_args!("{steps} steps of batch {batch}, which is {epochs:.1} epochs\n\n"));

    let row = |device: DevicePlan| {
        let memory = format!("{} of {}", size(device.predicted_bytes), size(device.usable_bytes));
        let how = match device.left_out.as_str() {
            "" => [vec![device.precision, format!("micro-batch {}", device.micro_batch)], device.savers]
                .concat()
                .join(", "),
            reason => format!("left out: {reason}"),
        };
        [device.agent, device.device, device.share.to_string(), memory, how]
    };
    if !plan.devices.is_empty() {
        print_table(["AGENT", "DEVICE", "SHARE", "MEMORY", ""], plan.devices.into_iter().map(row));
        print("");
    }
    if !plan.obstacle.is_empty() {
        return print(format_args!("It cannot start: {}", plan.obstacle));
    }
    let cost = if plan.cost > 0.0 { format!(", for {:.2}", plan.cost) } else { String::new() };
    print(format_args!(
        "Predicted: {}, about {} of training{cost}",
        speed(plan.seconds_per_step),
        span(plan.total_seconds)
    ));
}
