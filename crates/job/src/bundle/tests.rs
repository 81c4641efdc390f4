use std::fs;

use image::RgbImage;
use tempfile::TempDir;

use super::*;
use crate::{ConfinedPaths, JobFileError, LocalPaths, PathResolver};

const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/shapes-sd");
const JOB: &str = "[model]\nbase = 'model'\n[[data]]\nimages = 'dog'\nprompt = 'sks dog'\n";

fn copy(from: &Path, to: &Path) {
    if from.is_dir() {
        fs::create_dir_all(to).unwrap();
        for child in fs::read_dir(from).unwrap().map(Result::unwrap) {
            copy(&child.path(), &to.join(child.file_name()));
        }
    } else {
        fs::copy(from, to).unwrap();
    }
}

/// The folder `upload`, with a model, an image and a stray file, beside the folder `private`.
struct Server(TempDir);

impl Server {
    fn new() -> Self {
        let server = Self(tempfile::tempdir().unwrap());
        copy(Path::new(MODEL), &server.path("upload/model"));
        for folder in ["upload/dog", "private"].map(|name| server.path(name)) {
            fs::create_dir(&folder).unwrap();
            RgbImage::new(64, 64).save(folder.join("a.png")).unwrap();
        }
        fs::write(server.path("upload/dog/notes.pdf"), "not an image").unwrap();
        fs::write(server.path("private/lines.txt"), "a secret").unwrap();
        server
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn parse(&self, text: &str, resolver: &dyn PathResolver) -> Result<Vec<JobFile>, JobFileError> {
        JobFile::parse(text, &self.path("upload/job.toml"), resolver)
    }

    fn build(&self, text: &str, warnings: &mut Vec<String>) -> Result<Vec<Bundle>, BuildError> {
        let scanned =
            ScannedJobs::scan(self.parse(text, &ConfinedPaths).unwrap(), &|_, _| (), warnings).unwrap();
        scanned.build(&self.path("digests"), Download::Everything, &mut |_, _, _| (), warnings)
    }
}

#[test]
fn a_confined_job_is_built_from_its_upload_alone() {
    let (server, mut warnings) = (Server::new(), Vec::new());
    let text = format!("{JOB}[train]\nlearning_rate = '0.01:5'");
    let bundle = server.build(&text, &mut warnings).unwrap().remove(0);
    assert_eq!((bundle.manifest.images.len(), bundle.manifest.steps()), (1, 5));
    assert!(bundle.files.values().all(|path| path.starts_with(server.path("upload"))), "{:?}", bundle.files);
    assert!(
        matches!(&warnings[..], [scan, lint] if scan.ends_with("notes.pdf") && lint.contains("ends at step 5")),
        "{warnings:?}"
    );
}

#[test]
fn every_key_that_names_a_path_is_confined() {
    let server = Server::new();
    let jobs = [
        JOB.replace("'model'", "PATH"),
        JOB.replace("'dog'", "PATH"),
        JOB.replace("[model]", "[model]\nvae = PATH"),
        JOB.replace("[model]", "[model]\nstart = PATH"),
        format!("{JOB}mask = PATH"),
        format!("{JOB}metadata = PATH"),
        format!("{JOB}templates = PATH"),
        format!("{JOB}[prior]\nimages = PATH"),
        format!("{JOB}[validation]\nimages = PATH"),
        format!("{JOB}[samples]\nfile = PATH"),
        format!("{JOB}[sweep]\nmodel.vae = [PATH]"),
    ];
    for path in ["../private/lines.txt".into(), server.path("private/lines.txt")] {
        for job in &jobs {
            let text = job.replace("PATH", &format!("'{}'", path.display()));
            server.parse(&text, &LocalPaths).unwrap();
            let error = server.parse(&text, &ConfinedPaths).unwrap_err().to_string();
            assert!(
                error.ends_with("lines.txt\": only uploaded files and folders can be named here"),
                "{text}: {error}"
            );
        }
    }
}

#[test]
fn warnings_outlast_an_error() {
    let (server, mut warnings) = (Server::new(), Vec::new());
    let text = format!("{JOB}[[data]]\nimages = 'cat'\n[[data]]\nimages = 'cow'");
    let scanned = ScannedJobs::scan(server.parse(&text, &ConfinedPaths).unwrap(), &|_, _| (), &mut warnings);
    assert_eq!((scanned.err().unwrap().0.len(), warnings.len()), (2, 1));

    let error = server.build(&JOB.replace("'model'", "'missing'"), &mut warnings).err().unwrap();
    assert_eq!((error.is_bad_input(), warnings.len()), (true, 2), "{error}");
}

#[test]
fn a_failed_download_is_not_bad_input() {
    let failed = coord_download::DownloadError::Status { url: String::new(), status: 503 };
    assert!(!BuildError::Model(failed.into()).is_bad_input());
}

#[test]
fn a_substituted_sample_option_and_a_hypernetwork_that_comfyui_misreads_get_a_warning() {
    let (server, mut warnings) = (Server::new(), Vec::new());
    let tables = "[samples]\nprompts = ['a --w 100']\n[hypernetwork]\nlayer_norm = true\nactivation = 'relu'";
    server.build(&format!("method = 'hypernetwork'\n{JOB}{tables}"), &mut warnings).unwrap();
    assert!(warnings[1].ends_with("becomes `--w 96`") && warnings[2].contains("ComfyUI"), "{warnings:?}");
}
