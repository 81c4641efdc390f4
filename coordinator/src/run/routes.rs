//! Sends each epoch's members their all-reduce routes, and tracks the pairs that cannot reach each other.

use std::collections::{BTreeMap, HashSet};

use coord_collective::Topology;
use coord_proto::worker::{Route, command};
use coord_step::{Epoch, MemberId, Pace, Plan, Term};

use super::job_run::JobRun;
use super::peers;
use crate::scheduler::{self, Offer};

#[derive(Default)]
pub struct Router {
    epoch: Option<(Term, Epoch)>,
    members: Vec<MemberId>,
    topology: Topology,
    buckets: u32,
    relayed: HashSet<(MemberId, MemberId)>,
    logged: Vec<String>,
}

impl Router {
    /// Call this before sending a plan. It sends new routes if the plan begins an epoch, and returns whether it does.
    pub fn prepare(
        &mut self,
        run: &JobRun,
        plan: &Plan,
        paces: impl Iterator<Item = (MemberId, Pace)>,
    ) -> bool {
        let epoch = Some((plan.stamp.term, plan.stamp.epoch));
        if std::mem::replace(&mut self.epoch, epoch) == epoch {
            return false;
        }
        self.members = plan.members();
        self.topology = self.plan_routes(run);
        let paces = BTreeMap::from_iter(paces);
        let members = plan.shares.iter().filter_map(|(member, share)| Some((*paces.get(member)?, *share)));
        self.buckets = if run.cadence.is_local() { 1 } else { scheduler::overlap(&self.topology, members).0 };
        let ids: Vec<_> = self.members.iter().map(|member| member.0).collect();
        for (at, &member) in self.members.iter().enumerate().filter(|_| ids.len() > 1) {
            run.send(
                member,
                command::Body::Route(Route {
                    stamp: Some(plan.stamp.into()),
                    buckets: self.buckets,
                    ..self.topology.route(at, &ids)
                }),
                [],
            );
        }
        let lines = self.describe(run);
        lines.iter().filter(|line| !self.logged.contains(line)).for_each(|line| run.job.note(line));
        self.logged = lines;
        true
    }

    pub fn overlaps_exchange(&self) -> bool {
        self.buckets > 1
    }

    /// Records that two members need the relay, and returns whether another topology would now be better.
    pub fn note_relayed(&mut self, run: &JobRun, member: MemberId, peer: MemberId) -> bool {
        if !self.relayed.insert((member.min(peer), member.max(peer))) {
            return false;
        }
        let [name, other] = [member, peer].map(|member| run.group.name(member));
        run.job.note(format!(
            "{name} cannot reach {other}, nor be reached by it; its gradients go through the coordinator"
        ));
        let Topology { parents, ring, .. } = self.plan_routes(run);
        self.members.len() > 2
            && (parents, ring) != (self.topology.parents.clone(), self.topology.ring.clone())
    }

    fn plan_routes(&self, run: &JobRun) -> Topology {
        let located = peers::locate(run);
        // A member whose agent has disconnected gets a placeholder, until the leader learns of its loss.
        let gone = Offer::default();
        let info = |member: &MemberId| {
            located.iter().find(|peer| peer.member == *member).map_or(&gone, |peer| &peer.device)
        };
        let is_relayed =
            |a: usize, b: usize| self.relayed.contains(&(self.members[a.min(b)], self.members[a.max(b)]));
        scheduler::topology(run.demand, &Vec::from_iter(self.members.iter().map(info)), is_relayed)
    }

    /// Lines for the job's log about the topology; none for a plain ring.
    fn describe(&self, run: &JobRun) -> Vec<String> {
        let names = |positions: &[usize]| {
            Vec::from_iter(positions.iter().map(|&at| run.group.name(self.members[at]))).join(", ")
        };
        let groups = self
            .topology
            .groups
            .iter()
            .map(|group| format!("{} reduce through their vendor's library", names(group)));
        let sums = (0..self.members.len()).filter_map(|at| {
            let children: Vec<_> = self
                .topology
                .parents
                .iter()
                .filter(|&(_, &parent)| parent == at)
                .map(|(&child, _)| child)
                .collect();
            (!children.is_empty())
                .then(|| format!("{} sums and relays the gradients of {}", names(&[at]), names(&children)))
        });
        let overlap =
            self.overlaps_exchange().then(|| "gradients are exchanged during the backward pass".into());
        groups.chain(sums).chain(overlap).collect()
    }
}
