//! The settings of libtorch's GPU caching allocator, which reach a trainer through one environment variable.

/// libtorch reads the first of these that is set. The trainer is given only the last.
pub(crate) const VARIABLES: [&str; 3] = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", VARIABLE];
pub(crate) const VARIABLE: &str = "PYTORCH_ALLOC_CONF";
/// Images of several sizes fragment an allocator whose segments cannot grow.
pub(crate) const EXPANDABLE: &str = "expandable_segments:True";
pub(crate) const NOT_EXPANDABLE: &str = "expandable_segments:False";

const FRACTION: &str = "per_process_memory_fraction";

/// Joins lists of `key:value`, where a later list overrides an earlier one. The allocator may take `fraction`
/// of the card's memory, or less if a list sets a lower fraction.
pub(crate) fn settings<'a>(lists: impl IntoIterator<Item = &'a str>, mut fraction: Option<f64>) -> String {
    let mut entries = Vec::new();
    for entry in
        lists.into_iter().flat_map(|list| list.split(',')).map(str::trim).filter(|entry| !entry.is_empty())
    {
        let (key, value) = entry.split_once(':').unwrap_or_default();
        match value.trim().parse::<f64>() {
            Ok(configured) if key.trim() == FRACTION => {
                fraction = Some(fraction.map_or(configured, |other| other.min(configured)))
            }
            _ => entries.push(entry.to_owned()),
        }
    }
    entries.extend(fraction.map(|fraction| format!("{FRACTION}:{:.4}", fraction.clamp(0.001, 1.0))));
    entries.join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_users_settings_are_kept_and_the_lower_limit_wins() {
        let configured = "roundup_power2_divisions:[256:1,>:8], per_process_memory_fraction: 0.5";
        assert_eq!(
            settings([EXPANDABLE, configured], Some(0.75)),
            "expandable_segments:True,roundup_power2_divisions:[256:1,>:8],per_process_memory_fraction:0.5000"
        );
        assert!(settings([configured], Some(0.25)).ends_with(">:8],per_process_memory_fraction:0.2500"));
        assert_eq!(settings([""], None), "");
    }
}
