//! What kohya's trainer and its GUI make of a recipe, where that is not what the keys seem to say.

use std::path::Path;

use serde_json::{Value, json};

use super::{imported, job, valid_job};
use crate::import::{ImportOptions, ImportedJob, Input, import};

fn from_file(path: &Path) -> ImportedJob {
    import(
        vec![Input::File(path.into())],
        &ImportOptions { base: None, rebase: &|path| path.display().to_string() },
    )
    .unwrap()
}

#[track_caller]
fn assert_has(job: &Value, expected: Value) {
    for (pointer, value) in expected.as_object().unwrap() {
        assert_eq!(job.pointer(pointer).unwrap_or(&Value::Null), value, "{pointer} in {job}");
    }
}

#[track_caller]
fn assert_imports(text: &str, expected: Value) {
    let (job, dropped) = valid_job(&[text]);
    assert_has(&job, expected);
    assert_eq!(dropped, [""; 0], "{text}");
}

#[test]
fn files_that_were_once_changed_without_a_word_keep_their_training() {
    let cases = [
        (
            "zero-means-unset.json",
            json!({"/train/learning_rate": 1e-4, "/train/text_encoder_learning_rate": 1e-4}),
        ),
        ("blank-cycles.json", json!({"/train/cycles": 10})),
        (
            "sdxl-dreambooth.json",
            json!({"/train/text_encoder_learning_rate": 3e-6, "/train/text_encoder_2_learning_rate": 0}),
        ),
        ("sdxl-finetune.toml", json!({"/method": "full", "/train/text_encoder_learning_rate": null})),
        (
            "tight-backslash.sh",
            json!({"/data/0/images": "img", "/train/learning_rate": 6e-5, "/lora/rank": 32, "/train/epochs": 5}),
        ),
        (
            "easy-scripts.toml",
            json!({"/data/0/repeats": 4, "/data/0/shuffle_tags": true, "/train/batch": 2, "/lora/rank": 8}),
        ),
    ];
    for (name, expected) in cases {
        let imported =
            from_file(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/kohya").join(name));
        assert_has(&job(&imported), expected);
        assert_eq!(imported.report.dropped, [""; 0], "{name}");
        assert_eq!(imported.job_toml.contains("sdxl_train.py is assumed"), name == "sdxl-finetune.toml");
    }
}

#[test]
fn the_script_and_the_gui_decide_which_text_encoders_train_and_for_how_long() {
    let text = "/train/text_encoder_learning_rate";
    let cases = [
        ("train_db.py --stop_text_encoder_training=-1", json!({text: null})),
        (
            "train_db.py --stop_text_encoder_training 300",
            json!({text: 2e-6, "/train/stop_text_encoder": 300}),
        ),
        (
            r#"{"epoch": 1, "learning_rate": 1e-5, "stop_text_encoder_training": 40}"#,
            json!({"/train/stop_text_encoder": 0.4}),
        ),
        (
            r#"{"epoch": 1, "learning_rate": 1e-5, "create_buckets": false, "min_bucket_reso": 64}"#,
            json!({text: null, "/buckets/min": 64}),
        ),
        (
            "sdxl_train.py --train_text_encoder --learning_rate_te1 0",
            json!({text: null, "/train/text_encoder_2_learning_rate": 2e-6}),
        ),
        (
            r#"{"LoRA_type": "Standard", "unet_lr": 0, "text_encoder_lr": 5e-5}"#,
            json!({text: 5e-5, "/lora/exclude": ["unet"]}),
        ),
    ];
    cases.into_iter().for_each(|(text, expected)| assert_imports(text, expected));
}

#[test]
fn lycoris_has_its_own_defaults_and_presets() {
    let line = |script, arguments| {
        format!(
            "{script}train_network.py --network_module lycoris.kohya --network_dim 8 --network_alpha 4 --network_args {arguments}"
        )
    };
    let cases = [
        (
            line("", "algo=loha dora_wd=True use_tucker=False"),
            json!({"kind": "loha", "rank": 8, "alpha": 4, "conv_rank": 8, "conv_alpha": 4, "dora": true, "targets": "all"}),
        ),
        (
            line("sdxl_", "algo=lokr factor=6 conv_dim=2 train_norm=True"),
            json!({"kind": "lokr", "factor": 6, "rank": 8, "alpha": 4, "conv_rank": 2, "conv_alpha": 4, "norms": true}),
        ),
        (
            line("", "algo=lokr full_matrix=True preset=attn-only"),
            json!({"kind": "lokr", "full_matrix": true, "targets": "attention"}),
        ),
        (line("flux_", "algo=locon"), json!({"rank": 8, "alpha": 4})),
    ];
    for (text, lora) in cases {
        assert_has(&valid_job(&[&text]).0, json!({"/lora": lora}));
    }
    let gui = json!({"LoRA_type": "LyCORIS/LoKr", "network_dim": 100000, "conv_dim": 100000, "factor": 6, "use_cp": true, "network_dropout": 0.1, "scale_weight_norms": 1});
    assert_imports(
        &gui.to_string(),
        json!({"/lora": {"kind": "lokr", "full_matrix": true, "conv_rank": 1024, "factor": 6, "targets": "all", "max_norm": 1}}),
    );
    assert!(valid_job(&[&line("", "algo=ia3")]).1[0].starts_with("ia3: coord trains LoRA, LoKr and LoHa"));
}

#[test]
fn lists_by_block_become_tables_for_the_blocks_that_differ() {
    let ones = |count| vec!["1"; count].join(",");
    let line = |script, arguments: String| {
        format!("{script}train_network.py --network_dim 1 --network_args {arguments}")
    };
    let cases = [
        (line("", format!("down_lr_weight={} mid_lr_weight=1", ones(12))), Value::Null),
        (
            line("", "down_lr_weight=0.5,0.05,0.5 mid_lr_weight=2 block_lr_zero_threshold=0.1".into()),
            json!([{"match": ["input_blocks.0", "input_blocks.2"], "rate": 0.5}, {"match": "input_blocks.1", "rate": 0}, {"match": "middle_block", "rate": 2}]),
        ),
        (
            line("sdxl_", format!("block_dims={},16,0,{}", ones(11), ones(10))),
            json!([{"match": "middle_block.1", "rank": 16}, {"match": "middle_block.2", "rate": 0}]),
        ),
        (
            line("", "loraplus_text_encoder_lr_ratio=4".into()),
            json!([{"match": "text_encoder*", "plus_ratio": 4}]),
        ),
    ];
    cases.into_iter().for_each(|(text, layers)| assert_imports(&text, json!({"/lora/layers": layers})));
    let curve = json!({"/lora/layers/0": {"match": "output_blocks.0", "rate": 0.25}, "/lora/layers/4": {"match": "output_blocks.4", "rate": 0.75}});
    assert_imports(&line("sdxl_", "up_lr_weight=linear+0.25".into()), curve);

    let flux = "flux_train_network.py --network_args train_double_block_indices=none train_single_block_indices=1-37 single_dim=8";
    assert_has(
        &valid_job(&[flux]).0,
        json!({"/lora/exclude/19": "single_blocks.0", "/lora/exclude/20": null, "/lora/layers/0/rank": 8}),
    );
    let musubi = r#"qwen_image_train_network.py --network_args "exclude_patterns=['.*txt_mlp.*', 'a{1,2}']""#;
    assert_imports(musubi, json!({"/lora/exclude": ["/^(?:.*txt_mlp.*)$/", "/^(?:a{1,2})$/"]}));
}

#[test]
fn optimizers_and_schedulers_get_their_packages_defaults() {
    let cases = [
        ("--optimizer_args betas=(0.9,0.999) eps=1e-08", json!({"/optimizer": null})),
        (
            "--optimizer_type DAdaptAdam --optimizer_args weight_decay=0.1 growth_rate=1.02",
            json!({"/optimizer": {"decouple": false, "growth_rate": 1.02}}),
        ),
        ("--optimizer_type came_pytorch.CAME", json!({"/train/optimizer": "came", "/train/weight_decay": 0})),
        (
            "--optimizer_type Adafactor --learning_rate 1e-4 --lr_scheduler adafactor",
            json!({"/optimizer": {"relative_step": true, "scale_parameter": true}, "/train/learning_rate": 1, "/train/text_encoder_learning_rate": 1}),
        ),
        (
            "--optimizer_type AdamWScheduleFree --optimizer_args warmup_steps=50 --lr_scheduler cosine --lr_warmup_steps 9",
            json!({"/train/warmup": 50, "/train/schedule": null, "/train/weight_decay": 0}),
        ),
        (
            "--lr_scheduler constant --lr_scheduler_type CosineAnnealingLR --lr_scheduler_args T_max=30 eta_min=1e-6",
            json!({"/train/schedule": "cosine", "/train/period": 30, "/train/min_learning_rate": 1e-6}),
        ),
        (
            "--lr_scheduler_type a.RexAnnealingWarmRestarts --lr_scheduler_args gamma=0.9 --lr_scheduler_num_cycles 3 --warmup_ratio 0.05",
            json!({"/train/schedule": "rex", "/train/cycles": 3, "/train/cycle_decay": 0.9, "/train/warmup": 0.05}),
        ),
        (
            "--lr_scheduler cosine_with_min_lr --lr_scheduler_min_lr_ratio 0.07",
            json!({"/train/min_learning_rate": "7%"}),
        ),
        (
            "--adaptive_noise_scale 0.005 --multires_noise_iterations 6 --debiased_estimation_loss --resolution 512,650 --enable_wildcard",
            json!({"/loss": {"multires_noise_iterations": 6, "debiased_estimation": true}, "/train/resolution": [512, 648], "/data/0/wildcards": true}),
        ),
    ];
    cases
        .into_iter()
        .for_each(|(options, expected)| assert_imports(&format!("train_network.py {options}"), expected));
}

#[test]
fn kohyas_metadata_gives_its_recipe() {
    let subsets = json!([{"image_dir": "10_sks dog", "num_repeats": 10, "img_count": 5, "shuffle_caption": true, "keep_tokens_separator": "", "is_reg": false}]);
    let metadata = json!({
        "ss_base_model_version": "sdxl_base_v1-0", "ss_sd_model_name": "pony.safetensors", "ss_output_name": "rex", "ss_learning_rate": "1.0",
        "ss_unet_lr": "None", "ss_text_encoder_lr": "[]", "ss_network_module": "lycoris.kohya", "ss_network_dim": "8", "ss_network_alpha": "4.0",
        "ss_network_args": r#"{"algo": "lokr", "factor": "4", "dropout": null}"#, "ss_max_train_steps": "900", "ss_steps": "300",
        "ss_optimizer": "prodigyopt.prodigy.Prodigy(weight_decay=0.1,betas=(0.9, 0.99),use_bias_correction=True)", "ss_noise_offset": "None",
        "ss_gradient_accumulation_steps": "2", "ss_multires_noise_discount": "0.3", "ss_full_fp16": "False", "ss_huber_c": "0.1",
        "ss_datasets": json!([{"batch_size_per_device": 3, "resolution": [768, 768], "tag_frequency": {"a": {"b": 1}}, "subsets": subsets}]).to_string(),
    });
    let folder = tempfile::tempdir().unwrap();
    let write = |metadata: Value| {
        let tensor = json!({"dtype": "F32", "shape": [], "data_offsets": [0, 4]});
        let (header, path) = (
            json!({"__metadata__": metadata, "lora_unet_a.alpha": tensor}).to_string(),
            folder.path().join("rex.SafeTensors"),
        );
        std::fs::write(&path, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 4]].concat())
            .unwrap();
        path
    };
    let recovered = from_file(&write(metadata));
    let expected = json!({
        "/name": "rex", "/model/base": "pony.safetensors",
        "/data": [{"images": "10_sks dog", "subfolders": false, "repeats": 10, "shuffle_tags": true}],
        "/lora": {"kind": "lokr", "factor": 4, "rank": 8, "alpha": 4, "conv_rank": 8, "conv_alpha": 4},
        "/train": {"learning_rate": 1, "resolution": 768, "batch": 6, "steps": 900, "optimizer": "prodigy", "weight_decay": 0.1},
        "/optimizer": {"betas": [0.9, 0.99], "safeguard_warmup": false},
    });
    assert_has(&job(&recovered), expected);
    assert_eq!(recovered.report.dropped, [""; 0]);

    let options = ImportOptions { base: None, rebase: &|_| String::new() };
    let error = import(vec![Input::File(write(json!({"format": "pt"})))], &options).unwrap_err().to_string();
    assert!(error.contains("has no training settings"), "{error}");
}

