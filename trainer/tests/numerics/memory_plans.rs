//! Compares the gradients under each memory plan and precision with the plain fp32 gradient.

use coord_job::settings::FrozenWeights;
use coord_trainer::job::Job;
use coord_trainer::networks::Networks;
use coord_trainer::nn::{AttentionKernel, Placement, Plain, attend};
use coord_trainer::text_cache::TextCache;
use coord_trainer::torch::chunked_attention;
use serde_json::json;
use tch::{Device, Kind, Tensor};

use crate::case::{ADAPTER_CASES, CASES, Case, relative_error};

fn plain() -> Placement {
    Placement::plain(Device::Cpu)
}

fn gradient(placement: Placement, gradient_checkpointing: bool, micro_batch: usize) -> Tensor {
    gradient_of(&Case::small(), placement, gradient_checkpointing, micro_batch)
}

fn gradient_of(
    case: &Case,
    placement: Placement,
    gradient_checkpointing: bool,
    micro_batch: usize,
) -> Tensor {
    let (state, networks) = case.start(placement);
    for pass in case.samples(0).chunks(micro_batch) {
        let _ = networks.forward_backward(pass, gradient_checkpointing, 1.0).unwrap();
    }
    state.parameters.grad
}

#[test]
fn exact_memory_plans_give_the_plain_gradient() {
    let narrow = Placement { narrow_weights: true, ..plain() };
    let chunked = Placement { attention: AttentionKernel::Chunked, ..plain() };
    let plans = [
        ("checkpointing", plain(), true, 4),
        ("micro-batches", plain(), false, 3),
        ("narrow weights", narrow, true, 4),
        ("narrow weights without checkpointing", narrow, false, 4),
        ("chunked attention", chunked, false, 4),
        ("all of them", Placement { narrow_weights: true, ..chunked }, true, 1),
    ];
    for mut case in CASES.into_iter().chain(ADAPTER_CASES).map(Case::named) {
        if ["locon", "lokr", "loha", "sd15-dora"].iter().any(|ending| case.name.ends_with(ending)) {
            let (lora, probability) =
                (&mut case.job.manifest.settings.lora, serde_json::from_str("0.2").unwrap());
            (lora.dropout, lora.rank_dropout, lora.module_dropout) = (probability, probability, probability);
        }
        let expected = gradient_of(&case, plain(), false, 4);
        for (name, placement, gradient_checkpointing, micro_batch) in plans {
            let error = relative_error(
                &gradient_of(&case, placement, gradient_checkpointing, micro_batch),
                &expected,
            );
            assert!(error < 1e-5, "{}, {name}: {error:.1e}", case.name);
        }
    }
}

#[test]
fn streamed_convolutions_and_text_encoders_give_the_resident_gradient() {
    for case in [
        "sd15-locon",
        "sdxl-embedding",
        "inpainting-hypernetwork",
        "sd15-lokr-dora",
        "sd15-loha-dora",
        "sd15-dora",
    ]
    .map(Case::named)
    {
        let narrow = Placement { narrow_weights: true, ..plain() };
        let state = case.fresh();
        case.load("start", &state);
        let _ =
            case.streamed_networks(&state, narrow, 70).forward_backward(&case.samples(0), true, 1.0).unwrap();
        assert_eq!(state.parameters.grad, gradient_of(&case, narrow, true, 4), "{}", case.name);
    }
}

#[test]
fn any_choice_of_layers_and_ranks_has_the_same_gradient_under_checkpointing_and_in_a_working_copy() {
    let choices = [
        json!({"include": "ff.net.2"}),
        json!({"include": ["attn2.to_v", "mlp.fc1"], "kind": "loha"}),
        json!({"include": "text_encoder", "kind": "lokr"}),
        json!({"targets": "all", "include": ["time_embedding.linear_2", "norm3"], "norms": true}),
        json!({"layers": [{"match": "to_k", "rank": 2}, {"match": "q_proj", "rate": 3}]}),
        json!({"dora": true, "exclude": "down_blocks"}),
    ];
    for lora in choices {
        let mut case = Case::small();
        case.job.manifest.settings.lora = serde_json::from_value(lora.clone()).unwrap();
        let gradient = |placement, checkpointing| {
            let state = case.perturbed();
            let _ = case
                .networks(&state, placement)
                .forward_backward(&case.samples(0), checkpointing, 1.0)
                .unwrap();
            assert!(
                state
                    .parameters
                    .views(&state.parameters.grad)
                    .all(|(_, own)| own.norm().double_value(&[]) > 0.0)
            );
            state.parameters.grad
        };
        let expected = gradient(plain(), false);
        let in_bf16 = Placement { compute: Kind::BFloat16, working_copy: lora["dora"].is_null(), ..plain() };
        for (placement, bound) in [(plain(), 1e-5), (in_bf16, 0.1)] {
            let error = relative_error(&gradient(placement, true), &expected);
            assert!(error < bound, "{lora}: {error:.1e}");
        }
    }
}

