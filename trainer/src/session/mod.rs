//! The step loop: handles the coordinator's commands, and does the work that the member's state machine asks for.

mod codec;
mod commands;
mod early_reduce;
mod images;
mod local_steps;
mod outbox;
mod pipes;
mod reducer;
mod state_transfer;
mod tasks;

use std::fs::File;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use commands::CommandQueue;
use coord_blobs::{Blob, BlobFolder};
use coord_job::Cadence;
use coord_job::settings::SyncMode;
use coord_model::trainable::TrainableSpec;
use coord_proto::v1::Precision;
use coord_proto::worker::command::Body as Command;
use coord_proto::worker::report::Body as Report;
use coord_proto::worker::{Empty, Fault, Load, Open, Opened, Task, TaskDone, fault, task};
use coord_step::{Member, MemberId, Slot, Stamp, Step, Term, Work};
use outbox::IfFull;
use pipes::Reporter;
use reducer::Reducer;
use state_transfer::Transfers;
use tasks::TaskRunner;

use crate::engine::{ComputeOutcome, TrainEngine};
use crate::fused::{Fusion, Kernels};
use crate::gradient_check::sketch;
use crate::job::{DeviceError, Job, JobError};
use crate::kind_of;
use crate::local_sgd::LocalSgd;
use crate::state::ReducedGrad;
use crate::torch::{Backend, Bug, catch_panic};
use crate::watchdog::waiting;

/// Works on one job until it is told to close. `duty` is the fraction of the time that it may compute.
pub fn serve(
    backend: Backend,
    blobs: BlobFolder,
    duty: f64,
    kernels: &[(Precision, Fusion)],
    output: File,
) -> Result<()> {
    let reporter = Reporter::new(output, backend);
    let mut commands = CommandQueue::new(pipes::commands(), reporter.clone());
    let Some(Command::Open(open)) = commands.wait() else { bail!("no job was opened") };
    let span = tracing::info_span!("trainer", member = open.member);
    coord_telemetry::continue_trace(&span, &open.trace);
    let _within = span.enter();
    let passed = kernels.iter().filter(|(precision, _)| *precision == open.precision());
    let fusions = Vec::from_iter(passed.map(|&(_, fusion)| fusion));
    if !fusions.is_empty() {
        reporter.send(enable_kernels(backend, open.precision(), &fusions));
    }
    let outcome =
        catch_panic(|| Session::open(backend, blobs, duty, open, commands, reporter.clone())?.run());
    let error = outcome.as_ref().err();
    if let Some(JobError(cause)) = error.and_then(anyhow::Error::downcast_ref) {
        reporter.send(Report::JobFailed(cause.clone()));
    } else if let Some(bug) = error.filter(|error| error.is::<Bug>()) {
        reporter.send(Report::JobFailed(format!("{bug:#}")));
    } else if let Some(DeviceError(kind, cause)) = error.and_then(anyhow::Error::downcast_ref) {
        reporter.send(Report::Fault(Fault { kind: (*kind).into(), cause: cause.clone() }));
    } else if let Some(error) = error.filter(|error| backend.is_out_of_memory(error)) {
        reporter
            .send(Report::Fault(Fault { kind: fault::Kind::Unsuited.into(), cause: format!("{error:#}") }));
    }
    outcome
}

/// Returns what the job's log should say of it.
fn enable_kernels(backend: Backend, precision: Precision, fusions: &[Fusion]) -> Report {
    match Kernels::compile(backend.vendor, kind_of(precision)) {
        Ok(kernels) => {
            kernels.enable(fusions);
            let names = Vec::from_iter(fusions.iter().map(|fusion| fusion.name()));
            Report::Note(format!("fused kernels are on: {}", names.join(", ")))
        }
        Err(error) => Report::Warning(format!("fused kernels are off, so steps may be slower: {error:#}")),
    }
}

struct Session {
    backend: Backend,
    duty: f64,
    open: Open,
    job: Arc<Job>,
    /// The prompts whose text embeddings are cached.
    prompts: Vec<String>,
    commands: CommandQueue,
    transfers: Transfers,
    reporter: Reporter,
    tasks: TaskRunner,
    reducer: Option<Reducer>,
    engine: Option<TrainEngine>,
    local: Option<LocalSgd>,
    member: Member,
}

