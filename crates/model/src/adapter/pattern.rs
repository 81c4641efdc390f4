//! Patterns that choose layers by name.

use regex::Regex;
use serde::{Deserialize, Serialize};

/// Consecutive parts of a layer's dotted name, in which `*` stands for any text, or a regular expression in slashes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pattern {
    written: String,
    regex: Regex,
}

#[derive(Debug, thiserror::Error)]
pub enum PatternError {
    #[error(r#"a pattern is 1 to 500 bytes of a layer's name, such as "attn2" or "up_blocks.*.to_q""#)]
    Length,
    #[error("between its slashes, {0} is not a valid regular expression")]
    Regex(String),
}

impl Pattern {
    pub fn as_str(&self) -> &str {
        &self.written
    }

    pub(crate) fn matches(&self, names: &[String]) -> bool {
        names.iter().any(|name| self.regex.is_match(name))
    }
}

impl TryFrom<String> for Pattern {
    type Error = PatternError;

    fn try_from(written: String) -> Result<Self, Self::Error> {
        let text = written.trim();
        if !(1..=500).contains(&text.len()) {
            return Err(PatternError::Length);
        }
        let expression = match text.strip_prefix('/').and_then(|rest| rest.strip_suffix('/')) {
            Some(expression) => expression.to_owned(),
            None => format!(r"(^|\.){}(\.|$)", regex::escape(text.trim_matches('.')).replace(r"\*", ".*")),
        };
        let regex = Regex::new(&expression).map_err(|_| PatternError::Regex(text.into()))?;
        Ok(Self { written, regex })
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.written
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.written == other.written
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_parts_unless_it_has_a_star_or_slashes() {
        let matches = |pattern: &str| {
            Pattern::try_from(pattern.to_owned()).unwrap().matches(&["unet.blocks.12.attn2.to_q".into()])
        };
        for pattern in
            ["unet", "blocks.12", "blocks.12.", "attn*", "blocks.*.to_q", " to_q ", r"/blocks\.1\d/"]
        {
            assert!(matches(pattern), "{pattern}");
        }
        for pattern in ["blocks.1", "attn", "blocks_12", "to_q.attn2", "(", "/^blocks/"] {
            assert!(!matches(pattern), "{pattern}");
        }
        assert!(["", " ", "/(/"].iter().all(|&pattern| Pattern::try_from(pattern.to_owned()).is_err()));
    }
}
