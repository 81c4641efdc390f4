//! Trains on quantised and streamed weights.

use coord_job::settings::FrozenWeights;
use coord_model::Component::{TextEncoder, TextEncoder2, Transformer};
use coord_test_servers::cached;
use coord_trainer::nn::Placement;
use tch::Tensor;

use super::{FlowCase, on_cpu, small_cases};
use crate::case::relative_error;
use crate::quantized::quantized_file;

/// The gradient of the reference's LoRA, with this share of the weights streamed.
fn gradient(case: &FlowCase, placement: Placement, percent: u32, gradient_checkpointing: bool) -> Tensor {
    let state = case.fresh();
    let networks = case.streamed_networks(&state, placement, percent);
    let _ = networks.forward_backward(&case.flow_samples()[..2], gradient_checkpointing, 1.0).unwrap();
    state.parameters.grad
}

#[test]
fn quantised_files_train_as_their_decoded_values_do() {
    let cases = [
        ("flux1", [(Transformer, "flux1.gguf"), (TextEncoder2, "t5.gguf")]),
        ("z-image", [(Transformer, "z-image.safetensors"), (TextEncoder, "qwen3.gguf")]),
        ("qwen-image", [(Transformer, "qwen-image.safetensors"), (TextEncoder, "qwen2vl.gguf")]),
        ("krea2", [(Transformer, "krea2.safetensors"), (TextEncoder, "qwen3vl.safetensors")]),
    ];
    for (family, files) in cases {
        let [quantized, decoded] = ["", ".decoded"].map(|suffix| {
            files.iter().fold(
                FlowCase::open(&cached("references"), family).with_lora(),
                |case, (component, name)| {
                    case.with_file(component.weights(), quantized_file(&format!("{name}{suffix}")))
                },
            )
        });
        // Two fifths of the GGUF file's values are in 16 bits.
        let bits = quantized.job.model.quantized_bits().unwrap().blocks;
        assert_eq!(bits.round(), if family == "flux1" { 10.0 } else { 8.0 }, "{family}: {bits}");
        let (expected, narrow) =
            (gradient(&decoded, on_cpu(), 0, false), Placement { narrow_weights: true, ..on_cpu() });
        let resident = gradient(&quantized, narrow, 0, false);
        assert!(relative_error(&resident, &expected) < 1e-5, "{family}");
        assert!(relative_error(&gradient(&quantized, on_cpu(), 0, false), &expected) < 1e-5, "{family}");
        assert_eq!(gradient(&quantized, narrow, 100, false), resident, "{family}");
    }
}

#[test]
fn a_streamed_run_equals_a_resident_one_with_any_rounding() {
    let roundings = [FrozenWeights::Saved, FrozenWeights::Fp8, FrozenWeights::Nf4, FrozenWeights::Int8];
    for case in small_cases().map(FlowCase::with_lora) {
        let unrounded = gradient(&case, on_cpu(), 0, true);
        for rounding in roundings {
            let (decoded, name) =
                (Placement { rounding, ..on_cpu() }, format!("{}, {rounding:?}", case.name));
            let expected = gradient(&case, decoded, 0, true);
            for percent in [0, 40, 100] {
                assert_eq!(
                    gradient(&case, Placement { narrow_weights: true, ..decoded }, percent, true),
                    expected,
                    "{name}, {percent}%"
                );
            }
            let change = relative_error(&expected, &unrounded);
            assert!(
                (change > 1e-4) == (rounding != FrozenWeights::Saved) && change < 0.3,
                "{name}: {change:.1e}"
            );
        }
    }
}
