//! Imports which layers are adapted: kohya's lists by block, LyCORIS's presets, and patterns.

use std::f64::consts::FRAC_PI_2;

use coord_model::families::flow::Kind;
use toml::Value;

use super::Importer;
use super::options::{is_off, parse_list, parse_value};

/// The keys of a `[[lora.layers]]` table besides `match`.
type Keys = Vec<(&'static str, Value)>;

const FLUX_RANKS: [(&str, &str); 8] = [
    ("img_attn_dim", "double_blocks.*.img_attn"),
    ("txt_attn_dim", "double_blocks.*.txt_attn"),
    ("img_mlp_dim", "double_blocks.*.img_mlp"),
    ("txt_mlp_dim", "double_blocks.*.txt_mlp"),
    ("img_mod_dim", "double_blocks.*.img_mod"),
    ("txt_mod_dim", "double_blocks.*.txt_mod"),
    ("single_dim", "single_blocks.*.linear*"),
    ("single_mod_dim", "single_blocks.*.modulation"),
];

/// The blocks of kohya's lists: the down, the middle and the up ones.
fn unet_blocks(is_sdxl: bool) -> [Vec<String>; 3] {
    let numbered = |name: &str, count| Vec::from_iter((0..count).map(|number| format!("{name}.{number}")));
    let count = if is_sdxl { 9 } else { 12 };
    let middle = if is_sdxl { numbered("middle_block", 3) } else { vec!["middle_block".into()] };
    [numbered("input_blocks", count), middle, numbered("output_blocks", count)]
}

/// A list of `count` rate multipliers, which is padded with ones, or the name of a curve such as `sine+0.25`.
fn multipliers(written: &str, count: usize) -> Option<Vec<f64>> {
    let (curve, base) = written.split_once('+').unwrap_or((written, "0"));
    let curve: fn(f64) -> f64 = match curve {
        "cosine" => |at| ((1.0 - at) * FRAC_PI_2).sin(),
        "sine" => |at| (at * FRAC_PI_2).sin(),
        "linear" => |at| at,
        "reverse_linear" => |at| 1.0 - at,
        "zeros" => |_| 0.0,
        _ => {
            let listed = parse_list(written)
                .into_iter()
                .map(|item| if item.is_empty() { Some(0.0) } else { item.parse().ok() });
            return listed.chain(std::iter::repeat(Some(1.0))).take(count).collect();
        }
    };
    let base: f64 = base.parse().ok()?;
    Some((0..count).map(|at| curve(at as f64 / (count - 1).max(1) as f64) + base).collect())
}

/// The numbers in a list such as `0,2,5-8`.
fn indices(written: &str) -> Option<Vec<u32>> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.trim().parse::<u8>().ok()?.into()..=last.trim().parse::<u8>().ok()?.into())
    };
    let ranges: Option<Vec<_>> = written.split(',').filter(|item| *item != "none").map(range).collect();
    Some(ranges?.into_iter().flatten().collect())
}

