//! PyTorch's builds, and the hardware that each one runs on.

use coord_platform::System;

/// The one libtorch that coord is built against and runs on. tch refuses to compile with another.
pub const LIBTORCH_VERSION: &str = "2.11.0";

const PYPI: &str = "https://pypi.org/simple";
/// The ROCm that AMD's Windows wheels of that libtorch were built with.
pub(crate) const WINDOWS_ROCM_VERSION: &str = "7.13.0";

/// One build of PyTorch.
#[derive(Debug, PartialEq, Eq)]
pub struct Build {
    pub name: &'static str,
    pub(crate) system: System,
    /// Builds that come from the same wheel share a folder.
    pub(crate) folder: &'static str,
    pub(crate) index: &'static str,
    /// What may follow the `+` in the wheel's version. PyPI's wheels have nothing there.
    labels: &'static [&'static str],
    /// Which of the wheel's vendor libraries are needed, if not all.
    pub(crate) only: Option<&'static [&'static str]>,
    /// For AMD on Windows, the family of GPUs. A last `X` stands for any digit.
    pub(crate) family: Option<&'static str>,
}

macro_rules! pytorch {
    ($system:ident, $name:literal) => {
        Build {
            name: $name,
            system: System::$system,
            folder: $name,
            index: concat!("https://download.pytorch.org/whl/", $name),
            labels: &[$name],
            only: None,
            family: None,
        }
    };
}

macro_rules! amd {
    ($name:literal, $family:literal) => {
        Build {
            index: concat!("https://repo.amd.com/rocm/whl/", $family),
            labels: &["rocm7.13.0"],
            family: Some($family),
            ..pytorch!(Windows, $name)
        }
    };
}

/// On Linux, PyPI's wheel is the CUDA 13 build.
const CU130: Build = Build { index: PYPI, labels: &["", "cu130"], ..pytorch!(Linux, "cu130") };

/// Each system's CPU build comes first, and the trainer is compiled against it.
static BUILDS: [Build; 14] = [
    // This has just the two small libraries that the CPU core links to. An NVIDIA machine then only adds the rest.
    Build { name: "cpu", only: Some(&["nvidia-cuda-runtime", "nvidia-cuda-cupti"]), ..CU130 },
    CU130,
    pytorch!(Linux, "cu128"),
    pytorch!(Linux, "cu126"),
    pytorch!(Linux, "rocm7.2"),
    Build { index: PYPI, labels: &["", "cpu"], ..pytorch!(Windows, "cpu") },
    pytorch!(Windows, "cu130"),
    pytorch!(Windows, "cu128"),
    pytorch!(Windows, "cu126"),
    amd!("rocm-gfx103x", "gfx103X-all"),
    amd!("rocm-gfx110x", "gfx110X-all"),
    amd!("rocm-gfx120x", "gfx120X-all"),
    amd!("rocm-gfx1150", "gfx1150"),
    amd!("rocm-gfx1151", "gfx1151"),
];

/// The hardware that a build is chosen for. Versions are (major, minor).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hardware {
    Cpu,
    Nvidia {
        driver_cuda: (u32, u32),
        capability: (u32, u32),
    },
    /// Only on Windows does the build depend on the LLVM target, such as `gfx1030`.
    Amd {
        target: Option<&'static str>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unsupported {
    #[error(
        "its compute capability is {0}.{1}, and libtorch {LIBTORCH_VERSION} needs 5.0 (GTX 900) or newer"
    )]
    Card(u32, u32),
    #[error("its driver offers CUDA {0}.{1}, too old for this card; install NVIDIA driver {2} or newer")]
    Driver(u32, u32, u32),
    #[error(
        "AMD has no libtorch {LIBTORCH_VERSION} for it on Windows, where that takes a Radeon RX 6000, 7000 or 9000; try Linux"
    )]
    AmdOnWindows,
}

