//! One leader term of a job, and the ways in which its phases send commands and wait for reports.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use coord_blobs::Blob;
use coord_job::{Cadence, ImageRecord, Manifest};
use coord_proto::v1::JobState;
use coord_proto::worker::report::Body;
use coord_proto::worker::{Empty, HubFile, Sources, Task, command, task};
use coord_step::{MemberId, Step, Term, ToMember};
use tokio::sync::watch;
use tokio::time::{Interval, MissedTickBehavior};

use super::worker_group::{MemberEvent, Stage, WorkerGroup};
use super::{Stop, checkpoints};
use crate::cluster::Cluster;
use crate::jobs::{DesiredState, Job};
use crate::scheduler::Demand;

/// Bounds the steps and cost that a coordinator's crash leaves unsaved. The trainers' journals restore the
/// steps.
const SAVE_INTERVAL: Duration = Duration::from_secs(5);
/// A member encodes one image while it downloads the next and uploads the previous one's latents.
const MAX_TASKS_IN_FLIGHT: usize = 3;
/// Members get tasks in advance only while more than this many are pending for each.
const PREFETCH_BACKLOG: usize = 4;
pub const WORKING: &[Stage] = &[Stage::Starting, Stage::Active];

pub struct JobRun<'a> {
    pub group: &'a mut WorkerGroup,
    pub cluster: Arc<Cluster>,
    pub job: Arc<Job>,
    pub manifest: &'a Manifest,
    pub demand: &'a Demand,
    pub term: Term,
    pub encodings: Vec<Blob>,
    pub cadence: Cadence,
    desired_state: watch::Receiver<DesiredState>,
    ticks: Interval,
    billed_until: Instant,
    saved_at: Instant,
    /// A task's id has the term in its high bits, so that a report to an earlier leader cannot match it.
    last_task: u64,
}

pub fn cadence_of(job: &Job, manifest: &Manifest) -> Cadence {
    let run = &job.record.borrow().run;
    Cadence::new(manifest, run.origin, run.interval)
}

impl<'a> JobRun<'a> {
    /// Begins a new term, which is saved before any trainer learns of it.
    pub async fn new(group: &'a mut WorkerGroup, manifest: &'a Manifest, demand: &'a Demand) -> Self {
        let (cluster, job) = (group.cluster.clone(), group.job.clone());
        job.record.send_modify(|record| record.term += 1);
        job.save_with_retry().await;
        group.outputs.keep = Some(manifest.settings.checkpoint.keep.get() as usize);
        let term = job.record.borrow().term;
        let mut ticks = tokio::time::interval(Duration::from_secs(1));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let cadence = cadence_of(&job, manifest);
        Self {
            cadence,
            desired_state: job.desired_state.subscribe(),
            group,
            cluster,
            job,
            manifest,
            demand,
            term: Term(term),
            encodings: Vec::new(),
            ticks,
            billed_until: Instant::now(),
            saved_at: Instant::now(),
            last_task: term << 32,
        }
    }

    pub fn send(&self, member: MemberId, body: command::Body, needs: impl IntoIterator<Item = Blob>) {
        if let Some(trainer) = self.group.members.get(&member) {
            trainer.lease.send(body, needs);
        }
    }

    /// Sends a command that needs the model or the latents, naming the peers and hub files that can supply
    /// them.
    pub fn send_with_sources(&self, member: MemberId, body: command::Body, needs: Vec<Blob>) {
        let (Some(trainer), model) = (self.group.members.get(&member), &self.manifest.model) else { return };
        let on_hub = |(name, path): (&String, &String)| {
            Some(HubFile { blob: Some((*model.files.get(name)?).into()), path: path.clone() })
        };
        let peers = self.cluster.fleet.peers(&trainer.lease.device.agent, &self.demand.model, &needs);
        trainer.lease.send_from(
            body,
            needs,
            Some(Sources { peers, hub: model.hub.iter().filter_map(on_hub).collect() }),
        );
    }

    pub fn is_pausing(&self) -> bool {
        *self.desired_state.borrow() == DesiredState::Pause
    }

    /// Before the first step there is nothing to export, which counts as having it.
    pub fn has_model_of_step(&self) -> bool {
        let job = &self.job.record.borrow().job;
        let path = self.manifest.model_path(job.step);
        job.step == 0 || job.files.iter().any(|file| file.path == path)
    }

    /// Waits for an event. Returns `None` after a tick or a change of the desired state. It is cancel safe.
    pub async fn poll_event(&mut self) -> Result<Option<MemberEvent>, Stop> {
        let event = tokio::select! {
            event = self.group.next_event() => Some(event),
            _ = self.ticks.tick() => None,
            _ = self.desired_state.changed() => None,
        };
        self.accrue_cost();
        if self.saved_at.elapsed() >= SAVE_INTERVAL {
            self.saved_at = Instant::now();
            let stored = ToMember::Stored(Step(self.cadence.round_by(self.job.stored_step())));
            self.group
                .at(&[Stage::Active])
                .for_each(|(_, trainer)| trainer.lease.send(stored.clone().into(), []));
            self.job.save_soon();
        }
        Ok(event.map(|event| self.group.handle_event(event)).transpose()?.flatten())
    }

