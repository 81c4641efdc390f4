use coord_proto::v1::Vendor;
use serde_json::{Value, json};

use super::*;
use crate::scheduler::tests::{card, job};
use crate::scheduler::{Decision, History, schedule};

const HOUR: f64 = 3600.0;

fn offer(gpu: &str, teraflops: f64, price_per_hour: f64) -> MachineOffer {
    MachineOffer {
        gpu: gpu.into(),
        gpus: 1,
        memory_bytes: 24 << 30,
        fp32_flops: Some(teraflops * 0.5e12),
        half_flops: Some(teraflops * 1e12),
        has_bf16: true,
        price_per_hour,
        ..Default::default()
    }
}

fn market() -> Vec<MachineOffer> {
    vec![
        offer("fast", 100.0, 1.5),
        offer("slow", 20.0, 0.1),
        offer("slow", 20.0, 0.3),
        offer("medium", 45.0, 0.4),
    ]
}

fn home() -> Vec<Offer> {
    vec![card("home", Vendor::Nvidia, 11.5, [4.0, 8.0, 8.0])]
}

fn long_job(cluster: Value) -> Demand {
    job(json!({"train": {"steps": 20_000, "batch": 4}, "cluster": cluster}))
}

fn within(deadline: Option<f64>) -> Conditions {
    Conditions {
        deadline,
        is_accepted: false,
        seconds_per_step: None,
        start_seconds: 300.0,
        uplink_bytes_per_second: 2.5e6,
        image_bytes: 0,
    }
}

fn chosen(selection: &Selection) -> &str {
    selection.choice().map_or("nothing", |choice| choice.offer.as_ref().map_or("own", |offer| &offer.gpu))
}

/// The choices on the market and at home, from the cheapest: own, slow, medium and fast.
fn choices() -> Vec<Choice> {
    let selection = choose(&long_job(json!({})), &home(), &market(), &within(None));
    selection.choices.into_iter().map(|(choice, _)| choice).collect()
}

#[test]
fn the_cheapest_choice_that_meets_the_deadline_is_taken_and_that_may_be_the_own_card() {
    let (demand, choices) = (long_job(json!({"max_cost": 100})), choices());
    assert_eq!(choices.len(), 4, "the dearer of two equal machines is not listed");
    for (choice, expected) in choices.iter().zip(["own", "slow", "medium", "fast"]) {
        let selection = choose(&demand, &home(), &market(), &within(Some(choice.total_seconds + 1.0)));
        assert_eq!(chosen(&selection), expected);
        assert!(
            selection.reason.ends_with("the cheapest choice that meets the deadline"),
            "{}",
            selection.reason
        );
    }
}

#[test]
fn without_a_deadline_a_machine_is_rented_only_if_it_is_clearly_faster() {
    assert_eq!(chosen(&choose(&long_job(json!({})), &home(), &market(), &within(None))), "slow");
    assert_eq!(
        chosen(&choose(&job(json!({"train": {"steps": 100}})), &home(), &market(), &within(None))),
        "own"
    );
}

#[test]
fn a_refusal_names_the_deadline_or_the_max_cost_that_would_do() {
    let choices = choices();
    let (deadline, fast) = (within(Some(choices[3].total_seconds + 1.0)), &choices[3]);
    let enough = (100.0 * (fast.cost + fast.reserve)).ceil() / 100.0;
    let with_limit = |limit: f64, conditions| {
        choose(&long_job(json!({"max_cost": limit})), &home(), &market(), conditions)
    };
    assert_eq!(chosen(&with_limit(enough, &deadline)), "fast");
    let refused = with_limit(enough - 0.01, &deadline);
    let advice =
        format!("a deadline of {}, or a `max_cost` of {enough:.2}", duration(choices[2].total_seconds));
    assert!(refused.chosen.is_none() && refused.reason.ends_with(&advice), "{}", refused.reason);
    assert_eq!(
        chosen(&with_limit(enough - 0.01, &Conditions { is_accepted: true, ..deadline.clone() })),
        "medium"
    );

    let poor = choose(&long_job(json!({"max_cost": 0.01})), &[], &market(), &within(None));
    assert!(poor.chosen.is_none() && poor.reason.contains("raise that to"), "{}", poor.reason);
}

