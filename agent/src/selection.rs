//! Decides which devices to offer, from what was found and what was asked for.

use coord_proto::v1::Vendor;

use crate::discovery::{Card, Discovery};
use crate::{DeviceOptions, DeviceRequest, ResourceLimits};

/// A device that has yet to pass its self-test.
#[derive(Clone, Debug, PartialEq)]
pub struct Candidate {
    /// `None` for the CPU.
    pub card: Option<Card>,
    pub limits: ResourceLimits,
    /// How many devices, this one included, share the same memory and cores.
    pub devices_sharing: u64,
}

impl Candidate {
    pub fn id(&self) -> String {
        self.card.as_ref().map_or("cpu".into(), Card::id)
    }

    pub fn vendor(&self) -> Vendor {
        self.card.as_ref().map_or(Vendor::Cpu, |card| card.vendor)
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum SelectionError {
    #[error("{device} cannot be used: {reason}")]
    Unusable { device: String, reason: String },
    #[error("{0} is named twice; a GPU takes one trainer")]
    Twice(String),
    #[error(
        "no GPU can be used:\n  {}\nTo train on the processor instead, add `--device cpu`.",
        .0.join("\n  ")
    )]
    NoGpu(Vec<String>),
}

pub(crate) fn select(found: &Discovery, options: &DeviceOptions) -> Result<Vec<Candidate>, SelectionError> {
    let gpu = |card: &Card, limits: ResourceLimits| Candidate {
        card: Some(card.clone()),
        limits: limits.or(options.limits),
        devices_sharing: 1,
    };
    if options.requests.is_empty() {
        return Ok(found
            .cards
            .iter()
            .filter(|card| !card.integrated)
            .map(|card| gpu(card, ResourceLimits::default()))
            .collect());
    }
    let cpus = options.requests.iter().filter(|request| request.vendor == Vendor::Cpu).count() as u64;
    let mut chosen: Vec<Candidate> = Vec::new();
    for request in &options.requests {
        if request.vendor == Vendor::Cpu {
            chosen.push(Candidate {
                card: None,
                limits: request.limits.or(options.limits),
                devices_sharing: cpus,
            });
            continue;
        }
        let card = find(found, request)?;
        if chosen.iter().any(|other| other.card.as_ref() == Some(card)) {
            return Err(SelectionError::Twice(card.id()));
        }
        chosen.push(gpu(card, request.limits));
    }
    Ok(chosen)
}

fn find<'a>(found: &'a Discovery, request: &DeviceRequest) -> Result<&'a Card, SelectionError> {
    let vendors = || found.cards.iter().filter(|card| card.vendor == request.vendor);
    let is_named = |card: &&Card| {
        card.index.to_string() == request.which
            || card.uuid.as_ref().is_some_and(|uuid| uuid.eq_ignore_ascii_case(&request.which))
    };
    vendors().find(is_named).ok_or_else(|| {
        let others: Vec<_> = vendors().map(|card| format!("{} ({})", card.id(), card.model)).collect();
        let reason = match found.absent.iter().find(|(vendor, _)| *vendor == request.vendor) {
            Some((_, reason)) => reason.clone(),
            None if others.is_empty() => "the driver finds no such card".into(),
            None => format!("there is no such card; this machine has {}", others.join(", ")),
        };
        SelectionError::Unusable { device: request.to_string(), reason }
    })
}
