//! Training on from a LoRA that another run or tool has made.

use std::collections::BTreeMap;
use std::fs;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::support::TestDir;

type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

fn read(dir: &TestDir, name: &str) -> Tensors {
    let bytes = fs::read(dir.path(&format!("out/{name}/{name}.safetensors"))).unwrap();
    let values =
        |view: &TensorView| view.data().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
    SafeTensors::deserialize(&bytes)
        .unwrap()
        .iter()
        .map(|(name, view)| (name.into(), (view.shape().into(), values(&view))))
        .collect()
}

/// Each layer's change of its weights: `up` times `down`, scaled by alpha over the rank.
fn weight_changes(lora: &Tensors) -> Vec<f32> {
    let mut changes = Vec::new();
    for layer in lora.keys().filter_map(|name| name.strip_suffix(".alpha")) {
        let [(shape, down), (_, up), (_, alpha)] =
            ["lora_down.weight", "lora_up.weight", "alpha"].map(|part| &lora[&format!("{layer}.{part}")]);
        let (rank, inputs) = (shape[0], down.len() / shape[0]);
        for (row, input) in up.chunks(rank).flat_map(|row| (0..inputs).map(move |input| (row, input))) {
            changes.push(
                (0..rank).map(|at| row[at] * down[at * inputs + input]).sum::<f32>() * alpha[0] / rank as f32,
            );
        }
    }
    changes
}

#[test]
fn the_ranks_come_from_the_start_file_even_if_its_layers_differ() {
    let dir = TestDir::new();
    let train = |name: &str, lora: &str, start: &str, train: &str| {
        dir.job(name, &format!("steps = 3\n{train}"));
        dir.edit(&format!("{name}.toml"), "rank = 8", lora);
        dir.edit(&format!("{name}.toml"), "[model]", &format!("[model]\n{start}"));
        dir.coord(&format!("run {name}.toml --device cpu --threads 1"))
    };
    train("wide", "rank = 6\nalpha = 3\nconv_rank = 2", "", "learning_rate = 1e-2").succeeded();
    train("narrow", "rank = 2", "", "learning_rate = 1e-2").succeeded();
    let mut mixed = read(&dir, "wide");
    mixed.extend(
        read(&dir, "narrow")
            .into_iter()
            .filter(|(name, _)| name.contains("to_k") || name.contains("proj_in")),
    );
    let bytes = Vec::from_iter(
        mixed.values().map(|(_, values)| Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()))),
    );
    let views = mixed.iter().zip(&bytes).map(|((name, (shape, _)), bytes)| {
        (name, TensorView::new(Dtype::F32, shape.clone(), bytes).unwrap())
    });
    dir.write("mixed.safetensors", safetensors::serialize(views, None).unwrap());

    let start = "start = 'mixed.safetensors'";
    let error = |name| {
        let [ours, theirs] = [&read(&dir, name), &mixed].map(weight_changes);
        let difference: f32 = ours.iter().zip(&theirs).map(|(ours, theirs)| (ours - theirs).powi(2)).sum();
        (difference / theirs.iter().map(|value| value * value).sum::<f32>()).sqrt()
    };
    let said = train("kept", "", start, "learning_rate = 1e-30").succeeded().stderr;
    assert!(said.contains("rank = 6 and conv_rank = 2 from `start`") && error("kept") < 1e-6, "{said}");
    for optimizer in ["adamw", "adamw8bit", "adafactor", "lion", "prodigy"] {
        train(optimizer, "", start, &format!("optimizer = '{optimizer}'")).succeeded();
        assert!(read(&dir, optimizer).values().map(|one| &one.0).eq(mixed.values().map(|one| &one.0)));
        // The export drops the unused ranks, so they must have stayed zero.
        let (_, checkpoint) = dir.checkpoints(&format!("out/{optimizer}/.coord/state/blobs")).pop().unwrap();
        let bytes = fs::read(checkpoint).unwrap();
        let state = SafeTensors::deserialize(&bytes).unwrap();
        let downs = Vec::from_iter(state.iter().filter(|(name, _)| name.ends_with("to_k.lora_down.weight")));
        let is_padded = |down: &TensorView| {
            down.data()[down.data().len() / 3..]
                .as_chunks()
                .0
                .iter()
                .all(|&value| f32::from_le_bytes(value) == 0.0)
        };
        assert!(
            !downs.is_empty() && downs.iter().all(|(_, down)| is_padded(down)) && error(optimizer) > 1e-6,
            "{optimizer}"
        );
    }
    train("other", "rank = 32", start, "").failed(2, &["ranks up to 6", "remove `rank`"]);
}
