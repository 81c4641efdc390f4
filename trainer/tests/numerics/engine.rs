//! The training engine: fp16 overflow and checkpoints.

use std::io::Cursor;
use std::sync::Arc;

use coord_blobs::BlobFolder;
use coord_model::ModelFiles;
use coord_proto::v1::Vendor;
use coord_proto::worker::MemoryPlan;
use coord_step::{Slot, Step};
use coord_trainer::engine::{ComputeOutcome, TrainEngine};
use coord_trainer::job::{DeviceError, Job};
use coord_trainer::latents::Latent;
use coord_trainer::tensor_file::TensorFile;
use coord_trainer::torch::Backend;
use serde_json::{Map, Value, json};
use tch::{Device, Kind, Tensor};

use crate::case::{Case, relative_error, shapes_sd};

/// A job of one image and one class image, with batch 2.
struct TestEngine {
    engine: TrainEngine,
    remedies: Vec<String>,
    _blobs: tempfile::TempDir,
}

impl TestEngine {
    fn new(compute: Kind, prior_weight: f64, train: Value) -> Self {
        Self::with("lora", MemoryPlan { micro_batch: 2, ..Default::default() }, compute, prior_weight, train)
    }

    /// Trains all weights, with the text encoder's.
    fn full(plan: MemoryPlan, compute: Kind, mut train: Value) -> Self {
        (train["learning_rate"], train["text_encoder_learning_rate"]) = (1e-5.into(), 1e-5.into());
        Self::with("full", plan, compute, 1.0, train)
    }

    fn with(method: &str, plan: MemoryPlan, compute: Kind, prior_weight: f64, mut train: Value) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let blobs = BlobFolder::open(folder.path()).unwrap();
        let store = |(name, path)| (name, json!(blobs.put(&std::fs::read(path).unwrap()).unwrap()));
        let files: Map<_, _> =
            ModelFiles::in_folder(&shapes_sd()).unwrap().0.into_iter().map(store).collect();
        let [mean, std_dev] = ["mean", "deviation"].map(|name| Case::small().expected(name).narrow(0, 0, 1));
        let latent = blobs
            .put(
                &Latent::write_all(&[Latent {
                    mean,
                    std_dev,
                    size_conditioning: Default::default(),
                    mask: None,
                    inpainting_inputs: None,
                }])
                .unwrap(),
            )
            .unwrap();
        let image = |name| json!([{"name": name, "file": latent, "caption": "a circle", "size": [80, 56]}]);
        train["batch"] = 2.into();
        let manifest = json!({
            "format": 1, "name": "bench", "model": {"name": "", "files": files}, "settings": {"method": method, "train": train},
            "pictures": image("dog.png"), "class_pictures": image("class.png"), "prior_weight": prior_weight,
        });
        let manifest = blobs.put(manifest.to_string().as_bytes()).unwrap();
        let job = Arc::new(Job::open("id".into(), &manifest, blobs).unwrap());
        let backend = Backend { vendor: Vendor::Cpu, device: Device::Cpu };
        let memory_plans = vec![plan];
        Self {
            engine: TrainEngine::new(
                job.clone(),
                backend,
                compute,
                memory_plans,
                job.manifest.trainable(),
                vec![latent; 2],
                drop,
            )
            .unwrap(),
            remedies: vec![],
            _blobs: folder,
        }
    }

    fn sum(&mut self) -> anyhow::Result<Tensor> {
        let mut done = 0;
        while done < 2 {
            match self.engine.compute(
                Step(self.engine.state.step + 1),
                &[Slot(0), Slot(1)][done..],
                None,
                <[Slot]>::len,
            )? {
                ComputeOutcome::Done { slots, .. } => done += slots,
                ComputeOutcome::Discarded(remedy) => {
                    self.remedies.push(remedy);
                    done = 0;
                }
            }
            // Reads the sum between passes, as a worker does before it takes over a lost worker's slots.
            let _ = self.engine.grad();
        }
        Ok(self.engine.grad())
    }

    fn checkpoint(&mut self) -> Vec<u8> {
        self.engine.state.checkpoint("id").unwrap().to_bytes().unwrap()
    }

    fn step(&mut self) {
        let _ = self.sum().unwrap();
        let total = self.engine.grad_as_reduced();
        self.engine.apply(total).unwrap();
    }

    /// How far the weights move in so many steps.
    fn change(&mut self, steps: u32) -> Tensor {
        let start = self.engine.state.parameters.values.to_kind(Kind::Float).copy();
        (0..steps).for_each(|_| self.step());
        &self.engine.state.parameters.values - start
    }
}

#[test]
fn an_fp16_overflow_is_redone_at_a_lower_scale() {
    let mut half = TestEngine::new(Kind::Half, 1e4, json!({"precision": "fp16"}));
    let error =
        relative_error(&half.sum().unwrap(), &TestEngine::new(Kind::Float, 1e4, json!({})).sum().unwrap());
    assert!(error < 0.02, "{error:.1e}");
    assert!(half.remedies[0].contains("redoing it at loss scale"), "{:?}", half.remedies);
}

#[test]
fn repeated_fp16_overflow_falls_back_to_fp32_if_allowed_and_else_names_the_image() {
    let mut auto = TestEngine::new(Kind::Half, 1e12, json!({}));
    assert_eq!(auto.sum().unwrap(), TestEngine::new(Kind::Float, 1e12, json!({})).sum().unwrap());
    assert!(
        matches!(&auto.remedies[..], [_, _, _, last] if last.ends_with("going on in fp32")),
        "{:?}",
        auto.remedies
    );

    let error = TestEngine::new(Kind::Half, 1e12, json!({"precision": "fp16"})).sum().unwrap_err();
    assert!(error.is::<DeviceError>() && error.to_string().contains("dog.png"), "{error}");
}

