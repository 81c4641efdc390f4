//! Prepares trainers for the first step: opens the job, encodes its images and prompts, and loads the model.

use std::collections::HashMap;

use anyhow::{Context, Result};
use coord_blobs::Blob;
use coord_proto::worker::report::Body;
use coord_proto::worker::{Checkpoint, Load, Open, Opened, command, task};
use coord_proto::{counted, v1};
use coord_step::MemberId;
use prost::Message;

use super::job_run::{JobRun, WORKING};
use super::{Stage, Stop, peers};
use crate::queue::Allocation;
use crate::store::{Batch, BlobList, RunRecord, key};

/// Starts a trainer on each device.
pub fn open(run: &mut JobRun, Allocation { assignments, left_out }: Allocation) -> Result<()> {
    let (manifest, issuer) = (run.job.manifest()?, run.job.record.borrow().run.issuer.clone());
    let assignments: Vec<_> = assignments
        .into_iter()
        .map(|(assignment, lease)| (run.group.add_member(&assignment, lease), assignment))
        .collect();
    let everyone = peers::locate(run);
    for (member, assignment) in assignments {
        run.job.note(assignment.describe());
        let neighbours = everyone
            .iter()
            .filter(|other| other.device.is_cpu() && other.device.host == assignment.device.host);
        let open = Open {
            device: assignment.device.key.index as u32,
            job: run.job.id.clone(),
            manifest: Some(manifest.into()),
            member: member.0,
            ticket: issuer.as_ref().map(|issuer| issuer.issue(member)).transpose()?,
            loopback_only: run.cluster.embedded,
            precision: assignment.fit.precision.into(),
            memory_plans: assignment.fit.memory_plans,
            trace: coord_telemetry::current_trace().unwrap_or_else(|| run.job.record.borrow().trace.clone()),
            relay_token: String::new(),
            cpu_neighbours: neighbours.count() as u32,
        };
        run.send_with_sources(
            member,
            command::Body::Open(open),
            run.demand.model.iter().copied().chain([manifest]).collect(),
        );
    }
    left_out.iter().for_each(|(name, reason)| run.job.note(format!("{name} is left out: {reason}")));
    Ok(())
}

fn note_opened(run: &mut JobRun, member: MemberId, opened: Opened) {
    if let Some(trainer) = run.group.members.get_mut(&member) {
        trainer.port = opened.port as u16;
        run.cluster
            .fleet
            .remember_cached(&trainer.lease.device.agent, run.demand.model.iter().map(|blob| blob.sha256));
    }
}

/// Brings the trainers that a run starts with to the same state.
pub async fn load_initial_members(run: &mut JobRun<'_>, checkpoint: Option<Checkpoint>) -> Result<(), Stop> {
    let opened = run.gather(|body| if let Body::Opened(opened) = body { Some(opened) } else { None }).await?;
    opened.into_iter().for_each(|(member, opened)| note_opened(run, member, opened));
    peers::send_addresses(run);

    run.encodings = encode(run).await?;
    let list = BlobList { blobs: run.encodings.iter().copied().map(Into::into).collect() }.encode_to_vec();
    let blobs = &run.cluster.blobs;
    let list = run.job.retry_storage(|| async { Ok(blobs.put(list.clone()).await?) }).await?;
    run.job.record.send_modify(|record| record.run.latents = Some(list.into()));

    run.job.set_reason("loading the model");
    load_on_all(run, Load { checkpoint, ..cadence_of_run(run) }).await
}

fn cadence_of_run(run: &JobRun) -> Load {
    let RunRecord { origin, interval, .. } = run.job.record.borrow().run;
    Load { origin, interval, ..Default::default() }
}

pub async fn load_on_all(run: &mut JobRun<'_>, load: Load) -> Result<(), Stop> {
    for member in run.group.ids(WORKING) {
        send_load(run, member, Load { term: Some(run.term.0), ..load.clone() });
    }
    let loaded = run.gather(|body| matches!(body, Body::Loaded(_)).then_some(())).await?;
    loaded.into_keys().for_each(|member| run.group.set_stage(member, Stage::Active));
    Ok(())
}

