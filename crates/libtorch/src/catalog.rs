//! PyTorch's builds, and the hardware that each one runs on.

/// The one libtorch that coord is built against and runs on. tch refuses to compile with another.
pub const LIBTORCH_VERSION: &str = "2.11.0";

const PYPI: &str = "https://pypi.org/simple";

/// One of PyTorch's builds for Linux.
#[derive(Debug, PartialEq, Eq)]
pub struct Build {
    pub name: &'static str,
    /// Builds that come from the same wheel share a folder.
    pub(crate) folder: &'static str,
    pub(crate) index: &'static str,
    /// Which of the wheel's vendor libraries are needed, if not all.
    pub(crate) only: Option<&'static [&'static str]>,
}

/// The default wheel with just the two small libraries that its CPU core links to. The trainer is
/// compiled against it, and an NVIDIA machine then only adds the rest of `cu130`.
const CPU: Build = Build { name: "cpu", only: Some(&["nvidia-cuda-runtime", "nvidia-cuda-cupti"]), ..CU130 };
const CU130: Build = Build { name: "cu130", folder: "cu130", index: PYPI, only: None };
const CU128: Build =
    Build { name: "cu128", folder: "cu128", index: "https://download.pytorch.org/whl/cu128", only: None };
const CU126: Build =
    Build { name: "cu126", folder: "cu126", index: "https://download.pytorch.org/whl/cu126", only: None };
const ROCM: Build = Build {
    name: "rocm7.2",
    folder: "rocm7.2",
    index: "https://download.pytorch.org/whl/rocm7.2",
    only: None,
};

pub const BUILDS: [&Build; 5] = [&CPU, &CU130, &CU128, &CU126, &ROCM];

/// The hardware that a build is chosen for. Versions are (major, minor).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hardware {
    Cpu,
    Nvidia { driver_cuda: (u32, u32), capability: (u32, u32) },
    Amd,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unsupported {
    #[error(
        "its compute capability is {0}.{1}, and libtorch {LIBTORCH_VERSION} needs 5.0 (GTX 900) or newer"
    )]
    Card(u32, u32),
    #[error("its driver offers CUDA {0}.{1}, too old for this card; install NVIDIA driver {2} or newer")]
    Driver(u32, u32, u32),
}

impl Build {
    pub fn named(name: &str) -> Option<&'static Self> {
        BUILDS.into_iter().find(|build| build.name == name)
    }

    /// Whether a torch wheel of this version, such as `2.11.0+cu126`, holds this build. PyPI's wheel has no
    /// label, and is the CUDA 13 build.
    pub(crate) fn is_in(&self, version: &str) -> bool {
        version.split_once('+').map_or(CU130.folder, |(_, label)| label) == self.folder
    }

    /// The build to install.
    pub fn for_hardware(hardware: Hardware) -> Result<&'static Self, Unsupported> {
        Self::all_for(hardware).map(|builds| builds[0])
    }

    /// Every build that runs on the hardware, the preferred one first. Never empty.
    pub fn all_for(hardware: Hardware) -> Result<Vec<&'static Self>, Unsupported> {
        let (driver, card) = match hardware {
            // Every build contains the CPU core.
            Hardware::Cpu => return Ok(BUILDS.into()),
            Hardware::Amd => return Ok(vec![&ROCM]),
            Hardware::Nvidia { driver_cuda, capability } => (driver_cuda, capability),
        };
        // A driver runs the builds for its own CUDA version and older ones. CUDA 12.8 and 13 builds have no
        // kernels for cards before Turing (7.5), and the 12.6 build has none from Blackwell (10.0) on.
        let candidates = [
            (&CU130, card >= (7, 5) && driver >= (13, 0)),
            (&CU126, ((5, 0)..(10, 0)).contains(&card) && driver >= (12, 0)),
            (&CU128, card >= (7, 5) && driver >= (12, 8)),
        ];
        let builds: Vec<_> =
            candidates.into_iter().filter_map(|(build, runs)| runs.then_some(build)).collect();
        match () {
            () if !builds.is_empty() => Ok(builds),
            () if card < (5, 0) => Err(Unsupported::Card(card.0, card.1)),
            () => Err(Unsupported::Driver(driver.0, driver.1, if card >= (10, 0) { 570 } else { 525 })),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nvidia(driver_cuda: (u32, u32), capability: (u32, u32)) -> Result<&'static str, Unsupported> {
        Build::for_hardware(Hardware::Nvidia { driver_cuda, capability }).map(|build| build.name)
    }

    #[test]
    fn the_build_suits_both_driver_and_card() {
        assert_eq!(nvidia((13, 0), (7, 5)), Ok("cu130"), "a T4 on a new driver");
        assert_eq!(nvidia((13, 0), (6, 1)), Ok("cu126"), "a GTX 1080 on a new driver");
        assert_eq!(nvidia((12, 2), (8, 6)), Ok("cu126"), "an RTX 3060 on driver 535");
        assert_eq!(nvidia((12, 8), (12, 0)), Ok("cu128"), "an RTX 5090 on driver 570");
    }

    #[test]
    fn the_cuda_image_has_a_build_for_every_card_and_driver_that_any_build_serves() {
        let dockerfile = include_str!("../../../deploy/docker/agent-cuda.Dockerfile");
        let in_image = dockerfile.lines().find_map(|line| line.strip_prefix("ARG BUILD=")).unwrap();
        for driver_cuda in [(12, 0), (12, 4), (12, 8), (13, 0), (13, 2)] {
            for capability in [(5, 2), (6, 1), (7, 0), (7, 5), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0)] {
                let hardware = Hardware::Nvidia { driver_cuda, capability };
                let Ok(builds) = Build::all_for(hardware) else { continue };
                assert!(builds.iter().any(|build| in_image.contains(build.name)), "{hardware:?}");
            }
        }
    }

    #[test]
    fn what_no_build_serves_is_named() {
        assert_eq!(nvidia((11, 4), (8, 6)), Err(Unsupported::Driver(11, 4, 525)));
        assert_eq!(nvidia((12, 4), (12, 0)), Err(Unsupported::Driver(12, 4, 570)));
        assert_eq!(nvidia((12, 2), (3, 7)), Err(Unsupported::Card(3, 7)));
    }
}
