//! Tests and benchmarks a device in each precision.

mod fusions;
mod graphs;
mod operations;
mod speed;

use anyhow::{Context, Result, ensure};
use coord_proto::v1::{Capability, KernelCheck, Precision, PrecisionCheck};
use coord_proto::worker::SelfTest;
use operations::{Operation, Target};
use speed::{flops, is_attention_fused, seconds_per_operation, upload_bytes_per_second};
use tch::{Device, Kind, Tensor};

use crate::streaming::copies_overlap;
use crate::torch::{Backend, catch_panic, process};
use crate::{kind_of, tolerance, vendor_library};

/// After a failure a GPU may refuse all further work, so the agent gives each precision a process of its own.
/// What does not depend on the precision is measured with fp32.
pub fn run(backend: Backend, precisions: &[Precision]) -> Result<SelfTest> {
    let reference = Target { device: Device::Cpu, kind: Kind::Double, is_full_size: backend.is_gpu() };
    let expected = operations::ALL.map(|operation| (operation, operation.run(reference)));
    let check = |&precision: &Precision| {
        let mut check = catch_panic(|| check(backend, kind_of(precision), &expected))
            .unwrap_or_else(|error| PrecisionCheck { failure: format!("{error:#}"), ..Default::default() });
        check.set_precision(precision);
        check
    };
    let mut capability =
        Capability { precisions: precisions.iter().map(check).collect(), ..Default::default() };
    if !capability.working().any(|check| check.precision() == Precision::Fp32) {
        return Ok(SelfTest { capability: Some(capability), ..Default::default() });
    }
    // The library is only loaded here. Testing it would need a second GPU.
    if let Some((kind, Ok(library))) = vendor_library::open(backend.vendor) {
        (capability.collective, capability.collective_version) = (kind.into(), library.version);
    }
    capability.seconds_per_operation = seconds_per_operation(backend);
    if backend.is_gpu() {
        capability.upload_bytes_per_second = upload_bytes_per_second(backend);
        capability.copies_overlap = copies_overlap(backend.device);
    }
    drop(expected);
    backend.release_cache()?;
    if !backend.is_gpu() {
        capability.runtime_bytes = process::resident_bytes();
        return Ok(SelfTest { capability: Some(capability), cards: 1, ..Default::default() });
    }
    let (free_bytes, total_bytes) = backend.gpu_memory()?;
    Ok(SelfTest {
        card_names: Vec::new(),
        capability: Some(capability),
        free_bytes,
        total_bytes,
        cards: tch::Cuda::device_count() as u32,
    })
}

/// Fails unless graphs work in each precision. A failed capture may leave the GPU unusable for this process.
pub fn check_graphs(backend: Backend, precisions: &[Precision]) -> Result<()> {
    precisions.iter().map(|&precision| kind_of(precision)).try_for_each(|kind| graphs::check(backend, kind))
}

/// Only the capability's `kernels` are filled in. A wrong kernel may leave the GPU unusable for this process.
pub fn check_kernels(backend: Backend, precisions: &[Precision]) -> Result<SelfTest> {
    let mut kernels = Vec::new();
    for &precision in precisions {
        let checks = fusions::check(backend, kind_of(precision))?;
        kernels.extend(checks.map(|check| KernelCheck { precision: precision.into(), ..check }));
    }
    Ok(SelfTest { capability: Some(Capability { kernels, ..Default::default() }), ..Default::default() })
}

fn check(backend: Backend, kind: Kind, expected: &[(Operation, Vec<Tensor>)]) -> Result<PrecisionCheck> {
    let tolerance = tolerance(kind);
    let target = Target { device: backend.device, kind, is_full_size: backend.is_gpu() };
    for (operation, expected) in expected {
        let name = operation.name();
        let results =
            catch_panic(|| Ok(operation.run(target))).with_context(|| format!("its {name} does not run"))?;
        for (result, expected) in results.into_iter().zip(expected) {
            let error = ((result - expected).norm() / expected.norm()).double_value(&[]);
            ensure!(
                error < tolerance,
                "its {name} is wrong (off by {error:.1e}, where {tolerance:.0e} is allowed)"
            );
        }
    }
    let flops = flops(backend, kind);
    // A CPU never chooses a precision this slow, and measuring its attention would take seconds.
    let fused_attention = !backend.is_gpu() && flops < 5e9 || is_attention_fused(backend, kind)?;
    Ok(PrecisionCheck { flops, fused_attention, ..Default::default() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_whose_gradient_is_slightly_wrong_is_caught() {
        let backend = Backend { vendor: coord_proto::v1::Vendor::Cpu, device: Device::Cpu };
        for operation in operations::ALL {
            let mut expected =
                operation.run(Target { device: Device::Cpu, kind: Kind::Double, is_full_size: false });
            *expected.last_mut().unwrap() *= 1.001;
            let error = check(backend, Kind::Float, &[(operation, expected)]).unwrap_err();
            assert!(error.to_string().starts_with(&format!("its {} is wrong", operation.name())), "{error}");
        }
    }
}
