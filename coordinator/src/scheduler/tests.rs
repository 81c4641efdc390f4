use std::path::Path;
use std::sync::{Arc, LazyLock};

use coord_blobs::Blob;
use coord_job::Manifest;
use coord_model::{Component, ModelFiles, ModelSpec, read_spec};
use coord_proto::v1::{Capability, Device, Precision, PrecisionCheck, Vendor};
use coord_proto::worker::Link;
use coord_step::{MemberId, Pace};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;

const GIB: f64 = (1u64 << 30) as f64;
const LAN_MBITS: f64 = 2500.0;

static SD15: LazyLock<Arc<dyn ModelSpec>> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/sd15-configs");
    let files = Component::ALL.map(Component::config).into_iter().chain(["scheduler/scheduler_config.json"]);
    read_spec(&ModelFiles(files.map(|file| (file.into(), folder.join(file))).collect())).unwrap()
});

fn unet() -> Blob {
    Blob { size: 1_719_125_304, ..Blob::of(b"unet") }
}

/// A LoRA for SD 1.5 in fp16 files, at 512 pixels unless the settings say otherwise.
pub(super) fn job(settings: Value) -> Demand {
    let size = settings["train"].get("resolution").cloned().unwrap_or(json!(512));
    let manifest = json!({
        "format": 1, "name": "job", "settings": settings,
        "model": {"name": "", "files": {Component::Unet.weights(): unet()}},
        "pictures": [{"name": "", "file": Blob::of(b""), "caption": "", "size": size}],
    });
    Demand::new(&Manifest::from_json(manifest.to_string().as_bytes()).unwrap(), SD15.clone())
}

fn batch(batch: u32) -> Demand {
    job(json!({"train": {"batch": batch}}))
}

/// A card in a machine of its own on a LAN, with the model cached. `teraflops` are fp32's, bf16's and fp16's.
pub(super) fn card(name: &str, vendor: Vendor, gib: f64, teraflops: [f64; 3]) -> Offer {
    let check = |(precision, teraflops): (Precision, f64)| PrecisionCheck {
        precision: precision.into(),
        failure: if teraflops > 0.0 { String::new() } else { "unsupported".into() },
        flops: teraflops * 1e12,
        fused_attention: true,
    };
    let capability = Capability {
        precisions: [Precision::Fp32, Precision::Bf16, Precision::Fp16]
            .into_iter()
            .zip(teraflops)
            .map(check)
            .collect(),
        seconds_per_operation: 5e-6,
        runtime_bytes: 400 << 20,
        upload_bytes_per_second: 8e9,
        copies_overlap: true,
        ..Default::default()
    };
    let (id, usable_bytes) = (format!("{}:0", vendor.name()), (gib * GIB) as u64);
    Offer {
        site: String::new(),
        owner: String::new(),
        rented_for: None,
        key: DeviceKey { agent: name.into(), index: 0 },
        host: name.into(),
        device: Device {
            id,
            vendor: vendor.into(),
            usable_bytes,
            duty: 1.0,
            capability: Some(capability),
            ..Default::default()
        },
        occupancy: Occupancy::Free,
        link: link(LAN_MBITS, 3e-4),
        cached: Arc::new([unet().sha256].into()),
        slowdowns: Arc::default(),
    }
}

fn link(mbits: f64, round_trip_seconds: f64) -> Link {
    Link { bytes_per_second: mbits * 1e6 / 8.0, round_trip_seconds }
}

fn rtx_4090() -> Offer {
    card("4090", Vendor::Nvidia, 23.0, [30.0, 60.0, 60.0])
}

fn rtx_3060() -> Offer {
    card("3060", Vendor::Nvidia, 11.5, [6.0, 12.0, 12.0])
}

fn t4() -> Offer {
    Offer { link: link(20.0, 0.05), ..card("t4", Vendor::Nvidia, 14.5, [4.0, 2.0, 12.0]) }
}

fn mixed_fleet() -> Vec<Offer> {
    vec![rtx_4090(), card("xtx", Vendor::Amd, 23.0, [15.0, 36.0, 36.0]), rtx_3060(), t4()]
}

