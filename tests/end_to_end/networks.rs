//! NCCL groups, lossy sync modes, sites and rented machines.

use coord_test_servers::StandInNccl;

use crate::support::{AGREEMENT, Cluster, Daemon, ENDLESS, disagreement, signal};

fn endless_on_workers(workers: u32, more: &str) -> String {
    format!("{ENDLESS}[cluster]\nworkers = {workers}\n{more}")
}

fn with_library(cluster: &Cluster, name: &str, library: &StandInNccl) -> Daemon {
    Daemon::agent(
        cluster.agent_command(name, "--duty 15%").env("COORD_COLLECTIVE_LIBRARY", library.library()),
    )
}

#[test]
fn cards_with_one_library_form_a_group_that_outlives_a_rank_and_then_the_library() {
    let (cluster, [usual, newer]) = (Cluster::start(), [22_809, 23_007].map(StandInNccl::build));
    let agents = [("a", &usual), ("b", &usual), ("c", &usual), ("d", &newer)]
        .map(|(name, library)| with_library(&cluster, name, library));
    let job = cluster.detach("job", &endless_on_workers(4, ""));
    cluster.wait_for_workers(&job, &["a", "b", "c", "d"]);
    let logs = cluster.logs(&job);
    let group = logs.lines().find(|line| line.contains("through their vendor's library")).unwrap();
    assert!(
        ["a/cpu", "b/cpu", "c/cpu"].iter().all(|name| group.contains(name)) && !group.contains("d/cpu"),
        "{group}"
    );
    assert!(usual.count("broadcast") >= 3 && newer.count("init") == 0);

    // The rank dies while all three are in one call.
    usual.set("hang", true);
    coord_test_servers::wait_for("a call that hangs", || {
        (usual.count("reduce") > 3 * cluster.step(&job) as usize).then_some(())
    });
    signal(agents[2].id(), "KILL");
    coord_test_servers::wait_for("the survivors to abort", || {
        (usual.count("abort in mid-call") + usual.count("abort") >= 2).then_some(())
    });
    usual.set("hang", false);
    cluster.wait_for_workers(&job, &["a", "b", "d"]);
    assert!(usual.count("init") >= 5 && !cluster.logs(&job).contains("over streams"));

    usual.set("fail-reduce", true);
    cluster.wait_for_log(
        &job,
        "NCCL failed (remote process exited or there was a network error); its group goes on over streams",
    );
    let calls = usual.count("reduce");
    cluster.wait_for_progress(&job);
    assert_eq!(usual.count("reduce"), calls);
    cluster.assert_nothing_redone(&job);
    cluster.assert_agrees("job");
}

#[test]
fn a_library_that_fails_to_start_is_reported_and_training_continues() {
    let (cluster, library) = (Cluster::start(), StandInNccl::build(22_809));
    library.set("fail-init", true);
    let _agents = ["a", "b"].map(|name| with_library(&cluster, name, &library));
    let job = cluster.detach("job", &endless_on_workers(2, ""));
    cluster.wait_for_workers(&job, &["a", "b"]);
    cluster.wait_for_log(&job, "NCCL failed (unhandled system error)");
    cluster.assert_agrees("job");
}

