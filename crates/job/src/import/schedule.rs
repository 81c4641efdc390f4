//! Imports the learning rate's schedule: kohya's own, or a class that `lr_scheduler_type` names.

use super::Importer;
use super::datasets::DatasetInfo;
use super::options::parse_value;
use crate::settings::Optimizer;

const WARMUPS: [&str; 4] = ["lr_scheduler_args.warmup_steps", "lr_warmup_steps", "warmup_ratio", "lr_warmup"];
const OTHERS: [&str; 5] = [
    "lr_scheduler",
    "lr_scheduler_type",
    "lr_scheduler_num_cycles",
    "lr_scheduler_power",
    "lr_scheduler_min_lr_ratio",
];

impl Importer<'_> {
    pub(super) fn schedule(&mut self, optimizer: Optimizer, data: &DatasetInfo) {
        self.options.expand("lr_scheduler_args");
        // kohya's trainer has no scheduler for an optimizer that has a schedule of its own.
        let warms_up = if optimizer == Optimizer::Adamwschedulefree {
            if let Some(steps) = self.options.take_set("optimizer_args.warmup_steps") {
                self.put_steps("train.warmup", &steps, "warmup_steps", data);
            }
            false
        } else if self.builder.get("optimizer.relative_step").is_some() {
            false
        } else if let Some(class) = self.options.take("lr_scheduler_type") {
            self.scheduler_class(&class, data);
            true
        } else {
            self.named_schedule()
        };
        if warms_up {
            self.warmup(data);
        }
        self.ignore(&[&WARMUPS[..], &OTHERS].concat());
    }

    /// Returns whether the schedule has a warm-up. kohya's `constant` has none, unlike `constant_with_warmup`.
    fn named_schedule(&mut self) -> bool {
        let Some(name) = self.options.take_set("lr_scheduler") else { return false };
        self.put("train.schedule", name.trim_end_matches("_with_min_lr"), "lr_scheduler");
        match name.as_str() {
            "cosine_with_restarts" | "rex" => {
                self.copy_options(&[("lr_scheduler_num_cycles", "train.cycles")])
            }
            "polynomial" => self.copy_options(&[
                ("lr_scheduler_power", "train.power"),
                ("lr_scheduler_args.lr_end", "train.min_learning_rate"),
            ]),
            "cosine_with_min_lr" => {
                if let Some(ratio) = self.options.take_set("lr_scheduler_min_lr_ratio") {
                    let percent =
                        ratio.parse().map_or(ratio, |ratio: f64| format!("{}%", (1e8 * ratio).round() / 1e6));
                    self.put("train.min_learning_rate", percent, "lr_scheduler_min_lr_ratio");
                }
                self.copy_options(&[("lr_scheduler_args.min_lr", "train.min_learning_rate")]);
                if let Some(cycles) = self
                    .options
                    .take_set("lr_scheduler_num_cycles")
                    .filter(|cycles| parse_value(cycles) != 1.into())
                {
                    self.report_dropped(
                        &format!("lr_scheduler_num_cycles = {cycles}"),
                        "set `period` to the job's steps divided by it",
                    );
                }
            }
            _ => {}
        }
        name != "constant"
    }

    fn scheduler_class(&mut self, class: &str, data: &DatasetInfo) {
        let schedule = match class.rsplit('.').next().unwrap_or_default().to_lowercase().as_str() {
            "cosineannealinglr" => "cosine",
            "cosineannealingwarmrestarts" | "cosineannealingwarmuprestarts" => "restarts",
            own if own.starts_with("rex") => "rex",
            _ => {
                return self.report_dropped(
                    &format!("lr_scheduler_type = {class}"),
                    "the rate is constant; choose a `schedule`",
                );
            }
        };
        self.put("train.schedule", schedule, "");
        match self.take_first(&[
            "lr_scheduler_args.T_max",
            "lr_scheduler_args.T_0",
            "lr_scheduler_args.first_cycle_max_steps",
        ]) {
            Some(period) => self.put_steps("train.period", &period, "lr_scheduler_args", data),
            None if schedule != "cosine" => self.copy_options(&[("lr_scheduler_num_cycles", "train.cycles")]),
            None => {}
        }
        if let Some(floor) = self.take_first(&["lr_scheduler_args.eta_min", "lr_scheduler_args.min_lr"]) {
            self.put("train.min_learning_rate", parse_value(&floor), "lr_scheduler_args");
        }
        self.copy_options(&[
            ("lr_scheduler_args.gamma", "train.cycle_decay"),
            ("lr_scheduler_args.d", "train.rex_d"),
        ]);
        if schedule != "cosine"
            && WARMUPS
                .iter()
                .any(|name| self.options.peek(name).is_some_and(|steps| parse_value(&steps) != 0.into()))
        {
            self.note("the warm-up comes once, from zero and before the first cycle; that scheduler has one from its floor in each cycle");
        }
    }

    fn warmup(&mut self, data: &DatasetInfo) {
        let [others @ .., percent] = WARMUPS;
        let steps = self.take_first(&others);
        let fraction = self.take_set_if(steps.is_none(), percent);
        // A warm-up of 1 would be one step.
        let fraction = fraction.map(|percent| {
            percent.parse().map_or(percent, |percent: f64| (percent / 100.0).min(0.9999).to_string())
        });
        if let Some(warmup) = steps.or(fraction) {
            self.put_steps("train.warmup", &warmup, "lr_warmup_steps", data);
        }
    }
}
