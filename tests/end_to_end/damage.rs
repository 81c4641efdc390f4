//! No damaged file is trained on.

use crate::support::{AGREEMENT, Cluster, disagreement};

#[test]
fn a_damaged_model_in_an_agents_cache_is_fetched_again() {
    let cluster = Cluster::start();
    let (dir, mut agent) = (&cluster.dir, cluster.agent("rig", ""));
    let train = |name: &str| {
        cluster.fetch_when_done(&cluster.detach(name, "steps = 3"));
        cluster.logs(name).contains("files in its cache were damaged")
    };
    assert!(!train("healthy"));
    for (name, restarts) in [("running", false), ("restarted", true)] {
        dir.damage_cached_model("rig/blobs");
        if restarts {
            drop(agent);
            cluster.wait_for_no_agents();
            agent = cluster.agent("rig", "");
        }
        let has_warned = train(name);
        assert!(disagreement(&dir.untrained(false), &dir.lora("healthy"), &dir.lora(name)) < AGREEMENT);
        assert!(has_warned);
    }
    assert!(!train("mended"));
}
