//! Imports what is particular to the flow-matching families in sd-scripts and musubi-tuner.

use coord_model::families::flow::Kind;
use toml::Value;

use super::options::{KohyaOptions, parse_value};
use super::{ImportError, Importer};

/// Words in the names of scripts and network modules. `flux_kontext` must not count as `flux`, so these come first.
const OTHER_FAMILIES: &str =
    "sd3 lumina hunyuan hv_ wan_ lora_wan fpack framepack kontext hidream ideogram kandinsky";
const FAMILIES: [(&str, Kind); 6] = [
    ("zimage", Kind::ZImage),
    ("flux_2", Kind::Klein),
    ("flux", Kind::Flux1),
    ("qwen_image", Kind::QwenImage),
    ("krea2", Kind::Krea2),
    ("anima", Kind::Anima),
];
/// The keys that a flow-matching job must not have, each with the value at which it does nothing and what it sets.
const LACKING: [(&str, &str, &str); 10] = [
    ("train.text_encoder_2_learning_rate", "0", "the text encoder's rate"),
    ("train.weighted_captions", "false", "weighted_captions"),
    ("lora.norms", "false", "train_norm"),
    ("train.text_encoder_learning_rate", "0", "the text encoder's rate"),
    ("train.clip_skip", "1", "clip_skip"),
    ("train.max_tokens", "75", "max_token_length"),
    ("loss.min_snr_gamma", "0", "min_snr_gamma"),
    ("loss.noise_offset", "0", "noise_offset"),
    ("lora.conv_rank", "0", "conv_dim"),
    ("lora.conv_alpha", "1", "conv_alpha"),
];

/// The family that `clues` name, or `None` for Stable Diffusion.
pub(super) fn family(clues: &str, options: &KohyaOptions) -> Result<Option<Kind>, ImportError> {
    let kind = FAMILIES.into_iter().find(|(word, _)| clues.contains(word)).map(|(_, kind)| kind);
    let variant = ["model_version", "model_type"].into_iter().find_map(|name| options.peek(name));
    let other = match (kind, variant) {
        (Some(Kind::Klein), None) => Some("FLUX.2 dev".into()),
        (Some(kind), Some(variant))
            if !["klein", "original", "flux"].iter().any(|own| variant.starts_with(own)) =>
        {
            Some(format!("{} {variant}", kind.name().trim_end_matches(" klein")))
        }
        _ => None,
    };
    let named = OTHER_FAMILIES.split(' ').find(|word| clues.contains(word));
    match named.map(|word| word.trim_start_matches("lora_").trim_end_matches('_').into()).or(other) {
        Some(other) => Err(ImportError::UnsupportedFamily(other)),
        None => Ok(kind),
    }
}

