//! Renting, against a stand-in for both providers.

mod provider;

use coord_test_servers::{Etcd, own_loopback};
use provider::{Fault, Gpu, IMAGE, KEY, Provider, StandIn};
use serde_json::Value;

use crate::support::{Cluster, Finished, PAIR, TestDir, wait_for};

/// A job that is stopped long before its end, and whose forecast is within a `max_cost` of 2.
const LONG: &str = "steps = 20000\nbatch = 1\n[cluster]\nmax_cost = 2";

fn start(options: &str) -> Cluster {
    Cluster::at(TestDir::new(), &own_loopback().to_string(), options)
}

fn rent(cluster: &Cluster, name: &str, train: &str, flags: &str) -> String {
    cluster.dir.job(name, train);
    cluster.coord(&format!("submit {name}.toml --detach --rent {flags}")).succeeded().stdout.trim().into()
}

/// Waits until the coordinator knows that every machine is gone, and returns why each was deleted.
fn reasons(cluster: &Cluster) -> Vec<String> {
    wait_for("the rentals to end", || {
        let list = cluster.coord("rentals --all --json").json();
        let reason =
            |rental: &Value| (rental["state"] == "ended").then(|| rental["reason"].as_str().unwrap().into());
        list["rentals"].as_array().unwrap().iter().map(reason).collect()
    })
}

fn agent_with_token_of(cluster: &Cluster, stand_in: &StandIn, machine: usize, name: &str) -> Finished {
    cluster.dir.write("stolen.token", &stand_in.account().machines[machine].environment["COORD_TOKEN"]);
    cluster.dir.coord(&format!(
        "agent --name {name} --data-dir thief --device cpu --threads 1 --token-file stolen.token"
    ))
}

const UNRELIABLE: [Fault; 3] = [Fault::OfferVanishes, Fault::TooManyRequests, Fault::TimesOut];

fn trains_through_every_fault(mut cluster: Cluster, stand_in: &StandIn, reason_of_loss: &str) {
    let _home = cluster.agent("home", "--duty 15%");
    let job = rent(&cluster, "job", PAIR, "--max-cost 500");
    let first = stand_in.wait_for_machine(0);
    cluster.wait_for_workers(&job, &["home", &first]);
    assert_eq!(stand_in.account().machines[0].offer, "Test 2", "the cheapest has vanished");

    stand_in.account().machines[0].stop();
    let second = stand_in.wait_for_machine(1);
    assert!(stand_in.account().machines[0].deleted_by.is_some(), "a job never has two machines");
    cluster.wait_for_workers(&job, &["home", &second]);

    // This is a machine whose record has been lost, as with a restored backup.
    let label = stand_in.account().machines[1].label.replace(&second, "lost");
    let mut log = cluster.coordinators[0].process().stderr();
    cluster.coordinators[0].process = None;
    stand_in.add(&label);
    if let Some(standby) = cluster.coordinators.get_mut(1) {
        standby.process().wait_for_stderr("leading the cluster");
    }
    cluster.restart(0);
    cluster.wait_for_log(&job, "going on after step");
    cluster.wait_for_progress(&job);
    cluster.wait_for_workers(&job, &["home", &second]);
    cluster.assert_nothing_redone(&job);
    wait_for("the stray to be deleted", || stand_in.account().others.last().unwrap().deleted_by);
    cluster.assert_agrees("job");

    let bill = stand_in.wait_until_nothing_is_rented();
    let reasons = reasons(&cluster);
    assert!(
        reasons.len() == 2 && reasons[0].contains(reason_of_loss) && reasons[1].starts_with("its job"),
        "{reasons:?}"
    );
    wait_for("the last charge", || {
        (bill..500.0).contains(&cluster.status(&job)["cost"].as_f64().unwrap()).then_some(())
    });
    log.extend(cluster.coordinators.iter_mut().map(|coordinator| coordinator.process().stderr()));
    let account = stand_in.account();
    assert!(account.machines.len() == 2 && account.refused_calls > 0);
    let given = format!("{:?}", Vec::from_iter(account.machines.iter().map(|machine| &machine.environment)));
    assert!(!log.contains(KEY) && !log.contains("coord1_") && !given.contains(KEY));
}

#[test]
fn a_job_on_vast_survives_being_outbid_and_a_killed_coordinator() {
    let stand_in = StandIn::start(Provider::Vast, &UNRELIABLE);
    trains_through_every_fault(start(&stand_in.options()), &stand_in, "outbid");
    assert!(stand_in.account().machines[0].is_spot);
}

