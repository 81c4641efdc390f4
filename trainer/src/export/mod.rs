//! Exports the trained weights in the formats that ComfyUI, A1111 and diffusers load.

mod adapters;
mod hypernetwork;
mod metadata;

use std::time::SystemTime;

use anyhow::{Result, ensure};
use coord_blobs::Hashing;
use coord_job::settings::{OutputFormat, OutputPrecision};
use coord_model::trainable::TrainableSpec;
use tch::{Kind, Tensor};

use crate::families;
use crate::job::{Job, JobError};
use crate::state::State;
use crate::tensor_file::{self, Content, Entry, sort_entries};

/// The files of the current model, each with its path in the results. The main file comes last.
pub fn files<'a>(job: &'a Job, state: &'a State, started: SystemTime) -> Result<Vec<(String, Content<'a>)>> {
    let (manifest, parameters) = (&job.manifest, &state.parameters);
    let (kind, largest) = match manifest.settings.output.precision {
        OutputPrecision::Fp16 => (Kind::Half, 65_504.0),
        OutputPrecision::Bf16 => (Kind::BFloat16, 3e38),
        OutputPrecision::Fp32 => (Kind::Float, 3e38),
    };
    ensure_fits(&parameters.values, largest)?;
    let mut metadata = metadata::describe(manifest, &*job.model.spec, state.step, started);
    let family = families::of(&job.model)?;
    let content = match &parameters.trainable {
        TrainableSpec::Full { .. } if manifest.settings.output.format == OutputFormat::Diffusers => {
            let in_folder =
                |(path, content)| (format!("{}/{path}", manifest.model_stem(state.step)), content);
            return Ok(family
                .diffusers_folder(&job.model, parameters, kind)?
                .into_iter()
                .map(in_folder)
                .collect());
        }
        TrainableSpec::Full { .. } => family.single_file(&job.model, parameters, kind, metadata)?,
        TrainableSpec::Hypernetwork(shape) => Content::Bytes(hypernetwork::archive(shape, state, manifest)?),
        TrainableSpec::Lora(_) | TrainableSpec::Embedding { .. } | TrainableSpec::Nothing => {
            let entries = match parameters.trainable.lora() {
                Some(_) => adapters::entries(job, parameters, kind, largest)?,
                None => {
                    let views = parameters.views(&parameters.values);
                    views
                        .map(|(parameter, view)| Entry { kind, ..Entry::of(&parameter.name, &view) })
                        .collect()
                }
            };
            // A1111 and Civitai identify a file by this hash, which does not depend on the metadata.
            let (entries, mut hashing) = (sort_entries(entries), Hashing::new(std::io::sink()));
            tensor_file::write_values(&entries, &mut hashing)?;
            let hash = hashing.finish().1.sha256;
            metadata.extend([
                ("modelspec.hash_sha256".into(), format!("0x{hash}")),
                ("sshs_model_hash".into(), hash.to_string()),
            ]);
            Content::Tensors(entries, metadata)
        }
    };
    Ok(vec![(manifest.model_path(state.step), content)])
}

fn ensure_fits(values: &Tensor, largest: f64) -> Result<()> {
    ensure!(
        [values.min(), values.max()].iter().all(|extreme| extreme.double_value(&[]).abs() <= largest),
        JobError("the weights have grown beyond the output's precision; lower `learning_rate`".into())
    );
    Ok(())
}
