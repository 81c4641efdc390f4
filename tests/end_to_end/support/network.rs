//! Simulates machines with network namespaces, which needs root.

use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use super::{Cluster, Daemon};

pub fn shell(line: &str) {
    let output = Command::new("sh").args(["-ec", line]).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
}

/// Runs a command when the test ends.
pub struct Cleanup(pub String);

impl Drop for Cleanup {
    fn drop(&mut self) {
        let _ = Command::new("sh").args(["-c", &self.0]).status();
    }
}

/// Machines numbered from 1 on one bridge. The test's own namespace has the address that ends in 254.
pub struct Network {
    pub bridge: String,
    pub subnet: String,
    _cleanup: Cleanup,
}

impl Network {
    pub fn new(machines: u32) -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let number = (std::process::id() * 16 + MADE.fetch_add(1, Ordering::Relaxed)) % 512;
        // 198.18.0.0/15 is reserved for benchmarks, so no real host has such an address.
        let (bridge, subnet) =
            (format!("coord{number}"), format!("198.{}.{}", 18 + number / 256, number % 256));
        let cleanup = Cleanup(format!(
            "ip link del {bridge}; for n in $(seq 0 {machines}); do ip netns del {bridge}-$n; done"
        ));
        // The bridge has its own namespace, since Docker's firewall blocks forwarding in the test's.
        shell(&format!(
            "ip netns add {bridge}-0; ip -n {bridge}-0 link add switch up type bridge
             ip -n {bridge}-0 link add port0 up master switch type veth peer name {bridge} netns $$
             ip addr add {subnet}.254/24 dev {bridge}; ip link set {bridge} up
             for n in $(seq {machines}); do
                 ip netns add {bridge}-$n
                 ip -n {bridge}-0 link add port$n up master switch type veth peer name wire netns {bridge}-$n
                 ip -n {bridge}-$n addr add {subnet}.$n/24 dev wire
                 ip -n {bridge}-$n link set wire up; ip -n {bridge}-$n link set lo up
             done"
        ));
        Self { bridge, subnet, _cleanup: cleanup }
    }

    pub fn inside(&self, machine: u32, inner: &Command) -> Command {
        let mut command = Command::new("ip");
        command
            .args(["netns", "exec", &format!("{}-{machine}", self.bridge)])
            .arg(inner.get_program())
            .args(inner.get_args());
        inner.get_current_dir().map(|folder| command.current_dir(folder));
        command
    }

    pub fn agent(&self, cluster: &Cluster, machine: u32, options: &str) -> Daemon {
        Daemon::agent(&mut self.inside(machine, &cluster.agent_command(&format!("m{machine}"), options)))
    }

    /// A disconnected machine's packets are dropped, with no error at either end.
    pub fn set_connected(&self, machine: u32, is_connected: bool) {
        let place = if is_connected { "master switch" } else { "nomaster" };
        shell(&format!("ip -n {}-0 link set port{machine} {place}", self.bridge));
    }

    /// Limits a machine's outgoing bandwidth. `bucket` holds the options of `tc`'s token bucket filter.
    pub fn limit_uplink(&self, machine: u32, bucket: &str) {
        shell(&format!(
            "ip netns exec {}-{machine} tc qdisc replace dev wire root tbf {bucket}",
            self.bridge
        ));
    }

    /// Drops all incoming connections, as NAT does.
    pub fn block_inbound(&self, machine: u32) {
        shell(&format!(
            "ip netns exec {}-{machine} iptables -A INPUT -i wire -p tcp --syn -j DROP",
            self.bridge
        ));
    }
}
