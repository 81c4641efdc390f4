//! From leased devices to trainers that are ready for a step.

use std::collections::HashMap;

use anyhow::{Context, Result};
use coord_blobs::Blob;
use coord_proto::v1;
use coord_proto::worker::report::Body;
use coord_proto::worker::{Checkpoint, Load, Open, Opened, command, task};
use coord_step::MemberId;
use prost::Message;

use super::crew::{Crew, WORKING};
use super::{Stage, Stop, peers};
use crate::dispatch::Grant;
use crate::store::{Batch, BlobList, RunRecord, key};
use crate::supervise::patiently;

/// Starts a trainer on each device.
pub fn open(crew: &mut Crew, Grant { seats, left_out }: Grant) -> Result<()> {
    let (manifest, ticket) = (crew.job.manifest()?, crew.job.record.borrow().run.ticket.clone());
    let seats: Vec<_> =
        seats.into_iter().map(|(seat, lease)| (crew.roster.enrol(&seat, lease), seat)).collect();
    let everyone = peers::locate(crew);
    for (member, seat) in seats {
        crew.job.note(seat.describe());
        let neighbours =
            everyone.iter().filter(|other| other.offer.is_cpu() && other.offer.host == seat.offer.host);
        let open = Open {
            device: seat.offer.key.index as u32,
            job: crew.job.id.clone(),
            manifest: Some(manifest.into()),
            member: member.0,
            ticket: ticket.clone(),
            loopback_only: crew.cluster.embedded,
            precision: seat.fit.precision.into(),
            memory_plans: seat.fit.memory_plans,
            trace: coord_telemetry::current_trace().unwrap_or_else(|| crew.job.record.borrow().trace.clone()),
            relay_token: String::new(),
            cpu_neighbours: neighbours.count() as u32,
        };
        crew.supply(
            member,
            command::Body::Open(open),
            crew.demand.model.iter().copied().chain([manifest]).collect(),
        );
    }
    left_out.iter().for_each(|(name, reason)| crew.job.note(format!("{name} is left out: {reason}")));
    Ok(())
}

fn note_opened(crew: &mut Crew, member: MemberId, opened: Opened) {
    if let Some(one) = crew.roster.members.get_mut(&member) {
        one.port = opened.port as u16;
        crew.cluster
            .fleet
            .remember_cached(&one.lease.device.agent, crew.demand.model.iter().map(|blob| blob.sha256));
    }
}

/// Brings the trainers that a run starts with to the same state.
pub async fn first_members(crew: &mut Crew<'_>, checkpoint: Option<Checkpoint>) -> Result<(), Stop> {
    let opened =
        crew.gather(|body| if let Body::Opened(opened) = body { Some(opened) } else { None }).await?;
    opened.into_iter().for_each(|(member, opened)| note_opened(crew, member, opened));
    peers::introduce(crew);

    crew.latents = encode(crew).await?;
    let list = BlobList { blobs: crew.latents.iter().copied().map(Into::into).collect() }.encode_to_vec();
    let blobs = &crew.cluster.blobs;
    let list = patiently(&crew.job, || async { Ok(blobs.put(list.clone()).await?) }).await?;
    crew.job.record.send_modify(|record| record.run.latents = Some(list.into()));

    crew.job.explain("loading the model");
    for member in crew.roster.ids(WORKING) {
        load(crew, member, checkpoint.clone(), Some(crew.term.0));
    }
    let loaded = crew.gather(|body| matches!(body, Body::Loaded(_)).then_some(())).await?;
    loaded.into_keys().for_each(|member| crew.roster.set_stage(member, Stage::Active));
    Ok(())
}

/// It will get the state from a member.
pub fn joiner(crew: &mut Crew, member: MemberId, opened: Opened) {
    note_opened(crew, member, opened);
    peers::introduce(crew);
    load(crew, member, None, None);
}

fn load(crew: &Crew, member: MemberId, checkpoint: Option<Checkpoint>, term: Option<u64>) {
    let state = checkpoint.as_ref().and_then(|checkpoint| Blob::from_wire(checkpoint.state.as_ref()).ok());
    let RunRecord { origin, interval, .. } = crew.job.record.borrow().run;
    let load = Load {
        latents: crew.latents.iter().copied().map(Into::into).collect(),
        checkpoint,
        term,
        origin,
        interval,
    };
    crew.supply(member, command::Body::Load(load), crew.latents.iter().copied().chain(state).collect());
}

/// Reads which latents the trainers of an earlier leader were given. Only a joiner needs them.
pub async fn recall_latents(crew: &mut Crew<'_>) {
    let list = Blob::from_wire(crew.job.record.borrow().run.latents.as_ref());
    let read = async {
        let list = BlobList::decode(&crew.cluster.blobs.read(&list?).await?[..])?;
        anyhow::Ok(list.blobs.iter().map(Blob::try_from).collect::<Result<_, _>>()?)
    };
    match read.await {
        Ok(latents) => crew.latents = latents,
        Err(error) => {
            crew.job.warn(format!("no further device can join the job until it is paused: {error:#}"))
        }
    }
}

/// Every image's latents. Only those that no earlier job has made are encoded.
async fn encode(crew: &mut Crew<'_>) -> Result<Vec<Blob>, Stop> {
    let cluster = crew.cluster.clone();
    let (store, blobs) = (&cluster.store, &cluster.blobs);
    let (manifest, architecture) = (crew.manifest, &crew.demand.reckoning.needs.workload.architecture);
    let recipes = manifest.latent_keys(architecture.is_inpainting());
    let mut latents = HashMap::new();
    let mut missing = Vec::new();
    for (recipe, position) in recipes.iter().zip(0..) {
        if !latents.contains_key(recipe) {
            let stored = store.get::<v1::Blob>(key::latent(recipe)).await?;
            let known = Blob::from_wire(stored.as_ref()).ok().filter(|blob| blobs.contains(blob));
            missing.extend(known.is_none().then_some(position));
            latents.insert(*recipe, known);
        }
    }
    let (drawn, read): (Vec<u32>, _) =
        missing.into_iter().partition(|&position| manifest.class_image(position as usize).is_some());
    for (positions, verb, noun) in [(read, "encoding", "images"), (drawn, "drawing", "class images")] {
        if positions.is_empty() {
            continue;
        }
        crew.job.note(format!("{verb} {} {noun}", positions.len()));
        let tasks = positions.iter().copied().map(task::Kind::Encode).collect();
        // Each is recorded at once, since a class image takes too long to lose.
        let keep = |task: usize, latent: Blob| {
            let recipe = recipes[positions[task] as usize];
            store.write_unawaited(Batch::default().put(key::latent(&recipe), &v1::Blob::from(latent)));
            latents.insert(recipe, Some(latent));
        };
        crew.share_out_for(tasks, &format!("{verb} {noun}"), keep).await?;
    }
    Ok(recipes
        .iter()
        .map(|recipe| latents[recipe])
        .collect::<Option<_>>()
        .context("a worker delivered no latents")?)
}
