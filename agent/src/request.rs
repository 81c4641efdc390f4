//! Parses the `--device`, `--memory`, `--ram` and `--duty` options.

use std::fmt;
use std::str::FromStr;

use bytesize::ByteSize;
use coord_proto::v1::Vendor;

/// How much of a device jobs may use. A limit that is `None` falls back to the option for all devices.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ResourceLimits {
    /// In bytes.
    pub memory: Option<u64>,
    /// The bytes of host memory for the trainers of all GPUs together.
    pub ram: Option<u64>,
    /// The fraction of the time that the device may compute, from 0.01 to 1.
    pub duty: Option<f64>,
    pub threads: Option<u16>,
}

impl ResourceLimits {
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            memory: self.memory.or(other.memory),
            ram: self.ram.or(other.ram),
            duty: self.duty.or(other.duty),
            threads: self.threads.or(other.threads),
        }
    }
}

/// One `--device`.
#[derive(Clone, Debug, PartialEq)]
pub struct DeviceRequest {
    pub vendor: Vendor,
    /// A GPU's index or UUID.
    pub which: String,
    pub limits: ResourceLimits,
}

#[derive(Clone, Debug, Default)]
pub struct DeviceOptions {
    /// Empty for every discrete GPU that works.
    pub requests: Vec<DeviceRequest>,
    pub limits: ResourceLimits,
}

#[derive(Debug, thiserror::Error)]
pub enum OptionError {
    #[error("a device is cpu, nvidia:N or amd:N; `coord doctor` lists this machine's")]
    Device,
    #[error("give an amount with its unit, such as 6GiB or 7500MiB")]
    Memory,
    #[error("give a share from 1% to 100%, such as 50%")]
    Duty,
    #[error("threads is 1 or more")]
    Threads,
    #[error("`{0}` is not understood; use memory=6GiB, duty=50% or threads=4")]
    UnknownLimit(String),
}

impl FromStr for DeviceRequest {
    type Err = OptionError;

    fn from_str(text: &str) -> Result<Self, OptionError> {
        let mut parts = text.split(',').map(str::trim);
        let device = parts.next().unwrap_or_default();
        let (vendor, which) = device.split_once(':').unwrap_or((device, ""));
        let vendor = Vendor::named(vendor).filter(|&vendor| (vendor == Vendor::Cpu) == which.is_empty());
        let vendor = vendor.ok_or(OptionError::Device)?;
        let mut limits = ResourceLimits::default();
        for part in parts {
            match part.split_once('=') {
                Some(("memory", amount)) => limits.memory = Some(parse_memory(amount)?),
                Some(("duty", share)) => limits.duty = Some(parse_duty(share)?),
                Some(("threads", count)) => {
                    let count = count.parse().ok().filter(|&count| count > 0);
                    limits.threads = Some(count.ok_or(OptionError::Threads)?);
                }
                _ => return Err(OptionError::UnknownLimit(part.to_owned())),
            }
        }
        Ok(Self { vendor, which: which.to_owned(), limits })
    }
}

impl fmt::Display for DeviceRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.vendor.name(), if self.which.is_empty() { "" } else { ":" }, self.which)
    }
}

pub fn parse_memory(text: &str) -> Result<u64, OptionError> {
    let bytes = text.parse::<ByteSize>().ok().map(|size| size.0).filter(|&bytes| bytes >= 1 << 20);
    bytes.ok_or(OptionError::Memory)
}

pub fn parse_duty(text: &str) -> Result<f64, OptionError> {
    let percent = text.strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    let percent = percent.filter(|percent| (1.0..=100.0).contains(percent));
    percent.map(|percent| percent / 100.0).ok_or(OptionError::Duty)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_may_have_its_own_limits() {
        let request: DeviceRequest = "nvidia:GPU-12ab,memory=6GiB,duty=50%".parse().unwrap();
        assert_eq!(request.to_string(), "nvidia:GPU-12ab");
        assert_eq!(
            request.limits,
            ResourceLimits { memory: Some(6 << 30), duty: Some(0.5), ..Default::default() }
        );
    }

    #[test]
    fn what_could_be_misread_is_refused() {
        for text in [
            "cuda:0",
            "nvidia",
            "cpu:0",
            "cpu,memory=6",
            "cpu,duty=50",
            "cpu,duty=0%",
            "cpu,threads=0",
            "cpu,x",
        ] {
            assert!(text.parse::<DeviceRequest>().is_err(), "{text}");
        }
    }
}
