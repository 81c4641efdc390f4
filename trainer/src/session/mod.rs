//! The step loop: obeys the coordinator's commands, and does what the member's state machine asks.

mod exchange;
mod port;
mod products;

use std::fs::File;
use std::ops::ControlFlow;
use std::rc::Rc;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use coord_blobs::{Blob, BlobFolder};
use coord_collective::Route;
use coord_proto::worker::command::Body as Command;
use coord_proto::worker::report::Body as Report;
use coord_proto::worker::{Empty, Load, Open, Opened, Task, TaskDone, task};
use coord_step::{Member, MemberId, Slot, Stamp, Step, ToMember, Work};
use exchange::{Exchange, Reduced};
use port::Reporter;
use products::Products;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::job::{Job, JobError};
use crate::kind_of;
use crate::learner::{Learner, Pass};
use crate::torch::{Backend, attempt};
use crate::watchdog::waiting;

/// Works on one job until it is told to close. `duty` is the part of the time that it may compute.
pub fn serve(backend: Backend, blobs: BlobFolder, duty: f64, output: File) -> Result<()> {
    let reporter = Reporter::new(output, backend);
    let mut commands = port::commands();
    let Some(Command::Open(open)) = commands.blocking_recv() else { bail!("no job was opened") };
    let outcome = attempt(|| Session::open(backend, blobs, duty, open, commands, reporter.clone())?.run());
    if let Some(JobError(cause)) = outcome.as_ref().err().and_then(anyhow::Error::downcast_ref) {
        reporter.send(Report::JobFailed(cause.clone()));
    }
    outcome
}

struct Session {
    backend: Backend,
    duty: f64,
    open: Open,
    job: Rc<Job>,
    commands: UnboundedReceiver<Command>,
    /// A command that cut a reduction short.
    postponed: Option<Command>,
    reporter: Reporter,
    products: Products,
    exchange: Option<Exchange>,
    learner: Option<Learner>,
    member: Member,
}

fn loaded(learner: &mut Option<Learner>) -> Result<&mut Learner> {
    learner.as_mut().context("work was asked for before the job was loaded")
}

impl Session {
    fn open(
        backend: Backend,
        blobs: BlobFolder,
        duty: f64,
        open: Open,
        commands: UnboundedReceiver<Command>,
        reporter: Reporter,
    ) -> Result<Self> {
        let job = Rc::new(Job::open(open.job.clone(), &Blob::from_wire(open.manifest.as_ref())?, blobs)?);
        let exchange = Exchange::open(&open)?;
        reporter.send(Report::Opened(Opened { port: exchange.as_ref().map_or(0, Exchange::port).into() }));
        Ok(Self {
            products: Products::new(job.clone(), backend, reporter.clone()),
            member: Member::new(Step(0), Step(0)),
            learner: None,
            postponed: None,
            backend,
            duty,
            open,
            job,
            commands,
            reporter,
            exchange,
        })
    }

    fn run(mut self) -> Result<()> {
        loop {
            let work = self.member.work();
            let command = match work {
                // Whatever follows a commit expects the step to have been taken.
                Work::Apply { .. } => None,
                Work::Wait => self.postponed.take().or_else(|| waiting(|| self.commands.blocking_recv())),
                _ => self.postponed.take().or_else(|| self.commands.try_recv().ok()),
            };
            match command {
                Some(command) => {
                    if self.obey(command)?.is_break() {
                        return Ok(());
                    }
                }
                None => self.perform(work)?,
            }
        }
    }

    fn obey(&mut self, command: Command) -> Result<ControlFlow<()>> {
        match step_message(command) {
            Ok(message) => self.member.handle(message),
            Err(Command::Task(task)) => self.do_task(task)?,
            Err(Command::Load(load)) => self.load(load)?,
            Err(_) => return Ok(ControlFlow::Break(())),
        }
        Ok(ControlFlow::Continue(()))
    }

    fn perform(&mut self, work: Work) -> Result<()> {
        match work {
            Work::Compute { step, slots } => self.compute(step, &slots)?,
            Work::Clear => {
                loaded(&mut self.learner)?.clear();
                self.member.cleared();
            }
            Work::Reduce { stamp, members } => self.reduce(stamp, members)?,
            Work::Apply { members, .. } => self.apply(&members)?,
            Work::Wait => bail!("the agent has gone"),
        }
        Ok(())
    }

