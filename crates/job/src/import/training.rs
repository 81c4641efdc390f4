//! Imports the job's length, optimizer, loss, samples and outputs.

use std::path::Path;

use toml::Value;

use super::Importer;
use super::datasets::DatasetInfo;
use super::options::parse_value;
use crate::settings::{Method, SamplePrompt};

const DEFAULT_STEPS: &str = "1600";
/// The optimizer arguments that coord does not let a job change, with their values.
const FIXED: [(&str, &[(&str, &str)]); 5] = [
    ("adamw", &[("betas", "0.9,0.999"), ("eps", "1e-8")]),
    ("adamw8bit", &[("betas", "0.9,0.999"), ("eps", "1e-8")]),
    ("lion", &[("betas", "0.9,0.99")]),
    ("adafactor", &[("scale_parameter", "false"), ("relative_step", "false"), ("warmup_init", "false")]),
    (
        "prodigy",
        &[
            ("betas", "0.9,0.999"),
            ("decouple", "true"),
            ("use_bias_correction", "true"),
            ("safeguard_warmup", "true"),
            ("d0", "1e-6"),
            ("d_coef", "1"),
        ],
    ),
];

impl Importer<'_> {
    pub(super) fn training(&mut self, method: Option<Method>, data: &DatasetInfo) {
        self.batch(data);
        let Some(method) = method else { return };
        self.length(data);
        self.optimizer(method);
        self.schedule(data);
        self.loss(data);
        self.flow.into_iter().for_each(|kind| self.flow_loss(kind));
        self.samples();
        self.output(method);
        self.copy_options(&[
            ("seed", "train.seed"),
            ("clip_skip", "train.clip_skip"),
            ("max_token_length", "train.max_tokens"),
        ]);
        let quantizing = ["fp8_base", "fp8_base_unet", "fp8_scaled", "model.quantize"]
            .map(|name| self.options.take_flag(name).then_some(name));
        if let Some(option) = quantizing.into_iter().flatten().next() {
            match method {
                Method::Full => self.report_dropped(option, "weights that are trained cannot be fp8"),
                _ => self.put("train.frozen_weights", "fp8", option),
            }
        }
        if method == Method::Full && self.options.take_flag("full_bf16") {
            self.put("train.trained_weights", "bf16", "full_bf16");
        }
    }

    /// kohya's batch size counts one pass on one GPU. coord's counts all the images of an update.
    fn batch(&mut self, data: &DatasetInfo) {
        let own = data.batch.clone().or(self.options.take("train_batch_size"));
        self.options.take("train_batch_size");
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
    fn put_steps(&mut self, key: &str, steps: &str, option: &str, data: &DatasetInfo) {
        match parse_value(steps) {
            Value::Integer(steps) if data.has_class_images => self.put(key, (steps + 1) / 2, option),
            steps => self.put(key, steps, option),
        }
    }

    fn length(&mut self, data: &DatasetInfo) {
        let [epochs, steps, gui_epochs] =
            ["max_train_epochs", "max_train_steps", "epoch"].map(|name| self.options.take_set(name));
        match epochs.or(gui_epochs.filter(|_| steps.is_none())) {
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

    pub(super) fn optimizer(&mut self, method: Method) {
        let by_flag = [("use_8bit_adam", "adamw8bit"), ("use_lion_optimizer", "lion")]
            .map(|(flag, name)| self.options.take_flag(flag).then_some(name));
        let written = self
            .options
            .take("optimizer_type")
            .unwrap_or(by_flag.into_iter().flatten().next().unwrap_or("adamw").into());
        let lower = written.to_lowercase();
        let name = lower.trim_start_matches("paged").trim_end_matches("32bit");
        let is_like = |own: &str| name.contains(own) || own == "prodigy" && name.contains("dadapt");
        let nearest = ["prodigy", "adafactor", "lion", "adamw8bit"]
            .into_iter()
            .find(|own| is_like(own))
            .unwrap_or("adamw");
        if nearest != name {
            self.report_dropped(
                &format!("optimizer_type = {written}"),
                format!("the nearest here is {nearest}; check the learning rate"),
            );
        }
        self.put("train.optimizer", nearest, "");

        self.options.expand("optimizer_args");
        let default_decay = if nearest.starts_with("adamw") { "0.01" } else { "0" };
        let decay = self.options.take("optimizer_args.weight_decay").unwrap_or(default_decay.into());
        if decay != "0.01" || method == Method::Embedding {
            self.put("train.weight_decay", parse_value(&decay), "weight_decay");
        }
        if nearest == "adafactor" && !self.options.has("optimizer_args.relative_step") {
            self.options.set("optimizer_args.relative_step", vec!["true".into()]);
        }
        for (argument, fixed) in FIXED.iter().filter(|(own, _)| *own == nearest).flat_map(|(_, fixed)| *fixed)
        {
            let given = self.options.take(&format!("optimizer_args.{argument}"));
            if let Some(given) = given.filter(|given| {
                parse_value(given.to_lowercase().trim_matches(['(', ')'])) != parse_value(fixed)
            }) {
                self.report_dropped(
                    &format!("{argument} = {given}"),
                    format!("coord's {nearest} always has {fixed}"),
                );
            }
        }
        if let Some(norm) = self.options.take("max_grad_norm") {
            self.put("train.max_grad_norm", parse_value(&norm), "max_grad_norm");
        }
    }

    fn schedule(&mut self, data: &DatasetInfo) {
        self.copy_options(&[("lr_scheduler", "train.schedule")]);
        let schedule =
            self.builder.get("train.schedule").and_then(Value::as_str).unwrap_or("constant").to_owned();
        for (owner, option, key) in [
            ("restarts", "lr_scheduler_num_cycles", "train.cycles"),
            ("polynomial", "lr_scheduler_power", "train.power"),
        ] {
            if let Some(value) = self.options.take_set(option).filter(|_| schedule.ends_with(owner)) {
                self.put(key, parse_value(&value), option);
            }
        }
        let percent = self
            .options
            .take_set("lr_warmup")
            .map(|percent| percent.parse().map_or(percent, |percent: f64| (percent / 100.0).to_string()));
        // kohya's `constant` ignores the warmup, unlike `constant_with_warmup`.
        if let Some(warmup) =
            self.options.take_set("lr_warmup_steps").or(percent).filter(|_| schedule != "constant")
        {
            self.put_steps("train.warmup", &warmup, "lr_warmup_steps", data);
        }
    }

    fn loss(&mut self, data: &DatasetInfo) {
        if let Some(kind) = self.options.take("loss_type").filter(|kind| kind != "l2") {
            self.put("loss.kind", kind, "loss_type");
            self.copy_options(&[("huber_c", "loss.huber_c"), ("huber_schedule", "loss.huber_schedule")]);
        }
        self.options.split_off(&["huber_c", "huber_schedule"]);
        // The GUI saves the options of both kinds of noise offset, and uses one.
        match self.options.take("noise_offset_type").as_deref() {
            Some("Multires") => self.options.split_off(&["noise_offset", "adaptive_noise_scale"]),
            Some(_) => self.options.split_off(&["multires_noise_iterations"]),
            None => Default::default(),
        };
        self.copy_options(&[("min_snr_gamma", "loss.min_snr_gamma"), ("noise_offset", "loss.noise_offset")]);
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
        if let Some(weight) = self.options.take("prior_loss_weight").filter(|_| data.has_class_images) {
            self.put("prior.weight", parse_value(&weight), "prior_loss_weight");
        }
    }

    fn samples(&mut self) {
        let Some(written) = self.options.take("sample_prompts") else {
            self.options.split_off(&["sample_sampler", "sample_every_n_epochs", "sample_at_first"]);
            return;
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
