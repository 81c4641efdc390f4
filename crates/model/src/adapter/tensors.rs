//! The names, shapes and initial values of one layer's adapter.

use super::{AdapterKind, LayerAdapter, LayerSettings, Lora, LoraFormat, Structure};
use crate::Component;
use crate::layer::{Layer, join};
use crate::parameters::{Factor, Init, Parameter, ParameterKind, Part, Rate};

/// A tensor's name within its module, its shape and its role.
type TensorSpec = (String, Vec<u32>, ParameterKind);

/// Splits a LoKr's dimension into a small and a large one. The small one is `factor` if that is a divisor, and otherwise
/// the largest divisor above neither `factor` nor the square root.
pub(crate) fn factorize(dimension: u32, factor: Option<u32>) -> [u32; 2] {
    let divides = |by: &u32| dimension.is_multiple_of(*by);
    let largest = || (1..=factor.unwrap_or(dimension).min(dimension.isqrt())).rfind(divides);
    let one = factor.filter(divides).or_else(largest).unwrap_or(1);
    [one.min(dimension / one), one.max(dimension / one)]
}

fn factor(name: String, shape: Vec<u32>, matrix: usize, part: Part, init: Init) -> TensorSpec {
    (name, shape, ParameterKind::Factor(Factor { matrix, part, init }))
}

impl Structure {
    /// A LoKr's small and large matrix: each one's outputs and inputs, and whether it is low-rank.
    pub(super) fn kronecker_matrices(self, layer: &Layer, rank: u32) -> [([u32; 2], bool); 2] {
        let [outputs, inputs] = [0, 1].map(|dim| factorize(layer.shape[dim], self.factor));
        [(0, self.decompose_both), (1, true)].map(|(matrix, may_be_low_rank)| {
            let sides = [outputs[matrix], inputs[matrix]];
            (sides, may_be_low_rank && !self.full_matrix && 2 * rank < sides[0].max(sides[1]))
        })
    }

    fn has_core(self, kernel: &[u32]) -> bool {
        self.tucker && kernel.iter().any(|&side| side > 1)
    }

    /// For a convolution all factors are 4-D, and only one has the kernel's size.
    fn lora_tensors(self, layer: &Layer, rank: u32, format: LoraFormat) -> Vec<TensorSpec> {
        let (kernel, name) = (&layer.shape[2..], |is_up| format!("{}.weight", format.factor_name(is_up)));
        let (ones, has_core) = (&vec![1; kernel.len()][..], self.has_core(kernel));
        let down = [&[rank, layer.shape[1]][..], if has_core { ones } else { kernel }].concat();
        let mut tensors = vec![
            factor(name(false), down, 0, Part::Down, Init::Kaiming),
            factor(name(true), [&[layer.shape[0], rank], ones].concat(), 0, Part::Up, Init::Zero),
        ];
        if has_core {
            let core = [&[rank, rank], kernel].concat();
            tensors.push(factor("lora_mid.weight".into(), core, 0, Part::Core, Init::Kaiming));
        }
        tensors
    }

    /// A low-rank matrix of a LoKr or a LoHa, of the given `shape`. `inits` are those of `up`, the core and `down`.
    fn low_rank_tensors(self, matrix: usize, shape: &[u32], rank: u32, inits: [Init; 3]) -> Vec<TensorSpec> {
        let (prefix, number) = (if self.kind == AdapterKind::Loha { "hada" } else { "lokr" }, matrix + 1);
        let [up, down] = ["a", "b"].map(|side| format!("{prefix}_w{number}_{side}"));
        if !self.has_core(&shape[2..]) {
            return vec![
                factor(up, vec![shape[0], rank], matrix, Part::Up, inits[0]),
                factor(down, vec![rank, shape[1..].iter().product()], matrix, Part::Down, inits[2]),
            ];
        }
        vec![
            factor(up, vec![rank, shape[0]], matrix, Part::TransposedUp, inits[0]),
            factor(
                format!("{prefix}_t{number}"),
                [&[rank, rank], &shape[2..]].concat(),
                matrix,
                Part::Core,
                inits[1],
            ),
            factor(down, vec![rank, shape[1]], matrix, Part::Down, inits[2]),
        ]
    }

