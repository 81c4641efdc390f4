//! Plans the all-reduce's topology and estimates its time, as a pure function of the members' links.

use std::collections::BTreeMap;

use coord_proto::worker::Route;

/// The bandwidth within one host: out of a device, through TLS and loopback, and into another device.
const HOST_BYTES_PER_SECOND: f64 = 1e9;
/// The least bandwidth assumed within a site, that of gigabit Ethernet. Only each agent's link to the
/// coordinator is measured, and it may be slower.
const SITE_BYTES_PER_SECOND: f64 = 115e6;
const HOP_SECONDS: f64 = 2e-4;
/// A relayed stream crosses the coordinator's link twice, in and out.
const RELAY_COST_FACTOR: f64 = 2.0;

/// One member's location and links.
#[derive(Clone, Copy, Debug)]
pub struct RankInfo<'a> {
    pub host: &'a str,
    /// The trusted network named by the agent's `--site`; empty if none.
    pub site: &'a str,
    /// The member's collective library (`nccl` or `rccl`) and its version.
    pub library: Option<(&'a str, u32)>,
    /// The uplink bandwidth.
    pub bytes_per_second: f64,
    pub round_trip_seconds: f64,
}

impl RankInfo<'_> {
    /// Members with equal localities share a fast network: a site or, without one, a host.
    fn locality(&self) -> (&str, &str) {
        (self.site, if self.site.is_empty() { self.host } else { "" })
    }
}

/// The shape of an all-reduce. A member is identified by its index in the ranks given to [`plan_routes`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Topology {
    /// The groups that reduce through NCCL or RCCL. Only each group's first member appears in `parents` and
    /// `ring`.
    pub groups: Vec<Vec<usize>>,
    /// A map from child to parent.
    pub parents: BTreeMap<usize, usize>,
    /// The trees' roots, in ring order. A single root is the hub of a star.
    pub ring: Vec<usize>,
    /// The estimated time of one all-reduce.
    pub seconds: f64,
    /// The part of that which does not depend on the bytes.
    pub latency_seconds: f64,
}

fn partition<K: PartialEq>(
    members: impl Iterator<Item = usize>,
    key: impl Fn(usize) -> K,
) -> Vec<Vec<usize>> {
    let mut parts: Vec<Vec<usize>> = Vec::new();
    for member in members {
        match parts.iter_mut().find(|part| key(part[0]) == key(member)) {
            Some(part) => part.push(member),
            None => parts.push(vec![member]),
        }
    }
    parts
}

/// The fastest topology for an all-reduce of `bytes`. `is_relayed` says which pairs are known to reach each
/// other only through the coordinator.
pub fn plan_routes(ranks: &[RankInfo], bytes: f64, is_relayed: impl Fn(usize, usize) -> bool) -> Topology {
    let mut topology = Topology::default();
    let localities = partition(0..ranks.len(), |at| ranks[at].locality());
    let (mut roots, mut local_seconds) = (Vec::new(), 0f64);
    for members in &localities {
        let kinds = partition(members.iter().copied(), |at| ranks[at].library.ok_or(at));
        let mut heads: Vec<_> = kinds.iter().map(|kind| kind[0]).collect();
        // Members of one host are made neighbours, so that the link between two hosts is crossed once.
        heads.sort_by_key(|&at| ranks[at].host);
        topology.groups.extend(kinds.into_iter().filter(|kind| kind.len() > 1));
        let hops = 2.0 * (members.len() - 1) as f64;
        let measured =
            members.iter().map(|&at| ranks[at].bytes_per_second).fold(HOST_BYTES_PER_SECOND, f64::min);
        let is_one_host = members.iter().all(|&at| ranks[at].host == ranks[members[0]].host);
        let rate = if is_one_host { HOST_BYTES_PER_SECOND } else { measured.max(SITE_BYTES_PER_SECOND) };
        local_seconds = local_seconds.max(hops * (bytes / members.len() as f64 / rate + HOP_SECONDS));
        if localities.len() == 1 {
            return Topology {
                ring: heads,
                seconds: local_seconds,
                latency_seconds: hops * HOP_SECONDS,
                ..topology
            };
        }
        // In a chain, no link within the locality carries more than one copy each way.
        topology.parents.extend(heads.windows(2).map(|pair| (pair[1], pair[0])));
        roots.push(heads[0]);
    }

    let rate = |at: usize| ranks[at].bytes_per_second.min(HOST_BYTES_PER_SECOND);
    let cost_factor = |a, b| if is_relayed(a, b) { RELAY_COST_FACTOR } else { 1.0 };
    let hop = HOP_SECONDS + roots.iter().map(|&at| ranks[at].round_trip_seconds / 2.0).fold(0.0, f64::max);
    let ring = ring_order(&roots, &is_relayed);
    let (count, hops) = (ring.len() as f64, 2.0 * ring.len().saturating_sub(1) as f64);
    let edges = ring.iter().zip(ring.iter().cycle().skip(1));
    let ring_seconds = hops
        * (edges.map(|(&from, &to)| cost_factor(from, to) * bytes / count / rate(from)).fold(0.0, f64::max)
            + hop);
    let hub_seconds = |hub: usize| {
        let spokes = roots.iter().filter(|&&other| other != hub);
        let slowest =
            spokes.clone().map(|&spoke| cost_factor(spoke, hub) * bytes / rate(spoke)).fold(0.0, f64::max);
        slowest.max(spokes.map(|&spoke| cost_factor(spoke, hub)).sum::<f64>() * bytes / rate(hub)) + 2.0 * hop
    };
    let hub = roots.iter().map(|&hub| (hub, hub_seconds(hub))).min_by(|a, b| a.1.total_cmp(&b.1));
    match hub.filter(|&(_, seconds)| roots.len() > 2 && seconds < ring_seconds) {
        Some((hub, seconds)) => {
            topology.parents.extend(roots.iter().filter(|&&other| other != hub).map(|&spoke| (spoke, hub)));
            Topology {
                ring: vec![hub],
                seconds: seconds.max(local_seconds),
                latency_seconds: 2.0 * hop,
                ..topology
            }
        }
        None => Topology {
            ring,
            seconds: ring_seconds.max(local_seconds),
            latency_seconds: hops * hop,
            ..topology
        },
    }
}

