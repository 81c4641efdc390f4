//! A job's trainers, which outlive connections, leaders and coordinators. Handles the events that can arrive
//! in any phase.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use coord_collective::TicketIssuer;
use coord_proto::printable;
use coord_proto::worker::report::Body;
use coord_proto::worker::{Empty, Fault, command, fault};
use coord_step::{MemberId, Pace};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::outputs::Outputs;
use super::{checkpoints, stats};
use crate::access::{Role, TemporarySecret};
use crate::cluster::Cluster;
use crate::failures::{FailureTracker, Verdict};
use crate::fleet::{Event, Lease, LeaseHolder, WorkerId};
use crate::jobs::Job;
use crate::queue::DeviceRequest;
use crate::scheduler::{Assignment, Demand, DeviceKey, History, Team};
use crate::store::{MemberRecord, RunRecord};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// The trainer has not loaded the job yet.
    Starting,
    /// The trainer is a member under the current leader.
    Active,
    /// The trainer's agent is disconnected.
    Absent,
    /// The agent has reconnected, but the trainer has missed messages. Only a new leader can take it over.
    Returned,
    /// The trainer is closing or has failed, and may still be uploading files.
    Leaving,
}

pub struct TrainerHandle {
    pub lease: Lease,
    pub name: String,
    pub stage: Stage,
    pub pace: Pace,
    pub port: u16,
    /// The reason for a pending eviction.
    pub eviction: Option<String>,
    pub price_per_hour: f64,
    /// The GPU driver's memory, which the self-test measured and the trainer's own figures leave out.
    driver_bytes: u64,
    /// Opens the relay to this trainer, until the handle is dropped.
    relay: Option<TemporarySecret>,
}

#[expect(clippy::large_enum_variant, reason = "nearly every event is a report")]
pub enum MemberEvent {
    Report(MemberId, Body),
    Lost(MemberId),
    Evicted(MemberId),
}

pub struct WorkerGroup {
    pub cluster: Arc<Cluster>,
    pub job: Arc<Job>,
    pub members: BTreeMap<MemberId, TrainerHandle>,
    pub failures: FailureTracker,
    pub outputs: Outputs,
    /// Devices that slowed the job down, and are not asked to join it again.
    pub stragglers: Vec<DeviceKey>,
    holder: LeaseHolder,
    events: UnboundedReceiver<(WorkerId, Event)>,
}

impl WorkerGroup {
    /// Restores the stored trainers, each as absent until its agent reconnects.
    pub fn restore(cluster: Arc<Cluster>, job: Arc<Job>) -> Self {
        let (mut record, (inbox, events)) = (job.record.borrow().clone(), unbounded_channel());
        let holder = LeaseHolder {
            job: job.id.clone(),
            owner: record.job.owner.clone(),
            priority: record.run.priority,
            inbox,
        };
        let mut members = BTreeMap::new();
        for stored in std::mem::take(&mut record.run.members) {
            let MemberRecord { member, worker, port, seconds_per_slot, seconds_per_pass, slots_per_pass } =
                stored;
            let Some(row) = stats::worker(&mut record, MemberId(member)) else { continue };
            let device = DeviceKey { agent: row.name.clone(), index: row.device_index as usize };
            let trainer = TrainerHandle::new(
                cluster.fleet.reclaim(WorkerId(worker), device, &holder),
                format!("{}/{}", row.name, row.device),
                Pace { seconds_per_slot, seconds_per_pass, slots_per_pass },
            );
            let relay = open_relay(&cluster, &job, MemberId(member));
            members.insert(
                MemberId(member),
                TrainerHandle { stage: Stage::Absent, port: port as u16, relay, ..trainer },
            );
        }
        let (failures, outputs, stragglers) = Default::default();
        Self { cluster, job, members, failures, outputs, stragglers, holder, events }
    }

    pub fn request(&mut self, demand: &Demand, team: Team) -> DeviceRequest {
        self.holder.priority = demand.cluster.priority;
        let (step, mut excluded) = if team.is_empty() {
            (checkpoints::newest_step(&self.job), Vec::new())
        } else {
            (self.job.step(), self.stragglers.clone())
        };
        excluded.extend(self.failures.excluded());
        let record = self.job.record.borrow();
        let interval = Some(record.run.interval).filter(|&interval| interval > 0 && !team.is_empty());
        let steps_left = record.job.steps.saturating_sub(step);
        let history = History {
            steps_left,
            spent: record.job.cost,
            has_started: record.term > 0,
            excluded,
            interval,
            owner: record.job.owner.clone(),
            renting_job: record.job.rent.map(|_| record.job.id.clone()),
        };
        DeviceRequest {
            job: self.job.clone(),
            holder: self.holder.clone(),
            demand: demand.with_history(history),
            team,
            waits_for_new_devices: !self.cluster.embedded && self.failures.unattributed_failure().is_none(),
        }
    }

