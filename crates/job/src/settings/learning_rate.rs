use std::fmt;

use serde::{Deserialize, Serialize};

use super::numbers::RawValue;
use super::{NonNegative, ValueError};

/// One rate, or A1111's list of `rate:last_step`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "RawValue", into = "RawValue")]
pub struct LearningRate {
    stages: Vec<(f64, Option<u32>)>,
}

impl LearningRate {
    pub fn constant(rate: f64) -> Self {
        Self { stages: vec![(rate, None)] }
    }

    /// The rate of a step, counted from 1; zero once the list has run out.
    pub fn at(&self, step: u32) -> f64 {
        self.stages.iter().find(|(_, last)| last.is_none_or(|last| step <= last)).map_or(0.0, |stage| stage.0)
    }

    pub fn last_step(&self) -> Option<u32> {
        self.stages.last()?.1
    }

    pub fn is_zero(&self) -> bool {
        self.stages.iter().all(|&(rate, _)| rate == 0.0)
    }

    fn parse(list: &str) -> Option<Self> {
        // "0,0001" is a decimal comma, not a list that starts with a rate of zero.
        if !list.contains(':') && list.trim_end_matches([',', ' ', '\n']).contains(',') {
            return None;
        }
        let mut stages = Vec::new();
        let mut reached = 0;
        for stage in list.split(',').filter(|stage| !stage.trim().is_empty()) {
            let (rate, last) = stage.split_once(':').unwrap_or((stage, "-1"));
            let rate = NonNegative::try_from(RawValue::Text(rate.into())).ok()?.get();
            if last.trim() == "-1" {
                stages.push((rate, None));
                break;
            }
            reached = last.trim().parse().ok().filter(|&last| last > reached)?;
            stages.push((rate, Some(reached)));
        }
        (!stages.is_empty()).then_some(Self { stages })
    }
}

impl TryFrom<RawValue> for LearningRate {
    type Error = ValueError;

    fn try_from(value: RawValue) -> Result<Self, Self::Error> {
        let rate = match value {
            RawValue::Text(list) => Self::parse(&list),
            number => NonNegative::try_from(number).ok().map(|rate| Self::constant(rate.get())),
        };
        rate.ok_or(ValueError::LearningRate)
    }
}

impl From<LearningRate> for RawValue {
    fn from(rate: LearningRate) -> Self {
        Self::Text(rate.to_string())
    }
}

impl fmt::Display for LearningRate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stage = |&(rate, last): &(f64, Option<u32>)| match last {
            Some(last) => format!("{rate}:{last}"),
            None => rate.to_string(),
        };
        f.write_str(&self.stages.iter().map(stage).collect::<Vec<_>>().join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_lasts_through_its_step() {
        let rate = LearningRate::parse("0.01:100, 0.007:1000,, 0.0001:150000\n").unwrap();
        assert_eq!([1, 100, 101, 150_000].map(|step| rate.at(step)), [0.01, 0.01, 0.007, 0.0001]);
        assert_eq!(rate.last_step(), Some(150_000));
        assert_eq!(LearningRate::parse(&rate.to_string()), Some(rate));
    }

    #[test]
    fn a_bare_rate_runs_to_the_end() {
        let rate = LearningRate::parse("0.01:5, 1e-3, 0.5:9").unwrap();
        assert_eq!((rate.at(7), rate.last_step()), (1e-3, None));
    }

    #[test]
    fn nonsense_is_refused() {
        for list in ["", "fast", "0.1:9, 0.2:9", "-0.1", "nan", "0.1:0", "0,0001"] {
            assert_eq!(LearningRate::parse(list), None, "{list}");
        }
    }
}
