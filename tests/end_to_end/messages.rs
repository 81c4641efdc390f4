//! What users are told when something outside their job goes wrong.

use crate::support::{Cluster, PAIR, assert_no_internals};

#[test]
fn a_killed_coordinator_or_worker_is_reported_in_plain_words() {
    let mut cluster = Cluster::start();
    let [mut first, second] = ["a", "b"].map(|name| cluster.agent(name, "--duty 15%"));
    cluster.dir.job("job", PAIR);
    let mut submit = cluster.start_coord("submit job.toml");
    submit.wait_for_stderr(" as job ");
    cluster.wait_for_workers("job", &["a", "b"]);
    drop(second);
    cluster.wait_for_workers("job", &["a"]);
    cluster.restart(0);
    submit.wait_for_stderr("; trying again");
    first.wait_for_stderr("the connection to the coordinator");
    [submit.stderr(), first.stderr(), cluster.logs("job")].iter().for_each(|text| assert_no_internals(text));
}