/// A long job would overload a trace collector, so only its first ten steps and every hundredth are traced.
fn span_of(work: &Work) -> tracing::Span {
    let (name, Step(step)) = match work {
        Work::Compute { step, .. } => ("compute", *step),
        Work::Reduce { stamp, .. } => ("reduce", stamp.step),
        Work::Apply { stamp, .. } => ("apply", stamp.step),
        _ => return tracing::Span::none(),
    };
    if step <= 10 || step.is_multiple_of(100) {
        tracing::info_span!("step", otel.name = name, step)
    } else {
        tracing::Span::none()
    }
}

fn loaded(engine: &mut Option<TrainEngine>) -> Result<&mut TrainEngine> {
    engine.as_mut().context("work was asked for before the job was loaded")
}

impl Session {
    fn open(
        backend: Backend,
        blobs: BlobFolder,
        duty: f64,
        open: Open,
        commands: CommandQueue,
        reporter: Reporter,
    ) -> Result<Self> {
        let job = Arc::new(Job::open(open.job.clone(), &Blob::from_wire(open.manifest.as_ref())?, blobs)?);
        let is_compressed = job.manifest.settings.cluster.sync == SyncMode::Compressed;
        let reducer = Reducer::open(&open, is_compressed, backend.vendor, reporter.clone())?;
        reporter.send(Report::Opened(Opened {
            port: reducer.as_ref().map_or(0, |reducer| reducer.group.mesh.port()).into(),
        }));
        let resident_text_bytes = open.memory_plans.first().map_or(0, |plan| plan.resident_text_bytes);
        Ok(Self {
            tasks: TaskRunner::new(job.clone(), backend, resident_text_bytes, reporter.clone()),
            prompts: job
                .manifest
                .cached_prompts(&*job.model.spec, &job.manifest.trainable())
                .unwrap_or_default(),
            member: Member::default(),
            engine: None,
            local: None,
            transfers: Transfers::default(),
            backend,
            duty,
            open,
            job,
            commands,
            reporter,
            reducer,
        })
    }

    fn run(mut self) -> Result<()> {
        loop {
            let work = self.member.work();
            self.close_finished_transfers(&work);
            let command = match work {
                // Commands that follow a commit assume that its step has been applied.
                Work::Apply { .. } => None,
                Work::Wait if !self.can_speculate() => self.commands.wait(),
                _ => self.commands.try_next(),
            };
            match command {
                Some(command) => {
                    if self.handle_command(command)?.is_break() {
                        return self.tasks.flush();
                    }
                }
                None => self.perform(work)?,
            }
        }
    }

    fn handle_command(&mut self, command: Command) -> Result<ControlFlow<()>> {
        match command {
            Command::ToMember(_) => self.commands.deliver(command, &mut self.member),
            Command::Task(task) => self.do_task(task)?,
            Command::Load(load) => self.load(load)?,
            Command::Peers(peers) => {
                if let Some(reducer) = &mut self.reducer {
                    peers.peers.iter().for_each(|peer| reducer.group.add_peer(peer));
                }
            }
            Command::Route(route) => {
                self.reducer.iter_mut().for_each(|reducer| reducer.group.add_route(route.clone()))
            }
            _ => return Ok(ControlFlow::Break(())),
        }
        Ok(ControlFlow::Continue(()))
    }

    fn perform(&mut self, work: Work) -> Result<()> {
        let _within = span_of(&work).entered();
        // Any other work may change the gradient, of which a part has been sent.
        if let Some(reducer) = &mut self.reducer {
            reducer
                .early
                .take_if(|early| !matches!(work, Work::Reduce { stamp, .. } if stamp == early.stamp));
        }
        match work {
            Work::Compute { step, slots } if self.local.is_some() => self.compute_locally(step, &slots)?,
            Work::Compute { step, slots } => self.compute(step, &slots)?,
            Work::Claim => self.reporter.send_to_leader(self.member.claim()),
            Work::Clear => {
                loaded(&mut self.engine)?.clear();
                self.local.iter_mut().for_each(LocalSgd::reset_to_shared);
                self.member.cleared();
            }
            Work::Reduce { stamp, members } => self.reduce(stamp, members)?,
            Work::Apply { stamp, members } => self.apply(stamp, &members)?,
            Work::Transfer { transfer, state } => self.start_transfer(transfer, state)?,
            Work::Follow(transfer) => self.follow(transfer)?,
            Work::Answer => self.reporter.send_to_leader(self.member.member_status()),
            Work::Wait if self.can_speculate() => self.speculate()?,
            Work::Wait => bail!("the agent has exited"),
        }
        Ok(())
    }

