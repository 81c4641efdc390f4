//! Tests that need the stand-in card: operation counts, missing features and injected faults. `make test` runs
//! these under `tests/stand-in/run`.

mod allocations;
mod budgets;
mod faults;
mod graphs;
mod kernels;
mod overlap;

use std::fs;

use crate::gpu::Card;
use crate::support::TestDir;

/// Fails without the stand-in, and keeps the test from running alongside one that fills a card.
fn stand_in() -> Card {
    assert!(std::env::var_os("STAND_IN_MACHINE").is_some(), "run this under tests/stand-in/run");
    Card::shared()
}

/// One trainer's events, each with its detail.
struct Trace(Vec<(String, String)>);

impl Trace {
    /// Reads and deletes the traces written since the last call, sorted by card name.
    fn take_all(dir: &TestDir) -> Vec<Self> {
        let mut paths: Vec<_> =
            fs::read_dir(dir.path("traces")).unwrap().map(|entry| entry.unwrap().path()).collect();
        paths.sort();
        let read = |path| {
            let text = fs::read_to_string(path).unwrap();
            fs::remove_file(path).unwrap();
            Self(
                text.lines()
                    .filter_map(|line| line.split_once(' '))
                    .map(|(event, detail)| (event.into(), detail.into()))
                    .collect(),
            )
        };
        paths.iter().map(read).collect()
    }

    /// The total bytes for a `bytes-*` event, and the count for any other.
    fn total(&self, event: &str) -> f64 {
        let own = self.0.iter().filter(|(own, _)| own == event);
        own.map(|(_, detail)| if event.starts_with("bytes") { detail.parse().unwrap() } else { 1.0 }).sum()
    }
}
