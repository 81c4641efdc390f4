//! Data folders, checkpoints and tokens.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use coord_blobs::Digest;
use coord_job::settings::Settings;
use coord_model::ModelFiles;
use coord_test_servers::cached;
use serde_json::{Value, json};

use super::{RELEASES, access, released_report, start_cluster, steps, unpack};
use crate::support::{Lora, TestDir};

/// An exported file's metadata, without what differs between two exports of one job.
fn metadata(path: &Path) -> BTreeMap<String, String> {
    let (_, header) = safetensors::SafeTensors::read_metadata(&fs::read(path).unwrap()).unwrap();
    let is_steady = |key: &str| !["_at", "date", "hash", "comment"].iter().any(|part| key.contains(part));
    header.metadata().clone().unwrap().into_iter().filter(|(key, _)| is_steady(key)).collect()
}

fn assert_finished_as_the_release_did(dir: &TestDir, job: &str) {
    let file = format!("{job}/{job}.{}", if job == "hypernetwork" { "pt" } else { "safetensors" });
    let [ours, released] = ["out", "expected"].map(|folder| dir.path(&format!("{folder}/{file}")));
    // Processors round differently. The bound is about 1% of what the last steps change.
    let error = Lora::read(&ours).relative_error(&Lora::read(&released));
    println!("{job}: {error:.1e}");
    assert!(error < 2e-5, "{job}: {error:.1e}");
    if job != "hypernetwork" {
        let (mut ours, mut released) = (metadata(&ours), metadata(&released));
        // Keys may be added. The first release misspelled kohya's name for AdamW.
        ours.retain(|key, _| released.contains_key(key));
        released.entry("ss_optimizer".into()).and_modify(|name| *name = name.replace("Adamw", "AdamW"));
        assert_eq!(ours, released);
    }
    let losses = |report: Value| serde_json::from_value::<Vec<f64>>(report["loss"].clone()).unwrap();
    let [ours, released] = [dir.report(job), released_report(dir, job)].map(losses);
    assert_eq!(ours.len(), released.len());
    assert!(ours.iter().zip(&released).all(|(ours, released)| (ours / released - 1.0).abs() < 1e-3));
}

#[test]
fn a_releases_paused_jobs_finish_with_the_same_weights_and_its_tokens_keep_their_rights() {
    for release in RELEASES {
        let (dir, record) = unpack(release);
        let (cluster, _agent) = start_cluster(dir);
        let dir = &cluster.dir;
        let as_holder_of = |token, line: &str| dir.coord(&format!("{line} {}", access(&cluster, token)));
        as_holder_of("released-admin", "token list").succeeded();
        as_holder_of("user", "token list").failed(1, &["admin"]);
        as_holder_of("revoked", "jobs").failed(1, &["token"]);

        for job in record["steps"].as_object().unwrap().keys().filter(|job| *job != "local") {
            let ([paused, last], status) = (steps(dir, &record, job), cluster.status(job));
            assert_eq!((&status["state"], &status["step"]), (&"paused".into(), &paused.into()));
            as_holder_of("user", &format!("resume {job} --steps {last}")).succeeded();
            cluster.fetch_when_done(job);
            assert!(cluster.logs(job).contains(&format!("resuming from the checkpoint of step {paused}\n")));
            assert_finished_as_the_release_did(dir, job);
        }
        assert!(dir.path("out/adamw/samples/adamw-step00000000-00.png").exists());
    }
}

#[test]
fn a_releases_interrupted_run_finishes_with_the_same_weights() {
    for release in RELEASES {
        let (dir, record) = unpack(release);
        let [paused, last] = steps(&dir, &record, "local");
        dir.edit("local.toml", "1000000", &last.to_string());
        let said = dir.coord("run local.toml --device cpu --threads 1").succeeded().stderr;
        assert!(said.contains(&format!("resuming from the checkpoint of step {paused}\n")), "{said}");
        assert_finished_as_the_release_did(&dir, "local");
    }
}

/// Format 1 has no names, and optimizer state is still stored by offset. So the order is part of both formats.
#[test]
fn each_family_and_method_keeps_its_parameters_in_the_released_order() {
    let lora = json!({"conv_rank": 2, "plus_ratio": 2});
    let text = json!({"text_encoder_learning_rate": 1e-4});
    let methods = [
        json!({"lora": lora, "train": text}),
        json!({"method": "full", "train": text}),
        json!({"method": "embedding"}),
        json!({"method": "hypernetwork", "hypernetwork": {"activation": "relu", "layer_norm": true}}),
    ];
    let order_hash = |family: &str| {
        let files = ModelFiles::in_folder(&cached("references").join(family)).unwrap();
        let spec = coord_model::read_spec(&files).unwrap();
        let lines = methods.iter().flat_map(|method| {
            let settings: Settings = serde_json::from_value(method.clone()).unwrap();
            settings.trainable().parameters(&*spec)
        });
        let lines =
            lines.map(|one| format!("{} {} {}\n", one.component.folder(), one.name, json!(one.shape)));
        format!("{:.12}", Digest::of(lines.collect::<String>()))
    };
    assert_eq!(["sd15", "sd21", "sdxl"].map(order_hash), ["daa93c4394ec", "0d187d47268a", "23ae0bccabcd"]);
}
