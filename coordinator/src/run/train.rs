//! Drives the step protocol's leader. A commit is made in memory; only files, checkpoints and log
//! lines wait for the disk.

use std::time::Instant;

use coord_job::settings::Workers;
use coord_proto::worker::report::Body;
use coord_step::{Action, Committed, Leader, LeaderConfig, Step, Term};

use super::Stop;
use super::crew::{Crew, Heard};
use crate::lock;
use crate::scheduler::{Demand, Observed};

pub async fn train(crew: &mut Crew<'_>, demand: &Demand) -> Result<(), Stop> {
    let (term, applied) = {
        let record = crew.job.record.borrow();
        (Term(record.runs), Step(record.job.step))
    };
    let config = LeaderConfig {
        term,
        batch: demand.batch,
        applied,
        last: Step(crew.manifest.steps()),
        sharing: demand.sharing(),
    };
    let mut leader = Leader::new(config, crew.members.iter().map(|(&id, member)| (id, member.seat.fit.pace)));
    let mut observed = Observed::default();
    let mut last_commit = Instant::now();
    loop {
        let mut has_committed = false;
        while let Some(action) = leader.poll() {
            match action {
                Action::Send(member, message) => crew.send(member, message.into(), []),
                Action::Committed(committed) => {
                    let seconds = std::mem::replace(&mut last_commit, Instant::now()).elapsed().as_secs_f64();
                    observed.record(committed.shares.len(), seconds, committed.busy_seconds);
                    record(crew, committed, seconds);
                    has_committed = true;
                }
                Action::Finished => {
                    remember_paces(crew, &leader, demand);
                    return Ok(());
                }
                Action::Failed(error) => return Err(error.into()),
            }
        }
        // Only now, when it has been sent the commit of its last step.
        if has_committed
            && demand.cluster.workers == Workers::Auto
            && let Some((member, reason)) = observed.laggard(&Vec::from_iter(leader.paces()), demand.batch)
            && let Some(participant) = crew.members.get(&member)
        {
            crew.job.note(format!("letting {} go: {reason}", participant.seat.offer.name())).await;
            crew.dismiss(member);
            leader.remove(member);
            continue;
        }
        match crew.next().await? {
            Heard::Answer(member, Body::Holding(holding)) => leader.handle(member, holding.into()),
            Heard::Answer(member, Body::ReduceFailed(failed)) => leader.handle(member, failed.into()),
            Heard::Answer(..) => {}
            Heard::Lost(member) => leader.remove(member),
        }
    }
}

fn record(crew: &mut Crew<'_>, committed: Committed, seconds: f64) {
    lock(&crew.job.loss).get_or_insert_default().push(committed.loss as f32);
    crew.job.update(|job| crew.ledger.commit(job, committed, seconds));
}

/// The next job of this kind is planned from what this one measured.
fn remember_paces(crew: &Crew<'_>, leader: &Leader, demand: &Demand) {
    for (member, pace) in leader.paces() {
        if let Some(seat) = crew.members.get(&member).map(|member| &member.seat) {
            crew.cluster.fleet.remember_slowdown(
                &seat.offer.key,
                demand.kind,
                pace.seconds(1) / seat.fit.pace.seconds(1),
            );
        }
    }
}
