use coord_proto::v1::Vendor;
use coord_runtime::Hardware;
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use super::{Card, Machine};

pub(super) fn cards(machine: &Machine) -> Result<Vec<Card>, String> {
    let nvml = Nvml::builder().lib_path(machine.nvml_library.as_os_str()).init().map_err(explain)?;
    let version = nvml.sys_cuda_driver_version().map_err(explain)?.unsigned_abs();
    let driver_cuda = (version / 1000, version % 1000 / 10);
    let card = |index| {
        let mut card = Card {
            vendor: Vendor::Nvidia,
            index,
            uuid: None,
            model: "NVIDIA GPU".into(),
            hardware: Hardware::Nvidia { driver_cuda, capability: (0, 0) },
            amd_target: None,
            integrated: false,
            total_bytes: 0,
            free_bytes: 0,
            isolation: Vec::new(),
            obstacle: None,
        };
        // One card that has dropped off the bus must not hide the others.
        card.obstacle = describe(&nvml, driver_cuda, &mut card).err().map(explain);
        card
    };
    Ok((0..nvml.device_count().map_err(explain)?).map(card).collect())
}

fn describe(nvml: &Nvml, driver_cuda: (u32, u32), card: &mut Card) -> Result<(), NvmlError> {
    let device = nvml.device_by_index(card.index)?;
    card.model = device.name()?;
    // CUDA numbers cards fastest first and NVML by bus, so only the UUID means the same to both.
    let uuid = device.uuid()?;
    card.isolation.push(("CUDA_VISIBLE_DEVICES", uuid.clone()));
    card.uuid = Some(uuid);
    let capability = device.cuda_compute_capability()?;
    let capability = (capability.major.unsigned_abs(), capability.minor.unsigned_abs());
    card.hardware = Hardware::Nvidia { driver_cuda, capability };
    if let Ok(memory) = device.memory_info() {
        (card.total_bytes, card.free_bytes) = (memory.total, memory.free);
    }
    Ok(())
}

fn explain(error: NvmlError) -> String {
    match error {
        NvmlError::LibloadingError(_) | NvmlError::LibraryNotFound => {
            "NVIDIA's driver is not installed here (no libnvidia-ml.so.1); in a container, pass `--gpus all`"
                .into()
        }
        NvmlError::DriverNotLoaded => "NVIDIA's kernel module is not loaded; see what nvidia-smi says".into(),
        NvmlError::LibRmVersionMismatch => "NVIDIA's driver was updated while in use; reboot".into(),
        NvmlError::GpuLost => "it has dropped off the bus; check its power and riser, and reboot".into(),
        other => format!("NVIDIA's driver says: {other}; see what nvidia-smi says"),
    }
}
