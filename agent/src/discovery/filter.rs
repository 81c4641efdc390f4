//! The variables with which whoever started the agent has hidden cards from it.

use std::collections::HashMap;

use coord_proto::v1::Vendor;

use super::Card;

const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const ORDINAL: &str = "GPU_DEVICE_ORDINAL";

pub const FILTER_VARIABLES: [&str; 4] = [CUDA, ROCR, HIP, ORDINAL];

pub(super) fn apply(vendor: Vendor, environment: &HashMap<String, String>, cards: &mut [Card]) {
    let set = |name: &'static str| Some((name, environment.get(name)?));
    // ROCR filters first, and HIP, which also obeys CUDA's variable, counts among what is left.
    let (stages, counts_unusable) = match vendor {
        Vendor::Amd => ([set(ROCR), set(HIP).or(set(CUDA)).or(set(ORDINAL))], false),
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
        for &hidden in visible.iter().filter(|at| !kept.contains(at)) {
            cards[hidden].obstacle = Some(format!("{name}=\"{list}\" hides it; unset that to use it"));
        }
        visible = kept;
    }
}

/// The start of a UUID is enough.
fn has_uuid(card: &Card, entry: &str) -> bool {
    entry.len() > "GPU-".len()
        && card.uuid.as_ref().is_some_and(|uuid| uuid.to_lowercase().starts_with(&entry.to_lowercase()))
}
