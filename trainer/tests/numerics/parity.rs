use std::path::PathBuf;

use coord_trainer::latents::Latent;
use coord_trainer::nn::{Decoder, Encoder, Loader, Placement, Tape};
use coord_trainer::state::State;
use image::RgbImage;
use tch::{Device, Tensor};

use crate::case::{Case, relative_error};

const TOLERANCE: f64 = 1e-4;

fn assert_close(what: &str, error: f64) {
    println!("{what}: {error:.1e}");
    assert!(error < TOLERANCE, "{what} is off by {error:.1e}");
}

fn assert_same(case: &Case, name: &str, ours: &Tensor) {
    assert_close(name, relative_error(ours, &case.expected(name)));
}

/// Tensor by tensor, so that a small layer cannot hide behind the large ones.
fn assert_each_same(case: &Case, prefix: &str, state: &State, flat: &Tensor) {
    let ours = state.adapters.named(flat);
    assert_eq!(ours.len(), case.count_under(prefix), "the adapted layers are not PEFT's");
    let error = |(name, own): &(String, Tensor)| {
        (relative_error(own, &case.expected(&format!("{prefix}{name}"))), name.clone())
    };
    let (error, name) = ours.iter().map(error).max_by(|a, b| a.0.abs().total_cmp(&b.0.abs())).unwrap();
    assert_close(&format!("the worst of {} under {prefix} ({name})", ours.len()), error);
}

fn check_vae(case: &Case) {
    let (at, config) =
        (Loader::new(&case.model.vae, Placement::plain(Device::Cpu), None), &case.model.architecture.vae);
    let encoder = Encoder::load(at.clone(), config).unwrap();
    let encode = |pixels: &Tensor| {
        let (height, width, _) = pixels.size3().unwrap();
        let picture =
            RgbImage::from_raw(width as u32, height as u32, pixels.flatten(0, -1).try_into().unwrap());
        Latent::encode(&encoder, &picture.unwrap(), false).unwrap()
    };
    let latents = case.expected("pixels").unbind(0).iter().map(encode).collect::<Vec<_>>();
    let (means, deviations): (Vec<_>, Vec<_>) =
        latents.into_iter().map(|one| (one.mean, one.deviation)).unzip();
    assert_same(case, "mean", &Tensor::cat(&means, 0));
    assert_same(case, "deviation", &Tensor::cat(&deviations, 0));
    assert_same(
        case,
        "sample_pixels",
        &Decoder::load(at, config).unwrap().decode(&case.expected("sample_latents"), false),
    );
}

fn check_forward_passes(case: &Case) {
    let (_state, networks) = case.start(Placement::plain(Device::Cpu));
    let lessons = case.lessons(0);
    let prompts: Vec<_> = lessons.iter().map(|lesson| &lesson.prompt[..]).collect();
    let ids: Vec<_> = prompts.concat().into_iter().map(i64::from).collect();
    assert_eq!(ids, Vec::<i64>::try_from(case.expected("ids").flatten(0, -1)).unwrap());
    assert_same(case, "states", &networks.text_states(&mut Tape::new(false), &prompts).unwrap());
    assert_same(case, "predicted", &networks.predict(&mut Tape::new(false), &lessons).unwrap());

    let samples = &case.manifest.settings.samples;
    let [negative, prompt] = [&samples.negative_prompt, &samples.prompts[0]].map(|text| case.tokens(text));
    let (noise, steps, guidance) =
        (case.expected("sample_noise"), samples.steps.get(), samples.guidance.get());
    let drawn = networks.draw(&case.schedule(), &noise, [&negative, &prompt], steps, guidance).unwrap();
    assert_same(case, "sample_latents", &drawn);
}

fn check_training(case: &Case) {
    let (mut state, networks) = case.start(Placement::plain(Device::Cpu));
    let start = state.adapters.parameters.copy();
    let batch = f64::from(case.manifest.settings.train.batch.get());
    for step in 0..case.manifest.steps() {
        let loss = networks.learn(&case.lessons(step), false, 1.0).unwrap();
        if step == 0 {
            assert_same(case, "loss", &(loss / batch));
            assert_each_same(case, "gradient/", &state, &(&state.adapters.sum / batch));
        }
        state.apply(&case.manifest, state.adapters.sum.shallow_clone()).unwrap();
        let _ = state.adapters.sum.zero_();
    }
    assert_each_same(case, "end/", &state, &state.adapters.parameters);

    // The weights are mostly their starting values, so the change is the harder test.
    let theirs = state
        .adapters
        .named(&start)
        .into_iter()
        .map(|(name, _)| case.expected(&format!("end/{name}")).flatten(0, -1));
    let theirs = Tensor::cat(&theirs.collect::<Vec<_>>(), 0);
    assert_close("the change", relative_error(&(&state.adapters.parameters - &start), &(theirs - &start)));
}

#[test]
fn the_vae_encodes_and_decodes_as_diffusers_does() {
    check_vae(&Case::small());
}

#[test]
fn text_states_predictions_and_samples_match_diffusers() {
    check_forward_passes(&Case::small());
}

#[test]
fn loss_gradients_and_ten_adamw_steps_match_peft() {
    check_training(&Case::small());
}

#[test]
#[ignore = "make test-full"]
fn everything_matches_at_full_size() {
    let model =
        PathBuf::from(std::env::var_os("COORD_TEST_SD15").expect("make test-full sets COORD_TEST_SD15"));
    let case = Case::open(&model, &model.join("reference.safetensors"));
    check_vae(&case);
    check_forward_passes(&case);
    check_training(&case);
}
