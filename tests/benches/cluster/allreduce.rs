//! Compares our all-reduce with Gloo's and with iperf3 on rate-limited links. Each rank re-runs this program.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use coord_collective::{Collective, Mesh, Route, TicketIssuer};
use coord_step::MemberId;
use coord_test_servers::cached;
use prost::Message;

use crate::distant;
use crate::support::{Daemon, Network, repository, wait_for};

const ROUNDS: usize = 3;

/// Runs one rank. Prints its median time in seconds, and its peak memory beyond the buffer in MiB.
pub fn rank(folder: &Path, me: u32, hosts: &[&str], megabytes: usize) {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let issuer = TicketIssuer::decode(&fs::read(folder.join("issuer")).unwrap()[..]).unwrap();
    let ticket = issuer.issue(MemberId(me)).unwrap();
    let mut mesh = runtime.block_on(Mesh::listen(MemberId(me), &ticket, false, None)).unwrap();
    fs::write(folder.join(me.to_string()), mesh.port().to_string()).unwrap();
    for (other, host) in (0..).zip(hosts) {
        let address =
            || format!("{host}:{}", fs::read_to_string(folder.join(other.to_string())).ok()?).parse().ok();
        mesh.introduce(MemberId(other), vec![wait_for("a rank's port", address)]);
    }
    let route = Route { ring: (0..hosts.len() as u32).collect(), ..Default::default() };
    let (mut collective, _) = runtime.block_on(Collective::form(&mesh, &route, false, None)).unwrap();
    let (mut values, mut seconds) = (vec![0.0; megabytes * 250_000], Vec::new());
    for _ in 0..ROUNDS {
        values.fill(1.0);
        let mut reduce =
            |values: &mut [f32]| runtime.block_on(collective.all_reduce_on_host(0, values)).unwrap();
        reduce(&mut [0.0]);
        let started = Instant::now();
        reduce(&mut values);
        seconds.push(started.elapsed().as_secs_f64());
        assert!(values.iter().all(|&value| value == hosts.len() as f32));
    }
    // A barrier, so that no rank disconnects while another is still receiving.
    runtime.block_on(collective.all_reduce_on_host(0, &mut [0.0])).unwrap();
    seconds.sort_by(f64::total_cmp);
    let peak = crate::status_mebibytes(std::process::id(), "VmHWM:");
    println!("{} {}", seconds[ROUNDS / 2], peak - megabytes as f64 * 1e6 / 1048576.0);
}

struct Link<'a> {
    network: &'a Network,
    interface: &'a str,
    /// Each rank's machine and address.
    ranks: Vec<(u32, String)>,
}

impl Link<'_> {
    /// The largest of each figure that the ranks print.
    fn on_every_rank(&self, program: &[&str], megabytes: usize) -> Vec<f64> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("issuer"), TicketIssuer::new().unwrap().encode_to_vec()).unwrap();
        let hosts = Vec::from_iter(self.ranks.iter().map(|(_, host)| host.as_str())).join(",");
        let start = |(rank, (machine, _)): (usize, &(u32, String))| {
            let mut command = Command::new(program[0]);
            command.args(&program[1..]).arg(folder.path()).args([
                rank.to_string(),
                hosts.clone(),
                megabytes.to_string(),
            ]);
            Daemon::start(self.network.inside(*machine, &command).env("GLOO_SOCKET_IFNAME", self.interface))
        };
        let ranks: Vec<_> = self.ranks.iter().enumerate().map(start).collect();
        let figures = |rank: Daemon| {
            Vec::from_iter(
                rank.finish()
                    .succeeded()
                    .stdout
                    .split_whitespace()
                    .map(|figure| figure.parse::<f64>().unwrap()),
            )
        };
        ranks
            .into_iter()
            .map(figures)
            .reduce(|a, b| a.into_iter().zip(b).map(|(a, b)| a.max(b)).collect())
            .unwrap()
    }

    fn ours(&self, megabytes: usize) -> Vec<f64> {
        self.on_every_rank(&[std::env::current_exe().unwrap().to_str().unwrap(), "rank"], megabytes)
    }

    /// The bandwidth of one TCP stream in one direction, measured with iperf3.
    fn bytes_per_second(&self) -> f64 {
        let [(first, _), (second, host), ..] = &self.ranks[..] else { panic!("there are two ranks") };
        let server = Daemon::start(
            &mut self.network.inside(*second, Command::new("iperf3").args(["-s", "-1", "--forceflush"])),
        );
        wait_for("iperf3", || server.stdout().contains("listening").then_some(()));
        let mut client = self
            .network
            .inside(*first, Command::new("iperf3").args(["-c", host, "-t", "3", "-O", "2", "-J"]));
        Daemon::start(&mut client).finish().json()["end"]["sum_received"]["bits_per_second"].as_f64().unwrap()
            / 8.0
    }

    fn compare(&self, title: &str) {
        let (rate, count) = (self.bytes_per_second(), self.ranks.len() as f64);
        let gloo = [cached("peers/bin/python"), repository("tests/benches/gloo_allreduce.py")];
        for megabytes in [50, 200] {
            let [ours, theirs] = [
                self.ours(megabytes)[0],
                self.on_every_rank(&gloo.each_ref().map(|path| path.to_str().unwrap()), megabytes)[0],
            ];
            let least = 2.0 * (count - 1.0) / count * megabytes as f64 * 1e6 / rate;
            println!(
                "{title}, {count} ranks, {megabytes} MB: {ours:.3} s, {:.0}% of iperf3's {:.0} Mbit/s, {:.2} of Gloo's time",
                100.0 * least / ours,
                rate / 125e3,
                ours / theirs
            );
        }
    }
}

pub fn run() {
    let network = &Network::new(4);
    for (count, rate) in [(2, "1gbit"), (4, "250mbit")] {
        (1..=count).for_each(|machine| {
            network.limit_uplink(machine, &format!("rate {rate} burst 256kb latency 50ms"))
        });
        Link {
            network,
            interface: "wire",
            ranks: (1..=count).map(|machine| (machine, format!("{}.{machine}", network.subnet))).collect(),
        }
        .compare(rate);
    }
    let loopback = Link { network, interface: "lo", ranks: vec![(1, "127.0.0.1".into()); 2] };
    loopback.compare("loopback");
    println!("3.4 GB between two ranks: {:.0} MiB beyond the buffer", loopback.ours(3400)[1]);

    let _line = distant::connect(network, 2, "rate 250mbit burst 256kb");
    let ranks = (1..=2).map(|machine| (machine, distant::address(network, machine))).collect();
    Link { network, interface: distant::INTERFACE, ranks }.compare("250mbit and 100 ms");
}