#[test]
fn a_job_on_runpod_survives_a_stopped_pod_and_a_failover() {
    let stand_in = StandIn::start(Provider::RunPod, &UNRELIABLE);
    trains_through_every_fault(
        Cluster::on_etcd(Etcd::start(1), 2, &stand_in.options()),
        &stand_in,
        "lists it as exited",
    );
}

#[test]
fn slow_and_broken_machines_are_replaced_and_a_job_saves_before_its_max_cost() {
    let stand_in = StandIn::start(Provider::Vast, &[Fault::Impatient(600), Fault::BrokenGpu]);
    stand_in.account().offers.push(Some(Gpu { name: "RTX 4090", teraflops: 82.6, price_per_hour: 0.01 }));
    let cluster = start(&stand_in.options());
    let job = rent(&cluster, "job", LONG, "--no-spot");
    cluster.wait_for_step(&job, 3);
    // What is left of the budget now pays for 45 seconds.
    stand_in.account().machines[2].set_price(160.0);

    let paused = cluster.wait_for_state(&job, "paused");
    assert!(paused["reason"].as_str().unwrap().contains("nearly used up its `max_cost` of 2"), "{paused}");
    assert!(paused["step"].as_u64() >= Some(3) && paused["step"] == paused["reached_step"], "{paused}");
    assert_eq!(paused["files"].as_array().unwrap().len(), 1);
    assert!(stand_in.wait_until_nothing_is_rented() < 2.0);
    let reasons = reasons(&cluster);
    assert!(
        reasons[0].contains("much slower than offered") && reasons[1].contains("failed its self-test: cpu"),
        "{reasons:?}"
    );
    let offers = Vec::from_iter(
        stand_in.account().machines.iter().map(|machine| (machine.offer.clone(), machine.is_spot)),
    );
    assert_eq!(offers, ["RTX 4090", "Test 1", "Test 2"].map(|name| (name.to_owned(), false)));
    assert!((0.05..2.0).contains(&cluster.status(&job)["cost"].as_f64().unwrap()));
}

#[test]
fn a_job_whose_machines_never_join_is_paused_after_four() {
    let stand_in = StandIn::start(Provider::RunPod, &[Fault::NeverStarts; 5]);
    let cluster = start(&format!("{} --rent-start 100ms", stand_in.options()));
    let job = rent(&cluster, "job", LONG, "");
    let reason = cluster.wait_for_state(&job, "paused")["reason"].to_string();
    assert!(reason.contains("4 rented machines have failed") && reason.contains("--rent-image"), "{reason}");
    stand_in.wait_until_nothing_is_rented();
    assert_eq!(stand_in.account().machines.len(), 4);
    cluster.coord(&format!("resume {job}")).succeeded();
    stand_in.wait_for_machine(4);
    cluster.coord(&format!("cancel {job}")).succeeded();
    stand_in.wait_until_nothing_is_rented();
}

#[test]
fn a_machine_serves_only_its_job_which_moves_to_it_and_back_when_its_owner_ends_it() {
    let stand_in = StandIn::start(Provider::Vast, &[]);
    let cluster = start(&format!("{} --rent-users ann", stand_in.options()));
    for user in ["ann", "bob"] {
        cluster.dir.write(
            &format!("{user}.token"),
            cluster.coord(&format!("token create {user}")).succeeded().stdout,
        );
    }
    let by = |user: &str, line: &str| cluster.dir.coord(&format!("{line} --token-file {user}.token"));
    let _home = cluster.agent("home", "--duty 2%");
    cluster.dir.job("job", LONG);
    by("bob", "submit job.toml --rent").failed(2, &["bob may not rent", "--rent-users"]);
    let job = by("ann", "submit job.toml --rent --detach").succeeded().stdout.trim().to_owned();
    let name = stand_in.wait_for_machine(0);
    cluster.wait_for_workers(&job, &[&name]);
    by("bob", &format!("rerun {job} --rent")).failed(2, &["bob may not rent"]);

    let urgent = cluster.detach("urgent", &format!("[cluster]\npriority = 9\nagents = [{name:?}]"));
    cluster.wait_until(&urgent, |status| {
        status["reason"].as_str().is_some_and(|reason| reason.contains("no device may run it"))
    });
    agent_with_token_of(&cluster, &stand_in, 0, "other").failed(1, &["works only for the rented machine"]);
    by("stolen", "jobs").failed(1, &["role is agent"]);
    assert!(by("bob", "rentals").succeeded().stdout.contains(&format!("{name}  {job}  ann")));
    by("bob", &format!("rentals end {name}")).failed(1, &["belongs to ann"]);

    let step = cluster.step(&job);
    by("ann", "rentals end --all").succeeded();
    assert_eq!(
        Vec::from_iter(stand_in.account().machines.iter().map(|machine| machine.deleted_by.is_some())),
        [true]
    );
    cluster.wait_for_log(&job, "renting no further machine, since its rental");
    cluster.wait_for_workers(&job, &["home"]);
    assert!(cluster.step(&job) >= step);
    agent_with_token_of(&cluster, &stand_in, 0, &name).failed(1, &["revoked"]);
    assert_eq!(stand_in.account().machines.len(), 1);
}

