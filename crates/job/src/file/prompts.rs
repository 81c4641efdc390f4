//! kohya's files of sample prompts: lines, TOML or JSON.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::settings::{SamplePrompt, ValueError};
use crate::{ReadError, text};

const OPTIONS: [(&str, &str); 9] = [
    ("negative_prompt", "n"),
    ("width", "w"),
    ("height", "h"),
    ("seed", "d"),
    ("sample_steps", "s"),
    ("scale", "l"),
    ("guidance_scale", "g"),
    ("discrete_flow_shift", "fs"),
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
        _ => (Value::Null, prompt_lines(text).into_iter().map(Into::into).collect()),
    };
    let line = |entry: Value| match entry {
        Value::String(line) => Ok(line.try_into()?),
        Value::Object(keys) => Ok(as_line(&keys, &defaults).ok_or(PromptsError::NoPrompt)?.try_into()?),
        _ => Err(PromptsError::EntryType),
    };
    entries.into_iter().map(line).collect()
}

/// A line that begins with an option continues the prompt above it, as when an editor has wrapped a long one.
fn prompt_lines(text: &str) -> Vec<String> {
    let mut prompts: Vec<String> = Vec::new();
    for line in text::lines(text).filter(|line| !line.starts_with('#')) {
        match prompts.last_mut() {
            Some(above) if line.starts_with("--") => *above += &format!(" {line}"),
            // The options need a space before them, and then belong to an empty prompt.
            None if line.starts_with("--") => prompts.push(format!(" {line}")),
            _ => prompts.push(line.into()),
        }
    }
    prompts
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
    fn options_below_a_prompt_are_its_own_and_the_nearest_size_and_sampler_are_taken() {
        let [ball, star] =
            &parse("a red ball\r\n --w 100 --h 75\r\n--ss k_dpm_2_a\r\na star", "txt").unwrap()[..]
        else {
            panic!()
        };
        let generation = Samples::default().generation(ball, Size { width: 512, height: 512 });
        assert_eq!(
            (&*generation.prompt, generation.size, generation.sampler),
            ("a red ball", Size { width: 96, height: 72 }, Sampler::EulerA)
        );
        assert_eq!(
            ball.substitutions(),
            [
                "`--w 100` becomes `--w 96`",
                "`--h 75` becomes `--h 72`",
                "`--ss k_dpm_2_a` becomes `--ss euler_a`"
            ]
        );
        assert_eq!(star.substitutions(), [""; 0]);
        for kohyas in ["pndm", "lms", "k_lms", "heun", "dpm_2", "dpmsolver", "dpmsingle", "DPM++ 2M Karras"] {
            assert_eq!(
                parse(&format!("a --ss {kohyas}"), "txt").unwrap()[0].substitutions().len(),
                1,
                "{kohyas}"
            );
        }
        assert!(parse("a --ss fastest", "txt").is_err());
    }

    #[test]
    fn the_three_kinds_of_file_say_the_same() {
        let files = [
            (
                "txt",
                "# beach\r\n\r\nsks dog --n blurry, bad --w 768 --d 7 --s 24 --l 6 --ss k_euler_a --g 3.5 --fs 2\r\n",
            ),
            (
                "json",
                r#"[{"prompt": "sks dog", "negative_prompt": "blurry, bad", "width": 768, "seed": 7, "sample_steps": 24, "scale": 6, "guidance_scale": 3.5, "discrete_flow_shift": 2, "sample_sampler": "euler_a"}]"#,
            ),
            (
                "toml",
                "[prompt]\nnegative_prompt = 'blurry, bad'\nscale = 6\nguidance_scale = 3.5\ndiscrete_flow_shift = 2\nwidth = 512\nsample_steps = 24\n[[prompt.subset]]\nprompt = 'sks dog'\nwidth = 768\nseed = 7\nsample_sampler = 'Euler a'",
            ),
        ];
        let expected = GenerationConfig {
            prompt: "sks dog".into(),
            negative_prompt: "blurry, bad".into(),
            size: Size { width: 768, height: 512 },
            seed: Some(7),
            steps: 24,
            guidance: 6.0,
            guidance_input: Some(3.5),
            shift: Some(2.0),
            strength: 1.0,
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