    /// Waits for an event before or after the step loop. Before the first step there is nothing to save, so a
    /// pause or an eviction takes effect at once. After the last step both are ignored, since the job is
    /// nearly done; only its `max_cost` stops it, once its weights are saved.
    async fn next(&mut self) -> Result<MemberEvent, Stop> {
        let is_preparing = self.job.state() == JobState::Preparing;
        loop {
            let is_saved =
                || checkpoints::newest_step(&self.job) == self.job.step() && self.has_model_of_step();
            if is_preparing && self.is_pausing() || self.job.pause_reason().is_some() && is_saved() {
                return Err(Stop::Yielded);
            }
            let (event, if_last) = match self.poll_event().await? {
                Some(MemberEvent::Evicted(member)) if is_preparing => {
                    self.group.drop_member(member);
                    (MemberEvent::Lost(member), Stop::Yielded)
                }
                Some(event) => (event, Stop::AllWorkersLost),
                None => continue,
            };
            return if self.group.has(WORKING) { Ok(event) } else { Err(if_last) };
        }
    }

    /// Pauses the job when it passes its `max_cost`.
    fn accrue_cost(&mut self) {
        let hours =
            std::mem::replace(&mut self.billed_until, Instant::now()).elapsed().as_secs_f64() / 3600.0;
        let price: f64 = self.group.at(WORKING).map(|(_, trainer)| trainer.price_per_hour).sum();
        if price > 0.0 {
            self.job.update(|job| job.cost += price * hours);
        }
        if let Some(limit) = self.manifest.settings.cluster.max_cost.map(|limit| limit.get())
            && self.job.record.borrow().job.cost > limit
        {
            let remedy = format!("`coord resume {} --max-cost N` raises it", self.job.id);
            self.job.request_pause(format!("it has used up its `max_cost` of {limit}; {remedy}"));
        }
    }

    /// Waits until every remaining member has sent a report that `pick` accepts.
    pub async fn gather<T>(
        &mut self,
        pick: impl Fn(Body) -> Option<T>,
    ) -> Result<BTreeMap<MemberId, T>, Stop> {
        let mut answers = BTreeMap::new();
        while self.group.at(WORKING).any(|(member, _)| !answers.contains_key(&member)) {
            if let MemberEvent::Report(member, body) = self.next().await? {
                answers.extend(pick(body).map(|answer| (member, answer)));
            }
        }
        let working = self.group.ids(WORKING);
        answers.retain(|member, _| working.contains(member));
        Ok(answers)
    }

    /// Waits until the members have delivered all that they have made.
    pub async fn flush(&mut self) -> Result<(), Stop> {
        self.last_task += 1;
        let task = Task { id: self.last_task, kind: Some(task::Kind::Flush(Empty {})) };
        self.group
            .ids(WORKING)
            .into_iter()
            .for_each(|member| self.send(member, command::Body::Task(task), []));
        self.gather(|body| matches!(body, Body::TaskDone(done) if done.id == task.id).then_some(()))
            .await
            .map(drop)
    }

    /// Runs each task on whichever member is free, and again on another if that member is lost.
    pub async fn run_tasks(&mut self, tasks: Vec<task::Kind>, title: &str) -> Result<(), Stop> {
        self.run_encoding_tasks(tasks, title, |_, _| ()).await
    }

    /// Like [`Self::run_tasks`], and passes each task's position and result to `keep`.
    pub async fn run_encoding_tasks(
        &mut self,
        tasks: Vec<task::Kind>,
        title: &str,
        mut keep: impl FnMut(usize, Blob),
    ) -> Result<(), Stop> {
        let first_id = self.last_task + 1;
        self.last_task += tasks.len() as u64;
        let mut pending = VecDeque::from_iter(0..tasks.len());
        let mut busy: Vec<(MemberId, usize)> = Vec::new();
        while !pending.is_empty() || !busy.is_empty() {
            self.job.set_reason(&format!(
                "{title} ({} of {})",
                tasks.len() - pending.len() - busy.len(),
                tasks.len()
            ));
            let members = self.group.ids(WORKING);
            for (depth, &member) in
                (1..=MAX_TASKS_IN_FLIGHT).flat_map(|depth| members.iter().map(move |member| (depth, member)))
            {
                // Near the end, a task that is queued on a slow member would keep all the others waiting.
                if busy.iter().filter(|(assignee, _)| *assignee == member).count() < depth
                    && (depth == 1 || pending.len() > PREFETCH_BACKLOG * members.len())
                    && let Some(position) = pending.pop_front()
                {
                    let task = Task { id: first_id + position as u64, kind: Some(tasks[position]) };
                    self.send(member, command::Body::Task(task), self.input_of(tasks[position]));
                    busy.push((member, position));
                }
            }
            match self.next().await? {
                MemberEvent::Report(member, Body::TaskDone(done)) => {
                    let is_done = |&mut (assignee, at): &mut (_, usize)| {
                        assignee == member && first_id + at as u64 == done.id
                    };
                    for (_, position) in busy.extract_if(.., is_done) {
                        if let Ok(encoding) = Blob::from_wire(done.encoding.as_ref()) {
                            keep(position, encoding);
                        }
                    }
                }
                MemberEvent::Lost(member) => {
                    pending.extend(busy.extract_if(.., |(assignee, _)| *assignee == member).map(|(_, at)| at))
                }
                MemberEvent::Report(..) | MemberEvent::Evicted(_) => {}
            }
        }
        tracing::debug!(job = self.job.id, "finished {title}");
        Ok(())
    }

    fn input_of(&self, task: task::Kind) -> Vec<Blob> {
        let task::Kind::Encode(image) = task else { return Vec::new() };
        self.manifest.image(image as usize).into_iter().flat_map(ImageRecord::blobs).collect()
    }

    /// Saves the job first, so that no trainer exits before its outputs are recorded.
    pub async fn close_all(&mut self) -> Result<(), Stop> {
        self.job.save_with_retry().await;
        self.group.ids(&[Stage::Active]).into_iter().for_each(|member| self.group.close_member(member));
        Ok(self.group.wait_for_leavers().await?)
    }
}