/// Orders the ring so that, where possible, members that need the relay to reach each other are not
/// neighbours.
fn ring_order(roots: &[usize], is_relayed: &impl Fn(usize, usize) -> bool) -> Vec<usize> {
    let relayed_peers = |at: usize| roots.iter().filter(|&&other| is_relayed(at, other)).count();
    let (mut left, mut ring) = (roots.to_vec(), Vec::<usize>::new());
    left.sort_by_cached_key(|&at| std::cmp::Reverse(relayed_peers(at)));
    while !left.is_empty() {
        let next = left.iter().position(|&at| ring.last().is_none_or(|&last| !is_relayed(last, at)));
        ring.push(left.remove(next.unwrap_or(0)));
    }
    ring
}

impl Topology {
    /// The route of the member at index `at`. `ids` maps each index to a member id.
    pub fn route(&self, at: usize, ids: &[u32]) -> Route {
        let to_ids = |members: &[usize]| members.iter().map(|&member| ids[member]).collect();
        Route {
            stamp: None,
            buckets: 0,
            group: self
                .groups
                .iter()
                .find(|group| group.contains(&at))
                .map(|group| to_ids(group))
                .unwrap_or_default(),
            parent: self.parents.get(&at).map(|&parent| ids[parent]),
            children: self
                .parents
                .iter()
                .filter(|&(_, &parent)| parent == at)
                .map(|(&child, _)| ids[child])
                .collect(),
            ring: if self.ring.len() > 1 && self.ring.contains(&at) {
                to_ids(&self.ring)
            } else {
                Vec::new()
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(host: &str, megabits: f64) -> RankInfo<'_> {
        RankInfo {
            host,
            site: "",
            library: None,
            bytes_per_second: megabits * 125e3,
            round_trip_seconds: 0.0,
        }
    }

    fn topology(ranks: &[RankInfo]) -> Topology {
        plan_routes(ranks, 1e8, |_, _| false)
    }

    #[test]
    fn a_group_shares_a_library_its_version_and_a_locality() {
        let card = |host, site, library| RankInfo { site, library: Some(library), ..rank(host, 1000.0) };
        let (nccl, newer, rccl) = (("nccl", 22809), ("nccl", 23007), ("rccl", 22809));
        let cards = [
            card("a", "", nccl),
            card("a", "", rccl),
            card("a", "", nccl),
            card("a", "", newer),
            card("b", "", nccl),
            card("c", "lab", rccl),
            card("d", "lab", rccl),
        ];
        assert_eq!(topology(&cards).groups, [[0, 2], [5, 6]]);
    }

    #[test]
    fn one_sum_for_each_site_crosses_the_slow_link() {
        let at_home = |host| RankInfo { site: "home", ..rank(host, 20.0) };
        let Topology { parents, ring, seconds, .. } =
            topology(&[at_home("a"), rank("rented", 1000.0), at_home("b"), at_home("a")]);
        assert_eq!(
            (Vec::from_iter(parents), ring, seconds.round()),
            (vec![(2, 3), (3, 0)], vec![0, 1], 40.0)
        );
    }

    #[test]
    fn equals_form_a_ring_and_homes_go_through_a_better_connected_member() {
        let equals = topology(&["a", "b", "c"].map(|host| rank(host, 20.0)));
        assert_eq!((equals.ring, equals.seconds.round()), (vec![0, 1, 2], 53.0));
        let mixed = topology(&[rank("a", 20.0), rank("rented", 1000.0), rank("b", 20.0)]);
        assert_eq!((&mixed.ring, mixed.seconds.round()), (&vec![1], 40.0));
        assert_eq!(mixed.route(1, &[7, 8, 9]), Route { children: vec![7, 9], ..Default::default() });
    }

    #[test]
    fn members_that_cannot_reach_each_other_are_kept_apart() {
        let ranks = ["a", "b", "c", "d"].map(|host| rank(host, 100.0));
        let first_two = |a: usize, b: usize| a != b && a.max(b) < 2;
        assert_eq!(plan_routes(&ranks, 1e8, first_two).ring, [0, 2, 1, 3]);
        assert_eq!(plan_routes(&ranks[..3], 1e8, first_two).ring, [2]);
    }
}
