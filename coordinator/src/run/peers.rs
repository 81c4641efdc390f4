//! Where a job's trainers find each other.

use coord_proto::worker::{Peer, Peers, command};
use coord_step::MemberId;

use super::crew::{Crew, WORKING};
use crate::fleet::Endpoints;
use crate::scheduler::Offer;

pub struct Whereabouts {
    pub member: MemberId,
    pub offer: Offer,
    endpoints: Endpoints,
    port: u16,
}

pub fn locate(crew: &Crew) -> Vec<Whereabouts> {
    let located = crew.roster.at(WORKING).filter_map(|(member, one)| {
        let (offer, endpoints) = crew.cluster.fleet.locate(&one.lease.device)?;
        Some(Whereabouts { member, offer, endpoints, port: one.port })
    });
    located.collect()
}

/// Tells every trainer that listens where the others do.
pub fn introduce(crew: &Crew) {
    let listening: Vec<_> = locate(crew).into_iter().filter(|one| one.port != 0).collect();
    for from in &listening {
        let peer = |to: &Whereabouts| Peer {
            member: to.member.0,
            addresses: to.endpoints.addresses_from(&from.endpoints, to.port),
        };
        crew.send(
            from.member,
            command::Body::Peers(Peers { peers: listening.iter().map(peer).collect() }),
            [],
        );
    }
}
