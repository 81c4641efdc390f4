//! Members train what one worker does when they claim each other's slots, and when they reduce during the backward pass.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use coord_proto::worker::{command, report, to_leader, to_member};

use crate::support::{AGREEMENT, Cluster, ProxyEvent, TrainerProxy, disagreement, wait_for};

/// Links within one host are too fast for the coordinator to choose buckets itself.
pub fn in_buckets(event: &mut ProxyEvent) {
    match event {
        ProxyEvent::Command(command::Body::Route(route)) => route.buckets = 6,
        ProxyEvent::Command(command::Body::ToMember(message)) => {
            if let Some(to_member::Body::Plan(plan)) = &mut message.body {
                plan.allows_claims = false;
            }
        }
        _ => {}
    }
}

#[test]
fn members_that_reduce_in_buckets_agree_with_one_worker() {
    let (cluster, proxy) = (Cluster::start(), TrainerProxy::default());
    proxy.set_hook(|_, mut event| in_buckets(&mut event));
    let _agents = ["a", "b", "c"].map(|name| proxy.agent(&cluster, name, ""));
    // With two slots, one member has none, and so has no backward pass to overlap.
    let train = "steps = 20\nbatch = 2\nlearning_rate = 1e-3\ntext_encoder_learning_rate = 5e-4\n";
    let (start, alone) = (cluster.dir.untrained(true), cluster.dir.train_alone("alone", train));
    for (sync, bound) in [("exact", AGREEMENT), ("compressed", 0.1)] {
        cluster.dir.job(sync, &format!("{train}[cluster]\nworkers = 3\nsync = '{sync}'"));
        cluster.coord(&format!("submit {sync}.toml")).succeeded();
        let error = disagreement(&start, &alone, &cluster.dir.lora(sync));
        assert!(error < bound, "{sync}: {error}");
    }
}

#[test]
fn slots_that_are_claimed_from_a_late_member_count_once() {
    let (cluster, [claims, grants]) = (Cluster::start(), [(); 2].map(|()| Arc::new(AtomicU32::new(0))));
    let (late, early) = (TrainerProxy::default(), TrainerProxy::default());
    let claimed = claims.clone();
    // Its plan is held back until the other member has finished its own slots.
    late.set_hook(move |_, event| {
        if let ProxyEvent::Command(command::Body::ToMember(message)) = event
            && let Some(to_member::Body::Plan(plan)) = &message.body
            && plan.passes.len() > 1
        {
            let step = plan.stamp.unwrap().step;
            wait_for("a claim", || (claimed.load(SeqCst) >= step).then_some(()));
        }
    });
    let granted = grants.clone();
    early.set_hook(move |_, event| match event {
        ProxyEvent::Report(report::Body::ToLeader(message)) => {
            if let Some(to_leader::Body::Claim(stamp)) = &message.body {
                claims.store(stamp.step, SeqCst);
            }
        }
        ProxyEvent::Command(command::Body::ToMember(message)) => {
            granted.fetch_add(matches!(message.body, Some(to_member::Body::Grant(_))).into(), SeqCst);
        }
        _ => {}
    });
    let _agents = [("late", late), ("early", early)]
        .map(|(name, proxy)| proxy.agent(&cluster, name, "--memory 500MiB"));
    // The memory limit divides each share into passes. The samples keep the leader from planning ahead, so that holding
    // a plan back delays no other step.
    let train = "steps = 5\nbatch = 160\nlearning_rate = 1e-3\n[samples]\nprompts = ['a circle']\nsteps = 1\nevery = 1\n";
    cluster.dir.job("pair", &format!("{train}[cluster]\nworkers = 2"));
    cluster.coord("submit pair.toml").succeeded();
    assert!(grants.load(SeqCst) > 0);
    assert_eq!(cluster.dir.samples("pair").iter().sum::<u64>(), 800);
    let (start, alone) = (cluster.dir.untrained(false), cluster.dir.train_alone("alone", train));
    assert!(disagreement(&start, &alone, &cluster.dir.lora("pair")) < AGREEMENT);
}
