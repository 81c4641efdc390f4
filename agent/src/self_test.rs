//! Runs a device's self-test in a child process, where a driver may crash or hang without harm.

use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use coord_libtorch::RuntimeError;
use coord_proto::v1::{Capability, Precision, PrecisionCheck, Vendor};
use coord_proto::worker::SelfTest;
use prost::Message;

use crate::allocator;
use crate::launch::{LaunchConfig, SpawnError, describe_exit, stderr_tail};

const GFX_OVERRIDE: &str = "HSA_OVERRIDE_GFX_VERSION";
const ATTENTION_FLAG: &str = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL";
const ATTENTION_KERNELS: &str = "COORD_ATTENTION";
const FAST_PATHS: &str = "COORD_FAST_PATHS";

/// ROCm compiles its kernels on first use, which takes minutes on a slow machine.
pub(crate) const SELF_TEST_TIMEOUT: Duration = Duration::from_secs(300);

/// Why a device cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
pub enum DeviceError {
    /// Discovery has ruled the card out, for this reason.
    #[error("{0}")]
    Unavailable(String),
    #[error(transparent)]
    Runtime(#[from] RuntimeError),
    #[error(
        "Microsoft's Visual C++ runtime is missing (no {0}); install https://aka.ms/vs/17/release/vc_redist.x64.exe"
    )]
    NoCppRuntime(&'static str),
    #[error(transparent)]
    Spawn(#[from] SpawnError),
    #[error("its self-test hung for {} s; reboot, or update the card's driver", .0.as_secs())]
    Hung(Duration),
    #[error("cannot wait for its self-test: {0}")]
    Wait(Arc<io::Error>),
    #[error("{}", describe_exit(*.0, .1))]
    Exited(ExitStatus, String),
    #[error("the trainer's answer makes no sense; install coord and coord-trainer from one build")]
    BadAnswer,
    #[error("it fails in fp32: {0}; update its driver, or undo any overclock")]
    WrongInFp32(String),
}

type Outcome = Result<SelfTest, DeviceError>;

/// An environment variable, its value, and a test for the outcomes that it might improve.
type Workaround = (&'static str, &'static str, fn(&Outcome) -> bool);

/// Tests the device as it is, then with each workaround that might fix what failed. A workaround stays in
/// `launch` only if it improved the outcome.
pub(crate) async fn test_with_workarounds(launch: &mut LaunchConfig, deadline: Duration) -> Outcome {
    let mut outcome = self_test(launch, deadline).await;
    for (name, value, might_help) in workarounds(launch) {
        if might_help(&outcome) {
            let mut changed = launch.clone();
            changed.tweaks.retain(|(other, _)| *other != name);
            changed.tweaks.push((name, value.to_owned()));
            let retested = self_test(&changed, deadline).await;
            if score(&retested) > score(&outcome) {
                (*launch, outcome) = (changed, retested);
            }
        }
    }
    let mut test = outcome?;
    if let Some(capability) = test.capability.as_mut().filter(|_| launch.candidate.card.is_some()) {
        let precisions = Vec::from_iter(capability.working().map(PrecisionCheck::precision));
        match test_fast_path(launch, "test-graphs", &precisions, deadline).await {
            Ok(_) => capability.graphs = true,
            Err(failure) => capability.graphs_failure = failure,
        }
        match test_fast_path(launch, "test-kernels", &precisions, deadline).await {
            Ok(result) => capability.kernels = result.capability.unwrap_or_default().kernels,
            Err(failure) => capability.kernels_failure = failure,
        }
    }
    Ok(test)
}

/// Each fast path gets a process of its own, so that a crash in it costs nothing else.
async fn test_fast_path(
    launch: &LaunchConfig,
    mode: &str,
    precisions: &[Precision],
    deadline: Duration,
) -> Result<SelfTest, String> {
    if let Some(value) = env::var_os(FAST_PATHS).filter(|value| value != "on") {
        return Err(format!("{FAST_PATHS} is {}, not on", value.display()));
    }
    run_child(launch, mode, precisions, deadline).await.map_err(|error| error.to_string())
}

pub(crate) fn workarounds(launch: &LaunchConfig) -> Vec<Workaround> {
    let Some(card) = &launch.candidate.card else { return Vec::new() };
    let mut workarounds: Vec<Workaround> = Vec::new();
    if card.vendor == Vendor::Amd {
        // ROCm for Windows does not use the HSA runtime, which reads that variable.
        if let Some(compatible) =
            card.amd_target.as_deref().and_then(compatible_target).filter(|_| coord_platform::IS_UNIX)
        {
            workarounds.push((GFX_OVERRIDE, compatible, Result::is_err));
        }
        workarounds
            .push((ATTENTION_FLAG, "1", |outcome| outcome.as_ref().is_ok_and(|test| !fuses_attention(test))));
    } else {
        workarounds.push((allocator::VARIABLE, allocator::NOT_EXPANDABLE, Result::is_err));
        workarounds.push((ATTENTION_KERNELS, "no-cudnn", may_have_failed_in_attention));
    }
    // Unfused attention applies to every precision, so it is tried only if no 16-bit precision works
    // otherwise.
    workarounds.push((ATTENTION_KERNELS, "unfused", |outcome| {
        score(outcome).0 < 2 && may_have_failed_in_attention(outcome)
    }));
    workarounds
}

/// Ranks an outcome by how many precisions work, then by whether a 16-bit one has fused attention.
fn score(outcome: &Outcome) -> (usize, bool) {
    outcome.as_ref().map_or((0, false), |test| (working(test).count(), fuses_attention(test)))
}

/// A failed check names its operation. A crash names none, so it may have been in attention too.
fn may_have_failed_in_attention(outcome: &Outcome) -> bool {
    let is_suspect = |failure: &str| failure.contains("attention") || failure.contains("crashed");
    match outcome {
        Ok(test) => test
            .capability
            .iter()
            .flat_map(|capability| &capability.precisions)
            .any(|check| is_suspect(&check.failure)),
        Err(error) => is_suspect(&error.to_string()),
    }
}

/// The `HSA_OVERRIDE_GFX_VERSION` of a target in the same generation that every ROCm build has kernels for.
fn compatible_target(target: &str) -> Option<&'static str> {
    match target {
        "gfx1030" | "gfx1100" => None,
        _ if target.starts_with("gfx103") || target.starts_with("gfx101") => Some("10.3.0"),
        _ if target.starts_with("gfx11") => Some("11.0.0"),
        _ => None,
    }
}

