//! A temporary working directory, with helpers that write jobs and read their results.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use super::{Daemon, Finished, Lora, program, repository};

/// The folder in which `coord` runs. Jobs are identified by name: `a.toml` trains into `out/a`.
pub struct TestDir(tempfile::TempDir);

impl TestDir {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Writes a job with the demo's model and images. `train` goes under `[train]`, and may add more tables.
    pub fn job(&self, name: &str, train: &str) {
        let [model, images] = ["tests/fixtures/shapes-sd", "docs/examples/demo/images"].map(repository);
        let head = format!(
            "[model]\nbase = {model:?}\n[[data]]\nimages = {images:?}\nprompt = \"a photo of a sks circle\"\n\
             [lora]\nrank = 8\n[output]\nprecision = \"fp32\"\n"
        );
        self.write(&format!("{name}.toml"), format!("{head}[train]\n{train}\n"));
    }

    pub fn edit(&self, name: &str, from: &str, to: &str) {
        let text = self.read(name);
        assert!(text.contains(from));
        self.write(name, text.replace(from, to));
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(program("coord"));
        command.args(line.split_whitespace()).current_dir(self.0.path());
        for variable in [
            "COORD_TOKEN",
            "COORD_CAPTION_KEY",
            "COORD_LOG",
            "HF_TOKEN",
            "HF_HUB_CACHE",
            "HF_HUB_OFFLINE",
            "VAST_API_KEY",
            "RUNPOD_API_KEY",
        ] {
            command.env_remove(variable);
        }
        // cargo puts its own folders on the library path. A container's driver may need to be there.
        command.env("LD_LIBRARY_PATH", std::env::var_os("COORD_TEST_DRIVER_PATH").unwrap_or_default());
        command
            .env("XDG_DATA_HOME", self.path("data"))
            .env("HF_HOME", self.path("hub"))
            .env("RUST_BACKTRACE", "1");
        command
    }

    pub fn start(&self, line: &str) -> Daemon {
        Daemon::start(&mut self.command(line))
    }

    pub fn coord(&self, line: &str) -> Finished {
        self.start(line).finish()
    }

    /// Trains on one thread, with no server.
    pub fn train_alone(&self, name: &str, train: &str) -> Lora {
        self.job(name, train);
        self.coord(&format!("run {name}.toml --device cpu --threads 1")).succeeded();
        self.lora(name)
    }

    /// The initial weights.
    pub fn untrained(&self, with_text_encoder: bool) -> Lora {
        let text = if with_text_encoder { "text_encoder_learning_rate = 1e-30" } else { "" };
        self.train_alone("untrained", &format!("steps = 1\nlearning_rate = 1e-30\n{text}"))
    }

    pub fn lora(&self, name: &str) -> Lora {
        Lora::read(&self.path(&format!("out/{name}/{name}.safetensors")))
    }

    pub fn report(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(&format!("out/{name}/report.json"))).unwrap()).unwrap()
    }

    /// The number of samples that each worker trained on, from the job's report.
    pub fn samples(&self, name: &str) -> Vec<u64> {
        self.report(name)["workers"]
            .as_array()
            .unwrap()
            .iter()
            .map(|worker| worker["samples"].as_u64().unwrap())
            .collect()
    }

    /// The checkpoints in a folder of blobs, sorted by step.
    pub fn checkpoints(&self, folder: &str) -> Vec<(u32, PathBuf)> {
        // Only a checkpoint's header has a step in it.
        let step_of = |path: &Path| {
            let bytes = fs::read(path).ok()?;
            safetensors::SafeTensors::read_metadata(&bytes)
                .ok()?
                .1
                .metadata()
                .as_ref()?
                .get("step")?
                .parse()
                .ok()
        };
        let paths = fs::read_dir(self.path(folder)).unwrap().map(|entry| entry.unwrap().path());
        let blobs = paths.filter(|path| path.file_name().unwrap().len() == 64);
        let mut checkpoints: Vec<_> = blobs.filter_map(|path| Some((step_of(&path)?, path))).collect();
        checkpoints.sort();
        checkpoints
    }

    /// Zeroes 16 KiB in the middle of each of the model's weight files that is in a folder of blobs.
    pub fn damage_cached_model(&self, folder: &str) {
        let model = coord_model::ModelFiles::in_folder(&repository("tests/fixtures/shapes-sd")).unwrap();
        for (_, original) in model.0.iter().filter(|(name, _)| name.ends_with(".safetensors")) {
            let blob = coord_blobs::Blob::of_file(original).unwrap();
            if let Ok(file) =
                fs::File::options().write(true).open(self.path(&format!("{folder}/{}", blob.sha256)))
            {
                file.write_all_at(&[0; 16 << 10], blob.size / 2).unwrap();
            }
        }
    }

    /// Writes a wrapper that runs `script`, which may change `"$@"`, and then the real trainer.
    pub fn wrapped_trainer(&self, script: &str) -> PathBuf {
        let real = program("coord-trainer");
        self.write("draft", format!("#!/usr/bin/env bash\n{script}\nexec {real:?} \"$@\"\n"));
        let wrapper = self.path(&format!("trainer-{:.8}", coord_blobs::Digest::of(script)));
        // Another process copies the file, since executing one that this process wrote can fail with ETXTBSY.
        assert!(Command::new("install").args([&self.path("draft"), &wrapper]).status().unwrap().success());
        wrapper
    }
}
