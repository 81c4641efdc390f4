//! Estimates a GPU's speed from its name, since neither provider gives its speed in 16 bits.

/// Words of the name, and the approximate peak TFLOP/s in fp32 and in 16 bits (dense, accumulating in fp32). The first match
/// counts. A variant that is not listed, such as a Ti, is taken for the slower plain card.
const PEAKS: [(&str, f64, f64); 33] = [
    ("V100", 14.0, 112.0),
    ("T4", 8.1, 65.0),
    ("3060", 12.7, 25.0),
    ("3070", 20.3, 41.0),
    ("3080", 29.8, 60.0),
    ("3090", 35.6, 71.0),
    ("4070", 29.1, 58.0),
    ("4080", 48.7, 97.0),
    ("4090", 82.6, 165.0),
    ("5080", 56.3, 113.0),
    ("5090", 104.8, 210.0),
    ("A2000", 8.0, 32.0),
    ("A4000", 19.2, 77.0),
    ("A4500", 23.7, 95.0),
    ("A5000", 27.8, 111.0),
    ("A6000", 38.7, 155.0),
    ("A30", 10.3, 165.0),
    ("A40", 37.4, 150.0),
    ("A100", 19.5, 312.0),
    ("L4", 30.3, 121.0),
    ("L40", 90.5, 181.0),
    ("L40S", 91.6, 362.0),
    ("2000 ADA", 12.0, 48.0),
    ("4000 SFF ADA", 19.2, 77.0),
    ("4000 ADA", 26.7, 107.0),
    ("5000 ADA", 65.3, 261.0),
    ("6000 ADA", 91.1, 364.0),
    ("PRO 4500", 50.0, 200.0),
    ("PRO 6000", 110.0, 440.0),
    ("H100", 51.0, 756.0),
    ("H200", 60.0, 835.0),
    ("B200", 75.0, 2250.0),
    ("B300", 75.0, 2250.0),
];
/// The ratio of the two peaks on GeForce cards, which is the lowest of any card with tensor cores.
const LEAST_RATIO: f64 = 2.0;
/// The assumed fraction of its peak that a GPU sustains.
const SUSTAINED: f64 = 0.6;
/// The layers of an image model at a small batch are too small to keep the largest GPUs busy.
const MAX_SUSTAINED_FLOPS: f64 = 300e12;

/// The sustained FLOP/s in fp32 and in 16 bits. A provider's own figure for the fp32 peak replaces the table's.
pub(crate) fn sustained_flops(name: &str, fp32_teraflops: Option<f64>) -> Option<[f64; 2]> {
    let name = name.to_ascii_uppercase();
    let words = Vec::from_iter(name.split(|letter: char| !letter.is_ascii_alphanumeric()));
    let known = PEAKS.iter().find(|(wanted, ..)| wanted.split(' ').all(|word| words.contains(&word)));
    let fp32 = fp32_teraflops.or(known.map(|&(_, fp32, _)| fp32))?;
    let ratio = known.map_or(LEAST_RATIO, |(_, fp32, half)| half / fp32);
    Some([fp32, ratio * fp32].map(|peak| (SUSTAINED * peak * 1e12).min(MAX_SUSTAINED_FLOPS)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_words_of_a_name_choose_the_card() {
        let half =
            |name, stated| sustained_flops(name, stated).map(|[_, half]| (half / SUSTAINED / 1e12).round());
        assert_eq!(half("NVIDIA L40S", None), Some(362.0));
        assert_eq!(half("NVIDIA L4", None), Some(121.0));
        assert_eq!(half("NVIDIA RTX A4000", None), Some(77.0));
        assert_eq!(half("NVIDIA RTX 4000 Ada Generation", None), Some(107.0));
        assert_eq!(half("NVIDIA A100-SXM4-80GB", None), Some(312.0));
        assert_eq!(half("RTX_4090", Some(41.3)), Some(83.0), "a card that its host has slowed down");
        assert_eq!(half("RTX 9999", Some(10.0)), Some(20.0));
        assert_eq!(half("RTX 9999", None), None);
    }
}
