//! Rotary position embeddings (Su et al., "RoFormer", 2021). A token has a position along each of several axes, and
//! each axis turns its own part of a head.

use tch::{Device, Kind, Tensor};

use crate::torch::upload;

/// Which two values of a head are turned together.
#[derive(Clone, Copy, PartialEq)]
pub enum Pairing {
    Adjacent,
    /// One from each half, as in transformers.
    Halves,
}

/// The values of a head that one axis turns, and the base of their frequencies.
#[derive(Clone, Copy)]
pub struct Axis {
    pub values: u32,
    pub theta: f64,
}

impl Axis {
    pub fn all(values: &[u32], theta: f64) -> Vec<Self> {
        values.iter().map(|&values| Self { values, theta }).collect()
    }

    /// The cosines and sines at these positions, as `[tokens, pairs, 2]`. Each distinct position is computed once.
    fn turns(self, positions: &[i64]) -> Tensor {
        let (first, last) = positions.iter().fold((0, 0), |(first, last), &at| (at.min(first), at.max(last)));
        let frequency = |pair: u32| self.theta.powf(-2.0 * f64::from(pair) / f64::from(self.values));
        let frequencies = Tensor::from_slice(&Vec::from_iter((0..self.values / 2).map(frequency)));
        let angles = Tensor::arange_start(first, last + 1, (Kind::Double, Device::Cpu)).outer(&frequencies);
        let table = Tensor::stack(&[angles.cos(), angles.sin()], 2).to_kind(Kind::Float);
        table.index_select(0, &(Tensor::from_slice(positions) - first))
    }
}

/// The cosine and sine for each token and pair. They are computed on the host, so every device gets the same.
pub struct Rotary {
    /// `[tokens, 1, pairs, 2]` in fp32.
    turns: Tensor,
    pairing: Pairing,
}

impl Clone for Rotary {
    fn clone(&self) -> Self {
        Self { turns: self.turns.shallow_clone(), ..*self }
    }
}

impl Rotary {
    /// `positions` has one entry for each token, with its position along each axis.
    pub fn new<const AXES: usize>(
        axes: &[Axis],
        positions: &[[i64; AXES]],
        pairing: Pairing,
        device: Device,
    ) -> Self {
        let along = |(number, axis): (usize, &Axis)| {
            axis.turns(&Vec::from_iter(positions.iter().map(|at| at[number])))
        };
        let turns = Tensor::cat(&Vec::from_iter(axes.iter().enumerate().map(along)), 1).unsqueeze(1);
        Self { turns: upload(&turns, device), pairing }
    }

    pub fn from_turns(turns: &Tensor, pairing: Pairing) -> Self {
        Self { turns: turns.shallow_clone(), pairing }
    }

    pub fn into_turns(self) -> Tensor {
        self.turns
    }

    /// For a text of `tokens` tokens.
    pub fn sequence(head_dim: u32, theta: f64, tokens: i64, device: Device) -> Self {
        let positions = Vec::from_iter((0..tokens).map(|at| [at]));
        Self::new(&Axis::all(&[head_dim], theta), &positions, Pairing::Halves, device)
    }

    pub fn tokens(&self, first: i64, count: i64) -> Self {
        Self { turns: self.turns.narrow(0, first, count), ..*self }
    }

    /// Turns `[batch, tokens, heads, head_dim]` values, in fp32.
    pub fn apply(&self, heads: &Tensor) -> Tensor {
        let values = heads.to_kind(Kind::Float);
        let turned = match self.pairing {
            // A complex product turns each pair in one kernel.
            Pairing::Adjacent => (values.unflatten(3, [-1, 2]).view_as_complex()
                * self.turns.view_as_complex())
            .view_as_real()
            .flatten(3, 4),
            Pairing::Halves => {
                let (halves, turns) = (values.chunk(2, 3), self.turns.unbind(3));
                let first = (&halves[0] * &turns[0]).addcmul(&halves[1], &turns[1].neg());
                Tensor::cat(&[first, (&halves[1] * &turns[0]).addcmul(&halves[0], &turns[1])], 3)
            }
        };
        turned.to_kind(heads.kind())
    }
}