#[test]
fn a_lossy_sync_is_recommended_only_where_it_is_clearly_faster() {
    let recommended = |steps: u32, megabits| {
        let twin = |host: &str| Offer {
            host: host.into(),
            key: DeviceKey { agent: host.into(), index: 0 },
            link: link(megabits, 0.002),
            ..rtx_3060()
        };
        let best = preview(&job(json!({"train": {"batch": 8, "steps": steps}})), &[twin("a"), twin("b")])
            .modes
            .into_iter()
            .find(|mode| mode.recommended)
            .unwrap();
        (best.sync, best.workers)
    };
    assert_eq!(
        [10_000.0, 200.0, 100.0, 10.0].map(|megabits| recommended(8000, megabits)),
        ["exact", "exact", "compressed", "local"].map(|sync| (sync.to_owned(), 2))
    );
    assert_eq!([200.0, 20.0].map(|megabits| recommended(100, megabits).0), ["exact"; 2]);
}

pub(super) fn with(mut info: Offer, change: impl FnOnce(&mut Device)) -> Offer {
    change(&mut info.device);
    info
}

fn shares(plan: &JobPlan) -> Vec<u32> {
    plan.devices.iter().map(|device| device.share).collect()
}

/// Each job's agents, or its reason.
fn outcomes(queue: &[Demand], devices: &[Offer]) -> Vec<String> {
    let describe = |decision| match decision {
        Decision::Start(placement) => placement
            .assignments
            .iter()
            .map(|assignment| &*assignment.device.key.agent)
            .collect::<Vec<_>>()
            .join("+"),
        Decision::Wait(reason) => reason.to_string(),
        Decision::Unschedulable(reason) => reason.to_string(),
        Decision::Preempt(devices) => {
            format!("evict {}", devices.iter().map(|key| &*key.agent).collect::<Vec<_>>().join("+"))
        }
    };
    schedule(&queue.iter().collect::<Vec<_>>(), &[], devices).decisions.into_iter().map(describe).collect()
}

#[test]
fn a_large_batch_is_shared_by_speed_but_not_across_a_slow_link() {
    let plan = preview(&batch(64), &mixed_fleet());
    let [fast, amd, small, remote] = shares(&plan)[..] else { panic!() };
    assert!(fast > amd && amd > small && small > 0 && remote == 0, "{plan:#?}");
    assert!(plan.total_seconds < 0.8 * preview(&batch(64), &[rtx_4090()]).total_seconds);
    assert!(plan.devices[3].left_out.starts_with("exchanging gradients would take"), "{plan:#?}");
}

#[test]
fn a_small_batch_stays_on_the_fastest_card_and_the_batch_that_would_help_is_named() {
    let pair = &mixed_fleet()[..2];
    let plan = preview(&batch(2), pair);
    assert_eq!(shares(&plan), [2, 0]);
    let [Decision::Start(started)] = &schedule(&[&batch(2)], &[], pair).decisions[..] else { panic!() };
    assert_eq!(started.left_out, [("xtx/amd:0".to_owned(), plan.devices[1].left_out.clone())]);
    let useful: u32 =
        plan.devices[1].left_out.split("would help from batch = ").nth(1).unwrap().parse().unwrap();
    assert!(shares(&preview(&batch(useful), pair))[1] > 0);
    assert_eq!(shares(&preview(&batch(useful - 1), pair))[1], 0);
}

#[test]
fn a_number_of_workers_is_waited_for_and_then_all_used() {
    let four = || job(json!({"train": {"batch": 4}, "cluster": {"workers": 4}}));
    assert_eq!(shares(&preview(&four(), &mixed_fleet())), [1; 4]);
    assert!(outcomes(&[four()], &mixed_fleet()[..3])[0].starts_with("it asks for 4 workers, and 3"));

    let mut busy = mixed_fleet();
    busy[0].occupancy = Occupancy::Held(0);
    let waiting = ["waiting until 4 devices are free at once", "waiting for a device to come free"];
    assert_eq!(outcomes(&[four(), batch(1)], &busy), waiting, "a small job must not overtake it");
}

#[test]
fn jobs_run_side_by_side_in_order_of_priority() {
    let urgent = || job(json!({"train": {"batch": 64}, "cluster": {"priority": 1}}));
    let pair = &mixed_fleet()[..2];
    assert_eq!(outcomes(&[batch(64)], pair), ["4090+xtx"]);
    assert_eq!(
        outcomes(&[batch(64), batch(64), batch(64)], pair),
        ["4090", "xtx", "waiting for a device to come free"]
    );
    assert_eq!(outcomes(&[batch(64), urgent()], pair), ["waiting for a device to come free", "4090+xtx"]);
}

