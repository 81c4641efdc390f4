//! The checkpoint format: a safetensors file with the parameters and the optimizer's state.
//!
//! Format 2 stores each parameter as `parameters.NETWORK.NAME`. Format 1 stored them as one flat tensor,
//! `parameters`. In both, optimizer state is named by its offset in the flat buffer, because 8-bit blocks and
//! Prodigy's sample span several parameters. Format 2 therefore also records a hash of the parameters' order.

use std::io::{Read, Seek};

use anyhow::{Result, ensure};
use coord_blobs::Digest;
use coord_proto::worker::fault;
use tch::Tensor;

use crate::job::{DeviceError, JobError};
use crate::parameters::Parameters;
use crate::state::State;
use crate::tensor_file::{Content, Entry, TensorFile};

const FORMAT: u32 = 2;

fn named_parameters(parameters: &Parameters) -> Vec<(String, Tensor)> {
    let views = parameters.views(&parameters.values);
    views.map(|(one, view)| (format!("parameters.{}.{}", one.component.folder(), one.name), view)).collect()
}

fn order_hash(named: &[(String, Tensor)]) -> String {
    Digest::of(Vec::from_iter(named.iter().map(|(name, _)| name.as_str())).join("\n")).to_string()
}

impl State {
    /// The result shares the state's tensors, so write it before the next step. The job id keeps two identical jobs
    /// from sharing a blob that either may delete.
    pub fn checkpoint(&mut self, job: &str) -> Result<Content<'static>> {
        let cause = format!("the weights are not finite after step {}; lower `learning_rate`", self.step);
        ensure!(
            self.parameters.values.sum(None).double_value(&[]).is_finite(),
            DeviceError(fault::Kind::NotFinite, cause)
        );
        let parameters = named_parameters(&self.parameters);
        let metadata = [
            ("format", FORMAT.to_string()),
            ("step", self.step.to_string()),
            ("updates", self.updates.to_string()),
            ("job", job.into()),
            ("order", order_hash(&parameters)),
        ];
        let tensors = parameters.into_iter().chain(self.named_tensors());
        let entries = tensors.map(|(name, tensor)| Entry::of(name, &tensor)).collect();
        Ok(Content::tensors(entries, metadata.map(|(key, value)| (key.to_owned(), value)).into()))
    }

    pub fn restore(&mut self, checkpoint: impl Read + Seek) -> Result<()> {
        let saved = TensorFile::open(checkpoint)?;
        let number = |key| saved.metadata.get(key).map_or("", String::as_str).parse::<u32>();
        let format = number("format")?;
        ensure!(
            format <= FORMAT,
            JobError("its checkpoint is from a newer coord; upgrade the cluster, and resume it".into())
        );
        let mut tensors = named_parameters(&self.parameters);
        if format == 1 {
            tensors = vec![("parameters".into(), self.parameters.values.shallow_clone())];
        } else {
            ensure!(
                saved.metadata.get("order") == Some(&order_hash(&tensors)),
                JobError(
                    "its checkpoint has other parameters than this coord trains, or has them in another order; \
                     resume it with the coord that wrote it, and report this as a bug"
                        .into()
                )
            );
        }
        self.step = number("step")?;
        self.updates = number("updates").unwrap_or(self.step);
        tensors.extend(self.named_tensors());
        tensors.iter().try_for_each(|(name, own)| saved.copy_into(name, own))
    }
}
