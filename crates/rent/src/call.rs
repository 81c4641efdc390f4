//! What is asked of either provider, and what it answers.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::MachineOffer;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Search {
    pub disk_gigabytes: u32,
    /// A provider may return dearer offers too.
    pub max_price_per_hour: f64,
}

/// A machine to create. It has no `Debug`, since its environment holds a token.
pub struct Launch {
    pub offer: MachineOffer,
    pub label: String,
    pub image: String,
    pub disk_gigabytes: u32,
    /// For the image's entry point. None has a space, since RunPod takes them as one string.
    pub arguments: Vec<String>,
    pub environment: BTreeMap<String, String>,
}

/// A machine in the account, whoever created it.
#[derive(Clone, Debug, PartialEq)]
pub struct Machine {
    pub id: String,
    pub label: String,
    /// The provider's word for a machine that is neither starting nor running.
    pub stopped_as: Option<String>,
    pub price_per_hour: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum CallError {
    /// The offer, or the machine, is not there.
    #[error("{0}")]
    Gone(String),
    /// The provider refuses the key, the account or the request.
    #[error("{0}")]
    Refused(String),
    /// The call had no effect, and may work later. The provider may have said how much later.
    #[error("{0}")]
    Busy(String, Option<Duration>),
    /// The call may have had its effect.
    #[error("{0}")]
    Uncertain(String),
}
