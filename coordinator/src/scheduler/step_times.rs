//! Finds stragglers from measured step times.

use std::collections::VecDeque;

use coord_step::{MemberId, Pace, Sharing, shares};

const WINDOW: usize = 9;
/// A member is released only if steps would take less than this fraction of their time without it.
const MAX_TIME_RATIO: f64 = 0.9;

/// The times of the latest steps with the current number of members.
#[derive(Default)]
pub struct StepTimes {
    members: usize,
    /// Each step's total seconds, and the seconds in which nobody computed.
    steps: VecDeque<[f64; 2]>,
}

impl StepTimes {
    pub fn record(&mut self, members: usize, seconds: f64, busy_seconds: f64) {
        if members != self.members {
            *self = Self { members, steps: VecDeque::new() };
        }
        self.steps.push_front([seconds, (seconds - busy_seconds).max(0.0)]);
        self.steps.truncate(WINDOW);
    }

    /// Medians, because a step that ends with samples or a checkpoint is far longer than the rest.
    fn median(&self, column: usize) -> f64 {
        let mut values: Vec<_> = self.steps.iter().map(|step| step[column]).collect();
        values.sort_by(f64::total_cmp);
        values[values.len() / 2]
    }

    /// A member that the job would be faster without, and why.
    pub fn straggler(&self, members: &[(MemberId, Pace)], batch: u32) -> Option<(MemberId, String)> {
        if members.len() < 2 || members.len() != self.members || self.steps.len() < WINDOW {
            return None;
        }
        let paces: Vec<_> = members.iter().map(|&(_, pace)| pace).collect();
        let by_speed = |&a: &usize, &b: &usize| paces[a].seconds(1).total_cmp(&paces[b].seconds(1));
        let slowest = (0..paces.len()).max_by(by_speed)?;
        if shares(&paces, batch, Sharing::Fastest)[slowest] == 0 {
            return Some((
                members[slowest].0,
                "the others finish a step before it would finish one image".into(),
            ));
        }
        // The slow link cannot be identified here, so the exchange is assumed to vanish only when one member
        // is left. If that is faster, the others are released one at a time.
        let alone = paces.iter().map(|pace| pace.seconds(batch)).fold(f64::INFINITY, f64::min);
        let (seconds, idle) = (self.median(0), self.median(1));
        (alone < MAX_TIME_RATIO * seconds).then(|| {
            let reason = format!(
                "steps take {seconds:.3} s, {idle:.3} s of it in exchange, and one device needs {alone:.3} s"
            );
            (members[slowest].0, reason)
        })
    }
}
