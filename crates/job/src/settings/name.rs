use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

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
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        if name.trim().is_empty() || name.len() > 200 {
            Err("a name is 1 to 200 bytes long")
        } else if !Self::is_safe(&name) {
            Err(r#"a name becomes a file name, so it cannot start with a dot or contain / \ : * ? " < > |"#)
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
