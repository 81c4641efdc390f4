//! Turns the `--device` options into devices that have passed their self-test.

use coord_libtorch::{Hardware, Runtimes};
use coord_platform::System;
use coord_proto::v1::{Device, Vendor};
use coord_proto::worker::SelfTest;

use crate::discovery::{Discovery, Machine, host_memory, processor_name};
use crate::launch::LaunchConfig;
use crate::selection::{Candidate, select};
use crate::self_test::{DeviceError, SELF_TEST_TIMEOUT, list_cards, self_test, test_with_workarounds};
use crate::{DeviceOptions, ResourceLimits, SelectionError, SelfTestCache, Trainer};

/// Bounds on the measured memory of a GPU's driver context, since another program can disturb the
/// measurement.
const DRIVER_BYTES: (u64, u64) = (300 << 20, 1500 << 20);

#[derive(Clone, Debug)]
pub struct ReadyDevice {
    pub description: Device,
    pub(crate) launch: LaunchConfig,
}

/// The result of testing one device.
pub struct Checked {
    pub id: String,
    pub model: String,
    pub outcome: Result<ReadyDevice, DeviceError>,
}

impl ReadyDevice {
    /// The environment variables that the device needs in order to work, or to work well, as `NAME=value`.
    pub fn tweaks(&self) -> impl Iterator<Item = String> {
        self.launch.tweaks.iter().map(|(name, value)| format!("{name}={value}"))
    }

    pub(crate) fn is_card(&self) -> bool {
        self.launch.candidate.card.is_some()
    }

    /// The host memory that jobs on GPUs could have now. It is zero only for a CPU.
    pub(crate) fn usable_host_bytes(&self) -> u64 {
        let limit = self.launch.candidate.limits.ram.unwrap_or(u64::MAX);
        if self.is_card() { host_memory().0.min(limit).max(1) } else { 0 }
    }

    /// The memory that a job could have now. `found` is a recent discovery.
    pub(crate) fn usable_bytes(&self, found: &Discovery) -> u64 {
        let Candidate { card, limits, devices_sharing } = &self.launch.candidate;
        let free = match card {
            None if limits.memory.is_some() => host_memory().0,
            None => host_memory().0 / devices_sharing,
            Some(card) => {
                let current =
                    found.cards.iter().find(|current| current.id() == card.id() && current.total_bytes > 0);
                current.map_or(self.description.usable_bytes, |current| current.free_bytes)
            }
        };
        free.min(limits.memory.unwrap_or(u64::MAX))
    }
}

/// Discovers the machine's cards, with what only a trainer can find out about AMD's: their number under WSL2, and their order
/// on Windows.
pub async fn survey(trainer: &Trainer) -> Discovery {
    let machine = Machine::this();
    let mut found = machine.discover();
    if machine.is_wsl() {
        found.absent.retain(|(vendor, _)| *vendor != Vendor::Amd);
        match count_wsl_cards(&machine, trainer).await {
            Ok(count) => found.cards.extend(machine.wsl_cards(count)),
            Err(reason) => {
                found.absent.push((Vendor::Amd, format!("no AMD card answers under WSL2: {reason}")))
            }
        }
    } else if System::THIS == System::Windows {
        let all = Vec::from_iter(found.cards.iter().filter(|card| card.vendor == Vendor::Amd).cloned());
        for card in
            found.cards.iter_mut().filter(|card| card.vendor == Vendor::Amd && card.obstacle.is_none())
        {
            let candidate =
                Candidate { card: Some(card.clone()), limits: ResourceLimits::default(), devices_sharing: 1 };
            match async { list_cards(&launch(trainer, candidate)?).await }.await {
                Ok(names) => machine.number_for_hip(card, &all, &names),
                Err(reason) => card.obstacle = Some(reason.to_string()),
            }
        }
    }
    found
}

async fn count_wsl_cards(machine: &Machine, trainer: &Trainer) -> Result<u32, DeviceError> {
    let mut all = machine.wsl_cards(1).pop();
    all.iter_mut().for_each(|card| card.isolation.retain(|(name, _)| *name != "HIP_VISIBLE_DEVICES"));
    let launch =
        launch(trainer, Candidate { card: all, limits: ResourceLimits::default(), devices_sharing: 1 })?;
    Ok(self_test(&launch, SELF_TEST_TIMEOUT).await?.cards)
}

fn launch(trainer: &Trainer, candidate: Candidate) -> Result<LaunchConfig, DeviceError> {
    if let Some(library) = coord_platform::missing_cpp_library() {
        return Err(DeviceError::NoCppRuntime(library));
    }
    let hardware = candidate.card.as_ref().map_or(Hardware::Cpu, |card| card.hardware);
    let runtime = Runtimes::from_environment().find(hardware)?;
    Ok(LaunchConfig { trainer: trainer.clone(), runtime, candidate, tweaks: Vec::new() })
}

