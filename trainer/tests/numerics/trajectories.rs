//! Compares 50 steps of each optimizer, schedule and sampler with those from tests/peers/write_courses.py.

use std::collections::BTreeMap;
use std::fs::File;

use coord_job::settings::{Optimizer, OptimizerOptions, Train};
use coord_test_servers::cached;
use coord_trainer::families::sd::{Diffusion, denoise};
use coord_trainer::optimizer::{self, Ema, ParamSlice, Update};
use coord_trainer::tensor_file::TensorFile;
use serde_json::{from_str, from_value, json};
use tch::{Device, Tensor};

use crate::case::relative_error;

const STEPS: u32 = 50;

fn references() -> TensorFile<File> {
    TensorFile::open(File::open(cached("references/courses.safetensors")).unwrap()).unwrap()
}

fn reference(name: &str) -> Tensor {
    references().tensor(name).unwrap()
}

#[test]
fn optimizers_and_the_moving_average_follow_their_authors_packages() {
    let cases: BTreeMap<String, OptimizerOptions> = from_str(&references().metadata["optimizers"]).unwrap();
    assert!(cases.len() >= 20);
    for (name, options) in cases {
        let parts = |kind| [0, 1, 2].map(|at| reference(&format!("{name}/{kind}/{at}")));
        let flat = |kind| Tensor::cat(&parts(kind).map(|part| part.flatten(0, -1)), 0);
        let (start, target, mut taken) = (flat("start"), flat("aim"), 0);
        let slices = parts("start").map(|part| {
            taken += part.numel() as i64;
            ParamSlice { range: taken - part.numel() as i64..taken, shape: part.size(), group: 0 }
        });
        let kind: Optimizer = from_value(json!(name.split('-').next())).unwrap();
        let warmup = if kind == Optimizer::Adamwschedulefree { 7 } else { 0 };
        let train: Train = from_value(json!({"optimizer": kind, "warmup": warmup})).unwrap();
        let rate = if kind.estimates_rate() || options.relative_step { 1.0 } else { 1e-2 };
        let (mut optimizer, parameters) =
            (optimizer::new(kind, &options, &slices, Device::Cpu), &start.copy());
        let mut ema = Ema::new(0.8, &slices, Device::Cpu);
        for step in 1..=STEPS {
            let grad_sum = &(parameters - &target + (&target * f64::from(step)).sin());
            optimizer.update(&Update {
                step,
                rates: &[train.scheduled(rate, step, STEPS)],
                weight_decay: 0.1,
                parameters,
                rounding: None,
                grad_sum,
                sample: None,
                rescaled: &[],
                gradient_scale: 1.0,
            });
            ema.update_part(0, step, parameters);
        }
        // bitsandbytes quantises its moments differently. Both differ from plain AdamW by about this tolerance.
        let tolerance = if kind == Optimizer::Adamw8bit { 3e-2 } else { 1e-4 };
        let assert_reaches = |end| {
            let error = relative_error(&(parameters - &start), &(flat(end) - &start));
            println!("{name}/{end}: {error:.1e}");
            assert!(error < tolerance, "{name}/{end}: {error:.1e}");
        };
        optimizer.write_average(parameters);
        assert_reaches("end");
        if name == "adamw" {
            ema.write_average(parameters);
            assert_reaches("ema");
        }
    }
}

#[test]
fn schedules_follow_diffusers_transformers_and_pytorch() {
    let cases: Vec<Train> = from_str(&references().metadata["schedules"]).unwrap();
    assert!(cases.len() >= 9);
    for (number, train) in cases.iter().enumerate() {
        let rates = Vec::from_iter((1..=STEPS).map(|step| train.scheduled(1e-3, step, STEPS)));
        let error = relative_error(&Tensor::from_slice(&rates), &reference(&format!("schedule/{number}")));
        assert!(error < 1e-12, "{train:?}: {error:.1e}");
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
