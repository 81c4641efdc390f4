//! A job's trainers, which outlast connections, leaders and coordinators. Whatever they may say at
//! any time is dealt with here.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use coord_collective::Ticket;
use coord_proto::printable;
use coord_proto::worker::report::Body;
use coord_proto::worker::{Empty, Fault, command, fault};
use coord_step::{MemberId, Pace};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::deliveries::Deliveries;
use super::{checkpoints, ledger};
use crate::access::{LentSecret, Role};
use crate::blame::{Blame, Verdict};
use crate::cluster::Cluster;
use crate::dispatch::Request;
use crate::fleet::{Event, Lease, Tenant, WorkerId};
use crate::jobs::Job;
use crate::scheduler::{Demand, DeviceKey, History, Seat, Team};
use crate::store::{MemberRecord, RunRecord};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// It has not loaded the job yet.
    Starting,
    /// The present leader knows it.
    Active,
    /// Its agent is not connected.
    Absent,
    /// It is back, and has missed messages. Only a new leader can take it on.
    Returned,
    /// It has been told to close or has failed, and may still be delivering files.
    Leaving,
}

pub struct Participant {
    pub lease: Lease,
    pub name: String,
    pub stage: Stage,
    pub pace: Pace,
    pub port: u16,
    /// Why it should leave.
    pub recall: Option<String>,
    pub price_per_hour: f64,
    /// A GPU's trainer cannot see its driver's part, which the self-test measured.
    unseen_bytes: u64,
}

pub enum Heard {
    Answer(MemberId, Body),
    Lost(MemberId),
    Recalled(MemberId),
}

pub struct Roster {
    pub cluster: Arc<Cluster>,
    pub job: Arc<Job>,
    pub members: BTreeMap<MemberId, Participant>,
    pub blame: Blame,
    pub deliveries: Deliveries,
    /// Found to slow the job down. They are not asked to join it again.
    pub laggards: Vec<DeviceKey>,
    tenant: Tenant,
    events: UnboundedReceiver<(WorkerId, Event)>,
    relay: Option<LentSecret>,
}

impl Roster {
    /// With the trainers that are on record, all absent until their agents say otherwise.
    pub fn restore(cluster: Arc<Cluster>, job: Arc<Job>) -> Self {
        let (mut record, (inbox, events)) = (job.record.borrow().clone(), unbounded_channel());
        let tenant = Tenant {
            job: job.id.clone(),
            owner: record.job.owner.clone(),
            priority: record.run.priority,
            inbox,
        };
        let relay = record
            .run
            .ticket
            .take()
            .map(|ticket| cluster.secrets.lend_known(ticket.relay_secret, Role::Trainer));
        let mut members = BTreeMap::new();
        for stored in std::mem::take(&mut record.run.members) {
            let MemberRecord { member, worker, port, seconds_per_slot, seconds_per_pass, slots_per_pass } =
                stored;
            let Some(row) = ledger::worker(&mut record, MemberId(member)) else { continue };
            let device = DeviceKey { agent: row.name.clone(), index: row.device_index as usize };
            let participant = Participant::new(
                cluster.fleet.reclaim(WorkerId(worker), device, &tenant),
                format!("{}/{}", row.name, row.device),
                Pace { seconds_per_slot, seconds_per_pass, slots_per_pass },
            );
            members.insert(
                MemberId(member),
                Participant { stage: Stage::Absent, port: port as u16, ..participant },
            );
        }
        let (blame, deliveries, laggards) = Default::default();
        Self { cluster, job, members, blame, deliveries, laggards, tenant, events, relay }
    }

