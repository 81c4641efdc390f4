//! From leased devices to trainers that are ready for their first step.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::Context;
use coord_blobs::{Blob, Digest};
use coord_collective::issue_ticket;
use coord_job::{Manifest, Picture};
use coord_model::Network;
use coord_proto::v1;
use coord_proto::worker::report::Body;
use coord_proto::worker::{Checkpoint, Load, Open, Peer, command, task};
use coord_step::MemberId;

use super::Stop;
use super::crew::{Crew, Participant};
use crate::access::{LentSecret, Role};
use crate::fleet::Lease;
use crate::store::{Batch, key};

type Ports = BTreeMap<MemberId, u16>;

/// Starts the trainers. Their ticket opens the relay until the returned secret is dropped.
pub async fn open(crew: &mut Crew<'_>) -> Result<(Ports, LentSecret), Stop> {
    let relay = crew.cluster.secrets.lend(Role::Trainer);
    let ticket = (crew.members.len() > 1).then(|| issue_ticket(relay.secret.clone())).transpose()?;
    let manifest = Blob::from_wire(crew.job.status().manifest.as_ref())?;
    let model = || crew.manifest.model.files.values().copied();
    let leases = || crew.members.values().map(|member| &member.lease);
    let on_cpus = || crew.members.values().filter(|member| member.seat.offer.is_cpu());
    let loopback_only = leases().zip(leases().skip(1)).all(|(a, b)| is_same_machine(a, b));

    for (&member, participant) in &crew.members {
        let seat = &participant.seat;
        let open = Open {
            device: seat.offer.key.index as u32,
            job: crew.job.id.clone(),
            manifest: Some(manifest.into()),
            member: member.0,
            ticket: ticket.clone(),
            loopback_only,
            precision: seat.fit.precision.into(),
            ladder: seat.fit.ladder.clone(),
            relay_token: String::new(),
            cpu_neighbours: on_cpus()
                .filter(|other| is_same_machine(&participant.lease, &other.lease))
                .count() as u32,
        };
        crew.send(member, command::Body::Open(open), model().chain([manifest]));
    }
    let ports = crew
        .gather(|body| if let Body::Opened(opened) = body { Some(opened.port as u16) } else { None })
        .await?;
    for participant in crew.members.values() {
        let model = crew.manifest.model.files.values().map(|blob| blob.sha256);
        crew.cluster.fleet.remember_cached(&participant.seat.offer.key.agent, model);
    }
    Ok((ports, relay))
}

/// Every picture's latents. Only those that no earlier job has made are encoded.
pub async fn encode(crew: &mut Crew<'_>) -> Result<Vec<Blob>, Stop> {
    let (store, blobs) = (&crew.cluster.store, &crew.cluster.blobs);
    let recipes: Vec<_> =
        crew.manifest.all_pictures().map(|picture| recipe(crew.manifest, picture)).collect();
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
    if !missing.is_empty() {
        crew.job.note(format!("encoding {} pictures", missing.len())).await;
        let tasks = missing.iter().copied().map(task::Kind::Encode).collect();
        let mut batch = Batch::default();
        for (position, latent) in missing.into_iter().zip(crew.share_out(tasks, "encoding pictures").await?) {
            let (recipe, latent) =
                (recipes[position as usize], latent.context("a worker delivered no latents")?);
            batch = batch.put(key::latent(&recipe), &v1::Blob::from(latent));
            latents.insert(recipe, Some(latent));
        }
        store.write(batch).await?;
    }
    Ok(recipes.iter().filter_map(|recipe| latents[recipe]).collect())
}

/// Names everything that a picture's latents depend on. Raise its number if encoding ever changes.
fn recipe(manifest: &Manifest, picture: &Picture) -> Digest {
    let file = |name| manifest.model.files.get(name).map(|blob| blob.sha256.to_string()).unwrap_or_default();
    let (config, weights) = (file(Network::Vae.config()), file(Network::Vae.weights()));
    let tiled = manifest.settings.train.tiled_vae;
    Digest::of(format!("latents 1 {config} {weights} {tiled} {} {}", picture.file.sha256, picture.size))
}

pub async fn load(
    crew: &mut Crew<'_>,
    ports: &Ports,
    latents: Vec<Blob>,
    checkpoint: Option<Checkpoint>,
) -> Result<(), Stop> {
    crew.activity("loading the model".into());
    let state =
        checkpoint.as_ref().map(|checkpoint| Blob::from_wire(checkpoint.state.as_ref())).transpose()?;
    for (&member, from) in &crew.members {
        let peer = |(other, to): (&MemberId, &Participant)| {
            let address = |ip| Some(SocketAddr::new(ip, *ports.get(other)?).to_string());
            Peer {
                member: other.0,
                addresses: ways(&from.lease, &to.lease).into_iter().filter_map(address).collect(),
            }
        };
        let load = Load {
            latents: latents.iter().copied().map(Into::into).collect(),
            checkpoint: checkpoint.clone(),
            peers: crew.members.iter().map(peer).collect(),
        };
        crew.send(member, command::Body::Load(load), latents.iter().copied().chain(state));
    }
    crew.gather(|body| matches!(body, Body::Loaded(_)).then_some(())).await?;
    Ok(())
}

fn is_same_machine(a: &Lease, b: &Lease) -> bool {
    a.host == b.host && a.endpoints.agent == b.endpoints.agent
}

/// The addresses at which one trainer may find another.
fn ways(from: &Lease, to: &Lease) -> Vec<IpAddr> {
    if is_same_machine(from, to) {
        vec![Ipv4Addr::LOCALHOST.into()]
    } else if to.endpoints.agent.is_loopback() {
        // It shares the coordinator's machine, so it is where the caller reaches the coordinator.
        vec![from.endpoints.coordinator]
    } else {
        vec![to.endpoints.agent]
    }
}
