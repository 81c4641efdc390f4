//! The scheduler's view of a device.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use coord_blobs::Digest;
use coord_proto::v1::{Capability, Device, Precision, PrecisionCheck, Vendor};
use coord_proto::worker::Link;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct DeviceKey {
    pub agent: String,
    /// The device's position in its agent's list.
    pub index: usize,
}

/// Ordered by how hard a device is to get.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Occupancy {
    #[default]
    Free,
    /// The device's job is leaving it.
    Vacating,
    /// Held by a job of this priority.
    Held(i32),
}

/// A device with its location, occupancy and measurements.
#[derive(Clone, Debug, Default)]
pub struct Offer {
    pub key: DeviceKey,
    /// Equal for devices in one machine.
    pub host: String,
    /// Empty unless its agent is on a trusted network.
    pub site: String,
    pub device: Device,
    pub occupancy: Occupancy,
    /// The user whose job holds the device.
    pub owner: String,
    /// The id of the only job that may use a rented machine's device.
    pub rented_for: Option<String>,
    pub link: Link,
    /// The blobs that its agent need not fetch.
    pub cached: Arc<HashSet<Digest>>,
    /// The ratio of measured to predicted time, by [`Demand::speed_key`](super::Demand::speed_key).
    pub slowdowns: Arc<HashMap<Digest, f64>>,
}

impl Offer {
    /// A card like an RTX 3060 in a PCIe 4.0 slot, for asking whether a job would fit on one that is not here.
    pub fn typical_card(usable_bytes: u64, usable_host_bytes: u64) -> Self {
        let check = |precision: Precision| PrecisionCheck {
            precision: precision.into(),
            flops: if precision == Precision::Fp32 { 8e12 } else { 25e12 },
            fused_attention: true,
            ..Default::default()
        };
        let capability = Capability {
            precisions: Precision::ALL.map(check).into(),
            seconds_per_operation: 8e-6,
            runtime_bytes: 400 << 20,
            upload_bytes_per_second: 8e9,
            copies_overlap: true,
            ..Default::default()
        };
        let (id, vendor, capability) = ("card".into(), Vendor::Nvidia.into(), Some(capability));
        let device = Device {
            id,
            vendor,
            usable_bytes,
            usable_host_bytes,
            duty: 1.0,
            capability,
            ..Default::default()
        };
        Self { key: DeviceKey { agent: "any".into(), index: 0 }, device, ..Default::default() }
    }

    pub fn name(&self) -> String {
        format!("{}/{}", self.key.agent, self.device.id)
    }

    pub fn is_cpu(&self) -> bool {
        self.device.vendor() == Vendor::Cpu
    }

    pub fn runtime_bytes(&self) -> u64 {
        self.device.capability.as_ref().map_or(0, |capability| capability.runtime_bytes)
    }

    /// It is unlimited for a CPU, whose plans need none beside the device's.
    pub(super) fn usable_host_bytes(&self) -> u64 {
        Some(self.device.usable_host_bytes).filter(|&bytes| bytes > 0).unwrap_or(u64::MAX)
    }

    /// FLOP/s after the duty cycle, which ranks devices independently of any job.
    pub(super) fn rough_speed(&self) -> f64 {
        let checks = self.device.capability.iter().flat_map(|capability| capability.working());
        checks.map(|check| check.flops).fold(0.0, f64::max) * self.device.duty
    }

    pub(super) fn bytes_per_second(&self) -> f64 {
        self.link.bytes_per_second.max(1e3)
    }
}
