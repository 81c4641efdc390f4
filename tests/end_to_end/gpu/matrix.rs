//! Compares three steps on a card and on the CPU, for every family, method, optimizer, precision and memory plan.
//!
//! The first step's gradient is compared as well as the weights. Adam magnifies rounding in small gradients, so
//! only the gradient tells a wrong kernel from one that rounds differently.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use coord_blobs::Blob;
use coord_proto::worker::{MemoryPlan, command, report};
use coord_test_servers::cached;

use super::Card;
use crate::support::{
    Cluster, Daemon, FLOW_FAMILIES, Lora, ProxyEvent, TrainerProxy, disagreement, repository,
};

/// How far two runs' weight changes may differ in fp32 after a few steps. Lion's and 8-bit AdamW's jump where a
/// value rounds the other way.
pub fn change_bound(optimizer: &str) -> f64 {
    if ["lion", "adamw8bit"].contains(&optimizer) { 5e-2 } else { 5e-3 }
}

struct Outcome {
    /// The optimizer's moments after one step, which are multiples of the gradient and of its square.
    gradient: Lora,
    /// The weights after steps 1 and 3.
    weights: [Lora; 2],
    sample: Vec<u8>,
}

struct CardAndCpu {
    cluster: Cluster,
    /// Replaces the planner's choice on the card.
    memory_plan: Arc<Mutex<Option<MemoryPlan>>>,
    jobs: std::cell::Cell<u32>,
    _agents: [Daemon; 2],
    _card: Card,
}

impl CardAndCpu {
    fn start() -> Self {
        let (card, cluster, memory_plan) = (Card::shared(), Cluster::start(), Arc::new(Mutex::new(None)));
        for number in 0..3 {
            let image =
                std::fs::read(repository(&format!("docs/examples/demo/images/0{number}.png"))).unwrap();
            cluster.dir.write(&format!("images/{number}.png"), image);
        }
        let agents = [("card", &card.option[..]), ("cpu", "")].map(|(name, option)| {
            let (proxy, folder, memory_plan) =
                (TrainerProxy::default(), cluster.dir.path(name), memory_plan.clone());
            proxy.set_hook(move |_, event| match event {
                ProxyEvent::Command(command::Body::Open(open)) => {
                    memory_plan
                        .lock()
                        .unwrap()
                        .filter(|_| name == "card")
                        .inspect(|&memory_plan| open.memory_plans = vec![memory_plan]);
                }
                // Copies each checkpoint at once, since only the last one is kept.
                ProxyEvent::Report(report::Body::Checkpoint(checkpoint)) => {
                    let blob = Blob::from_wire(checkpoint.state.as_ref()).unwrap().sha256;
                    std::fs::copy(
                        folder.join(format!("blobs/{blob}")),
                        folder.join(format!("step{}", checkpoint.step)),
                    )
                    .unwrap();
                }
                _ => {}
            });
            proxy.agent(&cluster, name, option)
        });
        Self { cluster, memory_plan, jobs: 0.into(), _agents: agents, _card: card }
    }

    fn train(&self, agent: &str, family: &str, settings: &str) -> Outcome {
        let (dir, name) = (&self.cluster.dir, format!("job{}", self.jobs.replace(self.jobs.get() + 1)));
        let base: PathBuf = if family == "shapes" {
            repository("tests/fixtures/shapes-sd")
        } else {
            cached("references").join(family)
        };
        let precision = if settings.contains("train.precision") { "" } else { "train.precision = 'fp32'" };
        dir.write(
            &format!("{name}.toml"),
            format!(
                "model.base = {base:?}\ndata = [{{images = 'images', prompt = 'a sks circle'}}]\ncluster.agents = [{agent:?}]\n\
                 train.steps = 3\ntrain.batch = 2\ntrain.resolution = 64\ntrain.max_grad_norm = 0\ncheckpoint.every = 1\n\
                 samples = {{prompts = ['a sks circle'], steps = 2, at_start = false}}\n{precision}\n{settings}"
            ),
        );
        let output = self.cluster.coord(&format!("submit {name}.toml")).succeeded().stderr;
        assert!(!output.contains("warning"), "{output}");
        let checkpoint =
            |step, prefix| Lora::in_checkpoint(&dir.path(&format!("{agent}/step{step}")), prefix);
        let sample =
            image::open(dir.path(&format!("out/{name}/samples/{name}-step00000003-00.png"))).unwrap();
        Outcome {
            gradient: checkpoint(1, "exp_avg"),
            weights: [1, 3].map(|step| checkpoint(step, "parameters")),
            sample: sample.into_bytes(),
        }
    }

    /// The precisions that passed the card's self-test.
    fn precisions(&self) -> Vec<String> {
        let agents = self.cluster.coord("agents --json").json();
        let card = agents.as_array().unwrap().iter().find(|agent| agent["name"] == "card").unwrap();
        let checks = card["devices"][0]["capability"]["precisions"].as_array().unwrap().iter();
        checks
            .filter(|check| check["failure"].is_null())
            .map(|check| check["precision"].as_str().unwrap().into())
            .collect()
    }

