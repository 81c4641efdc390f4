use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use coord_blobs::Digest;
use coord_proto::v1::{Device, Vendor};
use coord_proto::worker::Link;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct DeviceKey {
    pub agent: String,
    /// Its position in the agent's list.
    pub index: usize,
}

/// Ordered by how hard a device is to get.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Occupancy {
    #[default]
    Free,
    /// Its job is leaving it.
    Vacating,
    /// By a job of this priority.
    Held(i32),
}

/// One device, and all that is known about it.
#[derive(Clone, Debug, Default)]
pub struct Offer {
    pub key: DeviceKey,
    /// Equal for devices in one machine.
    pub host: String,
    /// Empty unless its agent is on a trusted network.
    pub site: String,
    pub device: Device,
    pub occupancy: Occupancy,
    /// The user whose job has it.
    pub owner: String,
    pub link: Link,
    /// The blobs that its agent need not fetch.
    pub cached: Arc<HashSet<Digest>>,
    /// How much slower than predicted it has been, by kind of work.
    pub slowdowns: Arc<HashMap<Digest, f64>>,
}

impl Offer {
    pub fn name(&self) -> String {
        format!("{}/{}", self.key.agent, self.device.id)
    }

    pub fn is_cpu(&self) -> bool {
        self.device.vendor() == Vendor::Cpu
    }

    pub fn runtime_bytes(&self) -> u64 {
        self.device.capability.as_ref().map_or(0, |capability| capability.runtime_bytes)
    }

    /// Orders devices before any job is known.
    pub(super) fn rough_speed(&self) -> f64 {
        let checks = self.device.capability.iter().flat_map(|capability| capability.working());
        checks.map(|check| check.flops).fold(0.0, f64::max) * self.device.duty
    }

    pub(super) fn bytes_per_second(&self) -> f64 {
        self.link.bytes_per_second.max(1e3)
    }
}
