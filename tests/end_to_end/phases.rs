//! A trainer or its agent is killed or frozen at each phase of a step. The victim is always the
//! older of two workers, so the job's state passes through every new worker in turn.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, mpsc};
use std::time::Instant;

use coord_proto::worker::{command, report};
use coord_step::{ToLeader, ToMember};

use crate::support::{Cluster, PAIR, ProxyEvent, TrainerProxy, signal};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// The victim has been sent its plan.
    Computing,
    /// The victim waits in the all-reduce for the other worker, whose plan is delayed.
    Reducing,
    /// The victim has the reduced gradient, but the leader does not know yet.
    StepReady,
    /// The step is committed, but the victim does not know yet.
    Committed,
    /// The victim has been sent the commit, but not the next plan.
    Applying,
}

fn to_member(event: &ProxyEvent) -> Option<ToMember> {
    let ProxyEvent::Command(command::Body::ToMember(message)) = event else { return None };
    Some(message.clone().into())
}

/// Calls `inject_fault` when the victim is in `phase`, at this step and every later one.
fn on_phase(
    phase: Phase,
    [victim, other]: [&TrainerProxy; 2],
    inject_fault: impl Fn() + Send + Sync + 'static,
) {
    if phase == Phase::Reducing {
        let last_plan = Mutex::new(None::<Instant>);
        return other.set_hook(move |_, event| {
            if let Some(ToMember::Plan(_)) = to_member(&event)
                && let Some(before) = last_plan.lock().unwrap().replace(Instant::now())
            {
                // Two step times are enough for the victim to compute its share.
                std::thread::sleep(2 * before.elapsed());
                inject_fault();
            }
        });
    }
    let was_plan = AtomicBool::new(false);
    victim.set_hook(move |_, event| {
        let reached = match (to_member(&event), event) {
            (Some(ToMember::Plan(_)), _) => {
                was_plan.store(true, Ordering::Relaxed);
                Phase::Applying
            }
            (Some(ToMember::Commit(..)), _) => Phase::Committed,
            (_, ProxyEvent::Delivered) if was_plan.swap(false, Ordering::Relaxed) => Phase::Computing,
            (_, ProxyEvent::Report(report::Body::ToLeader(message)))
                if matches!(message.clone().into(), ToLeader::StepReady(_)) =>
            {
                Phase::StepReady
            }
            _ => return,
        };
        if reached == phase {
            inject_fault();
        }
    });
}

fn at_each_phase(signal_name: &'static str, hits_the_agent: bool, cause: &str) {
    let cluster = Cluster::start();
    let start_agent = |number: usize| {
        let (name, proxy) = (format!("rig{number}"), TrainerProxy::default());
        (proxy.agent(&cluster, &name, "--duty 15%"), name, proxy)
    };
    let mut older = start_agent(0);
    let job = cluster.detach("job", PAIR);
    let phases = [Phase::Computing, Phase::Reducing, Phase::StepReady, Phase::Committed, Phase::Applying];
    for (phase, number) in phases.into_iter().zip(1..) {
        let newer = start_agent(number);
        let (agent, victim, proxy) = &older;
        cluster.wait_for_workers(&job, &[victim, &newer.1]);

        let target = if hits_the_agent { agent.id() } else { agent.children()[0] };
        let (injected, was_injected) = mpsc::channel();
        let once = Mutex::new(Some(injected));
        on_phase(phase, [proxy, &newer.2], move || {
            if let Some(injected) = once.lock().unwrap().take() {
                signal(target, signal_name);
                injected.send(()).unwrap();
            }
        });
        was_injected.recv().unwrap();
        newer.2.set_hook(|_, _| ());
        cluster.wait_for_log(&job, &format!("lost {victim}/cpu: {cause}"));
        cluster.wait_for_progress(&job);
        older = newer;
    }
    cluster.assert_nothing_redone(&job);
    cluster.assert_agrees("job");
}

#[test]
fn a_trainer_is_killed() {
    at_each_phase("KILL", false, "the trainer was killed");
}

#[test]
fn a_trainer_freezes() {
    at_each_phase("STOP", false, "the trainer froze");
}

#[test]
fn an_agent_is_killed() {
    at_each_phase("KILL", true, "its agent disconnected");
}

#[test]
fn an_agent_freezes() {
    at_each_phase("STOP", true, "its agent disconnected");
}
