//! What the ledger is told about the cluster.

use std::collections::BTreeMap;

use crate::Provider;

#[derive(Clone, Debug, Default)]
pub struct World {
    pub now: f64,
    /// The providers for which the coordinator has a key.
    pub providers: Vec<Provider>,
    /// The limit for all rentals together.
    pub max_price_per_hour: f64,
    /// How long a machine usually takes to join.
    pub start_seconds: f64,
    /// The jobs that have asked to rent, by id.
    pub jobs: BTreeMap<String, JobView>,
    /// The rentals' agents that are connected, by name.
    pub agents: BTreeMap<String, AgentView>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    Queued,
    /// The job has trainers.
    Working,
    Paused,
    Ended,
}

impl Activity {
    pub fn wants_devices(self) -> bool {
        matches!(self, Self::Queued | Self::Working)
    }
}

#[derive(Clone, Debug)]
pub struct JobView {
    pub activity: Activity,
    pub may_spend: bool,
    /// When it was submitted or last resumed. Earlier failures do not count against it.
    pub since: f64,
    pub max_cost: f64,
    /// What its devices that are not rented have cost, and cost now.
    pub own_cost: f64,
    pub own_price_per_hour: f64,
}

#[derive(Clone, Debug, Default)]
pub struct AgentView {
    /// Why it has no usable GPU.
    pub failure: Option<String>,
    /// Each working GPU's FLOP/s in its fastest precision, from the self-test.
    pub flops: Vec<f64>,
    /// Whether it runs a trainer.
    pub is_busy: bool,
}
