//! `coord plan`.

use coord_agent::discovery::host_memory;
use coord_agent::{
    DeviceOptions, ReadyDevice, SelectionError, SelfTestCache, Trainer, host_name, usable_devices,
};
use coord_coordinator::json;
use coord_coordinator::scheduler::{self, Demand, DeviceKey, Offer};
use coord_job::bundle::Bundle;
use coord_model::Download;
use coord_model::files::is_config_file;
use coord_proto::Connection;
use coord_proto::v1::{DevicePlan, JobPlan, RentRequest, SubmitRequest, SyncPlan};
use serde_json::Value;

use super::{plan_data, rentals};
use crate::arguments::{Access, Listing, Plan};
use crate::failure::{Failure, Outcome};
use crate::prepare;
use crate::results::default_out_for_file;
use crate::terminal::{duration, print, print_json, print_table, size, speed};
use crate::upload::upload;

enum Fleet {
    Cluster(Connection, Option<RentRequest>),
    ThisMachine(Vec<ReadyDevice>),
    /// A GPU that is not here, in a machine with this much host memory.
    Card {
        bytes: u64,
        host_bytes: u64,
    },
    /// There are no devices, for this reason. The job's data is still shown.
    Nothing(String),
}

pub async fn plan(mut arguments: Plan) -> Outcome {
    let rent = arguments.renting.request();
    arguments.changes.set.extend(arguments.renting.max_cost);
    let scanned = prepare::scan(prepare::read(&arguments.job, &arguments.changes.set)?)?;
    let preview = arguments.preview.map(|named| {
        named.unwrap_or_else(|| default_out_for_file(&arguments.job, scanned.jobs()).join("preview.html"))
    });
    let Listing { json: wants_json, access } = arguments.listing;
    // The data is shown even if there is no fleet to ask.
    let (fleet, outcome) = match Fleet::find(access, arguments.devices.into(), arguments.card, rent).await {
        Ok(fleet) => (fleet, Ok(())),
        Err(failure) => (Fleet::Nothing("its devices could not be asked".into()), Err(failure)),
    };
    let (bundles, mut plans) = (prepare::build(scanned, Download::Headers).await?, Vec::new());
    if let Some((path, first)) = preview.zip(bundles.first()) {
        plan_data::write_preview(first, &path)?;
    }
    for bundle in &bundles {
        if wants_json {
            let halves = [plan_data::as_json(bundle), json::plan(&fleet.plan(bundle).await?)];
            plans.push(Value::Object(
                halves.iter().filter_map(Value::as_object).flat_map(Clone::clone).collect(),
            ));
        } else {
            plan_data::show(bundle);
            show(fleet.plan(bundle).await?);
        }
    }
    match &plans[..] {
        [] => {}
        [only] => print_json(only),
        _ => print_json(&plans.into()),
    }
    outcome
}

impl Fleet {
    async fn find(
        access: Access,
        devices: DeviceOptions,
        card: Option<u64>,
        rent: Option<RentRequest>,
    ) -> Outcome<Self> {
        if let Some(bytes) = card {
            return Ok(Self::Card {
                bytes,
                host_bytes: devices.limits.ram.unwrap_or_else(|| host_memory().0),
            });
        }
        if rent.is_some() || access.has_token() && devices.requests.is_empty() {
            return Ok(Self::Cluster(access.connect().await?, rent));
        }
        match usable_devices(&Trainer::find(), &devices, Some(&SelfTestCache::of_this_user())).await {
            Ok(devices) => Ok(Self::ThisMachine(devices)),
            Err(error @ SelectionError::NoGpu(_)) => Ok(Self::Nothing(error.to_string())),
            Err(error) => Err(Failure::bad_input(error)),
        }
    }

    async fn plan(&self, bundle: &Bundle) -> Outcome<JobPlan> {
        let model = &bundle.manifest.model.files;
        match self {
            Self::Cluster(connection, rent) => plan_on_cluster(connection, bundle, *rent).await,
            Self::ThisMachine(devices) => {
                let offer = |(index, device): (usize, &ReadyDevice)| Offer {
                    key: DeviceKey { agent: host_name(), index },
                    host: host_name(),
                    device: device.description.clone(),
                    cached: std::sync::Arc::new(model.values().map(|blob| blob.sha256).collect()),
                    ..Default::default()
                };
                let offers: Vec<_> = devices.iter().enumerate().map(offer).collect();
                Ok(scheduler::preview(&Demand::new(&bundle.manifest, bundle.spec.clone()), &offers))
            }
            &Self::Card { bytes, host_bytes } => {
                let demand = Demand::new(&bundle.manifest, bundle.spec.clone());
                let JobPlan { devices, obstacle, .. } =
                    scheduler::preview(&demand.on_one_device(), &[Offer::typical_card(bytes, host_bytes)]);
                Ok(JobPlan { devices, obstacle, ..Default::default() })
            }
            Self::Nothing(reason) => Ok(JobPlan { obstacle: reason.clone(), ..Default::default() }),
        }
    }
}

pub async fn plan_on_cluster(
    connection: &Connection,
    bundle: &Bundle,
    rent: Option<RentRequest>,
) -> Outcome<JobPlan> {
    let model = &bundle.manifest.model.files;
    let is_config = |blob: &_| model.iter().any(|(name, file)| file == blob && is_config_file(name));
    let manifest = Some(upload(bundle, connection, is_config).await?.into());
    let plan =
        connection.jobs().plan(SubmitRequest { manifest, rent, ..Default::default() }).await?.into_inner();
    if rent.is_some() && plan.rent.is_none() {
        return Err(anyhow::anyhow!("the coordinator is too old to rent machines; upgrade it").into());
    }
    Ok(plan)
}

fn show(plan: JobPlan) {
    if let Some(rent) = plan.rent {
        return rentals::show_offers(rent);
    }
    let row = |device: DevicePlan| {
        let mut memory = format!("{} of {}", size(device.predicted_bytes), size(device.usable_bytes));
        if device.predicted_host_bytes > 0 {
            memory += &format!(
                " (host: {} of {})",
                size(device.predicted_host_bytes),
                size(device.usable_host_bytes)
            );
        }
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
    if plan.seconds_per_step == 0.0 {
        return print("It would fit. Its speed depends on the card.");
    }
    let cost = if plan.cost > 0.0 { format!(", for {:.2}", plan.cost) } else { String::new() };
    print(format_args!(
        "Predicted: {}, about {} of training{cost}",
        speed(plan.seconds_per_step),
        duration(plan.total_seconds)
    ));
    if plan.modes.iter().any(|mode| mode.workers > 1) {
        let row = |mode: SyncPlan| {
            let name = if mode.sync_every > 0 {
                format!("{}, every {} steps", mode.sync, mode.sync_every)
            } else {
                mode.sync
            };
            let advice = if mode.recommended { "recommended" } else { "" };
            [
                name,
                mode.workers.to_string(),
                speed(mode.seconds_per_step),
                duration(mode.total_seconds),
                advice.into(),
            ]
        };
        print("");
        print_table(["SYNC", "WORKERS", "SPEED", "TIME", ""], plan.modes.into_iter().map(row));
    }
}
