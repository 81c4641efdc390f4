//! Imports an ai-toolkit config. Where it leaves a setting out, ai-toolkit's default is written.

use coord_model::families::flow::Kind;
use toml::Value;

use super::options::{is_off, parse_value};
use super::{ImportError, Importer};
use crate::settings::Method;

impl Importer<'_> {
    pub(super) fn ai_toolkit(&mut self) -> Result<(), ImportError> {
        let is_trainer =
            |kind: String| ["sd_trainer", "ui_trainer", "diffusion_trainer"].contains(&kind.as_str());
        let base = self
            .options
            .take("model.name_or_path")
            .filter(|_| self.options.take("type").is_some_and(is_trainer));
        let base = base.ok_or(ImportError::NoSettings)?;
        self.flow = self.architecture()?;
        if let Some(name) = self.options.take("name") {
            self.put("name", name, "name");
        }
        self.name_model("model.base", self.import_options.base.unwrap_or(&base), "model.name_or_path");
        let is_needed = !self.options.has("model.te_name_or_path") || !self.options.has("model.vae_path");
        let parts = self.take_if(is_needed, "model.extras_name_or_path").filter(|parts| *parts != base);
        for (option, key) in
            [("model.te_name_or_path", "model.text_encoder"), ("model.vae_path", "model.vae")]
        {
            if let Some(part) = self.options.take(option).or(parts.clone()) {
                self.name_model(key, &part, option);
            }
        }
        if let Some(assistant) = self.options.take("model.assistant_lora_path") {
            self.put("model.assistant", assistant, "model.assistant_lora_path");
        }
        let (method, trigger) = (self.ai_toolkit_network(), self.options.take("trigger_word"));
        self.folders(trigger.as_deref());
        self.train_table(method);
        self.sample_table(trigger.as_deref().unwrap_or_default());
        self.copy_options(&[("save.save_every", "output.every")]);
        if let Some(kind) = self.options.take("save.dtype") {
            self.put("output.precision", kind.replace("bfloat", "bf").replace("float", "fp"), "save.dtype");
        }
        if let Some(folder) = self.options.take("training_folder") {
            self.note(format!("training_folder: the results go to out/NAME, unless you pass --out {folder}"));
        }
        Ok(())
    }

    fn architecture(&mut self) -> Result<Option<Kind>, ImportError> {
        let flags = [("flux", "flux"), ("xl", "sdxl"), ("v2", "sd2"), ("v3", "sd3"), ("lumina2", "lumina2")];
        let mut name = self.options.take("model.arch");
        for (flag, family) in flags {
            name =
                self.take_set_if(name.is_none(), &format!("model.is_{flag}")).map(|_| family.into()).or(name);
        }
        let name = name.unwrap_or("sd1".into());
        if self.options.take_flag("model.is_v_pred") {
            self.put("model.prediction", "v", "model.is_v_pred");
        }
        // The web interface appends a variant, as in `zimage:turbo`.
        Ok(Some(match name.split(':').next().unwrap_or_default() {
            "sd1" | "sd15" | "sd2" | "sdxl" => return Ok(None),
            "zimage" => Kind::ZImage,
            "flux2_klein_4b" | "flux2_klein_9b" => Kind::Klein,
            "flux" => Kind::Flux1,
            "qwen_image" => Kind::QwenImage,
            "krea2" => Kind::Krea2,
            "anima" => Kind::Anima,
            _ => return Err(ImportError::UnsupportedFamily(name)),
        }))
    }

    fn ai_toolkit_network(&mut self) -> Method {
        let (kind, rank) =
            (self.options.take("network.type"), self.take_first(&["network.rank", "network.linear"]));
        if kind.is_none() && rank.is_none() {
            self.put("method", "full", "");
            return Method::Full;
        }
        let kind = kind.unwrap_or("lora".into()).to_lowercase();
        match kind.as_str() {
            "lora" | "locon" => {}
            "dora" => self.put("lora.dora", true, ""),
            "lokr" => self.put("lora.kind", "lokr", ""),
            _ => self.report_dropped(
                &format!("network.type = {kind}"),
                "coord trains LoRA, LoKr and LoHa, so this is a LoRA of the same rank",
            ),
        }
        self.put("lora.rank", parse_value(&rank.unwrap_or("4".into())), "network.linear");
        if let Some(factor) =
            self.take_set_if(kind == "lokr", "network.lokr_factor").filter(|factor| factor != "-1")
        {
            self.put("lora.factor", parse_value(&factor), "network.lokr_factor");
        }
        if self.take_set_if(kind == "lokr", "network.lokr_full_rank").is_some() {
            self.put("lora.full_matrix", true, "");
        }
        for (option, key) in [("only_if_contains", "lora.include"), ("ignore_if_contains", "lora.exclude")] {
            for part in self.options.take_list(&format!("network.network_kwargs.{option}")) {
                self.append(key, format!("/{}/", regex::escape(&part)).into(), option);
            }
        }
        let scales = [("network.alpha", "lora.alpha"), ("network.linear_alpha", "lora.alpha")];
        let convolutions = [("network.conv", "lora.conv_rank"), ("network.conv_alpha", "lora.conv_alpha")];
        if self.flow.is_some() {
            // For a transformer, ai-toolkit ignores these and sets alpha to the rank.
            self.ignore(&Vec::from_iter(scales.iter().chain(&convolutions).map(|pair| pair.0)));
        } else {
            self.put("lora.alpha", 1, "");
            self.copy_options(&[scales, convolutions].concat());
        }
        self.copy_options(&[("network.dropout", "lora.dropout")]);
        self.start_from("network.pretrained_lora_path");
        Method::Lora
    }

    fn folders(&mut self, trigger: Option<&str>) {
        for dataset in std::mem::take(&mut self.options.subsets) {
            let rest = std::mem::replace(&mut self.options, dataset);
            let folder = self
                .take_first(&["folder_path", "dataset_path"])
                .map(|written| self.path(&written, "folder_path"));
            match (folder, self.options.take_flag("is_reg")) {
                (Some(folder), false) => self.folder(&folder, trigger),
                (Some(folder), true) if self.builder.get("prior.images").is_none() => {
                    self.put("prior.images", folder, "folder_path");
                    self.options
                        .take("default_caption")
                        .into_iter()
                        .for_each(|text| self.put("prior.prompt", text, "default_caption"));
                    self.note("each step trains as many class images as images, where ai-toolkit alternates between them");
                    self.ignore(&["resolution", "caption_ext", "buckets", "num_repeats"]);
                }
                _ => {
                    self.report_dropped("a dataset", "it names no folder, or is a second one of class images")
                }
            }
            let unread = std::mem::replace(&mut self.options, rest);
            self.report_rest(unread);
        }
        if self.builder.get("data.images").is_none() {
            self.put("data.images", "images", "");
            self.note("no images were named; set `images` to their folder");
        }
        if trigger.is_some() {
            self.note("trigger_word goes before every caption; remove `caption_prefix` if they have it, and replace any [trigger] in them");
        }
    }

    /// ai-toolkit trains on every image at each of a dataset's resolutions, so each gets a `[[data]]` table.
    fn folder(&mut self, folder: &str, trigger: Option<&str>) {
        let resolutions = Some(self.options.take_list("resolution")).filter(|list| !list.is_empty());
        let (trigger, masks) =
            (self.options.take("trigger_word").or(trigger.map(Into::into)), self.take_path("mask_path"));
        let unread = self.options.clone();
        for resolution in resolutions.unwrap_or(vec!["512".into()]).iter().map(|side| parse_value(side)) {
            self.options = unread.clone();
            self.builder.open("data");
            self.put("data.images", folder, "folder_path");
            self.put("data.repeats", 1, "");
            self.put("data.resolution", resolution, "resolution");
            let extension =
                self.options.take("caption_ext").map(|own| format!(".{}", own.trim_start_matches('.')));
            // An image without a caption gets the trigger alone, which is its prefix.
            let prompt = self.options.take("default_caption").or(trigger.as_ref().map(|_| String::new()));
            let texts = [
                ("default_caption", "data.prompt", prompt),
                ("trigger_word", "data.caption_prefix", trigger.clone()),
                ("caption_ext", "data.caption_extension", extension),
                (
                    "mask_path",
                    "data.mask",
                    self.options.take_flag("alpha_mask").then(|| "alpha".into()).or(masks.clone()),
                ),
                ("random_crop", "data.crop", self.options.take_flag("random_crop").then(|| "random".into())),
            ];
            for (option, key, text) in texts {
                text.into_iter().for_each(|text| self.put(key, text, option));
            }
            self.copy_options(&[
                ("num_repeats", "data.repeats"),
                ("shuffle_tokens", "data.shuffle_tags"),
                ("keep_tokens", "data.keep_tags"),
                ("token_dropout_rate", "data.tag_dropout"),
                ("caption_dropout_rate", "data.caption_dropout"),
                ("flip_x", "data.flip"),
            ]);
        }
        if self.options.take("buckets").is_none_or(|value| value != "false") {
            self.put("buckets.upscale", false, "");
        }
    }

    fn train_table(&mut self, method: Method) {
        let factors = ["batch_size", "gradient_accumulation", "gradient_accumulation_steps"].map(|name| {
            self.options.take_set(&format!("train.{name}")).map_or(1.0, |own| own.parse().unwrap_or(f64::NAN))
        });
        self.put(
            "train.batch",
            parse_value(&factors.iter().product::<f64>().to_string()),
            "train.batch_size",
        );
        self.put("train.steps", 1000, "");
        let rate = parse_value(&self.options.take("train.lr").unwrap_or("1e-6".into()));
        self.put("train.learning_rate", rate.clone(), "train.lr");
        if self.options.take_flag("train.train_text_encoder") {
            self.put("train.text_encoder_learning_rate", rate, "train.train_text_encoder");
        }
        self.copy_options(&[
            ("train.steps", "train.steps"),
            ("train.lr_scheduler", "train.schedule"),
            ("train.max_grad_norm", "train.max_grad_norm"),
            ("train.min_snr_gamma", "loss.min_snr_gamma"),
            ("train.noise_offset", "loss.noise_offset"),
            ("training_seed", "train.seed"),
        ]);
        let has_ema = self.options.take_flag("train.ema_config.use_ema");
        let decay = self.take_if(has_ema, "train.ema_config.ema_decay");
        if has_ema {
            self.put("train.ema", parse_value(&decay.unwrap_or("0.999".into())), "ema_decay");
        }
        match self.options.take("train.train_unet") {
            Some(value) if is_off(&value) => self.append("lora.exclude", "unet".into(), "train.train_unet"),
            Some(_) => self.unused.push(("that is the default", "train.train_unet".into())),
            None => {}
        }
        self.weight_types(method);
        self.ai_toolkit_optimizer(method);

        let sampling = self.take_if(self.flow.is_some(), "train.timestep_type").unwrap_or("sigmoid".into());
        let Some(kind) = self.flow else { return };
        let shift: Value =
            if matches!(kind, Kind::ZImage | Kind::Anima) { 3.into() } else { "resolution".into() };
        match sampling.as_str() {
            "sigmoid" => self.put_noise_levels(Some("1"), 1.into()),
            "shift" | "flux_shift" => self.put_noise_levels(None, shift),
            other => {
                if other != "linear" {
                    self.report_dropped(
                        &format!("train.timestep_type = {other}"),
                        "the nearest here is \"uniform\"",
                    );
                }
                self.put_noise_levels(None, 1.into());
            }
        }
    }

    fn ai_toolkit_optimizer(&mut self, method: Method) {
        let name = self.options.take("train.optimizer").unwrap_or("adamw".into()).to_lowercase();
        // ai-toolkit passes these itself.
        let defaults: &[_] = match name.as_str() {
            "adafactor" => &[("relative_step", "false"), ("scale_parameter", "false")],
            own if own.starts_with("lion") => &[],
            _ => &[("eps", "1e-6")],
        };
        let given = self.options.take_prefixed("train.optimizer_params.");
        for (argument, values) in
            defaults.iter().map(|&(name, value)| (name.into(), vec![value.into()])).chain(given)
        {
            self.options.set(&format!("optimizer_args.{argument}"), values);
        }
        self.ignore(&["optimizer_type"]);
        self.options.set("optimizer_type", vec![name]);
        if self.optimizer(method).estimates_rate() {
            for key in ["train.learning_rate", "train.text_encoder_learning_rate"] {
                if self.builder.get(key).and_then(Value::as_float).is_some_and(|rate| rate < 0.1) {
                    self.put(key, 1, "");
                    self.ignored("train.lr");
                }
            }
        }
    }

    fn sample_table(&mut self, trigger: &str) {
        let mut prompts = self.options.take_list("sample.prompts");
        prompts.extend((0..).map_while(|at| self.options.take(&format!("sample.samples.{at}.prompt"))));
        let [width, height, seed] = [("width", 512), ("height", 512), ("seed", 0)].map(|(name, default)| {
            self.options
                .take(&format!("sample.{name}"))
                .and_then(|number| number.parse().ok())
                .unwrap_or(default)
        });
        let walks = u64::from(self.options.take_flag("sample.walk_seed"));
        let with_options = |(prompt, at): (String, u64)| {
            let seed = u64::saturating_add(seed, at * walks);
            format!("{} --w {width} --h {height} --d {seed}", prompt.replace("[trigger]", trigger))
        };
        let (negative, at_start) =
            (self.options.take_set("sample.neg"), !self.options.take_flag("train.skip_first_sample"));
        let copied = [
            ("sample.sample_every", "samples.every"),
            ("sample.guidance_scale", "samples.guidance"),
            ("sample.sample_steps", "samples.steps"),
        ];
        if self.options.take_flag("train.disable_sampling") || prompts.is_empty() {
            self.ignored("sample");
            return self.ignore(&copied.map(|pair| pair.0));
        }
        self.put_prompts(prompts.into_iter().zip(0..).map(with_options).collect(), "sample.prompts");
        negative.into_iter().for_each(|text| self.put("samples.negative_prompt", text, "sample.neg"));
        self.put("samples.at_start", at_start, "");
        self.copy_options(&copied);
    }
}
