//! Whether a failure is a device's or the job's. It is the device's once the job has got past it elsewhere.

use std::collections::HashMap;

use coord_proto::worker::fault::Kind;

use crate::scheduler::DeviceKey;

/// Crashes after which a job stays away from a device.
const STRIKES: u32 = 3;
/// New steps with which a device makes up for its crashes.
const REDEMPTION: u32 = 50;
/// Devices that may fail a job with no progress between, before it is taken to fail everywhere.
const SUSPECTS: usize = 3;
/// Starts in a row that may lose every worker and get no further.
const FRUITLESS_STARTS: u32 = 10;

#[derive(Debug, PartialEq)]
pub enum Verdict {
    TryAgain,
    /// The job does without the device.
    Shun,
    /// So does every job.
    Quarantine,
    GiveUp,
}

struct Suspect {
    device: DeviceKey,
    /// The last step that the job had taken without failing.
    step: u32,
    cause: String,
    /// Whether the cause would harm other jobs too.
    is_defect: bool,
}

#[derive(Default)]
pub struct Blame {
    /// Each device's crashes, and its new steps since the last.
    strikes: HashMap<DeviceKey, (u32, u32)>,
    suspects: Vec<Suspect>,
    unsuited: Vec<DeviceKey>,
    furthest_step: u32,
    fruitless_starts: u32,
}

impl Blame {
    pub fn fault(&mut self, device: &DeviceKey, kind: Kind, cause: String, step: u32) -> Verdict {
        let strikes = self.strikes.remove(device).map_or(1, |(strikes, _)| strikes + 1);
        match kind {
            Kind::Miscomputed => Verdict::Quarantine,
            Kind::Crashed if strikes < STRIKES => {
                self.strikes.insert(device.clone(), (strikes, 0));
                Verdict::TryAgain
            }
            _ => {
                self.suspects.push(Suspect {
                    device: device.clone(),
                    step,
                    cause,
                    is_defect: kind != Kind::Unsuited,
                });
                if self.suspects.len() < SUSPECTS { Verdict::Shun } else { Verdict::GiveUp }
            }
        }
    }

    /// Returns the devices that this step shows to be at fault, each with its failure.
    pub fn committed<'a>(
        &mut self,
        step: u32,
        by: impl Iterator<Item = &'a DeviceKey>,
    ) -> Vec<(DeviceKey, String)> {
        if step > self.furthest_step {
            (self.furthest_step, self.fruitless_starts) = (step, 0);
            for device in by {
                self.strikes.get_mut(device).into_iter().for_each(|(_, steps)| *steps += 1);
            }
            self.strikes.retain(|_, (_, steps)| *steps < REDEMPTION);
        }
        let (defective, unsuited): (Vec<_>, Vec<_>) = self
            .suspects
            .extract_if(.., |suspect| suspect.step < step)
            .partition(|suspect| suspect.is_defect);
        self.unsuited.extend(unsuited.into_iter().map(|suspect| suspect.device));
        defective.into_iter().map(|suspect| (suspect.device, suspect.cause)).collect()
    }

    /// Says whether to start once more.
    pub fn deserted(&mut self) -> bool {
        self.fruitless_starts += 1;
        self.fruitless_starts <= FRUITLESS_STARTS
    }

    pub fn shunned(&self) -> Vec<DeviceKey> {
        self.suspects.iter().map(|suspect| &suspect.device).chain(&self.unsuited).cloned().collect()
    }

    /// The latest failure that may be the job's own.
    pub fn open_failure(&self) -> Option<&str> {
        self.suspects.last().map(|suspect| suspect.cause.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn device(index: usize) -> DeviceKey {
        DeviceKey { agent: "rig".into(), index }
    }

    fn fail(blame: &mut Blame, index: usize, kind: Kind) -> Verdict {
        blame.fault(&device(index), kind, "cause".into(), 10)
    }

    #[test]
    fn a_device_is_at_fault_once_the_job_gets_past_its_failure_elsewhere() {
        let mut blame = Blame::default();
        assert_eq!(
            [0; 3].map(|at| fail(&mut blame, at, Kind::Crashed)),
            [Verdict::TryAgain, Verdict::TryAgain, Verdict::Shun]
        );
        assert_eq!(fail(&mut blame, 1, Kind::Unsuited), Verdict::Shun);
        assert_eq!(blame.committed(10, [device(2)].iter()), []);
        assert_eq!((blame.shunned().len(), blame.open_failure()), (2, Some("cause")));
        assert_eq!(blame.committed(11, [device(2)].iter()), [(device(0), "cause".into())]);
        assert_eq!((blame.shunned(), blame.open_failure()), (vec![device(1)], None));
    }

    #[test]
    fn a_job_is_at_fault_if_it_fails_everywhere() {
        let mut blame = Blame::default();
        assert_eq!(
            [0, 1, 2].map(|at| fail(&mut blame, at, Kind::NotFinite)),
            [Verdict::Shun, Verdict::Shun, Verdict::GiveUp]
        );
        assert_eq!((0..).position(|_| !blame.deserted()), Some(10));
    }

    #[test]
    fn rare_crashes_are_forgiven_but_not_those_at_one_step() {
        let third_verdict = |stride: u32| {
            let mut blame = Blame::default();
            let run = |turn| {
                (1..=100).for_each(|step| drop(blame.committed(turn * stride + step, [device(0)].iter())));
                fail(&mut blame, 0, Kind::Crashed)
            };
            [0, 1, 2].map(run).into_iter().last()
        };
        assert_eq!([100, 0].map(third_verdict), [Some(Verdict::TryAgain), Some(Verdict::Shun)]);
    }
}
