//! One real coordinator with a long queue and a large fleet. Each simulated agent has a TLS
//! connection of its own and sends heartbeats; it accepts a job but never trains.

use std::time::{Duration, Instant};

use coord_blobs::{Blob, Remote};
use coord_proto::v1::{Capability, Device, JobRequest, Precision, PrecisionCheck, SubmitRequest, Vendor};
use coord_proto::worker::{Empty, FromAgent, Hello, Link, Report, command, from_agent, report, to_agent};
use coord_proto::{Connection, HEARTBEAT, PROTOCOL_VERSION, Token, connect};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::support::{Cluster, ENDLESS, wait_for};
use crate::{events, resident_mebibytes, spread};

const AGENTS: usize = 1000;
const QUEUED: usize = 10_000;

fn hello(number: usize) -> Hello {
    let check = |precision: Precision| PrecisionCheck {
        precision: precision.into(),
        flops: 1e12 * (5.0 + number as f64 / 13.0),
        fused_attention: !number.is_multiple_of(7),
        ..Default::default()
    };
    let (vendor, precisions) =
        ([Vendor::Nvidia, Vendor::Amd][number % 2], [Precision::Fp32, Precision::Bf16].map(check).into());
    let device = Device {
        id: format!("{}:0", vendor.name()),
        vendor: vendor.into(),
        usable_bytes: (4 + number as u64 % 21) << 30,
        duty: 1.0,
        capability: Some(Capability { precisions, seconds_per_operation: 5e-6, ..Default::default() }),
        ..Default::default()
    };
    let (name, link) =
        (format!("rig{number}"), Some(Link { bytes_per_second: 1e8, round_trip_seconds: 1e-3 }));
    Hello {
        protocol: PROTOCOL_VERSION,
        host: name.clone(),
        name,
        devices: vec![device],
        link,
        ..Default::default()
    }
}

async fn agent(token: Token, number: usize) -> Option<()> {
    let (outbox, outgoing) = mpsc::unbounded_channel();
    outbox.send(from_agent::Body::Hello(hello(number))).ok()?;
    let outgoing = UnboundedReceiverStream::new(outgoing).map(|body| FromAgent { body: Some(body) });
    let mut incoming = connect(&token).await.unwrap().agents().attach(outgoing).await.unwrap().into_inner();
    let mut beats = tokio::time::interval(HEARTBEAT);
    loop {
        let answer = tokio::select! {
            _ = beats.tick() => from_agent::Body::Heartbeat(Empty {}),
            message = incoming.message() => match message.ok()??.body? {
                to_agent::Body::Command(order) if matches!(order.body, Some(command::Body::Abort(_))) => {
                    let exited = Some(report::Body::Exited(Empty {}));
                    from_agent::Body::Report(Report { worker: order.worker, body: exited, ..Default::default() })
                }
                _ => continue,
            },
        };
        outbox.send(answer).ok()?;
    }
}

/// Each job has its own seed. There are 100 sizes and 3 priorities, and 1 job in 50 fits no device.
async fn submit(connection: &Connection, cluster: &Cluster, mut manifest: Value, number: usize) {
    manifest["name"] = format!("job{number}").into();
    let settings = &mut manifest["settings"];
    (settings["train"]["seed"], settings["train"]["batch"]) = (number.into(), (1 + number % 10).into());
    settings["lora"]["rank"] = (4 + 4 * (number / 10 % 10)).into();
    settings["cluster"]["priority"] = (number % 3).into();
    if number.is_multiple_of(50) {
        settings["cluster"]["min_memory"] = json!("80GiB");
    }
    let (text, file) = (manifest.to_string(), format!("manifests/{number}"));
    cluster.dir.write(&file, &text);
    let blob = Blob::of(text.as_bytes());
    Remote(connection.clone()).upload(vec![(blob, cluster.dir.path(&file))], &|_, _| ()).await.unwrap();
    connection
        .jobs()
        .submit(SubmitRequest { manifest: Some(blob.into()), ..Default::default() })
        .await
        .unwrap();
}

pub fn run() {
    coord_platform::allow_many_files();
    let (mut cluster, runtime) = (Cluster::start(), tokio::runtime::Runtime::new().unwrap());
    let read = |path: &str| std::fs::read_to_string(cluster.dir.path(&format!("server/{path}"))).unwrap();
    let [admin, token] = ["admin.token", "agent.token"].map(|file| read(file).parse::<Token>().unwrap());
    let (job, started) = (cluster.detach("first", ENDLESS), Instant::now());
    runtime.block_on(async {
        let connection = connect(&admin).await.unwrap();
        let blob =
            connection.jobs().get_job(JobRequest { job }).await.unwrap().into_inner().manifest.unwrap();
        let manifest: Value = serde_json::from_str(&read(&format!("blobs/{}", blob.sha256))).unwrap();
        let submit = |number| submit(&connection, &cluster, manifest.clone(), number);
        stream::iter(1..QUEUED + AGENTS).for_each_concurrent(32, submit).await;
    });
    println!("{} jobs submitted in {:.0} s", QUEUED + AGENTS, started.elapsed().as_secs_f64());

    let started = Instant::now();
    (0..AGENTS).for_each(|number| drop(runtime.spawn(agent(token.clone(), number))));
    let busy = |cluster: &Cluster| {
        let agents = cluster.coord("agents --json").json();
        agents.as_array().unwrap().iter().filter(|agent| !agent["devices"][0]["job"].is_null()).count()
    };
    wait_for("every agent to have a job", || {
        std::thread::sleep(Duration::from_secs(1));
        (busy(&cluster) == AGENTS).then_some(())
    });
    println!("{AGENTS} agents connected and given jobs in {:.0} s", started.elapsed().as_secs_f64());
    let passes = |cluster: &mut Cluster| {
        let passes =
            events(&cluster.coordinators[0].process().stderr(), "a scheduling pass", ["devices", "seconds"]);
        Vec::from_iter(
            passes.into_iter().filter(|(_, [devices, _])| *devices > 0.0).map(|(_, [_, seconds])| seconds),
        )
    };
    let filling = passes(&mut cluster);
    println!("a pass while they did: {}", spread(filling.clone()));

    let jobs = cluster.coord("jobs --json").json();
    let with = |state: &'static str| jobs.as_array().unwrap().iter().filter(move |job| job["state"] == state);
    println!("jobs that are queued now: {}", with("queued").count());
    for line in ["jobs", "jobs --json", "agents"] {
        let time = |_| {
            let started = Instant::now();
            let output =
                cluster.dir.command(&format!("{line} --token-file server/admin.token")).output().unwrap();
            assert!(output.status.success());
            started.elapsed().as_secs_f64()
        };
        println!("coord {line}: {}", spread((0..20).map(time).collect()));
    }
    with("preparing")
        .take(50)
        .for_each(|job| drop(cluster.coord(&format!("cancel {}", job["id"].as_str().unwrap())).succeeded()));
    wait_for("their devices to be taken again", || (busy(&cluster) == AGENTS).then_some(()));
    println!("a pass as jobs end: {}", spread(passes(&mut cluster).split_off(filling.len())));

    let coordinator = cluster.coordinators[0].process();
    assert!(!coordinator.stderr().contains("has gone silent"));
    println!("the coordinator's memory: {:.0} MiB", resident_mebibytes(coordinator.id()));
}
