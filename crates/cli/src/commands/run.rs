//! `coord run`: a coordinator and an agent inside one command, talking over loopback as any others would.

use std::fs::{self, File, TryLockError};
use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow};
use coord_agent::{Agent, DeviceOptions, SelfTestCache, Trainer, host_name, usable_devices};
use coord_blobs::BlobFolder;
use coord_coordinator::{Config, Coordinator, Role};
use coord_job::bundle::{Bundle, ScannedJobs};
use coord_model::Download;
use coord_proto::v1::{JobRequest, JobState, ListAgentsRequest};
use coord_proto::{Connection, Token, connect};

use super::submit::send;
use crate::arguments::Run;
use crate::failure::{Failure, Outcome};
use crate::follow::follow_all;
use crate::prepare;
use crate::results::{Results, default_out_for_file, folder_within, model_at};
use crate::terminal::print_status;
use coord_platform::Interruptions;

pub async fn run(arguments: Run) -> Outcome {
    let scanned = prepare::scan(prepare::read(&arguments.job, &arguments.changes.set)?)?;
    let out = arguments.out.unwrap_or_else(|| default_out_for_file(&arguments.job, scanned.jobs()));
    run_here(scanned, &out, arguments.devices.into(), arguments.fresh).await
}

#[tracing::instrument(name = "run", skip_all)]
pub async fn run_here(scanned: ScannedJobs, out: &Path, devices: DeviceOptions, fresh: bool) -> Outcome {
    let devices = usable_devices(&Trainer::find(), &devices, Some(&SelfTestCache::of_this_user()))
        .await
        .map_err(Failure::bad_input)?;
    let bundles = prepare::build(scanned, Download::Everything).await?;

    Results::open(out)?;
    let data_dir = out.join(".coord/state");
    let _lock = lock_folder(&out.join(".coord"))?;
    if fresh && data_dir.exists() {
        fs::remove_dir_all(&data_dir).with_context(|| format!("cannot clear {}", data_dir.display()))?;
    }
    let blobs = BlobFolder::open(data_dir.join("blobs"))?;
    for (blob, file) in bundles.iter().flat_map(|bundle| &bundle.files) {
        // A link saves a copy. The upload copies a file that has no link.
        if is_among_results(file, out, &bundles) {
            blobs.remove(blob)?;
        } else {
            let _ = blobs.link(blob, file);
        }
    }

    let listen = (Ipv4Addr::LOCALHOST, 0).into();
    let config = Config {
        listen,
        advertise: Vec::new(),
        data_dir,
        blobs: blobs.clone(),
        archive: None,
        max_store_bytes: u64::MAX,
        embedded: true,
        http: None,
        secret_prefix: None,
        drafts: Default::default(),
        renting: Default::default(),
        pools: Vec::new(),
    };
    let mut coordinator = Coordinator::open(config).await?;
    let [token, admin] = [Role::Agent, Role::Admin].map(|role| coordinator.temporary_token(role));
    let agent = Agent {
        name: host_name(),
        token,
        cache: blobs,
        max_cache_bytes: None,
        devices,
        site: String::new(),
        idle_limit: None,
        rental: Default::default(),
    };
    tokio::select! {
        outcome = train(&admin, &bundles, out) => outcome,
        Err(error) = coordinator.serve() => Err(error.into()),
        Err(error) = agent.run(Default::default()) => Err(error.into()),
    }
}

/// Whether an input, such as `start`, is an earlier result that will be moved while the job runs.
fn is_among_results(file: &Path, out: &Path, bundles: &[Bundle]) -> bool {
    let [Ok(file), Ok(out)] = [file, out].map(coord_platform::resolve) else { return false };
    let Some(path) = file.strip_prefix(out).ok().and_then(Path::to_str) else { return false };
    let path = path.replace(std::path::MAIN_SEPARATOR, "/");
    bundles.iter().map(|bundle| bundle.manifest.name.as_str()).any(|name| {
        let in_sweep = path.strip_prefix(&format!("{name}/"));
        [path.as_str()].into_iter().chain(in_sweep).any(|path| coord_job::is_result_of(name, path))
    })
}

fn lock_folder(folder: &Path) -> Outcome<File> {
    fs::create_dir_all(folder)?;
    let lock = File::create(folder.join("lock"))?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => Err(Failure::bad_input(anyhow!(
            "another `coord run` is using this results folder; choose another with --out"
        ))),
        locked => Ok(locked.map(|()| lock)?),
    }
}

async fn train(admin: &Token, bundles: &[Bundle], out: &Path) -> Outcome {
    let connection = connect(admin).await?;
    while connection.fleet().list_agents(ListAgentsRequest {}).await?.get_ref().agents.is_empty() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let mut interruptions = Interruptions::listen()?;
    let jobs = send(&connection, bundles, None).await?;
    for done in jobs.iter().filter(|job| job.state() == JobState::Succeeded) {
        print_status(format_args!(
            "{} has been trained already, and is unchanged; --fresh trains it again",
            done.name
        ));
    }
    let ids: Vec<_> = jobs.iter().map(|job| job.id.clone()).collect();
    tokio::select! {
        // The device may have caused a failure, so it is tested again before the next job.
        outcome = follow_all(&connection, jobs, out) => return outcome.inspect_err(|_| SelfTestCache::of_this_user().clear()),
        () = interruptions.next() => print_status("saving a checkpoint; a second Ctrl-C stops without one"),
    }
    tokio::select! {
        paused = pause(&connection, &ids, out) => paused?,
        () = interruptions.next() => {}
    }
    Err(Failure::interrupted("interrupted; the same command goes on from the last checkpoint"))
}

async fn pause(connection: &Connection, ids: &[String], out: &Path) -> Outcome {
    // Pausing in reverse order keeps a queued job from starting on the devices that another one frees.
    for id in ids.iter().rev() {
        let job = connection.jobs().pause(JobRequest { job: id.clone() }).await?.into_inner();
        print_status(format_args!("{} stands at step {} of {}", job.name, job.step, job.steps));
        if let Some(model) = model_at(&job, job.step) {
            let mut results = Results::open(&folder_within(out, &job, ids.len()))?;
            results.fetch_files(connection, &job).await?;
            results.write_report(connection, &job).await?;
            print_status(format_args!("its model so far is {}", results.folder.join(model).display()));
        }
    }
    Ok(())
}
