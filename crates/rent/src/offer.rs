//! The providers, and the machines that they offer.

use prost::{Enumeration, Message};

pub(crate) const HOURS_IN_A_MONTH: f64 = 720.0;
/// The oldest CUDA version of a host's driver that is asked for. The agent's image serves it.
pub(crate) const MIN_CUDA_VERSION: f64 = 12.2;
pub(crate) const MAX_GPUS: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Enumeration)]
#[repr(i32)]
pub enum Provider {
    Vast = 0,
    RunPod = 1,
}

impl Provider {
    pub const ALL: [Self; 2] = [Self::Vast, Self::RunPod];

    /// The name in flags and JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Vast => "vast",
            Self::RunPod => "runpod",
        }
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Vast => "Vast.ai",
            Self::RunPod => "RunPod",
        }
    }

    pub fn key_variable(self) -> &'static str {
        match self {
            Self::Vast => "VAST_API_KEY",
            Self::RunPod => "RUNPOD_API_KEY",
        }
    }

    pub fn url_variable(self) -> &'static str {
        match self {
            Self::Vast => "VAST_URL",
            Self::RunPod => "RUNPOD_URL",
        }
    }
}

/// One machine with one or more equal GPUs. It is a protobuf, since a stored rental has its offer.
#[derive(Clone, PartialEq, Message)]
pub struct MachineOffer {
    #[prost(enumeration = "Provider", tag = "1")]
    pub provider: i32,
    /// Vast.ai's id of the offer, or RunPod's id of the GPU type.
    #[prost(string, tag = "2")]
    pub id: String,
    /// The physical machine. Empty if the provider chooses it.
    #[prost(string, tag = "3")]
    pub host: String,
    /// Whether it is in RunPod's community cloud, instead of its secure one.
    #[prost(bool, tag = "4")]
    pub is_community: bool,
    #[prost(string, tag = "5")]
    pub gpu: String,
    #[prost(uint32, tag = "6")]
    pub gpus: u32,
    /// The memory of each GPU.
    #[prost(uint64, tag = "7")]
    pub memory_bytes: u64,
    #[prost(uint64, optional, tag = "8")]
    pub host_memory_bytes: Option<u64>,
    /// The FLOP/s that each GPU should sustain in fp32 and in 16 bits. Absent for an unknown GPU.
    #[prost(double, optional, tag = "9")]
    pub fp32_flops: Option<f64>,
    #[prost(double, optional, tag = "10")]
    pub half_flops: Option<f64>,
    #[prost(bool, tag = "11")]
    pub has_bf16: bool,
    /// For the whole machine, with its disk.
    #[prost(double, tag = "12")]
    pub price_per_hour: f64,
    /// The hourly bid for a spot machine, which stops when someone bids more.
    #[prost(double, optional, tag = "13")]
    pub bid: Option<f64>,
    #[prost(double, optional, tag = "14")]
    pub download_bytes_per_second: Option<f64>,
    #[prost(double, tag = "15")]
    pub price_per_byte_in: f64,
    #[prost(double, tag = "16")]
    pub price_per_byte_out: f64,
}

impl MachineOffer {
    /// Whether both stand for the same stock, so that one is gone if the other is.
    pub fn has_stock_of(&self, other: &Self) -> bool {
        (self.provider, &self.id, self.gpus, self.is_community)
            == (other.provider, &other.id, other.gpus, other.is_community)
    }

    /// Such as "2 x RTX 4090 on Vast.ai (spot)".
    pub fn describe(&self) -> String {
        let count = if self.gpus > 1 { format!("{} x ", self.gpus) } else { String::new() };
        let kind = match self {
            Self { bid: Some(_), .. } => " (spot)",
            Self { is_community: true, .. } => " (community)",
            _ => "",
        };
        format!("{count}{} on {}{kind}", self.gpu, self.provider().title())
    }

    /// Whether the figures can be computed with. An offer without a price would never reach a budget.
    pub(crate) fn is_plausible(&self) -> bool {
        let rates = [self.fp32_flops, self.half_flops, self.download_bytes_per_second];
        (1..=MAX_GPUS).contains(&self.gpus)
            && (1e-6..1e6).contains(&self.price_per_hour)
            && rates.into_iter().flatten().all(|rate| (1.0..1e20).contains(&rate))
            && [self.price_per_byte_in, self.price_per_byte_out]
                .iter()
                .all(|price| (0.0..1.0).contains(price))
    }
}
