//! Compares latents, text states, predictions, losses, gradients and images with diffusers and transformers.

use std::fs::File;

use coord_job::settings::Method;
use coord_model::families::flow::FlowModel;
use coord_model::families::flow::names::Layout;
use coord_model::families::flow::text::TextConfig;
use coord_model::parameters::Parameter;
use coord_model::stored::Index;
use coord_model::{Component, ModelSpec};
use coord_test_servers::cached;
use coord_trainer::families;
use coord_trainer::families::flow::{T5, architecture};
use coord_trainer::nn::{AttentionKernel, Loader, Placement};
use coord_trainer::tensor_file::TensorFile;
use tch::Tensor;

use super::{FlowCase, on_cpu, small_cases};
use crate::case::relative_error;
use crate::parity::{assert_close, assert_same, worst_error};

fn check_encoders(case: &FlowCase) {
    let model = &case.job.model;
    let family = families::of(model).unwrap();
    let [mean, std_dev] =
        family.vae_encoder(model, case.vae(), false).unwrap().encode(&case.expected("pixels"));
    assert_same(case, "mean", &mean);
    // klein's deviation is zero.
    assert_close(
        case,
        "deviation",
        relative_error(&(&mean + std_dev), &(&mean + case.expected("deviation"))),
    );

    let loaders = |component| Loader::new(model, component, on_cpu());
    let encoder = family.text_encoder(model, &loaders, &case.job.manifest.settings.train).unwrap();
    for (number, caption) in case.captions().enumerate() {
        let mut text = encoder.encode(&case.tokens(caption)).unwrap();
        if let Some(padding) = text.remove("padding") {
            let unpadded = padding.eq(0).sum(None).int64_value(&[]);
            text.insert("states".into(), text["states"].narrow(1, 0, unpadded));
        }
        text.iter().for_each(|(name, ours)| assert_same(case, &format!("text/{number}/{name}"), ours));
    }
}

/// Checks a plain pass with as many samples in a batch as may be, and then one with the memory savers.
fn check_training(case: &FlowCase, prefix: &str, expected: impl Fn(&Parameter) -> Tensor) {
    let (mut state, samples) = (case.fresh(), case.flow_samples());
    let theirs =
        Tensor::cat(&Vec::from_iter(state.parameters.list.iter().map(|one| expected(one).flatten(0, -1))), 0);
    let length = |ids: &[u32]| case.job.model.tokenizer.context_length(ids);
    let savers = Placement { narrow_weights: true, attention: AttentionKernel::Chunked, ..on_cpu() };
    for placement in [on_cpu(), savers] {
        let (networks, saves) = (case.networks(&state, placement), placement == savers);
        let passes =
            Vec::from_iter(samples.chunk_by(|a, b| !saves && length(&a.prompt) == length(&b.prompt)));
        assert_eq!(passes[0].len() > 1, !saves);
        let losses = passes.iter().map(|pass| networks.forward_backward(pass, saves, 1.0).unwrap());
        assert_same(case, &format!("{prefix}/loss"), &losses.reduce(|sum, loss| sum + loss).unwrap());
        let (error, name) = worst_error(&state, &state.parameters.grad, &theirs);
        assert_close(case, &format!("the worst gradient ({name})"), error);
        let _ = state.parameters.grad.zero_();
    }
}

fn check_lora(case: &FlowCase) {
    let (state, networks) = case.start_on_cpu();
    let factors = case.reference.names().into_iter().filter(|name| name.starts_with("lora/gradient/"));
    assert_eq!(state.parameters.list.len(), factors.count(), "{}: the peers adapt other layers", case.name);
    assert_same(case, "lora/predicted", &case.predictions(&networks));
    assert_same(case, "image", &case.generate(&networks));
    drop(networks);
    check_training(case, "lora", |parameter| case.expected(&format!("lora/gradient/{}", parameter.name)));
}

#[test]
fn latents_and_text_states_match_each_pipeline() {
    small_cases().for_each(|case| check_encoders(&case));
}

#[test]
fn a_loras_prediction_loss_gradients_and_image_match_diffusers() {
    small_cases().for_each(|case| check_lora(&case.with_lora()));
}

#[test]
fn a_full_fine_tunes_gradients_match_diffusers() {
    for mut case in small_cases() {
        case.case.job.manifest.settings.method = Method::Full;
        let layers = architecture(&case.job.model).unwrap().named_layers(Component::Transformer);
        check_training(&case, "full", |Parameter { path, .. }| {
            let named =
                layers.iter().find(|named| named.layer.tensors().any(|(name, _)| name == *path)).unwrap();
            let parts = named.stored(Layout::Diffusers).iter().map(|rows| {
                let stored = case.expected(&format!("full/gradient/{}", rows.tensor(path)));
                stored.narrow(0, rows.first.into(), rows.count.into())
            });
            Tensor::cat(&Vec::from_iter(parts), 0)
        });
    }
}

#[test]
fn t5_matches_transformers_on_the_real_flan_t5_small() {
    let (case, folder) = (FlowCase::open(&cached("references"), "flux1"), cached("references/flan-t5-small"));
    let flux = architecture(&case.job.model).unwrap();
    let TextConfig::ClipAndT5 { clip, .. } = flux.text.clone() else { panic!("FLUX.1 has a T5") };
    let t5 = serde_json::from_reader(File::open(folder.join("config.json")).unwrap()).unwrap();
    let model = FlowModel { text: TextConfig::ClipAndT5 { clip, t5: Clone::clone(&t5) }, ..flux.clone() };
    let index = Index::read(&folder.join("model.safetensors")).unwrap();
    let weights = model.find_weights(Component::TextEncoder2, &[&index]).unwrap();

    let reference = TensorFile::open(File::open(folder.with_extension("safetensors")).unwrap()).unwrap();
    let ids: Vec<u32> = serde_json::from_str(&reference.metadata["ids"]).unwrap();
    // With no room for its blocks, the encoder loads them one at a time.
    let [resident, streamed] = [u64::MAX, 0].map(|room| {
        T5::load(Loader::of(&weights, Component::TextEncoder2, on_cpu()), &t5, room)
            .unwrap()
            .encode(&ids)
            .unwrap()
    });
    assert_eq!(resident, streamed);
    assert_close(&case, "flan-t5-small", relative_error(&resident, &reference.tensor("states").unwrap()));
}

#[test]
#[ignore = "make test-flow-wide"]
fn everything_matches_at_the_published_width() {
    for family in
        std::env::var("COORD_TEST_FAMILIES").expect("make test-flow-wide names them").split_whitespace()
    {
        let case = FlowCase::open(&cached("wide"), family);
        check_encoders(&case);
        check_lora(&case.with_lora());
    }
}

#[test]
fn reported_buckets_are_complete_in_every_family() {
    for case in small_cases().map(FlowCase::with_lora) {
        for checkpointing in [false, true] {
            let fraction = crate::buckets::check_reports(
                &case.name,
                case.start_on_cpu(),
                &case.flow_samples()[..1],
                checkpointing,
            );
            assert!(fraction > 0.3, "{}: {fraction}", case.name);
        }
    }
}
