//! Tells the members of each epoch which way their gradients go, and learns which cannot reach each other.

use std::collections::HashSet;

use coord_collective::Topology;
use coord_proto::worker::{Route, command};
use coord_step::{Epoch, MemberId, Plan, Term};

use super::crew::Crew;
use super::peers;
use crate::scheduler::{self, Offer};

#[derive(Default)]
pub struct Router {
    epoch: Option<(Term, Epoch)>,
    members: Vec<MemberId>,
    layout: Topology,
    relayed: HashSet<(MemberId, MemberId)>,
    told: Vec<String>,
}

impl Router {
    /// Comes before each plan is sent.
    pub fn prepare(&mut self, crew: &Crew, plan: &Plan) {
        let epoch = Some((plan.stamp.term, plan.stamp.epoch));
        if std::mem::replace(&mut self.epoch, epoch) == epoch {
            return;
        }
        self.members = plan.members();
        self.layout = self.plan_routes(crew);
        let ids: Vec<_> = self.members.iter().map(|member| member.0).collect();
        for (at, &member) in self.members.iter().enumerate().filter(|_| ids.len() > 1) {
            crew.send(
                member,
                command::Body::Route(Route { stamp: Some(plan.stamp.into()), ..self.layout.route(at, &ids) }),
                [],
            );
        }
        let lines = self.describe(crew);
        lines.iter().filter(|line| !self.told.contains(line)).for_each(|line| crew.job.note(line));
        self.told = lines;
    }

    /// Says whether another route would now be better.
    pub fn note_relayed(&mut self, crew: &Crew, member: MemberId, peer: MemberId) -> bool {
        if !self.relayed.insert((member.min(peer), member.max(peer))) {
            return false;
        }
        let [name, other] = [member, peer].map(|member| crew.roster.name(member));
        crew.job.note(format!(
            "{name} cannot reach {other}, nor be reached by it; its gradients go through the coordinator"
        ));
        let Topology { parents, ring, .. } = self.plan_routes(crew);
        self.members.len() > 2 && (parents, ring) != (self.layout.parents.clone(), self.layout.ring.clone())
    }

    fn plan_routes(&self, crew: &Crew) -> Topology {
        let located = peers::locate(crew);
        // The loss of one whose agent has gone is on its way.
        let gone = Offer::default();
        let offer = |member: &MemberId| {
            located.iter().find(|one| one.member == *member).map_or(&gone, |one| &one.offer)
        };
        let is_relayed =
            |a: usize, b: usize| self.relayed.contains(&(self.members[a.min(b)], self.members[a.max(b)]));
        scheduler::layout(crew.demand, &Vec::from_iter(self.members.iter().map(offer)), is_relayed)
    }

    /// A plain ring needs no words.
    fn describe(&self, crew: &Crew) -> Vec<String> {
        let names = |positions: &[usize]| {
            Vec::from_iter(positions.iter().map(|&at| crew.roster.name(self.members[at]))).join(", ")
        };
        let groups = self
            .layout
            .groups
            .iter()
            .map(|group| format!("{} reduce through their vendor's library", names(group)));
        let sums = (0..self.members.len()).filter_map(|at| {
            let children: Vec<_> = self
                .layout
                .parents
                .iter()
                .filter(|&(_, &parent)| parent == at)
                .map(|(&child, _)| child)
                .collect();
            (!children.is_empty())
                .then(|| format!("{} sums and relays the gradients of {}", names(&[at]), names(&children)))
        });
        groups.chain(sums).collect()
    }
}