#[test]
fn users_take_turns_and_none_keeps_two_devices_more_than_one_who_waits() {
    let of = |owner: &str| {
        batch(1).with_history(History { owner: owner.into(), steps_left: 800, ..Default::default() })
    };
    let (waiting, pair) = ("waiting for a device to come free", &mixed_fleet()[..2]);
    assert_eq!(outcomes(&[of("a"), of("a"), of("b")], pair), ["4090", waiting, "xtx"]);

    let evicted = |owners: [&str; 3]| {
        let held = mixed_fleet().into_iter().zip(owners).map(|(info, owner)| Offer {
            occupancy: Occupancy::Held(0),
            owner: owner.into(),
            ..info
        });
        let decisions = schedule(&[&of("a"), &of("b"), &of("b")], &[], &Vec::from_iter(held)).decisions;
        Vec::from_iter(decisions.iter().map(|decision| matches!(decision, Decision::Preempt(_))))
    };
    assert_eq!(evicted(["a", "a", "a"]), [false, true, false]);
    assert_eq!(evicted(["a", "a", "b"]), [false; 3]);
}

#[test]
fn a_higher_priority_evicts_no_more_than_it_needs_and_from_the_lowest() {
    let at =
        |priority: i32, workers: Value| job(json!({"cluster": {"priority": priority, "workers": workers}}));
    let held = |occupancies: [Occupancy; 3]| -> Vec<_> {
        mixed_fleet()
            .into_iter()
            .zip(occupancies)
            .map(|(info, occupancy)| Offer { occupancy, ..info })
            .collect()
    };
    let fleet = held([1, 0, 5].map(Occupancy::Held));
    let waiting = "waiting for a device to come free";
    let auto = |priority| at(priority, json!("auto"));
    assert_eq!(outcomes(&[auto(2), auto(2), auto(2)], &fleet), ["evict xtx", "evict 4090", waiting]);
    assert_eq!(outcomes(&[auto(0)], &fleet), [waiting]);
    assert_eq!(outcomes(&[at(2, json!(2))], &fleet), ["evict 4090+xtx"]);
    assert_eq!(outcomes(&[at(2, json!(3))], &fleet), ["waiting until 3 devices are free at once"]);

    let clearing = held([Occupancy::Held(1), Occupancy::Vacating, Occupancy::Held(5)]);
    assert_eq!(outcomes(&[auto(2)], &clearing), ["evict "], "one is on its way already");
}

#[test]
fn a_running_job_gets_the_idle_devices_that_help_it_and_that_no_waiting_job_wants() {
    let joiners = |demand: Demand, queue: &[&Demand]| {
        let team = vec![(rtx_4090(), fit::fit(&demand, &rtx_4090()).unwrap().pace)];
        let assignments = schedule(queue, &[(&demand, &team)], &mixed_fleet()[1..]).additions.remove(0);
        assignments.into_iter().map(|assignment| assignment.device.key.agent).collect::<Vec<_>>()
    };
    let later =
        |steps_left, excluded| batch(64).with_history(History { steps_left, excluded, ..Default::default() });
    assert_eq!(joiners(batch(64), &[]), ["xtx"]);
    assert_eq!(joiners(batch(2), &[]), [""; 0]);
    assert_eq!(joiners(later(1, vec![]), &[]), [""; 0], "it is about to end");
    assert!(!joiners(batch(64), &[&batch(1)]).contains(&"xtx".into()));
    assert!(!joiners(later(1000, vec![mixed_fleet().remove(1).key]), &[]).contains(&"xtx".into()));
    assert_eq!(joiners(job(json!({"cluster": {"workers": 3}})), &[]), ["xtx", "3060"]);
}

#[test]
fn a_job_that_has_run_before_starts_with_the_workers_that_there_are() {
    let history = History { steps_left: 100, has_started: true, ..Default::default() };
    let again = job(json!({"cluster": {"workers": 4}})).with_history(history);
    assert_eq!(outcomes(&[again], &mixed_fleet()[..2]), ["4090+xtx"]);
}

