use anyhow::Result;
use coord_job::settings::FrozenWeights;
use coord_model::TensorInfo;
use tch::{Kind, Tensor};

use super::Placement;
use super::stored::{read_onto, read_stored, saved_kind};

/// A weight, kept in whichever form its network can afford.
pub(super) struct Weight {
    stored: Tensor,
    /// For 8-bit weights: what one unit of each output's row is worth.
    units: Option<Tensor>,
    compute: Kind,
}

impl Weight {
    /// Rounds on the host, so that every vendor gets the same values.
    pub fn frozen(saved: &TensorInfo, placement: Placement) -> Result<Self> {
        let stays = |kind: Kind| {
            placement.narrow_weights && kind.elt_size_in_bytes() < placement.compute.elt_size_in_bytes()
        };
        let (stored, units) = match placement.rounding {
            FrozenWeights::Saved => {
                let kind = Some(saved_kind(saved)?).filter(|&kind| stays(kind)).unwrap_or(placement.compute);
                (read_onto(saved, kind, placement.device)?, None)
            }
            FrozenWeights::Fp16 => (read_stored(saved)?.to_kind(Kind::Half), None),
            FrozenWeights::Bf16 => (read_stored(saved)?.to_kind(Kind::BFloat16), None),
            FrozenWeights::Int8 => {
                let mut values = read_stored(saved)?.to_kind(Kind::Float);
                let within_row: Vec<_> = (1..values.dim() as i64).collect();
                let units = values.abs().amax(&within_row[..], true).clamp_min(1e-30) / 127.0;
                values /= &units;
                (values.round_().to_kind(Kind::Int8), Some(units.to_device(placement.device)))
            }
        };
        let narrow = Self { stored: stored.to_device(placement.device), units, compute: placement.compute };
        Ok(if stays(narrow.stored.kind()) {
            narrow
        } else {
            Self { stored: narrow.get(), units: None, ..narrow }
        })
    }

    /// One that is small enough to keep as it is used, or an fp32 parameter, which is narrowed at each use.
    pub fn whole(stored: Tensor, compute: Kind) -> Self {
        Self { stored, units: None, compute }
    }

    /// A 1x1 convolution's weight as a linear layer's.
    pub fn matrix(&self) -> Tensor {
        if self.stored.dim() == 2 { self.get() } else { self.get().flatten(1, -1) }
    }

    /// The parameter itself, of one that trains.
    pub fn leaf(&self) -> &Tensor {
        &self.stored
    }

    /// Frozen ones as a single layer's, whose outputs are theirs side by side.
    pub fn join(mut parts: Vec<Self>) -> Self {
        if parts.len() == 1 {
            return parts.remove(0);
        }
        let units: Option<Vec<_>> = parts.iter().map(|part| part.units.as_ref()).collect();
        Self {
            stored: Tensor::cat(&Vec::from_iter(parts.iter().map(|part| &part.stored)), 0),
            units: units.map(|units| Tensor::cat(&units, 0)),
            compute: parts[0].compute,
        }
    }

    pub fn size(&self) -> Vec<i64> {
        self.stored.size()
    }

    pub fn get(&self) -> Tensor {
        self.widen(self.stored.shallow_clone(), self.units.as_ref())
    }

    pub fn rows(&self, indices: &Tensor) -> Tensor {
        let units = self.units.as_ref().map(|units| units.index_select(0, indices));
        self.widen(self.stored.index_select(0, indices), units.as_ref())
    }

    fn widen(&self, stored: Tensor, units: Option<&Tensor>) -> Tensor {
        match units {
            // A card's kernel converts as it reads and writes, so it needs one pass and no fp32 copy.
            Some(units) if stored.device().is_cuda() => {
                stored.mul_out(&Tensor::empty(stored.size(), (self.compute, stored.device())), units)
            }
            Some(units) => stored.to_kind(Kind::Float).g_mul_(units).to_kind(self.compute),
            None if stored.kind() == self.compute => stored,
            None => stored.to_kind(self.compute),
        }
    }
}
