//! The coordinator's commands, in the order in which the step loop wants them.

use std::collections::VecDeque;

use coord_proto::worker::command::Body as Command;
use coord_step::Member;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::watchdog::waiting;

pub struct Orders {
    incoming: UnboundedReceiver<Command>,
    /// Those that came during a wait for a peer, and were not for the state machine.
    postponed: VecDeque<Command>,
}

impl Orders {
    pub fn new(incoming: UnboundedReceiver<Command>) -> Self {
        Self { incoming, postponed: VecDeque::new() }
    }

    pub fn try_next(&mut self) -> Option<Command> {
        self.postponed.pop_front().or_else(|| self.incoming.try_recv().ok())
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
