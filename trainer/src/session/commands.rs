//! Queues the coordinator's commands for the step loop.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};
use std::thread;

use coord_proto::worker::command::Body as Command;
use coord_proto::worker::{Task, task};
use coord_step::{Member, Slot};
use futures::FutureExt;
use tokio::runtime::Runtime;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio_util::sync::CancellationToken;

use super::pipes::Reporter;
use crate::watchdog::waiting;

pub struct CommandQueue {
    incoming: UnboundedReceiver<Command>,
    /// Commands that were peeked at, or that arrived during a wait for a peer and were not for the state machine.
    deferred: VecDeque<Command>,
    reporter: Reporter,
}

impl CommandQueue {
    pub fn new(incoming: UnboundedReceiver<Command>, reporter: Reporter) -> Self {
        Self { incoming, deferred: VecDeque::new(), reporter }
    }

    pub fn try_next(&mut self) -> Option<Command> {
        self.deferred.pop_front().or_else(|| self.incoming.try_recv().ok())
    }

    /// The positions of the images in the encoding tasks that have arrived and not yet been taken.
    pub fn upcoming_encodes(&mut self) -> Vec<usize> {
        self.deferred.extend(std::iter::from_fn(|| self.incoming.try_recv().ok()));
        let position = |command: &Command| match command {
            Command::Task(Task { kind: Some(task::Kind::Encode(position)), .. }) => Some(*position as usize),
            _ => None,
        };
        self.deferred.iter().filter_map(position).collect()
    }

    pub fn wait(&mut self) -> Option<Command> {
        self.deferred.pop_front().or_else(|| waiting(|| self.incoming.blocking_recv()))
    }

    /// Passes messages to the state machine, and returns when `wants` turns false or the job is closed.
    pub async fn until_superseded(&mut self, member: &mut Member, wants: impl Fn(&Member) -> bool) {
        while wants(member)
            && !matches!(self.deferred.back(), Some(Command::Close(_)))
            && let Some(command) = self.incoming.recv().await
        {
            self.deliver(command, member);
        }
    }

    pub fn deliver(&mut self, command: Command, member: &mut Member) {
        match command {
            Command::ToMember(message) => {
                member.handle(message.into()).into_iter().for_each(|reply| self.reporter.send(reply.into()))
            }
            other => self.deferred.push_back(other),
        }
    }

    /// Runs `passes`, which calls its argument as it would [`Member::begin`]. If the member may be asked to yield slots,
    /// another thread answers meanwhile, since the member that claims them is idle.
    pub fn during_passes<T>(
        &mut self,
        member: &mut Member,
        runtime: Option<&Runtime>,
        passes: impl FnOnce(&mut dyn FnMut(&[Slot]) -> usize) -> T,
    ) -> T {
        let reporter = self.reporter.clone();
        let begin = |member: &mut Member, slots: &[Slot]| {
            let (count, message) = member.begin(slots);
            reporter.send_to_leader(message);
            count
        };
        let Some(runtime) = runtime.filter(|_| member.may_yield()) else {
            return passes(&mut |slots| {
                let is_closed = self.until_superseded(member, |_| true).now_or_never().is_some();
                if is_closed { 0 } else { begin(member, slots) }
            });
        };
        let (member, ended) = (Mutex::new(member), CancellationToken::new());
        let lock = || member.lock().unwrap_or_else(PoisonError::into_inner);
        thread::scope(|scope| {
            scope.spawn(|| {
                while let Some(Some(command)) =
                    runtime.block_on(ended.run_until_cancelled(self.incoming.recv()))
                {
                    self.deliver(command, &mut lock());
                }
            });
            let _end = ended.clone().drop_guard();
            passes(&mut |slots| begin(&mut lock(), slots))
        })
    }
}