#[test]
fn cached_text_embeddings_give_the_prediction_that_the_text_encoders_do() {
    for case in ["sd21-full", "sdxl-v-full", "inpainting-hypernetwork"].map(Case::named) {
        let (state, Job { model, manifest, .. }) = (case.fresh(), &case.job);
        let prompts = Vec::from_iter(case.captions().map(|caption| (caption.to_owned(), None)));
        let cache = TextCache::load(&case.job, &prompts, plain()).unwrap();
        let networks =
            Networks::load(model, &manifest.settings, plain(), &state.parameters, Some(cache), None).unwrap();
        let cached = networks.predict(&mut Plain, &case.samples(0)).unwrap();
        let error = relative_error(&cached, &case.predict(&state));
        assert!(error < 1e-5, "{}: {error:.1e}", case.name);
    }
}

#[test]
fn attention_in_uneven_chunks_has_the_fused_kernels_value_and_gradients() {
    let random = |tokens| Tensor::randn([2, 3, tokens, 8], (Kind::Float, Device::Cpu));
    let (inputs, direction) = ([50, 21, 21].map(|tokens| random(tokens).set_requires_grad(true)), random(50));
    let with_gradients = |output: Tensor| {
        let mut all = Tensor::run_backward(&[(&output * &direction).sum(Kind::Float)], &inputs, false, false);
        all.push(output);
        all
    };
    let chunked = with_gradients(chunked_attention(&inputs, 16));
    for (ours, fused) in chunked.iter().zip(with_gradients(attend(AttentionKernel::Fused, &inputs, false))) {
        assert!(relative_error(ours, &fused) < 1e-5);
    }
}

#[test]
fn rounded_weights_change_the_gradient_a_little_and_alike_on_every_device() {
    let expected = gradient(plain(), false, 4);
    for rounding in [FrozenWeights::Bf16, FrozenWeights::Int8, FrozenWeights::Fp8] {
        let ample = gradient(Placement { rounding, ..plain() }, false, 4);
        let tight = gradient(Placement { rounding, narrow_weights: true, ..plain() }, true, 4);
        assert!(relative_error(&tight, &ample) < 1e-5, "{rounding:?}");
        let change = relative_error(&ample, &expected);
        assert!((1e-4..0.1).contains(&change), "{rounding:?}: {change:.1e}");
    }
}

#[test]
fn a_working_copy_gives_the_gradient_that_converting_each_factor_does() {
    for case in ["shapes-lora", "sd15-locon"].map(Case::named) {
        let each = Placement { compute: Kind::Half, ..plain() };
        let [expected, copied] = [each, Placement { working_copy: true, ..each }]
            .map(|placement| gradient_of(&case, placement, false, 3));
        let error = relative_error(&copied, &expected);
        assert!(error < 2e-3, "{}: {error:.1e}", case.name);
    }
}

#[test]
fn sixteen_bit_arithmetic_gives_nearly_the_fp32_gradient() {
    for case in ["shapes-lora", "sdxl-embedding", "sdxl-v-full", "inpainting-hypernetwork"].map(Case::named) {
        let expected = gradient_of(&case, plain(), false, 4);
        for compute in [Kind::BFloat16, Kind::Half] {
            let error =
                relative_error(&gradient_of(&case, Placement { compute, ..plain() }, true, 4), &expected);
            assert!((1e-5..0.1).contains(&error), "{}, {compute:?}: {error:.1e}", case.name);
        }
    }
}
