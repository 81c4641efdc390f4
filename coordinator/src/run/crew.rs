//! A run's trainers. Whatever they may say at any time is dealt with here, so that each phase
//! hears only its own answers and of losses.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use anyhow::anyhow;
use bytesize::ByteSize;
use coord_blobs::Blob;
use coord_job::Manifest;
use coord_proto::printable;
use coord_proto::v1::ResultFile;
use coord_proto::worker::report::Body;
use coord_proto::worker::{Checkpoint, Empty, Task, command, task};
use coord_step::MemberId;
use tokio::sync::mpsc::UnboundedReceiver;

use super::ledger::Ledger;
use super::{Stop, checkpoints};
use crate::cluster::Cluster;
use crate::dispatch::Grant;
use crate::fleet::{Event, Lease};
use crate::jobs::Job;
use crate::scheduler::Seat;
use crate::store::CheckpointRecord;

pub struct Participant {
    pub seat: Seat,
    pub lease: Lease,
}

pub enum Heard {
    Answer(MemberId, Body),
    Lost(MemberId),
}

pub struct Crew<'a> {
    pub cluster: &'a Cluster,
    pub job: &'a Job,
    pub manifest: &'a Manifest,
    pub members: BTreeMap<MemberId, Participant>,
    pub ledger: Ledger,
    /// Told to close, and perhaps still delivering files.
    leaving: BTreeMap<MemberId, Participant>,
    events: UnboundedReceiver<(MemberId, Event)>,
    billed_until: Instant,
}

impl<'a> Crew<'a> {
    pub fn new(cluster: &'a Cluster, job: &'a Job, manifest: &'a Manifest, grant: Grant) -> Self {
        let Grant { placement, leases, events } = grant;
        let mut status = job.status();
        let ledger = Ledger::new(&mut status, &placement.seats);
        job.update(|job| job.workers = status.workers);
        let participants =
            placement.seats.into_iter().zip(leases).map(|(seat, lease)| Participant { seat, lease });
        let members = (0..).map(MemberId).zip(participants).collect();
        Self {
            cluster,
            job,
            manifest,
            members,
            ledger,
            leaving: BTreeMap::new(),
            events,
            billed_until: Instant::now(),
        }
    }

    pub fn send(&self, member: MemberId, body: command::Body, needs: impl IntoIterator<Item = Blob>) {
        if let Some(participant) = self.members.get(&member) {
            participant.lease.send(body, needs);
        }
    }

    pub fn activity(&self, text: String) {
        self.job.update(|job| job.reason = text);
    }

    pub async fn next(&mut self) -> Result<Heard, Stop> {
        loop {
            if let Some(heard) = self.hear().await? {
                return Ok(heard);
            }
        }
    }

    async fn hear(&mut self) -> Result<Option<Heard>, Stop> {
        let (member, event) = self.events.recv().await.ok_or(Stop::Deserted)?;
        self.bill()?;
        let Some(Participant { seat, .. }) = self.members.get(&member).or(self.leaving.get(&member)) else {
            return Ok(None);
        };
        let name = seat.offer.name();
        let Event::Report(report) = event else { return self.lose(member, &name, None).await };
        if report.peak_bytes > 0 {
            // A GPU's trainer cannot see its driver's part, which the self-test measured.
            let bytes = report.peak_bytes.saturating_add(if seat.offer.is_cpu() {
                0
            } else {
                seat.offer.runtime_bytes()
            });
            self.job.update(|job| {
                let worker = self.ledger.worker(job, member);
                worker.peak_bytes = worker.peak_bytes.max(bytes);
            });
        }
        match report.body {
            None | Some(Body::Heartbeat(_)) => {}
            Some(Body::Note(text)) => self.job.note(format!("{name}: {text}")).await,
            Some(Body::Warning(text)) => self.job.warn(format!("{name}: {text}")).await,
            Some(Body::Fetching(progress)) => {
                let [done, total] = [progress.done_bytes, progress.total_bytes].map(ByteSize);
                self.activity(format!("sending the job to {name}: {done} of {total}"));
            }
            Some(Body::File(file)) => self.add_file(file).await?,
            Some(Body::Checkpoint(checkpoint)) => self.add_checkpoint(checkpoint).await?,
            Some(Body::JobFailed(cause)) => return Err(anyhow!(printable(&cause)).into()),
            Some(Body::Exited(cause)) => return self.lose(member, &name, Some(printable(&cause))).await,
            Some(answer) => {
                return Ok(self.members.contains_key(&member).then_some(Heard::Answer(member, answer)));
            }
        }
        Ok(None)
    }