/// Trains while a worker dies, another joins and the coordinator restarts. Returns the disagreement with exact sync.
fn train_through_faults(sync: &str) -> f64 {
    let mut cluster = Cluster::start();
    let [_a, _b, c] = ["a", "b", "c"].map(|name| cluster.agent(name, "--duty 20%"));
    let job = cluster.detach("job", &endless_on_workers(3, sync));
    cluster.wait_for_workers(&job, &["a", "b", "c"]);
    signal(c.id(), "KILL");
    cluster.wait_for_workers(&job, &["a", "b"]);
    let _d = cluster.agent("d", "--duty 20%");
    cluster.wait_for_workers(&job, &["a", "b", "d"]);
    // The store keeps writes in order, so once this job is stored, so are the first job's workers.
    cluster.detach("later", "[cluster]\nvendors = [\"amd\"]");
    cluster.restart(0);
    cluster.wait_for_log(&job, "going on after step");
    cluster.wait_for_progress(&job);
    cluster.assert_nothing_redone(&job);

    let (dir, steps) = (&cluster.dir, cluster.finish_endless_job(&job));
    assert!(!cluster.logs(&job).contains("drifted"));
    assert_eq!(dir.samples("job").iter().sum::<u64>(), 4 * steps);
    let report = dir.report("job");
    assert_eq!(report["loss"].as_array().unwrap().iter().filter(|loss| loss.is_f64()).count() as u64, steps);
    disagreement(
        &dir.untrained(false),
        &dir.train_alone("baseline", &format!("steps = {steps}")),
        &dir.lora("job"),
    )
}

#[test]
fn compressed_sync_survives_faults_and_stays_near_exact() {
    assert!((1e-5..0.1).contains(&train_through_faults("sync = 'compressed'")));
}

#[test]
fn local_sync_survives_faults_and_roughly_follows_exact() {
    assert!((0.01..0.8).contains(&train_through_faults("sync = 'local'\nsync_every = 6")));
}

#[test]
fn local_sync_is_exact_on_one_worker_and_saves_at_the_steps_that_were_asked_for() {
    let cluster = Cluster::start();
    let (dir, _agents) = (&cluster.dir, ["a", "b"].map(|name| cluster.agent(name, "")));
    let train = "steps = 50\nbatch = 1\nschedule = 'linear'\nlearning_rate = 1e-3\n";
    for (name, workers) in [("one", 1), ("two", 2)] {
        dir.job(name, &format!("{train}[cluster]\nworkers = {workers}\nsync = 'local'\nsync_every = 12"));
        dir.edit(&format!("{name}.toml"), "[output]", "[output]\nevery = 17");
        cluster.coord(&format!("submit {name}.toml")).succeeded();
        assert!(
            [17, 34]
                .iter()
                .all(|step| dir.path(&format!("out/{name}/{name}-step{step:08}.safetensors")).exists())
        );
    }
    assert!(
        disagreement(&dir.untrained(false), &dir.train_alone("exact", train), &dir.lora("one")) < AGREEMENT
    );
    assert!(matches!(dir.samples("two")[..], [a, b] if a > 0 && b > 0 && a + b == 50));

    let plan = cluster.coord("plan two.toml --json").json();
    let modes = plan["modes"].as_array().unwrap();
    assert_eq!(Vec::from_iter(modes.iter().map(|mode| &mode["sync"])), ["exact", "compressed", "local"]);
    assert_eq!(modes.iter().filter(|mode| mode["recommended"] == true).count(), 1);
}

#[test]
fn an_agent_gets_a_jobs_files_from_its_own_site_and_leaves_when_idle() {
    let cluster = Cluster::start();
    let _first = cluster.agent("first", "--site studio --duty 15%");
    let job = cluster.detach("job", &endless_on_workers(1, "agents = ['first']"));
    cluster.wait_for_progress(&job);
    for (name, site, is_shared) in
        [("second", "--site studio", true), ("stranger", "--site elsewhere", false)]
    {
        let _agent = cluster.agent(name, site);
        let other = cluster.detach(name, &format!("steps = 1\n[cluster]\nagents = ['{name}']"));
        cluster.wait_for_state(&other, "succeeded");
        assert_eq!(cluster.logs(&other).matches(" from first").count(), if is_shared { 2 } else { 0 });
    }

    // The job is already queued for this agent, and runs for longer than its idle timeout.
    let last = cluster.detach("last", &format!("{ENDLESS}[cluster]\nagents = ['rented']"));
    let rented = cluster.agent("rented", "--exit-when-idle 5s --duty 15%");
    cluster.wait_for_step(&last, 40);
    cluster.coord("cancel last").succeeded();
    assert!(rented.finish().succeeded().stderr.contains("--exit-when-idle"));
}
