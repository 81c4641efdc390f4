//! Drives the step protocol's leader. A commit is made in memory, and waits for no disk.

use std::time::{Duration, Instant};

use anyhow::anyhow;
use coord_job::settings::Workers;
use coord_proto::worker::report::Body;
use coord_step::{Action, Committed, Ending, Leader, MemberId, Step, ToMember};

use super::job_run::{JobRun, WORKING};
use super::routes::Router;
use super::worker_group::{MemberEvent, Stage};
use super::{Stop, checkpoints, missing, peers, prepare, stats};
use crate::queue::{Allocation, PendingAllocation};
use crate::scheduler::StepTimes;

/// A request for more devices is renewed this often, since their benefit shrinks with the remaining steps.
const REQUEST_LIFETIME: Duration = Duration::from_secs(60);

/// Returns whether the last step was committed. If not, the members are waiting between two steps.
#[tracing::instrument(skip_all)]
pub async fn train(run: &mut JobRun<'_>, leader: Leader) -> Result<bool, Stop> {
    let (step_times, request, router) = Default::default();
    let mut training = Training {
        run,
        leader,
        step_times,
        last_commit: Instant::now(),
        request,
        router,
        ranks: Vec::new(),
        is_stopping: false,
    };
    let evicted = training
        .run
        .group
        .at(WORKING)
        .filter(|(_, trainer)| trainer.eviction.is_some())
        .map(|(member, _)| member);
    Vec::from_iter(evicted).into_iter().for_each(|member| training.release(member));
    loop {
        if let Some(ending) = training.act()? {
            training.remember_paces();
            return match ending {
                Ending::Finished => Ok(true),
                Ending::Stopped => Ok(false),
                Ending::Deserted => Err(Stop::AllWorkersLost),
                Ending::WrongSlots(member) => Err(anyhow!(
                    "{} summed other samples than it was given; install the same coord everywhere",
                    training.run.group.name(member)
                )
                .into()),
            };
        }
        training.listen().await?;
    }
}

struct Training<'a, 'b> {
    run: &'a mut JobRun<'b>,
    leader: Leader,
    step_times: StepTimes,
    router: Router,
    last_commit: Instant,
    /// The open request for more devices, the members that it assumed, and when it was made.
    request: Option<(PendingAllocation, Vec<MemberId>, Instant)>,
    /// The member that makes each rank's outputs of the last commit.
    ranks: Vec<MemberId>,
    is_stopping: bool,
}

impl Training<'_, '_> {
    fn act(&mut self) -> Result<Option<Ending>, Stop> {
        if self.run.is_pausing() && !std::mem::replace(&mut self.is_stopping, true) {
            self.leader.stop();
        }
        while let Some(action) = self.leader.poll() {
            if let Action::Send(_, ToMember::Plan(plan)) = &action
                && self.router.prepare(self.run, plan, self.leader.paces())
            {
                let round_trips =
                    peers::locate(self.run).into_iter().map(|peer| peer.device.link.round_trip_seconds);
                self.leader.set_round_trip(round_trips.fold(0.0, f64::max));
                self.leader.set_overlap(self.router.overlaps_exchange());
            }
            let JobRun { group, job, cadence, .. } = self.run;
            match action {
                Action::Send(member, message) => self.run.send(member, message.into(), []),
                Action::Committed(committed) => self.commit(committed),
                Action::Adopted { applied, journal } => self.adopt(applied, journal)?,
                Action::Entered(member, step) => job.note(format!(
                    "{} takes part after step {}",
                    group.name(member),
                    cadence.last_step(step.0)
                )),
                Action::Healing { member, from, drift } => job.warn(format!(
                    "the weights on {} have drifted by {drift:.1e}; replacing them with those on {}",
                    group.name(member),
                    group.name(from)
                )),
                Action::Released(member) => group.close_member(member),
                Action::Expelled(member, reason) => group.expel(member, reason)?,
                Action::Ended(ending) => return Ok(Some(ending)),
            }
        }
        Ok(None)
    }

    async fn listen(&mut self) -> Result<(), Stop> {
        self.ask_for_devices();
        let allocated = async {
            match &mut self.request {
                Some((answer, ..)) => answer.await,
                None => std::future::pending().await,
            }
        };
        let event = tokio::select! {
            event = self.run.poll_event() => event?,
            answer = allocated => {
                self.request = None;
                return answer.ok().and_then(Result::ok).map_or(Ok(()), |allocation| self.scale_up(allocation));
            }
        };
        let is_starting = |member| {
            self.run.group.members.get(&member).is_some_and(|trainer| trainer.stage == Stage::Starting)
        };
        match event {
            Some(MemberEvent::Report(member, Body::ToLeader(message))) => {
                self.leader.handle(member, message.into())
            }
            Some(MemberEvent::Report(member, Body::Relayed(peer))) => {
                if self.router.note_relayed(self.run, member, MemberId(peer)) {
                    self.leader.reroute();
                }
            }
            Some(MemberEvent::Report(member, Body::Opened(opened))) if is_starting(member) => {
                prepare::load_joiner(self.run, member, opened)
            }
            Some(MemberEvent::Report(member, Body::Loaded(_))) if is_starting(member) => {
                self.run.group.set_stage(member, Stage::Active);
                self.leader.join(member, self.run.demand.slot_pace(self.run.group.members[&member].pace));
            }
            Some(MemberEvent::Evicted(member)) if is_starting(member) => self.run.group.drop_member(member),
            Some(MemberEvent::Evicted(member)) => self.release(member),
            Some(MemberEvent::Lost(member)) => {
                let members = Vec::from_iter(self.leader.paces().map(|(member, _)| member));
                // A lone member makes its own outputs, and may be ahead of the job's step.
                if members.len() > 1 {
                    missing::hand_over(self.run, &mut self.ranks, member, &members);
                }
                self.leader.remove(member);
            }
            Some(MemberEvent::Report(..)) | None => {}
        }
        Ok(())
    }