#[test]
fn a_shell_variable_is_pointed_out() {
    for line in
        ["train_network.py --train_data_dir $DATA/img", r"train_network.py --train_data_dir %DATA%\img"]
    {
        assert!(imported(&[line]).unwrap().report.notes[0].contains("shell variables are not expanded"));
    }
}

#[test]
fn of_an_option_in_two_tables_the_later_is_used() {
    let job = imported(&["[z]\nnetwork_dim = 8\n[a]\nnetwork_dim = 32"]).unwrap();
    assert!(job.job_toml.contains("rank = 32"), "{}", job.job_toml);
    assert!(job.report.notes[0].starts_with("network_dim has different values in two tables"));
}

#[test]
fn only_lycoris_reads_algo() {
    let line =
        |module| format!("train_network.py --network_module {module} --network_args algo=lokr dora_wd=True");
    assert_imports(&line("lycoris.kohya"), json!({"/lora/kind": "lokr", "/lora/dora": true}));
    assert_imports(&line("networks.lora"), json!({"/lora/kind": null, "/lora/dora": null}));
    assert!(imported(&[&line("networks.lora")]).unwrap().job_toml.contains("algo = lokr: only"));
}

#[test]
fn a_folder_that_only_coord_would_read_is_named() {
    let images = tempfile::tempdir().unwrap();
    let line = format!("train_network.py --train_data_dir {}", images.path().display());
    for (folder, is_named) in [("2_dog/.cache", false), ("2_dog/old", true)] {
        std::fs::create_dir_all(images.path().join(folder)).unwrap();
        assert_eq!(imported(&[&line]).unwrap().job_toml.contains("and coord reads it"), is_named);
    }
}
