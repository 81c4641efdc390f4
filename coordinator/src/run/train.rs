//! Drives the step protocol's leader. A commit is made in memory, and waits for no disk.

use std::time::{Duration, Instant};

use anyhow::anyhow;
use coord_job::settings::Workers;
use coord_proto::worker::report::Body;
use coord_step::{Action, Committed, Ending, Leader, MemberId, Step, ToMember};

use super::crew::{Crew, WORKING};
use super::roster::{Heard, Stage};
use super::routes::Router;
use super::{Stop, checkpoints, ledger, peers, prepare};
use crate::dispatch::{Answer, Grant};
use crate::scheduler::Observed;

/// A request for more devices is renewed this often, since their worth shrinks with the steps that are left.
const REQUEST_LIFE: Duration = Duration::from_secs(60);

/// Says whether the last step was taken. Otherwise the members wait between two steps.
#[tracing::instrument(skip_all)]
pub async fn train(crew: &mut Crew<'_>, leader: Leader) -> Result<bool, Stop> {
    let (observed, request, router) = Default::default();
    let mut training =
        Training { crew, leader, observed, last_commit: Instant::now(), request, router, is_stopping: false };
    let recalled =
        training.crew.roster.at(WORKING).filter(|(_, one)| one.recall.is_some()).map(|(member, _)| member);
    Vec::from_iter(recalled).into_iter().for_each(|member| training.release(member));
    loop {
        if let Some(ending) = training.act()? {
            training.remember_paces();
            return match ending {
                Ending::Finished => Ok(true),
                Ending::Stopped => Ok(false),
                Ending::Deserted => Err(Stop::Deserted),
                Ending::WrongSlots(member) => Err(anyhow!(
                    "{} summed other samples than it was given; install the same coord everywhere",
                    training.crew.roster.name(member)
                )
                .into()),
            };
        }
        training.listen().await?;
    }
}

struct Training<'a, 'b> {
    crew: &'a mut Crew<'b>,
    leader: Leader,
    observed: Observed,
    router: Router,
    last_commit: Instant,
    /// For more devices, with whom and when it was made.
    request: Option<(Answer, Vec<MemberId>, Instant)>,
    is_stopping: bool,
}

impl Training<'_, '_> {
    fn act(&mut self) -> Result<Option<Ending>, Stop> {
        if self.crew.is_pausing() && !std::mem::replace(&mut self.is_stopping, true) {
            self.leader.stop();
        }
        while let Some(action) = self.leader.poll() {
            if let Action::Send(_, ToMember::Plan(plan)) = &action {
                self.router.prepare(self.crew, plan);
            }
            let Crew { roster, job, cadence, .. } = self.crew;
            match action {
                Action::Send(member, message) => self.crew.send(member, message.into(), []),
                Action::Committed(committed) => self.commit(committed),
                Action::Adopted { applied, journal } => self.adopt(applied, journal)?,
                Action::Entered(member, step) => job.note(format!(
                    "{} takes part after step {}",
                    roster.name(member),
                    cadence.last_step(step.0)
                )),
                Action::Healing { member, from, drift } => job.warn(format!(
                    "the weights on {} have drifted by {drift:.1e}; replacing them with those on {}",
                    roster.name(member),
                    roster.name(from)
                )),
                Action::Released(member) => roster.dismiss(member),
                Action::Expelled(member, reason) => roster.expel(member, reason)?,
                Action::Ended(ending) => return Ok(Some(ending)),
            }
        }
        Ok(None)
    }

    async fn listen(&mut self) -> Result<(), Stop> {
        self.ask_for_devices();
        let granted = async {
            match &mut self.request {
                Some((answer, ..)) => answer.await,
                None => std::future::pending().await,
            }
        };
        let heard = tokio::select! {
            heard = self.crew.hear() => heard?,
            answer = granted => {
                self.request = None;
                return answer.ok().and_then(Result::ok).map_or(Ok(()), |grant| self.reinforce(grant));
            }
        };
        let is_starting =
            |member| self.crew.roster.members.get(&member).is_some_and(|one| one.stage == Stage::Starting);
        match heard {
            Some(Heard::Answer(member, Body::ToLeader(message))) => {
                self.leader.handle(member, message.into())
            }
            Some(Heard::Answer(member, Body::Relayed(peer))) => {
                if self.router.note_relayed(self.crew, member, MemberId(peer)) {
                    self.leader.reroute();
                }
            }
            Some(Heard::Answer(member, Body::Opened(opened))) if is_starting(member) => {
                prepare::joiner(self.crew, member, opened)
            }
            Some(Heard::Answer(member, Body::Loaded(_))) if is_starting(member) => {
                self.crew.roster.set_stage(member, Stage::Active);
                self.leader.join(member, self.crew.demand.slot_pace(self.crew.roster.members[&member].pace));
            }
            Some(Heard::Recalled(member)) if is_starting(member) => self.crew.roster.drop_member(member),
            Some(Heard::Recalled(member)) => self.release(member),
            Some(Heard::Lost(member)) => self.leader.remove(member),
            Some(Heard::Answer(..)) | None => {}
        }
        Ok(())
    }

