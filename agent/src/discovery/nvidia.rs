//! NVIDIA cards and their MIG slices, from NVML.

use coord_libtorch::Hardware;
use coord_proto::v1::Vendor;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::{Card, DriverError, Machine};

const MIG_ENABLED: u32 = 1;

pub(super) fn cards(machine: &Machine) -> Result<Vec<Card>, DriverError> {
    let nvml = Nvml::builder().lib_path(machine.nvml_library.as_os_str()).init()?;
    let version = nvml.sys_cuda_driver_version()?.unsigned_abs();
    let driver_cuda = (version / 1000, version % 1000 / 10);
    let card = |index, device: &Result<Device, NvmlError>| {
        let mut card = Card {
            vendor: Vendor::Nvidia,
            index,
            uuid: None,
            parent: None,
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
        card.obstacle = match device {
            Ok(device) => describe(device, driver_cuda, &mut card).err().as_ref().map(explain),
            Err(error) => Some(explain(error)),
        };
        card
    };
    let count = nvml.device_count()?;
    let devices: Vec<_> = (0..count).map(|index| nvml.device_by_index(index)).collect();
    let mut cards: Vec<_> = (0..).zip(&devices).map(|(index, device)| card(index, device)).collect();
    for (parent, device) in
        devices.iter().enumerate().filter_map(|(at, device)| Some((at, device.as_ref().ok()?)))
    {
        if !device.mig_mode().is_ok_and(|mode| mode.current == MIG_ENABLED) {
            continue;
        }
        cards[parent].obstacle =
            Some("it is in MIG mode, so only its slices can train; `coord doctor` lists them".into());
        // NVML counts the positions for slices, and returns an error for each empty one.
        let slices = (0..device.mig_device_count().unwrap_or(0))
            .filter_map(|position| device.mig_device_by_index(position).ok());
        for slice in slices {
            let mut card =
                Card { index: cards.len() as u32, parent: Some(parent as u32), ..cards[parent].clone() };
            card.obstacle = identify(&slice, &mut card).err().as_ref().map(explain);
            cards.push(card);
        }
    }
    Ok(cards)
}

fn describe(device: &Device, driver_cuda: (u32, u32), card: &mut Card) -> Result<(), NvmlError> {
    identify(device, card)?;
    let capability = device.cuda_compute_capability()?;
    let capability = (capability.major.unsigned_abs(), capability.minor.unsigned_abs());
    card.hardware = Hardware::Nvidia { driver_cuda, capability };
    Ok(())
}

/// Fills in the fields that a MIG slice does not share with its card.
fn identify(device: &Device, card: &mut Card) -> Result<(), NvmlError> {
    card.model = device.name()?;
    // CUDA numbers cards fastest first and NVML by bus, so only the UUID means the same to both.
    let uuid = device.uuid()?;
    card.isolation = vec![("CUDA_VISIBLE_DEVICES", uuid.clone())];
    card.uuid = Some(uuid);
    (card.total_bytes, card.free_bytes) =
        device.memory_info().map_or((0, 0), |memory| (memory.total, memory.free));
    Ok(())
}

pub(super) fn explain(error: &NvmlError) -> String {
    match error {
        NvmlError::LibloadingError(_) | NvmlError::LibraryNotFound => {
            let remedy = if coord_platform::IS_UNIX { "; in a container, pass `--gpus all`" } else { "" };
            format!("NVIDIA's driver is not installed here (no {}){remedy}", coord_platform::NVML_LIBRARY)
        }
        NvmlError::DriverNotLoaded => "NVIDIA's kernel module is not loaded; see what nvidia-smi says".into(),
        NvmlError::LibRmVersionMismatch => "NVIDIA's driver was updated while in use; reboot".into(),
        NvmlError::GpuLost => "it has dropped off the bus; check its power and riser, and reboot".into(),
        other => format!("NVIDIA's driver says: {other}; see what nvidia-smi says"),
    }
}
