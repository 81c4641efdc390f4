//! Network namespaces and small file systems, which only root can make: `make test-root`.

use std::fs;
use std::io::Write;
use std::process::Command;

use crate::support::{Cluster, Daemon, Desk, ENDLESS, PAIR, wait_for};

fn run(line: &str) {
    let output = Command::new("sh").args(["-ec", line]).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
}

/// Runs a command when the test ends.
struct Cleanup(String);

impl Drop for Cleanup {
    fn drop(&mut self) {
        let _ = Command::new("sh").args(["-c", &self.0]).status();
    }
}

/// Machines 1 to 3 on a bridge, whose address ends in 254 and belongs to this namespace.
struct Network {
    bridge: String,
    subnet: String,
    _cleanup: Cleanup,
}

impl Network {
    fn new() -> Self {
        let [high, low] = (std::process::id() as u16).to_be_bytes();
        // From the range that is reserved for benchmarks, which no real host has.
        let (bridge, subnet) =
            (format!("coord{}", std::process::id()), format!("198.{}.{low}", 18 + high % 2));
        let cleanup =
            Cleanup(format!("for n in 1 2 3; do ip netns del {bridge}-$n; done; ip link del {bridge}"));
        run(&format!(
            "ip link add {bridge} up type bridge; ip addr add {subnet}.254/24 dev {bridge}
             for n in 1 2 3; do
                 ip netns add {bridge}-$n
                 ip link add {bridge}-$n up master {bridge} type veth peer name wire netns {bridge}-$n
                 ip -n {bridge}-$n addr add {subnet}.$n/24 dev wire
                 ip -n {bridge}-$n link set wire up; ip -n {bridge}-$n link set lo up
             done"
        ));
        Self { bridge, subnet, _cleanup: cleanup }
    }

    fn agent(&self, cluster: &Cluster, machine: u32) -> Daemon {
        let inner = cluster.agent_command(&format!("m{machine}"), "--duty 15%");
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &format!("{}-{machine}", self.bridge)]).arg(inner.get_program());
        Daemon::agent(command.args(inner.get_args()).current_dir(inner.get_current_dir().unwrap()))
    }

    /// Packets vanish, with no error at either end.
    fn plug(&self, machine: u32, is_plugged: bool) {
        let bridge = &self.bridge;
        run(&format!(
            "ip link set {bridge}-{machine} {}",
            if is_plugged { format!("master {bridge}") } else { "nomaster".into() }
        ));
    }
}

#[test]
#[ignore = "needs root"]
fn a_job_goes_on_through_partitions_of_one_machine_of_all_and_between_workers() {
    let network = Network::new();
    let cluster = Cluster::at(Desk::new(), &format!("{}.254", network.subnet), "");
    let _agents = [1, 2, 3].map(|machine| network.agent(&cluster, machine));
    let (job, everyone) =
        (cluster.detach("job", &PAIR.replace("workers = 2", "workers = 3")), ["m1", "m2", "m3"]);
    cluster.wait_for_team(&job, &everyone);

    network.plug(1, false);
    cluster.wait_for_team(&job, &everyone[1..]);
    network.plug(1, true);
    cluster.wait_for_team(&job, &everyone);

    (1..=3).for_each(|machine| network.plug(machine, false));
    cluster.wait_for_state(&job, "queued");
    (1..=3).for_each(|machine| network.plug(machine, true));
    cluster.wait_for_log(&job, "going on after step");
    cluster.wait_for_progress(&job);
    cluster.wait_for_team(&job, &everyone);

    // Each still reaches the coordinator.
    run(&format!("for n in 1 2 3; do bridge link set dev {}-$n isolated on; done", network.bridge));
    cluster.wait_for_log(&job, "its gradients go through the coordinator");
    cluster.wait_for_progress(&job);
    cluster.assert_nothing_redone(&job);
    cluster.assert_agrees("job");
}

#[test]
#[ignore = "needs root"]
fn a_full_disk_is_named_and_damages_nothing() {
    let desk = Desk::new();
    let disks = ["server", "rig"].map(|name| desk.path(name).display().to_string());
    disks.iter().for_each(|disk| run(&format!("mkdir {disk}; mount -t tmpfs -o size=64m tmpfs {disk}")));
    let mut cluster = Cluster::at(desk, &coord_test_servers::own_loopback().to_string(), "");
    let _cleanup = Cleanup(format!("umount -l {}", disks.join(" ")));
    let fill = |disk: &str| {
        let mut file = fs::File::create(format!("{disk}/filler")).unwrap();
        while file.write_all(&[0; 4096]).is_ok() {}
    };
    let empty = |disk: &str| fs::remove_file(format!("{disk}/filler")).unwrap();
    let _agent = cluster.agent("rig", "--duty 15%");
    let job = cluster.detach("job", &format!("{ENDLESS}[checkpoint]\nevery = 3"));
    cluster.wait_for_log(&job, "saved a checkpoint");

    fill(&disks[1]);
    cluster.wait_for_log(&job, "free some space on that disk");
    cluster.wait_for_progress(&job);
    empty(&disks[1]);

    fill(&disks[0]);
    cluster.wait_for_log(&job, "on the coordinator: cannot use");
    cluster.desk.job("other", "seed = 2");
    cluster.coord("submit other.toml --detach").failed(1, &["on the coordinator", "free some space"]);
    let pause = cluster.start_coord("pause job");
    wait_for("the last checkpoint to wait", || {
        (cluster.status(&job)["reason"].as_str()?.starts_with("saving")).then_some(())
    });
    empty(&disks[0]);
    pause.finish().succeeded();

    let step = cluster.step(&job);
    cluster.restart(0);
    cluster.coord("resume job").succeeded();
    cluster.wait_for_log(&job, &format!("resuming from the checkpoint of step {step}\n"));
    cluster.assert_agrees("job");
}
