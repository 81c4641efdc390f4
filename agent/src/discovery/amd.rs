//! AMD cards, from the kernel's KFD topology and DRM devices. Any key or file may be missing.

use std::collections::HashMap;
use std::fs::{self, OpenOptions};
use std::path::{Path, PathBuf};

use coord_libtorch::Hardware;
use coord_proto::v1::Vendor;

use super::{Card, DriverError, Machine};

pub(super) const INTEGRATED_TARGETS: [&str; 9] =
    ["gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153"];
const GIB: u64 = 1 << 30;

type Properties = HashMap<String, u64>;

pub(super) fn cards(machine: &Machine) -> Result<Vec<Card>, DriverError> {
    let nodes = numbered_folders(&machine.root.join("sys/class/kfd/kfd/topology/nodes"));
    if nodes.is_empty() {
        return Err(DriverError::NoAmdgpu);
    }
    // CPUs are KFD nodes too, but have no SIMD units.
    let gpus = nodes.into_iter().map(|node| (properties(&node), node));
    let gpus = gpus.filter(|(keys, _)| keys.get("simd_count").is_some_and(|&count| count > 0));
    let mut cards: Vec<_> =
        gpus.zip(0..).map(|((keys, node), index)| card(machine, &node, &keys, index)).collect();

    // A card without a UUID is named by its position among those that the runtime can open.
    for (position, card) in cards.iter_mut().filter(|card| card.obstacle.is_none()).enumerate() {
        card.isolation.push(("ROCR_VISIBLE_DEVICES", card.uuid.clone().unwrap_or(position.to_string())));
    }
    Ok(cards)
}

/// RCCL maps a peer's memory through the HSA runtime, which must therefore see the peer. So a trainer's
/// runtime is shown the usable cards of its own target, its own first, and HIP is shown only that one.
/// Other targets stay hidden: the runtime can crash on one that it does not support.
pub(super) fn expose_peers(cards: &mut [Card]) {
    let is_usable = |card: &Card| card.amd_target.is_some() && card.obstacle.is_none();
    let usable: Vec<_> = cards.iter().filter(|card| is_usable(card)).cloned().collect();
    for card in cards.iter_mut().filter(|card| is_usable(card)) {
        let peers =
            usable.iter().filter(|peer| peer.index != card.index && peer.amd_target == card.amd_target);
        let names: Vec<_> =
            [&*card].into_iter().chain(peers).map(|card| card.isolation[0].1.as_str()).collect();
        if names.len() > 1 {
            card.isolation =
                vec![("ROCR_VISIBLE_DEVICES", names.join(",")), ("HIP_VISIBLE_DEVICES", "0".into())];
        }
    }
}

fn card(machine: &Machine, node: &Path, keys: &Properties, index: u32) -> Card {
    let known = |key| keys.get(key).copied().filter(|&value| value != 0);
    let render_node = format!("renderD{}", known("drm_render_minor").unwrap_or_default());
    let drm = machine.root.join("sys/class/drm").join(&render_node).join("device");
    let text = |name| fs::read_to_string(drm.join(name)).ok().map(|text| text.trim().to_owned());
    let number = |name| text(name)?.parse::<u64>().ok();

    let target = known("gfx_target_version")
        .map(|v| format!("gfx{}{:x}{:x}", v / 10000 % 100, v / 100 % 100, v % 100));
    // Memory comes from DRM, because KFD does not count what other programs use, and its `local_mem_size` may
    // be zero.
    let total_bytes = number("mem_info_vram_total").unwrap_or_else(|| banks_bytes(node));
    let has_own_board = drm.join("mem_info_vram_vendor").exists() || drm.join("board_info").exists();
    let borrows_memory = total_bytes <= 4 * GIB
        && number("mem_info_gtt_total").is_some_and(|gtt| gtt >= (4 * total_bytes).max(8 * GIB));
    let is_known_apu = target.as_deref().is_some_and(|target| INTEGRATED_TARGETS.contains(&target));
    let name = text("product_name").filter(|name| !name.is_empty()).unwrap_or("AMD GPU".into());
    Card {
        uuid: known("unique_id").map(|id| format!("GPU-{id:016x}")),
        model: target.as_ref().map_or(name.clone(), |target| format!("{name} ({target})")),
        amd_target: target,
        integrated: is_known_apu || !has_own_board && borrows_memory,
        total_bytes,
        free_bytes: total_bytes.saturating_sub(number("mem_info_vram_used").unwrap_or(0)),
        isolation: Vec::new(),
        obstacle: ["kfd".into(), format!("dri/{render_node}")]
            .iter()
            .find_map(|file| obstacle(machine, file)),
        ..wsl_card(index)
    }
}

/// A card under WSL2, where only its index is known.
pub(super) fn wsl_card(index: u32) -> Card {
    Card {
        vendor: Vendor::Amd,
        index,
        uuid: None,
        parent: None,
        model: "AMD GPU".into(),
        hardware: Hardware::Amd { target: None },
        amd_target: None,
        integrated: false,
        total_bytes: 0,
        free_bytes: 0,
        isolation: vec![("HSA_ENABLE_DXG_DETECTION", "1".into()), ("HIP_VISIBLE_DEVICES", index.to_string())],
        obstacle: None,
    }
}

/// Says why a device file does not open. A container can see cards in sysfs that it was not given.
fn obstacle(machine: &Machine, file: &str) -> Option<String> {
    let error = OpenOptions::new().read(true).write(true).open(machine.root.join("dev").join(file)).err()?;
    Some(format!(
        "/dev/{file} does not open ({error}); add this user to the `render` and `video` groups, or give \
         the container /dev/kfd and /dev/dri"
    ))
}

fn banks_bytes(node: &Path) -> u64 {
    let banks = numbered_folders(&node.join("mem_banks")).into_iter().map(|bank| properties(&bank));
    let on_card = banks.filter(|bank| matches!(bank.get("heap_type"), Some(1 | 2)));
    on_card.filter_map(|bank| bank.get("size_in_bytes").copied()).sum()
}

fn properties(folder: &Path) -> Properties {
    let text = fs::read_to_string(folder.join("properties")).unwrap_or_default();
    let pair = |line: &str| {
        line.split_once(' ').and_then(|(key, value)| Some((key.into(), value.trim().parse().ok()?)))
    };
    text.lines().filter_map(pair).collect()
}

/// The subfolders whose names are numbers, in numeric order.
fn numbered_folders(parent: &Path) -> Vec<PathBuf> {
    let numbered =
        |entry: fs::DirEntry| Some((entry.file_name().to_str()?.parse::<u32>().ok()?, entry.path()));
    let mut folders: Vec<_> =
        fs::read_dir(parent).into_iter().flatten().flatten().filter_map(numbered).collect();
    folders.sort();
    folders.into_iter().map(|(_, path)| path).collect()
}
