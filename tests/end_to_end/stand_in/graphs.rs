//! A card uses graphs only if they work, agree with the plain pass and are faster. The weights are the same either way.

use super::{Trace, stand_in};
use crate::support::{Cluster, Daemon, Lora, repository};

/// Two sizes of image, and a dropout table that grows, so that several graphs must share their memory correctly.
fn write_job(cluster: &Cluster, name: &str) {
    for (number, folder) in ["small", "small", "large"].into_iter().enumerate() {
        let image = std::fs::read(repository(&format!("docs/examples/demo/images/0{number}.png"))).unwrap();
        cluster.dir.write(&format!("{folder}/{number}.png"), image);
        cluster.dir.write(&format!("{folder}/{number}.txt"), format!("a sks circle, number {number}"));
    }
    let job = format!(
        "model.base = {:?}\ndata = [{{images = 'small', resolution = 32}}, {{images = 'large'}}]\nlora = {{rank = 8, dropout = 0.1}}\n\
         output.precision = 'fp32'\ncluster.agents = ['{name}']\n\
         train = {{steps = 18, batch = 1, precision = 'fp32', text_encoder_learning_rate = 1e-4, stop_text_encoder = 12}}",
        repository("tests/fixtures/shapes-sd"),
    );
    cluster.dir.write(&format!("{name}.toml"), job);
}

/// `script` runs before each trainer. Returns the job's log, the number of replays, and the result.
fn train(cluster: &Cluster, name: &str, device: &str, script: &str) -> (String, usize, Lora) {
    let mut command = cluster.agent_command(name, &format!("--device {device}"));
    command
        .env("COORD_TRAINER", cluster.dir.wrapped_trainer(script))
        .env("STAND_IN_TRACE", cluster.dir.path("traces"));
    let _agent = Daemon::agent(command.env("COORD_FAST_PATHS", if name == "plain" { "off" } else { "on" }));
    Trace::take_all(&cluster.dir);
    write_job(cluster, name);
    cluster.coord(&format!("submit {name}.toml")).succeeded();
    let events = Trace::take_all(&cluster.dir).into_iter().flat_map(|trace| trace.0);
    (cluster.logs(name), events.filter(|(_, detail)| detail == "graph").count(), cluster.dir.lora(name))
}

#[test]
#[ignore = "needs the stand-in card"]
fn graphs_are_used_only_where_they_prove_themselves() {
    let (_card, cluster) = (stand_in(), Cluster::start());
    std::fs::create_dir(cluster.dir.path("traces")).unwrap();
    let (log, replays, expected) = train(&cluster, "plain", "nvidia:0", "");
    assert!(replays == 0 && !log.contains("graphs"), "{log}");

    for (name, device) in [("CUDA", "nvidia:0"), ("HIP", "amd:0")] {
        let (log, replays, lora) = train(&cluster, &name.to_lowercase(), device, "");
        assert!(
            log.contains(&format!("{name} graphs are on: a pass takes")) && !log.contains("are off"),
            "{log}"
        );
        assert!(replays >= 12 && lora == expected, "{name}: {replays}");
    }

    // These faults begin only after the self-test.
    let faults = [
        ("correct-graphs", "are off, so steps may be slower: a graph's gradient is off by"),
        ("capturable-kernels", "are off, so steps may be slower: CUDA error: operation not permitted"),
        ("fast-graphs", "are off for a shape: a pass takes"),
    ];
    for (lacks, words) in faults {
        let script = format!("[[ $* == *serve* ]] && export STAND_IN_LACKS={lacks}");
        let (log, _, lora) = train(&cluster, lacks, "nvidia:0", &script);
        assert!(log.matches(words).count() == 1 && !log.contains("graphs are on"), "{log}");
        assert!(lora == expected, "{lacks}");
    }
}
