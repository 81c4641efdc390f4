use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::ValueError;

/// A job's name. Result files are named after it, on any operating system.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct JobName(String);

impl JobName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn is_safe(name: &str) -> bool {
        !name.starts_with('.') && !name.contains(|c: char| c.is_control() || r#"/\:*?"<>|"#.contains(c))
    }
}

impl TryFrom<String> for JobName {
    type Error = ValueError;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        if name.trim().is_empty() || name.len() > 200 {
            Err(ValueError::NameLength)
        } else if !Self::is_safe(&name) {
            Err(ValueError::NameCharacters)
        } else {
            Ok(Self(name))
        }
    }
}

impl fmt::Display for JobName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
