//! Heartbeats come from a thread of their own, and go on while a kernel is stuck in the driver.
//! This tells that from slow work: the networks mark every block that they finish.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

/// Above a slow CPU's whole backward pass, and ROCm's first compilation of a kernel.
pub const PATIENCE: Duration = Duration::from_secs(15 * 60);

static WATCHDOG: Mutex<Watchdog> = Mutex::new(Watchdog { last_progress: None });

struct Watchdog {
    /// `None` while the trainer waits for others.
    last_progress: Option<Instant>,
}

impl Watchdog {
    fn is_stuck(&self, now: Instant) -> bool {
        self.last_progress.is_some_and(|last| now.duration_since(last) > PATIENCE)
    }
}

fn set(last_progress: Option<Instant>) {
    WATCHDOG.lock().unwrap_or_else(PoisonError::into_inner).last_progress = last_progress;
}

pub fn progressed() {
    set(Some(Instant::now()));
}

/// Runs a wait, which may take any time.
pub fn waiting<T>(wait: impl FnOnce() -> T) -> T {
    set(None);
    let outcome = wait();
    progressed();
    outcome
}

pub fn is_stuck() -> bool {
    WATCHDOG.lock().unwrap_or_else(PoisonError::into_inner).is_stuck(Instant::now())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_work_without_progress_is_stuck() {
        let start = Instant::now();
        let working = Watchdog { last_progress: Some(start) };
        assert!(!working.is_stuck(start + PATIENCE / 2) && working.is_stuck(start + 2 * PATIENCE));
        assert!(!Watchdog { last_progress: None }.is_stuck(start + 2 * PATIENCE));
    }
}
