//! What only the stand-in card can show: counted work, missing features and injected faults. `make test` runs
//! these under `tests/stand-in/run`.

mod allocations;
mod budgets;
mod faults;

use std::fs;

use crate::gpu::Card;
use crate::support::TestDir;

/// Stops a test that was started without the stand-in, and keeps it apart from those that fill a card.
fn stand_in() -> Card {
    assert!(std::env::var_os("STAND_IN_MACHINE").is_some(), "run this under tests/stand-in/run");
    Card::shared()
}

/// One trainer's events, each with its detail.
struct Trace(Vec<(String, String)>);

impl Trace {
    /// Those written since the last call, in the order of their cards' names.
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

    /// The bytes of an event that has a size, and otherwise how often it happened.
    fn total(&self, event: &str) -> f64 {
        let own = self.0.iter().filter(|(own, _)| own == event);
        own.map(|(_, detail)| if event.starts_with("bytes") { detail.parse().unwrap() } else { 1.0 }).sum()
    }
}
