//! All that training changes. Every member holds the same, and a checkpoint is exactly this.

use anyhow::{Result, ensure};
use coord_job::Manifest;
use coord_model::{Architecture, Network, adapted_layers};
use coord_proto::worker::fault;
use tch::{Device, Tensor};

use crate::job::{DeviceError, JobError};
use crate::lora::Adapters;
use crate::optimizer::{AdamW, Update, clip_factor};
use crate::tensor_file::{TensorFile, serialize};
use crate::torch::with_host_floats;

const CHECKPOINT_FORMAT: u32 = 1;
const NETWORKS: [Network; 2] = [Network::Unet, Network::TextEncoder];

pub struct State {
    /// The last step that was applied.
    pub step: u32,
    pub adapters: Adapters,
    optimizers: [AdamW; 2],
}

impl State {
    pub fn new(
        manifest: &Manifest,
        architecture: &Architecture,
        device: Device,
        optimizer_device: Device,
    ) -> Result<Self> {
        let settings = &manifest.settings;
        let layers = adapted_layers(architecture, settings.adapter_set());
        let adapters = Adapters::new(layers, settings.lora.alpha(), settings.train.seed, device)?;
        let optimizer =
            |network| AdamW::new(settings.train.optimizer, adapters.range(network), optimizer_device);
        Ok(Self { step: 0, optimizers: NETWORKS.map(optimizer), adapters })
    }

    pub fn move_optimizer(&mut self, device: Device) {
        self.optimizers.iter_mut().for_each(|optimizer| optimizer.move_to(device));
    }

    /// Takes the next step from the total of all its slots' gradients: divides once, clips, updates.
    pub fn apply(&mut self, manifest: &Manifest, mut total: Tensor) -> Result<()> {
        let train = &manifest.settings.train;
        let step = self.step + 1;
        let batch = f64::from(train.batch.get());
        let norm = norm(&mut total)? / batch;
        ensure!(
            norm.is_finite(),
            JobError(format!("the gradient of step {step} overflowed; lower `learning_rate`"))
        );
        let gradient_scale = clip_factor(norm, train.max_grad_norm.get()) / batch;

        for (optimizer, rate) in
            self.optimizers.iter_mut().zip([Some(&train.learning_rate), train.text_rate()])
        {
            let rate = rate.map_or(0.0, |rate| rate.at(step));
            let update = Update { step, rate, weight_decay: train.weight_decay.get(), gradient_scale };
            optimizer.update(&self.adapters.parameters, &total, &update);
        }
        self.step = step;
        Ok(())
    }

    /// The job's id keeps two equal jobs from sharing a blob that either may delete.
    pub fn to_checkpoint(&mut self, job: &str) -> Result<Vec<u8>> {
        let is_finite = self.adapters.parameters.isfinite().all().int64_value(&[]) == 1;
        let cause = format!("the weights are not finite after step {}; lower `learning_rate`", self.step);
        ensure!(is_finite, DeviceError(fault::Kind::NotFinite, cause));
        let mut tensors = vec![("parameters".to_owned(), self.adapters.parameters.shallow_clone())];
        tensors.extend(self.optimizers.iter_mut().flat_map(AdamW::state));
        let metadata =
            [("format", CHECKPOINT_FORMAT.to_string()), ("step", self.step.to_string()), ("job", job.into())];
        serialize(&tensors, metadata.into_iter().map(|(key, value)| (key.to_owned(), value)).collect())
    }

    pub fn restore(&mut self, checkpoint: &[u8]) -> Result<()> {
        let saved = TensorFile::parse(checkpoint)?;
        let number = |key| saved.metadata.get(key).map_or("", String::as_str).parse::<u32>();
        ensure!(
            number("format")? <= CHECKPOINT_FORMAT,
            JobError("its checkpoint is from a newer coord; upgrade the cluster, and resume it".into())
        );
        self.step = number("step")?;
        saved.copy_into("parameters", &mut self.adapters.parameters)?;
        self.optimizers.iter_mut().try_for_each(|optimizer| optimizer.restore(&saved))
    }
}

/// A total that was reduced is on the host, and is summed there in one fixed order: every member
/// then clips by exactly the same factor, whatever its vendor and its threads.
fn norm(total: &mut Tensor) -> Result<f64> {
    if total.device() != Device::Cpu {
        return Ok(total.norm().double_value(&[]));
    }
    with_host_floats(total, |values| {
        let mut lanes = [0f64; 8];
        for chunk in values.chunks(lanes.len()) {
            lanes
                .iter_mut()
                .zip(chunk)
                .for_each(|(lane, &value)| *lane += f64::from(value) * f64::from(value));
        }
        lanes.iter().sum::<f64>().sqrt()
    })
}
