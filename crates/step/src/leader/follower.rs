use crate::pace::PaceMeter;
use crate::{MemberId, Stamp, Step, Transfer};

/// After this many reports that show no smaller lag, the members wait for a follower anyway.
const MAX_STALLS: u32 = 3;

/// A worker that is catching up while the members keep training.
pub(super) struct Follower {
    pub meter: PaceMeter,
    /// The follower's end of the transfer, whose peer is the donor.
    pub transfer: Option<Transfer>,
    pub failed_transfers: u32,
    pub state: Option<Stamp>,
    /// The smallest lag so far, in steps.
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

    /// Forgets the progress so far, and returns the transfer that was in use.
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

    /// Whether the follower is as close as it will get, so that the members should wait for it now.
    pub fn is_nearly_caught_up(&self) -> bool {
        self.min_lag <= 1 || self.stalls >= MAX_STALLS
    }
}
