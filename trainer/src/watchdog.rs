//! Detects a hung device. Heartbeats cannot, because their thread keeps running while a kernel is stuck in the driver.
//! The networks mark progress after every block, and the timeout for each kind of work is a multiple of the longest
//! pause between marks that it has shown before.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::{self, AssertUnwindSafe};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// The timeout for unmeasured work. It exceeds a slow CPU's backward pass, and ROCm's first compilation of a kernel.
const INITIAL_TIMEOUT: Duration = Duration::from_secs(15 * 60);
const MIN_TIMEOUT: Duration = Duration::from_secs(8);
const TIMEOUT_FACTOR: u32 = 10;

static WATCHDOG: LazyLock<Mutex<Watchdog>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct Watchdog {
    /// `None` while the trainer waits for others.
    last_mark: Option<Instant>,
    timeout: Option<Duration>,
    longest_pause: Duration,
    /// The longest pause of each kind of work. A first run includes warm-up, so it only records `None`.
    measured: HashMap<u64, Option<Duration>>,
}

impl Watchdog {
    fn mark(&mut self, now: Instant) {
        let pause = self.last_mark.replace(now).map(|last| now - last);
        self.longest_pause = self.longest_pause.max(pause.unwrap_or_default());
    }

    fn begin(&mut self, key: u64, now: Instant) {
        (self.last_mark, self.longest_pause) = (Some(now), Duration::ZERO);
        let pause = self.measured.get(&key).copied().flatten();
        self.timeout = pause.map(|pause| (TIMEOUT_FACTOR * pause).max(MIN_TIMEOUT));
    }

    fn end(&mut self, key: u64, now: Instant) {
        self.mark(now);
        self.timeout = None;
        let pause = Some(self.longest_pause);
        self.measured.entry(key).and_modify(|longest| *longest = pause.max(*longest)).or_default();
    }

    fn overdue(&self, now: Instant) -> Option<Duration> {
        Some(now - self.last_mark?).filter(|&pause| pause > self.timeout.unwrap_or(INITIAL_TIMEOUT))
    }
}

fn watchdog() -> MutexGuard<'static, Watchdog> {
    WATCHDOG.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn mark_progress() {
    watchdog().mark(Instant::now());
}

/// Runs `work` under a timeout learned from earlier work with the same `key`.
pub fn timed<T>(key: impl Hash, work: impl FnOnce() -> T) -> T {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    watchdog().begin(hasher.finish(), Instant::now());
    // libtorch's errors are panics, and the work that follows one must not inherit this timeout.
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    watchdog().end(hasher.finish(), Instant::now());
    outcome.unwrap_or_else(|error| panic::resume_unwind(error))
}

/// Runs `wait` without a timeout.
pub fn waiting<T>(wait: impl FnOnce() -> T) -> T {
    watchdog().last_mark = None;
    let outcome = wait();
    mark_progress();
    outcome
}

/// Runs timed work inside a call to [`waiting`].
pub fn busy(key: impl Hash, work: impl FnOnce()) {
    timed(key, work);
    watchdog().last_mark = None;
}

/// The time since the last progress, if it exceeds the timeout.
pub fn overdue() -> Option<Duration> {
    watchdog().overdue(Instant::now())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_timeout_adapts_to_each_kind_of_work_after_warm_up() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut watchdog = Watchdog::default();
        let mut timeout = |key, seconds| {
            watchdog.begin(key, start);
            let timeout = (0..).find(|&seconds| watchdog.overdue(at(seconds + 1)).is_some());
            watchdog.end(key, at(seconds));
            timeout.unwrap()
        };
        assert_eq!([300, 0, 3, 1, 1].map(|seconds| timeout(1, seconds)), [900, 900, 8, 30, 30]);
        assert_eq!(timeout(2, 0), 900);
        assert_eq!(Watchdog::default().overdue(at(10_000)), None, "waiting is not a hang");
    }
}
