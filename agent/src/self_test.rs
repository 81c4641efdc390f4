//! Runs a device's self-test in a child process, where a driver may crash or hang without harm.

use std::time::Duration;

use coord_proto::v1::{Capability, Precision, PrecisionCheck, Vendor};
use coord_proto::worker::SelfTest;
use prost::Message;

use crate::allocator;
use crate::launch::{Launch, cause_of_death, last_words};

const GFX_OVERRIDE: &str = "HSA_OVERRIDE_GFX_VERSION";
const ATTENTION_FLAG: &str = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL";
const ATTENTION_KERNELS: &str = "COORD_ATTENTION";

/// ROCm compiles its kernels on first use, which takes minutes on a slow machine.
pub(crate) const DEADLINE: Duration = Duration::from_secs(300);

type Outcome = Result<SelfTest, String>;

/// A variable, its value, and the outcomes that it might improve.
type Switch = (&'static str, &'static str, fn(&Outcome) -> bool);

/// Tests the device as it is, then with whichever switches might mend what failed. A switch stays in `launch`
/// only if it did.
pub(crate) async fn qualify(launch: &mut Launch, deadline: Duration) -> Outcome {
    let mut outcome = self_test(launch, deadline).await;
    for (name, value, might_help) in switches(launch) {
        if might_help(&outcome) {
            let mut changed = launch.clone();
            changed.tweaks.retain(|(other, _)| *other != name);
            changed.tweaks.push((name, value.to_owned()));
            let tried = self_test(&changed, deadline).await;
            if merit(&tried) > merit(&outcome) {
                (*launch, outcome) = (changed, tried);
            }
        }
    }
    outcome
}

fn switches(launch: &Launch) -> Vec<Switch> {
    let Some(card) = &launch.candidate.card else { return Vec::new() };
    let mut switches: Vec<Switch> = Vec::new();
    if card.vendor == Vendor::Amd {
        if let Some(near) = card.amd_target.as_deref().and_then(near_target) {
            switches.push((GFX_OVERRIDE, near, Result::is_err));
        }
        switches
            .push((ATTENTION_FLAG, "1", |outcome| outcome.as_ref().is_ok_and(|test| !fuses_attention(test))));
    } else {
        switches.push((allocator::VARIABLE, allocator::NOT_EXPANDABLE, Result::is_err));
        switches.push((ATTENTION_KERNELS, "no-cudnn", may_have_failed_in_attention));
    }
    // It costs every precision its fused kernel, so it is for a card that would have no 16-bit one.
    switches.push((ATTENTION_KERNELS, "unfused", |outcome| {
        merit(outcome).0 < 2 && may_have_failed_in_attention(outcome)
    }));
    switches
}

/// How many precisions work, and whether one of 16 bits has fused attention.
fn merit(outcome: &Outcome) -> (usize, bool) {
    outcome.as_ref().map_or((0, false), |test| (working(test).count(), fuses_attention(test)))
}

/// A failed check names its operation, and a crash names none.
fn may_have_failed_in_attention(outcome: &Outcome) -> bool {
    let is_suspect = |failure: &str| failure.contains("attention") || failure.contains("crashed");
    match outcome {
        Ok(test) => {
            test.capability.iter().flat_map(|own| &own.precisions).any(|check| is_suspect(&check.failure))
        }
        Err(failure) => is_suspect(failure),
    }
}

/// The target of the same generation that every ROCm build has kernels for.
fn near_target(target: &str) -> Option<&'static str> {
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

/// A faulting kernel takes a card's whole process with it, so each precision gets its own. A CPU's share one.
pub(crate) async fn self_test(launch: &Launch, deadline: Duration) -> Outcome {
    let (first, apart) = Precision::ALL.split_at(if launch.candidate.card.is_some() { 1 } else { 3 });
    let mut test = run_child(launch, first, deadline).await?;
    // The VAE, the loss and the optimizer need fp32 whatever else works.
    let failure = check_in(&test, Precision::Fp32)?.failure;
    if !failure.is_empty() {
        return Err(format!("it fails in fp32: {failure}; update its driver, or undo any overclock"));
    }
    for &precision in apart {
        let check = run_child(launch, &[precision], deadline).await.and_then(|own| check_in(&own, precision));
        let failed = |failure| PrecisionCheck { precision: precision.into(), failure, ..Default::default() };
        test.capability.get_or_insert_default().precisions.push(check.unwrap_or_else(failed));
    }
    Ok(test)
}

