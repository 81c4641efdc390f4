//! No key vanishes: each one changes the job, or is named in the report.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::imported;

const SOURCES: [&str; 11] = [
    include_str!("../ai_toolkit.rs"),
    include_str!("../command.rs"),
    include_str!("../datasets.rs"),
    include_str!("../flow.rs"),
    include_str!("../layers.rs"),
    include_str!("../leftovers.rs"),
    include_str!("../method.rs"),
    include_str!("../network.rs"),
    include_str!("../optimizer.rs"),
    include_str!("../schedule.rs"),
    include_str!("../training.rs"),
];
/// The names that the importer puts together from parts, and one that it has never heard of.
const OTHERS: &str = "unheard_of use_object_template loraplus_unet_lr_ratio train_double_block_indices exclude_patterns \
    include_patterns is_xl is_flux is_v2 width height seed only_if_contains ignore_if_contains subsets datasets general";

/// Every word in the importer's string literals, so that a key is tested as soon as the importer knows it.
fn known_names() -> BTreeSet<&'static str> {
    let literals = SOURCES.iter().flat_map(|source| source.split('"').skip(1).step_by(2));
    let words = literals
        .chain([OTHERS])
        .flat_map(|text| text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_'));
    words
        .filter(|word| {
            word.contains('_')
                || OTHERS.contains(word)
                || ["epoch", "factor", "template", "resume", "name", "lr", "betas", "eps"].contains(word)
        })
        .filter(|word| word.len() > 1)
        .collect()
}

/// Adds each name to each of the tables at `pointers` in turn.
fn assert_no_key_vanishes(config: Value, is_toml: bool, pointers: &[&str]) {
    let outcome = |config: &Value| {
        let text = if is_toml { toml::to_string(config).unwrap() } else { config.to_string() };
        imported(&[&text]).map(|job| job.job_toml).ok()
    };
    let (usual, names, mut vanished) = (outcome(&config).unwrap(), known_names(), Vec::new());
    assert!(names.len() > 300 && names.contains("scale_weight_norms"));
    for (pointer, name) in pointers.iter().flat_map(|pointer| names.iter().map(move |&name| (pointer, name)))
    {
        let mut changed = config.clone();
        match changed.pointer_mut(pointer).unwrap() {
            Value::Array(arguments) => arguments.push(format!("{name}=24").into()),
            table if table[name].is_null() => table[name] = 24.into(),
            table if table[name].is_number() => table[name] = 48.into(),
            _ => continue,
        }
        if outcome(&changed).is_some_and(|job| job == usual && !job.contains(name)) {
            vanished.push(format!("{pointer}/{name}"));
        }
    }
    assert_eq!(vanished, [""; 0], "in {config}");
}

#[test]
fn in_the_guis_files() {
    let common = json!({"train_data_dir": "img", "epoch": 3, "learning_rate": 1e-4, "max_resolution": "512,512", "noise_offset_type": "Original"});
    let kinds = [
        json!({"LoRA_type": "Standard", "unet_lr": 1e-4, "text_encoder_lr": 5e-5, "optimizer": "Prodigy", "lr_scheduler": "constant"}),
        json!({"LoRA_type": "LyCORIS/LoKr", "network_dim": 100000, "conv_dim": 100000, "optimizer": "Adafactor", "sdxl": true}),
        json!({"LoRA_type": "Flux1", "flux1_checkbox": true, "timestep_sampling": "sigmoid", "enable_bucket": true}),
        json!({"sdxl": true, "learning_rate_te1": 1e-6, "max_train_epochs": 2}),
        json!({"image_folder": "img", "create_buckets": true, "lr_scheduler": "cosine", "lr_warmup_steps": 5}),
        json!({"token_string": "sks", "template": "style template"}),
    ];
    for mut config in kinds {
        common.as_object().unwrap().iter().for_each(|(key, value)| config[key] = value.clone());
        assert_no_key_vanishes(config, false, &[""]);
    }
}

#[test]
fn in_a_config_with_its_dataset_and_lists_of_arguments() {
    for (module, optimizer) in [("networks.lora", "DAdaptAdam"), ("lycoris.kohya", "AdamWScheduleFree")] {
        let config = json!({
            "network": {"network_module": module, "network_args": ["conv_dim=4"], "nested": {"seed": 1}},
            "optimizer": {"optimizer_type": optimizer, "optimizer_args": [], "lr_scheduler_type": "Rex", "lr_scheduler_args": []},
            "general": {"resolution": 512},
            "datasets": [{"subsets": [{"image_dir": "a"}, {"image_dir": "b", "is_reg": true}]}, {"subsets": [{"image_dir": "c"}]}],
        });
        let tables = [
            "/network/nested",
            "/general",
            "/datasets/0",
            "/datasets/0/subsets/0",
            "/datasets/0/subsets/1",
            "/datasets/1",
        ];
        let lists = ["/network/network_args", "/optimizer/optimizer_args", "/optimizer/lr_scheduler_args"];
        assert_no_key_vanishes(config, true, &[&tables[..], &lists].concat());
    }
}

#[test]
fn in_the_files_of_lora_easy_training_scripts_and_musubi_tuner() {
    let easy = json!({"subsets": [{"image_dir": "a"}], "network_args": {"args": {"network_dim": 8, "network_args": {"algo": "loha"}}}});
    assert_no_key_vanishes(
        easy,
        true,
        &["/subsets/0", "/network_args/args", "/network_args/args/network_args"],
    );
    let musubi = json!({"network_module": "networks.lora_zimage", "dit": "z.safetensors", "datasets": [{"image_directory": "a"}]});
    assert_no_key_vanishes(musubi, true, &["", "/datasets/0"]);
}

#[test]
fn in_an_ai_toolkit_config() {
    let process = json!({
        "type": "sd_trainer", "model": {"name_or_path": "a/b", "arch": "flux"}, "network": {"type": "lora", "network_kwargs": {}},
        "train": {"optimizer_params": {}, "ema_config": {}}, "save": {}, "sample": {"prompts": ["a dog", "a cat"]},
        "datasets": [{"folder_path": "a"}, {"folder_path": "b", "is_reg": true}],
    });
    let within = [
        "",
        "/model",
        "/network",
        "/network/network_kwargs",
        "/train",
        "/train/optimizer_params",
        "/train/ema_config",
        "/save",
        "/sample",
        "/datasets/0",
        "/datasets/1",
    ];
    let within = within.map(|table| format!("/config/process/0{table}"));
    let pointers = Vec::from_iter(within.iter().map(String::as_str).chain(["", "/config"]));
    assert_no_key_vanishes(json!({"config": {"process": [process]}}), false, &pointers);
}
