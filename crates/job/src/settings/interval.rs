use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::numbers::RawValue;
use super::{Count, MAX_STEPS, ValueError};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "RawValue", into = "RawValue")]
pub enum Interval {
    Steps(Count<1, MAX_STEPS>),
    Time(Duration),
}

impl Interval {
    pub fn is_due(self, step: u32, since_last: Duration) -> bool {
        match self {
            Self::Steps(every) => step.is_multiple_of(every.get()),
            Self::Time(every) => since_last >= every,
        }
    }
}

impl TryFrom<RawValue> for Interval {
    type Error = ValueError;

    fn try_from(value: RawValue) -> Result<Self, Self::Error> {
        let interval = match &value {
            RawValue::Text(text) if value.number().is_none() => {
                humantime::parse_duration(text).ok().map(Self::Time)
            }
            _ => value.try_into().ok().map(Self::Steps),
        };
        interval.ok_or(ValueError::Interval)
    }
}

impl From<Interval> for RawValue {
    fn from(interval: Interval) -> Self {
        match interval {
            Interval::Steps(count) => count.into(),
            Interval::Time(time) => Self::Text(humantime::format_duration(time).to_string()),
        }
    }
}
