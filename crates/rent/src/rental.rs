//! The stored record of one rented machine. It is written before the machine is created.

use prost::{Enumeration, Message};

use crate::MachineOffer;

/// An agent deletes its own machine when it has not heard from its coordinator for this long.
pub const MAX_UNATTENDED_SECONDS: f64 = 600.0;

#[derive(Clone, PartialEq, Message)]
pub struct Rental {
    /// Also the name of its agent, and the end of its machine's label.
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub job: String,
    #[prost(string, tag = "3")]
    pub owner: String,
    #[prost(message, required, tag = "4")]
    pub offer: MachineOffer,
    /// The hash of its agent's secret.
    #[prost(string, tag = "5")]
    pub token_hash: String,
    /// How long its job may take to stop and deliver a checkpoint.
    #[prost(double, tag = "6")]
    pub save_seconds: f64,
    /// The predicted price of the gradients that it exchanges.
    #[prost(double, tag = "7")]
    pub traffic_per_hour: f64,
    /// What it has cost before `priced_at`, which starts as the predicted price of its downloads.
    #[prost(double, tag = "8")]
    pub earlier_cost: f64,
    /// When `offer` got its current price.
    #[prost(double, tag = "9")]
    pub priced_at: f64,
    #[prost(double, tag = "10")]
    pub requested_at: f64,
    /// The provider's id. Empty until the machine is known to exist.
    #[prost(string, tag = "11")]
    pub machine: String,
    /// About when the machine was last known to exist.
    #[prost(double, tag = "12")]
    pub seen_at: f64,
    #[prost(bool, tag = "13")]
    pub has_joined: bool,
    #[prost(message, optional, tag = "14")]
    pub ending: Option<Ending>,
    /// Present once the machine is known to be gone.
    #[prost(double, optional, tag = "15")]
    pub ended_at: Option<f64>,
    /// Whether a list has had the machine, so that its absence from a later one is no delay.
    #[prost(bool, tag = "16")]
    pub was_listed: bool,
}

/// The decision to delete a machine, which is final.
#[derive(Clone, PartialEq, Message)]
pub struct Ending {
    #[prost(enumeration = "Cause", tag = "1")]
    pub cause: i32,
    /// A clause such as "it was outbid".
    #[prost(string, tag = "2")]
    pub reason: String,
    #[prost(double, tag = "3")]
    pub decided_at: f64,
    /// Until then, the machine is kept while its trainers leave their job.
    #[prost(double, tag = "4")]
    pub delete_by: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum Cause {
    /// The job does not need the machine, or may not pay for it.
    Unneeded = 0,
    Failed = 1,
    Outbid = 2,
    /// A user has ended it, so it is not replaced.
    Requested = 3,
}

impl Ending {
    pub(crate) fn new(cause: Cause, reason: impl Into<String>, now: f64, delay_seconds: f64) -> Self {
        Self { cause: cause.into(), reason: reason.into(), decided_at: now, delete_by: now + delay_seconds }
    }
}

impl Rental {
    pub fn is_open(&self) -> bool {
        self.ended_at.is_none()
    }

    /// Whether its agent's token is valid.
    pub fn has_access(&self, now: f64) -> bool {
        self.is_open() && self.ending.as_ref().is_none_or(|ending| now < ending.delete_by)
    }

    pub fn price_per_hour(&self) -> f64 {
        self.offer.price_per_hour + self.traffic_per_hour
    }

    /// An estimate that errs high: a machine is charged in full from its request until it is known to be gone.
    pub fn cost(&self, now: f64) -> f64 {
        if self.machine.is_empty() && !self.is_open() {
            return 0.0;
        }
        self.earlier_cost
            + self.price_per_hour() * (self.ended_at.unwrap_or(now) - self.priced_at).max(0.0) / 3600.0
    }

    pub fn state(&self) -> &'static str {
        match self {
            Self { ended_at: Some(_), .. } => "ended",
            Self { ending: Some(_), .. } => "ending",
            Self { has_joined: true, .. } => "running",
            _ => "starting",
        }
    }
}
