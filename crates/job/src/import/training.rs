//! Imports the job's length, loss, samples and outputs.

use std::path::Path;

use toml::Value;

use super::Importer;
use super::datasets::DatasetInfo;
use super::options::parse_value;
use crate::settings::{Method, SamplePrompt};

const DEFAULT_STEPS: &str = "1600";

impl Importer<'_> {
    pub(super) fn training(&mut self, method: Option<Method>, data: &DatasetInfo) {
        self.batch(data);
        let Some(method) = method else { return };
        self.length(data);
        let optimizer = self.optimizer(method);
        self.schedule(optimizer, data);
        self.loss(data);
        self.flow.into_iter().for_each(|kind| self.flow_loss(kind));
        self.samples();
        self.output(method);
        self.copy_options(&[
            ("seed", "train.seed"),
            ("clip_skip", "train.clip_skip"),
            ("max_token_length", "train.max_tokens"),
        ]);
        if self.options.take_flag("weighted_captions") {
            self.put("train.weighted_captions", true, "weighted_captions");
        }
        if let Some(steps) = self.builder.get("train.stop_text_encoder").and_then(Value::as_integer) {
            self.put_steps("train.stop_text_encoder", &steps.to_string(), "stop_text_encoder_training", data);
        }
        self.weight_types(method);
    }

    pub(super) fn weight_types(&mut self, method: Method) {
        for option in ["fp8_base", "fp8_base_unet", "fp8_scaled", "model.quantize"] {
            match (self.take_set_if(self.builder.get("train.frozen_weights").is_none(), option), method) {
                (None, _) => {}
                (_, Method::Full) => self.report_dropped(option, "weights that are trained cannot be fp8"),
                _ => self.put("train.frozen_weights", "fp8", option),
            }
        }
        if method == Method::Full && self.options.take_flag("full_bf16") {
            self.put("train.trained_weights", "bf16", "full_bf16");
        }
    }

    /// kohya's batch size counts one pass on one GPU. coord's counts all the images of an update.
    fn batch(&mut self, data: &DatasetInfo) {
        let own = self.take_if(data.batch.is_none(), "train_batch_size").or(data.batch.clone());
        let [passes, cards] =
            ["gradient_accumulation_steps", "num_processes"].map(|name| self.options.take_set(name));
        let factors = [own, passes, cards]
            .map(|factor| factor.map_or(1.0, |factor| factor.parse().unwrap_or(f64::NAN)));
        let batch: f64 = factors.iter().product();
        if batch > factors[0] {
            let [own, passes, cards] = factors;
            self.note(format!(
                "`batch` counts a whole update: {own} images x {passes} accumulation steps x {cards} GPUs"
            ));
        }
        self.put("train.batch", parse_value(&batch.to_string()), "train_batch_size");
    }

    /// Writes a number of steps, halved if there are class images. In kohya's trainer they take steps of
    /// their own, while coord trains one beside each image.
    pub(super) fn put_steps(&mut self, key: &str, steps: &str, option: &str, data: &DatasetInfo) {
        match parse_value(steps) {
            Value::Integer(steps) if data.has_class_images => self.put(key, (steps + 1) / 2, option),
            steps => self.put(key, steps, option),
        }
    }

    fn length(&mut self, data: &DatasetInfo) {
        let epochs = self.options.take_set("max_train_epochs");
        let steps = self.take_set_if(epochs.is_none(), "max_train_steps");
        match self.take_set_if(epochs.is_none() && steps.is_none(), "epoch").or(epochs) {
            Some(epochs) => self.put("train.epochs", parse_value(&epochs), "max_train_epochs"),
            None => self.put_steps(
                "train.steps",
                steps.as_deref().unwrap_or(DEFAULT_STEPS),
                "max_train_steps",
                data,
            ),
        }
        for (option, key) in
            [("save_every_n_steps", "output.every"), ("sample_every_n_steps", "samples.every")]
        {
            if let Some(steps) = self.options.take_set(option) {
                self.put_steps(key, &steps, option, data);
            }
        }
        if data.has_class_images {
            self.note("each step also trains as many class images, so numbers of steps are halved to train the same images");
        }
    }

    fn loss(&mut self, data: &DatasetInfo) {
        if let Some(kind) = self.options.take("loss_type").filter(|kind| kind != "l2") {
            self.put("loss.kind", kind, "loss_type");
            self.copy_options(&[("huber_c", "loss.huber_c"), ("huber_schedule", "loss.huber_schedule")]);
        }
        self.ignore(&["huber_c", "huber_schedule"]);
        self.noise();
        let range = [("min_timestep", 0), ("max_timestep", 1000)].map(|(name, default)| {
            self.options.take_set(name).map_or(default.into(), |given| parse_value(&given))
        });
        match range.each_ref().map(Value::as_integer) {
            [Some(0), Some(1000)] => {}
            [Some(first), Some(end)] if first < end => {
                self.put("loss.timesteps", range.to_vec(), "min_timestep and max_timestep")
            }
            _ => self.report_dropped("min_timestep and max_timestep", "the first must be below the second"),
        }
        if let Some(weight) = self.take_if(data.has_class_images, "prior_loss_weight") {
            self.put("prior.weight", parse_value(&weight), "prior_loss_weight");
        }
    }

    fn noise(&mut self) {
        // The GUI saves the options of both kinds of noise, and uses one. kohya's flow-matching scripts use neither.
        let kind = self.take_if(self.options.is_gui && self.flow.is_none(), "noise_offset_type");
        let (is_diffusion, is_multires) = (self.flow.is_none(), kind.map(|kind| kind == "Multires"));
        let groups: [(bool, &[&str]); 5] = [
            (is_diffusion, &["min_snr_gamma"]),
            (
                is_diffusion && is_multires != Some(true),
                &["noise_offset", "adaptive_noise_scale", "noise_offset_random_strength"],
            ),
            (
                is_diffusion && is_multires != Some(false),
                &["multires_noise_iterations", "multires_noise_discount"],
            ),
            (true, &["ip_noise_gamma", "ip_noise_gamma_random_strength"]),
            (is_diffusion, &["debiased_estimation_loss"]),
        ];
        // The later options of a group modify its first.
        for (mut applies, options) in groups {
            for &option in options {
                let value = self.take_set_if(applies, option);
                applies &= value.is_some() || option != options[0];
                let key = format!("loss.{}", option.trim_end_matches("_loss"));
                let is_flag = option.ends_with("_strength") || option.ends_with("_loss");
                value.into_iter().for_each(|value| {
                    self.put(&key, if is_flag { true.into() } else { parse_value(&value) }, option)
                });
            }
        }
    }

    fn samples(&mut self) {
        let Some(written) = self.options.take("sample_prompts") else {
            return self.ignore(&["sample_sampler", "sample_every_n_epochs", "sample_at_first"]);
        };
        // The option names a file, except in the GUI's JSON, where it holds the prompts themselves.
        if Path::new(&written)
            .extension()
            .is_some_and(|own| ["txt", "toml", "json"].iter().any(|known| own.eq_ignore_ascii_case(known)))
        {
            let file = self.path(&written, "sample_prompts");
            self.put("samples.file", file, "sample_prompts");
        } else {
            let lines = crate::text::lines(&written).filter(|line| !line.starts_with('#'));
            self.put_prompts(lines.map(Into::into).collect(), "sample_prompts");
        }
        self.copy_options(&[
            ("sample_every_n_epochs", "samples.every_epochs"),
            ("sample_sampler", "samples.sampler"),
        ]);
        let at_start = self.options.take_flag("sample_at_first");
        self.put("samples.at_start", at_start, "");
    }

    pub(super) fn put_prompts(&mut self, mut prompts: Vec<String>, option: &str) {
        prompts.retain(|line| {
            SamplePrompt::try_from(line.clone()).map_err(|problem| self.report_dropped(line, problem)).is_ok()
        });
        self.put("samples.prompts", prompts, option);
    }

    fn output(&mut self, method: Method) {
        self.copy_options(&[("save_every_n_epochs", "output.every_epochs")]);
        if let Some(precision) = self.options.take("save_precision") {
            self.put("output.precision", precision.replace("float", "fp32"), "save_precision");
        }
        match self.options.take("save_model_as").as_deref() {
            None | Some("safetensors") => {}
            Some(kind) if kind.starts_with("diffusers") && method == Method::Full => {
                self.put("output.format", "diffusers", "")
            }
            Some(kind) => {
                self.report_dropped(&format!("save_model_as = {kind}"), "the result is a .safetensors file")
            }
        }
        if let Some(folder) = self.options.take("output_dir") {
            self.note(format!("output_dir: the results go to out/NAME, unless you pass --out {folder}"));
        }
    }
}