/// Has a joiner load the model. It gets the training state from a member.
pub fn load_joiner(run: &mut JobRun, member: MemberId, opened: Opened) {
    note_opened(run, member, opened);
    peers::send_addresses(run);
    send_load(run, member, cadence_of_run(run));
}

fn send_load(run: &JobRun, member: MemberId, load: Load) {
    let weights =
        load.checkpoint.iter().flat_map(|checkpoint| &checkpoint.state).chain(load.saved_model.values());
    let needs =
        run.encodings.iter().copied().chain(weights.filter_map(|blob| blob.try_into().ok())).collect();
    let encodings = run.encodings.iter().copied().map(Into::into).collect();
    run.send_with_sources(member, command::Body::Load(Load { encodings, ..load }), needs);
}

/// Reads which latents and text embeddings the trainers of an earlier leader were given. Only a joiner needs them.
pub async fn restore_encodings(run: &mut JobRun<'_>) {
    let list = Blob::from_wire(run.job.record.borrow().run.latents.as_ref());
    let read = async {
        let list = BlobList::decode(&run.cluster.blobs.read(&list?).await?[..])?;
        anyhow::Ok(list.blobs.iter().map(Blob::try_from).collect::<Result<_, _>>()?)
    };
    match read.await {
        Ok(encodings) => run.encodings = encodings,
        Err(error) => {
            run.job.warn(format!("no further device can join the job until it is paused: {error:#}"))
        }
    }
}

/// Every image's latents, and then every cached prompt's text embeddings. Only those that no earlier job has made
/// are encoded.
async fn encode(run: &mut JobRun<'_>) -> Result<Vec<Blob>, Stop> {
    let cluster = run.cluster.clone();
    let (store, blobs) = (&cluster.store, &cluster.blobs);
    let (manifest, model) = (run.manifest, &run.demand.plan_cache.estimator.spec);
    let mut cache_keys = manifest.latent_keys(model.is_inpainting());
    let image_count = cache_keys.len();
    cache_keys.extend(manifest.text_embedding_keys(&**model));
    let mut encodings = HashMap::new();
    let (mut images, mut prompts, mut class_images) = (Vec::new(), Vec::new(), Vec::new());
    for (position, cache_key) in cache_keys.iter().enumerate() {
        if encodings.contains_key(cache_key) {
            continue;
        }
        let stored = store.get::<v1::Blob>(key::latent(cache_key)).await?;
        let known = Blob::from_wire(stored.as_ref()).ok().filter(|blob| blobs.contains(blob));
        encodings.insert(*cache_key, known);
        match known {
            Some(_) => {}
            None if position >= image_count => prompts.push(position),
            None if manifest.class_image(position).is_some() => class_images.push(position),
            None => images.push(position),
        }
    }
    // Each phase needs other networks, so a trainer loads each of them once.
    let phases = [
        (images, "encoding", "image"),
        (prompts, "encoding", "prompt"),
        (class_images, "generating", "class image"),
    ];
    for (positions, verb, noun) in phases {
        if positions.is_empty() {
            continue;
        }
        run.job.note(format!("{verb} {}", counted(positions.len(), noun)));
        let tasks = positions.iter().map(|&position| task::Kind::Encode(position as u32)).collect();
        // Each result is recorded at once, since a class image takes long to generate again.
        let keep = |task: usize, encoding: Blob| {
            let cache_key = cache_keys[positions[task]];
            store.write_unawaited(Batch::default().put(key::latent(&cache_key), &v1::Blob::from(encoding)));
            encodings.insert(cache_key, Some(encoding));
        };
        run.run_encoding_tasks(tasks, &format!("{verb} {noun}s"), keep).await?;
    }
    let in_order = cache_keys.iter().map(|cache_key| encodings[cache_key]);
    Ok(in_order.collect::<Option<_>>().context("a worker finished encoding but delivered nothing")?)
}