impl Importer<'_> {
    /// sd-scripts trains FLUX.1 and Anima, and musubi-tuner the others.
    pub(super) fn is_musubi(&self) -> bool {
        self.flow.is_some_and(|kind| !matches!(kind, Kind::Flux1 | Kind::Anima))
    }

    pub(super) fn flow_model(&mut self, kind: Kind) {
        self.put("model.base", "model.safetensors", "");
        let (named, vae) =
            (self.take_first(&["dit", "pretrained_model_name_or_path"]), self.take_first(&["ae", "vae"]));
        match self.import_options.base.map(str::to_owned).or(named) {
            Some(base) => self.name_model("model.base", &base, "the model"),
            None => self.note(format!("no model was named; set `base` to {}", kind.name())),
        }
        let mut encoders = Vec::new();
        for option in ["text_encoder", "clip_l", "t5xxl"] {
            encoders.extend(self.options.take(option).map(|written| self.model_name(&written, option)));
        }
        match &encoders[..] {
            [] => self.note(format!(
                "unless `base` is a whole pipeline, set `text_encoder` to {}",
                kind.parts().text_encoder
            )),
            [only] => self.put("model.text_encoder", only.as_str(), "text_encoder"),
            _ => self.put("model.text_encoder", encoders, "clip_l and t5xxl"),
        }
        if let Some(tokenizer) = self.options.take("t5_tokenizer_path") {
            self.name_model("model.tokenizer", &tokenizer, "t5_tokenizer_path");
        }
        // This is how musubi-tuner's users load Z-Image Turbo's training adapter.
        if let Some(adapter) = (kind == Kind::ZImage).then(|| self.options.take("base_weights")).flatten() {
            self.name_model("model.assistant", &adapter, "base_weights");
            self.note("base_weights is now `assistant`, which acts in training and not in samples");
        }
        match vae {
            Some(vae) => self.name_model("model.vae", &vae, "vae"),
            None => {
                self.note(format!("unless `base` is a whole pipeline, set `vae` to {}", kind.parts().vae))
            }
        }
    }

    pub(super) fn flow_loss(&mut self, kind: Kind) {
        let default_sampling = if kind == Kind::Anima { "sigmoid" } else { "sigma" };
        let sampling = self.options.take("timestep_sampling").unwrap_or(default_sampling.into());
        let scheme = self.options.peek("weighting_scheme").unwrap_or("none".into());
        let is_schnell =
            self.builder.get("model.base").is_some_and(|base| base.to_string().contains("schnell"));
        let (is_sigma, is_flux1) = (sampling == "sigma", kind == Kind::Flux1);
        let is_logit_normal = is_sigma && scheme == "logit_normal";
        let mut take = |applies, name, default: &str| self.take_if(applies, name).unwrap_or(default.into());
        let shift = parse_value(&take(
            is_sigma || sampling == "shift",
            "discrete_flow_shift",
            if is_flux1 { "3" } else { "1" },
        ));
        let scale = take(!is_sigma && sampling != "uniform", "sigmoid_scale", "1");
        let (mean, deviation) =
            (take(is_logit_normal, "logit_mean", "0"), take(is_logit_normal, "logit_std", "1"));
        let prediction = take(is_flux1, "model_prediction_type", "sigma_scaled");
        let guidance = take(is_flux1 && !is_schnell, "guidance_scale", "3.5");
        take(is_logit_normal, "weighting_scheme", "");
        let own_line = match kind {
            Kind::QwenImage => "qwen_shift",
            Kind::Krea2 => "krea2_shift",
            Kind::Klein => "flux2_shift",
            _ => "flux_shift",
        };
        let (deviation, shift) = match sampling.as_str() {
            "uniform" => (None, 1.into()),
            "sigmoid" => (Some(scale), 1.into()),
            "shift" => (Some(scale), shift),
            "sigma" if scheme == "logit_normal" => {
                // kohya's values index the timesteps from the noisiest, which mirrors their distribution.
                if let Some(mean) = mean.parse().ok().filter(|&mean: &f64| mean != 0.0) {
                    self.put("loss.logit_mean", -mean, "logit_mean");
                }
                (Some(deviation), shift)
            }
            "sigma" => (None, shift),
            other => {
                if other != own_line {
                    self.report_dropped(
                        &format!("timestep_sampling = {other}"),
                        format!("the nearest here is {own_line}"),
                    );
                }
                (Some(scale), "resolution".into())
            }
        };
        self.put_noise_levels(deviation.as_deref(), shift);
        if !["none", "uniform", "logit_normal"].contains(&scheme.as_str()) {
            self.report_dropped(
                &format!("weighting_scheme = {scheme}"),
                "every noise level has the same weight",
            );
        }
        if kind == Kind::Flux1 && prediction != "raw" {
            self.report_dropped(
                &format!("model_prediction_type = {prediction}"),
                "coord trains as \"raw\" does",
            );
        }
        if is_flux1 && self.options.take_flag("apply_t5_attn_mask") {
            self.report_dropped(
                "apply_t5_attn_mask",
                "coord attends to T5's padding, as ComfyUI and diffusers do",
            );
        }
        if let Some(length) = self
            .take_set_if(is_flux1, "t5xxl_max_token_length")
            .filter(|length| parse_value(length) != 512.into())
        {
            self.report_dropped(
                &format!("t5xxl_max_token_length = {length}"),
                "coord pads to the model's own length",
            );
        }
        if is_flux1 && !is_schnell {
            self.put("loss.guidance", parse_value(&guidance), "guidance_scale");
        }
    }

    /// The noise levels are logit-normal with this `deviation`, or else uniform.
    pub(super) fn put_noise_levels(&mut self, deviation: Option<&str>, shift: Value) {
        self.put("loss.timestep_sampling", if deviation.is_some() { "logit_normal" } else { "uniform" }, "");
        if let Some(deviation) = deviation.map(parse_value).filter(|deviation| *deviation != 1.into()) {
            self.put("loss.logit_std", deviation, "sigmoid_scale");
        }
        self.put("loss.shift", shift, "discrete_flow_shift");
    }

    pub(super) fn drop_what_flow_matching_lacks(&mut self) {
        let Some(kind) = self.flow else { return };
        for (key, idle, option) in LACKING {
            if let Some(value) = self.builder.remove(key).filter(|value| *value != parse_value(idle)) {
                self.report_dropped(
                    &format!("{option} = {value}"),
                    format!("coord does not have it for {}", kind.name()),
                );
            }
        }
        // Those trainers always generate with Euler's method.
        if self.builder.get("samples.at_start").is_some() {
            self.put("samples.sampler", "euler", "");
        }
    }
}
