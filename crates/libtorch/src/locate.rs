use std::env;
use std::path::{Path, PathBuf};

use coord_platform::{System, library_file};

use crate::{Build, Hardware, LIBTORCH_VERSION, Unsupported};

/// A folder with libtorch's `lib` and `include`.
#[derive(Clone, Debug, PartialEq)]
pub struct Runtime {
    pub name: String,
    pub root: PathBuf,
}

impl Runtime {
    /// The folders for the library path: libtorch's own, then those of the vendor's wheels beside it. On Linux libtorch
    /// finds these by itself, but they open each other by bare name: NVRTC cannot compile without its `builtins` on the path.
    pub fn libraries(&self) -> Vec<PathBuf> {
        let nvidia = children(&self.root.join("../nvidia"), "").into_iter().map(|wheel| wheel.join("lib"));
        let vendors = nvidia.chain(self.rocm_folders("_rocm_sdk_")).filter(|path| path.is_dir());
        [self.root.join("lib")].into_iter().chain(vendors).collect()
    }

    /// The libraries that a trainer must load by their whole paths, in this order. AMD's driver has older ones of the same
    /// names in Windows' own folder, which is searched before the library path.
    pub fn preloads(&self) -> Vec<PathBuf> {
        let folders = self.rocm_folders("_rocm_sdk_core");
        let named = |start| folders.iter().flat_map(move |folder| children(folder, start));
        let files = ["amd_comgr", "amdhip64", "hiprtc"].into_iter().flat_map(named);
        files.filter(|file| file.extension().is_some_and(|extension| extension == "dll")).collect()
    }

    fn rocm_folders(&self, start: &str) -> Vec<PathBuf> {
        children(&self.root.join(".."), start).into_iter().map(|wheel| wheel.join("bin")).collect()
    }
}

/// The entries of a folder whose names have this start, sorted.
fn children(folder: &Path, start: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let has_start =
        |entry: &std::fs::DirEntry| entry.file_name().as_encoded_bytes().starts_with(start.as_bytes());
    let mut paths = Vec::from_iter(entries.filter(has_start).map(|entry| entry.path()));
    paths.sort();
    paths
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum RuntimeError {
    #[error(transparent)]
    Unsupported(#[from] Unsupported),
    #[error("libtorch {LIBTORCH_VERSION} ({0}) is not installed; run `coord setup`")]
    NotInstalled(&'static str),
    #[error(
        "{variable} names {}, which has no lib/{}; point it at a libtorch folder",
        path.display(),
        library_file("torch_cpu")
    )]
    NotLibtorch { variable: &'static str, path: PathBuf },
}

/// The folder that holds every installed build.
#[derive(Clone, Debug)]
pub struct Runtimes {
    root: PathBuf,
}

impl Runtimes {
    pub fn from_environment() -> Self {
        let default = || dirs::cache_dir().unwrap_or_else(env::temp_dir).join("coord").join("runtimes");
        Self { root: env::var_os("COORD_RUNTIMES").map_or_else(default, PathBuf::from) }
    }

    /// The libtorch that the user named for this hardware, if any.
    pub fn users_own(hardware: Hardware) -> Result<Option<Runtime>, RuntimeError> {
        let specific = match hardware {
            Hardware::Cpu => "COORD_LIBTORCH_CPU",
            Hardware::Nvidia { .. } => "COORD_LIBTORCH_NVIDIA",
            Hardware::Amd { .. } => "COORD_LIBTORCH_AMD",
        };
        let named =
            [specific, "COORD_LIBTORCH"].into_iter().find_map(|name| Some((name, env::var_os(name)?)));
        let Some((variable, path)) = named else { return Ok(None) };
        let root = Path::new(&path).to_owned();
        if !root.join("lib").join(library_file("torch_cpu")).exists() {
            return Err(RuntimeError::NotLibtorch { variable, path: root });
        }
        Ok(Some(Runtime { name: variable.to_owned(), root }))
    }

    pub fn find(&self, hardware: Hardware) -> Result<Runtime, RuntimeError> {
        if let Some(runtime) = Self::users_own(hardware)? {
            return Ok(runtime);
        }
        self.first_installed(hardware)
    }

    fn first_installed(&self, hardware: Hardware) -> Result<Runtime, RuntimeError> {
        let builds = Build::all_for(hardware, System::THIS)?;
        builds
            .iter()
            .find_map(|build| self.installed(build))
            .ok_or(RuntimeError::NotInstalled(builds[0].name))
    }

    pub fn installed(&self, build: &Build) -> Option<Runtime> {
        (self.ready_marker(build).exists() && !self.holds_another_build(build)).then(|| self.runtime(build))
    }

    /// Whether the build's folder holds a different build of torch. coord 0.1.0 unpacked whichever one a
    /// mirror had.
    pub(crate) fn holds_another_build(&self, build: &Build) -> bool {
        let metadata =
            std::fs::read_to_string(self.folder(build).join("wheels/torch.metadata")).unwrap_or_default();
        let version = metadata.lines().find_map(|line| line.strip_prefix("Version: "));
        version.is_some_and(|version| !build.is_in(version))
    }

    pub(crate) fn runtime(&self, build: &Build) -> Runtime {
        Runtime { name: build.name.to_owned(), root: self.folder(build).join("torch") }
    }

    pub(crate) fn folder(&self, build: &Build) -> PathBuf {
        self.root.join(format!("{LIBTORCH_VERSION}-{}", build.folder))
    }

    pub(crate) fn ready_marker(&self, build: &Build) -> PathBuf {
        self.folder(build).join(format!("{}.ready", build.name))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn an_installed_build_serves_every_card_and_driver_that_it_runs_on() {
        let found = |installed: &[&str], driver_cuda, capability| {
            let folder = tempfile::tempdir().unwrap();
            let runtimes = Runtimes { root: folder.path().into() };
            for build in installed.iter().map(|name| Build::named(name, System::THIS).unwrap()) {
                fs::create_dir_all(runtimes.folder(build)).unwrap();
                fs::write(runtimes.ready_marker(build), "").unwrap();
            }
            runtimes
                .first_installed(Hardware::Nvidia { driver_cuda, capability })
                .ok()
                .map(|found| found.name)
        };
        assert_eq!(found(&["cu126"], (13, 0), (8, 6)).unwrap(), "cu126", "an RTX 3060 after a driver update");
        assert_eq!(
            found(&["cu128"], (13, 0), (12, 0)).unwrap(),
            "cu128",
            "an RTX 5090 after a driver update"
        );
        assert_eq!(found(&["cu126", "cu130"], (13, 0), (8, 6)).unwrap(), "cu130");
        assert_eq!(found(&["cu126", "cu130"], (12, 4), (8, 6)).unwrap(), "cu126");
        assert_eq!(found(&["cu126", "cpu"], (13, 0), (12, 0)), None, "cu126 has no kernels for an RTX 5090");
        assert_eq!(found(&["cu128", "cu130"], (13, 0), (6, 1)), None, "neither has kernels for a GTX 1080");
    }
}