    /// Compares the card with the CPU in fp32.
    fn assert_matches_cpu(&self, family: &str, settings: &str, optimizer: &str) {
        // The card goes first, so that it encodes the images and prompts that both use.
        let [card, cpu] = ["card", "cpu"].map(|agent| self.train(agent, family, settings));
        assert_within([1e-3, change_bound(optimizer), 0.5], &card, &cpu, &format!("{family}, {settings}"));
    }
}

/// `bounds` limit the errors of the gradient, the weight change and a sample's mean pixel value (0 to 255).
#[track_caller]
fn assert_within(bounds: [f64; 3], card: &Outcome, cpu: &Outcome, case: &str) {
    let levels: f64 = card.sample.iter().zip(&cpu.sample).map(|(a, b)| f64::from(a.abs_diff(*b))).sum();
    let errors = [
        card.gradient.relative_error(&cpu.gradient),
        disagreement(&cpu.weights[0], &cpu.weights[1], &card.weights[1]),
        levels / cpu.sample.len() as f64,
    ];
    let line = format!(
        "{}: gradient {:.0e}, weights {:.0e}, sample {:.2}",
        case.replace('\n', ", "),
        errors[0],
        errors[1],
        errors[2]
    );
    println!("{line}");
    assert!(
        errors.iter().zip(bounds).all(|(&error, bound)| error < bound),
        "{line}; the bounds are {bounds:?}"
    );
}

const FP16: [f64; 3] = [2e-2, 0.3, 2.0];
const BF16: [f64; 3] = [0.1, 0.7, 8.0];
const ALL_SAVERS: MemoryPlan = MemoryPlan {
    micro_batch: 1,
    gradient_checkpointing: true,
    narrow_weights: true,
    chunked_attention: true,
    host_optimizer: true,
    unload_to_decode: true,
    streamed_percent: 100,
    offloaded_activations: true,
    blockwise_update: false,
    stream_buffer_bytes: 0,
    resident_text_bytes: 0,
    graphs: false,
};
const TEXT: &str = "train.text_encoder_learning_rate = 1e-5";
const LOCON: &str =
    "lora = {rank = 8, conv_rank = 4, dropout = 0.1, rank_dropout = 0.1, module_dropout = 0.1}";

#[test]
#[ignore = "needs a GPU"]
fn every_family_and_method_matches_the_cpu() {
    let devices = CardAndCpu::start();
    let cases = [
        ("sd15", format!("{LOCON}\n{TEXT}\ntrain.max_tokens = 150\nloss.kind = 'huber'")),
        ("sd21", "method = 'hypernetwork'\nhypernetwork.layer_norm = true".into()),
        ("sdxl", "method = 'embedding'\nembedding = {token = 'sks', vectors = 2, init = 'red'}".into()),
        ("sdxl-v", "lora.plus_ratio = 2\ntrain.frozen_weights = 'int8'\ntrain.tiled_vae = true".into()),
        ("inpainting", "method = 'full'".into()),
        (
            "shapes",
            format!("method = 'dreambooth'\n{TEXT}\nprior = {{prompt = 'a circle', count = 2, steps = 2}}"),
        ),
    ];
    cases.iter().for_each(|(family, settings)| devices.assert_matches_cpu(family, settings, "adamw"));
}

