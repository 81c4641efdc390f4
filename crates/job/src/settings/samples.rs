use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::numbers::RawValue;
use super::{Count, MAX_STEPS, NonNegative, Size, ValueError};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Samples {
    /// Up to 100 prompts, sampled at the end of the job. kohya's options may follow each: `--n`, `--w`,
    /// `--h`, `--d`, `--s`, `--l`, `--ss`, a LoRA's strength `--am`, FLUX.1 dev's guidance `--g`, and flow matching's shift `--fs`.
    /// Without `--d`, the first prompt's seed is `seed`, the second's is one more, and so on. Sizes are rounded
    /// down to a multiple of 8, or 16 for flow matching, and the nearest sampler is taken, with a warning.
    pub prompts: Vec<SamplePrompt>,
    /// More prompts, in kohya's `.txt`, `.toml` or `.json`.
    #[serde(skip_serializing)]
    pub file: Option<PathBuf>,
    /// For prompts without `--n`.
    pub negative_prompt: String,
    /// Also sample every so many steps.
    pub every: Option<Count<1, MAX_STEPS>>,
    /// Also sample every so many epochs.
    pub every_epochs: Option<Count<1, MAX_STEPS>>,
    /// Also sample before the first step.
    pub at_start: bool,
    /// `"ddim"`, `"euler"`, `"euler_a"` or `"dpm++2m"`.
    pub sampler: Sampler,
    /// Sampling steps, for prompts without `--s`.
    /// Default: 30, or [the family's](flow-models.md#defaults).
    pub steps: Option<Count<1, 1000>>,
    /// The guidance scale, for prompts without `--l`. 1 turns guidance off.
    /// Default: 7.5, or the family's.
    pub guidance: Option<NonNegative>,
}

