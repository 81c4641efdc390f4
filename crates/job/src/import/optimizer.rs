//! Imports the optimizer and its arguments.

use toml::Value;

use super::Importer;
use super::options::{is_off, parse_list, parse_value};
use crate::settings::{Method, Optimizer, OptimizerOptions};

/// Each optimizer, with the words that other names for it, or for one like it, contain.
const NEAREST: [(Optimizer, &str); 7] = [
    (Optimizer::Prodigy, "prodigy"),
    (Optimizer::Dadaptadam, "dadapt"),
    (Optimizer::Adafactor, "adafactor"),
    (Optimizer::Came, "came"),
    (Optimizer::Adamwschedulefree, "schedulefree"),
    (Optimizer::Lion, "lion"),
    (Optimizer::Adamw8bit, "8bit"),
];

impl Importer<'_> {
    pub(super) fn optimizer(&mut self, method: Method) -> Optimizer {
        let optimizer = self.optimizer_type();
        self.options.expand("optimizer_args");
        let default_decay =
            if matches!(optimizer, Optimizer::Adamw | Optimizer::Adamw8bit) { "0.01" } else { "0" };
        let decay =
            parse_value(&self.options.take("optimizer_args.weight_decay").unwrap_or(default_decay.into()));
        if decay != 0.01.into() || method == Method::Embedding {
            self.put("train.weight_decay", decay.clone(), "weight_decay");
        }
        self.betas(optimizer);
        // Each argument with its default in the optimizer's package, and in coord.
        let arguments: &[(&str, &str, &str)] = match optimizer {
            Optimizer::Prodigy => &[
                ("d0", "1e-6", "1e-6"),
                ("d_coef", "1", "1"),
                ("growth_rate", "inf", "inf"),
                ("decouple", "true", "true"),
                ("use_bias_correction", "false", "true"),
                ("safeguard_warmup", "false", "true"),
            ],
            Optimizer::Dadaptadam => &[
                ("d0", "1e-6", "1e-6"),
                ("growth_rate", "inf", "inf"),
                ("decouple", if decay == 0.into() { "true" } else { "false" }, "true"),
                ("use_bias_correction", "false", "false"),
            ],
            Optimizer::Adafactor => &[
                ("scale_parameter", "true", "false"),
                ("relative_step", "true", "false"),
                ("warmup_init", "false", "false"),
            ],
            _ => &[],
        };
        let has_eps = ![Optimizer::Adafactor, Optimizer::Came, Optimizer::Lion].contains(&optimizer);
        for &(name, theirs, ours) in arguments.iter().chain(has_eps.then_some(&("eps", "1e-8", "1e-8"))) {
            let value =
                parse_value(&self.options.take(&format!("optimizer_args.{name}")).unwrap_or(theirs.into()));
            if value != parse_value(ours) {
                self.put(&format!("optimizer.{name}"), value, name);
            }
        }
        let usual_eps = |eps: String| {
            matches!(
                &Vec::from_iter(parse_list(&eps).into_iter().map(str::parse::<f64>))[..],
                [Ok(1e-30), Ok(1e-3 | 1e-16)]
            )
        };
        if self.options.peek("optimizer_args.eps").is_some_and(usual_eps) {
            self.ignore(&["optimizer_args.eps"]);
        }
        if self.builder.get("optimizer.warmup_init").or(self.builder.get("optimizer.relative_step")).is_some()
        {
            self.relative_step();
        }
        if let Some(norm) = self.options.take("max_grad_norm") {
            self.put("train.max_grad_norm", parse_value(&norm), "max_grad_norm");
        }
        optimizer
    }

    fn optimizer_type(&mut self) -> Optimizer {
        let mut written = self.options.take("optimizer_type");
        for (flag, name) in [("use_8bit_adam", "adamw8bit"), ("use_lion_optimizer", "lion")] {
            written = self.take_set_if(written.is_none(), flag).map(|_| name.into()).or(written);
        }
        let written = written.unwrap_or("adamw".into());
        // A class may be named with its module.
        let lower = written.rsplit('.').next().unwrap_or_default().to_lowercase();
        let name = lower.trim_start_matches("paged").trim_end_matches("32bit");
        let nearest = NEAREST
            .into_iter()
            .find(|(_, word)| name.contains(word))
            .map_or(Optimizer::Adamw, |(own, _)| own);
        let own_name = nearest.class().to_lowercase();
        if own_name != name {
            self.report_dropped(
                &format!("optimizer_type = {written}"),
                format!("the nearest here is {own_name}; check the learning rate"),
            );
        }
        self.put("train.optimizer", own_name, "");
        nearest
    }

    fn betas(&mut self, optimizer: Optimizer) {
        let usual = OptimizerOptions::default().betas(optimizer).map(|beta| parse_value(&beta.to_string()));
        let usual = &usual[..2 + usize::from(optimizer == Optimizer::Came)];
        let written = self.options.take("optimizer_args.betas");
        let mut betas: Vec<Value> =
            written.map_or(usual.into(), |list| parse_list(&list).into_iter().map(parse_value).collect());
        if optimizer == Optimizer::Prodigy {
            betas.extend(
                self.options
                    .take("optimizer_args.beta3")
                    .filter(|beta| !is_off(beta))
                    .map(|beta| parse_value(&beta)),
            );
        }
        if betas != usual {
            self.put("optimizer.betas", betas, "betas");
        }
    }

    /// kohya's trainer drops every learning rate for a relative step, which `warmup_init` turns on. Here they scale it.
    fn relative_step(&mut self) {
        self.put("optimizer.relative_step", true, "");
        for key in ["learning_rate", "text_encoder_learning_rate", "text_encoder_2_learning_rate"] {
            let path = format!("train.{key}");
            if self.builder.get(&path).is_some_and(|rate| *rate != 0.into()) {
                self.put(&path, 1, "");
            }
        }
        let reason =
            "with Adafactor's relative_step, which is on by default, kohya ignores every learning rate";
        self.unused.extend(
            ["learning_rate", "learning_rate_te", "unet_lr", "text_encoder_lr"]
                .map(|name| (reason, name.into())),
        );
    }
}
