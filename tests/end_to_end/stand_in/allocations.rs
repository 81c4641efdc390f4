//! Fails one of a job's allocations at a time. `make test-allocations` fails every one of them in turn.

use super::{Trace, stand_in};
use crate::support::{Cluster, Daemon, Lora, repository};

/// An agent whose trainers write traces, and read extra environment variables from the file `settings`.
fn traced_agent(cluster: &Cluster) -> Daemon {
    let [traces, settings] = ["traces", "settings"].map(|name| cluster.dir.path(name));
    std::fs::create_dir(&traces).unwrap();
    let script = format!("[[ $* == *serve* ]] && export STAND_IN_TRACE={traces:?} $(cat {settings:?})");
    let mut command = cluster.agent_command("rig", "--device nvidia:0");
    Daemon::agent(command.env("COORD_TRAINER", cluster.dir.wrapped_trainer(&script)))
}

struct JobRunner {
    cluster: Cluster,
    jobs: u32,
}

impl JobRunner {
    /// Returns the job's log, and its LoRA if it succeeded.
    fn train(&mut self, optimizer: &str, settings: &str) -> (String, Option<Lora>) {
        let (dir, name) = (&self.cluster.dir, format!("job{}", self.jobs));
        self.jobs += 1;
        // Trailing bytes give the image a new hash, so that it is encoded again.
        let image = std::fs::read(repository("docs/examples/demo/images/00.png")).unwrap();
        dir.write("images/0.png", [&image[..], name.as_bytes()].concat());
        let job = format!(
            "model.base = {:?}\ndata = [{{images = 'images', prompt = 'a sks circle'}}]\nlora.rank = 8\noutput.precision = 'fp32'\n\
             train = {{steps = 2, batch = 2, precision = 'fp32', optimizer = '{optimizer}', text_encoder_learning_rate = {rate}, learning_rate = {rate}}}\n\
             checkpoint.every = 1\nsamples = {{prompts = ['a circle'], steps = 1, at_start = false}}",
            repository("tests/fixtures/shapes-sd"),
            rate = if optimizer == "prodigy" { 100.0 } else { 1e-3 },
        );
        dir.write(&format!("{name}.toml"), job);
        dir.write("settings", settings);
        let finished = self.cluster.coord(&format!("submit {name}.toml"));
        assert!(
            !["panicked", "backtrace", "frame #"].iter().any(|sign| finished.stderr.contains(sign)),
            "{}",
            finished.stderr
        );
        let has_sample = dir.path(&format!("out/{name}/samples/{name}-step00000002-00.png")).exists();
        assert_eq!(has_sample, finished.code == Some(0), "{settings}: {}", finished.stderr);
        (finished.stderr, has_sample.then(|| dir.lora(&name)))
    }
}

/// Every `stride`th allocation from the first, which opens the card, and those at the end of a step, where the optimizer updates.
fn allocations_to_fail(trace: &Trace, stride: Option<usize>) -> Vec<usize> {
    let is_allocation = |(event, _): &&(String, String)| event == "allocation";
    let first_wait =
        trace.0.iter().position(|(event, detail)| event == "synchronisation" && detail == "device").unwrap();
    let (count, update) = (
        trace.0.iter().filter(is_allocation).count(),
        trace.0[..first_wait].iter().filter(is_allocation).count(),
    );
    let strided = |number: usize| stride.is_some_and(|stride| (number - 1).is_multiple_of(stride));
    (1..=count).filter(|number| strided(*number) || (update..update + 14).contains(number)).collect()
}

#[test]
#[ignore = "needs the stand-in card"]
fn each_failed_allocation_ends_in_a_smaller_plan_or_a_clear_error() {
    let (_card, mut runner) = (stand_in(), JobRunner { cluster: Cluster::start(), jobs: 0 });
    let _agent = traced_agent(&runner.cluster);
    let stride = std::env::var("COORD_TEST_STRIDE").map_or(97, |stride| stride.parse().unwrap());
    for optimizer in ["adamw", "adamw8bit", "adafactor", "prodigy", "lion"] {
        let expected = runner.train(optimizer, "").1.unwrap();
        let trace = Trace::take_all(&runner.cluster.dir).pop().unwrap();
        let (mut has_recovered, numbers) =
            (false, allocations_to_fail(&trace, (optimizer == "adamw").then_some(stride)));
        println!("{optimizer}: {} of {} allocations", numbers.len(), trace.total("allocation"));
        for number in numbers {
            match runner.train(optimizer, &format!("STAND_IN_FAIL_ALLOCATION={number}")) {
                (output, Some(lora)) => {
                    assert!(
                        output.contains("memory ran out; going on with"),
                        "{optimizer}, {number}: {output}"
                    );
                    let error = lora.relative_error(&expected);
                    assert!(error < 1e-5, "{optimizer}, {number}: {error:.1e}");
                    has_recovered = true;
                }
                // No memory plan reduces what the VAE needs, and it runs before everything that can recover.
                (output, None) => assert!(
                    !has_recovered && output.contains("memory ran out; free some"),
                    "{optimizer}, {number}: {output}"
                ),
            }
        }
        assert!(has_recovered);
        Trace::take_all(&runner.cluster.dir);
    }
}

#[test]
#[ignore = "needs the stand-in card"]
fn a_cudnn_error_counts_as_out_of_memory_and_a_card_that_stays_full_fails_the_job() {
    let (_card, mut runner) = (stand_in(), JobRunner { cluster: Cluster::start(), jobs: 0 });
    let _agent = traced_agent(&runner.cluster);
    runner.train("adamw", "").1.unwrap();
    let number = allocations_to_fail(&Trace::take_all(&runner.cluster.dir)[0], None)[0] - 100;

    let (output, lora) = runner.train(
        "adamw",
        &format!("STAND_IN_FAIL_ALLOCATION={number} STAND_IN_FAILURE_TEXT=CUDNN_STATUS_INTERNAL_ERROR"),
    );
    assert!(lora.is_some() && output.contains("The error was: CUDNN_STATUS_INTERNAL_ERROR"), "{output}");
    let (output, lora) = runner.train("adamw", &format!("STAND_IN_FAIL_ALLOCATION={number}+"));
    assert!(
        lora.is_none() && output.contains("memory ran out with the smallest memory plan; free some"),
        "{output}"
    );
}
