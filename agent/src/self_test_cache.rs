//! Remembers each device's self-test, so that `coord run` and `coord plan` need not repeat it.

use std::path::PathBuf;
use std::{env, fs};

use coord_blobs::Digest;
use coord_proto::worker::SelfTest;
use prost::Message;

use crate::discovery::Card;
use crate::launch::LaunchConfig;
use crate::self_test::workarounds;

/// The variables that may change how a trainer computes begin with one of these.
const VARIABLE_PREFIXES: [&str; 14] = [
    "COORD_", "CUDA", "CUDNN", "HIP", "HSA", "LD_", "MIOPEN", "MKL", "NVIDIA", "OMP", "ONEDNN", "PYTORCH",
    "ROC", "TORCH",
];

/// A folder with one file for each device. A file that cannot be read or written only costs a self-test.
#[derive(Clone, Debug)]
pub struct SelfTestCache(pub PathBuf);

/// The result comes last, so that a file that was cut short has none.
#[derive(Message)]
struct Entry {
    #[prost(string, tag = "1")]
    conditions: String,
    /// The workarounds that the device needs, as `NAME=value`.
    #[prost(string, repeated, tag = "2")]
    tweaks: Vec<String>,
    #[prost(message, optional, tag = "3")]
    test: Option<SelfTest>,
}

/// A hash of all that the result depends on. The boot time stands for the driver and the card's settings.
fn conditions(launch: &LaunchConfig) -> Option<String> {
    let LaunchConfig { trainer, runtime, candidate, .. } = launch;
    let changed = |path| coord_platform::last_change(&fs::metadata(path).ok()?).ok();
    let programs = (&trainer.0, changed(&trainer.0)?, &runtime.root, changed(&runtime.root)?);
    let card = candidate.card.clone().map(|card| Card { free_bytes: 0, ..card });
    let device = (
        card,
        candidate.limits.threads,
        candidate.devices_sharing,
        std::thread::available_parallelism().ok(),
    );
    let mut variables = Vec::from_iter(env::vars_os().filter(|(name, _)| {
        VARIABLE_PREFIXES.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
    }));
    variables.sort();
    Some(Digest::of(format!("{:?}", (programs, device, variables, boot_time()))).to_string())
}

/// On Windows it is computed from the uptime, and varies by a second, so only the minute counts.
fn boot_time() -> u64 {
    sysinfo::System::boot_time() / 60
}

impl SelfTestCache {
    pub fn of_this_user() -> Self {
        Self(coord_platform::data_dir("self-tests"))
    }

    fn path(&self, launch: &LaunchConfig) -> PathBuf {
        self.0.join(launch.candidate.id().replace(':', "-"))
    }

    /// The result under the same conditions, if there is one. Its workarounds are added to `launch`.
    pub(crate) fn get(&self, launch: &mut LaunchConfig) -> Option<SelfTest> {
        let entry = Entry::decode(&fs::read(self.path(launch)).ok()?[..]).ok()?;
        let test = entry.test.filter(|_| Some(entry.conditions) == conditions(launch))?;
        let all = workarounds(launch).into_iter().map(|(name, value, _)| (name, value.to_owned()));
        launch.tweaks =
            all.filter(|(name, value)| entry.tweaks.contains(&format!("{name}={value}"))).collect();
        Some(test)
    }

    /// A precision that failed for lack of memory may work next time, so such a result is not kept.
    pub(crate) fn put(&self, launch: &LaunchConfig, test: &SelfTest) {
        let mut checks = test.capability.iter().flat_map(|capability| &capability.precisions);
        let Some(conditions) =
            conditions(launch).filter(|_| !checks.any(|check| check.failure.contains("memory")))
        else {
            return;
        };
        let tweaks = launch.tweaks.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let entry = Entry { conditions, tweaks, test: Some(test.clone()) };
        let _ =
            fs::create_dir_all(&self.0).and_then(|()| fs::write(self.path(launch), entry.encode_to_vec()));
    }

    pub fn clear(&self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
