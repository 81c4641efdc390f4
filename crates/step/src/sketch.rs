//! Compares two large vectors on different machines by a few random projections: the AMS sketch (Alon, Matias
//! and Szegedy, 1996, "The space complexity of approximating the frequency moments").

use crate::{MemberId, Step};

pub const PROJECTIONS: usize = 8;
/// A replica whose weights differ by more than this fraction of their norm is sent the state again.
const MAX_DRIFT: f64 = 1e-5;
const INTERVAL_STEPS: u32 = 50;

/// A vector's norm, and its dot products with fixed vectors of random signs. The products of two vectors
/// differ by about the Euclidean distance between the vectors.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sketch {
    pub norm: f64,
    pub projections: [f64; PROJECTIONS],
}

impl Sketch {
    pub(crate) fn is_due(step: Step) -> bool {
        step.0.is_multiple_of(INTERVAL_STEPS)
    }

    pub fn of(values: &[f32]) -> Self {
        // Each value falls into one of 256 bins at random, and a bin's bits are its eight signs.
        let mut bins = [0f64; 1 << PROJECTIONS];
        let (mut squares, mut random) = (0.0, 0u64);
        for &value in values {
            random = random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            bins[(random >> 56) as usize] += f64::from(value);
            squares += f64::from(value) * f64::from(value);
        }
        let project = |bit: usize| {
            bins.iter().enumerate().map(|(bin, sum)| if bin >> bit & 1 == 1 { *sum } else { -sum }).sum()
        };
        Self { norm: squares.sqrt(), projections: std::array::from_fn(project) }
    }

    /// An estimate of ‖self − other‖ / ‖self‖, which is infinite if either is not finite.
    pub fn distance(&self, other: &Self) -> f64 {
        let squares: f64 = self.projections.iter().zip(other.projections).map(|(a, b)| (a - b).powi(2)).sum();
        let distance = (squares / PROJECTIONS as f64).sqrt() / self.norm.max(f64::MIN_POSITIVE);
        if distance.is_nan() { f64::INFINITY } else { distance }
    }
}

/// The replica that most others agree with, and how far each of the rest has drifted from it.
pub(crate) fn find_drifted(sketches: &[(MemberId, Sketch)]) -> Option<(MemberId, Vec<(MemberId, f64)>)> {
    let far_from = |&(member, reference): &(MemberId, Sketch)| {
        let distances = sketches.iter().map(|(other, sketch)| (*other, reference.distance(sketch)));
        (member, distances.filter(|&(_, distance)| distance > MAX_DRIFT).collect::<Vec<_>>())
    };
    sketches.iter().filter(|(_, own)| own.norm.is_finite()).map(far_from).min_by_key(|(_, far)| far.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn weights(shift: f32) -> Sketch {
        Sketch::of(&(0..50_000).map(|at| (at as f32).sin() * (1.0 + shift)).collect::<Vec<_>>())
    }

    #[test]
    fn the_estimate_is_near_the_true_distance() {
        for shift in [1e-5, 1e-3, 0.5] {
            let ratio = weights(0.0).distance(&weights(shift)) / f64::from(shift);
            assert!((0.4..2.0).contains(&ratio), "{ratio}");
        }
    }

    #[test]
    fn the_majority_names_the_reference_and_it_is_never_one_that_is_not_finite() {
        let drifted = |shifts: &[f32]| {
            let sketches: Vec<_> = (0..).map(MemberId).zip(shifts.iter().copied().map(weights)).collect();
            let (reference, far) = find_drifted(&sketches).unwrap();
            (reference.0, far.into_iter().map(|(member, _)| member.0).collect::<Vec<_>>())
        };
        assert_eq!(drifted(&[0.0, 1e-6]), (0, vec![]));
        assert_eq!(drifted(&[1e-3, 0.0, 0.0]), (1, vec![0]));
        assert_eq!(drifted(&[f32::NAN, 0.0]), (1, vec![0]));
    }
}
