use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// Reads a choice among fixed words, or a list of them, in any letter case.
pub(crate) fn any_case<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    deserializer: D,
) -> Result<T, D::Error> {
    T::deserialize(lowercase(Value::deserialize(deserializer)?)?).map_err(D::Error::custom)
}

fn lowercase<E: Error>(value: Value) -> Result<Value, E> {
    match value {
        Value::String(word) => Ok(word.to_lowercase().into()),
        Value::Array(words) => words.into_iter().map(lowercase).collect(),
        Value::Null => Ok(value),
        _ => Err(E::custom("use text in quotes")),
    }
}