    /// Kills every trainer, and forgets the run.
    pub fn kill_all(&mut self) {
        (self.members, self.outputs, self.stragglers) = Default::default();
        self.job.record.send_modify(|record| record.run = RunRecord::default());
        self.job.save_soon();
    }

    pub fn begin_run(&mut self, demand: &Demand) -> Result<()> {
        let issuer = demand.may_be_shared().then(TicketIssuer::new).transpose()?;
        self.job
            .record
            .send_modify(|record| (record.run.issuer, record.run.priority) = (issuer, self.holder.priority));
        Ok(())
    }

    pub fn add_member(&mut self, assignment: &Assignment, lease: Lease) -> MemberId {
        let mut member = MemberId(0);
        self.job.record.send_modify(|record| member = stats::add_member(record, assignment));
        let mut trainer = TrainerHandle::new(lease, assignment.device.name(), assignment.fit.pace);
        trainer.refresh_device_info(&self.cluster);
        trainer.relay = open_relay(&self.cluster, &self.job, member);
        self.members.insert(member, trainer);
        member
    }

    pub fn set_stage(&mut self, member: MemberId, stage: Stage) {
        self.members.entry(member).and_modify(|trainer| trainer.stage = stage);
        self.record();
    }

    /// Removes a member, which kills its trainer.
    pub fn drop_member(&mut self, member: MemberId) {
        self.members.remove(&member);
        self.record();
    }

    /// Tells a member to finish its pending commands and exit.
    pub fn close_member(&mut self, member: MemberId) {
        self.members.get(&member).inspect(|leaver| leaver.lease.send(command::Body::Close(Empty {}), []));
        self.set_stage(member, Stage::Leaving);
    }

    fn record(&self) {
        let stored = |(member, trainer): (MemberId, &TrainerHandle)| {
            let Pace { seconds_per_slot, seconds_per_pass, slots_per_pass } = trainer.pace;
            let (member, worker, port) = (member.0, trainer.lease.worker.0, trainer.port.into());
            MemberRecord { member, worker, port, seconds_per_slot, seconds_per_pass, slots_per_pass }
        };
        let members = self.at(&[Stage::Active, Stage::Absent, Stage::Returned]).map(stored).collect();
        self.job.record.send_modify(|record| record.run.members = members);
        self.job.save_soon();
    }

    pub fn at(&self, stages: &'static [Stage]) -> impl Iterator<Item = (MemberId, &TrainerHandle)> + Clone {
        self.members
            .iter()
            .filter(|(_, trainer)| stages.contains(&trainer.stage))
            .map(|(&member, trainer)| (member, trainer))
    }

    pub fn ids(&self, stages: &'static [Stage]) -> Vec<MemberId> {
        self.at(stages).map(|(member, _)| member).collect()
    }

    pub fn has(&self, stages: &'static [Stage]) -> bool {
        self.at(stages).next().is_some()
    }

    pub fn name(&self, member: MemberId) -> &str {
        self.members.get(&member).map_or("a worker", |trainer| &trainer.name)
    }

    /// After a leader has lost every member, records what the leaving trainers still deliver.
    pub async fn wait_for_leavers(&mut self) -> Result<()> {
        self.ids(&[Stage::Starting]).into_iter().for_each(|member| self.drop_member(member));
        self.ids(&[Stage::Active]).into_iter().for_each(|member| self.set_stage(member, Stage::Returned));
        while self.has(&[Stage::Leaving]) {
            let event = self.next_event().await;
            self.handle_event(event)?;
        }
        Ok(())
    }

    /// Waits for a trainer's event. It is cancel safe.
    pub async fn next_event(&mut self) -> (WorkerId, Event) {
        match self.events.recv().await {
            Some(event) => event,
            // The channel never closes, since the group holds a sender itself.
            None => std::future::pending().await,
        }
    }

