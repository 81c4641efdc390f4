//! Reads diffusers' config files.

use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{ModelError, ModelFiles};

/// What a diffusion model predicts: the noise, or the velocity of Salimans and Ho, "Progressive Distillation" (2022).
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Prediction {
    #[default]
    Epsilon,
    #[serde(alias = "v_prediction")]
    V,
}

impl Prediction {
    /// The value of `prediction_type` in diffusers.
    pub fn name(self) -> &'static str {
        if self == Self::V { "v_prediction" } else { "epsilon" }
    }
}

pub(crate) trait Config: DeserializeOwned {
    /// Options of which coord implements only one value, given as JSON. Ignoring any other value would silently train a
    /// different architecture.
    const FIXED: &[(&str, &str)];

    /// Rejects sizes that are inconsistent or absurdly large.
    fn is_valid(&self) -> bool;
}

pub(crate) fn read<C: Config>(files: &ModelFiles, file: &str) -> Result<C, ModelError> {
    parse(files.json(file)?, file)
}

/// `file` is where the keys came from, for errors.
pub(crate) fn parse<C: Config>(mut keys: Map<String, Value>, file: &str) -> Result<C, ModelError> {
    keys.retain(|_, value| !value.is_null());
    for (key, supported) in C::FIXED {
        let is_supported = |value: &Value| match value.as_f64() {
            Some(number) => supported.parse() == Ok(number),
            None => serde_json::from_str(supported).is_ok_and(|supported: Value| supported == *value),
        };
        if let Some(value) = keys.get(*key).filter(|value| !is_supported(value)) {
            return Err(ModelError::Unsupported(format!("its {file} sets {key} to {value}")));
        }
    }
    let config: C = serde_json::from_value(keys.into()).map_err(|error| ModelError::file(file, error))?;
    if config.is_valid() {
        Ok(config)
    } else {
        Err(ModelError::file(file, "its sizes are inconsistent or out of range"))
    }
}

const MAX_WIDTH: u32 = 1 << 14;

/// Whether `whole` is a plausible width, and a multiple of `part`.
pub(crate) fn divides(part: u32, whole: u32) -> bool {
    (1..=MAX_WIDTH).contains(&whole) && whole.is_multiple_of(part)
}
