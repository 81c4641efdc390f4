use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::numbers::{RawValue, quoted_or_plain_integer};
use super::{Bytes, Count, NonNegative, ValueError, any_case};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Cluster {
    /// A number waits for that many devices, and uses them all.
    pub workers: Workers,
    /// `"exact"`, or one of the lossy modes for [slow links](networks.md#slow-links): `"compressed"` and
    /// `"local"`.
    #[serde(deserialize_with = "any_case")]
    pub sync: SyncMode,
    /// Under `"local"`, the steps between two exchanges.
    /// Default: chosen from the links' speed.
    pub sync_every: Option<Count<2, 10_000>>,
    /// A higher priority starts first, and takes devices from lower ones if it must.
    #[serde(deserialize_with = "quoted_or_plain_integer")]
    #[schemars(extend("type" = ["integer", "string"]))]
    pub priority: i32,
    /// Use only these of `"nvidia"`, `"amd"` and `"cpu"`.
    /// Default: any.
    #[serde(deserialize_with = "any_case")]
    pub vendors: Vec<Vendor>,
    /// Use only the agents with these names.
    /// Default: any.
    pub agents: Vec<String>,
    /// Use only devices with this much usable memory, such as `"12GiB"`.
    pub min_memory: Option<Bytes>,
    /// The most that the job may cost, in the currency of the agents' `--price`, or in US dollars if it [rents](renting.md).
    pub max_cost: Option<NonNegative>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Vendor {
    Nvidia,
    Amd,
    Cpu,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "RawValue", into = "RawValue")]
pub enum Workers {
    #[default]
    Auto,
    Exactly(Count<1, 1024>),
}

impl TryFrom<RawValue> for Workers {
    type Error = ValueError;

    fn try_from(value: RawValue) -> Result<Self, Self::Error> {
        match value {
            RawValue::Text(text) if text.eq_ignore_ascii_case("auto") => Ok(Self::Auto),
            number => {
                number.try_into().map(Self::Exactly).map_err(|error| ValueError::Workers(Box::new(error)))
            }
        }
    }
}

impl From<Workers> for RawValue {
    fn from(workers: Workers) -> Self {
        match workers {
            Workers::Auto => Self::Text("auto".into()),
            Workers::Exactly(count) => count.into(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum SyncMode {
    #[default]
    Exact,
    Compressed,
    Local,
}

impl SyncMode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Exact => "exact",
            Self::Compressed => "compressed",
            Self::Local => "local",
        }
    }
}
