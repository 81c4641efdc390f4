//! Imports the adapter of `train_network.py`: kohya's own networks and those of LyCORIS.

use coord_model::adapter::AdapterKind;

use super::Importer;
use super::method::DEFAULT_RATE;
use super::options::{is_off, parse_list, parse_value};

/// People ask for a LoKr of whole matrices by a rank that no layer reaches.
const FULL_MATRIX_RANK: f64 = 10_000.0;
const MAX_RANK: i64 = 1024;
const WHOLE_MATRICES: &str = "whole matrices have no rank, and `conv_rank` then only adds the ResNet blocks";
const BLOCK_LISTS: &str = "down_lr_weight mid_lr_weight up_lr_weight block_lr_zero_threshold block_dims block_alphas conv_block_dims conv_block_alphas";

/// The GUI's fields that become `network_args`, with words from the network types that use them.
const GUI_ARGUMENTS: [(&str, &[&str]); 9] = [
    (
        "rank_dropout module_dropout loraplus_lr_ratio loraplus_unet_lr_ratio loraplus_text_encoder_lr_ratio",
        &[""],
    ),
    ("conv_dim conv_alpha", &["LoCon", "LoHa", "LoKr", "LyCORIS", "DyLoRA"]),
    (BLOCK_LISTS, &["Standard", "Kohya LoCon"]),
    ("LyCORIS_preset train_norm rank_dropout_scale dora_wd use_scalar bypass_mode", &["LyCORIS"]),
    ("use_tucker", &["LyCORIS", "LoHa", "LoKr"]),
    ("factor", &["LoKr"]),
    ("use_cp decompose_both", &["LyCORIS/LoKr"]),
    (
        "img_attn_dim img_mlp_dim img_mod_dim txt_attn_dim txt_mlp_dim txt_mod_dim single_dim single_mod_dim in_dims \
         train_double_block_indices train_single_block_indices split_qkv train_t5xxl",
        &["Flux1"],
    ),
    // These belong to network types that coord lacks.
    ("unit train_on_input constrain rescaled conv_dims conv_alphas", &[]),
];