impl Build {
    pub fn all(system: System) -> impl Iterator<Item = &'static Self> {
        BUILDS.iter().filter(move |build| build.system == system)
    }

    pub fn named(name: &str, system: System) -> Option<&'static Self> {
        Self::all(system).find(|build| build.name == name)
    }

    /// Whether a torch wheel of this version, such as `2.11.0+cu126`, holds this build.
    pub(crate) fn is_in(&self, version: &str) -> bool {
        self.labels.contains(&version.split_once('+').map_or("", |(_, label)| label))
    }

    /// The build to install on this machine.
    pub fn for_hardware(hardware: Hardware) -> Result<&'static Self, Unsupported> {
        Self::all_for(hardware, System::THIS).map(|builds| builds[0])
    }

    /// Every build that runs on the hardware, the preferred one first. Never empty.
    pub fn all_for(hardware: Hardware, system: System) -> Result<Vec<&'static Self>, Unsupported> {
        let (driver, card) = match hardware {
            // Every build contains the CPU core.
            Hardware::Cpu => return Ok(Self::all(system).collect()),
            Hardware::Amd { target } => {
                let covers = |family: &str| {
                    target.is_some_and(|own| own.starts_with(family.trim_end_matches("X-all")))
                };
                let found = Self::all(system)
                    .find(|build| build.name.starts_with("rocm") && build.family.is_none_or(covers));
                return found.map(|build| vec![build]).ok_or(Unsupported::AmdOnWindows);
            }
            Hardware::Nvidia { driver_cuda, capability } => (driver_cuda, capability),
        };
        // A driver runs the builds for its own CUDA version and older ones. CUDA 12.8 and 13 builds have no
        // kernels for cards before Turing (7.5), and the 12.6 build has none from Blackwell (10.0) on.
        let candidates = [
            ("cu130", card >= (7, 5) && driver >= (13, 0)),
            ("cu126", ((5, 0)..(10, 0)).contains(&card) && driver >= (12, 0)),
            ("cu128", card >= (7, 5) && driver >= (12, 8)),
        ];
        let builds = Vec::from_iter(
            candidates.into_iter().filter_map(|(name, runs)| Self::named(name, system).filter(|_| runs)),
        );
        match system {
            _ if !builds.is_empty() => Ok(builds),
            _ if card < (5, 0) => Err(Unsupported::Card(card.0, card.1)),
            _ if card >= (10, 0) => Err(Unsupported::Driver(driver.0, driver.1, 570)),
            System::Linux => Err(Unsupported::Driver(driver.0, driver.1, 525)),
            System::Windows => Err(Unsupported::Driver(driver.0, driver.1, 528)),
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
                let Ok(builds) = Build::all_for(hardware, System::Linux) else { continue };
                assert!(builds.iter().any(|build| in_image.contains(build.name)), "{hardware:?}");
            }
        }
    }

    #[test]
    fn on_windows_an_amd_card_gets_its_familys_build() {
        let index =
            |target, system| Build::all_for(Hardware::Amd { target }, system).map(|builds| builds[0].index);
        assert_eq!(index(Some("gfx1030"), System::Windows), Ok("https://repo.amd.com/rocm/whl/gfx103X-all"));
        assert_eq!(index(Some("gfx1201"), System::Windows), Ok("https://repo.amd.com/rocm/whl/gfx120X-all"));
        assert_eq!(index(Some("gfx1151"), System::Windows), Ok("https://repo.amd.com/rocm/whl/gfx1151"));
        assert_eq!([Some("gfx1010"), None].map(|target| index(target, System::Windows).is_err()), [true; 2]);
        assert_eq!(index(None, System::Linux), Ok("https://download.pytorch.org/whl/rocm7.2"));
        assert!(
            BUILDS
                .iter()
                .filter(|build| build.family.is_some())
                .all(|build| build.is_in(&format!("2+rocm{WINDOWS_ROCM_VERSION}")))
        );
    }

    #[test]
    fn what_no_build_serves_is_named() {
        assert_eq!(nvidia((11, 4), (8, 6)), Err(Unsupported::Driver(11, 4, 525)));
        assert_eq!(nvidia((12, 4), (12, 0)), Err(Unsupported::Driver(12, 4, 570)));
        assert_eq!(nvidia((12, 2), (3, 7)), Err(Unsupported::Card(3, 7)));
    }
}
