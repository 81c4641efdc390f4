//! The step loop's work under `sync = "local"`.

use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};
use coord_step::local_scaling::rate_scale;
use coord_step::{Slot, Stamp, Step};
use futures::FutureExt;
use tokio_util::sync::CancellationToken;

use super::reducer::{ReduceOutcome, Reducer, block_on_unless};
use super::{Session, loaded};
use crate::local_sgd::{LocalSgd, Progress};
use crate::torch::with_host_floats;

impl Session {
    fn local(&mut self) -> Result<&mut LocalSgd> {
        self.local.as_mut().context("the job has no local steps")
    }

    pub(super) fn compute_locally(&mut self, round: Step, slots: &[Slot]) -> Result<()> {
        // An optimizer that estimates its own rate would undo any factor on it.
        if !self.job.manifest.settings.train.optimizer.estimates_rate() {
            let plan = self.member.plan().context("there is no round to compute")?;
            let (share, members) = (plan.slots.len() as f64, plan.shares.len());
            let local = self.local()?;
            local.rate_scale = rate_scale(share / f64::from(local.cadence.slots()), members);
        }
        let done = match self.local()?.resume(round, slots) {
            Some(early) => early,
            None => {
                let slot = *slots.first().context("there is no slot to compute")?;
                self.local()?.applied_slots.push(slot);
                self.take_step(round, slot)?
            }
        };
        self.member.computed(&done.slots, done.loss, done.seconds);
        Ok(())
    }

    /// In a short round, a step's loss and time are scaled up to cover the empty slots too.
    fn take_step(&mut self, round: Step, slot: Slot) -> Result<Progress> {
        let (cadence, slots, started) = (&self.local()?.cadence, vec![slot], Instant::now());
        let weight = f64::from(cadence.slots()) / f64::from(cadence.steps_in(round.0));
        let Some(step) = cadence.step_at(round.0, slot.0) else {
            return Ok(Progress { slots, ..Default::default() });
        };
        let rate_scale = self.local()?.rate_scale;
        let loss = loaded(&mut self.engine)?.local_step(Step(step), rate_scale)?;
        self.throttle(started);
        Ok(Progress { slots, loss: weight * loss, seconds: weight * started.elapsed().as_secs_f64() })
    }

    pub(super) fn can_speculate(&self) -> bool {
        self.local.as_ref().is_some_and(|local| local.next_speculative_slot().is_some())
    }

    pub(super) fn speculate(&mut self) -> Result<()> {
        let Some((round, slot)) = self.local()?.next_speculative_slot() else { return Ok(()) };
        let (done, speculative) = (self.take_step(round, slot)?, &mut self.local()?.speculative);
        speculative.slots.push(slot);
        (speculative.loss, speculative.seconds) =
            (speculative.loss + done.loss, speculative.seconds + done.seconds);
        Ok(())
    }

    /// All-reduces the round's deltas on another thread, and meanwhile takes speculative steps of the next round.
    pub(super) fn reduce_locally(&mut self, stamp: Stamp, reducer: &mut Reducer) -> Result<ReduceOutcome> {
        reducer.prepare_output(&self.local()?.shared);
        let Reducer { group, output, runtime, .. } = reducer;
        self.local()?.write_delta(stamp.step, output);
        let (work, ended, runtime) = (self.member.work(), &CancellationToken::new(), &*runtime);
        let loss = self.member.loss();
        with_host_floats(output, |values| {
            thread::scope(|scope| {
                let reducing = scope.spawn(move || {
                    let _end = ended.clone().drop_guard();
                    let reduce = group.with_collective(stamp, loss, async |collective| {
                        collective.all_reduce_on_host(stamp.step.0.into(), values).await
                    });
                    runtime.block_on(ended.run_until_cancelled(reduce))
                });
                let abandon = ended.clone().drop_guard();
                while !ended.is_cancelled() {
                    let can_speculate = self.can_speculate();
                    let superseded =
                        self.commands.until_superseded(&mut self.member, |member| member.work() == work);
                    let is_wanted = match can_speculate {
                        true => superseded.now_or_never().is_none(),
                        false => block_on_unless(runtime, ended.cancelled(), superseded).is_some(),
                    };
                    if !is_wanted {
                        return Ok(None);
                    }
                    self.speculate()?;
                }
                drop(abandon);
                reducing.join().ok().context("the all-reduce thread panicked")
            })
        })?
    }
}
