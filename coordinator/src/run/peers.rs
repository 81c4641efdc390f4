//! Where a job's trainers find each other.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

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
            addresses: vec![SocketAddr::new(way(from, to), to.port).to_string()],
        };
        crew.send(
            from.member,
            command::Body::Peers(Peers { peers: listening.iter().map(peer).collect() }),
            [],
        );
    }
}

fn way(from: &Whereabouts, to: &Whereabouts) -> IpAddr {
    if from.offer.host == to.offer.host {
        Ipv4Addr::LOCALHOST.into()
    } else if to.endpoints.agent.is_loopback() {
        // It shares the coordinator's machine, so it is where the caller reaches the coordinator.
        from.endpoints.coordinator
    } else {
        to.endpoints.agent
    }
}
