//! Simulates machines that reach each other over the internet.

use std::process::Command;

use coord_test_servers::cached;

use crate::support::{Cluster, Daemon, Network, repository, shell};

pub const INTERFACE: &str = "far";
/// The number of the benchmark's own namespace.
pub const HERE: u32 = 100;

/// The delayed links use the upper half of the network's subnet.
pub fn address(network: &Network, machine: u32) -> String {
    format!("{}.{}", network.subnet, 128 + machine)
}

/// Connects a network's machines and this namespace by a delay line, with round trips of 100 ms. `rate` is each
/// machine's uplink. The links last as long as the returned process.
pub fn connect(network: &Network, machines: u32, rate: &str) -> Daemon {
    let (Network { bridge, subnet, .. }, here) = (network, address(network, HERE));
    let ends = (1..=machines)
        .chain([HERE])
        .map(|machine| format!("{bridge}d{machine}={}", address(network, machine)));
    let mut command = Command::new(cached("peers/bin/python"));
    let mut line =
        Daemon::start(command.arg(repository("tests/benches/delay_line.py")).arg("0.05").args(ends));
    line.wait_for_stderr("ready");
    shell(&format!(
        "ip link set {bridge}d{HERE} mtu 16000 up; ip addr add {here}/25 dev {bridge}d{HERE}
         for n in $(seq {machines}); do
             ip link set {bridge}d$n netns {bridge}-$n name {INTERFACE}
             ip -n {bridge}-$n link set {INTERFACE} mtu 16000 up
             ip -n {bridge}-$n addr add {subnet}.$((128 + n))/25 dev {INTERFACE}
             ip netns exec {bridge}-$n tc qdisc add dev {INTERFACE} root tbf {rate} latency 100ms
         done"
    ));
    line
}

/// Starts an agent under a host name of its own, so that the planner takes its link for what it is.
pub fn agent(network: &Network, cluster: &Cluster, machine: u32, options: &str) -> Daemon {
    let inner = cluster.agent_command(&format!("m{machine}"), options);
    let mut command = Command::new("unshare");
    let script = format!("hostname m{machine}; ip addr flush dev wire; exec \"$@\"");
    command.args(["--uts", "sh", "-ec", &script, "sh"]).arg(inner.get_program()).args(inner.get_args());
    inner.get_current_dir().map(|folder| command.current_dir(folder));
    Daemon::agent(&mut network.inside(machine, &command))
}
