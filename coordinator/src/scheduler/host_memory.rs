//! Whether machines have the host memory for several workers of one job.

use super::{Assignment, Offer};

/// A machine whose workers would need more host memory than it has.
#[derive(Debug)]
pub struct Shortage {
    pub agent: String,
    pub needed: u64,
    pub usable: u64,
}

/// Checks these members of a job that has several. Those on one machine share their streamed weights, and nothing else.
pub(super) fn shortage(members: &[&Assignment]) -> Option<Shortage> {
    let on_gpus = || members.iter().filter(|member| !member.device.is_cpu());
    let on_host = |info: &Offer| {
        let needs =
            || on_gpus().filter(|member| member.device.host == info.host).map(|member| member.fit.memory);
        let needed = needs().map(|memory| memory.host + memory.host_for_exchange).sum::<u64>()
            + needs().map(|memory| memory.streamed).max().unwrap_or(0);
        let usable = info.usable_host_bytes();
        (needed > usable).then(|| Shortage { agent: info.key.agent.clone(), needed, usable })
    };
    on_gpus().find_map(|member| on_host(&member.device))
}