    fn do_task(&mut self, task: Task) -> Result<()> {
        let started = Instant::now();
        let mut latent = None;
        match task.kind.context("a task of an unknown kind")? {
            task::Kind::Encode(picture) => latent = Some(self.products.encode(picture as usize)?),
            task::Kind::Draw(prompt) => self.products.draw(loaded(&mut self.learner)?, prompt),
            task::Kind::Export(_) => self.products.export(loaded(&mut self.learner)?)?,
        }
        self.reporter
            .send_with(Report::TaskDone(TaskDone { id: task.id, latent: latent.map(Into::into) }), latent);
        self.rest(started);
        Ok(())
    }

    fn load(&mut self, load: Load) -> Result<()> {
        self.products.finish_encoding()?;
        if let Some(exchange) = &mut self.exchange {
            load.peers.iter().for_each(|peer| exchange.introduce(peer));
        }
        let latents = load.latents.iter().map(Blob::try_from).collect::<Result<_, _>>()?;
        let (compute, ladder) = (kind_of(self.open.precision()), self.open.ladder.clone());
        let learner =
            self.learner.insert(Learner::new(self.job.clone(), self.backend, compute, ladder, latents)?);
        if let Some(checkpoint) = load.checkpoint {
            learner.state.restore(&self.job.blobs.read(&Blob::from_wire(checkpoint.state.as_ref())?)?)?;
        }
        while let Err(error) = attempt(|| learner.networks().map(drop)) {
            self.reporter.send(Report::Warning(learner.after_failure(error)?));
        }
        self.member = Member::new(Step(learner.state.step), Step(self.job.manifest.steps()));
        self.reporter.send(Report::Loaded(Empty {}));
        Ok(())
    }

    fn compute(&mut self, step: Step, slots: &[Slot]) -> Result<()> {
        let started = Instant::now();
        match loaded(&mut self.learner)?.compute(step, slots)? {
            Pass::Done { slots: count, loss } => {
                self.rest(started);
                self.member.computed(&slots[..count], loss, started.elapsed().as_secs_f64());
            }
            Pass::Spoilt(remedy) => {
                self.reporter.send(Report::Warning(remedy));
                self.member.cleared();
            }
        }
        Ok(())
    }

    /// Leaves the device to its owner for the part of the time that was not lent.
    fn rest(&self, working_since: Instant) {
        if self.duty < 1.0 {
            waiting(|| std::thread::sleep(working_since.elapsed().mul_f64(1.0 / self.duty - 1.0)));
        }
    }

    fn reduce(&mut self, stamp: Stamp, members: Vec<MemberId>) -> Result<()> {
        let sum = loaded(&mut self.learner)?.sum();
        let Self { member, commands, postponed, .. } = self;
        let work = member.work();
        let superseded = async {
            while member.work() == work
                && postponed.is_none()
                && let Some(command) = commands.recv().await
            {
                match step_message(command) {
                    Ok(message) => member.handle(message),
                    Err(other) => *postponed = Some(other),
                }
            }
        };
        let reduced = match &mut self.exchange {
            Some(exchange) if members.len() > 1 => exchange.reduce(stamp, &members, &sum, superseded)?,
            _ => {
                drop(superseded);
                Reduced::Total(None)
            }
        };
        let answer = match reduced {
            Reduced::Total(route) => {
                if route == Some(Route::Relay) {
                    let note =
                        "cannot reach the next worker directly; its gradients go through the coordinator";
                    self.reporter.send(Report::Note(note.into()));
                }
                self.member.reduced()
            }
            Reduced::Failed(error) => self.member.reduce_failed(error.to_string()),
            Reduced::Abandoned => None,
        };
        answer.into_iter().for_each(|answer| self.reporter.send(answer.into()));
        Ok(())
    }

    fn apply(&mut self, members: &[MemberId]) -> Result<()> {
        let learner = loaded(&mut self.learner)?;
        let total = match &self.exchange {
            Some(exchange) if members.len() > 1 => exchange.total.shallow_clone(),
            _ => learner.sum(),
        };
        learner.apply(total)?;
        self.member.applied();
        let started = Instant::now();
        let rank = members.iter().position(|member| member.0 == self.open.member).unwrap_or_default();
        self.products.after_step(learner, rank, members.len())?;
        self.rest(started);
        Ok(())
    }
}

/// A message for the member's state machine, or else the command as it came.
#[allow(clippy::result_large_err)]
fn step_message(command: Command) -> Result<ToMember, Command> {
    match command {
        Command::Plan(plan) => Ok(plan.into()),
        Command::Commit(stamp) => Ok(ToMember::Commit(stamp.into())),
        other => Err(other),
    }
}
