//! Listing jobs with filters, and removing several.

use std::fs;

use crate::support::Cluster;

fn names(cluster: &Cluster, filters: &str) -> Vec<String> {
    let jobs = cluster.coord(&format!("jobs --json {filters}")).json();
    jobs.as_array().unwrap().iter().map(|job| job["name"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn filters_choose_what_is_listed_and_removed() {
    let cluster = Cluster::start();
    let dir = &cluster.dir;
    dir.write("ann.token", cluster.coord("token create ann").succeeded().stdout);
    cluster.detach("try", "steps = 1\n[sweep]\nlora.rank = [2, 4]");
    for name in ["Dog", "cat", "waiting"] {
        cluster.detach(name, "steps = 1");
    }
    dir.coord("submit cat.toml --set name=anns --detach --token-file ann.token").succeeded();
    for name in ["try-rank-2", "try-rank-4", "Dog", "cat", "anns"] {
        cluster.coord(&format!("cancel {name}")).succeeded();
    }
    assert_eq!(names(&cluster, "--sweep try"), ["try-rank-2", "try-rank-4"]);
    assert_eq!(names(&cluster, "--name dog --newer-than 1h"), ["Dog"]);
    assert_eq!(names(&cluster, "--state queued,running"), ["waiting"]);
    assert_eq!(names(&cluster, "--owner ann"), ["anns"]);
    assert_eq!(names(&cluster, "--older-than 1h"), [""; 0]);

    cluster.coord("rm Dog typo").failed(2, &["typo"]);
    cluster.coord("rm --sweep typo").failed(2, &["no sweep `typo`"]);
    assert!(cluster.coord("rm --older-than 0s --dry-run").succeeded().stdout.contains("Dog"));
    cluster.coord("rm --older-than 1h").succeeded();
    assert_eq!(names(&cluster, "").len(), 6);

    dir.coord("rm --older-than 0s --token-file ann.token").succeeded();
    cluster.coord("rm --sweep try").succeeded();
    assert_eq!(names(&cluster, ""), ["Dog", "cat", "waiting"]);
    cluster.coord("rm Dog cat").succeeded();
    assert!(cluster.coord("rm --older-than 0s").succeeded().stderr.contains("leaving out 1 unfinished job"));
    assert_eq!(names(&cluster, ""), ["waiting"]);
}

#[test]
fn a_jobs_disk_use_is_what_removing_it_frees() {
    let cluster = Cluster::start();
    let _agent = cluster.agent("rig", "--price 1000");
    cluster.dir.job("job", "steps = 2\n[samples]\nprompts = ['a']\nsteps = 1");
    cluster.coord("submit job.toml").succeeded();
    let (status, table) = (cluster.status("job"), cluster.coord("jobs").succeeded().stdout);
    let figure = |key: &str| status[key].as_f64().unwrap();
    let shown = [
        status["id"].as_str().unwrap().into(),
        format!("{:.4}", figure("recent_loss")),
        format!("{:.2}", figure("cost")),
    ];
    assert!(shown.iter().all(|text: &String| table.contains(text)), "{table}");

    let on_disk = || {
        let entries = fs::read_dir(cluster.dir.path("server/blobs")).unwrap();
        entries.map(|entry| entry.unwrap().metadata().unwrap().len()).sum::<u64>()
    };
    let before = on_disk();
    let output = cluster.coord("rm job").succeeded().stderr;
    let freed = before - on_disk();
    assert!(freed > 100_000 && status["stored_bytes"] == freed, "{freed} {status}");
    assert!(output.contains(&format!("freed {}", bytesize::ByteSize(freed))), "{output}");
}
