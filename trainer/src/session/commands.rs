//! Queues the coordinator's commands for the step loop.

use std::collections::VecDeque;

use coord_proto::worker::command::Body as Command;
use coord_proto::worker::{Task, task};
use coord_step::Member;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::watchdog::waiting;

pub struct CommandQueue {
    incoming: UnboundedReceiver<Command>,
    /// Commands that were peeked at, or that arrived during a wait for a peer and were not for the state machine.
    deferred: VecDeque<Command>,
}

impl CommandQueue {
    pub fn new(incoming: UnboundedReceiver<Command>) -> Self {
        Self { incoming, deferred: VecDeque::new() }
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
            match command {
                Command::ToMember(message) => member.handle(message.into()),
                other => self.deferred.push_back(other),
            }
        }
    }
}
