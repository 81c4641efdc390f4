//! AMD cards on Windows, from its list of adapters. ROCm cannot be asked yet, since each family needs a build of its own.

use std::ops::RangeInclusive;

use coord_libtorch::Hardware;
use coord_platform::Adapter;

use super::amd::{INTEGRATED_TARGETS, wsl_card};
use super::{Card, DriverError};

const AMD: u32 = 0x1002;
/// The first part of a driver's version in Windows. ROCm 7 is newer than every driver before this series.
const MIN_DRIVER_SERIES: u16 = 32;
/// A GPU of an unknown model with less dedicated memory than this is taken to be integrated.
const MIN_DISCRETE_BYTES: u64 = 3 << 30;

/// The LLVM target of each chip, by PCI device id.
const TARGETS: [(RangeInclusive<u32>, &str); 20] = [
    (0x73A0..=0x73BF, "gfx1030"),
    (0x73C0..=0x73DF, "gfx1031"),
    (0x73E0..=0x73FF, "gfx1032"),
    (0x7420..=0x743F, "gfx1034"),
    (0x7440..=0x745F, "gfx1100"),
    (0x7460..=0x747F, "gfx1101"),
    (0x7480..=0x749F, "gfx1102"),
    (0x7550..=0x755F, "gfx1201"),
    (0x7590..=0x759F, "gfx1200"),
    (0x163F..=0x163F, "gfx1033"),
    (0x1435..=0x1435, "gfx1033"),
    (0x1681..=0x1681, "gfx1035"),
    (0x164D..=0x164D, "gfx1035"),
    (0x164E..=0x164E, "gfx1036"),
    (0x13C0..=0x13C0, "gfx1036"),
    (0x15BF..=0x15BF, "gfx1103"),
    (0x15C8..=0x15C8, "gfx1103"),
    (0x1900..=0x1901, "gfx1103"),
    (0x150E..=0x150E, "gfx1150"),
    (0x1586..=0x1586, "gfx1151"),
];

pub(super) fn cards(adapters: Vec<Adapter>) -> Result<Vec<Card>, DriverError> {
    let mut cards = Vec::from_iter(adapters.into_iter().filter(|adapter| adapter.vendor_id == AMD).map(card));
    // Windows lists the adapter of the main display first, which is often the integrated one.
    cards.sort_by_key(|card| card.integrated);
    cards.iter_mut().zip(0..).for_each(|(card, index)| card.index = index);
    Some(cards).filter(|cards| !cards.is_empty()).ok_or(DriverError::NoAmdAdapter)
}

fn card(adapter: Adapter) -> Card {
    let target = TARGETS.iter().find(|(ids, _)| ids.contains(&adapter.device_id)).map(|&(_, target)| target);
    let too_old = |[series, major, minor, build]: [u16; 4]| {
        (series < MIN_DRIVER_SERIES).then(|| {
            format!("its driver, {series}.{major}.{minor}.{build}, is too old for ROCm; install the newest Adrenalin driver from amd.com")
        })
    };
    Card {
        model: adapter.name.trim().into(),
        hardware: Hardware::Amd { target },
        amd_target: target.map(Into::into),
        integrated: target.map_or(adapter.dedicated_bytes < MIN_DISCRETE_BYTES, |target| {
            INTEGRATED_TARGETS.contains(&target)
        }),
        total_bytes: adapter.dedicated_bytes,
        // An integrated GPU's budget includes shared memory.
        free_bytes: adapter.budget_bytes.unwrap_or(u64::MAX).min(adapter.dedicated_bytes),
        isolation: Vec::new(),
        obstacle: target.and(adapter.driver_version).and_then(too_old),
        ..wsl_card(0)
    }
}

/// Cards of one name are matched in their order. `filter` is the user's variable that hides some of HIP's devices.
pub(super) fn number(card: &mut Card, all: &[Card], names: &[String], filter: Option<(&str, &String)>) {
    // One driver writes "Radeon(TM) 780M" where another has "Radeon 780M".
    let plain = |name: &str| {
        name.to_lowercase().replace("(tm)", "").replace(|letter: char| !letter.is_alphanumeric(), "")
    };
    let is_alike = |name: &str| plain(name) == plain(&card.model);
    let rank = all.iter().filter(|other| other.index < card.index && is_alike(&other.model)).count();
    let only = (all.len() == 1 && names.len() == 1).then_some(0);
    let position = (0..names.len()).filter(|&position| is_alike(&names[position])).nth(rank).or(only);
    match (position.map(|position| position.to_string()), filter) {
        (None, _) => {
            let found =
                if names.is_empty() { "no GPU".into() } else { format!("only {}", names.join(" and ")) };
            card.obstacle = Some(format!(
                "ROCm finds {found}; install the newest Adrenalin driver from amd.com, and restart"
            ));
        }
        (Some(position), Some((name, list))) if list.split(',').all(|entry| entry.trim() != position) => {
            card.obstacle = Some(format!("{name}=\"{list}\" hides it; unset that to use it"));
        }
        (Some(position), _) => card.isolation = vec![("HIP_VISIBLE_DEVICES", position)],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    fn adapter(name: &str, device_id: u32, dedicated_bytes: u64) -> Adapter {
        let (budget_bytes, driver_version) = (Some(15 * GIB), Some([32, 0, 21025, 1]));
        Adapter {
            name: name.into(),
            vendor_id: AMD,
            device_id,
            dedicated_bytes,
            budget_bytes,
            driver_version,
        }
    }

    fn machine() -> Vec<Card> {
        let radeon = adapter("AMD Radeon RX 6800 XT", 0x73BF, 16 * GIB);
        let others = [0x10DE, 0x1414].map(|vendor_id| Adapter { vendor_id, ..radeon.clone() });
        cards(
            [[adapter("AMD Radeon(TM) 780M", 0x15BF, 4 * GIB), radeon.clone()], others]
                .concat()
                .into_iter()
                .chain([radeon])
                .collect(),
        )
        .unwrap()
    }

    #[test]
    fn integrated_gpus_come_last_and_only_dedicated_memory_counts() {
        let facts = Vec::from_iter(
            machine()
                .into_iter()
                .map(|card| (card.index, card.amd_target.unwrap(), card.integrated, card.free_bytes / GIB)),
        );
        assert_eq!(
            facts,
            [
                (0, "gfx1030".into(), false, 15),
                (1, "gfx1030".into(), false, 15),
                (2, "gfx1103".into(), true, 4)
            ]
        );
        let old = Adapter { driver_version: Some([31, 0, 21001, 45002]), ..adapter("", 0x744C, 24 * GIB) };
        assert!(card(old).obstacle.unwrap().starts_with("its driver, 31.0.21001.45002, is too old"));
    }

    #[test]
    fn each_card_gets_its_own_place_in_hips_order() {
        let places = |names: &[&str], hidden: Option<&str>| {
            let (names, list) =
                (Vec::from_iter(names.iter().map(|&name| name.to_owned())), hidden.map(String::from));
            let place = |mut card: Card| {
                number(
                    &mut card,
                    &machine(),
                    &names,
                    list.as_ref().map(|list| ("HIP_VISIBLE_DEVICES", list)),
                );
                card.isolation.pop().map_or("-".into(), |(_, position)| position)
            };
            machine().into_iter().map(place).collect::<String>()
        };
        let names = ["AMD Radeon 780M", "AMD Radeon RX 6800 XT", "AMD Radeon RX 6800 XT"];
        assert_eq!(
            [places(&names, None), places(&names, Some("2, 0")), places(&names[1..2], None)],
            ["120", "-20", "0--"]
        );
    }
}
