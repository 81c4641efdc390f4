//! `coord serve`, `coord migrate` and `coord agent`.

use anyhow::Context;
use coord_agent::{Agent, AttachError, RentalLink, Trainer, usable_devices};
use coord_blobs::{ArchiveLocation, BlobFolder};
use coord_coordinator::{Config, Coordinator, DraftOptions, EtcdConfig, migrate_to_etcd, serve_with_etcd};
use coord_platform::{Interruptions, allow_many_files, data_dir};
use coord_rent::OwnMachine;
use tokio_util::sync::CancellationToken;

use crate::arguments::{self, Etcd};
use crate::failure::{Failure, Outcome};
use crate::rented_machine;
use crate::terminal::{print_status, size};

const PASSWORD: &str = "COORD_ETCD_PASSWORD";

pub async fn serve(arguments: arguments::Serve) -> Outcome {
    allow_many_files();
    let mut interruptions = Interruptions::listen()?;
    let arguments::Serve {
        listen,
        advertise,
        data_dir: folder,
        blobs,
        max_store,
        etcd,
        http,
        health,
        kubernetes_secrets: secret_prefix,
        captions,
        renting,
        pools,
    } = arguments;
    answer_probes(health)?;
    let etcd = etcd_config(etcd).map_err(Failure::bad_input)?;
    let archive = blobs.as_deref().map(archive_at).transpose()?;
    let data_dir = folder.unwrap_or_else(|| data_dir("coordinator"));
    let blobs = BlobFolder::open(data_dir.join("blobs")).map_err(Failure::bad_input)?;
    let config = Config {
        listen,
        advertise,
        data_dir,
        blobs,
        archive,
        max_store_bytes: max_store,
        embedded: false,
        http,
        secret_prefix,
        drafts: DraftOptions { caption_endpoint: captions.endpoint(), uses_hub_token: false },
        renting: renting.with_accounts()?,
        pools,
    };
    if let Some(etcd) = etcd {
        return Ok(serve_with_etcd(config, etcd, interruptions.next()).await?);
    }
    let serve = async {
        let coordinator = Coordinator::open(config).await?;
        coordinator.token_files().write().await?;
        tracing::info!("listening on {}", coordinator.local_address()?);
        tracing::info!("the dashboard is at https://localhost:{}", coordinator.local_address()?.port());
        coordinator.serve().await
    };
    tokio::select! {
        Err(error) = serve => Err(error.into()),
        () = interruptions.next() => Ok(()),
    }
}

pub async fn migrate(arguments::Migrate { data_dir: folder, blobs, etcd }: arguments::Migrate) -> Outcome {
    let etcd = etcd_config(etcd).map_err(Failure::bad_input)?.context("--etcd is needed")?;
    migrate_to_etcd(&folder.unwrap_or_else(|| data_dir("coordinator")), archive_at(&blobs)?, etcd).await?;
    print_status("moved the cluster; start `coord serve` with the same --etcd and --blobs");
    Ok(())
}

fn archive_at(url: &str) -> Outcome<ArchiveLocation> {
    url.parse().map_err(|cause| Failure::bad_input(anyhow::anyhow!("--blobs cannot be used: {cause}")))
}

fn answer_probes(address: Option<std::net::SocketAddr>) -> Outcome {
    if let Some(address) = address {
        let bound = coord_telemetry::serve_health(address)
            .with_context(|| format!("cannot listen on {address}; choose another with --health"))?;
        tracing::info!("answering health probes on {bound}");
    }
    Ok(())
}

fn etcd_config(arguments: Etcd) -> anyhow::Result<Option<EtcdConfig>> {
    let Etcd { urls, etcd_prefix: prefix, etcd_ca: authority, etcd_cert, etcd_key, etcd_user } = arguments;
    let password = || {
        std::env::var(PASSWORD).ok().with_context(|| format!("--etcd-user needs its password in {PASSWORD}"))
    };
    let user = etcd_user.map(|name| password().map(|password| (name, password))).transpose()?;
    Ok(Some(EtcdConfig { urls, prefix, authority, identity: etcd_cert.zip(etcd_key), user })
        .filter(|etcd| !etcd.urls.is_empty()))
}

pub async fn agent(arguments: arguments::Agent) -> Outcome {
    let (mut interruptions, stop) = (Interruptions::listen()?, CancellationToken::new());
    let machine =
        arguments.rented.rented.map(OwnMachine::from_environment).transpose().map_err(Failure::bad_input)?;
    let serve = async {
        let outcome = serve_devices(arguments, stop.clone()).await;
        // A signal comes from the provider or the machine's owner, who may want the machine again.
        if let Some(machine) = machine.filter(|_| !stop.is_cancelled()) {
            outcome.as_ref().err().map(Failure::report);
            rented_machine::delete(&machine).await;
            return Ok(());
        }
        outcome
    };
    let handle_signals = async {
        interruptions.next().await;
        tracing::info!("stopping when the trainers have left their jobs; a second signal kills them");
        stop.cancel();
        interruptions.next().await;
    };
    tokio::select! {
        outcome = serve => outcome,
        () = handle_signals => Ok(()),
    }
}

async fn serve_devices(arguments: arguments::Agent, stop: CancellationToken) -> Outcome {
    let token = arguments.access.agent_token()?;
    answer_probes(arguments.health)?;
    let folder = arguments.data_dir.unwrap_or_else(|| data_dir("agent"));
    let cache = BlobFolder::open(folder.join("blobs")).map_err(Failure::bad_input)?;
    if arguments.setup {
        stop.run_until_cancelled(super::machine::setup_for_this_machine()).await.transpose()?;
    }
    let (trainer, options) = (Trainer::find(), arguments.devices.into());
    let (is_rented, mut rental) = (arguments.rented.rented.is_some(), RentalLink::default());
    let mut devices = match stop.run_until_cancelled(usable_devices(&trainer, &options, None)).await {
        None => return Ok(()),
        Some(Err(error)) if is_rented => {
            rental.failure = error.to_string();
            Vec::new()
        }
        Some(devices) => devices.map_err(Failure::bad_input)?,
    };
    for device in devices.iter_mut().map(|device| &mut device.description) {
        device.price_per_hour = arguments.price.unwrap_or(0.0);
        tracing::info!("offering {}: {}, {} usable", device.id, device.model, size(device.usable_bytes));
    }
    let unattended =
        rented_machine::wait_until_unattended(rental.paid_seconds.subscribe(), arguments.rented.delete_after);
    let agent = Agent {
        name: arguments.name.unwrap_or_else(coord_agent::host_name),
        token,
        cache,
        max_cache_bytes: Some(arguments.max_cache),
        devices,
        site: arguments.site.unwrap_or_default(),
        idle_limit: arguments.exit_when_idle,
        rental,
    };
    tokio::select! {
        biased;
        outcome = agent.run(stop.child_token()) => outcome.map_err(|error| match error {
            AttachError::Call(status) => status.into(),
            error => error.into(),
        }),
        () = unattended, if is_rented => Err(anyhow::anyhow!("no coordinator answers for this machine any more").into()),
    }
}
