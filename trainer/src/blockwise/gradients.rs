//! Holds each parameter's gradient only until the optimizer's parts that cover it have run.

use std::cell::RefCell;
use std::ops::Range;

use anyhow::{Context, Result};
use tch::{Device, Kind, Tensor};

use crate::optimizer::{Flat, Optimizer};
use crate::parameters::Parameters;
use crate::state::norm;

pub(super) struct Gradients {
    /// Each parameter's range in the flat layout, and the parts that cover it.
    parameters: Vec<(Range<i64>, Vec<usize>)>,
    /// Each part's number of values, and the positions of the parameters that it covers.
    parts: Vec<(i64, Vec<usize>)>,
    device: Device,
    progress: RefCell<Progress>,
}

struct Progress {
    held: Vec<Option<Tensor>>,
    /// For each part, the gradients that it still waits for.
    missing: Vec<usize>,
    norms: Vec<Tensor>,
}

/// The positions of those of the ascending `ranges` that overlap `wanted`.
fn overlapping<T>(ranges: &[(Range<i64>, T)], wanted: &Range<i64>) -> Range<usize> {
    ranges.partition_point(|(own, _)| own.end <= wanted.start)
        ..ranges.partition_point(|(own, _)| own.start < wanted.end)
}

impl Gradients {
    pub fn new(all: &Parameters, optimizer: &dyn Optimizer) -> Result<Self> {
        let (mut parameters, mut parts) =
            (Vec::from_iter(all.ranges().map(|(_, range)| (range, Vec::new()))), Vec::new());
        for part in 0..optimizer.parts() {
            let ranges =
                optimizer.ranges(part).context("this optimizer cannot update one block at a time")?;
            let covered = Vec::from_iter(ranges.iter().flat_map(|range| overlapping(&parameters, range)));
            covered.iter().for_each(|&position| parameters[position].1.push(part));
            parts.push((ranges.iter().map(|range| range.end - range.start).sum(), covered));
        }
        let device = all.values.device();
        let progress = Progress {
            held: parameters.iter().map(|_| None).collect(),
            missing: parts.iter().map(|(_, covered)| covered.len()).collect(),
            norms: vec![Tensor::zeros([], (Kind::Float, device))],
        };
        Ok(Self { parameters, parts, device, progress: progress.into() })
    }

    pub fn values_in(&self, part: usize) -> i64 {
        self.parts[part].0
    }

    /// Takes a parameter's whole gradient, where `None` is zero, and calls `run` with each part that then has all it needs.
    pub fn add(&self, position: usize, gradient: Option<Tensor>, mut run: impl FnMut(usize)) -> Result<()> {
        let own_norm = gradient.as_ref().map(norm).transpose()?;
        self.progress.borrow_mut().norms.extend(own_norm.map(|norm| norm.to_kind(Kind::Float)));
        self.progress.borrow_mut().held[position] = gradient;
        for &part in &self.parameters[position].1 {
            self.progress.borrow_mut().missing[part] -= 1;
            if self.progress.borrow().missing[part] > 0 {
                continue;
            }
            run(part);
            let Progress { held, missing, .. } = &mut *self.progress.borrow_mut();
            let is_done = |other: &&usize| self.parameters[**other].1.iter().all(|&part| missing[part] == 0);
            self.parts[part].1.iter().filter(is_done).for_each(|&other| held[other] = None);
        }
        Ok(())
    }

    /// The norm of all that has been added.
    pub fn norm(&self) -> Tensor {
        Tensor::stack(&self.progress.borrow().norms, 0).norm()
    }
}

impl Flat for Gradients {
    fn part(&self, wanted: &Range<i64>) -> Tensor {
        let held = &self.progress.borrow().held;
        let piece = |position: usize| {
            let own = &self.parameters[position].0;
            let (first, end) = (wanted.start.max(own.start), wanted.end.min(own.end));
            match &held[position] {
                Some(gradient) => gradient.view(-1).narrow(0, first - own.start, end - first),
                None => Tensor::zeros([end - first], (Kind::Float, self.device)),
            }
        };
        crate::weight_files::concatenate(overlapping(&self.parameters, wanted).map(piece).collect())
    }
}
