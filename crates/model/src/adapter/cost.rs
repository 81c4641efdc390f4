//! What a LoKr, a LoHa or a DoRA costs beyond a LoRA, counted from the trainer's passes.

use super::{AdapterKind, Lora};
use crate::layer::Layer;

/// The cost of one layer's adapter. A row is one token or pixel of the layer's output.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ExtraCost {
    /// The values that are saved for the backward pass, for each row.
    pub saved: u64,
    /// The values of temporary tensors, for each row.
    pub transient: u64,
    /// The values of temporary tensors that have the size of the layer's weight.
    pub weight_values: u64,
    /// The multiply-accumulate operations in the forward and the backward pass together, for each row.
    pub macs: u64,
    /// The libtorch calls in one direction.
    pub operations: f64,
}

impl Lora {
    pub(crate) fn extra_cost(&self, layer: &Layer) -> ExtraCost {
        let mut cost = ExtraCost::default();
        if self.structure.is_plain_lora() || !self.may_adapt(layer) {
            return cost;
        }
        let (outputs, (rank, _)) = (u64::from(layer.shape[0]), self.largest().rank_and_alpha(layer.is_3x3()));
        match self.structure.kind {
            AdapterKind::Lora => {}
            AdapterKind::Lokr => {
                let [(small, _), (large, is_low_rank)] = self.structure.kronecker_matrices(layer, rank);
                let [small_outputs, groups] = small.map(u64::from);
                let width = u64::from(if is_low_rank { rank } else { large[0] });
                cost.saved = width * (groups + u64::from(is_low_rank) * small_outputs);
                let up = u64::from(is_low_rank) * outputs;
                cost.macs = 3 * width * (layer.weights() / outputs + groups * small_outputs + up);
                (cost.transient, cost.operations) = (2 * outputs, 6.0);
            }
            // The backward pass computes the gradient of the whole weight, and builds the change again.
            AdapterKind::Loha => {
                (cost.macs, cost.weight_values, cost.operations) = (layer.weights(), 6 * layer.weights(), 8.0)
            }
        }
        if self.structure.dora {
            cost.saved += outputs;
            cost.transient += outputs;
            if self.structure.kind == AdapterKind::Lokr {
                cost.weight_values = 2 * layer.weights();
            }
            cost.operations += 13.0;
        }
        cost
    }
}