    pub fn request(&mut self, demand: &Demand, team: Team) -> Request {
        self.tenant.priority = demand.cluster.priority;
        let (step, mut shunned) = if team.is_empty() {
            (checkpoints::newest_step(&self.job), Vec::new())
        } else {
            (self.job.step(), self.laggards.clone())
        };
        shunned.extend(self.blame.shunned());
        let record = self.job.record.borrow();
        let interval = Some(record.run.interval).filter(|&interval| interval > 0 && !team.is_empty());
        let steps_left = record.job.steps.saturating_sub(step);
        let history = History {
            steps_left,
            spent: record.job.cost,
            has_started: record.term > 0,
            shunned,
            interval,
            owner: record.job.owner.clone(),
        };
        Request {
            job: self.job.clone(),
            tenant: self.tenant.clone(),
            demand: demand.after(history),
            team,
            is_patient: !self.cluster.embedded && self.blame.open_failure().is_none(),
        }
    }

    /// Kills every trainer.
    pub fn disband(&mut self) {
        (self.members, self.relay, self.deliveries, self.laggards) = Default::default();
        self.job.record.send_modify(|record| record.run = RunRecord::default());
        self.job.save_soon();
    }

    /// Begins a new run, whose ticket opens the relay for as long as it lasts.
    pub fn found(&mut self, demand: &Demand) -> Result<()> {
        let relay = self.cluster.secrets.lend(Role::Trainer);
        let issue = || coord_collective::issue_ticket(relay.secret.clone());
        let ticket: Option<Ticket> = demand.may_be_shared().then(issue).transpose()?;
        self.job
            .record
            .send_modify(|record| (record.run.ticket, record.run.priority) = (ticket, self.tenant.priority));
        self.relay = Some(relay);
        Ok(())
    }

    pub fn enrol(&mut self, seat: &Seat, lease: Lease) -> MemberId {
        let mut member = MemberId(0);
        self.job.record.send_modify(|record| member = ledger::enrol(record, seat));
        let mut participant = Participant::new(lease, seat.offer.name(), seat.fit.pace);
        participant.look_up(&self.cluster);
        self.members.insert(member, participant);
        member
    }

    pub fn set_stage(&mut self, member: MemberId, stage: Stage) {
        self.members.entry(member).and_modify(|participant| participant.stage = stage);
        self.record();
    }

    /// Kills its trainer.
    pub fn drop_member(&mut self, member: MemberId) {
        self.members.remove(&member);
        self.record();
    }

    /// Lets a member finish what it has been told, and go.
    pub fn dismiss(&mut self, member: MemberId) {
        self.members.get(&member).inspect(|leaver| leaver.lease.send(command::Body::Close(Empty {}), []));
        self.set_stage(member, Stage::Leaving);
    }

    fn record(&self) {
        let stored = |(member, one): (MemberId, &Participant)| {
            let Pace { seconds_per_slot, seconds_per_pass, slots_per_pass } = one.pace;
            let (member, worker, port) = (member.0, one.lease.worker.0, one.port.into());
            MemberRecord { member, worker, port, seconds_per_slot, seconds_per_pass, slots_per_pass }
        };
        let members = self.at(&[Stage::Active, Stage::Absent, Stage::Returned]).map(stored).collect();
        self.job.record.send_modify(|record| record.run.members = members);
        self.job.save_soon();
    }

    pub fn at(&self, stages: &'static [Stage]) -> impl Iterator<Item = (MemberId, &Participant)> + Clone {
        self.members.iter().filter(|(_, one)| stages.contains(&one.stage)).map(|(&member, one)| (member, one))
    }

    pub fn ids(&self, stages: &'static [Stage]) -> Vec<MemberId> {
        self.at(stages).map(|(member, _)| member).collect()
    }

    pub fn has(&self, stages: &'static [Stage]) -> bool {
        self.at(stages).next().is_some()
    }

    pub fn name(&self, member: MemberId) -> &str {
        self.members.get(&member).map_or("a worker", |one| &one.name)
    }

    /// After a leader has lost everyone: takes what the leavers still deliver.
    pub async fn see_off(&mut self) -> Result<()> {
        self.ids(&[Stage::Starting]).into_iter().for_each(|member| self.drop_member(member));
        self.ids(&[Stage::Active]).into_iter().for_each(|member| self.set_stage(member, Stage::Returned));
        while self.has(&[Stage::Leaving]) {
            let event = self.next_event().await;
            self.digest(event)?;
        }
        Ok(())
    }

