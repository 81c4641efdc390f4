//! Lists a machine's GPUs by asking their drivers.

mod amd;
mod amd_windows;
mod filter;
mod nvidia;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::path::PathBuf;

use coord_libtorch::Hardware;
use coord_platform::System;
use coord_proto::v1::Vendor;
use nvml_wrapper::error::NvmlError;

/// The paths and variables that discovery reads, which tests replace.
pub struct Machine {
    /// The folder that holds `sys` and `dev`.
    pub root: PathBuf,
    pub nvml_library: PathBuf,
    pub environment: HashMap<String, String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Card {
    pub vendor: Vendor,
    /// The index in nvidia-smi, in AMD's KFD topology, or among Windows' AMD adapters with the integrated ones last.
    /// MIG slices come after the cards. Hiding cards does
    /// not change it.
    pub index: u32,
    pub uuid: Option<String>,
    /// For a MIG slice, the index of its card.
    pub parent: Option<u32>,
    pub model: String,
    pub hardware: Hardware,
    /// The LLVM target, such as `gfx1100`.
    pub amd_target: Option<String>,
    pub integrated: bool,
    /// Zero if the driver does not report it. The self-test then supplies it.
    pub total_bytes: u64,
    pub free_bytes: u64,
    /// The environment variables that make this the only card that a process uses.
    pub isolation: Vec<(&'static str, String)>,
    /// Why the card cannot be used, with the remedy.
    pub obstacle: Option<String>,
}

impl Card {
    pub fn id(&self) -> String {
        format!("{}:{}", self.vendor.name(), self.index)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Discovery {
    pub cards: Vec<Card>,
    /// Each vendor whose driver could not be asked, with the reason.
    pub absent: Vec<(Vendor, String)>,
}

pub use filter::FILTER_VARIABLES;

/// Why a vendor's driver cannot list its cards.
#[derive(Debug, thiserror::Error)]
enum DriverError {
    #[error("{}", nvidia::explain(.0))]
    Nvml(#[from] NvmlError),
    #[error("AMD's amdgpu driver is not loaded here (no /sys/class/kfd)")]
    NoAmdgpu,
    #[error("Windows lists no AMD GPU; if there is one, install AMD's Adrenalin driver")]
    NoAmdAdapter,
    #[error("Windows cannot list its GPUs ({0}); install the card's driver again")]
    Adapters(#[from] std::io::Error),
}

impl Machine {
    pub fn this() -> Self {
        let variable = |name: &str| Some((name.to_owned(), std::env::var(name).ok()?));
        Self {
            root: "/".into(),
            nvml_library: coord_platform::NVML_LIBRARY.into(),
            environment: FILTER_VARIABLES.into_iter().chain([filter::ORDER]).filter_map(variable).collect(),
        }
    }

    pub fn discover(&self) -> Discovery {
        let mut discovery = Discovery::default();
        let amd = match System::THIS {
            System::Linux => amd::cards(self),
            System::Windows => coord_platform::adapters().map_err(Into::into).and_then(amd_windows::cards),
        };
        for (vendor, found) in [(Vendor::Nvidia, nvidia::cards(self)), (Vendor::Amd, amd)] {
            match found {
                // HIP's filter counts in an order that only a trainer knows on Windows; see `number_for_hip`.
                Ok(cards) if (vendor, System::THIS) == (Vendor::Amd, System::Windows) => {
                    discovery.cards.extend(cards)
                }
                Ok(mut cards) => {
                    filter::apply(vendor, &self.environment, &mut cards);
                    amd::expose_peers(&mut cards);
                    discovery.cards.extend(cards);
                }
                Err(error) => discovery.absent.push((vendor, error.to_string())),
            }
        }
        discovery
    }

    /// WSL2 reaches cards through Windows' driver, and has no AMD topology to read.
    pub fn is_wsl(&self) -> bool {
        System::THIS == System::Linux && self.root.join("dev/dxg").exists()
    }

    /// Gives an AMD card under Windows its place among `names`, which are HIP's devices in their order.
    pub fn number_for_hip(&self, card: &mut Card, all: &[Card], names: &[String]) {
        amd_windows::number(card, all, names, filter::hip_list(&self.environment));
    }

    /// The AMD cards that a trainer has counted under WSL2.
    pub fn wsl_cards(&self, count: u32) -> Vec<Card> {
        let mut cards: Vec<_> = (0..count).map(amd::wsl_card).collect();
        filter::apply(Vendor::Amd, &self.environment, &mut cards);
        cards
    }
}

/// The host's available and total memory in bytes, within any container's limit.
pub fn host_memory() -> (u64, u64) {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let (free, total) = (system.available_memory(), system.total_memory());
    match system.cgroup_limits() {
        // A cgroup's page cache counts as used but can be reclaimed, so only its RSS is subtracted.
        Some(limits) => {
            (free.min(limits.total_memory.saturating_sub(limits.rss)), total.min(limits.total_memory))
        }
        None => (free, total),
    }
}

pub fn processor_name() -> String {
    let mut system = sysinfo::System::new();
    system.refresh_cpu_list(sysinfo::CpuRefreshKind::nothing());
    system.cpus().first().map_or("CPU", |cpu| cpu.brand().trim()).to_owned()
}