    #[tracing::instrument(name = "task", skip_all, fields(kind = ?task.kind))]
    fn do_task(&mut self, task: Task) -> Result<()> {
        let started = Instant::now();
        let mut encoding = None;
        if let Some(local) = &mut self.local {
            // A single member may have been halted in mid-round, and tasks must see the shared weights.
            local.reset_to_shared();
            self.member.cleared();
        }
        match task.kind.context("a task of an unknown kind")? {
            task::Kind::Encode(position) => encoding = Some(self.encode(position as usize)?),
            task::Kind::Validate(_) => {
                let loss = self.tasks.validate(loaded(&mut self.engine)?);
                loss.into_iter().for_each(|loss| self.reporter.send(Report::UntrainedLoss(loss)));
            }
            task::Kind::Sample(prompt) => {
                self.tasks.generate_sample(loaded(&mut self.engine)?, prompt, IfFull::Wait)
            }
            task::Kind::Export(_) => self.tasks.export(loaded(&mut self.engine)?, IfFull::Wait)?,
            task::Kind::Flush(_) => self.tasks.flush()?,
            task::Kind::Checkpoint(_) => self.tasks.checkpoint(loaded(&mut self.engine)?)?,
        }
        self.reporter.send_with(
            Report::TaskDone(TaskDone { id: task.id, encoding: encoding.map(Into::into) }),
            encoding,
        );
        self.throttle(started);
        Ok(())
    }

    fn new_engine(
        &self,
        job: Arc<Job>,
        trainable: TrainableSpec,
        encodings: Vec<Blob>,
    ) -> Result<TrainEngine> {
        let (compute, memory_plans) = (kind_of(self.open.precision()), self.open.memory_plans.clone());
        let reporter = self.reporter.clone();
        let report = move |report| reporter.send(report);
        TrainEngine::new(job, self.backend, compute, memory_plans, trainable, encodings, report)
    }

    /// `position` counts the manifest's images, and then its cached prompts.
    fn encode(&mut self, position: usize) -> Result<Blob> {
        let manifest = &self.job.manifest;
        if let Some(position) = position.checked_sub(manifest.all_images().count()) {
            self.engine = None;
            return self
                .tasks
                .encode_prompt(self.prompts.get(position).context("the job has no such prompt")?);
        }
        let Some(generation) = manifest.class_image(position) else {
            self.engine = None;
            let mut upcoming = self.commands.upcoming_encodes();
            upcoming.retain(|&position| manifest.image(position).is_some_and(|image| image.file.is_some()));
            return self.tasks.encode(position, &upcoming);
        };
        // A class image without a file is first generated by the base model.
        if self.engine.is_none() {
            self.engine = Some(self.new_engine(self.job.clone(), TrainableSpec::Nothing, Vec::new())?);
        }
        self.tasks.encode_generated(loaded(&mut self.engine)?, &generation)
    }

    #[tracing::instrument(skip_all)]
    fn load(&mut self, load: Load) -> Result<()> {
        self.engine = None;
        self.tasks.finish_encoding()?;
        let encodings = load.encodings.iter().map(Blob::try_from).collect::<Result<_, _>>()?;
        let mut job = self.job.clone();
        if !load.saved_model.is_empty() {
            let files = load.saved_model.iter().map(|(name, blob)| Ok((name.clone(), blob.try_into()?)));
            job = Arc::new(job.with_model(files.collect::<Result<_>>()?)?);
        }
        let engine = self.engine.insert(self.new_engine(job, self.job.manifest.trainable(), encodings)?);
        if !load.saved_model.is_empty() {
            engine.state.step = load.origin;
        }
        if let Some(checkpoint) = load.checkpoint {
            engine
                .state
                .restore(self.job.blobs.open_verified(&Blob::from_wire(checkpoint.state.as_ref())?)?)?;
        }
        engine.retry_on_oom(|engine| engine.networks().map(drop))?;
        let state = load.term.map(|term| Stamp::start(Term(term), Step(engine.state.step)));
        let cadence = Cadence::new(&self.job.manifest, load.origin, load.interval);
        self.member = Member::new(state, Step(cadence.last_round()));
        self.local = cadence.is_local().then(|| LocalSgd::new(cadence, &engine.state.parameters.values));
        self.reporter.send(Report::Loaded(Empty {}));
        Ok(())
    }

