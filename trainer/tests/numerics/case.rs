//! A test job, and the reference values that tests/peers/write_reference.py computed for it.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use coord_blobs::{Blob, BlobFolder, Digest};
use coord_job::{Example, Manifest, Purpose, Randomness};
use coord_model::parameters::Parameter;
use coord_model::{Model, ModelFiles};
use coord_test_servers::cached;
use coord_trainer::families::sd::{Diffusion, RandomInputs, architecture};
use coord_trainer::family::TrainingSample;
use coord_trainer::job::Job;
use coord_trainer::latents::{Latent, SizeConditioning};
use coord_trainer::networks::Networks;
use coord_trainer::nn::{Placement, Plain};
use coord_trainer::state::State;
use coord_trainer::streaming::{ConvertedWeights, WeightStream};
use coord_trainer::tensor_file::TensorFile;
use serde_json::{Value, json};
use tch::{Device, Kind, Tensor};

pub const CASES: [&str; 10] = [
    "shapes-lora",
    "sd15-locon",
    "sd15-embedding",
    "sd21-lora",
    "sd21-full",
    "sdxl-locon",
    "sdxl-embedding",
    "sdxl-v-full",
    "inpainting-full",
    "inpainting-hypernetwork",
];

/// The cases that LyCORIS has trained.
pub const ADAPTER_CASES: [&str; 6] =
    ["sd15-lokr", "sd15-lokr-full", "sd15-lokr-dora", "sd15-loha", "sd15-loha-dora", "sd15-dora"];

pub struct Case {
    pub name: String,
    pub job: Job,
    pub reference: TensorFile<File>,
    described: Value,
    _blobs: tempfile::TempDir,
}

pub fn shapes_sd() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/shapes-sd")
}

pub fn relative_error(ours: &Tensor, theirs: &Tensor) -> f64 {
    assert_eq!(ours.numel(), theirs.numel());
    let [ours, theirs] = [ours, theirs].map(|tensor| tensor.detach().to_kind(Kind::Double).flatten(0, -1));
    ((ours - &theirs).norm() / theirs.norm()).double_value(&[])
}

/// A parameter's name in the reference file.
pub fn reference_name(prefix: &str, parameter: &Parameter) -> String {
    format!("{prefix}/{}{}", parameter.component.config().trim_end_matches("config.json"), parameter.path)
}

impl Case {
    pub fn small() -> Self {
        Self::named(CASES[0])
    }

    pub fn named(name: &str) -> Self {
        Self::open(&cached("references"), name)
    }

    pub fn open(folder: &Path, name: &str) -> Self {
        let reference =
            TensorFile::open(File::open(folder.join(format!("{name}.safetensors"))).unwrap()).unwrap();
        let described: Value = serde_json::from_str(&reference.metadata["case"]).unwrap();
        let manifest = json!({
            "format": 1, "name": "case", "model": {"name": "", "files": {}}, "settings": described["settings"],
            "pictures": [{"name": "", "file": Blob::of(b""), "caption": "", "size": 64}],
        });
        let blobs = tempfile::tempdir().unwrap();
        let job = Job {
            id: name.into(),
            manifest: Manifest::from_json(manifest.to_string().as_bytes()).unwrap(),
            model: Model::open(
                &ModelFiles::in_folder(described["model"].as_str().unwrap().as_ref()).unwrap(),
            )
            .unwrap(),
            blobs: BlobFolder::open(blobs.path()).unwrap(),
        };
        Self { name: name.into(), job, reference, described, _blobs: blobs }
    }

    pub fn expected(&self, name: &str) -> Tensor {
        self.reference.tensor(name).unwrap()
    }

    pub fn tokens(&self, text: &str) -> Vec<u32> {
        let manifest = &self.job.manifest;
        self.job.model.tokenizer.encode(text, manifest.tokenize_options(&manifest.trainable())).unwrap().ids
    }

