//! What a release stored still opens, and what it offered still exists. `tests/fixtures/releases/write.py`
//! records a release in a zip.

mod stored;
mod surface;

use std::collections::HashMap;
use std::fs::{self, File};

use coord_blobs::Digest;
use serde_json::Value;

use crate::support::{Cluster, Daemon, TestDir, repository};

const RELEASES: [&str; 1] = ["15ebad3"];

/// A folder with the release's files, and its `record.json`.
fn unpack(release: &str) -> (TestDir, Value) {
    let (dir, model) = (TestDir::new(), repository("tests/fixtures/shapes-sd"));
    let file = File::open(repository(&format!("tests/fixtures/releases/{release}.zip"))).unwrap();
    let mut archive = zip::ZipArchive::new(file).unwrap();
    archive.extract(dir.path("")).unwrap();
    // A link to the whole folder would give the model another name than the release saw.
    fs::create_dir(dir.path("model")).unwrap();
    for part in fs::read_dir(&model).unwrap().map(Result::unwrap) {
        std::os::unix::fs::symlink(part.path(), dir.path("model").join(part.file_name())).unwrap();
    }

    // The model's blobs are empty in the zip, to keep it small.
    let model_files = coord_model::ModelFiles::in_folder(&model).unwrap().0.into_values();
    let contents = model_files.map(|path| fs::read(path).unwrap());
    let by_hash: HashMap<_, _> = contents.map(|bytes| (Digest::of(&bytes).to_string(), bytes)).collect();
    for folder in ["server/blobs", "out/local/.coord/state/blobs"] {
        by_hash.iter().for_each(|(hash, bytes)| dir.write(&format!("{folder}/{hash}"), bytes));
    }
    let record = serde_json::from_slice(&fs::read(dir.path("record.json")).unwrap()).unwrap();
    (dir, record)
}

/// A coordinator on the release's data folder, and an agent that connects with the release's token.
fn start_cluster(dir: TestDir) -> (Cluster, Daemon) {
    // A coordinator rewrites its token files when its address changes.
    for role in ["admin", "agent"] {
        fs::copy(dir.path(&format!("server/{role}.token")), dir.path(&format!("released-{role}.token")))
            .unwrap();
    }
    let cluster = Cluster::at(dir, &coord_test_servers::own_loopback().to_string(), "");
    let line = format!(
        "agent --name rig --data-dir rig --device cpu --threads 1 --price 1 {}",
        access(&cluster, "released-agent")
    );
    let agent = Daemon::agent(&mut cluster.dir.command(&line));
    (cluster, agent)
}

/// The address in a recorded token is that of a coordinator that has gone.
fn access(cluster: &Cluster, token: &str) -> String {
    format!("--token-file {token}.token --server {}", cluster.coordinators[0].address)
}

/// The step that a job was paused at, and the one that the release then trained it to.
fn steps(dir: &TestDir, record: &Value, job: &str) -> [u64; 2] {
    [&record["steps"][job], &released_report(dir, job)["steps"]].map(|step| step.as_u64().unwrap())
}

fn released_report(dir: &TestDir, job: &str) -> Value {
    serde_json::from_slice(&fs::read(dir.path(&format!("expected/{job}/report.json"))).unwrap()).unwrap()
}
