//! Attributes failures. A device is at fault if the job completes, on another device, the step that it
//! failed.

use std::collections::HashMap;

use coord_proto::worker::fault::Kind;

use crate::scheduler::DeviceKey;

/// The number of crashes after which a job excludes a device.
const MAX_CRASHES: u32 = 3;
/// The number of new steps after which a device's crashes are forgotten.
const STEPS_TO_FORGET_CRASHES: u32 = 50;
/// A job is at fault once this many devices have failed it with no progress between.
const MAX_SUSPECTS: usize = 3;
/// The number of consecutive starts that may lose every worker without reaching a new step.
const MAX_STALLED_STARTS: u32 = 10;

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Retry,
    /// This job stops using the device.
    Exclude,
    /// Every job stops using the device.
    Quarantine,
    FailJob,
}

struct Suspect {
    device: DeviceKey,
    /// The job's last committed step before the failure.
    step: u32,
    cause: String,
    /// Whether the cause would harm other jobs too.
    is_defect: bool,
}

#[derive(Default)]
pub struct FailureTracker {
    /// Each device's crashes, and its new steps since the last.
    crashes: HashMap<DeviceKey, (u32, u32)>,
    /// Failures that are not yet attributed.
    suspects: Vec<Suspect>,
    /// Devices that cannot run this job, but are not defective.
    unsuited: Vec<DeviceKey>,
    furthest_step: u32,
    stalled_starts: u32,
}

impl FailureTracker {
    pub fn record_fault(&mut self, device: &DeviceKey, kind: Kind, cause: String, step: u32) -> Verdict {
        let crashes = self.crashes.remove(device).map_or(1, |(crashes, _)| crashes + 1);
        match kind {
            Kind::Miscomputed => Verdict::Quarantine,
            Kind::Crashed if crashes < MAX_CRASHES => {
                self.crashes.insert(device.clone(), (crashes, 0));
                Verdict::Retry
            }
            _ => {
                self.suspects.push(Suspect {
                    device: device.clone(),
                    step,
                    cause,
                    is_defect: kind != Kind::Unsuited,
                });
                if self.suspects.len() < MAX_SUSPECTS { Verdict::Exclude } else { Verdict::FailJob }
            }
        }
    }

    /// Returns the devices that this step proves to be at fault, each with its failure.
    pub fn record_commit<'a>(
        &mut self,
        step: u32,
        by: impl Iterator<Item = &'a DeviceKey>,
    ) -> Vec<(DeviceKey, String)> {
        if step > self.furthest_step {
            (self.furthest_step, self.stalled_starts) = (step, 0);
            for device in by {
                self.crashes.get_mut(device).into_iter().for_each(|(_, steps)| *steps += 1);
            }
            self.crashes.retain(|_, (_, steps)| *steps < STEPS_TO_FORGET_CRASHES);
        }
        let (defective, unsuited): (Vec<_>, Vec<_>) = self
            .suspects
            .extract_if(.., |suspect| suspect.step < step)
            .partition(|suspect| suspect.is_defect);
        self.unsuited.extend(unsuited.into_iter().map(|suspect| suspect.device));
        defective.into_iter().map(|suspect| (suspect.device, suspect.cause)).collect()
    }

    /// Counts a start that lost every worker, and returns whether the job may start again.
    pub fn allow_restart(&mut self) -> bool {
        self.stalled_starts += 1;
        self.stalled_starts <= MAX_STALLED_STARTS
    }

    pub fn excluded(&self) -> Vec<DeviceKey> {
        self.suspects.iter().map(|suspect| &suspect.device).chain(&self.unsuited).cloned().collect()
    }

    /// The latest failure that has not been attributed to a device, and so may be the job's own.
    pub fn unattributed_failure(&self) -> Option<&str> {
        self.suspects.last().map(|suspect| suspect.cause.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn device(index: usize) -> DeviceKey {
        DeviceKey { agent: "rig".into(), index }
    }

    fn fail(failures: &mut FailureTracker, index: usize, kind: Kind) -> Verdict {
        failures.record_fault(&device(index), kind, "cause".into(), 10)
    }

    #[test]
    fn a_device_is_at_fault_once_the_job_gets_past_its_failure_elsewhere() {
        let mut failures = FailureTracker::default();
        assert_eq!(
            [0; 3].map(|at| fail(&mut failures, at, Kind::Crashed)),
            [Verdict::Retry, Verdict::Retry, Verdict::Exclude]
        );
        assert_eq!(fail(&mut failures, 1, Kind::Unsuited), Verdict::Exclude);
        assert_eq!(failures.record_commit(10, [device(2)].iter()), []);
        assert_eq!((failures.excluded().len(), failures.unattributed_failure()), (2, Some("cause")));
        assert_eq!(failures.record_commit(11, [device(2)].iter()), [(device(0), "cause".into())]);
        assert_eq!((failures.excluded(), failures.unattributed_failure()), (vec![device(1)], None));
    }

    #[test]
    fn a_job_is_at_fault_if_it_fails_everywhere() {
        let mut failures = FailureTracker::default();
        assert_eq!(
            [0, 1, 2].map(|at| fail(&mut failures, at, Kind::NotFinite)),
            [Verdict::Exclude, Verdict::Exclude, Verdict::FailJob]
        );
        assert_eq!((0..).position(|_| !failures.allow_restart()), Some(10));
    }

    #[test]
    fn rare_crashes_are_forgiven_but_not_those_at_one_step() {
        let third_verdict = |stride: u32| {
            let mut failures = FailureTracker::default();
            let run = |turn| {
                (1..=100)
                    .for_each(|step| drop(failures.record_commit(turn * stride + step, [device(0)].iter())));
                fail(&mut failures, 0, Kind::Crashed)
            };
            [0, 1, 2].map(run).into_iter().last()
        };
        assert_eq!([100, 0].map(third_verdict), [Some(Verdict::Retry), Some(Verdict::Exclude)]);
    }
}
