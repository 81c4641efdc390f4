//! Warns of learning rates and schedules that are valid, and most likely not what was meant.

use crate::settings::{Floor, Schedule, Settings};

pub fn list(settings: &Settings, steps: u32) -> Vec<String> {
    let (train, main) = (&settings.train, settings.rate());
    let rates = [Some(&main), train.text_rate(), train.second_text_rate()].into_iter().flatten();
    let rates = Vec::from_iter(rates.map(|rate| rate.at(1)).filter(|&rate| rate > 0.0));
    let is_multiplier = train.optimizer.estimates_rate() || settings.optimizer.relative_step;
    let stop = train.stop_text_encoder.map(|stop| stop.steps(steps));
    let mut factors = settings.lora.layers.iter().filter_map(|layers| layers.rate);
    let lints = [
        (
            is_multiplier && rates.iter().any(|&rate| rate < 0.01),
            "this optimizer finds its own rate, and the learning rates multiply it; set them to about 1",
        ),
        (
            !is_multiplier && !settings.optimizer.scale_parameter && rates.iter().any(|&rate| rate >= 0.5),
            "a learning rate of 0.5 or more is for Prodigy or D-Adaptation; with this optimizer the loss will diverge",
        ),
        (
            matches!(train.min_learning_rate, Some(Floor::Rate(floor)) if rates.iter().all(|&rate| rate <= floor)),
            "`min_learning_rate` is not below the learning rate, so nothing falls; for a fraction of it, write \"10%\"",
        ),
        (
            train.cycles.get() > 1 && ![Schedule::Restarts, Schedule::Rex].contains(&train.schedule),
            "`cycles` does nothing without schedule = \"restarts\" or \"rex\"",
        ),
        (train.warmup.steps(steps) > steps, "the job ends before its `warmup` does"),
        (stop.is_some_and(|stop| stop > steps), "the job ends before `stop_text_encoder`"),
        (
            stop == Some(1) && steps > 1,
            "`stop_text_encoder` stops it after one step; to train it throughout, remove that key",
        ),
        (
            factors.any(|factor| factor.get() > 0.0 && factor.get() < 0.002),
            "`rate` in [[lora.layers]] multiplies the learning rate, so those layers barely learn; use one such as 0.5",
        ),
    ];
    lints.into_iter().filter(|(applies, _)| *applies).map(|(_, lint)| lint.into()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_doubtful_rate_gets_one_warning_and_a_usual_one_none() {
        let lints = |train: &str| list(&toml::from_str(&format!("[train]\n{train}")).unwrap(), 100);
        let cases = [
            ("optimizer = 'prodigy'\ntext_encoder_learning_rate = 5e-5", "about 1"),
            ("learning_rate = 1", "diverge"),
            ("schedule = 'cosine'\nmin_learning_rate = 0.1", "nothing falls"),
            ("schedule = 'cosine'\ncycles = 3", "`cycles` does nothing"),
            ("warmup = 101", "`warmup`"),
            ("stop_text_encoder = 101", "ends before"),
            ("stop_text_encoder = 1.0", "one step"),
            ("[[lora.layers]]\nmatch = 'attn2'\nrate = 1e-4", "barely learn"),
        ];
        for (train, expected) in cases {
            assert!(matches!(&lints(train)[..], [only] if only.contains(expected)), "{train}");
        }
        for train in
            ["", "optimizer = 'prodigy'\nschedule = 'rex'\ncycles = 2\nmin_learning_rate = 0.1\nwarmup = 10"]
        {
            assert_eq!(lints(train), [""; 0]);
        }
    }
}