fn working(test: &SelfTest) -> impl Iterator<Item = &PrecisionCheck> {
    test.capability.iter().flat_map(Capability::working)
}

fn fuses_attention(test: &SelfTest) -> bool {
    working(test).any(|check| check.precision() != Precision::Fp32 && check.fused_attention)
}

/// A faulting GPU kernel kills its process, so a card tests each precision in a separate one. A CPU tests all
/// in one.
pub(crate) async fn self_test(launch: &LaunchConfig, deadline: Duration) -> Outcome {
    let (first, separate) = Precision::ALL.split_at(if launch.candidate.card.is_some() { 1 } else { 3 });
    let mut test = run_child(launch, "self-test", first, deadline).await?;
    // The VAE, the loss and the optimizer need fp32 whatever else works.
    let failure = find_check(&test, Precision::Fp32)?.failure;
    if !failure.is_empty() {
        return Err(DeviceError::WrongInFp32(failure));
    }
    for &precision in separate {
        let check = run_child(launch, "self-test", &[precision], deadline)
            .await
            .and_then(|result| find_check(&result, precision));
        let failed = |error: DeviceError| PrecisionCheck {
            precision: precision.into(),
            failure: error.to_string(),
            ..Default::default()
        };
        test.capability.get_or_insert_default().precisions.push(check.unwrap_or_else(failed));
    }
    Ok(test)
}

/// The names of the AMD cards that the runtime finds, in its order.
pub(crate) async fn list_cards(launch: &LaunchConfig) -> Result<Vec<String>, DeviceError> {
    Ok(run_child(launch, "list-cards", &[], SELF_TEST_TIMEOUT).await?.card_names)
}

fn find_check(test: &SelfTest, precision: Precision) -> Result<PrecisionCheck, DeviceError> {
    let mut checks = test.capability.iter().flat_map(|capability| &capability.precisions);
    checks.find(|check| check.precision() == precision).cloned().ok_or(DeviceError::BadAnswer)
}

