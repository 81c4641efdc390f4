use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, de};

use super::ValueError;

/// A value before it is checked, in which `1e-4` and `"1e-4"` mean the same.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub(super) enum RawValue {
    Integer(i64),
    Float(f64),
    Text(String),
    List(Vec<RawValue>),
}

impl RawValue {
    pub fn number(&self) -> Option<f64> {
        match self {
            Self::Integer(number) => Some(*number as f64),
            Self::Float(number) => Some(*number),
            Self::Text(text) => text.trim().parse().ok(),
            Self::List(_) => None,
        }
    }
}

impl<'de> Deserialize<'de> for RawValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(RawValueVisitor)
    }
}

struct RawValueVisitor;

impl<'de> de::Visitor<'de> for RawValueVisitor {
    type Value = RawValue;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number")
    }

    fn visit_i64<E>(self, number: i64) -> Result<RawValue, E> {
        Ok(RawValue::Integer(number))
    }

    fn visit_u64<E>(self, number: u64) -> Result<RawValue, E> {
        Ok(number.try_into().map_or(RawValue::Float(number as f64), RawValue::Integer))
    }

    fn visit_f64<E>(self, number: f64) -> Result<RawValue, E> {
        Ok(RawValue::Float(number))
    }

    fn visit_str<E>(self, text: &str) -> Result<RawValue, E> {
        Ok(RawValue::Text(text.to_owned()))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<RawValue, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(RawValue::List)
    }
}

/// Deserializes an integer that may be in quotes.
pub(super) fn quoted_or_plain_integer<'de, D: Deserializer<'de>, T: FromStr>(
    deserializer: D,
) -> Result<T, D::Error> {
    let value = serde_json::Value::deserialize(deserializer)?;
    let digits = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().into());
    digits.parse().map_err(|_| de::Error::custom("use a whole number, such as 42"))
}

/// A whole number from `MIN` to `MAX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "RawValue", into = "RawValue")]
pub struct Count<const MIN: u32, const MAX: u32>(u32);

impl<const MIN: u32, const MAX: u32> Count<MIN, MAX> {
    pub const fn of<const VALUE: u32>() -> Self {
        const { assert!(MIN <= VALUE && VALUE <= MAX) };
        Self(VALUE)
    }

    pub fn new(value: u32) -> Option<Self> {
        (MIN..=MAX).contains(&value).then_some(Self(value))
    }

    pub fn get(self) -> u32 {
        self.0
    }
}

impl<const MIN: u32, const MAX: u32> TryFrom<RawValue> for Count<MIN, MAX> {
    type Error = ValueError;

    fn try_from(value: RawValue) -> Result<Self, Self::Error> {
        let fits = |number: &f64| number.fract() == 0.0 && (f64::from(MIN)..=f64::from(MAX)).contains(number);
        let count = value.number().filter(fits).map(|number| Self(number as u32));
        count.ok_or(ValueError::Count { min: MIN, max: MAX })
    }
}

impl<const MIN: u32, const MAX: u32> From<Count<MIN, MAX>> for RawValue {
    fn from(count: Count<MIN, MAX>) -> Self {
        Self::Integer(count.0.into())
    }
}

/// A finite number, zero or more.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "RawValue")]
pub struct NonNegative(pub(crate) f64);

impl NonNegative {
    pub fn new(number: f64) -> Option<Self> {
        (number.is_finite() && number >= 0.0).then_some(Self(number))
    }

    pub const ONE: Self = Self(1.0);

    pub fn get(self) -> f64 {
        self.0
    }
}

impl TryFrom<RawValue> for NonNegative {
    type Error = ValueError;

    fn try_from(value: RawValue) -> Result<Self, Self::Error> {
        let number = value.number().filter(|number| number.is_finite() && *number >= 0.0);
        number.map(Self).ok_or(ValueError::NonNegative)
    }
}

/// A number from -10 to 10.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "RawValue")]
pub struct Signed(pub f64);

impl TryFrom<RawValue> for Signed {
    type Error = ValueError;

    fn try_from(value: RawValue) -> Result<Self, Self::Error> {
        value.number().filter(|number| number.abs() <= 10.0).map(Self).ok_or(ValueError::Signed)
    }
}

/// A probability from 0 to below 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "RawValue")]
pub struct Probability(f64);

impl Probability {
    pub fn get(self) -> f64 {
        self.0
    }
}

impl TryFrom<RawValue> for Probability {
    type Error = ValueError;

    fn try_from(value: RawValue) -> Result<Self, Self::Error> {
        value.number().filter(|number| (0.0..1.0).contains(number)).map(Self).ok_or(ValueError::Probability)
    }
}

/// An amount of memory, written with its unit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Bytes(pub u64);

impl TryFrom<String> for Bytes {
    type Error = ValueError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        // A bare 6 is never meant as six bytes.
        let size = text.parse::<bytesize::ByteSize>().ok().filter(|_| text.contains(char::is_alphabetic));
        size.map(|size| Self(size.0)).ok_or(ValueError::Bytes)
    }
}

impl From<Bytes> for String {
    fn from(bytes: Bytes) -> Self {
        format!("{} B", bytes.0)
    }
}
