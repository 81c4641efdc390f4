use std::env;
use std::path::{Path, PathBuf};

use crate::{BUILDS, Build, Hardware, LIBTORCH_VERSION, Unsupported};

/// A folder with libtorch's `lib` and `include`.
#[derive(Clone, Debug, PartialEq)]
pub struct Runtime {
    pub name: String,
    pub root: PathBuf,
}

impl Runtime {
    pub fn libraries(&self) -> PathBuf {
        self.root.join("lib")
    }
}

#[derive(Debug, thiserror::Error)]
pub enum RuntimeError {
    #[error(transparent)]
    Unsupported(#[from] Unsupported),
    #[error("libtorch {LIBTORCH_VERSION} ({0}) is not installed; run `coord setup`")]
    NotInstalled(&'static str),
    #[error(
        "{variable} names {}, which has no lib/libtorch_cpu.so; point it at a libtorch folder",
        path.display()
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
        let default = || dirs::cache_dir().unwrap_or_else(env::temp_dir).join("coord/runtimes");
        Self { root: env::var_os("COORD_RUNTIMES").map_or_else(default, PathBuf::from) }
    }

    /// The libtorch that the user named for this hardware, if any.
    pub fn users_own(hardware: Hardware) -> Result<Option<Runtime>, RuntimeError> {
        let specific = match hardware {
            Hardware::Cpu => "COORD_LIBTORCH_CPU",
            Hardware::Nvidia { .. } => "COORD_LIBTORCH_NVIDIA",
            Hardware::Amd => "COORD_LIBTORCH_AMD",
        };
        let named =
            [specific, "COORD_LIBTORCH"].into_iter().find_map(|name| Some((name, env::var_os(name)?)));
        let Some((variable, path)) = named else { return Ok(None) };
        let root = Path::new(&path).to_owned();
        if !root.join("lib/libtorch_cpu.so").exists() {
            return Err(RuntimeError::NotLibtorch { variable, path: root });
        }
        Ok(Some(Runtime { name: variable.to_owned(), root }))
    }

    pub fn find(&self, hardware: Hardware) -> Result<Runtime, RuntimeError> {
        if let Some(runtime) = Self::users_own(hardware)? {
            return Ok(runtime);
        }
        let build = Build::for_hardware(hardware)?;
        // Every build contains the CPU core.
        let others = BUILDS.into_iter().filter(|_| hardware == Hardware::Cpu);
        let found = [build].into_iter().chain(others).find_map(|build| self.installed(build));
        found.ok_or(RuntimeError::NotInstalled(build.name))
    }

    pub fn installed(&self, build: &Build) -> Option<Runtime> {
        self.ready_mark(build).exists().then(|| self.runtime(build))
    }

    pub(crate) fn runtime(&self, build: &Build) -> Runtime {
        Runtime { name: build.name.to_owned(), root: self.folder(build).join("torch") }
    }

    pub(crate) fn folder(&self, build: &Build) -> PathBuf {
        self.root.join(format!("{LIBTORCH_VERSION}-{}", build.folder))
    }

    pub(crate) fn ready_mark(&self, build: &Build) -> PathBuf {
        self.folder(build).join(format!("{}.ready", build.name))
    }
}