    /// Updates the group, and returns the event if the current phase has to act on it.
    pub fn handle_event(&mut self, (worker, event): (WorkerId, Event)) -> Result<Option<MemberEvent>> {
        let Some((&member, trainer)) =
            self.members.iter_mut().find(|(_, trainer)| trainer.lease.worker == worker)
        else {
            return Ok(None);
        };
        let (name, stage) = (trainer.name.clone(), trainer.stage);
        let is_working = matches!(stage, Stage::Starting | Stage::Active);
        match event {
            Event::Reconnected => {
                trainer.eviction = None;
                trainer.refresh_device_info(&self.cluster);
                self.set_stage(member, Stage::Returned);
            }
            Event::Evicted(reason) => {
                trainer.eviction = Some(reason);
                return Ok(is_working.then_some(MemberEvent::Evicted(member)));
            }
            Event::TrainerGone => {
                self.job.warn(format!("{name} came back without its trainer"));
                self.drop_member(member);
            }
            Event::Disconnected => {
                if is_working {
                    self.cluster.metrics.count("worker_lost", 1);
                    self.job.warn(format!("lost {name}: its agent disconnected"));
                }
                match stage {
                    Stage::Starting | Stage::Leaving => self.drop_member(member),
                    _ => self.set_stage(member, Stage::Absent),
                }
            }
            Event::Report(report) => {
                if report.peak_bytes > 0 {
                    let bytes = report.peak_bytes.saturating_add(trainer.driver_bytes);
                    self.job.record.send_modify(|record| {
                        stats::worker(record, member)
                            .into_iter()
                            .for_each(|row| row.peak_bytes = row.peak_bytes.max(bytes));
                    });
                }
                match report.body {
                    Some(Body::JobFailed(cause)) => bail!(printable(&cause)),
                    Some(Body::Fault(fault)) => self.fail(member, fault)?,
                    Some(Body::Exited(_)) => self.drop_member(member),
                    body => {
                        let answer =
                            body.map(|body| self.outputs.handle(&self.job, &name, body)).transpose()?;
                        return Ok(answer
                            .flatten()
                            .filter(|_| is_working)
                            .map(|body| MemberEvent::Report(member, body)));
                    }
                }
            }
        }
        Ok(is_working.then_some(MemberEvent::Lost(member)))
    }

    /// Marks a member as failed, and quarantines its device or fails the job if the tracker says so.
    pub fn fail(&mut self, member: MemberId, fault: Fault) -> Result<()> {
        let Some(trainer) = self.members.get(&member) else { return Ok(()) };
        let (name, device, cause) =
            (trainer.name.clone(), trainer.lease.device.clone(), printable(&fault.cause));
        if trainer.stage == Stage::Leaving {
            return Ok(());
        }
        self.set_stage(member, Stage::Leaving);
        self.cluster.metrics.count("worker_lost", 1);
        self.job.warn(format!("lost {name}: {cause}"));
        match self.failures.record_fault(&device, fault.kind(), format!("{name}: {cause}"), self.job.step()) {
            Verdict::Retry | Verdict::Exclude => Ok(()),
            Verdict::Quarantine => {
                self.quarantine(&device, &format!("{name}: {cause}"));
                Ok(())
            }
            Verdict::FailJob => Err(anyhow!("it has failed on three devices, last on {name}: {cause}")),
        }
    }

    pub fn expel(&mut self, member: MemberId, cause: String) -> Result<()> {
        self.fail(member, Fault { kind: fault::Kind::Unsuited.into(), cause })?;
        self.drop_member(member);
        Ok(())
    }

    pub fn quarantine(&self, device: &DeviceKey, failure: &str) {
        self.cluster.fleet.quarantine(device, &format!("in job {}, {failure}", self.job.id));
        let undo = format!("`coord drain --undo {}` lifts the quarantine", device.agent);
        self.job.warn(format!("quarantined {failure}. The job goes on elsewhere; {undo}"));
    }
}

fn open_relay(cluster: &Cluster, job: &Job, member: MemberId) -> Option<TemporarySecret> {
    let secret = job.record.borrow().run.issuer.as_ref()?.relay_secret(member);
    Some(cluster.secrets.insert_temporary(secret, Role::Trainer, &job.id))
}

impl TrainerHandle {
    fn new(lease: Lease, name: String, pace: Pace) -> Self {
        Self {
            lease,
            name,
            stage: Stage::Starting,
            pace,
            port: 0,
            eviction: None,
            price_per_hour: 0.0,
            driver_bytes: 0,
            relay: None,
        }
    }

    fn refresh_device_info(&mut self, cluster: &Cluster) {
        if let Some((info, _)) = cluster.fleet.locate(&self.lease.device) {
            // A rented machine is charged for its whole life, and not only while it has a trainer.
            self.price_per_hour = if info.rented_for.is_some() { 0.0 } else { info.device.price_per_hour };
            self.driver_bytes = if info.is_cpu() { 0 } else { info.runtime_bytes() };
        }
    }
}
