use crate::pace::PaceMeter;
use crate::{MemberId, Stamp, Step, Transfer};

/// Reports that show no gain before the others wait for a follower anyway.
const MAX_STALLS: u32 = 3;

/// A worker that is catching up with the members while they go on.
pub(super) struct Follower {
    pub meter: PaceMeter,
    /// Its end of the feed, whose peer is the donor.
    pub transfer: Option<Transfer>,
    pub failed_transfers: u32,
    pub state: Option<Stamp>,
    min_lag: u32,
    stalls: u32,
}

impl Follower {
    pub fn new(meter: PaceMeter) -> Self {
        Self { meter, transfer: None, failed_transfers: 0, state: None, min_lag: u32::MAX, stalls: 0 }
    }

    pub fn receives_from(&self, donor: MemberId) -> bool {
        self.transfer.is_some_and(|transfer| transfer.peer == donor)
    }

    /// Forgets its feed, which it returns, and what came over it.
    pub fn reset_transfer(&mut self) -> Option<Transfer> {
        (self.state, self.min_lag, self.stalls) = (None, u32::MAX, 0);
        self.transfer.take()
    }

    pub fn record_progress(&mut self, state: Stamp, committed: Step) {
        let lag = committed.0.saturating_sub(state.step.0);
        self.stalls += u32::from(lag >= self.min_lag);
        self.min_lag = self.min_lag.min(lag);
        self.state = self.state.max(Some(state));
    }

    /// Whether waiting for it now costs the others no more than it ever will.
    pub fn is_nearly_caught_up(&self) -> bool {
        self.min_lag <= 1 || self.stalls >= MAX_STALLS
    }
}
