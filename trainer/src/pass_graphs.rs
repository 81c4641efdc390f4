//! Replays training passes as CUDA or HIP graphs, so that a pass costs the host one launch instead of thousands.
//!
//! Each shape of inputs has its own graph. Its first pass runs plainly, which lets the libraries choose their kernels. Its
//! second is a trial: the pass runs plainly and as a graph, and the graph is kept only if it agrees and is faster.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use coord_proto::v1::Vendor;
use coord_proto::worker::report::Body as Report;
use tch::{Kind, Tensor};

use crate::networks::{Networks, PassInputs};
use crate::torch::{Backend, Graph, GraphPool, Stream, catch_panic, download};
use crate::watchdog::timed;

/// The driver takes some megabytes for each graph, and each has its own inputs. Further shapes run plainly.
const MAX_GRAPHS: usize = 32;
/// A graph is faster if it takes at most this fraction of the plain pass's time.
const MAX_TIME_RATIO: f64 = 0.97;
/// A longer pass does not wait for the host.
const MAX_PLAIN_SECONDS: f64 = 2.0;

/// Whether the text encoders are frozen, and each input's name and size.
type Shape = (bool, Vec<(String, Vec<i64>)>);

enum Stage {
    WarmedUp,
    Graphed(Box<Captured>),
    Plain,
}

/// A graph, with every tensor that it uses and that the networks do not keep.
struct Captured {
    graph: Graph,
    inputs: PassInputs,
    loss: Tensor,
    _dropout_table: Tensor,
}

/// The graphs of one [`Networks`], with which they must be dropped.
pub struct PassGraphs {
    backend: Backend,
    tolerance: f64,
    gradient_checkpointing: bool,
    /// `None` until the first capture.
    pool: Option<GraphPool>,
    is_off: bool,
    shapes: HashMap<Shape, Stage>,
    /// Whether the log has had a slower graph, and a faster one.
    is_noted: [bool; 2],
    /// What the job's log has yet to hear of the trials.
    pub reports: Vec<Report>,
    /// The numbers of replays and of trials. Both change how long the host then waits for the GPU.
    pub activity: [u32; 2],
}

impl PassGraphs {
    pub fn new(backend: Backend, compute: Kind, gradient_checkpointing: bool) -> Self {
        let tolerance = crate::tolerance(compute);
        let (pool, is_off, shapes, is_noted, reports, activity) = Default::default();
        Self { backend, tolerance, gradient_checkpointing, pool, is_off, shapes, is_noted, reports, activity }
    }

    /// Does what [`Networks::run_pass`] does. `grad` is the buffer in which that accumulates.
    pub fn run(&mut self, networks: &Networks, inputs: PassInputs, grad: &Tensor) -> Result<Tensor> {
        let sizes = inputs.tensors().map(|(name, tensor)| (name.to_owned(), tensor.size()));
        let shape = (networks.is_text_frozen.get(), sizes.collect());
        let graphs = self.shapes.values().filter(|stage| matches!(stage, Stage::Graphed(_))).count();
        match self.shapes.get(&shape) {
            Some(Stage::Graphed(captured)) => {
                self.activity[0] += 1;
                for ((_, to), (_, from)) in captured.inputs.tensors().zip(inputs.tensors()) {
                    to.shallow_clone().copy_(from);
                }
                captured.graph.replay()?;
                return Ok(captured.loss.copy());
            }
            Some(Stage::WarmedUp) if graphs < MAX_GRAPHS => {
                self.activity[1] += 1;
                return timed(("trial", shape.clone()), || {
                    self.try_graph(shape, networks, inputs, grad.shallow_clone())
                });
            }
            None if graphs < MAX_GRAPHS && !self.is_off => drop(self.shapes.insert(shape, Stage::WarmedUp)),
            _ => {}
        }
        networks.run_pass(&inputs, self.gradient_checkpointing)
    }

