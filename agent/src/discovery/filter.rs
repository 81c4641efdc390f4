//! Applies the variables that hide cards from the agent, such as `CUDA_VISIBLE_DEVICES`.

use std::collections::HashMap;

use coord_proto::v1::Vendor;

use super::Card;

const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const ORDINAL: &str = "GPU_DEVICE_ORDINAL";
pub(super) const ORDER: &str = "CUDA_DEVICE_ORDER";

pub const FILTER_VARIABLES: [&str; 4] = [CUDA, ROCR, HIP, ORDINAL];

/// The variable that HIP obeys, with its value.
pub(super) fn hip_list(environment: &HashMap<String, String>) -> Option<(&'static str, &String)> {
    [HIP, CUDA, ORDINAL].into_iter().find_map(|name| Some((name, environment.get(name)?)))
}

pub(super) fn apply(vendor: Vendor, environment: &HashMap<String, String>, cards: &mut [Card]) {
    let set = |name: &'static str| Some((name, environment.get(name)?));
    // ROCR filters first, and HIP, which also obeys CUDA's variable, counts among what is left.
    let (stages, counts_unusable) = match vendor {
        Vendor::Amd => ([set(ROCR), hip_list(environment)], false),
        _ => ([set(CUDA), None], true),
    };
    let mut visible: Vec<_> =
        (0..cards.len()).filter(|&at| counts_unusable || cards[at].obstacle.is_none()).collect();
    for (name, list) in stages.into_iter().flatten() {
        let find = |entry: &str| match entry.trim().parse::<usize>() {
            Ok(position) => visible.get(position).copied(),
            Err(_) => visible.iter().copied().find(|&at| has_uuid(&cards[at], entry.trim())),
        };
        // An entry that names no card ends the list.
        let kept: Vec<_> = list.split(',').map_while(find).collect();
        if vendor == Vendor::Nvidia && is_ambiguous(list, environment, cards, &kept) {
            let remedy = format!(
                "{name}=\"{list}\" is ambiguous, since CUDA and nvidia-smi number mixed cards differently; set \
                 {ORDER}=PCI_BUS_ID, or list UUIDs from `nvidia-smi -L`"
            );
            cards
                .iter_mut()
                .filter(|card| card.obstacle.is_none())
                .for_each(|card| card.obstacle = Some(remedy.clone()));
            return;
        }
        // Naming a card keeps its MIG slices.
        let is_kept = |at: &usize| {
            kept.contains(at) || cards[*at].parent.is_some_and(|parent| kept.contains(&(parent as usize)))
        };
        let hidden: Vec<_> = visible.iter().copied().filter(|at| !is_kept(at)).collect();
        for hidden in hidden {
            cards[hidden].obstacle = Some(format!("{name}=\"{list}\" hides it; unset that to use it"));
        }
        visible = kept;
    }
}

/// Whether an index in `list` may mean another card to CUDA than to NVML. NVML orders cards by PCI bus, and
/// CUDA by default puts the fastest first. That matters if the cards differ and some are left out.
fn is_ambiguous(list: &str, environment: &HashMap<String, String>, cards: &[Card], kept: &[usize]) -> bool {
    let whole = || cards.iter().enumerate().filter(|(_, card)| card.parent.is_none() && card.uuid.is_some());
    !kept.is_empty()
        && list.split(',').any(|entry| entry.trim().parse::<usize>().is_ok())
        && environment.get(ORDER).is_none_or(|order| order != "PCI_BUS_ID")
        && whole().any(|(at, _)| !kept.contains(&at))
        && whole().any(|(_, card)| whole().any(|(_, other)| other.model != card.model))
}

/// Whether `entry` is a prefix of the card's UUID.
fn has_uuid(card: &Card, entry: &str) -> bool {
    entry.len() > "GPU-".len()
        && card.uuid.as_ref().is_some_and(|uuid| uuid.to_lowercase().starts_with(&entry.to_lowercase()))
}
