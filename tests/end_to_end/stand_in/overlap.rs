//! Cards that send their gradients' buckets during the backward pass.

use super::{Trace, stand_in};
use crate::overlap::in_buckets;
use crate::support::{AGREEMENT, Cluster, Daemon, Lora, TrainerProxy, disagreement};

const TRAIN: &str = "steps = 6\nbatch = 12\nlearning_rate = 1e-3";

/// Trains on an NVIDIA card with this setting, and an AMD card. Returns the former's trace, the job's log and the result.
fn train(cluster: &Cluster, precision: &str, setting: &str) -> (Trace, String, Lora) {
    let (proxy, traces) = (TrainerProxy::default(), cluster.dir.path("traces"));
    proxy.set_hook(|_, mut event| in_buckets(&mut event));
    let mut nvidia = proxy.agent_command(cluster, "nvidia", "--device nvidia:0");
    nvidia.env("STAND_IN_TRACE", traces).env("WHILE_SERVING", setting);
    let agents = [Daemon::agent(&mut nvidia), proxy.agent(cluster, "amd", "--device amd:0")];
    Trace::take_all(&cluster.dir);
    cluster.dir.job("job", &format!("{TRAIN}\nprecision = '{precision}'\n[cluster]\nworkers = 2"));
    let log = cluster.coord("submit job.toml").succeeded().stderr;
    drop(agents);
    cluster.wait_for_no_agents();
    (Trace::take_all(&cluster.dir).remove(0), log, cluster.dir.lora("job"))
}

/// For each bucket that is copied to the host with a convolution's gradient still to come, the allocations before it.
fn early_copies(trace: &Trace) -> Vec<usize> {
    let mut copies = Vec::new();
    for (at, (event, bytes)) in trace.0.iter().enumerate() {
        let mut before_wait = trace.0[at..].iter().take_while(|(event, _)| event != "synchronisation");
        if event == "bytes-to-host"
            && bytes.parse::<u64>().unwrap() > 10_000
            && before_wait.any(|(_, operation)| operation == "convolution_backward")
        {
            copies.push(trace.0[..at].iter().filter(|(event, _)| event == "allocation").count());
        }
    }
    copies
}

#[test]
#[ignore = "needs the stand-in card"]
fn buckets_leave_during_the_backward_pass_and_running_out_of_memory_after_one_loses_nothing() {
    let (_card, cluster) = (stand_in(), Cluster::start());
    std::fs::create_dir(cluster.dir.path("traces")).unwrap();
    let (start, cpu) = (cluster.dir.untrained(false), cluster.dir.train_alone("cpu", TRAIN));
    let (trace, _, lora) = train(&cluster, "fp16", "");
    assert!(early_copies(&trace).len() >= 10, "{:?}, {:?}", early_copies(&trace), cluster.dir.samples("job"));
    assert!(disagreement(&start, &cpu, &lora) < 0.1);

    // From here on the images' encodings are cached, so each job allocates as the last one did.
    let (trace, _, lora) = train(&cluster, "fp32", "");
    assert!(disagreement(&start, &cpu, &lora) < AGREEMENT);
    let failing = early_copies(&trace)[1] + 1;
    let (_, log, lora) = train(&cluster, "fp32", &format!("STAND_IN_FAIL_ALLOCATION={failing}"));
    assert!(log.contains("memory ran out; going on with") && !log.contains("lost"), "{log}");
    assert!(disagreement(&start, &cpu, &lora) < AGREEMENT);
}
