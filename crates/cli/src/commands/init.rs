//! `coord init`.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::Context;
use coord_job::starter::{self, StarterJob};
use coord_job::{DataSource, dataset};
use coord_model::{FlowIdentity, ModelLocation};
use coord_proto::counted;

use crate::arguments::{DEFAULT_BASE, Init};
use crate::failure::{Failure, Outcome};
use crate::progress;
use crate::terminal::{print_status, print_warnings};

pub fn init(Init { folder, base, prompt, out }: Init) -> Outcome {
    let whole = coord_platform::resolve(&folder).unwrap_or_else(|_| folder.clone());
    let name = whole.file_stem().unwrap_or_default().to_string_lossy();
    let is_given = prompt.is_some();
    let prompt = prompt.unwrap_or_else(|| format!("a photo of sks {name}"));
    let source = DataSource::plain(folder.clone(), Some(prompt.clone()));
    let scan =
        dataset::scan(&source, &[], &progress::counts("reading images")).map_err(Failure::bad_input)?;
    print_warnings(&scan.warnings);
    let prompt = (is_given || !scan.is_named_by_folders).then_some(prompt);
    let flow = identify(&base);
    let base = if Path::new(&base).exists() { path_for_job_file(&out, Path::new(&base)) } else { base };
    let subject = StarterJob {
        steps: None,
        name: &name,
        base: &base,
        folder: &path_for_job_file(&out, &folder),
        prompt: prompt.as_deref(),
        images: &scan.images,
        flow: flow.as_ref(),
    };
    write_new(&out, &starter::job_toml(&subject))?;
    print_status(format_args!(
        "wrote {} for {}; read it, then `coord run {}`",
        out.display(),
        counted(scan.images.len(), "image"),
        as_argument(&out)
    ));
    Ok(())
}

/// The settings of a job depend on its model's family. The default model's is known without asking the hub.
fn identify(base: &str) -> Option<FlowIdentity> {
    let location = ModelLocation { name_or_path: base.into(), path: base.into() };
    let identity = if base == DEFAULT_BASE { Ok(None) } else { coord_model::identify_flow(&location) };
    let warn =
        |error| print_warnings(&[format!("the job has the settings of Stable Diffusion, because {error}")]);
    identity.map_err(warn).ok().flatten()
}

/// A path as it is typed in a command that is suggested.
pub fn as_argument(path: &Path) -> String {
    let text = path.display().to_string();
    if text.contains(' ') { format!("\"{text}\"") } else { text }
}

/// Rewrites a path that is relative to the working folder, so that it is correct in the job file `job`.
pub fn path_for_job_file(job: &Path, path: &Path) -> String {
    let is_here = job.parent().is_none_or(|folder| folder.as_os_str().is_empty() || folder == Path::new("."));
    // `D:photos` starts at that drive's working folder, which a later command need not have.
    let has_drive = matches!(path.components().next(), Some(std::path::Component::Prefix(_)));
    let whole = std::path::absolute(path).ok().filter(|_| !is_here || has_drive);
    whole.as_deref().unwrap_or(path).display().to_string()
}

pub fn write_new(path: &Path, text: &str) -> Outcome {
    File::create_new(path)
        .and_then(|mut file| file.write_all(text.as_bytes()))
        .with_context(|| format!("cannot write {} (--out names another file)", path.display()))
        .map_err(Failure::bad_input)
}
