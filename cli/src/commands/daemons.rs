//! `coord serve` and `coord agent`.

use coord_agent::{Agent, AttachError, Trainer, usable_devices};
use coord_blobs::BlobFolder;
use coord_coordinator::{Config, Coordinator, Role};

use crate::arguments;
use crate::failure::{Failure, Outcome};
use crate::platform::{data_dir, interrupted};
use crate::terminal::{size, start_logging};

const LOG: &str = "warn,coord=info";

pub async fn serve(arguments: arguments::Serve) -> Outcome {
    start_logging(LOG);
    let arguments::Serve { listen, advertise, data_dir: folder } = arguments;
    let data_dir = folder.unwrap_or_else(|| data_dir("coordinator"));
    let blobs = BlobFolder::open(data_dir.join("blobs")).map_err(Failure::bad_input)?;
    let coordinator =
        Coordinator::open(Config { listen, advertise, data_dir, blobs, embedded: false }).await?;
    for (role, purpose) in [(Role::Agent, "coord agent"), (Role::Admin, "coord submit")] {
        tracing::info!("the token for `{purpose}` is in {}", coordinator.write_token(role).await?.display());
    }
    tracing::info!("listening on {}", coordinator.local_address()?);
    tokio::select! {
        outcome = coordinator.serve() => Ok(outcome?),
        () = interrupted() => Ok(()),
    }
}

pub async fn agent(arguments: arguments::Agent) -> Outcome {
    start_logging(LOG);
    let token = arguments.access.token("agent.token")?;
    let folder = arguments.data_dir.unwrap_or_else(|| data_dir("agent"));
    let cache = BlobFolder::open(folder.join("blobs")).map_err(Failure::bad_input)?;
    let serve = async {
        let mut devices =
            usable_devices(&Trainer::find(), &arguments.devices.into()).await.map_err(Failure::bad_input)?;
        for device in devices.iter_mut().map(|device| &mut device.description) {
            device.price_per_hour = arguments.price.unwrap_or(0.0);
            tracing::info!("offering {}: {}, {} usable", device.id, device.model, size(device.usable_bytes));
        }
        let name = arguments.name.unwrap_or_else(coord_agent::host_name);
        match (Agent { name, token, cache, devices }).run().await {
            AttachError::Call(status) => Err(status.into()),
            error => Err(error.into()),
        }
    };
    tokio::select! {
        outcome = serve => outcome,
        () = interrupted() => Ok(()),
    }
}
