//! Choosing among results: a sweep's ranking, grids, strengths, and what a sample's PNG says of itself.

use std::fs;

use image::{RgbImage, imageops};
use safetensors::SafeTensors;

use crate::support::{Cluster, TestDir, repository};

const ALONE: &str = "--device cpu --threads 1";
const SAMPLES: &str = "[samples]\nprompts = ['a sks circle', 'a square --n red']\nsteps = 3";

fn picture(dir: &TestDir, path: &str) -> RgbImage {
    image::open(dir.path(path)).unwrap().into_rgb8()
}

/// The 64 px sample in a grid's cell, which shows it at twice its size.
fn cell(grid: &RgbImage, (columns, rows): (u32, u32), (column, row): (u32, u32)) -> RgbImage {
    let (left, top) = (grid.width() - (columns - column) * 136, grid.height() - (rows - row) * 136);
    imageops::resize(&*imageops::crop_imm(grid, left, top, 128, 128), 64, 64, imageops::Nearest)
}

fn largest_difference(a: &RgbImage, b: &RgbImage) -> u8 {
    a.iter().zip(b.iter()).map(|(a, b)| a.abs_diff(*b)).max().unwrap()
}

#[test]
fn a_sweep_ends_with_a_table_and_a_grid_in_the_order_of_the_held_out_loss() {
    let (dir, images) = (TestDir::new(), repository("docs/examples/demo/images"));
    let tables =
        format!("[validation]\nimages = {images:?}\n[sweep]\ntrain.learning_rate = [1e-5, 3e-3, 3e-4]");
    dir.job("try", &format!("steps = 12\n{SAMPLES}\n{tables}"));
    let table = dir.coord(&format!("run try.toml {ALONE}")).succeeded().stdout;
    let rows = Vec::from_iter(table.lines().skip(1).map(|line| Vec::from_iter(line.split_whitespace())));
    let order = ["learning_rate-0.003", "learning_rate-0.0003", "learning_rate-0.00001"];
    assert_eq!(Vec::from_iter(rows.iter().map(|row| row[1])), order, "{table}");
    let grid = picture(&dir, "out/try/grid.png");
    for (row, column) in rows.iter().zip(0..) {
        assert!(dir.path(row[5]).is_file(), "{table}");
        let sample = picture(&dir, &format!("out/try/try-{0}/samples/try-{0}-step00000012-01.png", row[1]));
        assert!(cell(&grid, (3, 2), (column, 1)) == sample);
    }
}

/// Writes a copy of a LoRA with half its alpha, which is how other programs see a strength of 0.5.
fn halve(dir: &TestDir, from: &str, to: &str) {
    let mut bytes = fs::read(dir.path(from)).unwrap();
    let (header_bytes, header) = SafeTensors::read_metadata(&bytes).unwrap();
    for (_, alpha) in header.tensors().into_iter().filter(|(name, _)| name.ends_with(".alpha")) {
        let value = bytes[8 + header_bytes + alpha.data_offsets.0..].first_chunk_mut().unwrap();
        *value = (f32::from_le_bytes(*value) / 2.0).to_le_bytes();
    }
    dir.write(to, bytes);
}

#[test]
fn a_grid_has_each_checkpoint_at_each_strength_here_and_on_a_cluster() {
    let cluster = Cluster::start();
    let dir = &cluster.dir;
    dir.job("job", &format!("steps = 12\nlearning_rate = 5e-3\n{SAMPLES}\nevery = 6"));
    dir.coord(&format!("run job.toml --set output.every=6 {ALONE}")).succeeded();
    let line =
        "sample job.toml out/job/job-step00000006.safetensors out/job/job.safetensors --strength 0,0.5,1";
    dir.coord(&format!("{line} {ALONE}")).succeeded();
    halve(dir, "out/job/job.safetensors", "half.safetensors");
    dir.coord(&format!("sample job.toml half.safetensors --out half {ALONE}")).succeeded();

    let [grid, of_half] = ["out/job/drawn/grid.png", "half/grid.png"].map(|path| picture(dir, path));
    for row in 0..2 {
        let at = |column| cell(&grid, (6, 2), (column, row));
        let trained = |step: u32| picture(dir, &format!("out/job/samples/job-step{step:08}-{row:02}.png"));
        let expected = [
            (0, trained(0)),
            (2, trained(6)),
            (3, trained(0)),
            (4, cell(&of_half, (1, 2), (0, row))),
            (5, trained(12)),
        ];
        assert_eq!(expected.map(|(column, image)| largest_difference(&at(column), &image) <= 1), [true; 5]);
        assert!([3, 5].iter().all(|&other| largest_difference(&at(4), &at(other)) > 5));
    }

    let _agent = cluster.agent("rig", "");
    cluster.coord(&format!("{line} --out remote")).succeeded();
    assert!(picture(dir, "remote/grid.png") == grid);
}

#[test]
fn a_sweep_that_was_detached_is_fetched_and_ranked_later() {
    let cluster = Cluster::start();
    let _agent = cluster.agent("rig", "");
    let ids =
        cluster.detach("try", &format!("steps = 8\n{SAMPLES}\n[sweep]\ntrain.learning_rate = [1e-5, 3e-3]"));
    ids.lines().for_each(|id| drop(cluster.wait_for_state(id, "succeeded")));
    let table = cluster.coord("fetch --sweep try").succeeded().stdout;
    assert!(table.lines().nth(1).unwrap().contains("out/try/try-learning_rate-0.003/"), "{table}");
    assert!(cluster.dir.path("out/try/grid.png").exists());
    cluster.coord("fetch --sweep typo").failed(2, &["no sweep `typo`"]);
}

#[test]
fn a_name_means_the_job_that_trained_and_not_the_one_that_sampled_it() {
    let cluster = Cluster::start();
    let _agent = cluster.agent("rig", "");
    cluster.dir.job("job", &format!("steps = 1\n{SAMPLES}"));
    cluster.coord("submit job.toml").succeeded();
    cluster.coord("sample job.toml").succeeded();
    assert_eq!(cluster.status("job")["steps"], 1);
    assert!(cluster.coord("jobs").succeeded().stdout.contains(" samples "));
}

#[test]
fn a_samples_png_has_the_prompt_and_the_seed_that_make_it_again() {
    let dir = TestDir::new();
    dir.train_alone("job", &format!("steps = 1\nseed = 40\n{SAMPLES}\nguidance = 2.5"));
    let path = "out/job/samples/job-step00000001-01.png";
    let text = "tEXtparameters\0a square\nNegative prompt: red\nSteps: 3, Sampler: DDIM, CFG scale: 2.5, Seed: 41, Size: 64x64, ";
    let bytes = fs::read(dir.path(path)).unwrap();
    assert!(String::from_utf8_lossy(&bytes).contains(text), "{:.400}", String::from_utf8_lossy(&bytes));

    dir.coord("sample out/job/job.safetensors job.toml").failed(2, &["is a model", "job.toml first"]);
    dir.coord("sample job.toml --strength 0.6 0.8").failed(2, &["commas"]);
    let mut command = dir.command(&format!("sample out/job/job-settings.toml {ALONE} --prompt"));
    crate::support::Daemon::start(command.arg("a square --n red --d 41")).finish().succeeded();
    assert!(picture(&dir, "out/job/drawn/samples/job-step00000001-00.png") == picture(&dir, path));
}