fn check_in(test: &SelfTest, precision: Precision) -> Result<PrecisionCheck, String> {
    let mut checks = test.capability.iter().flat_map(|capability| &capability.precisions);
    let check = checks.find(|check| check.precision() == precision).cloned();
    check.ok_or_else(|| {
        "the trainer's answer makes no sense; install coord and coord-trainer from one build".into()
    })
}

async fn run_child(launch: &Launch, precisions: &[Precision], deadline: Duration) -> Outcome {
    let options = precisions.iter().map(|precision| format!("--precision={}", precision.name()));
    let child = launch.spawn(launch.command(1, None).arg("self-test").args(options))?;
    let output = tokio::time::timeout(deadline, child.wait_with_output()).await.map_err(|_| {
        format!("its self-test hung for {} s; reboot, or update the card's driver", deadline.as_secs())
    })?;
    let output = output.map_err(|error| format!("its self-test was lost: {error}"))?;
    if !output.status.success() {
        return Err(cause_of_death(output.status, &last_words(&output.stderr[..]).await));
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

    /// Qualifies an AMD card whose trainer is `script`, which may call `fused`, `unfused` or `wrong`.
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
        // Copied by another process: a file that this one has had open for writing may be "busy".
        assert!(Command::new("install").args([&draft, &trainer]).status().unwrap().success());

        let card = Card { amd_target: Some(target.into()), ..Machine::this().wsl_cards(1).remove(0) };
        let mut launch = Launch {
            trainer: Trainer(trainer),
            runtime: Runtime { name: "test".into(), root: folder.path().into() },
            candidate: Candidate { card: Some(card), limits: ResourceLimits::default(), sharers: 1 },
            tweaks: Vec::new(),
        };
        qualify(&mut launch, deadline).await?;
        Ok(launch.tweaks.iter().map(|(name, value)| format!("{name}={value}")).collect())
    }

    #[tokio::test]
    async fn a_card_that_works_gets_no_switch() {
        assert_eq!(outcome("gfx1031", "fused", DEADLINE).await, Ok(vec![]));
    }

    #[tokio::test]
    async fn an_override_is_kept_when_it_mends_a_crash() {
        let script = format!("[ -n \"${GFX_OVERRIDE}\" ] || kill -SEGV $$\nunfused");
        assert_eq!(outcome("gfx1031", &script, DEADLINE).await, Ok(vec![format!("{GFX_OVERRIDE}=10.3.0")]));
        let error = outcome("gfx1030", &script, DEADLINE).await.unwrap_err();
        assert!(error.contains("SIGSEGV"), "{error}");
    }

    #[tokio::test]
    async fn the_attention_flag_is_kept_only_if_results_stay_right() {
        let script = |then| format!("[ -n \"${ATTENTION_FLAG}\" ] && {then}\nunfused");
        assert_eq!(
            outcome("gfx1101", &script("fused"), DEADLINE).await,
            Ok(vec![format!("{ATTENTION_FLAG}=1")])
        );
        assert_eq!(outcome("gfx1101", &script("wrong"), DEADLINE).await, Ok(vec![]));
    }

    #[tokio::test]
    async fn a_crash_in_one_precision_does_not_cost_the_card() {
        assert_eq!(
            outcome("gfx1100", "case $* in *bf16*) kill -ABRT $$; esac\nfused", DEADLINE).await,
            Ok(vec![])
        );
    }

    #[tokio::test]
    async fn wrong_results_a_hang_and_a_complaint_are_each_named() {
        let error = async |script, deadline| outcome("gfx1100", script, deadline).await.unwrap_err();
        assert!(error("wrong", DEADLINE).await.starts_with("it fails in fp32: off"));
        assert!(error("exec sleep 600", Duration::from_millis(50)).await.starts_with("its self-test hung"));
        assert_eq!(error("echo no kernel image >&2; exit 1", DEADLINE).await, "no kernel image");
    }
}
