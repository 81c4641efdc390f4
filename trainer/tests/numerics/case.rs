//! A model, and the values that tests/peers/write_reference.py got from the peers for it.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use coord_blobs::Blob;
use coord_job::Manifest;
use coord_model::{Model, ModelFiles};
use coord_trainer::diffusion::{Lesson, Schedule};
use coord_trainer::networks::Networks;
use coord_trainer::nn::Placement;
use coord_trainer::state::State;
use coord_trainer::tensor_file::TensorFile;
use serde_json::{Value, json};
use tch::{Device, Kind, Tensor};

pub struct Case {
    pub model: Model,
    pub manifest: Manifest,
    pub captions: Vec<String>,
    weights: Vec<f64>,
    reference: TensorFile<'static>,
}

pub fn shapes_sd() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../models/shapes-sd")
}

pub fn relative_error(ours: &Tensor, theirs: &Tensor) -> f64 {
    assert_eq!(ours.numel(), theirs.numel());
    let [ours, theirs] = [ours, theirs].map(|tensor| tensor.detach().to_kind(Kind::Double).flatten(0, -1));
    ((ours - &theirs).norm() / theirs.norm()).double_value(&[])
}

impl Case {
    pub fn small() -> Self {
        Self::open(
            &shapes_sd(),
            &Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference/shapes-sd.safetensors"),
        )
    }

    pub fn open(model: &Path, reference: &Path) -> Self {
        let reference = TensorFile::parse(std::fs::read(reference).unwrap().leak()).unwrap();
        let case: Value = serde_json::from_str(&reference.metadata["case"]).unwrap();
        let manifest = json!({
            "format": 1, "name": "case", "model": {"name": "", "files": {}}, "settings": case["settings"],
            "pictures": [{"name": "", "file": Blob::of(b""), "caption": "", "size": 64}],
        });
        Self {
            model: Model::open(&ModelFiles::in_folder(model).unwrap()).unwrap(),
            manifest: Manifest::from_json(manifest.to_string().as_bytes()).unwrap(),
            captions: serde_json::from_value(case["captions"].clone()).unwrap(),
            weights: serde_json::from_value(case["weights"].clone()).unwrap(),
            reference,
        }
    }

    pub fn expected(&self, name: &str) -> Tensor {
        self.reference.tensor(name).unwrap()
    }

    pub fn count_under(&self, prefix: &str) -> usize {
        self.reference.names().iter().filter(|name| name.starts_with(prefix)).count()
    }

    pub fn tokens(&self, text: &str) -> Vec<u32> {
        self.model.tokenizer.encode(text).unwrap().ids
    }

    pub fn schedule(&self) -> Schedule {
        Schedule::new(&self.model.architecture.noise)
    }

    /// The state at the peers' starting weights, and networks that use it.
    pub fn start(&self, placement: Placement) -> (State, Networks) {
        let state = State::new(&self.manifest, &self.model.architecture, Device::Cpu, Device::Cpu).unwrap();
        for (name, mut own) in state.adapters.named(&state.adapters.parameters) {
            self.reference.copy_into(&format!("start/{name}"), &mut own).unwrap();
        }
        let networks = Networks::load(&self.model, placement, &state.adapters, &HashSet::new()).unwrap();
        (state, networks)
    }

    pub fn lessons(&self, step: u32) -> Vec<Lesson> {
        let [latents, noises] =
            ["mean".into(), format!("noise/{step}")].map(|name| self.expected(&name).split(1, 0));
        let timesteps = self.expected(&format!("timesteps/{step}"));
        let lesson = |(at, noise): (usize, Tensor)| {
            let timestep = timesteps.int64_value(&[at as i64]) as u32;
            let noisy = self.schedule().add_noise(&latents[at], &noise, timestep);
            Lesson {
                noisy,
                noise,
                timestep,
                prompt: self.tokens(&self.captions[at]),
                weight: self.weights[at],
            }
        };
        noises.into_iter().enumerate().map(lesson).collect()
    }
}