#[test]
fn passes_over_a_large_fleet_give_each_device_to_one_job_in_order() {
    let mut fleet: Vec<_> =
        (0..100).map(|at| card(&at.to_string(), Vendor::Nvidia, 12.0, [1.0 + f64::from(at); 3])).collect();
    let (demand, mut waiting, mut starts) = (batch(4), 150, Vec::new());
    loop {
        let Schedule { decisions, is_partial, .. } = schedule(&vec![&demand; waiting], &[], &fleet);
        for (turn, decision) in decisions.iter().enumerate() {
            if let Decision::Start(Placement { assignments, .. }) = decision {
                assert!(turn == 0 || matches!(decisions[turn - 1], Decision::Start(_)));
                starts.extend(
                    assignments
                        .iter()
                        .map(|assignment| assignment.device.key.agent.parse::<usize>().unwrap()),
                );
                waiting -= 1;
            }
        }
        starts.iter().for_each(|&device| fleet[device].occupancy = Occupancy::Held(0));
        if !is_partial {
            break;
        }
    }
    assert_eq!(starts, Vec::from_iter((0..100).rev()));
}

#[test]
fn a_job_that_cannot_run_holds_no_device_back() {
    let impossible = job(json!({"cluster": {"agents": ["elsewhere"]}}));
    let outcomes = outcomes(&[impossible, batch(64)], &mixed_fleet()[..2]);
    assert!(outcomes[0].ends_with("the job's `agents` leaves it out"), "{outcomes:?}");
    assert_eq!(outcomes[1], "4090+xtx");
}

#[test]
fn constraints_narrow_the_fleet() {
    let chosen = |cluster: Value| {
        outcomes(&[job(json!({"train": {"batch": 1}, "cluster": cluster}))], &mixed_fleet()).remove(0)
    };
    assert_eq!(chosen(json!({"vendors": ["amd"]})), "xtx");
    assert_eq!(chosen(json!({"agents": ["t4", "3060"], "min_memory": "12GiB"})), "t4");
}

#[test]
fn a_cost_cap_trades_time_for_money() {
    let fleet = [
        with(rtx_4090(), |device| device.price_per_hour = 60.0),
        with(rtx_3060(), |device| device.price_per_hour = 1.0),
    ];
    let chosen = |cap: f64| outcomes(&[job(json!({"cluster": {"max_cost": cap}}))], &fleet).remove(0);
    let [fast, cheap] = fleet.clone().map(|info| preview(&batch(4), &[info]).cost);
    assert_eq!([chosen(1.01 * fast), chosen(0.99 * fast)], ["4090", "3060"]);
    assert!(chosen(0.99 * cheap).contains("raise `max_cost`"));
}

#[test]
fn a_cached_model_and_a_measured_speed_each_tip_the_choice() {
    let short = job(json!({"train": {"steps": 10, "batch": 1}}));
    let bare = Offer { cached: Arc::default(), link: link(100.0, 0.01), ..rtx_4090() };
    assert_eq!(outcomes(&[short], &[bare, rtx_3060()]), ["3060"]);

    let throttled = Offer { slowdowns: Arc::new([(batch(1).speed_key, 20.0)].into()), ..rtx_4090() };
    assert_eq!(outcomes(&[batch(1)], &[throttled, rtx_3060()]), ["3060"]);
}

#[test]
fn auto_precision_follows_what_each_card_is_fast_in() {
    let chosen = |info: Offer| preview(&batch(1), &[info]).devices.remove(0).precision;
    let pascal = || card("1080", Vendor::Nvidia, 8.0, [5.0, 0.0, 0.1]);
    let cpu = card("cpu", Vendor::Cpu, 64.0, [0.1, 0.4, 0.001]);
    assert_eq!([rtx_4090(), t4(), pascal(), cpu].map(chosen), ["bf16", "fp16", "fp32", "fp32"]);
    let mut emulating = card("1660", Vendor::Nvidia, 6.0, [4.0, 3.8, 4.0]);
    emulating.device.capability.as_mut().unwrap().precisions[1].fused_attention = false;
    assert_eq!(chosen(emulating), "fp16");
    assert!(
        outcomes(&[job(json!({"train": {"precision": "bf16"}}))], &[pascal()])[0]
            .ends_with("self-test in bf16")
    );
}

#[test]
fn less_memory_means_more_memory_saving_and_never_a_faster_plan() {
    // The last host has no room for streamed weights.
    let plans = [(23.0, 32), (8.0, 32), (5.0, 32), (3.2, 32), (3.2, 2)].map(|(gib, host_gib): (f64, u64)| {
        let info = card("card", Vendor::Nvidia, gib, [6.0, 12.0, 12.0]);
        preview(&batch(8), &[with(info, |device| device.usable_host_bytes = host_gib << 30)])
    });
    assert_eq!((plans[0].devices[0].micro_batch, plans[0].devices[0].savers.len()), (8, 0));
    assert!(plans[4].devices[0].savers.contains(&"activation checkpointing".into()), "{:#?}", plans[4]);
    assert!(plans.iter().all(|plan| plan.devices[0].predicted_bytes <= plan.devices[0].usable_bytes));
    assert!(plans.is_sorted_by(|a, b| a.total_seconds < b.total_seconds));
}