#[test]
fn the_start_the_downloads_and_their_price_are_counted() {
    let demand = job(json!({"train": {"steps": 100}}));
    let choice = |offer: MachineOffer, conditions| {
        choose(&demand, &[], &[offer], conditions).choice().unwrap().clone()
    };
    let (usual, with_images) = (within(None), Conditions { image_bytes: 250_000_000, ..within(None) });
    let plain = choice(offer("a", 45.0, 3.6), &usual);
    // The model is not on the hub, so its 1.7 GB go through the coordinator's uplink.
    assert_eq!(plain.start_seconds.round(), 300.0 + 688.0);
    assert!(
        (plain.cost - plain.total_seconds / 1000.0).abs() < 1e-9 && plain.total_seconds > plain.start_seconds
    );
    assert_eq!(
        (choice(offer("a", 45.0, 3.6), &with_images).total_seconds - plain.total_seconds).round(),
        100.0
    );
    let metered = choice(MachineOffer { price_per_byte_in: 1e-10, ..offer("a", 45.0, 3.6) }, &usual);
    assert_eq!((100.0 * (metered.cost - plain.cost)).round(), 107.0);
}

#[test]
fn a_spot_machine_must_leave_time_for_a_second_start() {
    let market = [offer("steady", 45.0, 0.4), MachineOffer { bid: Some(0.2), ..offer("spot", 45.0, 0.2) }];
    let with_deadline = |deadline| choose(&long_job(json!({})), &[], &market, &within(deadline));
    let spot = with_deadline(None).choice().unwrap().clone();
    let deadlines = [spot.total_seconds + spot.start_seconds + 1.0, spot.total_seconds + 1.0];
    assert_eq!(
        deadlines.map(|deadline| chosen(&with_deadline(Some(deadline))).to_owned()),
        ["spot", "steady"]
    );
}

#[test]
fn own_cards_help_only_where_the_link_allows_or_the_job_asks() {
    let helpers = |cluster: Value, uplink_bytes_per_second| {
        let conditions = Conditions { uplink_bytes_per_second, ..within(None) };
        let selection = choose(&long_job(cluster), &home(), &[offer("a", 12.0, 0.1)], &conditions);
        selection.choices.iter().find(|(choice, _)| choice.offer.is_some()).unwrap().0.own_devices.len()
    };
    assert_eq!(helpers(json!({}), 2.5e6), 0);
    assert_eq!(helpers(json!({"sync": "local"}), 2.5e6), 1);
    assert_eq!(helpers(json!({"workers": 2}), 2.5e6), 1);
    let three = choose(&long_job(json!({"workers": 3})), &home(), &market(), &within(None));
    assert!(three.reason.contains("do not make the 3 workers"), "{}", three.reason);
    let pair = [MachineOffer { gpus: 2, ..offer("pair", 45.0, 0.8) }];
    assert_eq!(chosen(&choose(&long_job(json!({"workers": 3})), &home(), &pair, &within(None))), "pair");
}

#[test]
fn a_running_job_rents_when_its_measured_speed_would_miss_the_deadline_and_not_near_its_end() {
    let at = |cluster: Value, steps_left, seconds_per_step| {
        let demand =
            long_job(cluster).with_history(History { steps_left, has_started: true, ..Default::default() });
        let conditions = Conditions {
            is_accepted: true,
            seconds_per_step: Some(seconds_per_step),
            ..within(Some(10.0 * HOUR))
        };
        chosen(&choose(&demand, &home(), &market(), &conditions)).to_owned()
    };
    assert_eq!([at(json!({}), 10_000, 3.0), at(json!({}), 10_000, 4.0)], ["own", "slow"]);
    assert_eq!(
        [at(json!({"workers": 2}), 1000, 3.0), at(json!({"workers": 2}), 10, 3.0)],
        ["slow", "nothing"]
    );
}

#[test]
fn an_offer_that_cannot_run_the_job_is_explained() {
    let tiny = [MachineOffer { memory_bytes: 1 << 29, ..offer("tiny", 45.0, 0.1) }];
    let reason = |cluster: Value, offers: &[MachineOffer]| {
        choose(&long_job(cluster), &[], offers, &within(None)).reason
    };
    assert!(reason(json!({}), &tiny).contains("as for tiny on Vast.ai, it needs"));
    assert!(reason(json!({"agents": ["home"]}), &market()).contains("the job's `agents` leaves it out"));
    assert!(reason(json!({}), &[]).contains("--rent-limit"));
}

#[test]
fn a_rented_device_goes_only_to_the_job_that_it_was_rented_for() {
    let fleet = [Offer { rented_for: Some("ours".into()), ..home().remove(0) }];
    let jobs = [None, Some("theirs"), Some("ours")].map(|id| {
        long_job(json!({})).with_history(History {
            steps_left: 10,
            renting_job: id.map(Into::into),
            ..Default::default()
        })
    });
    let decisions = schedule(&jobs.each_ref(), &[], &fleet).decisions;
    assert!(matches!(
        decisions[..],
        [Decision::Unschedulable(_), Decision::Unschedulable(_), Decision::Start(_)]
    ));
}
