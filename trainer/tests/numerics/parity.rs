//! Compares the VAE, predictions, samples and training steps with diffusers, PEFT and LyCORIS.

use coord_job::settings::Size;
use coord_model::Component;
use coord_test_servers::cached;
use coord_trainer::families;
use coord_trainer::latents::{Latent, inpainting_input, pixels};
use coord_trainer::networks::GenerationInputs;
use coord_trainer::nn::{Loader, Placement};
use coord_trainer::state::ReducedGrad;
use coord_trainer::state::State;
use image::RgbImage;
use tch::{Device, Tensor};

use crate::case::{ADAPTER_CASES, CASES, Case, reference_name, relative_error};

const TOLERANCE: f64 = 1e-4;

pub fn assert_close(case: &Case, what: &str, error: f64) {
    println!("{}, {what}: {error:.1e}", case.name);
    assert!(error < TOLERANCE, "{}: {what} is off by {error:.1e}", case.name);
}

pub fn assert_same(case: &Case, name: &str, ours: &Tensor) {
    assert_close(case, name, relative_error(ours, &case.expected(name)));
}

fn theirs(case: &Case, prefix: &str, state: &State) -> Tensor {
    let count = case.reference.names().iter().filter(|name| name.starts_with(prefix)).count();
    assert_eq!(state.parameters.list.len(), count, "{}: the peers train other tensors", case.name);
    let flat = |parameter| case.expected(&reference_name(prefix, parameter)).flatten(0, -1);
    Tensor::cat(&Vec::from_iter(state.parameters.list.iter().map(flat)), 0)
}

fn assert_each_same(case: &Case, prefix: &str, state: &State, ours: &Tensor) {
    let theirs = theirs(case, prefix, state);
    let (error, name) = worst_error(state, ours, &theirs);
    assert_close(case, &format!("the worst {prefix} ({name})"), error);
}

/// Compares each parameter's part of two flat buffers, so that large layers cannot mask an error in a small one.
pub fn worst_error<'a>(state: &'a State, ours: &'a Tensor, theirs: &'a Tensor) -> (f64, &'a String) {
    let usual_value = theirs.square().mean(None).sqrt().double_value(&[]);
    let pairs = state.parameters.views(ours).zip(state.parameters.views(theirs));
    let errors = pairs.map(|((parameter, ours), (_, theirs))| {
        let (size, usual) = (theirs.norm().double_value(&[]), usual_value * (theirs.numel() as f64).sqrt());
        // Some gradients, such as the key projection's bias, are zero except for rounding, and ours must be too.
        // Others are small differences of typical terms, and carry those terms' rounding error.
        let size = if size < 1e-5 * usual { 0.1 * usual } else { size.max(1e-3 * usual) };
        ((ours - theirs).norm().double_value(&[]) / size, &parameter.name)
    });
    errors.max_by(|a, b| a.0.abs().total_cmp(&b.0.abs())).unwrap()
}

fn check_vae(case: &Case) {
    let model = &case.job.model;
    let (at, family) =
        (Loader::new(model, Component::Vae, Placement::plain(Device::Cpu)), families::of(model).unwrap());
    let encoder = family.vae_encoder(model, at.clone(), false).unwrap();
    let as_image = |bytes: &Tensor| {
        let (height, width, _) = bytes.size3().unwrap();
        pixels(
            &RgbImage::from_raw(width as u32, height as u32, bytes.flatten(0, -1).try_into().unwrap())
                .unwrap(),
        )
    };
    let images = Tensor::cat(&Vec::from_iter(case.expected("pixels").unbind(0).iter().map(as_image)), 0);
    let latent = Latent::encode(&*encoder, &images, Default::default()).unwrap();
    assert_same(case, "mean", &latent.mean);
    assert_same(case, "deviation", &latent.std_dev);
    if case.reference.has("holes") {
        assert_same(case, "beside", &inpainting_input(&*encoder, &images, &case.expected("holes")));
    }
    let decoder = family.vae_decoder(model, at, false).unwrap();
    assert_same(case, "sample_pixels", &decoder.decode(&case.expected("sample_latents")));
}

fn check_forward_passes(case: &Case) {
    let state = case.fresh();
    case.load("start", &state);
    assert_same(case, "predicted", &case.predict(&state));

    let (samples, shape) = (&case.job.manifest.settings.samples, case.expected("pixels").size());
    let generation =
        samples.generation(&samples.prompts[0], Size { width: shape[2] as u32, height: shape[1] as u32 });
    let [negative, prompt] = [&generation.negative_prompt, &generation.prompt].map(|text| case.tokens(text));
    let (blank, noise) = (case.reference.tensor("blank").ok(), |_| case.expected("sample_noise"));
    let inputs = GenerationInputs {
        generation: &generation,
        prompts: [&negative, &prompt],
        blank: blank.as_ref(),
        noise: &noise,
    };
    let generated = case.networks(&state, Placement::plain(Device::Cpu)).generate(&inputs).unwrap();
    assert_same(case, "sample_latents", &generated);
}

fn check_training(case: &Case) {
    let ((mut state, networks), manifest) = (case.start(Placement::plain(Device::Cpu)), &case.job.manifest);
    let (start, batch) = (state.parameters.values.copy(), f64::from(manifest.settings.train.batch.get()));
    for step in 0..manifest.steps() {
        let loss = networks.forward_backward(&case.samples(step), false, 1.0).unwrap();
        if step == 0 {
            assert_same(case, "loss", &(loss / batch));
            assert_each_same(case, "gradient", &state, &(&state.parameters.grad / batch));
        }
        state
            .update(manifest, step + 1, &mut ReducedGrad::new(state.parameters.grad.shallow_clone(), None))
            .unwrap();
        let _ = state.parameters.grad.zero_();
    }
    assert_each_same(case, "end", &state, &state.parameters.values);
    // The weights are mostly their starting values, so the change is the harder test.
    let changes = [&state.parameters.values - &start, theirs(case, "end", &state) - &start];
    assert_close(case, "the change", relative_error(&changes[0], &changes[1]));
}

#[test]
fn the_vae_encodes_and_decodes_as_diffusers_does() {
    CASES.map(Case::named).iter().for_each(check_vae);
}

#[test]
fn predictions_and_samples_match_diffusers() {
    CASES.map(Case::named).iter().for_each(check_forward_passes);
}

#[test]
fn loss_gradients_and_clipped_adamw_steps_match_the_references() {
    CASES.map(Case::named).iter().for_each(check_training);
}

#[test]
fn lokr_loha_and_dora_match_lycoris_in_outputs_gradients_and_steps_with_max_norm() {
    ADAPTER_CASES.map(Case::named).iter().for_each(|case| {
        check_forward_passes(case);
        check_training(case);
    });
}

#[test]
#[ignore = "make test-full"]
fn everything_matches_at_full_size() {
    for family in std::env::var("COORD_TEST_FAMILIES").expect("make test-full names them").split_whitespace()
    {
        let case = Case::open(&cached("full-size"), family);
        check_vae(&case);
        check_forward_passes(&case);
        check_training(&case);
    }
}