    fn release(&mut self, member: MemberId) {
        if let Some(trainer) = self.run.group.members.get(&member) {
            self.run.job.note(format!(
                "letting {} go: {}",
                trainer.name,
                trainer.eviction.as_deref().unwrap_or_default()
            ));
            self.leader.release(member);
        }
    }

    fn adopt(&mut self, applied: Step, journal: Vec<Committed>) -> Result<(), Stop> {
        let JobRun { group, job, cadence, demand, .. } = self.run;
        let applied = Step(cadence.last_step(applied.0));
        let journal =
            journal.iter().flat_map(|round| stats::steps_of(round, cadence, demand.batch)).collect();
        if applied.0 < checkpoints::newest_step(job) {
            job.note(format!("the workers that came back are at step {applied}, behind the last checkpoint"));
            return Err(Stop::Yielded);
        }
        group.outputs.adopt(job, applied, journal);
        let names: Vec<_> = group.at(WORKING).map(|(_, trainer)| trainer.name.as_str()).collect();
        job.note(format!("going on after step {applied} with {}", names.join(", ")));
        Ok(())
    }

    fn commit(&mut self, committed: Committed) {
        let JobRun { group, job, demand, cadence, .. } = self.run;
        let seconds = std::mem::replace(&mut self.last_commit, Instant::now()).elapsed().as_secs_f64();
        self.step_times.record(committed.shares.len(), seconds, committed.busy_seconds);
        job.set_reason("");
        self.ranks = committed.shares.iter().map(|&(member, _)| member).collect();
        let step = cadence.last_step(committed.step.0);
        let (workers, Committed { busy_seconds, mean_busy_seconds, .. }) =
            (committed.shares.len(), &committed);
        tracing::debug!(job = job.id, step, workers, busy_seconds, mean_busy_seconds, shares = ?Vec::from_iter(committed.shares.iter().map(|share| share.1)), "committed");
        let devices =
            committed.shares.iter().filter_map(|(member, _)| Some(&group.members.get(member)?.lease.device));
        for (device, failure) in group.failures.record_commit(step, devices) {
            group.quarantine(&device, &failure);
        }
        // Members that have missed a step are dropped. Their devices can join again as new members.
        let left_behind = group.at(&[Stage::Absent, Stage::Returned]).map(|(member, _)| member);
        let was_without = |member: &MemberId| committed.shares.iter().all(|(other, _)| other != member);
        Vec::from_iter(left_behind.filter(was_without))
            .into_iter()
            .for_each(|member| group.drop_member(member));
        let steps = stats::steps_of(&committed, cadence, demand.batch);
        group.cluster.metrics.count("step_committed", steps.len());
        let each = seconds / steps.len() as f64;
        steps.into_iter().for_each(|step| group.outputs.commit(job, step, Some(each)));
        let paces = Vec::from_iter(self.leader.paces());
        job.record.send_modify(|record| stats::record_shares(record, &committed, &paces, cadence));

        if demand.cluster.workers == Workers::Auto
            && group.members.values().all(|trainer| trainer.eviction.is_none())
            && let Some((member, reason)) = self.step_times.straggler(&paces, cadence.slots())
            && let Some(trainer) = group.members.get_mut(&member)
        {
            trainer.eviction = Some(reason);
            group.stragglers.push(trainer.lease.device.clone());
            self.release(member);
        }
    }

    fn ask_for_devices(&mut self) {
        let run = &mut *self.run;
        if self.is_stopping || !run.demand.may_be_shared() || run.encodings.is_empty() {
            return self.request = None;
        }
        let members: Vec<_> = run
            .group
            .at(WORKING)
            .filter(|(_, trainer)| trainer.eviction.is_none())
            .map(|(member, _)| member)
            .collect();
        if self
            .request
            .as_ref()
            .is_none_or(|(_, asked_for, at)| *asked_for != members || at.elapsed() > REQUEST_LIFETIME)
        {
            let staying = peers::locate(run).into_iter().filter(|peer| members.contains(&peer.member));
            let team: Vec<_> =
                staying.map(|peer| (peer.device, run.group.members[&peer.member].pace)).collect();
            let ask = |team| {
                (run.cluster.queue.submit(run.group.request(run.demand, team)), members, Instant::now())
            };
            self.request = Some(team).filter(|team| !team.is_empty()).map(ask);
        }
    }

    fn scale_up(&mut self, mut allocation: Allocation) -> Result<(), Stop> {
        // A device may have failed the job since the request was made.
        let excluded = self.run.group.failures.excluded();
        allocation.assignments.retain(|(_, lease)| !excluded.contains(&lease.device));
        Ok(prepare::open(self.run, allocation)?)
    }

    /// Records the measured speeds, from which later jobs with the same `speed_key` are planned.
    fn remember_paces(&self) {
        for (member, pace) in self.leader.paces() {
            if let Some(trainer) = self.run.group.members.get(&member) {
                let factor = pace.seconds(1) / self.run.demand.slot_pace(trainer.pace).seconds(1);
                self.run.cluster.fleet.remember_slowdown(
                    &trainer.lease.device,
                    self.run.demand.speed_key,
                    factor,
                );
            }
        }
    }
}
