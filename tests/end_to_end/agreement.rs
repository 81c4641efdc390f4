//! The trained weights do not depend on the fleet.

use crate::support::{AGREEMENT, Cluster, TestDir, disagreement, repository};

#[test]
fn one_agent_and_three_unequal_ones_agree_with_and_without_clipping() {
    let cluster = Cluster::start();
    let dir = &cluster.dir;
    let _agents = [("fast", "100%"), ("slow", "50%"), ("slowest", "25%")]
        .map(|(name, duty)| cluster.agent(name, &format!("--duty {duty}")));
    let start = dir.untrained(true);
    let classes = repository("docs/examples/demo/circles");
    let train = |name: &str, max_norm: f64, workers: u32| {
        let train = format!(
            "steps = 30\nbatch = 8\nlearning_rate = 1e-3\ntext_encoder_learning_rate = 5e-4\nmax_grad_norm = {max_norm}\n\
             [prior]\nimages = {classes:?}\nprompt = \"a photo of a circle\"\n[cluster]\nworkers = {workers}"
        );
        dir.job(name, &train);
        cluster.coord(&format!("submit {name}.toml")).succeeded();
        dir.lora(name)
    };

    let mut alone = Vec::new();
    for max_norm in [0.0, 0.01] {
        let (one, three) = (train("one", max_norm, 1), train("three", max_norm, 3));
        assert!(disagreement(&start, &one, &three) < AGREEMENT);
        let samples = dir.samples("three");
        assert_eq!((samples.len(), samples.iter().sum()), (3, 240));
        assert!(
            samples.iter().all(|&count| count >= 30) && samples.iter().any(|&count| count != samples[0]),
            "{samples:?}"
        );

        let losses = ["one", "three"]
            .map(|name| serde_json::from_value::<Vec<f64>>(dir.report(name)["loss"].clone()).unwrap());
        assert_eq!([losses[0].len(), losses[1].len()], [30, 30]);
        assert!(losses[0].iter().zip(&losses[1]).all(|(a, b)| (a - b).abs() < 1e-4 * a));
        alone.push(one);
    }
    assert!(disagreement(&start, &alone[0], &alone[1]) > 10.0 * AGREEMENT, "the low clip never acted");
}

#[test]
fn identical_runs_give_identical_tensors_and_another_seed_does_not() {
    let dir = TestDir::new();
    let train = |name, seed: u32| dir.train_alone(name, &format!("steps = 30\nseed = {seed}"));
    let first = train("first", 1);
    assert_eq!(train("again", 1), first);
    assert_ne!(train("other", 2), first);
}

#[test]
fn a_worker_with_no_slots_still_applies_each_update() {
    let dir = TestDir::new();
    let train = "steps = 10\nbatch = 1\nlearning_rate = 1e-3\n";
    dir.job("pair", &format!("{train}[cluster]\nworkers = 2"));
    // The first worker saves the result, and is too slow to get the only slot.
    dir.coord("run pair.toml --device cpu,duty=5% --device cpu --threads 1").succeeded();
    assert!(
        disagreement(&dir.untrained(false), &dir.train_alone("alone", train), &dir.lora("pair")) < AGREEMENT
    );
    assert_eq!(dir.samples("pair").iter().sum::<u64>(), 10);
}
