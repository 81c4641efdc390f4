//! The PNG text in which A1111 records how an image was generated, and which ComfyUI and Civitai read.

use image::RgbImage;

use crate::Manifest;
use crate::settings::{GenerationConfig, Method, Sampler};

const KEYWORD: &str = "parameters";

impl Manifest {
    /// The text for the sample of `generation` after `step`.
    pub fn sample_parameters(&self, generation: &GenerationConfig, step: u32) -> String {
        let GenerationConfig { prompt, negative_prompt, size, steps, guidance, strength, .. } = generation;
        let sampler = match generation.sampler {
            Sampler::Ddim => "DDIM",
            Sampler::Euler => "Euler",
            Sampler::EulerA => "Euler a",
            Sampler::Dpmpp2m => "DPM++ 2M",
        };
        let is_lora = self.settings.method == Method::Lora;
        let fields = [
            ("Steps", Some(steps.to_string())),
            ("Sampler", Some(sampler.into())),
            ("CFG scale", Some(guidance.to_string())),
            ("Distilled CFG Scale", generation.guidance_input.map(|guidance| guidance.to_string())),
            ("Seed", generation.seed.map(|seed| seed.to_string())),
            ("Size", Some(format!("{}x{}", size.width, size.height))),
            ("Model", Some(self.model.name.clone())),
            ("Job", Some(self.name.to_string())),
            (
                "Training step",
                Some(step.saturating_add(self.sample_numbering.unwrap_or_default().step).to_string()),
            ),
            ("LoRA strength", is_lora.then(|| strength.to_string())),
            ("Version", Some(concat!("coord ", env!("CARGO_PKG_VERSION")).into())),
        ];
        // A1111 writes a value that has one of its separators as a JSON string.
        let field = |(name, value): (&str, Option<String>)| {
            let quote = |text: String| {
                if text.contains([',', ':', '\n']) { serde_json::json!(text).to_string() } else { text }
            };
            Some(format!("{name}: {}", quote(value?)))
        };
        let negative = Some(negative_prompt)
            .filter(|text| !text.is_empty())
            .map(|text| format!("\nNegative prompt: {text}"));
        let fields = Vec::from_iter(fields.into_iter().filter_map(field)).join(", ");
        format!("{prompt}{}\n{fields}", negative.unwrap_or_default())
    }
}

/// Like Pillow, this writes `parameters` as Latin-1 if it can, and otherwise as UTF-8.
pub fn png(image: &RgbImage, parameters: Option<String>) -> Result<Vec<u8>, png::EncodingError> {
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut bytes, image.width(), image.height());
    encoder.set_color(png::ColorType::Rgb);
    encoder.set_compression(png::Compression::Fast);
    match parameters.map(|text| text.replace('\0', "")) {
        Some(text) if text.chars().all(|letter| u8::try_from(letter).is_ok()) => {
            encoder.add_text_chunk(KEYWORD.into(), text)?
        }
        Some(text) => encoder.add_itxt_chunk(KEYWORD.into(), text)?,
        None => {}
    }
    let mut writer = encoder.write_header()?;
    writer.write_image_data(image.as_raw())?;
    writer.finish()?;
    Ok(bytes)
}
