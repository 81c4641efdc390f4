//! Plans for models that are larger than their cards.

use std::sync::Arc;

use coord_blobs::Blob;
use coord_job::Manifest;
use coord_model::{ModelFiles, ModelSpec, read_spec};
use coord_proto::v1::Vendor;
use serde_json::{Value, json};

use super::fit::fit;
use super::tests::{card, job, with};
use super::*;

/// The published Qwen-Image. Its configs' other keys have their defaults.
fn qwen_image() -> Arc<dyn ModelSpec> {
    let configs = [
        (
            "transformer/config.json",
            json!({"_class_name": "QwenImageTransformer2DModel", "num_layers": 60, "num_attention_heads": 24,
            "attention_head_dim": 128, "joint_attention_dim": 3584, "in_channels": 64, "out_channels": 16, "axes_dims_rope": [16, 56, 56]}),
        ),
        (
            "text_encoder/config.json",
            json!({"model_type": "qwen2_5_vl_text", "vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944,
            "num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4, "rms_norm_eps": 1e-6}),
        ),
        ("vae/config.json", json!({"_class_name": "AutoencoderKLQwenImage"})),
        ("scheduler/scheduler_config.json", json!({"_class_name": "FlowMatchEulerDiscreteScheduler"})),
    ];
    let folder = tempfile::tempdir().unwrap();
    let write = |(name, config): (&str, Value)| {
        let path = folder.path().join(name.replace('/', "-"));
        std::fs::write(&path, config.to_string()).unwrap();
        (name.to_owned(), path)
    };
    read_spec(&ModelFiles(configs.map(write).into())).unwrap()
}

/// A LoRA at 1024 pixels, on files in bf16.
fn large_job(frozen_weights: &str, batch: u32, cluster: Value) -> Demand {
    let manifest = json!({
        "format": 1, "name": "job", "prompt_tokens": 32,
        "settings": {"train": {"batch": batch, "frozen_weights": frozen_weights}, "cluster": cluster},
        "model": {"name": "", "files": {}, "weight_bytes": [2, 2]},
        "pictures": [{"name": "", "file": Blob::of(b""), "caption": "", "size": 1024}],
    });
    Demand::new(&Manifest::from_json(manifest.to_string().as_bytes()).unwrap(), qwen_image())
}

fn rig(name: &str, gib: f64, host_gib: u64) -> Offer {
    with(card(name, Vendor::Nvidia, gib, [12.0, 30.0, 30.0]), |device| {
        device.usable_host_bytes = host_gib << 30
    })
}

#[test]
fn each_card_streams_only_what_it_has_no_room_for_and_all_share_the_job() {
    let (demand, fleet) = (
        large_job("fp8", 6, json!({})),
        [rig("small", 7.5, 28), rig("medium", 15.5, 28), rig("large", 31.5, 28)],
    );
    let streamed = fleet.each_ref().map(|info| fit(&demand, info).unwrap().memory_plans[0].streamed_percent);
    assert!(streamed[0] > streamed[1] && streamed[1] > 0 && streamed[2] == 0, "{streamed:?}");
    let plan = preview(&demand, &fleet);
    for device in &plan.devices {
        assert!(device.share > 0 && device.predicted_bytes <= device.usable_bytes, "{plan:#?}");
        assert!((1..=device.usable_host_bytes).contains(&device.predicted_host_bytes), "{plan:#?}");
    }
}

#[test]
fn the_fallbacks_go_on_to_stream_everything_and_offload_activations_in_a_few_steps() {
    let plans = fit(&large_job("fp8", 1, json!({})), &rig("large", 31.5, 60)).unwrap().memory_plans;
    let last = plans.last().unwrap();
    assert!(
        plans[0].streamed_percent == 0
            && last.streamed_percent == 100
            && last.offloaded_activations
            && plans.len() < 24,
        "{plans:#?}"
    );
}

#[test]
fn too_little_host_memory_brings_the_mildest_quantisation_that_fits() {
    let obstacle = |rounding, host_gib| {
        preview(&large_job(rounding, 1, json!({})), &[rig("rig", 7.5, host_gib)]).obstacle
    };
    assert_eq!(obstacle("saved", 60), "");
    for (host_gib, rounding) in [(28, "int8"), (14, "nf4")] {
        let advice = format!("It would fit with frozen_weights = \"{rounding}\" under [train]");
        let found = obstacle("saved", host_gib);
        assert!(found.contains("of host memory") && found.ends_with(&advice), "{found}");
        assert_eq!(obstacle(rounding, host_gib), "");
    }
}

#[test]
fn a_job_that_cannot_fit_says_what_more_host_memory_and_all_settings_would_do() {
    // Each figure is the number of GiB after these words.
    let figures = |gib, host_gib, words: &str| {
        let obstacle = preview(&large_job("saved", 1, json!({})), &[rig("rig", gib, host_gib)]).obstacle;
        let figure = |rest: &str| rest.split_once(" GiB").unwrap().0.parse::<f64>().unwrap();
        Vec::from_iter(obstacle.split(words).skip(1).map(figure))
    };
    assert!(matches!(figures(7.5, 6, "it needs ")[..], [35.0..45.0, 6.0..12.0]));
    let (as_it_is, with_larger_host) =
        (figures(2.0, 28, "it needs ")[0], figures(2.0, 28, "it would need ")[0]);
    assert!(as_it_is > 15.0 && with_larger_host == figures(2.0, 200, "it needs ")[0]);
}

#[test]
fn prodigy_is_replaced_by_an_optimizer_that_can_update_blockwise() {
    let obstacle =
        preview(&job(json!({"method": "full", "train": {"optimizer": "prodigy"}})), &[rig("rig", 5.5, 12)])
            .obstacle;
    assert!(obstacle.contains("It would fit with optimizer = \"adamw8bit\""), "{obstacle}");
}

#[test]
fn cards_in_one_machine_count_their_streamed_weights_once_and_all_else_for_each() {
    let demand = large_job("fp8", 2, json!({"workers": 2}));
    let pair = |host_gib| {
        [0, 1]
            .map(|index| Offer { key: DeviceKey { agent: "rig".into(), index }, ..rig("rig", 7.5, host_gib) })
    };
    let needed = preview(&demand, &pair(100)).devices[0].predicted_host_bytes >> 30;
    assert_eq!(preview(&demand, &pair(2 * needed - 4)).obstacle, "");
    assert!(preview(&demand, &pair(needed + 1)).obstacle.starts_with("its workers on rig need"));
}

#[test]
fn only_a_job_that_can_have_no_second_worker_updates_blockwise() {
    let dreambooth = |cluster| {
        job(json!({"method": "full", "train": {"text_encoder_learning_rate": 1e-6}, "cluster": cluster}))
    };
    let small = [rig("rig", 7.5, 28)];
    let obstacle = preview(&dreambooth(json!({})), &small).obstacle;
    assert!(obstacle.ends_with("It would fit with workers = 1 under [cluster]"), "{obstacle}");
    assert!(
        preview(&dreambooth(json!({"workers": 1})), &small).devices[0]
            .savers
            .contains(&"block-wise updates".into())
    );

    let alone_for_now = place(&dreambooth(json!({})), &[&rig("rig", 23.0, 28)], 1).unwrap();
    assert!(alone_for_now.assignments[0].fit.memory_plans.iter().all(|plan| !plan.blockwise_update));
}

#[test]
fn graphs_take_only_memory_that_is_left_over_and_are_given_up_first() {
    let (demand, plain) = (job(json!({"train": {"batch": 1}})), rig("plain", 24.0, 60));
    let without = fit(&demand, &plain).unwrap();
    let fit_in = |bytes| {
        let offer = with(plain.clone(), |device| {
            device.usable_bytes = bytes;
            device.capability.get_or_insert_default().graphs = true;
        });
        fit(&demand, &offer).unwrap()
    };
    let ample = fit_in(plain.device.usable_bytes);
    assert!(ample.memory_plans[0].graphs && ample.memory_plans[1..] == without.memory_plans);
    assert!(ample.bytes > without.bytes + (1 << 29), "they need their own activations");
    let tight = fit_in(ample.bytes - 1);
    assert_eq!((tight.bytes, tight.memory_plans), (without.bytes, without.memory_plans));
}