impl Default for Samples {
    fn default() -> Self {
        Self {
            prompts: Vec::new(),
            file: None,
            negative_prompt: String::new(),
            every: None,
            every_epochs: None,
            at_start: true,
            sampler: Sampler::Ddim,
            steps: None,
            guidance: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", rename_all = "snake_case")]
pub enum Sampler {
    Ddim,
    Euler,
    EulerA,
    Dpmpp2m,
}

impl TryFrom<String> for Sampler {
    type Error = ValueError;

    /// Accepts the spellings of kohya, A1111 and ComfyUI.
    fn try_from(name: String) -> Result<Self, Self::Error> {
        match name
            .to_lowercase()
            .trim_start_matches("k_")
            .replace([' ', '_'], "")
            .replace("++", "pp")
            .as_str()
        {
            "ddim" => Ok(Self::Ddim),
            "euler" => Ok(Self::Euler),
            "eulera" | "eulerancestral" => Ok(Self::EulerA),
            "dpmpp2m" | "dpmsolverpp" => Ok(Self::Dpmpp2m),
            _ => Err(ValueError::Sampler),
        }
    }
}

/// The settings for generating one image.
#[derive(Clone, Debug, PartialEq)]
pub struct GenerationConfig {
    pub prompt: String,
    pub negative_prompt: String,
    pub size: Size,
    pub seed: Option<u64>,
    pub steps: u32,
    pub guidance: f64,
    /// kohya's `--g`. A model with a guidance input takes this instead of `guidance`.
    pub guidance_input: Option<f64>,
    /// musubi-tuner's `--fs`, which replaces the shift of a flow-matching model's scheduler.
    pub shift: Option<f64>,
    /// The factor on a LoRA's change to the weights: kohya's `--am`.
    pub strength: f64,
    pub sampler: Sampler,
}

/// A prompt, which kohya's options may follow: `a dog --n blurry --w 768 --d 7`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct SamplePrompt(String);

impl TryFrom<String> for SamplePrompt {
    type Error = ValueError;

    fn try_from(line: String) -> Result<Self, Self::Error> {
        Samples::default().defaults(Size { width: 512, height: 512 }).apply_line(&line)?;
        Ok(Self(line))
    }
}

pub fn parse_strength(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|strength| (-10.0..=10.0).contains(strength))
}

impl SamplePrompt {
    /// The same prompt at this strength, and with this seed unless it has its own.
    pub fn with_strength(&self, strength: f64, seed: u64) -> Self {
        let has_seed = Samples::default().generation(self, Size { width: 512, height: 512 }).seed.is_some();
        let seed = if has_seed { String::new() } else { format!(" --d {seed}") };
        Self(format!("{}{seed} --am {strength}", self.0))
    }

    /// The options that are replaced by the nearest that coord has, in words for a warning.
    pub fn substitutions(&self) -> Vec<String> {
        Samples::default().defaults(Size { width: 512, height: 512 }).apply_line(&self.0).unwrap_or_default()
    }
}

impl Sampler {
    /// The most similar sampler to one of another tool's that coord lacks, and its name.
    fn nearest(name: &str) -> Option<(Self, &'static str)> {
        let name = name.to_lowercase().replace([' ', '-'], "_");
        let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        let kinds = [
            // These add fresh noise at every step.
            (
                name.ends_with("_a") || has(&["_a_", "ancestral", "sde", "ddpm", "lcm"]),
                (Self::EulerA, "euler_a"),
            ),
            (has(&["ddim", "pndm", "plms"]), (Self::Ddim, "ddim")),
            (has(&["dpm", "lms", "unipc", "uni_pc", "deis"]), (Self::Dpmpp2m, "dpm++2m")),
            (has(&["euler", "heun"]), (Self::Euler, "euler")),
        ];
        kinds.into_iter().find_map(|(applies, sampler)| applies.then_some(sampler))
    }
}

impl Samples {
    pub(crate) fn steps(&self) -> Count<1, 1000> {
        self.steps.unwrap_or(Count::of::<30>())
    }

    pub(crate) fn guidance(&self) -> NonNegative {
        self.guidance.unwrap_or(NonNegative(7.5))
    }

    /// Rounds the sizes that the prompts ask for down to `multiple`, and returns the changes in words for a warning.
    pub(crate) fn round_sizes(&mut self, multiple: u32) -> Vec<String> {
        let (unset, mut changes) = (Size { width: 0, height: 0 }, Vec::new());
        let sizes = Vec::from_iter(self.prompts.iter().map(|prompt| self.generation(prompt, unset).size));
        for (SamplePrompt(line), size) in self.prompts.iter_mut().zip(sizes) {
            for (letter, side) in [("w", size.width), ("h", size.height)] {
                if side % multiple != 0 {
                    // A later option overrides an earlier one.
                    let rounded = format!("--{letter} {}", side - side % multiple);
                    changes.push(format!("`--{letter} {side}` becomes `{rounded}`"));
                    *line = format!("{line} {rounded}");
                }
            }
        }
        changes
    }

    fn defaults(&self, size: Size) -> GenerationConfig {
        let (steps, guidance, negative_prompt) =
            (self.steps().get(), self.guidance().get(), self.negative_prompt.clone());
        GenerationConfig {
            prompt: String::new(),
            negative_prompt,
            size,
            seed: None,
            steps,
            guidance,
            guidance_input: None,
            shift: None,
            strength: 1.0,
            sampler: self.sampler,
        }
    }

    pub fn generation(&self, prompt: &SamplePrompt, size: Size) -> GenerationConfig {
        let mut generation = self.defaults(size);
        // This cannot fail, since the prompt was checked when it was read.
        let _ = generation.apply_line(&prompt.0);
        generation
    }
}

impl GenerationConfig {
    /// Returns the substitutions that it made.
    fn apply_line(&mut self, line: &str) -> Result<Vec<String>, ValueError> {
        let (mut parts, mut substitutions) = (line.split(" --"), Vec::new());
        self.prompt = parts.next().unwrap_or_default().trim().into();
        for option in parts.map(str::trim) {
            let (letter, value) = option.split_once(' ').unwrap_or((option, ""));
            let used = self.set(letter, value.trim()).map_err(|cause| ValueError::PromptOption {
                option: option.into(),
                cause: Box::new(cause),
            })?;
            substitutions.extend(used.map(|used| format!("`--{option}` becomes `--{letter} {used}`")));
        }
        Ok(substitutions)
    }

    /// Returns the value that it used instead, if any.
    fn set(&mut self, letter: &str, value: &str) -> Result<Option<String>, ValueError> {
        let raw = RawValue::Text(value.into());
        match letter {
            "n" => self.negative_prompt = value.into(),
            "w" | "h" => {
                let asked = Count::<16, 4096>::try_from(raw)?.get();
                let side = if letter == "w" { &mut self.size.width } else { &mut self.size.height };
                *side = asked / 8 * 8;
                return Ok((*side != asked).then(|| side.to_string()));
            }
            "d" => {
                let seed = value.parse().or_else(|_| value.parse::<i64>().map(i64::cast_unsigned));
                self.seed = Some(seed.map_err(|_| ValueError::Integer)?);
            }
            "s" => self.steps = Count::<1, 1000>::try_from(raw)?.get(),
            "l" => self.guidance = NonNegative::try_from(raw)?.get(),
            // Stable Diffusion ignores these two options, so a value that is no number is no error.
            "g" => self.guidance_input = NonNegative::try_from(raw).ok().map(NonNegative::get),
            "fs" => self.shift = value.parse().ok().filter(|shift| (0.01..=100.0).contains(shift)),
            // kohya takes a list, with a factor for each of several networks.
            "am" => self.strength = value.split(',').next().and_then(parse_strength).unwrap_or(1.0),
            "ss" => match value.to_owned().try_into() {
                Ok(sampler) => self.sampler = sampler,
                Err(unknown) => {
                    let (sampler, name) = Sampler::nearest(value).ok_or(unknown)?;
                    self.sampler = sampler;
                    return Ok(Some(name.into()));
                }
            },
            // Like kohya's trainer, this ignores unknown options, since prompt files also serve other model
            // families.
            _ => {}
        }
        Ok(None)
    }
}