/// Tests each device that the options ask for, one at a time so that they do not disturb each other's
/// timings.
pub async fn check_devices(
    trainer: &Trainer,
    found: &Discovery,
    options: &DeviceOptions,
    cache: Option<&SelfTestCache>,
) -> Result<Vec<Checked>, SelectionError> {
    let mut results: Vec<(Candidate, Checked)> = Vec::new();
    for candidate in select(found, options)? {
        let model = candidate.card.as_ref().map_or_else(processor_name, |card| card.model.clone());
        let outcome = match results.iter().find(|(identical, _)| *identical == candidate) {
            Some((_, identical)) => identical.outcome.clone(),
            None => check(trainer, candidate.clone(), model.clone(), cache).await,
        };
        let id = candidate.id();
        results.push((candidate, Checked { id, model, outcome }));
    }
    Ok(results.into_iter().map(|(_, checked)| checked).collect())
}

/// Runs the self-test, and adds the driver's memory to its result.
async fn measure(launch: &mut LaunchConfig) -> Result<SelfTest, DeviceError> {
    let mut test = test_with_workarounds(launch, SELF_TEST_TIMEOUT).await?;
    if let Some(card) = &launch.candidate.card {
        test.capability.get_or_insert_default().runtime_bytes =
            card.free_bytes.saturating_sub(test.free_bytes).clamp(DRIVER_BYTES.0, DRIVER_BYTES.1);
    }
    Ok(test)
}

async fn check(
    trainer: &Trainer,
    candidate: Candidate,
    model: String,
    cache: Option<&SelfTestCache>,
) -> Result<ReadyDevice, DeviceError> {
    if let Some(obstacle) = candidate.card.as_ref().and_then(|card| card.obstacle.clone()) {
        return Err(DeviceError::Unavailable(obstacle));
    }
    let mut launch = launch(trainer, candidate)?;
    // Where the driver does not report a card's free memory, only a new self-test does.
    let cache = cache.filter(|_| launch.candidate.card.as_ref().is_none_or(|card| card.total_bytes > 0));
    let test = match cache.and_then(|cache| cache.get(&mut launch)) {
        Some(test) => test,
        None => measure(&mut launch)
            .await
            .inspect(|test| cache.iter().for_each(|cache| cache.put(&launch, test)))?,
    };
    let mut capability = test.capability.unwrap_or_default();
    capability.runtime = launch.runtime.name.clone();
    if let Some(card) = launch.candidate.card.as_mut().filter(|card| card.total_bytes == 0) {
        (card.total_bytes, card.free_bytes) = (test.total_bytes, test.free_bytes + capability.runtime_bytes);
    }
    let Candidate { card, limits, .. } = &launch.candidate;
    let description = Device {
        id: launch.candidate.id(),
        vendor: launch.candidate.vendor().into(),
        model,
        total_bytes: card.as_ref().map_or_else(|| host_memory().1, |card| card.total_bytes),
        usable_bytes: card.as_ref().map_or(0, |card| card.free_bytes),
        duty: limits.duty.unwrap_or(1.0),
        capability: Some(capability),
        ..Default::default()
    };
    let mut ready = ReadyDevice { description, launch };
    ready.description.usable_bytes = ready.usable_bytes(&Discovery::default());
    ready.description.usable_host_bytes = ready.usable_host_bytes();
    Ok(ready)
}

/// Every device that the options name, or else every discrete GPU that works. The CPU is used only if it is
/// named.
pub async fn usable_devices(
    trainer: &Trainer,
    options: &DeviceOptions,
    cache: Option<&SelfTestCache>,
) -> Result<Vec<ReadyDevice>, SelectionError> {
    let only_cpus =
        !options.requests.is_empty() && options.requests.iter().all(|request| request.vendor == Vendor::Cpu);
    let found = if only_cpus { Discovery::default() } else { survey(trainer).await };
    let (mut usable, mut reasons) = (Vec::new(), Vec::new());
    for Checked { id, model, outcome } in check_devices(trainer, &found, options, cache).await? {
        match outcome {
            Ok(device) => usable.push(device),
            Err(reason) if options.requests.is_empty() => reasons.push(format!("{id} ({model}): {reason}")),
            Err(reason) => return Err(SelectionError::Unusable { device: id, reason: reason.to_string() }),
        }
    }
    if usable.is_empty() {
        let integrated = found.cards.iter().filter(|card| card.integrated);
        reasons.extend(
            integrated.map(|card| format!("{0} is integrated; name it with `--device {0}`", card.id())),
        );
        reasons.extend(found.absent.into_iter().map(|(_, reason)| reason));
        return Err(SelectionError::NoGpu(reasons));
    }
    reasons.iter().for_each(|reason| tracing::warn!("leaving out {reason}"));
    Ok(usable)
}