#[test]
fn an_agent_deletes_its_machine_when_its_coordinator_is_lost_or_no_longer_rents() {
    for (provider, fault) in
        [(Provider::RunPod, Fault::Impatient(8)), (Provider::Vast, Fault::Impatient(600))]
    {
        let stand_in = StandIn::start(provider, &[fault]);
        let mut cluster = start(&stand_in.options());
        let job = rent(&cluster, "job", LONG, "");
        cluster.wait_for_step(&job, 1);
        cluster.coordinators[0].process = None;
        if provider == Provider::Vast {
            cluster.options.clear();
            cluster.restart(0);
            cluster.coord("rentals end --all --now").failed(1, &["has no key for Vast.ai", "VAST_API_KEY"]);
        }
        stand_in.wait_until_nothing_is_rented();
        assert_eq!(stand_in.account().machines[0].deleted_by, Some("itself"));

        cluster.options = stand_in.options().replace("--rent-limit 200", "--rent-limit 0");
        cluster.restart(0);
        assert_eq!(reasons(&cluster).len(), 1);
        cluster.wait_for_state(&job, "paused");
    }
}

#[test]
fn the_plan_lists_the_offers_a_refused_job_spends_nothing_and_a_sweep_keeps_to_the_limit() {
    let stand_in = StandIn::start(Provider::Vast, &[]);
    let mut cluster = start(&stand_in.options());
    cluster.dir.job("job", "steps = 2000");
    let plan = cluster.coord("plan job.toml --rent --json").json();
    let choices = plan["rent"]["choices"].as_array().unwrap();
    let [price, seconds, cost] =
        [&choices[0]["offer"]["price_per_hour"], &choices[0]["total_seconds"], &choices[0]["cost"]]
            .map(|figure| figure.as_f64().unwrap());
    assert!(
        choices.len() == 10 && choices[0]["chosen"] == true && choices[0]["offer"]["spot"] == true,
        "{plan}"
    );
    assert!(seconds > 300.0 && (cost / (price * seconds / 3600.0) - 1.0).abs() < 1e-9);
    let table = cluster.coord("plan job.toml --rent --no-spot --deadline 9h").succeeded().stdout;
    assert!(
        table.contains("The choice: Test 1 on Vast.ai at $0.05 an hour") && !table.contains("spot"),
        "{table}"
    );

    cluster.coord("submit job.toml --rent").failed(2, &["needs a limit on its cost", "--max-cost"]);
    cluster.coord("submit job.toml --rent --max-cost 0.001").failed(2, &["raise that to 0.0"]);
    cluster.coord("submit job.toml --rent --max-cost 1 --deadline 1m").failed(2, &["give it a deadline of"]);
    for (options, words) in [
        (stand_in.options().replace(KEY, "mistyped"), ["check VAST_API_KEY", "[hidden]"]),
        (
            format!("RUNPOD_API_KEY=k RUNPOD_URL=https://runpod.invalid --rent-limit 1 --rent-image {IMAGE}"),
            ["only private", "home router"],
        ),
        (
            stand_in.options().replace("--rent-limit 200", "--rent-limit 0.01"),
            ["costs $0.033 an hour", "--rent-limit of 0.01"],
        ),
        (String::new(), ["does not rent", "--rent-limit"]),
    ] {
        cluster.options = options;
        cluster.restart(0);
        cluster.coord("submit job.toml --rent --max-cost 1").failed(2, &words);
    }
    assert_eq!(
        (cluster.coord("jobs --json").json(), stand_in.account().machines.len()),
        (Value::Array(vec![]), 0)
    );
    cluster.options = stand_in.options().replace("--rent-limit 200", "--rent-limit 0.04");
    cluster.restart(0);
    let sweep = cluster
        .coord("submit job.toml --rent --max-cost 1 --detach --set train.steps=2 --set sweep.lora.rank=2,4")
        .succeeded();
    assert!(
        sweep.stderr.contains("1 job must wait") && sweep.stderr.contains("up to $2.00"),
        "{}",
        sweep.stderr
    );
    sweep.stdout.lines().for_each(|job| drop(cluster.wait_for_state(job, "succeeded")));
    stand_in.wait_until_nothing_is_rented();
    cluster.dir.coord("serve --rent-limit 1 --rent-image a").failed(2, &["VAST_API_KEY or RUNPOD_API_KEY"]);
}