    /// It can be cancelled without losing one.
    pub async fn next_event(&mut self) -> (WorkerId, Event) {
        match self.events.recv().await {
            Some(event) => event,
            // The roster holds a sender itself.
            None => std::future::pending().await,
        }
    }

    /// Returns what the leader, or whatever prepares for it, has to know.
    pub fn digest(&mut self, (worker, event): (WorkerId, Event)) -> Result<Option<Heard>> {
        let Some((&member, one)) = self.members.iter_mut().find(|(_, one)| one.lease.worker == worker) else {
            return Ok(None);
        };
        let (name, stage) = (one.name.clone(), one.stage);
        let is_working = matches!(stage, Stage::Starting | Stage::Active);
        match event {
            Event::Back => {
                one.recall = None;
                one.look_up(&self.cluster);
                self.set_stage(member, Stage::Returned);
            }
            Event::Recalled(reason) => {
                one.recall = Some(reason);
                return Ok(is_working.then_some(Heard::Recalled(member)));
            }
            Event::Gone => {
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
                    let bytes = report.peak_bytes.saturating_add(one.unseen_bytes);
                    self.job.record.send_modify(|record| {
                        ledger::worker(record, member)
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
                            body.map(|body| self.deliveries.take(&self.job, &name, body)).transpose()?;
                        return Ok(answer
                            .flatten()
                            .filter(|_| is_working)
                            .map(|body| Heard::Answer(member, body)));
                    }
                }
            }
        }
        Ok(is_working.then_some(Heard::Lost(member)))
    }

    /// Stops counting on a member, and draws the consequences for its device and the job.
    pub fn fail(&mut self, member: MemberId, fault: Fault) -> Result<()> {
        let Some(one) = self.members.get(&member) else { return Ok(()) };
        let (name, device, cause) = (one.name.clone(), one.lease.device.clone(), printable(&fault.cause));
        if one.stage == Stage::Leaving {
            return Ok(());
        }
        self.set_stage(member, Stage::Leaving);
        self.cluster.metrics.count("worker_lost", 1);
        self.job.warn(format!("lost {name}: {cause}"));
        match self.blame.fault(&device, fault.kind(), format!("{name}: {cause}"), self.job.step()) {
            Verdict::TryAgain | Verdict::Shun => Ok(()),
            Verdict::Quarantine => {
                self.set_aside(&device, &format!("{name}: {cause}"));
                Ok(())
            }
            Verdict::GiveUp => Err(anyhow!("it has failed on three devices, last on {name}: {cause}")),
        }
    }

    pub fn expel(&mut self, member: MemberId, cause: String) -> Result<()> {
        self.fail(member, Fault { kind: fault::Kind::Unsuited.into(), cause })?;
        self.drop_member(member);
        Ok(())
    }

    pub fn set_aside(&self, device: &DeviceKey, failure: &str) {
        self.cluster.fleet.set_aside(device, &format!("in job {}, {failure}", self.job.id));
        let undo = format!("`coord drain --undo {}` takes it back", device.agent);
        self.job.warn(format!("set aside {failure}. The job goes on elsewhere; {undo}"));
    }
}

impl Participant {
    fn new(lease: Lease, name: String, pace: Pace) -> Self {
        Self {
            lease,
            name,
            stage: Stage::Starting,
            pace,
            port: 0,
            recall: None,
            price_per_hour: 0.0,
            unseen_bytes: 0,
        }
    }

    fn look_up(&mut self, cluster: &Cluster) {
        if let Some((offer, _)) = cluster.fleet.locate(&self.lease.device) {
            self.price_per_hour = offer.device.price_per_hour;
            self.unseen_bytes = if offer.is_cpu() { 0 } else { offer.runtime_bytes() };
        }
    }
}
