//! The tensors of an adapter's file.

use anyhow::Result;
use coord_job::settings::DoraReader;
use coord_model::layer::join;
use coord_model::parameters::{ParameterKind, Part};
use coord_model::starting_values;
use tch::{Device, Kind, Tensor};

use super::ensure_fits;
use crate::initial_values::dora_norms;
use crate::job::Job;
use crate::parameters::{Parameters, leading_part};
use crate::tensor_file::Entry;

/// `largest` is the largest value that `kind` can hold.
pub(super) fn entries(
    job: &Job,
    parameters: &Parameters,
    kind: Kind,
    largest: f64,
) -> Result<Vec<Entry<'static>>> {
    // Copy from the GPU once. Copying by tensor would take two copies for each.
    let values = parameters.values.to_device(Device::Cpu);
    let views = Vec::from_iter(parameters.views(&values).map(|(_, view)| view));
    let (started_from, mut entries) = (starting_values(&job.model, &parameters.trainable)?, Vec::new());
    for (adapter, positions) in parameters.adapters() {
        let tensor = |index: usize| views[positions[index]].shallow_clone();
        // A layer keeps the rank that it had in `start`. Its alpha shrinks with it, to keep the scale.
        let shape = |index: usize| {
            let parameter = &adapter.parameters[index];
            started_from.get(&parameter.name).map_or(&parameter.shape, |start| &start.shape)
        };
        let scalar =
            adapter.index_of(ParameterKind::Scalar).map_or(1.0, |index| tensor(index).double_value(&[0]));
        let unexpressed_scale = if adapter.exports_alpha { scalar } else { adapter.scale() };
        for (index, parameter) in adapter.parameters.iter().enumerate() {
            let (mut view, mut kind) = (leading_part(tensor(index), shape(index)), kind);
            match parameter.kind {
                ParameterKind::Scalar => continue,
                ParameterKind::Magnitude => {
                    // Rounding a magnitude would rescale the whole row of the base weight.
                    kind = Kind::Float;
                    // ComfyUI divides by the norms of the base weight, where training divides by those of the merged one.
                    if job.manifest.settings.output.dora_for == DoraReader::Comfyui {
                        let [base, merged] = dora_norms(&job.model, adapter, tensor)?;
                        view = view * base / merged;
                    }
                }
                _ if adapter.scaled_factor() == Some(index) && unexpressed_scale != 1.0 => {
                    view = &view * unexpressed_scale;
                    ensure_fits(&view, largest)?;
                }
                _ => {}
            }
            entries.push(Entry { kind, ..Entry::of(&parameter.name, &view) });
        }
        if adapter.exports_alpha {
            let down = adapter.factors().find(|(_, factor)| factor.part == Part::Down);
            let rank = down.map_or(adapter.rank, |(index, _)| shape(index)[0]);
            let alpha = adapter.alpha * (f64::from(rank) / f64::from(adapter.rank));
            entries.push(Entry::of(join(&adapter.module, "alpha"), &Tensor::from(alpha as f32)));
        }
    }
    Ok(entries)
}