    /// `cause` is that of a trainer's death; without one, its agent has gone.
    async fn lose(
        &mut self,
        member: MemberId,
        name: &str,
        cause: Option<String>,
    ) -> Result<Option<Heard>, Stop> {
        let was_leaving = self.leaving.remove(&member).is_some();
        self.members.remove(&member);
        let was_last = !was_leaving && self.members.is_empty();
        match cause {
            Some(cause) if was_last => return Err(anyhow!("{name}: {cause}").into()),
            Some(cause) if was_leaving && cause.is_empty() => {}
            Some(cause) => self.job.warn(format!("lost {name}: {cause}")).await,
            None => self.job.warn(format!("lost {name}: its agent disconnected")).await,
        }
        if was_last { Err(Stop::Deserted) } else { Ok((!was_leaving).then_some(Heard::Lost(member))) }
    }

    /// Heartbeats bring it here every second.
    fn bill(&mut self) -> Result<(), Stop> {
        let hours =
            std::mem::replace(&mut self.billed_until, Instant::now()).elapsed().as_secs_f64() / 3600.0;
        let price: f64 = self.members.values().map(|member| member.seat.offer.device.price_per_hour).sum();
        if price > 0.0 {
            self.job.update(|job| job.cost += price * hours);
        }
        match self.manifest.settings.cluster.max_cost.map(|cap| cap.get()) {
            Some(cap) if self.job.record.borrow().job.cost > cap => {
                Err(anyhow!("it has used up its `max_cost` of {cap}; raise that, or lower `steps`").into())
            }
            _ => Ok(()),
        }
    }

    async fn add_file(&self, file: ResultFile) -> anyhow::Result<()> {
        anyhow::ensure!(
            coord_job::is_result_path(&file.path),
            "a worker delivered a file with a forbidden name"
        );
        self.job.note(format!("made {}", file.path)).await;
        self.job.update(|job| {
            job.files.retain(|old| old.path != file.path);
            job.files.push(file);
        });
        self.job.save().await
    }

    async fn add_checkpoint(&mut self, Checkpoint { step, state }: Checkpoint) -> anyhow::Result<()> {
        let status = self.job.status();
        anyhow::ensure!(
            step <= status.step,
            "a worker delivered a checkpoint of a step that was not committed"
        );
        let record = CheckpointRecord { step, state, samples: self.ledger.samples_at(&status, step) };
        let keep = self.manifest.settings.checkpoint.keep.get() as usize;
        checkpoints::add(self.cluster, self.job, record, keep).await?;
        self.job.note(format!("saved a checkpoint at step {step}")).await;
        Ok(())
    }

    /// Waits until every member that is left has given the answer that `pick` accepts.
    pub async fn gather<T>(
        &mut self,
        pick: impl Fn(Body) -> Option<T>,
    ) -> Result<BTreeMap<MemberId, T>, Stop> {
        let mut answers = BTreeMap::new();
        while self.members.keys().any(|member| !answers.contains_key(member)) {
            if let Heard::Answer(member, body) = self.next().await? {
                answers.extend(pick(body).map(|answer| (member, answer)));
            }
        }
        Ok(answers)
    }

    /// Has each task done by whichever member is free, and again by another if that one is lost.
    /// Returns each task's latent, if it makes one.
    pub async fn share_out(
        &mut self,
        tasks: Vec<task::Kind>,
        title: &str,
    ) -> Result<Vec<Option<Blob>>, Stop> {
        let mut results = vec![None; tasks.len()];
        let mut pending: VecDeque<_> = (0..tasks.len() as u32).collect();
        let mut busy = BTreeMap::new();
        while !pending.is_empty() || !busy.is_empty() {
            let done = tasks.len() - pending.len() - busy.len();
            self.activity(format!("{title} ({done} of {})", tasks.len()));
            for &member in self.members.keys() {
                if !busy.contains_key(&member)
                    && let Some(id) = pending.pop_front()
                {
                    let kind = tasks[id as usize];
                    self.send(
                        member,
                        command::Body::Task(Task { id, kind: Some(kind) }),
                        self.input_of(kind),
                    );
                    busy.insert(member, id);
                }
            }
            match self.next().await? {
                Heard::Answer(member, Body::TaskDone(done)) if busy.get(&member) == Some(&done.id) => {
                    results[done.id as usize] = Blob::from_wire(done.latent.as_ref()).ok();
                    busy.remove(&member);
                }
                Heard::Answer(..) => {}
                Heard::Lost(member) => pending.extend(busy.remove(&member)),
            }
        }
        Ok(results)
    }

    fn input_of(&self, task: task::Kind) -> Option<Blob> {
        let task::Kind::Encode(picture) = task else { return None };
        Some(self.manifest.picture(picture as usize)?.file)
    }

    /// Lets a member finish what it has been told, and go.
    pub fn dismiss(&mut self, member: MemberId) {
        self.send(member, command::Body::Close(Empty {}), []);
        self.leaving.extend(self.members.remove_entry(&member));
    }

    pub async fn dismiss_all(&mut self) -> Result<(), Stop> {
        while let Some(&member) = self.members.keys().next() {
            self.dismiss(member);
        }
        while !self.leaving.is_empty() {
            self.hear().await?;
        }
        Ok(())
    }
}