#[test]
#[ignore = "needs a GPU"]
fn every_flow_matching_family_matches_the_cpu_in_fp32_and_with_savers_in_16_bits() {
    let devices = CardAndCpu::start();
    let (precision, bounds) =
        if devices.precisions().contains(&"bf16".into()) { ("bf16", BF16) } else { ("fp16", FP16) };
    for (family, settings) in FLOW_FAMILIES.into_iter().zip([
        "lora.dropout = 0.1",
        "method = 'full'",
        "",
        "lora.targets = 'all'",
        "",
        "",
    ]) {
        let fp32 = Some(MemoryPlan { micro_batch: 2, ..Default::default() });
        let [card, cpu] = ["card", "cpu"].map(|agent| {
            *devices.memory_plan.lock().unwrap() = fp32;
            devices.train(agent, family, settings)
        });
        assert_within([1e-3, change_bound("adamw"), 0.5], &card, &cpu, &format!("{family}, {settings}"));
        // With fused attention, since chunked attention is the same code in every family.
        *devices.memory_plan.lock().unwrap() = Some(MemoryPlan { chunked_attention: false, ..ALL_SAVERS });
        let card = devices.train("card", family, &format!("{settings}\ntrain.precision = '{precision}'"));
        assert_within(bounds, &card, &cpu, &format!("{family}, {precision}"));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_adapter_matches_the_cpu_in_fp32_and_with_savers_in_fp16() {
    let devices = CardAndCpu::start();
    let adapters = [
        "kind = 'lokr', rank = 2, dora = true, rank_dropout = 0.1, norms = true",
        "kind = 'loha', rank = 4, max_norm = 0.02",
        "rank = 4, dora = true, tucker = true",
    ];
    for lora in adapters {
        let settings = format!(
            "lora = {{targets = 'all', {lora}}}\n{TEXT}\ntrain.ema = 0.9\ntrain.weighted_captions = true"
        );
        *devices.memory_plan.lock().unwrap() = None;
        let [card, cpu] = ["card", "cpu"].map(|agent| devices.train(agent, "shapes", &settings));
        assert_within([1e-3, change_bound("adamw"), 0.5], &card, &cpu, lora);
        *devices.memory_plan.lock().unwrap() = Some(ALL_SAVERS);
        let card = devices.train("card", "shapes", &format!("{settings}\ntrain.precision = 'fp16'"));
        assert_within(FP16, &card, &cpu, &format!("{lora}, fp16"));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_optimizer_matches_the_cpu_with_its_state_on_the_card_and_on_the_host() {
    let devices = CardAndCpu::start();
    for optimizer in
        ["adamw", "adamw8bit", "adafactor", "prodigy", "lion", "came", "dadaptadam", "adamwschedulefree"]
    {
        let settings = format!("train.optimizer = '{optimizer}'");
        let cpu = devices.train("cpu", "shapes", &settings);
        for host_optimizer in [false, true] {
            *devices.memory_plan.lock().unwrap() =
                Some(MemoryPlan { micro_batch: 2, host_optimizer, ..Default::default() });
            let (card, case) = (
                devices.train("card", "shapes", &settings),
                format!("{optimizer}, on the host: {host_optimizer}"),
            );
            assert_within([1e-3, change_bound(optimizer), 0.5], &card, &cpu, &case);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_precision_and_saver_matches_the_cpu() {
    let (devices, settings) =
        (CardAndCpu::start(), format!("{LOCON}\n{TEXT}\ntrain.frozen_weights = 'int8'"));
    let cpu = devices.train("cpu", "shapes", &settings);
    let none = MemoryPlan { micro_batch: 2, ..Default::default() };
    let singly = [
        MemoryPlan { micro_batch: 1, ..none },
        MemoryPlan { gradient_checkpointing: true, ..none },
        MemoryPlan { gradient_checkpointing: true, narrow_weights: true, ..none },
        MemoryPlan { chunked_attention: true, ..none },
        MemoryPlan { unload_to_decode: true, ..none },
    ];
    let all = ALL_SAVERS;
    for precision in devices.precisions() {
        let (bounds, plans) = match &precision[..] {
            "fp32" => ([1e-3, change_bound("adamw"), 0.5], [&singly[..], &[all]].concat()),
            "fp16" => (FP16, vec![none, all]),
            _ => (BF16, vec![none, all]),
        };
        for memory_plan in plans {
            *devices.memory_plan.lock().unwrap() = Some(memory_plan);
            let card =
                devices.train("card", "shapes", &format!("{settings}\ntrain.precision = '{precision}'"));
            assert_within(bounds, &card, &cpu, &format!("{precision}, {}", memory_plan.describe()));
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn streamed_weights_and_offloaded_activations_give_what_resident_ones_do() {
    let devices = CardAndCpu::start();
    let resident = MemoryPlan {
        micro_batch: 1,
        gradient_checkpointing: true,
        narrow_weights: true,
        ..Default::default()
    };
    let streamed = |streamed_percent, stream_buffer_bytes| MemoryPlan {
        streamed_percent,
        stream_buffer_bytes,
        offloaded_activations: true,
        ..resident
    };
    // The smallest buffer is overwritten by nearly every weight, and the other holds a block for its backward pass.
    for (family, rounding, plan) in [
        ("flux1", "nf4", streamed(100, 0)),
        ("qwen-image", "fp8", streamed(60, 200 << 10)),
        ("sdxl", "saved", streamed(50, 1 << 20)),
    ] {
        let settings = format!("train.frozen_weights = '{rounding}'");
        let [kept, copied] = [resident, plan].map(|plan| {
            *devices.memory_plan.lock().unwrap() = Some(plan);
            devices.train("card", family, &settings)
        });
        // A card's attention and convolutions add their gradients in no fixed order.
        assert_within(
            [1e-5, change_bound("adamw"), 0.1],
            &copied,
            &kept,
            &format!("{family}, {}", plan.describe()),
        );
        if rounding != "saved" {
            let cpu = devices.train("cpu", family, &settings);
            assert_within(
                [1e-3, change_bound("adamw"), 0.5],
                &copied,
                &cpu,
                &format!("{family}, {rounding}"),
            );
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn blockwise_updates_match_the_cpu_with_fp32_and_bf16_weights() {
    let devices = CardAndCpu::start();
    *devices.memory_plan.lock().unwrap() = Some(MemoryPlan { blockwise_update: true, ..ALL_SAVERS });
    let full = "method = 'full'\ncluster.workers = 1\ntrain.learning_rate = 1e-3";
    devices.assert_matches_cpu("shapes", &format!("{full}\n{TEXT}"), "adamw");
    // Gradients are rounded to bf16 too, so the smallest difference can change their last bit.
    let [card, cpu] = ["card", "cpu"]
        .map(|agent| devices.train(agent, "klein", &format!("{full}\ntrain.trained_weights = 'bf16'")));
    assert_within(FP16, &card, &cpu, "klein, bf16 weights");
}
