//! `coord cancel`, `pause`, `resume` and `drain`.

use anyhow::anyhow;
use coord_proto::printable;
use coord_proto::v1::{DrainRequest, Job, JobRequest, JobState, ResumeRequest};

use crate::arguments::{Access, Target};
use crate::failure::{Failure, Outcome};
use crate::terminal::print_status;

pub async fn cancel(Target { job, access }: Target) -> Outcome {
    confirm(
        access.connect().await?.jobs().cancel(JobRequest { job }).await?.into_inner(),
        JobState::Cancelled,
    )
}

pub async fn pause(Target { job, access }: Target) -> Outcome {
    confirm(access.connect().await?.jobs().pause(JobRequest { job }).await?.into_inner(), JobState::Paused)
}

fn confirm(job: Job, wanted: JobState) -> Outcome {
    let (name, done) = (printable(&job.name), wanted.name());
    if job.state() != wanted {
        return Err(Failure::bad_input(anyhow!(
            "{name} cannot be {done}: it has {} already",
            job.state().name()
        )));
    }
    print_status(format_args!("{done} {name} at step {}", job.last_step()));
    if job.step < job.last_step() {
        print_status(format_args!("`coord resume` would go on from step {}", job.step));
    }
    Ok(())
}

pub async fn resume(Target { job, access }: Target, steps: Option<u32>, max_cost: Option<f64>) -> Outcome {
    let job =
        access.connect().await?.jobs().resume(ResumeRequest { job, steps, max_cost }).await?.into_inner();
    let (name, id) = (printable(&job.name), printable(&job.id));
    print_status(format_args!(
        "resumed {name} from step {}, to train until step {}; `coord logs -f {id}` follows it",
        job.step, job.steps
    ));
    Ok(())
}

pub async fn drain(agent: String, undo: bool, access: Access) -> Outcome {
    let agent = access.connect().await?.fleet().drain(DrainRequest { agent, undo }).await?.into_inner();
    let name = printable(&agent.name);
    match agent.draining {
        true => print_status(format_args!(
            "{name} is idle, and takes no work until it restarts or `coord drain --undo {name}`"
        )),
        false => print_status(format_args!("{name} takes work again")),
    }
    Ok(())
}