#[test]
fn a_card_without_fused_attention_chunks_it() {
    let unfused = |device: &mut Device| {
        device
            .capability
            .iter_mut()
            .flat_map(|own| &mut own.precisions)
            .for_each(|check| check.fused_attention = false);
    };
    let rx_6700 = with(card("6700", Vendor::Amd, 7.5, [6.0, 1.0, 10.0]), unfused);
    let plan = preview(&job(json!({"train": {"resolution": 768}})), &[rx_6700]);
    assert!(plan.devices[0].savers.contains(&"chunked attention".into()), "{plan:#?}");
}

#[test]
fn what_changes_the_numbers_is_proposed_and_not_done() {
    // Its host has no room for streamed weights.
    let small = [with(card("1050", Vendor::Nvidia, 2.2, [1.0, 0.0, 2.0]), |device| {
        device.usable_host_bytes = 1700 << 20
    })];
    let obstacle = preview(&batch(1), &small).obstacle;
    assert!(
        obstacle.starts_with("it fits on no device") && obstacle.contains("frozen_weights = \"int8\""),
        "{obstacle}"
    );
    assert_eq!(preview(&job(json!({"train": {"frozen_weights": "int8"}})), &small).obstacle, "");
    assert!(
        preview(&batch(1), &[card("gt", Vendor::Nvidia, 0.8, [1.0; 3])])
            .obstacle
            .contains("No setting would")
    );
}

#[test]
fn a_member_is_released_when_steps_are_measured_to_be_faster_without_it() {
    let straggler = |paces: [f64; 2], step_seconds: &[f64]| {
        let mut step_times = StepTimes::default();
        step_seconds.iter().for_each(|&seconds| step_times.record(2, seconds, 2.0));
        let members = [0, 1].map(|at| (MemberId(at), Pace::per_slot(paces[at as usize])));
        step_times.straggler(&members, 4).map(|(member, _)| member.0)
    };
    assert_eq!(straggler([1.0, 1.1], &[2.5; 9]), None);
    assert_eq!(
        straggler([1.0, 1.1], &[2.5, 2.5, 90.0, 2.5, 2.5, 90.0, 2.5, 2.5, 90.0]),
        None,
        "those generated samples"
    );
    assert_eq!(straggler([1.0, 1.1], &[9.0; 8]), None, "too early to tell");
    assert_eq!(straggler([1.0, 1.1], &[9.0; 9]), Some(1));
    assert_eq!(straggler([5.0, 1.0], &[4.0; 9]), Some(0));
}

fn any_card() -> impl Strategy<Value = Offer> {
    (2.0..24.0, 1.0..80.0, 10.0..5000.0, 0..4u32, any::<bool>(), 0.0..2.0).prop_map(
        |(gib, teraflops, mbits, host, cached, price)| {
            let info = with(card("", Vendor::Nvidia, gib, [teraflops / 2.0, teraflops, teraflops]), |own| {
                own.price_per_hour = price
            });
            let cached = if cached { info.cached.clone() } else { Arc::default() };
            Offer { host: host.to_string(), link: link(mbits, 1.0 / mbits), cached, ..info }
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn adding_a_device_never_lengthens_a_jobs_planned_time(
        mut fleet in prop::collection::vec(any_card(), 2..9),
        batch in 1..40u32,
        steps in 1..5000u32,
        max_cost in prop::option::of(0.1..5.0),
    ) {
        fleet.iter_mut().enumerate().for_each(|(index, info)| info.key.index = index);
        let demand = job(json!({"train": {"batch": batch, "steps": steps}, "cluster": {"max_cost": max_cost}}));
        let time = |count: usize| {
            let devices: Vec<_> = fleet[..count].iter().collect();
            place(&demand, &devices, count).map_or(f64::INFINITY, |placement| placement.estimate.total_seconds)
        };
        let times: Vec<_> = (1..=fleet.len()).map(time).collect();
        prop_assert!(times.is_sorted_by(|fewer, more| more <= fewer), "{times:?}");
    }
}
