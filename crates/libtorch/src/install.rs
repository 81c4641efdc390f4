use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use coord_download::{DownloadError, Http, Progress};
use coord_platform::System;
use url::Url;
use zip::ZipArchive;

use crate::wheels::{Pin, choose, first_pins, is_needed, vendor_pins};
use crate::{Build, LIBTORCH_VERSION, Runtime, Runtimes};

#[derive(Debug, thiserror::Error)]
pub enum InstallError {
    #[error(transparent)]
    Download(#[from] DownloadError),
    #[error("`{0}` is not the URL of a package index")]
    BadIndex(String),
    #[error(
        "{index} has no {project} {version} of the {build} build for {:?} on {}; give --index a mirror of \
         {usual_index}, or point COORD_LIBTORCH at a libtorch {LIBTORCH_VERSION} of your own",
        System::THIS,
        std::env::consts::ARCH
    )]
    NoWheel {
        index: String,
        project: String,
        version: String,
        build: &'static str,
        usual_index: &'static str,
    },
    #[error("cannot install into {}: {cause}", folder.display())]
    Disk { folder: PathBuf, cause: io::Error },
}

/// Installs a build unless it is there. An interrupted installation goes on where it stopped.
pub fn install(
    runtimes: &Runtimes,
    build: &Build,
    index: Option<&str>,
    progress: Progress<'_>,
) -> Result<Runtime, InstallError> {
    let folder = runtimes.folder(build);
    let disk = |cause| InstallError::Disk { folder: folder.clone(), cause };
    if let Some(runtime) = runtimes.installed(build) {
        return Ok(runtime);
    }
    if runtimes.holds_another_build(build) {
        fs::remove_dir_all(&folder).map_err(disk)?;
    }
    // A wheel's METADATA is written last, and so doubles as the record that it is unpacked.
    let records = folder.join("wheels");
    fs::create_dir_all(&records).map_err(disk)?;
    let lock = File::create(records.join("lock")).map_err(disk)?;
    lock.lock().map_err(disk)?;

    let http = Http::new(None);
    let mut wanted = first_pins(build);
    let mut seen = Vec::new();
    while let Some(pin) = wanted.pop() {
        let record = records.join(format!("{}.metadata", pin.project));
        if !record.exists() {
            let wheel = download(&http, index.unwrap_or(build.index), build, &pin, &records, progress)?;
            let metadata = unpack(&wheel, build, &folder).map_err(disk)?;
            let draft = record.with_extension("draft");
            fs::write(&draft, metadata)
                .and_then(|()| coord_platform::replace(&draft, &record))
                .map_err(disk)?;
            coord_platform::remove_file(wheel).map_err(disk)?;
        }
        let pins = vendor_pins(&fs::read_to_string(&record).map_err(disk)?, &pin.extras);
        seen.push(pin.project);
        let is_used = |pin: &Pin| {
            let is_wanted =
                !pin.extras.is_empty() || build.only.is_none_or(|only| only.contains(&pin.project.as_str()));
            is_wanted && build.system == System::Linux
        };
        wanted.extend(pins.into_iter().filter(|pin| is_used(pin) && !seen.contains(&pin.project)));
    }
    File::create(runtimes.ready_marker(build)).map_err(disk)?;
    Ok(runtimes.runtime(build))
}

fn download(
    http: &Http,
    index: &str,
    build: &Build,
    pin: &Pin,
    into: &Path,
    progress: Progress<'_>,
) -> Result<PathBuf, InstallError> {
    let page_url = Url::parse(&format!("{}/{}/", index.trim_end_matches('/'), pin.project))
        .map_err(|_| InstallError::BadIndex(index.to_owned()))?;
    let page = http.text(page_url.as_str())?;
    let wheel = choose(&page, &page_url, pin, build, std::env::consts::ARCH).ok_or_else(|| {
        InstallError::NoWheel {
            index: index.to_owned(),
            project: pin.project.clone(),
            version: pin.version.clone(),
            build: build.folder,
            usual_index: build.index,
        }
    })?;
    let path = into.join(&wheel.file_name);
    http.file(&wheel.url, &path, wheel.sha256.as_deref(), progress)?;
    Ok(path)
}

/// Unpacks the libraries and headers, and returns the wheel's METADATA.
fn unpack(wheel: &Path, build: &Build, folder: &Path) -> io::Result<String> {
    let mut archive = ZipArchive::new(BufReader::new(File::open(wheel)?))?;
    let mut metadata = String::new();
    for position in 0..archive.len() {
        let mut member = archive.by_index(position)?;
        let Some(path) = member.enclosed_name().filter(|_| member.is_file()) else { continue };
        let name = path.to_string_lossy().replace(std::path::MAIN_SEPARATOR, "/");
        if name.ends_with(".dist-info/METADATA") && path.components().count() == 2 {
            member.read_to_string(&mut metadata)?;
        } else if is_needed(&name, build) {
            let target = folder.join(path);
            target.parent().map_or(Ok(()), fs::create_dir_all)?;
            io::copy(&mut member, &mut File::create(target)?)?;
        }
    }
    Ok(metadata)
}
