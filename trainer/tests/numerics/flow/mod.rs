//! A job on a flow-matching model, and the values that tests/peers/write_flow_reference.py computed for it.

mod adapters;
mod files;
mod parity;
mod quantized;

use std::path::{Path, PathBuf};

use coord_job::settings::Size;
use coord_job::{Example, Randomness};
use coord_model::{Component, Model};
use coord_test_servers::cached;
use coord_trainer::families;
use coord_trainer::families::flow::{RandomInputs, RectifiedFlow, architecture};
use coord_trainer::family::TrainingSample;
use coord_trainer::latents::Latent;
use coord_trainer::networks::{GenerationInputs, Networks};
use coord_trainer::nn::{Loader, Placement, Plain};
use coord_trainer::state::State;
use tch::{Device, Tensor};

use crate::case::Case;

const FAMILIES: [&str; 6] = ["z-image", "klein", "flux1", "qwen-image", "krea2", "anima"];

fn small_cases() -> impl Iterator<Item = FlowCase> {
    FAMILIES.into_iter().map(|family| FlowCase::open(&cached("references"), family))
}

fn on_cpu() -> Placement {
    Placement::plain(Device::Cpu)
}

struct FlowCase {
    case: Case,
    folder: PathBuf,
}

impl std::ops::Deref for FlowCase {
    type Target = Case;

    fn deref(&self) -> &Case {
        &self.case
    }
}

impl FlowCase {
    fn open(folder: &Path, family: &str) -> Self {
        Self { case: Case::open(folder, family), folder: folder.into() }
    }

    /// The reference's LoRA, in the format that coord writes (`lora`) or in diffusers' (`diffusers-lora`).
    fn lora_file(&self, format: &str) -> PathBuf {
        self.folder.join(format!("{}-{format}.safetensors", self.name))
    }

    /// Adds a file to the model, such as `start`.
    fn with_file(mut self, name: &str, path: PathBuf) -> Self {
        let mut files = self.job.model.files.clone();
        files.0.insert(name.into(), path);
        self.case.job.model = Model::open(&files).unwrap();
        self
    }

    fn with_lora(self) -> Self {
        let file = self.lora_file("lora");
        self.with_file(coord_model::files::START, file)
    }

    fn flow_samples(&self) -> Vec<TrainingSample> {
        let objective =
            RectifiedFlow::new(architecture(&self.job.model).unwrap(), &self.job.manifest.settings.loss);
        let sample = |(at, caption): (usize, &str)| {
            let own = |name: &str| self.expected(name).narrow(0, at as i64, 1);
            let latent = Latent {
                mean: own("mean"),
                std_dev: own("deviation"),
                size_conditioning: Default::default(),
                mask: None,
                inpainting_inputs: None,
            };
            let random = RandomInputs {
                latents: own("mean"),
                noise: own("noise"),
                perturbation: None,
                sigma: own("sigmas").double_value(&[0]),
            };
            let example =
                Example { image: 0, weight: 1.0, randomness: Randomness::new(0, "", 0), fixed_noise: None };
            objective.sample_from(&example, &latent, self.tokens(caption), random)
        };
        self.captions().enumerate().map(sample).collect()
    }

    /// The prediction for each caption, in a pass of its own.
    fn predictions(&self, networks: &Networks) -> Tensor {
        let predict = |sample| tch::no_grad(|| networks.predict(&mut Plain, sample).unwrap());
        Tensor::cat(&Vec::from_iter(self.flow_samples().chunks(1).map(predict)), 0)
    }

    fn start_on_cpu(&self) -> (State, Networks) {
        let state = self.fresh();
        let networks = self.networks(&state, on_cpu());
        (state, networks)
    }

    fn vae(&self) -> Loader<'_> {
        Loader::new(&self.job.model, Component::Vae, on_cpu())
    }

    /// The first sample prompt's image, with values in [0, 1].
    fn generate(&self, networks: &Networks) -> Tensor {
        let (model, samples) = (&self.job.model, &self.job.manifest.settings.samples);
        let generation = samples.generation(&samples.prompts[0], Size { width: 0, height: 0 });
        let [negative, prompt] =
            [&generation.negative_prompt, &generation.prompt].map(|text| self.tokens(text));
        let noise = |_| self.expected("noise").narrow(0, 0, 1);
        let inputs = GenerationInputs {
            generation: &generation,
            prompts: [&negative, &prompt],
            blank: None,
            noise: &noise,
        };
        let decoder = families::of(model).unwrap().vae_decoder(model, self.vae(), false).unwrap();
        (decoder.decode(&networks.generate(&inputs).unwrap()) / 2.0 + 0.5).clamp(0, 1)
    }
}
