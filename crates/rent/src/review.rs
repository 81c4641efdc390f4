//! Decides whether one machine is still worth its price.

use crate::{Activity, AgentView, Cause, Ending, Rental, World};

/// The time that is allowed for a deletion, with a few attempts.
pub(crate) const DELETE_SECONDS: f64 = 20.0;
/// `coord resume --max-cost` pauses a running job for a moment, which should not lose its machine.
const PAUSED_SECONDS: f64 = 3.0;
/// A machine may take this many times the usual time to join.
const START_PATIENCE: f64 = 4.0;
/// After a coordinator has started, an agent that is waiting for it connects within this time.
const CONNECT_SECONDS: f64 = 30.0;
const LOST_SECONDS: f64 = 120.0;
const IDLE_SECONDS: f64 = 120.0;
/// A GPU must reach this fraction of its offer's speed. The margin is wide, since that speed is only an estimate.
const MIN_SPEED: f64 = 0.25;

/// A job is paused when its `max_cost` pays for only this many more seconds.
pub fn reserve_seconds(save_seconds: f64) -> f64 {
    save_seconds + PAUSED_SECONDS + DELETE_SECONDS
}

/// What this coordinator has seen of a machine. The times say since when each condition has held.
#[derive(Clone, Debug, Default)]
pub(crate) struct Observed {
    pub stopped_as: Option<String>,
    pub is_missing: bool,
    pub absent_since: Option<f64>,
    pub idle_since: Option<f64>,
    pub paused_since: Option<f64>,
}

impl Observed {
    pub fn update(&mut self, rental: &Rental, world: &World) {
        let agent = world.agents.get(&rental.name);
        let is_paused = world.jobs.get(&rental.job).is_some_and(|job| job.activity == Activity::Paused);
        for (since, holds) in [
            (&mut self.absent_since, agent.is_none()),
            (&mut self.idle_since, agent.is_some_and(|agent| !agent.is_busy)),
            (&mut self.paused_since, is_paused),
        ] {
            *since = holds.then_some(since.unwrap_or(world.now));
        }
    }
}

/// Why the machine should be deleted, if it should. `is_over_limit` says that older rentals leave no room for its price.
pub(crate) fn review(
    rental: &Rental,
    observed: &Observed,
    is_over_limit: bool,
    world: &World,
) -> Option<Ending> {
    let (now, provider) = (world.now, rental.offer.provider());
    let lasted = |since: Option<f64>, seconds: f64| since.is_some_and(|since| now - since >= seconds);
    let at_once = |cause, reason: &str| Some(Ending::new(cause, reason, now, 0.0));
    let after_saving = |reason: &str| Some(Ending::new(Cause::Unneeded, reason, now, rental.save_seconds));
    let start_limit = START_PATIENCE * world.start_seconds;
    let Some(job) = world.jobs.get(&rental.job).filter(|job| job.activity != Activity::Ended) else {
        return at_once(Cause::Unneeded, "its job has ended");
    };
    if lasted(observed.paused_since, PAUSED_SECONDS) {
        at_once(Cause::Unneeded, "its job is paused")
    } else if !world.providers.contains(&provider) {
        after_saving(&format!("the coordinator no longer rents from {}", provider.title()))
    } else if !job.may_spend {
        after_saving("its job's owner may no longer rent")
    } else if is_over_limit && rental.priced_at > rental.requested_at {
        // This counts as a failure, or the job would rent the same machine for ever.
        let reason = "it costs more than was offered, and more than --rent-limit allows";
        Some(Ending::new(Cause::Failed, reason, now, rental.save_seconds))
    } else if is_over_limit {
        after_saving("the rentals together cost more than --rent-limit")
    } else if let Some(agent) = world.agents.get(&rental.name) {
        // The provider's list may be out of date, so a connected agent is believed before it.
        let is_idle = lasted(observed.idle_since, IDLE_SECONDS);
        let idle = is_idle.then(|| "its job has not used it for two minutes".into());
        at_once(Cause::Failed, &defect(rental, agent).or(idle)?)
    } else if observed.is_missing {
        at_once(Cause::Failed, &format!("{} no longer has it", provider.title()))
    } else if observed.stopped_as.is_some() && rental.offer.bid.is_some() {
        at_once(Cause::Outbid, "it was outbid, or its host has stopped it")
    } else if let Some(status) = &observed.stopped_as {
        at_once(Cause::Failed, &format!("{} lists it as {status}", provider.title()))
    } else if rental.has_joined && lasted(observed.absent_since, LOST_SECONDS) {
        at_once(Cause::Failed, "its agent has been disconnected for two minutes")
    } else if !rental.has_joined
        && lasted(Some(rental.requested_at), start_limit)
        && lasted(observed.absent_since, CONNECT_SECONDS.min(start_limit))
    {
        let advice =
            "check that --rent-image is public and of this version, and that --advertise can be reached";
        at_once(Cause::Failed, &format!("it has not joined within {start_limit:.0} s; {advice}"))
    } else {
        None
    }
}

fn defect(rental: &Rental, agent: &AgentView) -> Option<String> {
    let (slowest, offered) =
        (agent.flops.iter().copied().fold(f64::INFINITY, f64::min), rental.offer.half_flops);
    if let Some(failure) = &agent.failure {
        Some(format!("it has failed its self-test: {failure}"))
    } else if agent.flops.len() < rental.offer.gpus as usize {
        Some(format!("only {} of its {} GPUs work", agent.flops.len(), rental.offer.gpus))
    } else {
        let speed = Some(slowest / offered?).filter(|&speed| speed < MIN_SPEED)?;
        Some(format!("it is much slower than offered, at {:.0}% of the expected speed", 100.0 * speed))
    }
}