    fn lokr_tensors(self, layer: &Layer, rank: u32) -> Vec<TensorSpec> {
        let of_matrix = |(matrix, (sides, is_low_rank)): (usize, ([u32; 2], bool))| {
            let (kernel, last) = [(&[][..], Init::Kaiming), (&layer.shape[2..], Init::Zero)][matrix];
            let shape = [&sides, kernel].concat();
            match is_low_rank {
                true => self.low_rank_tensors(matrix, &shape, rank, [Init::Kaiming, Init::Kaiming, last]),
                false => vec![factor(format!("lokr_w{}", matrix + 1), shape, matrix, Part::Whole, last)],
            }
        };
        self.kronecker_matrices(layer, rank).into_iter().enumerate().flat_map(of_matrix).collect()
    }

    fn loha_tensors(self, layer: &Layer, rank: u32) -> Vec<TensorSpec> {
        let of_matrix = |(matrix, up)| {
            self.low_rank_tensors(matrix, &layer.shape, rank, [up, Init::Normal(0.1), Init::Normal(1.0)])
        };
        [(0, Init::Normal(0.1)), (1, Init::Zero)].into_iter().flat_map(of_matrix).collect()
    }
}

impl Lora {
    fn tensors(&self, layer: &Layer, rank: u32, format: LoraFormat) -> Vec<TensorSpec> {
        let Structure { kind, dora, .. } = self.structure;
        if layer.shape.len() == 1 {
            return ["w_norm", "b_norm"]
                .map(|name| (name.into(), layer.shape.clone(), ParameterKind::NormChange))
                .into();
        }
        let mut tensors = match kind {
            AdapterKind::Lora => self.structure.lora_tensors(layer, rank, format),
            AdapterKind::Lokr => self.structure.lokr_tensors(layer, rank),
            AdapterKind::Loha => self.structure.loha_tensors(layer, rank),
        };
        if dora {
            let shape = [vec![layer.shape[0]], vec![1; layer.shape.len() - 1]].concat();
            tensors.push(("dora_scale".into(), shape, ParameterKind::Magnitude));
        }
        if kind == AdapterKind::Loha && self.limits_norm {
            tensors.push(("scalar".into(), vec![1], ParameterKind::Scalar));
        }
        tensors
    }

    pub(crate) fn adapter(
        &self,
        component: Component,
        layer: Layer,
        module: String,
        format: LoraFormat,
        settings: LayerSettings,
        rate: Rate,
    ) -> LayerAdapter {
        let (kind, (rank, alpha)) = (self.structure.kind, settings.rank_and_alpha(layer.is_3x3()));
        let parameter = |(suffix, shape, role): TensorSpec| {
            let (own_name, rate) = match (kind, role) {
                (AdapterKind::Lora, ParameterKind::Factor(Factor { part: Part::Down, .. })) => ("down", rate),
                (AdapterKind::Lora, ParameterKind::Factor(Factor { part: Part::Up, .. })) => {
                    ("up", Rate { plus_ratio: settings.plus_ratio.unwrap_or(1.0), ..rate })
                }
                (_, ParameterKind::Scalar) => (&suffix[..], Rate { factor: 0.0, ..rate }),
                _ => (&suffix[..], rate),
            };
            let (path, name) = (join(&layer.path, own_name), join(&module, &suffix));
            Parameter { component, path, name, shape, kind: role, rate }
        };
        let parameters = Vec::from_iter(self.tensors(&layer, rank, format).into_iter().map(parameter));
        let exports_alpha = format == LoraFormat::Kohya && layer.shape.len() > 1;
        let mut adapter =
            LayerAdapter { component, layer, module, kind, rank, alpha, exports_alpha, parameters };
        // LyCORIS and ComfyUI do not scale a LoKr that has no low-rank matrix.
        if adapter.factors().all(|(_, factor)| factor.part == Part::Whole) {
            adapter.alpha = rank.into();
        }
        adapter
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dimension_splits_as_in_lycoris() {
        let cases = [
            (3072, None, [48, 64]),
            (3072, Some(8), [8, 384]),
            (320, Some(6), [5, 64]),
            (127, None, [1, 127]),
        ];
        for (dimension, factor, expected) in
            cases.into_iter().chain([(128, Some(16), [8, 16]), (4, Some(6), [2, 2])])
        {
            assert_eq!(factorize(dimension, factor), expected);
        }
    }
}
