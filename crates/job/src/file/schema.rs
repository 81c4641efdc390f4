//! The JSON Schema of job.toml, derived from the types that read it. Their doc comments are its descriptions.

use std::borrow::Cow;

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use super::Tables;
use crate::settings::{
    Bytes, Count, Floor, Interval, LearningRate, MaxTokens, NonNegative, Probability, Sampler, Shift, Signed,
    Size, Span, Workers,
};
use crate::text::CodePage;

/// schemars does not see serde's aliases.
const ALIASES: [(&str, &[&str]); 6] = [
    ("lora.kind", &["locon"]),
    ("loss.timestep_sampling", &["sigmoid"]),
    ("method", &["dreambooth"]),
    ("model.prediction", &["v_prediction"]),
    ("data.crop", &["centre"]),
    ("train.schedule", &["constant_with_warmup", "cosine_with_restarts"]),
];
const NUMBER: &str = r"^\s*[0-9.]+([eE][-+]?[0-9]+)?\s*$";

/// Implements `JsonSchema` for the types that also take a number in quotes, or several spellings.
macro_rules! schemas {
    ($($(const $bounds:ident),* for $kind:ty => $schema:tt;)*) => {$(
        impl<$(const $bounds: u32),*> JsonSchema for $kind {
            fn schema_name() -> Cow<'static, str> {
                std::any::type_name::<Self>().into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    )*};
}

schemas! {
    const MIN, const MAX for Count<MIN, MAX> => {"type": ["integer", "string"], "minimum": MIN, "maximum": MAX, "pattern": NUMBER};
    for NonNegative => {"type": ["number", "string"], "minimum": 0, "pattern": NUMBER};
    for Shift => {"type": ["number", "string"], "minimum": 0.01, "maximum": 100, "examples": ["resolution", 3]};
    for Signed => {"type": ["number", "string"], "minimum": -10, "maximum": 10};
    for Span => {"type": ["number", "string"], "minimum": 0, "pattern": r"^\s*[0-9.]+([eE][-+]?[0-9]+)?\s*%?\s*$"};
    for Probability => {"type": ["number", "string"], "minimum": 0, "exclusiveMaximum": 1, "pattern": NUMBER};
    for LearningRate => {"type": ["number", "string"], "minimum": 0};
    for Floor => {"type": ["number", "string"], "minimum": 0, "examples": [1e-6, "10%"]};
    for Interval => {"type": ["integer", "string"], "minimum": 1, "examples": ["5m", 200]};
    for MaxTokens => {"enum": [75, 150, 225, "75", "150", "225"]};
    for Workers => {"type": ["integer", "string"], "minimum": 1, "pattern": "^(auto|[0-9]+)$", "examples": ["auto"]};
    for Size => {"type": ["integer", "string", "array"], "minimum": 16, "maximum": 4096, "multipleOf": 8, "minItems": 1, "maxItems": 2};
    for Bytes => {"type": "string", "examples": ["12GiB"]};
    for Sampler => {"type": "string", "examples": ["ddim", "euler", "euler_a", "dpm++2m"]};
    for CodePage => {"type": "string", "examples": ["windows-1252", "shift_jis", "gbk"]};
}

pub fn schema() -> Value {
    let generator =
        SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true).into_generator();
    let mut schema = generator.into_root_schema_for::<Tables>().to_value();
    (schema["title"], schema["required"]) = ("coord's job.toml".into(), json!(["model", "data"]));
    visit(&mut schema, "", &mut |path, property| {
        if let Some((_, aliases)) = ALIASES.iter().find(|(own, _)| *own == path) {
            let [description, default] = ["description", "default"].map(|keyword| property[keyword].take());
            let spellings = json!([without_nulls(property.take()), {"enum": aliases}]);
            *property = json!({"anyOf": spellings, "description": description, "default": default});
        }
        // TOML has no null, and a table's default would only repeat its keys'.
        if property["default"].is_object() {
            property["default"].take();
        }
        *property = without_nulls(property.take());
    });
    schema
}

/// Every table and key, such as `train` and `train.steps`.
pub(super) fn keys() -> Vec<String> {
    let mut keys = Vec::new();
    visit(&mut schema(), "", &mut |path, _| keys.push(path.to_owned()));
    keys
}

fn visit(table: &mut Value, prefix: &str, each: &mut impl FnMut(&str, &mut Value)) {
    let pointer = if table.get("items").is_some() { "/items/properties" } else { "/properties" };
    for (key, property) in table.pointer_mut(pointer).and_then(Value::as_object_mut).into_iter().flatten() {
        each(&format!("{prefix}{key}"), property);
        visit(property, &format!("{prefix}{key}."), each);
    }
}

fn without_nulls(mut property: Value) -> Value {
    if let Some(keywords) = property.as_object_mut() {
        keywords.retain(|_, value| !value.is_null());
    }
    property
}
