use std::time::Duration;

use tokio::time::{Interval, MissedTickBehavior, interval};

pub const HEARTBEAT: Duration = Duration::from_secs(1);

/// Counts the heartbeats that a peer has missed. It counts its own ticks, not elapsed time, so that a process
/// which was itself suspended does not find all its peers late when it resumes.
pub struct Silence {
    ticks: Interval,
    missed: u32,
}

impl Silence {
    /// After this many missed heartbeats, a peer is considered frozen or disconnected.
    pub const LIMIT: u32 = 6;

    pub fn start() -> Self {
        let mut ticks = interval(HEARTBEAT);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self { ticks, missed: 0 }
    }

    pub fn heard(&mut self) {
        self.missed = 0;
    }

    /// Waits until it is time for a heartbeat, and returns how many the peer has missed.
    pub async fn tick(&mut self) -> u32 {
        self.ticks.tick().await;
        self.missed += 1;
        self.missed - 1
    }
}