impl Importer<'_> {
    /// Adds an item to the list at `key`.
    pub(super) fn append(&mut self, key: &str, item: Value, option: &str) {
        let mut items = self.builder.get(key).and_then(Value::as_array).cloned().unwrap_or_default();
        items.push(item.clone());
        if let Err(problem) = self.builder.set(key, items.into()) {
            self.report_dropped(&format!("{option} = {item}"), problem);
        }
    }

    pub(super) fn override_layers(&mut self, patterns: Vec<String>, keys: Keys, option: &str) {
        let patterns: Value = if let [only] = &patterns[..] { only.as_str().into() } else { patterns.into() };
        let table = toml::Table::from_iter(
            keys.into_iter().chain([("match", patterns)]).map(|(key, value)| (key.into(), value)),
        );
        self.append("lora.layers", table.into(), option);
    }

    fn exclude(&mut self, patterns: &[&str]) {
        patterns.iter().for_each(|&pattern| self.append("lora.exclude", pattern.into(), ""));
    }

    /// Returns whether the preset has the text encoders.
    pub(super) fn lycoris_preset(&mut self, is_from_weights: bool) -> bool {
        let preset = self.options.take("network_args.preset").unwrap_or("full".into());
        let has_resnets = ["full", "full-lin", "unet-only", "unet-convblock-only"].contains(&preset.as_str());
        if !has_resnets && !["attn-mlp", "attn-only", "unet-transformer-only"].contains(&preset.as_str()) {
            self.report_dropped(
                &format!("preset = {preset}"),
                "choose the layers with `targets`, `include` and `exclude` under [lora]",
            );
        }
        if preset == "attn-only" {
            self.put("lora.targets", "attention", "");
        }
        if !has_resnets || preset == "full-lin" {
            for key in ["conv_rank", "conv_alpha"] {
                self.builder
                    .remove(&format!("lora.{key}"))
                    .inspect(|_| self.ignored(&key.replace("rank", "dim")));
            }
        }
        let has_3x3 = self.builder.get("lora.conv_rank").is_some() || is_from_weights && preset != "full-lin";
        match self.flow {
            Some(Kind::Flux1 | Kind::Klein) => {}
            Some(_) if preset == "attn-only" => {}
            Some(_) => self.note("LyCORIS also adapts the blocks' modulations and any refiners; `targets` and `include` under [lora] can add them"),
            // LyCORIS finds the first and last convolution and the time embedding by names that kohya's SDXL lacks.
            None if has_resnets && (!self.is_sdxl || !has_3x3) => {
                self.put("lora.targets", "all", "");
                if !has_3x3 {
                    self.exclude(&["conv1", "conv2", "conv", "conv_in", "conv_out"]);
                }
                if self.is_sdxl {
                    self.exclude(&["time_embedding", "add_embedding"]);
                }
            }
            None => {}
        }
        if preset == "unet-convblock-only" && self.flow.is_none() {
            self.exclude(&["attentions", "time_embedding"]);
        }
        !preset.starts_with("unet-")
    }

    /// The options by block of kohya's own networks, which always have the text encoders.
    pub(super) fn blocks(&mut self) -> bool {
        match self.flow {
            None => self.unet_lists(),
            Some(Kind::Flux1) => self.flux_blocks(),
            Some(_) => {}
        }
        true
    }

    fn unet_lists(&mut self) {
        let (sections, mut given) = (unet_blocks(self.is_sdxl), Vec::new());
        let names = ["down", "mid", "up"].map(|section| format!("network_args.{section}_lr_weight"));
        let threshold = self
            .take_if(names.iter().any(|name| self.options.has(name)), "network_args.block_lr_zero_threshold");
        let threshold = threshold.and_then(|number| number.parse().ok()).unwrap_or(0.0);
        let mut blocks = Vec::<(String, Keys)>::new();
        for (patterns, name) in sections.into_iter().zip(names) {
            let written = self.options.take(&name);
            let rates = written.as_ref().and_then(|written| multipliers(written, patterns.len()));
            match (written, &rates) {
                (Some(written), None) => self.report_dropped(
                    &format!("{name} = {written}"),
                    "it is neither a list of numbers nor a curve",
                ),
                (Some(_), _) => given.push(name),
                _ => {}
            }
            let keys = |at: usize| {
                let rate = rates
                    .as_ref()
                    .map(|rates| if rates[at] > threshold { (rates[at] * 1e6).round() / 1e6 } else { 0.0 });
                Vec::from_iter(
                    rate.filter(|&rate| rate != 1.0).map(|rate| ("rate", parse_value(&rate.to_string()))),
                )
            };
            blocks.extend(patterns.into_iter().enumerate().map(|(at, pattern)| (pattern, keys(at))));
        }
        if self.is_sdxl {
            // Its lists of ranks also count the time embedding and the last convolution, which kohya never adapts.
            blocks.insert(0, Default::default());
            blocks.push(Default::default());
        }
        if let Some(alpha) = self
            .options
            .has("network_args.conv_block_dims")
            .then(|| self.options.take("network_args.conv_alpha"))
        {
            let alpha =
                alpha.map(|alpha| parse_value(&alpha)).or(self.builder.get("lora.conv_alpha").cloned());
            self.put("lora.conv_alpha", alpha.unwrap_or(1.into()), "conv_alpha");
        }
        let lists = [
            ("block_dims", "rank"),
            ("block_alphas", "alpha"),
            ("conv_block_dims", "conv_rank"),
            ("conv_block_alphas", "conv_alpha"),
        ];
        for (option, key) in lists {
            let Some(written) = self.options.take(&format!("network_args.{option}")) else { continue };
            let values = Vec::from_iter(parse_list(&written).into_iter().map(parse_value));
            if values.len() != blocks.len() {
                self.report_dropped(
                    &format!("{option} = {written}"),
                    format!("this model has {} blocks", blocks.len()),
                );
                continue;
            }
            given.push(option.into());
            let usual = self.builder.get(&format!("lora.{key}")).cloned();
            for ((pattern, keys), value) in
                blocks.iter_mut().zip(values).filter(|(_, value)| Some(value) != usual.as_ref())
            {
                match (key, value.as_integer()) {
                    ("rank", Some(0)) => keys.push(("rate", 0.into())),
                    ("conv_rank", Some(0)) if usual.is_some() && !pattern.is_empty() => {
                        self.exclude(&[
                            &format!("{pattern}.*_layers"),
                            &format!("{pattern}.*.op"),
                            &format!("{pattern}.*.conv"),
                        ]);
                    }
                    ("conv_rank", Some(0)) => {}
                    _ => keys.push((key, value)),
                }
            }
        }
        blocks.retain(|(pattern, keys)| !pattern.is_empty() && !keys.is_empty());
        if blocks.is_empty() {
            given.iter().for_each(|name| self.ignored(name));
        }
        while let Some((_, keys)) = blocks.first().cloned() {
            let patterns =
                blocks.extract_if(.., |(_, own)| *own == keys).map(|(pattern, _)| pattern).collect();
            self.override_layers(patterns, keys, "the lists by block");
        }
    }

    fn flux_blocks(&mut self) {
        let is_split = self.options.take_flag("split_mode");
        let only =
            self.take_first(&["network_args.train_blocks", "train_blocks"]).filter(|_| !self.options.is_gui);
        match if is_split { Some("single") } else { only.as_deref() } {
            Some("single") => self.exclude(&["double_blocks"]),
            Some("double") => self.exclude(&["single_blocks"]),
            _ => self.ignored("train_blocks"),
        }
        for (kind, count) in [("double", 19), ("single", 38)] {
            let option = format!("network_args.train_{kind}_block_indices");
            let Some(written) = self.options.take(&option).filter(|written| written != "all") else {
                continue;
            };
            let Some(kept) = indices(&written) else {
                self.report_dropped(&format!("{option} = {written}"), "it is not a list such as 0,2,5-8");
                continue;
            };
            for left_out in (0..count).filter(|number| !kept.contains(number)) {
                self.exclude(&[&format!("{kind}_blocks.{left_out}")]);
            }
        }
        for (option, pattern) in FLUX_RANKS {
            match self.options.take(&format!("network_args.{option}")) {
                Some(rank) if is_off(&rank) => self.exclude(&[pattern]),
                Some(rank) => {
                    self.override_layers(vec![pattern.into()], vec![("rank", parse_value(&rank))], option)
                }
                None => {}
            }
        }
    }

    /// The regular expressions of musubi-tuner and of Anima's network, which must match a whole name. There,
    /// `include_patterns` only brings back what is excluded, by the user or by default.
    pub(super) fn layer_patterns(&mut self) {
        let [excluded, included] =
            ["exclude", "include"].map(|name| self.options.take(&format!("network_args.{name}_patterns")));
        let as_patterns = |written: &Option<String>| {
            let expressions = written.iter().flat_map(|list| {
                if list.starts_with('[') { parse_list(list) } else { vec![list.trim_matches(['\'', '"'])] }
            });
            Vec::from_iter(
                expressions.map(|expression| format!("/^(?:{})$/", expression.replace(r"\\", r"\"))),
            )
        };
        let (excluded, included) = (as_patterns(&excluded), as_patterns(&included));
        if excluded == ["/^(?:.*)$/"] && !included.is_empty() {
            self.put("lora.targets", "all", "");
            return self.put("lora.include", included, "include_patterns");
        }
        excluded
            .into_iter()
            .for_each(|pattern| self.append("lora.exclude", pattern.into(), "exclude_patterns"));
        if !included.is_empty() {
            self.report_dropped(
                &format!("include_patterns = {}", included.join(", ")),
                "set targets = \"all\" and `include` under [lora] to all the layers that you want",
            );
        }
    }
}
