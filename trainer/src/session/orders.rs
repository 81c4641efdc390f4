//! The coordinator's commands, in the order in which the step loop wants them.

use std::collections::VecDeque;

use coord_proto::worker::command::Body as Command;
use coord_proto::worker::{Task, task};
use coord_step::Member;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::watchdog::waiting;

pub struct Orders {
    incoming: UnboundedReceiver<Command>,
    /// Those that were looked at early, or came during a wait for a peer and were not for the state machine.
    postponed: VecDeque<Command>,
}

impl Orders {
    pub fn new(incoming: UnboundedReceiver<Command>) -> Self {
        Self { incoming, postponed: VecDeque::new() }
    }

    pub fn try_next(&mut self) -> Option<Command> {
        self.postponed.pop_front().or_else(|| self.incoming.try_recv().ok())
    }

    /// The positions of the images in the encoding tasks that have arrived and not yet been taken.
    pub fn upcoming_encodes(&mut self) -> Vec<usize> {
        self.postponed.extend(std::iter::from_fn(|| self.incoming.try_recv().ok()));
        let position = |command: &Command| match command {
            Command::Task(Task { kind: Some(task::Kind::Encode(position)), .. }) => Some(*position as usize),
            _ => None,
        };
        self.postponed.iter().filter_map(position).collect()
    }

    pub fn wait(&mut self) -> Option<Command> {
        self.postponed.pop_front().or_else(|| waiting(|| self.incoming.blocking_recv()))
    }

    /// Keeps the state machine informed until it no longer `wants` what is being waited for.
    pub async fn superseded(&mut self, member: &mut Member, wants: impl Fn(&Member) -> bool) {
        while wants(member)
            && !matches!(self.postponed.back(), Some(Command::Close(_)))
            && let Some(command) = self.incoming.recv().await
        {
            match command {
                Command::ToMember(message) => member.handle(message.into()),
                other => self.postponed.push_back(other),
            }
        }
    }
}
