//! Predicates on the protocol's values, and the names that users see for them.

use crate::v1::{Capability, Job, JobState, Precision, PrecisionCheck, Vendor};
use crate::worker::MemoryPlan;

impl JobState {
    pub const ALL: [Self; 7] = [
        Self::Queued,
        Self::Preparing,
        Self::Running,
        Self::Paused,
        Self::Succeeded,
        Self::Failed,
        Self::Cancelled,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Unspecified => "unknown",
            Self::Queued => "queued",
            Self::Preparing => "preparing",
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        }
    }

    /// Whether the job stays in this state until a user acts.
    pub fn is_at_rest(self) -> bool {
        self == Self::Paused || self.has_ended()
    }

    pub fn has_ended(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Cancelled)
    }
}

impl Job {
    /// The last step that has a loss, whether or not a checkpoint holds it.
    pub fn last_step(&self) -> u32 {
        self.step.max(self.reached_step)
    }
}

impl Vendor {
    pub fn name(self) -> &'static str {
        match self {
            Self::Unspecified => "unknown",
            Self::Cpu => "cpu",
            Self::Nvidia => "nvidia",
            Self::Amd => "amd",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::Cpu, Self::Nvidia, Self::Amd].into_iter().find(|vendor| vendor.name() == name)
    }
}

impl Precision {
    pub const ALL: [Self; 3] = [Self::Fp32, Self::Bf16, Self::Fp16];

    pub fn name(self) -> &'static str {
        match self {
            Self::Unspecified => "unknown",
            Self::Fp32 => "fp32",
            Self::Bf16 => "bf16",
            Self::Fp16 => "fp16",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|precision| precision.name() == name)
    }
}

impl MemoryPlan {
    pub fn names(&self) -> Vec<String> {
        let streamed = format!("{}% of the weights streamed", self.streamed_percent);
        let options = [
            (self.gradient_checkpointing, "activation checkpointing"),
            (self.offloaded_activations, "activations in host memory"),
            (self.narrow_weights, "narrow frozen weights"),
            (self.streamed_percent > 0, &streamed),
            (self.chunked_attention, "chunked attention"),
            (self.host_optimizer, "optimizer state in host memory"),
            (self.blockwise_update, "block-wise updates"),
            (self.unload_to_decode, "unloading for samples"),
        ];
        options.into_iter().filter(|(on, _)| *on).map(|(_, name)| name.into()).collect()
    }

    /// Whether a pass neither copies from the host nor updates weights, and the networks stay loaded.
    pub fn suits_graphs(&self) -> bool {
        let copies = self.narrow_weights || self.streamed_percent > 0 || self.offloaded_activations;
        !(copies || self.blockwise_update || self.unload_to_decode)
    }

    pub fn describe(&self) -> String {
        let graphs = Vec::from_iter(self.graphs.then(|| "room for graphs".into()));
        [vec![format!("micro-batch {}", self.micro_batch)], self.names(), graphs].concat().join(", ")
    }
}

impl Capability {
    /// The precisions that passed the self-test.
    pub fn working(&self) -> impl Iterator<Item = &PrecisionCheck> {
        self.precisions.iter().filter(|check| check.failure.is_empty())
    }
}