    fn compute(&mut self, step: Step, slots: &[Slot]) -> Result<()> {
        self.reducer.iter_mut().for_each(Reducer::release_output);
        let (started, engine) = (Instant::now(), loaded(&mut self.engine)?);
        // A member that may claim or yield slots does not know which pass will be its last.
        if let Some((reducer, plan)) = self.reducer.as_mut().zip(self.member.plan())
            && plan.passes.is_none()
            && reducer.has_buckets(plan.stamp)
            && engine.takes_at_once(step, slots)
        {
            reducer.start_early(plan.stamp, &engine.state.parameters);
        }
        let runtime = self.reducer.as_ref().map(|reducer| &reducer.runtime);
        let overlap = self.reducer.as_ref().and_then(|reducer| Some(&reducer.early.as_ref()?.overlap));
        match self
            .commands
            .during_passes(&mut self.member, runtime, |begin| engine.compute(step, slots, overlap, begin))?
        {
            ComputeOutcome::Done { slots: count, loss } => {
                self.throttle(started);
                self.member.computed(&slots[..count], loss, started.elapsed().as_secs_f64());
            }
            ComputeOutcome::Discarded(warning) => {
                self.reporter.send(Report::Warning(warning));
                self.member.cleared();
            }
        }
        Ok(())
    }

    /// Sleeps for long enough to keep the device's duty cycle at `duty`.
    fn throttle(&self, working_since: Instant) {
        if self.duty < 1.0 {
            waiting(|| std::thread::sleep(working_since.elapsed().mul_f64(1.0 / self.duty - 1.0)));
        }
    }

    fn reduce(&mut self, stamp: Stamp, members: Vec<MemberId>) -> Result<()> {
        let Some(mut reducer) = self.reducer.take_if(|_| members.len() > 1) else {
            self.reporter.send_to_leader(self.member.reduced(self.member.loss(), None));
            return Ok(());
        };
        let reduced = if self.local.is_some() {
            self.reduce_locally(stamp, &mut reducer)
        } else {
            loaded(&mut self.engine)?.retry_on_oom(|engine| {
                reducer.prepare(stamp, engine.grad());
                Ok(())
            })?;
            let work = self.member.work();
            reducer.reduce(
                stamp,
                self.member.loss(),
                &loaded(&mut self.engine)?.state.parameters,
                self.commands.until_superseded(&mut self.member, |member| member.work() == work),
            )
        };
        self.reducer = Some(reducer);
        let answer = match reduced? {
            Some(Ok(loss)) => {
                let weights = &loaded(&mut self.engine)?.state.parameters.values;
                let shared = self.local.as_ref().map_or(weights, |local| &local.shared);
                self.member.reduced(loss, self.member.wants_sketch().then(|| sketch(shared)).transpose()?)
            }
            Some(Err(error)) => self.member.reduce_failed(error.to_string()),
            None => None,
        };
        self.reporter.send_to_leader(answer);
        Ok(())
    }

    /// Applies an all-reduced gradient or, under `sync = "local"`, a weight delta.
    fn apply_reduced(&mut self, round: Step, reduced: ReducedGrad) -> Result<()> {
        let engine = loaded(&mut self.engine)?;
        let Some(local) = &mut self.local else { return engine.apply(reduced) };
        local.apply(&reduced.values);
        engine.state.step = local.cadence.last_step(round.0);
        Ok(())
    }

    fn apply(&mut self, stamp: Stamp, members: &[MemberId]) -> Result<()> {
        let reduced = match (&mut self.reducer, &mut self.local) {
            (Some(reducer), _) if members.len() > 1 => reducer.take_output(),
            (_, Some(local)) => {
                let mut delta = local.shared.empty_like();
                local.write_delta(stamp.step, &mut delta);
                ReducedGrad::new(delta, None)
            }
            _ => loaded(&mut self.engine)?.grad_as_reduced(),
        };
        self.send_to_followers(stamp, &reduced)?;
        self.apply_reduced(stamp.step, reduced)?;
        let engine = loaded(&mut self.engine)?;
        self.member.applied();
        let started = Instant::now();
        let rank = members.iter().position(|member| member.0 == self.open.member).unwrap_or_default();
        // All members have the same figures, except under `sync = "local"`, where each takes its own steps.
        let updates = engine.take_updates().into_iter().filter(|_| rank == 0 || self.local.is_some());
        updates.for_each(|update| self.reporter.send(Report::Updated(update)));
        self.tasks.after_step(engine, rank, members.len())?;
        self.throttle(started);
        Ok(())
    }
}