    fn release(&mut self, member: MemberId) {
        if let Some(one) = self.crew.roster.members.get(&member) {
            self.crew.job.note(format!(
                "letting {} go: {}",
                one.name,
                one.recall.as_deref().unwrap_or_default()
            ));
            self.leader.release(member);
        }
    }

    fn adopt(&mut self, applied: Step, journal: Vec<Committed>) -> Result<(), Stop> {
        let Crew { roster, job, cadence, demand, .. } = self.crew;
        let applied = Step(cadence.last_step(applied.0));
        let journal =
            journal.iter().flat_map(|round| ledger::steps_of(round, cadence, demand.batch)).collect();
        if applied.0 < checkpoints::newest_step(job) {
            job.note(format!("the workers that came back are at step {applied}, behind the last checkpoint"));
            return Err(Stop::Yielded);
        }
        roster.deliveries.adopt(job, applied, journal);
        let names: Vec<_> = roster.at(WORKING).map(|(_, one)| one.name.as_str()).collect();
        job.note(format!("going on after step {applied} with {}", names.join(", ")));
        Ok(())
    }

    fn commit(&mut self, committed: Committed) {
        let Crew { roster, job, demand, cadence, .. } = self.crew;
        let seconds = std::mem::replace(&mut self.last_commit, Instant::now()).elapsed().as_secs_f64();
        self.observed.record(committed.shares.len(), seconds, committed.busy_seconds);
        let step = cadence.last_step(committed.step.0);
        let (workers, busy_seconds) = (committed.shares.len(), committed.busy_seconds);
        tracing::debug!(job = job.id, step, workers, busy_seconds, "committed");
        let devices =
            committed.shares.iter().filter_map(|(member, _)| Some(&roster.members.get(member)?.lease.device));
        for (device, failure) in roster.blame.committed(step, devices) {
            roster.set_aside(&device, &failure);
        }
        // They have missed a step. Their devices can join afresh.
        let left_behind = roster.at(&[Stage::Absent, Stage::Returned]).map(|(member, _)| member);
        let was_without = |member: &MemberId| committed.shares.iter().all(|(other, _)| other != member);
        Vec::from_iter(left_behind.filter(was_without))
            .into_iter()
            .for_each(|member| roster.drop_member(member));
        let steps = ledger::steps_of(&committed, cadence, demand.batch);
        roster.cluster.metrics.count("step_committed", steps.len());
        let each = seconds / steps.len() as f64;
        steps.into_iter().for_each(|step| roster.deliveries.commit(job, step, Some(each)));
        let paces = Vec::from_iter(self.leader.paces());
        job.record.send_modify(|record| ledger::show_shares(record, &committed, &paces, cadence));

        if demand.cluster.workers == Workers::Auto
            && roster.members.values().all(|one| one.recall.is_none())
            && let Some((member, reason)) = self.observed.laggard(&paces, cadence.slots())
            && let Some(one) = roster.members.get_mut(&member)
        {
            one.recall = Some(reason);
            roster.laggards.push(one.lease.device.clone());
            self.release(member);
        }
    }

    fn ask_for_devices(&mut self) {
        let crew = &mut *self.crew;
        if self.is_stopping || !crew.demand.may_be_shared() || crew.latents.is_empty() {
            return self.request = None;
        }
        let members: Vec<_> = crew
            .roster
            .at(WORKING)
            .filter(|(_, one)| one.recall.is_none())
            .map(|(member, _)| member)
            .collect();
        if self
            .request
            .as_ref()
            .is_none_or(|(_, asked_for, at)| *asked_for != members || at.elapsed() > REQUEST_LIFE)
        {
            let staying = peers::locate(crew).into_iter().filter(|one| members.contains(&one.member));
            let team: Vec<_> =
                staying.map(|one| (one.offer, crew.roster.members[&one.member].pace)).collect();
            let ask = |team| {
                (crew.cluster.queue.ask(crew.roster.request(crew.demand, team)), members, Instant::now())
            };
            self.request = Some(team).filter(|team| !team.is_empty()).map(ask);
        }
    }

    fn reinforce(&mut self, mut grant: Grant) -> Result<(), Stop> {
        // One may have failed the job since it asked.
        let shunned = self.crew.roster.blame.shunned();
        grant.seats.retain(|(_, lease)| !shunned.contains(&lease.device));
        Ok(prepare::open(self.crew, grant)?)
    }

    /// The next job of this kind is planned from what this one measured.
    fn remember_paces(&self) {
        for (member, pace) in self.leader.paces() {
            if let Some(one) = self.crew.roster.members.get(&member) {
                let factor = pace.seconds(1) / self.crew.demand.slot_pace(one.pace).seconds(1);
                self.crew.cluster.fleet.remember_slowdown(&one.lease.device, self.crew.demand.kind, factor);
            }
        }
    }
}
