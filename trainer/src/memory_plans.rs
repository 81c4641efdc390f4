//! The memory plans that the scheduler made for a device, from the fastest to the smallest.

use std::collections::VecDeque;

use anyhow::{Context, Result};
use coord_proto::worker::MemoryPlan;

pub struct MemoryPlans {
    pub current: MemoryPlan,
    fallbacks: VecDeque<MemoryPlan>,
}

impl MemoryPlans {
    pub fn new(plans: Vec<MemoryPlan>) -> Result<Self> {
        let mut fallbacks = VecDeque::from(plans);
        Ok(Self { current: fallbacks.pop_front().context("the job has no memory plan")?, fallbacks })
    }

    /// Switches to the next plan that `helps`, after the out-of-memory `error`. Returns a warning for the user.
    pub fn fall_back(&mut self, error: anyhow::Error, helps: impl Fn(&MemoryPlan) -> bool) -> Result<String> {
        let Some(mut next) = std::iter::from_fn(|| self.fallbacks.pop_front()).find(helps) else {
            return Err(error.context(
                "memory ran out with the smallest memory plan; free some, or lower `resolution` or `rank`",
            ));
        };
        // Moving the optimizer state back to a GPU that is short of memory could fail half-way.
        next.host_optimizer |= self.current.host_optimizer;
        // Nor is the gradient buffer allocated again.
        next.blockwise_update |= self.current.blockwise_update;
        next.gradient_checkpointing |= next.blockwise_update;
        self.current = next;
        // The rest of libtorch's message recommends settings that the agent has already made.
        let cause = error.root_cause().to_string().split(". ").take(2).collect::<Vec<_>>().join(". ");
        Ok(format!("memory ran out; going on with {}. The error was: {cause}", next.describe()))
    }
}
