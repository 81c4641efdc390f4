//! `coord ui`: a coordinator and an agent in one command, with the dashboard open in a browser.

use std::fs::{self, File, TryLockError};
use std::path::Path;

use anyhow::Context;
use coord_agent::{Agent, DeviceOptions, SelectionError, Trainer, host_name, usable_devices};
use coord_blobs::BlobFolder;
use coord_coordinator::{Config, Coordinator, DraftOptions, Role};
use coord_platform::{Interruptions, allow_many_files};
use coord_proto::Token;
use coord_proto::v1::CreateSignInLinkRequest;
use tokio_util::sync::CancellationToken;

use crate::arguments::{Access, Ui};
use crate::failure::{Failure, Outcome};
use crate::terminal::{print, print_status, print_warnings};

pub async fn ui(
    Ui { http, listen, advertise, data_dir, max_store, no_browser, setup, captions, renting, devices }: Ui,
) -> Outcome {
    allow_many_files();
    let data_dir = data_dir.unwrap_or_else(|| coord_platform::data_dir("ui"));
    let blobs = BlobFolder::open(data_dir.join("blobs")).map_err(Failure::bad_input)?;
    let (lock, address_file) = (File::create(data_dir.join("ui.lock"))?, data_dir.join("ui.address"));
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        print_status("`coord ui` is running already");
        return open_page(&data_dir, fs::read_to_string(address_file).ok(), no_browser).await;
    }
    if setup {
        super::machine::setup_for_this_machine().await?;
    }
    let (mut interruptions, stop) = (Interruptions::listen()?, CancellationToken::new());
    let config = Config {
        listen,
        advertise,
        data_dir: data_dir.clone(),
        blobs: blobs.clone(),
        archive: None,
        max_store_bytes: max_store,
        embedded: false,
        http: Some(http),
        secret_prefix: None,
        drafts: DraftOptions { caption_endpoint: captions.endpoint(), uses_hub_token: true },
        renting: renting.with_accounts()?,
        pools: Vec::new(),
    };
    let mut coordinator = Coordinator::open(config).await?;
    coordinator.token_files().write().await?;
    // The advertised address may be a router's, which this machine cannot reach.
    let address = coordinator.address_on_this_machine()?;
    fs::write(&address_file, &address).with_context(|| format!("cannot write {}", address_file.display()))?;
    let token = Token { addresses: vec![address.clone()], ..coordinator.temporary_token(Role::Agent) };
    let work = async {
        open_page(&data_dir, Some(address), no_browser).await?;
        print_status(format_args!(
            "Ctrl-C stops it, and its jobs go on at the next start. For the command line: coord login --token-file {}",
            data_dir.join("admin.token").display()
        ));
        run_agent(token, blobs, devices.into(), &stop).await
    };
    let handle_signals = async {
        interruptions.next().await;
        print_status("saving the jobs that are running; a second Ctrl-C stops without that");
        stop.cancel();
        interruptions.next().await;
    };
    tokio::select! {
        outcome = work => outcome,
        Err(error) = coordinator.serve() => Err(error.into()),
        () = handle_signals => Ok(()),
    }
}

async fn open_page(data_dir: &Path, server: Option<String>, no_browser: bool) -> Outcome {
    let connection = Access { token_file: Some(data_dir.join("admin.token")), server }.connect().await?;
    let url = connection.tokens().create_sign_in_link(CreateSignInLinkRequest {}).await?.into_inner().url;
    print_status("This link signs you in once; run `coord ui` again for another:");
    print(&url);
    if !no_browser && let Err(error) = tokio::task::spawn_blocking(move || webbrowser::open(&url)).await? {
        print_warnings(&[format!("no browser could be started ({error}); open the link yourself")]);
    }
    Ok(())
}

async fn run_agent(
    token: Token,
    cache: BlobFolder,
    options: DeviceOptions,
    stop: &CancellationToken,
) -> Outcome {
    let devices = match stop.run_until_cancelled(usable_devices(&Trainer::find(), &options, None)).await {
        None => return Ok(()),
        Some(Err(error @ SelectionError::NoGpu(_))) => {
            print_warnings(&[format!("only machines that you add will train, since {error}")]);
            stop.cancelled().await;
            return Ok(());
        }
        Some(devices) => devices.map_err(Failure::bad_input)?,
    };
    let agent = Agent {
        name: host_name(),
        token,
        cache,
        max_cache_bytes: None,
        devices,
        site: String::new(),
        idle_limit: None,
        rental: Default::default(),
    };
    Ok(agent.run(stop.clone()).await?)
}
