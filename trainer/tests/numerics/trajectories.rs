//! Compares 50 steps of each optimizer, schedule and sampler with those from tests/peers/write_courses.py.

use std::fs::File;

use coord_job::settings::Train;
use coord_test_servers::cached;
use coord_trainer::families::sd::{Diffusion, denoise};
use coord_trainer::optimizer::{self, ParamSlice, Update};
use coord_trainer::tensor_file::TensorFile;
use serde_json::{from_value, json};
use tch::{Device, Tensor};

use crate::case::relative_error;

const STEPS: u32 = 50;

fn reference(name: &str) -> Tensor {
    TensorFile::open(File::open(cached("references/courses.safetensors")).unwrap())
        .unwrap()
        .tensor(name)
        .unwrap()
}

#[test]
fn optimizers_follow_their_references() {
    // bitsandbytes quantises its moments differently. Both differ from plain AdamW by about this tolerance.
    let cases = [
        ("adamw", 1e-2, 1e-4),
        ("adamw8bit", 1e-2, 3e-2),
        ("adafactor", 1e-2, 1e-4),
        ("lion", 1e-2, 1e-4),
        ("prodigy", 1.0, 1e-4),
        ("prodigy-sampled", 1.0, 1e-4),
    ];
    for (name, rate, tolerance) in cases {
        let parts = |kind| [0, 1, 2].map(|at| reference(&format!("{name}/{kind}/{at}")));
        let [start, target, end] =
            ["start", "aim", "end"].map(|kind| Tensor::cat(&parts(kind).map(|part| part.flatten(0, -1)), 0));
        let mut taken = 0;
        let slices = parts("start").map(|part| {
            taken += part.numel() as i64;
            ParamSlice { range: taken - part.numel() as i64..taken, shape: part.size(), group: 0 }
        });
        let kind = from_value(json!(name.trim_end_matches("-sampled"))).unwrap();
        let (mut optimizer, parameters) = (optimizer::new(kind, &slices, Device::Cpu), &start.copy());
        for step in 1..=STEPS {
            let grad_sum = &(parameters - &target + (&target * f64::from(step)).sin());
            optimizer.update(&Update {
                step,
                rates: &[rate],
                weight_decay: 0.1,
                parameters,
                rounding: None,
                grad_sum,
                sample: None,
                rescaled: &[],
                gradient_scale: 1.0,
            });
        }
        let error = relative_error(&(parameters - &start), &(end - &start));
        println!("{name}: {error:.1e}");
        assert!(error < tolerance, "{name}: {error:.1e}");
    }
}

#[test]
fn schedules_follow_diffusers() {
    for name in ["constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial"] {
        let train: Train =
            from_value(json!({"schedule": name, "warmup": 7, "cycles": 3, "power": 2})).unwrap();
        let rates = Vec::from_iter((1..=STEPS).map(|step| train.scheduled(1e-3, step, STEPS)));
        assert!(relative_error(&Tensor::from_slice(&rates), &reference(name)) < 1e-12, "{name}");
    }
}

#[test]
fn samplers_follow_diffusers() {
    let noise = reference("noise");
    for sampler in ["ddim", "euler", "euler_a", "dpm++2m"] {
        for (prediction, zero_snr) in [("epsilon", false), ("v_prediction", false), ("v_prediction", true)] {
            let config = json!({
                "num_train_timesteps": 1000, "beta_start": 0.00085, "beta_end": 0.012,
                "prediction_type": prediction, "rescale_betas_zero_snr": zero_snr,
            });
            let diffusion = Diffusion::new(&from_value(config).unwrap(), &Default::default());
            let predict =
                |latents: &Tensor, timestep| (latents * (0.5 + f64::from(timestep) / 2000.0)).tanh();
            let generated = denoise(
                &diffusion,
                from_value(json!(sampler)).unwrap(),
                STEPS,
                |at| noise.get(at.into()),
                predict,
            );
            let name = format!("{sampler}/{prediction}/{zero_snr}");
            let error = relative_error(&generated, &reference(&name));
            println!("{name}: {error:.1e}");
            assert!(error < 1e-4, "{name}: {error:.1e}");
        }
    }
}
