//! A bucket is reported only once its gradient is complete, and most are reported before the backward pass ends.

use std::cell::RefCell;
use std::rc::Rc;

use coord_trainer::buckets::{Bucket, buckets};
use coord_trainer::family::TrainingSample;
use coord_trainer::networks::Networks;
use coord_trainer::nn::Placement;
use coord_trainer::state::State;
use tch::{Device, Kind};

use crate::case::{ADAPTER_CASES, CASES, Case};

/// Returns the fraction of the gradient that was reported.
pub fn check_reports(
    name: &str,
    (state, networks): (State, Networks),
    samples: &[TrainingSample],
    checkpointing: bool,
) -> f64 {
    let (mut grad, all) = (state.parameters.grad.shallow_clone(), buckets(&state.parameters, 8));
    assert_eq!(all.iter().map(|bucket| bucket.values.end - bucket.values.start).sum::<i64>(), grad.size()[0]);
    let inputs = networks.training_inputs(samples, 1.0).unwrap();
    let _ = networks.run_pass(&inputs, checkpointing).unwrap();
    let (expected, reported) = (grad.copy(), Rc::new(RefCell::new(Vec::new())));
    let (seen, current) = (reported.clone(), grad.zero_());
    let report = move |Bucket { values, .. }: &Bucket| {
        seen.borrow_mut().push((values.clone(), current.slice(0, values.start, values.end, 1).copy()));
    };
    let _ = networks.run_pass_in_buckets(&inputs, checkpointing, &all, report).unwrap();
    let (name, reported) = (format!("{name}, checkpointing: {checkpointing}"), reported.take());
    assert!(crate::case::relative_error(&grad, &expected) < 1e-5, "{name}");
    assert!(reported.len() < all.len(), "{name}: the last bucket must wait");
    for ((range, values), bucket) in reported.iter().zip(&all) {
        assert!(*range == bucket.values && values.equal(&grad.slice(0, range.start, range.end, 1)), "{name}");
    }
    let fraction =
        reported.iter().map(|(_, values)| values.numel()).sum::<usize>() as f64 / grad.numel() as f64;
    println!("{name}: {fraction:.2}");
    fraction
}

#[test]
fn reported_buckets_are_complete_for_every_method_and_adapter() {
    let plain = Placement::plain(Device::Cpu);
    for case in CASES.into_iter().chain(ADAPTER_CASES).map(Case::named) {
        for checkpointing in [false, true] {
            let fraction = check_reports(&case.name, case.start(plain), &case.samples(0), checkpointing);
            // An embedding is used at the start of the forward pass.
            assert!(case.name.ends_with("embedding") || fraction > 0.45, "{}: {fraction}", case.name);
        }
    }
    let (case, copied) = (Case::small(), Placement { compute: Kind::BFloat16, working_copy: true, ..plain });
    assert!(check_reports("a working copy", case.start(copied), &case.samples(0), false) > 0.5);
}