async fn run_child(
    launch: &LaunchConfig,
    mode: &str,
    precisions: &[Precision],
    deadline: Duration,
) -> Outcome {
    let options = precisions.iter().map(|precision| format!("--precision={}", precision.name()));
    let child = launch.spawn(launch.command(1, None).arg(mode).args(options))?;
    let finished = tokio::time::timeout(deadline, child.wait_with_output()).await;
    let output = finished
        .map_err(|_| DeviceError::Hung(deadline))?
        .map_err(|error| DeviceError::Wait(error.into()))?;
    if !output.status.success() {
        return Err(DeviceError::Exited(output.status, stderr_tail(&output.stderr[..]).await));
    }
    Ok(SelfTest::decode(&output.stdout[..]).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::Command;

    use coord_libtorch::Runtime;

    use super::*;
    use crate::discovery::{Card, Machine};
    use crate::selection::Candidate;
    use crate::{ResourceLimits, Trainer};

    /// Tests an AMD card whose trainer is `script`, which may call `fused`, `unfused` or `wrong`. Returns the
    /// workarounds that were kept.
    async fn outcome(target: &str, script: &str, deadline: Duration) -> Result<Vec<String>, String> {
        let folder = tempfile::tempdir().unwrap();
        let mut functions = String::new();
        for (name, fused_attention, failure) in
            [("fused", true, ""), ("unfused", false, ""), ("wrong", true, "off")]
        {
            let check = |precision: Precision| PrecisionCheck {
                precision: precision.into(),
                failure: failure.into(),
                fused_attention,
                flops: 1.0,
            };
            let precisions = [Precision::Fp32, Precision::Fp16].map(check).into();
            let test = SelfTest {
                capability: Some(Capability { precisions, ..Default::default() }),
                ..Default::default()
            };
            let path = folder.path().join(name);
            fs::write(&path, test.encode_to_vec()).unwrap();
            functions += &format!("{name}() {{ exec cat {}; }}\n", path.display());
        }
        let (draft, trainer) = (folder.path().join("draft"), folder.path().join("trainer"));
        fs::write(&draft, format!("#!/bin/sh\n{functions}{script}\n")).unwrap();
        // Another process makes the copy, since running a file that this one has had open for writing may
        // fail with ETXTBSY.
        assert!(Command::new("install").args([&draft, &trainer]).status().unwrap().success());

        let card = Card { amd_target: Some(target.into()), ..Machine::this().wsl_cards(1).remove(0) };
        let mut launch = LaunchConfig {
            trainer: Trainer(trainer),
            runtime: Runtime { name: "test".into(), root: folder.path().into() },
            candidate: Candidate { card: Some(card), limits: ResourceLimits::default(), devices_sharing: 1 },
            tweaks: Vec::new(),
        };
        test_with_workarounds(&mut launch, deadline).await.map_err(|error| error.to_string())?;
        Ok(launch.tweaks.iter().map(|(name, value)| format!("{name}={value}")).collect())
    }

    #[tokio::test]
    async fn a_card_that_works_gets_no_workaround() {
        assert_eq!(outcome("gfx1031", "fused", SELF_TEST_TIMEOUT).await, Ok(vec![]));
    }

    #[tokio::test]
    async fn an_override_is_kept_when_it_fixes_a_crash() {
        let script = format!("[ -n \"${GFX_OVERRIDE}\" ] || kill -SEGV $$\nunfused");
        assert_eq!(
            outcome("gfx1031", &script, SELF_TEST_TIMEOUT).await,
            Ok(vec![format!("{GFX_OVERRIDE}=10.3.0")])
        );
        let error = outcome("gfx1030", &script, SELF_TEST_TIMEOUT).await.unwrap_err();
        assert!(error.contains("SIGSEGV"), "{error}");
    }

    #[tokio::test]
    async fn the_attention_flag_is_kept_only_if_results_stay_right() {
        let script = |then| format!("[ -n \"${ATTENTION_FLAG}\" ] && {then}\nunfused");
        assert_eq!(
            outcome("gfx1101", &script("fused"), SELF_TEST_TIMEOUT).await,
            Ok(vec![format!("{ATTENTION_FLAG}=1")])
        );
        assert_eq!(outcome("gfx1101", &script("wrong"), SELF_TEST_TIMEOUT).await, Ok(vec![]));
    }

    #[tokio::test]
    async fn a_crash_in_one_precision_does_not_cost_the_card() {
        assert_eq!(
            outcome("gfx1100", "case $* in *bf16*) kill -ABRT $$; esac\nfused", SELF_TEST_TIMEOUT).await,
            Ok(vec![])
        );
    }

    #[tokio::test]
    async fn wrong_results_a_hang_and_an_error_are_each_reported() {
        let error = async |script, deadline| outcome("gfx1100", script, deadline).await.unwrap_err();
        assert!(error("wrong", SELF_TEST_TIMEOUT).await.starts_with("it fails in fp32: off"));
        assert!(error("exec sleep 600", Duration::from_millis(50)).await.starts_with("its self-test hung"));
        assert_eq!(error("echo no kernel image >&2; exit 1", SELF_TEST_TIMEOUT).await, "no kernel image");
    }
}
