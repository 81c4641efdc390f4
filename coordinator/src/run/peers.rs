//! Tells a job's trainers each other's addresses.

use coord_proto::worker::{Peer, Peers, command};
use coord_step::MemberId;

use super::job_run::{JobRun, WORKING};
use crate::fleet::Endpoints;
use crate::scheduler::Offer;

pub struct MemberLocation {
    pub member: MemberId,
    pub device: Offer,
    endpoints: Endpoints,
    port: u16,
}

pub fn locate(run: &JobRun) -> Vec<MemberLocation> {
    let located = run.group.at(WORKING).filter_map(|(member, trainer)| {
        let (info, endpoints) = run.cluster.fleet.locate(&trainer.lease.device)?;
        Some(MemberLocation { member, device: info, endpoints, port: trainer.port })
    });
    located.collect()
}

/// Sends each listening trainer the addresses of all of them.
pub fn send_addresses(run: &JobRun) {
    let listening: Vec<_> = locate(run).into_iter().filter(|peer| peer.port != 0).collect();
    for from in &listening {
        let peer = |to: &MemberLocation| Peer {
            member: to.member.0,
            addresses: to.endpoints.addresses_from(&from.endpoints, to.port),
        };
        run.send(
            from.member,
            command::Body::Peers(Peers { peers: listening.iter().map(peer).collect() }),
            [],
        );
    }
}