impl Importer<'_> {
    pub(super) fn network(&mut self) {
        self.options.expand("network_args");
        // The GUI's "LoCon" is LyCORIS's.
        let gui_type = self
            .options
            .take("LoRA_type")
            .map(|own| if own == "LoCon" { "LyCORIS/LoCon".into() } else { own });
        self.gui_arguments(gui_type.as_deref());
        let mut names =
            [self.options.take("network_args.algo"), gui_type, self.options.take("network_module")];
        let is_algo_alone = names[0].is_some() && names[1..].iter().all(Option::is_none);
        let is_lycoris =
            is_algo_alone || names.iter().flatten().any(|name| name.to_lowercase().contains("lycoris"));
        if let Some(algo) = names[0].take_if(|_| !is_lycoris) {
            self.note(format!(
                "algo = {algo}: only network_module = lycoris.kohya reads it, so kohya ignored it; to use it, set `kind` under [lora]"
            ));
        }
        let kind = self.adapter_kind(&names);
        self.start_from("network_weights");
        let is_from_weights =
            self.take_set_if(self.builder.get("model.start").is_some(), "dim_from_weights").is_some();
        if is_from_weights {
            self.ignore(&[
                "network_dim",
                "network_alpha",
                "network_args.conv_dim",
                "network_args.conv_alpha",
                "network_args.factor",
            ]);
        } else {
            self.ranks(kind, is_lycoris);
        }
        self.variants(kind, is_lycoris);
        self.dropouts(kind, is_lycoris);
        let trains_text = if is_lycoris { self.lycoris_preset(is_from_weights) } else { self.blocks() };
        for name in BLOCK_LISTS.split_whitespace().map(|name| format!("network_args.{name}")) {
            if is_lycoris && self.options.take(&name).is_some() {
                self.unused
                    .push(("LyCORIS ignores these; [[lora.layers]] sets rates and ranks by block", name));
            }
        }
        self.layer_patterns();
        self.network_rates(kind, trains_text);
        self.copy_options(&[("scale_weight_norms", "lora.max_norm")]);
        if is_lycoris && kind == AdapterKind::Lora && self.builder.get("lora.max_norm").is_some() {
            self.note("`max_norm` scales a LoCon's factors, as kohya's own networks do; LyCORIS scales a multiplier beside them");
        }
    }

    /// The GUI saves the fields of every network type, and passes on those of the chosen one.
    fn gui_arguments(&mut self, gui_type: Option<&str>) {
        for (fields, types) in GUI_ARGUMENTS {
            let applies =
                gui_type.map_or(!types.is_empty(), |own| types.iter().any(|word| own.contains(word)));
            for field in fields.split_whitespace() {
                let argument = format!("network_args.{}", field.trim_start_matches("LyCORIS_"));
                // A rank of zero leaves layers out, but in the GUI's other fields zero means unset.
                let value = self.take_if(applies && !self.options.has(&argument), field);
                self.options.set(
                    &argument,
                    Vec::from_iter(value.filter(|value| field == "conv_dim" || !is_off(value))),
                );
            }
        }
    }

    /// `names` are the algorithm, the GUI's type and the module. The first that is given decides.
    fn adapter_kind(&mut self, names: &[Option<String>; 3]) -> AdapterKind {
        let mut given = names
            .iter()
            .zip(["algo", "LoRA_type", "network_module"])
            .filter_map(|(name, option)| Some((name.as_ref()?, option)));
        let Some((name, _)) = given.next() else { return AdapterKind::Lora };
        given
            .filter(|(name, _)| !name.to_lowercase().contains("lycoris"))
            .for_each(|(_, option)| self.ignored(option));
        let kind = match name.rsplit(['.', '/', ' ']).next().unwrap_or_default().to_lowercase().as_str() {
            "lokr" => AdapterKind::Lokr,
            "loha" => AdapterKind::Loha,
            "lora" | "locon" | "standard" | "kohya" => return AdapterKind::Lora,
            own if self.flow.is_some() && (own.starts_with("lora_") || ["flux1", "anima"].contains(&own)) => {
                return AdapterKind::Lora;
            }
            _ => {
                self.report_dropped(
                    name,
                    "coord trains LoRA, LoKr and LoHa, so this is a LoRA of the same rank",
                );
                return AdapterKind::Lora;
            }
        };
        self.put("lora.kind", kind.name().to_lowercase(), "");
        kind
    }

    fn ranks(&mut self, kind: AdapterKind, is_lycoris: bool) {
        let is_lokr = kind == AdapterKind::Lokr;
        let (rank, alpha) = (
            self.options.take_set("network_dim").unwrap_or("4".into()),
            self.options.take("network_alpha").unwrap_or("1".into()),
        );
        // LyCORIS adapts convolutions unless it is told not to.
        let has_convolutions = self.flow.is_none();
        let conv_rank = self
            .take_if(has_convolutions, "network_args.conv_dim")
            .or((is_lycoris && has_convolutions).then(|| rank.clone()));
        let conv_rank = conv_rank.filter(|rank| !is_off(rank));
        let conv_alpha = self.take_if(
            conv_rank.is_some() || self.options.has("network_args.conv_block_dims"),
            "network_args.conv_alpha",
        );
        let is_full = |rank: &String| is_lokr && rank.parse().is_ok_and(|rank: f64| rank >= FULL_MATRIX_RANK);
        let is_all_full = self.take_set_if(is_lokr, "network_args.full_matrix").is_some()
            || is_full(&rank) && conv_rank.iter().all(is_full);
        if is_all_full {
            self.put("lora.full_matrix", true, "");
            self.unused.extend(
                ["network_dim", "network_alpha", "conv_alpha"].map(|name| (WHOLE_MATRICES, name.into())),
            );
        } else {
            self.put("lora.rank", 4, "");
            self.put(
                "lora.rank",
                if is_full(&rank) { MAX_RANK.into() } else { parse_value(&rank) },
                "network_dim",
            );
            self.put("lora.alpha", 1, "");
            self.put("lora.alpha", parse_value(&alpha), "network_alpha");
        }
        match conv_rank {
            Some(rank) if is_all_full || is_full(&rank) => {
                self.put("lora.conv_rank", MAX_RANK, "");
                self.unused.extend(["conv_dim", "conv_alpha"].map(|name| (WHOLE_MATRICES, name.into())));
            }
            Some(rank) => {
                self.put("lora.conv_rank", parse_value(&rank), "conv_dim");
                self.put(
                    "lora.conv_alpha",
                    parse_value(&conv_alpha.unwrap_or(if is_lycoris { alpha } else { "1".into() })),
                    "conv_alpha",
                );
            }
            None => self.options.set("network_args.conv_alpha", Vec::from_iter(conv_alpha)),
        }
        match self.take_set_if(is_lokr, "network_args.factor") {
            Some(factor) if parse_value(&factor) != (-1).into() => {
                self.put("lora.factor", parse_value(&factor), "factor")
            }
            _ => {}
        }
    }

    fn variants(&mut self, kind: AdapterKind, is_lycoris: bool) {
        let has_low_rank = self.builder.get("lora.full_matrix").is_none();
        let may_have_core = (is_lycoris || kind != AdapterKind::Lora) && has_low_rank && self.flow.is_none();
        let flags = [
            ("use_tucker", "tucker", may_have_core),
            ("use_cp", "tucker", may_have_core),
            ("use_conv_cp", "tucker", may_have_core),
            ("decompose_both", "decompose_both", kind == AdapterKind::Lokr && has_low_rank),
            ("dora_wd", "dora", is_lycoris),
            ("train_norm", "norms", is_lycoris),
        ];
        for (option, key, applies) in flags {
            let key = format!("lora.{key}");
            if self
                .take_set_if(applies && self.builder.get(&key).is_none(), &format!("network_args.{option}"))
                .is_some()
            {
                self.put(&key, true, option);
            }
        }
        if self.builder.get("lora.dora").is_none() {
            self.ignore(&["network_args.wd_on_output", "network_args.bypass_mode"]);
        }
    }

    fn dropouts(&mut self, kind: AdapterKind, is_lycoris: bool) {
        // LyCORIS has no plain dropout for a LoKr or a LoHa.
        let names = ["network_args.dropout", "network_dropout"];
        if let Some(dropout) = (kind == AdapterKind::Lora).then(|| self.take_first(&names)).flatten() {
            self.put("lora.dropout", parse_value(&dropout), "network_dropout");
        }
        self.ignore(&names);
        self.copy_options(&[
            ("network_args.rank_dropout", "lora.rank_dropout"),
            ("network_args.module_dropout", "lora.module_dropout"),
        ]);
        if self.builder.get("lora.rank_dropout").is_none() {
            self.ignore(&["network_args.rank_dropout_scale"]);
        } else if is_lycoris && kind == AdapterKind::Lora {
            self.note("`rank_dropout` drops a LoCon's ranks, as kohya's own networks do; LyCORIS drops rows of the change");
        }
        if self.builder.get("lora.dora").and(self.builder.get("lora.module_dropout")).is_some() {
            self.note(
                "`module_dropout` drops a layer's change and keeps its DoRA magnitudes; LyCORIS drops both",
            );
        }
    }

    fn network_rates(&mut self, kind: AdapterKind, preset_has_text: bool) {
        // musubi-tuner never trains a text encoder.
        let may_train_text = preset_has_text && !self.is_musubi();
        let is_unet_only =
            self.take_set_if(may_train_text, "network_train_unet_only").is_some() || !may_train_text;
        let is_text_only = self.options.take_flag("network_train_text_encoder_only");
        let (mut unet, mut text) =
            (self.take_if(!is_text_only, "unet_lr"), self.take_if(!is_unet_only, "text_encoder_lr"));
        // In the GUI, zero freezes one network only if the other has a rate.
        if self.options.is_gui && [&unet, &text].into_iter().flatten().all(|rate| is_off(rate)) {
            (unet, text) = (None, None);
        }
        let needs_shared = unet.is_none() && !is_text_only || text.is_none() && !is_unet_only;
        let shared = self.take_set_if(needs_shared, "learning_rate").unwrap_or(DEFAULT_RATE.into());
        match unet.unwrap_or(shared.clone()) {
            rate if is_text_only || is_off(&rate) => self.append("lora.exclude", "unet".into(), "unet_lr"),
            rate => self.put("train.learning_rate", parse_value(&rate), "learning_rate"),
        }
        let text = text.unwrap_or(shared);
        if let [first, others @ ..] = &parse_list(&text)[..]
            && !is_unet_only
        {
            self.text_rates(first, first);
            if let Some(second) = others.iter().find(|other| parse_value(other) != parse_value(first)) {
                self.note(format!("text_encoder_lr: kohya ignores the second rate, {second}; to use it, set `text_encoder_2_learning_rate`"));
            }
        }
        self.stop_text_encoder(false);

        let is_lora = kind == AdapterKind::Lora;
        if let Some(ratio) = self.take_set_if(is_lora, "network_args.loraplus_lr_ratio") {
            self.put("lora.plus_ratio", parse_value(&ratio), "loraplus_lr_ratio");
        }
        let denoiser = if self.flow.is_some() { "transformer" } else { "unet" };
        for (network, pattern) in [("unet", denoiser), ("text_encoder", "text_encoder*")] {
            let option = format!("network_args.loraplus_{network}_lr_ratio");
            if let Some(ratio) = self.take_set_if(is_lora, &option) {
                self.override_layers(
                    vec![pattern.into()],
                    [("plus_ratio", parse_value(&ratio))].into(),
                    &option,
                );
            }
        }
    }
}
