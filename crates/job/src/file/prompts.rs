//! kohya's files of sample prompts: lines, TOML or JSON.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::settings::{SamplePrompt, ValueError};
use crate::{ReadError, text};

const OPTIONS: [(&str, &str); 7] = [
    ("negative_prompt", "n"),
    ("width", "w"),
    ("height", "h"),
    ("seed", "d"),
    ("sample_steps", "s"),
    ("scale", "l"),
    ("sample_sampler", "ss"),
];

#[derive(Debug, thiserror::Error)]
pub(super) enum PromptFileError {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: ReadError },
    #[error("{}: {cause}", path.display())]
    Invalid { path: PathBuf, cause: PromptsError },
}

/// Why the content of a prompt file is invalid.
#[derive(Debug, thiserror::Error)]
pub(super) enum PromptsError {
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error("{}", .0.message())]
    Toml(#[from] toml::de::Error),
    #[error("it has no [[prompt.subset]]")]
    NoSubsets,
    #[error("an entry has no `prompt`")]
    NoPrompt,
    #[error("each entry is a prompt, or a table with one")]
    EntryType,
    #[error(transparent)]
    Prompt(#[from] ValueError),
}

pub(super) fn read(path: &Path) -> Result<Vec<SamplePrompt>, PromptFileError> {
    let text = text::read(path, super::MAX_BYTES)
        .map_err(|cause| PromptFileError::Read { path: path.into(), cause })?;
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    parse(&text, &extension).map_err(|cause| PromptFileError::Invalid { path: path.into(), cause })
}

fn parse(text: &str, extension: &str) -> Result<Vec<SamplePrompt>, PromptsError> {
    let (defaults, entries): (Value, Vec<Value>) = match extension {
        "json" => (Value::Null, serde_json::from_str(text)?),
        "toml" => {
            let defaults = toml::from_str::<Value>(text)?["prompt"].clone();
            let entries = defaults["subset"].as_array().ok_or(PromptsError::NoSubsets)?.clone();
            (defaults, entries)
        }
        _ => {
            let lines = text
                .split(['\r', '\n'])
                .map(str::trim)
                .filter(|line| !line.is_empty() && !line.starts_with('#'));
            (Value::Null, lines.map(Into::into).collect())
        }
    };
    let line = |entry: Value| match entry {
        Value::String(line) => Ok(line.try_into()?),
        Value::Object(keys) => Ok(as_line(&keys, &defaults).ok_or(PromptsError::NoPrompt)?.try_into()?),
        _ => Err(PromptsError::EntryType),
    };
    entries.into_iter().map(line).collect()
}

fn as_line(keys: &Map<String, Value>, defaults: &Value) -> Option<String> {
    let to_text = |key: &str| {
        keys.get(key).or(defaults.get(key)).map(|value| value.as_str().map_or(value.to_string(), Into::into))
    };
    let options = OPTIONS.iter().filter_map(|(key, letter)| Some(format!(" --{letter} {}", to_text(key)?)));
    Some(to_text("prompt")? + &options.collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::{GenerationConfig, Sampler, Samples, Size};

    #[test]
    fn the_three_kinds_of_file_say_the_same() {
        let files = [
            (
                "txt",
                "# beach\r\n\r\nsks dog --n blurry, bad --w 768 --d 7 --s 24 --l 6 --ss k_euler_a --g 3.5\r\n",
            ),
            (
                "json",
                r#"[{"prompt": "sks dog", "negative_prompt": "blurry, bad", "width": 768, "seed": 7, "sample_steps": 24, "scale": 6, "sample_sampler": "euler_a"}]"#,
            ),
            (
                "toml",
                "[prompt]\nnegative_prompt = 'blurry, bad'\nscale = 6\nwidth = 512\nsample_steps = 24\n[[prompt.subset]]\nprompt = 'sks dog'\nwidth = 768\nseed = 7\nsample_sampler = 'Euler a'",
            ),
        ];
        let expected = GenerationConfig {
            prompt: "sks dog".into(),
            negative_prompt: "blurry, bad".into(),
            size: Size { width: 768, height: 512 },
            seed: Some(7),
            steps: 24,
            guidance: 6.0,
            sampler: Sampler::EulerA,
        };
        for (extension, text) in files {
            let [only] = &parse(text, extension).unwrap()[..] else { panic!("{extension}") };
            assert_eq!(
                Samples::default().generation(only, Size { width: 512, height: 512 }),
                expected,
                "{extension}"
            );
        }
    }
}
