//! The keys under `[loss]` that only flow-matching models have.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::ValueError;
use super::numbers::RawValue;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TimestepSampling {
    /// The sigmoid of a normal value (Esser et al., 2024).
    #[default]
    #[serde(alias = "sigmoid")]
    LogitNormal,
    Uniform,
}

/// A number, or `"resolution"`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "RawValue", into = "RawValue")]
pub struct Shift(pub coord_model::Shift);

impl TryFrom<RawValue> for Shift {
    type Error = ValueError;

    fn try_from(value: RawValue) -> Result<Self, Self::Error> {
        match (value.number(), value) {
            (Some(shift), _) if (0.01..=100.0).contains(&shift) => Ok(Self(coord_model::Shift::Fixed(shift))),
            (_, RawValue::Text(text)) if text.trim().eq_ignore_ascii_case("resolution") => {
                Ok(Self(coord_model::Shift::ByResolution))
            }
            _ => Err(ValueError::Shift),
        }
    }
}

impl From<Shift> for RawValue {
    fn from(Shift(shift): Shift) -> Self {
        match shift {
            coord_model::Shift::Fixed(shift) => Self::Float(shift),
            coord_model::Shift::ByResolution => Self::Text("resolution".into()),
        }
    }
}