#[test]
fn a_checkpoint_holds_all_that_any_optimizer_needs() {
    for optimizer in ["adamw", "adamw8bit", "adafactor", "prodigy", "lion"] {
        let test_engine = || {
            TestEngine::new(
                Kind::Float,
                1.0,
                json!({"optimizer": optimizer, "text_encoder_learning_rate": 1e-3}),
            )
        };
        let (mut whole, mut resumed) = (test_engine(), test_engine());
        (0..3).for_each(|_| whole.step());
        resumed.engine.state.restore(Cursor::new(whole.checkpoint())).unwrap();
        for test_engine in [&mut whole, &mut resumed] {
            (0..2).for_each(|_| test_engine.step());
        }
        assert_eq!(resumed.engine.state.step, 5);
        assert_eq!(resumed.engine.state.parameters.values, whole.engine.state.parameters.values);
    }
}

#[test]
fn a_checkpoint_of_a_newer_format_is_refused() {
    let mut test_engine = TestEngine::new(Kind::Float, 1.0, json!({}));
    let (mut bytes, label) = (test_engine.checkpoint(), br#""format":"2"#);
    let at = bytes.windows(label.len()).position(|window| window == label).unwrap();
    bytes[at + label.len() - 1] = b'3';
    let error = test_engine.engine.state.restore(Cursor::new(bytes)).unwrap_err();
    assert!(error.to_string().contains("from a newer coord"), "{error}");
}

#[test]
fn a_checkpoint_is_refused_if_parameters_of_one_shape_have_changed_places() {
    let mut test_engine = TestEngine::new(Kind::Float, 1.0, json!({}));
    let bytes = test_engine.checkpoint();
    let list = &mut test_engine.engine.state.parameters.list;
    let twin = list.iter().rposition(|parameter| parameter.shape == list[0].shape).unwrap();
    list.swap(0, twin);
    let error = test_engine.engine.state.restore(Cursor::new(bytes)).unwrap_err();
    assert!(error.to_string().contains("in another order"), "{error}");
}

#[test]
fn eight_bit_adamw_moves_the_weights_nearly_as_adamw_does() {
    let change = |optimizer| TestEngine::new(Kind::Float, 1.0, json!({"optimizer": optimizer})).change(20);
    let error = relative_error(&change("adamw8bit"), &change("adamw"));
    assert!((1e-5..0.05).contains(&error), "{error:.1e}");
}

#[test]
fn a_blockwise_update_is_the_ordinary_one_and_holds_no_gradient() {
    let ordinary = MemoryPlan { micro_batch: 1, gradient_checkpointing: true, ..Default::default() };
    // The gradient's norm is above 0.01, so that it is clipped.
    let cases = [
        (Kind::Float, json!({"max_grad_norm": 0.01})),
        (Kind::Float, json!({"optimizer": "adamw8bit", "max_grad_norm": 0})),
        (Kind::Float, json!({"optimizer": "adafactor", "max_grad_norm": 0, "trained_weights": "bf16"})),
        (Kind::Half, json!({"optimizer": "lion", "max_grad_norm": 0, "precision": "fp16"})),
    ];
    for (compute, train) in cases {
        let [mut whole, mut by_block] = [false, true].map(|blockwise_update| {
            TestEngine::full(MemoryPlan { blockwise_update, ..ordinary }, compute, train.clone())
        });
        let error = relative_error(&by_block.change(2), &whole.change(2));
        assert!(error < 1e-3, "{train}: {error:.1e}");
        assert_eq!(by_block.engine.grad().numel(), 0);
        // Adam's step hardly depends on the clipping, but its moments do.
        let [ours, theirs] = [by_block, whole].map(|mut engine| {
            let file = TensorFile::open(Cursor::new(engine.checkpoint())).unwrap();
            let mut names =
                Vec::from_iter(file.names().into_iter().filter(|name| name.starts_with("exp_avg")));
            names.sort();
            Tensor::cat(
                &Vec::from_iter(
                    names.iter().map(|name| file.tensor(name).unwrap().view(-1).to_kind(Kind::Float)),
                ),
                0,
            )
        });
        assert!(relative_error(&ours, &theirs) < 1e-4, "{train}");
    }
}

#[test]
fn bf16_weights_follow_fp32_ones_through_updates_below_their_last_bit_and_resume_exactly() {
    let plan = MemoryPlan { micro_batch: 2, ..Default::default() };
    for optimizer in ["adamw", "adafactor", "lion"] {
        let engine = |weights| {
            TestEngine::full(plan, Kind::Float, json!({"optimizer": optimizer, "trained_weights": weights}))
        };
        let (mut narrow, mut resumed) = (engine("bf16"), engine("bf16"));
        // Rounding to the nearest value would lose these updates to all but the small weights.
        let is_large = narrow.engine.state.parameters.values.abs().gt(0.02);
        let [expected, change] =
            [engine("fp32").change(4), narrow.change(4)].map(|all| all.masked_select(&is_large));
        let projection = (change.dot(&expected) / expected.dot(&expected)).double_value(&[]);
        assert!((0.9..1.1).contains(&projection), "{optimizer}: {projection}");

        resumed.engine.state.restore(Cursor::new(narrow.checkpoint())).unwrap();
        assert_eq!(resumed.change(1), narrow.change(1));
        assert_eq!(resumed.engine.state.parameters.values.kind(), Kind::BFloat16);
    }
}
