//! Runs a workload's steps without a coordinator, agent or protocol, and prints when each ended, in seconds.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use coord_blobs::BlobFolder;
use coord_job::Manifest;
use coord_model::{Model, ModelFiles};
use coord_proto::v1::{Precision, Vendor};
use coord_proto::worker::MemoryPlan;
use coord_step::Step;
use coord_trainer::engine::TrainEngine;
use coord_trainer::job::Job;
use coord_trainer::kind_of;
use coord_trainer::latents::Latent;
use coord_trainer::torch::{Backend, process};
use serde_json::{Value, json};
use tch::Tensor;

fn main() -> Result<()> {
    let work: Value = serde_json::from_str(&std::env::args().nth(1).context("give a workload.py's JSON")?)?;
    let text = |key: &str| work[key].as_str().with_context(|| format!("{key} is missing"));
    let number = |key: &str| work[key].as_i64().with_context(|| format!("{key} is missing"));
    let vendor = text("device")?.split(':').next().and_then(Vendor::named).context("no such device")?;
    let backend = Backend::open(vendor)?;
    tch::set_num_threads(std::thread::available_parallelism()?.get() as i32);

    let folder = tempfile::tempdir()?;
    let (blobs, side) = (BlobFolder::open(folder.path())?, number("resolution")?);
    let model = Model::open(&ModelFiles::in_folder(Path::new(text("model")?))?)?;
    let shape = [1, model.spec.latent_shape((side as u32, side as u32))[0].into(), side / 8, side / 8];
    let [mean, std_dev] = [(); 2].map(|()| Tensor::rand(shape, tch::kind::FLOAT_CPU));
    let latent =
        Latent { mean, std_dev, size_conditioning: Default::default(), mask: None, inpainting_inputs: None };
    let latent = blobs.put(&Latent::write_all(&[latent])?)?;
    let manifest = json!({
        "format": 1, "name": "bare", "model": {"name": "", "files": {}},
        "pictures": [{"name": "dog", "file": latent, "caption": "a photo of sks dog", "size": [side, side]}],
        "settings": {
            "lora": {"rank": work["rank"], "targets": work["targets"]},
            "train": {"steps": work["steps"], "batch": work["batch"]},
        },
    });
    let manifest = Manifest::from_json(manifest.to_string().as_bytes())?;
    let trainable = manifest.trainable();
    let job = Arc::new(Job { id: String::new(), manifest, model, blobs });
    let precision = Precision::named(text("precision")?).context("no such precision")?;
    let compute = kind_of(precision);
    let memory_plans = vec![MemoryPlan { micro_batch: number("batch")? as u32, ..Default::default() }];
    let mut engine =
        TrainEngine::new(job, backend, compute, memory_plans, trainable, vec![latent], |report| {
            eprintln!("{report:?}")
        })?;

    let started = Instant::now();
    let step = |step| {
        engine.local_step(Step(step as u32), 1.0)?;
        Ok(started.elapsed().as_secs_f64())
    };
    println!("{:?}", (1..=number("steps")?).map(step).collect::<Result<Vec<_>>>()?);
    folder.close()?;
    process::exit_now(0)
}