    /// Leaves the plain pass's result in `grad`, whatever becomes of the graph.
    fn try_graph(
        &mut self,
        shape: Shape,
        networks: &Networks,
        inputs: PassInputs,
        mut grad: Tensor,
    ) -> Result<Tensor> {
        let mut before = grad.copy();
        let (loss, plain_seconds) =
            Stream::compute().time(|| networks.run_pass(&inputs, self.gradient_checkpointing));
        let (loss, after) = (loss?, grad.copy());
        grad.copy_(&before);
        before -= &after;
        let expected = read([&loss, &before.norm()])?;
        drop(before);
        let tried = match expected.iter().all(|value| value.is_finite()) {
            // The engine will redo a pass that has overflowed, and the trial with it.
            false => Ok(Stage::WarmedUp),
            true if plain_seconds > MAX_PLAIN_SECONDS => Ok(Stage::Plain),
            true => catch_panic(|| {
                let captured = self.capture(networks, inputs, &loss)?;
                captured.graph.replay()?;
                grad -= &after;
                let errors = read([&(&captured.loss - &loss), &grad.norm()])?;
                for ((error, expected), name) in errors.into_iter().zip(expected).zip(["loss", "gradient"]) {
                    let (error, expected) = (error.abs(), expected.abs());
                    ensure!(
                        error <= self.tolerance * expected,
                        "a graph's {name} is off by {:.1e}",
                        error / expected
                    );
                }
                // The first replay also uploads the graph, so the second is the one to time.
                let (replayed, seconds) = Stream::compute().time(|| captured.graph.replay());
                replayed.map(|()| self.judge(captured, seconds, plain_seconds))
            }),
        };
        grad.copy_(&after);
        match tried {
            Ok(stage) => drop(self.shapes.insert(shape, stage)),
            Err(error) if self.backend.is_out_of_memory(&error) => return Err(error),
            Err(error) => {
                // After a capture that the driver has refused, libtorch no longer returns its cache to the driver.
                self.reports.push(Report::Warning(format!(
                    "{} are off, so steps may be slower: {error:#}. If memory now runs out, set COORD_FAST_PATHS=off",
                    self.name()
                )));
                self.shapes.clear();
                (self.pool, self.is_off) = (None, true);
            }
        }
        Ok(loss)
    }

    fn capture(&mut self, networks: &Networks, inputs: PassInputs, like: &Tensor) -> Result<Captured> {
        // libtorch releases a pool with its last graph.
        let has_graphs = self.shapes.values().any(|stage| matches!(stage, Stage::Graphed(_)));
        let pool = match self.pool.take().filter(|_| has_graphs) {
            Some(pool) => pool,
            None => {
                // The memory of an earlier pool is reused only once it has gone back to the driver.
                self.backend.release_cache()?;
                GraphPool::new(self.backend.vendor)?
            }
        };
        let mut loss = like.empty_like();
        let graph = self.pool.insert(pool).capture(|| {
            networks.run_pass(&inputs, self.gradient_checkpointing).map(|value| loss.copy_(&value))
        })?;
        Ok(Captured { graph, inputs, loss, _dropout_table: networks.dropout.current_table() })
    }

    fn judge(&mut self, captured: Captured, seconds: f64, plain_seconds: f64) -> Stage {
        let is_faster = seconds <= MAX_TIME_RATIO * plain_seconds;
        if !std::mem::replace(&mut self.is_noted[usize::from(is_faster)], true) {
            let (state, [graphed, plain]) = (
                if is_faster { "on" } else { "off for a shape" },
                [seconds, plain_seconds].map(|seconds| 1e3 * seconds),
            );
            let text = format!(
                "{} are {state}: a pass takes {graphed:.1} ms with them, and {plain:.1} ms without",
                self.name()
            );
            self.reports.push(Report::Note(text));
        }
        if is_faster { Stage::Graphed(Box::new(captured)) } else { Stage::Plain }
    }

    fn name(&self) -> &'static str {
        if self.backend.vendor == Vendor::Amd { "HIP graphs" } else { "CUDA graphs" }
    }
}

fn read(scalars: [&Tensor; 2]) -> Result<Vec<f64>> {
    Ok(Vec::try_from(&download(&[Tensor::stack(&scalars, 0)])[0])?)
}