    /// The initial state of a job with these settings.
    pub fn fresh(&self) -> State {
        let Job { manifest, model, .. } = &self.job;
        State::new(manifest, model, manifest.trainable(), Device::Cpu, Default::default()).unwrap()
    }

    /// The initial state, moved so that no factor is zero and every parameter has a gradient.
    pub fn perturbed(&self) -> State {
        let mut state = self.fresh();
        let noise =
            Randomness::new(0, "perturbed", 0).normal(Purpose::Noise, state.parameters.values.numel());
        state.parameters.values += Tensor::from_slice(&noise) * 0.02;
        state
    }

    /// The state with the reference's initial weights, and networks that use it.
    pub fn start(&self, placement: Placement) -> (State, Networks) {
        let state = self.fresh();
        self.load("start", &state);
        let networks = self.networks(&state, placement);
        (state, networks)
    }

    pub fn load(&self, prefix: &str, state: &State) {
        for (parameter, own) in state.parameters.views(&state.parameters.values) {
            self.reference.copy_into(&reference_name(prefix, parameter), &own).unwrap();
        }
    }

    pub fn networks(&self, state: &State, placement: Placement) -> Networks {
        let Job { manifest, model, .. } = &self.job;
        Networks::load(model, &manifest.settings, placement, &state.parameters, None, None).unwrap()
    }

    pub fn streamed_networks(&self, state: &State, placement: Placement, percent: u32) -> Networks {
        let Job { manifest, model, blobs, .. } = &self.job;
        let converted = Rc::new(ConvertedWeights::new(blobs.clone(), Digest::of("")));
        let stream = Rc::new(WeightStream::new(placement.device, percent, 0, converted));
        Networks::load(model, &manifest.settings, placement, &state.parameters, None, Some(stream)).unwrap()
    }

    /// The model's prediction for the first step's samples.
    pub fn predict(&self, state: &State) -> Tensor {
        let networks = self.networks(state, Placement::plain(Device::Cpu));
        tch::no_grad(|| networks.predict(&mut Plain, &self.samples(0)).unwrap())
    }

    pub fn captions(&self) -> impl Iterator<Item = &str> {
        self.described["captions"].as_array().unwrap().iter().map(|caption| caption.as_str().unwrap())
    }

    pub fn samples(&self, step: u32) -> Vec<TrainingSample> {
        let diffusion =
            Diffusion::new(&architecture(&self.job.model).unwrap().noise, &self.job.manifest.settings.loss);
        let sample = |(at, caption): (usize, &str)| {
            let own = |name: &str| self.expected(name).narrow(0, at as i64, 1);
            let latent = Latent {
                mean: own("mean"),
                std_dev: own("deviation"),
                size_conditioning: SizeConditioning(
                    serde_json::from_value(self.described["extent"].clone()).unwrap(),
                ),
                mask: Some(own("masks")).filter(|mask| mask.min().double_value(&[]) < 1.0),
                inpainting_inputs: self.reference.has("beside").then(|| own("beside")),
            };
            let [noise, offset, timestep] =
                ["noise", "offset", "timesteps"].map(|name| own(&format!("{step}/{name}")));
            let optional = |name: String| self.reference.has(&name).then(|| own(&name));
            let draws = RandomInputs {
                latents: own("mean"),
                noise,
                offset,
                pyramid: (0..).map_while(|level| optional(format!("{step}/pyramid/{level}"))).collect(),
                perturbation: optional(format!("{step}/perturbation")),
                timestep: timestep.int64_value(&[0]) as u32,
                hole: 0,
            };
            let example = Example {
                image: 0,
                weight: self.described["weights"][at].as_f64().unwrap(),
                randomness: Randomness::new(0, "", at as u64),
                fixed_noise: None,
            };
            diffusion.sample(&example, &latent, self.tokens(caption), draws)
        };
        self.captions().enumerate().map(sample).collect()
    }
}
