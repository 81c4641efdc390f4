//! The options that kohya's recipes use: rates by layer, other optimizers, averages, noise and captions.

use serde_json::Value;

use crate::support::{AGREEMENT, Lora, TestDir, disagreement};

const ALONE: &str = "--device cpu --threads 1";

fn write_job(dir: &TestDir, name: &str, lora: &str, train: &str) {
    dir.job(name, train);
    dir.edit(&format!("{name}.toml"), "rank = 8", lora);
}

fn train(dir: &TestDir, name: &str, lora: &str, train: &str) -> Lora {
    write_job(dir, name, lora, train);
    dir.coord(&format!("run {name}.toml {ALONE}")).succeeded();
    dir.lora(name)
}

fn figures(dir: &TestDir, name: &str, key: &str) -> Vec<f64> {
    serde_json::from_value(dir.report(name)[key].clone()).unwrap()
}

#[test]
fn neither_a_second_worker_nor_resuming_nor_exporting_changes_the_training() {
    let loss = "[loss]\nnoise_offset = 0.05\nadaptive_noise_scale = 0.01\nmultires_noise_iterations = 6\nip_noise_gamma = 0.1\n\
        ip_noise_gamma_random_strength = true\ndebiased_estimation = true";
    let recipes = [
        (
            "kind = 'lokr'\nrank = 2\nconv_rank = 2\nrank_dropout = 0.2\nmax_norm = 0.02",
            "optimizer = 'prodigy'\nema = 0.9",
            "d0 = 1e-3\ngrowth_rate = 1.5",
        ),
        (
            "kind = 'loha'\nmodule_dropout = 0.2\nmax_norm = 0.1",
            "optimizer = 'came'\nlearning_rate = 1e-3",
            "",
        ),
        ("dora = true", "optimizer = 'adamwschedulefree'\nlearning_rate = 1e-3\nwarmup = 3", ""),
        (
            "layers = [{match = 'to_k', rank = 2, rate = 0.5}]",
            "optimizer = 'dadaptadam'",
            // Without a limit, D-Adaptation's rate reaches 0.05 here. The loss then diverges, which amplifies rounding.
            "d0 = 1e-4\ndecouple = false\ngrowth_rate = 1.3",
        ),
    ];
    for (lora, optimizer, arguments) in recipes {
        let dir = TestDir::new();
        let run = |name: &str, steps: u32, workers: usize, output: &str| {
            let rate = if optimizer.contains("learning_rate") { "1e-3" } else { "1" };
            let text = format!(
                "text_encoder_learning_rate = {rate}\nstop_text_encoder = 7\nweighted_captions = true"
            );
            let tables = format!("[optimizer]\n{arguments}\n{loss}\n[cluster]\nworkers = {workers}");
            write_job(&dir, name, lora, &format!("steps = {steps}\n{optimizer}\n{text}\n{tables}"));
            dir.edit(
                &format!("{name}.toml"),
                "a sks circle\"",
                "a (sks:1.2) {circle|ring}\"\nwildcards = true",
            );
            dir.edit(&format!("{name}.toml"), "[output]", &format!("[output]\n{output}"));
            let stderr = dir
                .coord(&format!("run {name}.toml {}--threads 1", "--device cpu ".repeat(workers)))
                .succeeded()
                .stderr;
            (dir.lora(name), stderr)
        };
        let ((early, _), (alone, _)) = (run("resumed", 4, 1, ""), run("alone", 12, 1, ""));
        let (resumed, stderr) = run("resumed", 12, 1, "");
        assert!(stderr.contains("checkpoint of step 4") && resumed == alone, "{lora}: {stderr}");
        assert!(disagreement(&early, &alone, &run("pair", 12, 2, "every = 3").0) < AGREEMENT, "{lora}");
        for key in ["learning_rate", "gradient_norm"] {
            let [one, two] = ["resumed", "pair"].map(|name| figures(&dir, name, key));
            assert!(
                one.len() == 12 && one.iter().zip(&two).all(|(a, b)| (a / b - 1.0).abs() < 1e-3),
                "{one:?} {two:?}"
            );
        }
    }
}

#[test]
fn a_text_encoder_trains_alone_or_stops_partway_and_the_report_has_each_steps_rate() {
    let dir = TestDir::new();
    let text = "text_encoder_learning_rate = 1e-3";
    let stopped = train(&dir, "stopped", "", &format!("steps = 8\n{text}\nstop_text_encoder = 0.5"));
    let short = train(&dir, "short", "", &format!("steps = 4\n{text}"));
    assert_eq!(stopped.starting_with("lora_te"), short.starting_with("lora_te"));
    assert_ne!(stopped.starting_with("lora_unet"), short.starting_with("lora_unet"));
    // The frozen encoder's gradient is no longer part of the norm that is clipped.
    train(&dir, "long", "", &format!("steps = 5\n{text}"));
    let [frozen, trained] = ["stopped", "long"].map(|name| figures(&dir, name, "gradient_norm"));
    assert!(frozen[..4] == trained[..4] && frozen[4] < trained[4], "{frozen:?} {trained:?}");

    let alone =
        train(&dir, "alone", "exclude = ['unet']", &format!("steps = 4\n{text}\nschedule = 'linear'"));
    assert_eq!(alone, alone.starting_with("lora_te"));
    assert_eq!(figures(&dir, "alone", "learning_rate"), [1e-3, 7.5e-4, 5e-4, 2.5e-4]);
}

#[test]
fn the_moving_average_is_what_is_saved_and_leaves_the_training_alone() {
    let dir = TestDir::new();
    let [first, second] =
        [1, 2].map(|steps| train(&dir, &format!("plain{steps}"), "", &format!("steps = {steps}")));
    let average = train(&dir, "average", "", "steps = 2\nema = 0.1");
    assert!((disagreement(&first, &second, &average) - 0.1).abs() < 1e-3);
    assert_eq!(dir.report("average")["loss"], dir.report("plain2")["loss"]);
}

#[test]
fn start_and_sample_take_an_adapters_settings_from_its_file() {
    let dir = TestDir::new();
    let samples = "[samples]\nprompts = ['a sks circle']\nsteps = 2";
    let lokr = "kind = 'lokr'\nfactor = 4\nrank = 2\nconv_rank = 1\ndora = true";
    let trained = train(&dir, "first", lokr, &format!("steps = 3\nlearning_rate = 1e-2\n{samples}"));
    write_job(&dir, "next", "", "steps = 1\nlearning_rate = 1e-30");
    dir.edit("next.toml", "[model]", "[model]\nstart = 'out/first/first.safetensors'");
    let stderr = dir.coord(&format!("run next.toml {ALONE}")).succeeded().stderr;
    assert!(
        stderr
            .contains("takes kind = \"lokr\" and rank = 2 and conv_rank = 1 and factor = 4 and dora = true"),
        "{stderr}"
    );
    assert!(dir.lora("next").relative_error(&trained) < 1e-6);

    dir.coord(&format!("sample first.toml {ALONE}")).succeeded();
    let [during, after] = ["", "drawn/"].map(|folder| {
        image::open(dir.path(&format!("out/first/{folder}samples/first-step00000003-00.png")))
            .unwrap()
            .into_bytes()
    });
    assert!(during.iter().zip(&after).all(|(a, b)| a.abs_diff(*b) <= 1));

    dir.edit("next.toml", "[lora]", "[lora]\nkind = 'loha'");
    dir.coord(&format!("plan next.toml {ALONE}")).failed(2, &["`start` is a LoKr", "remove `kind`"]);
}

#[test]
fn a_job_in_which_nothing_can_learn_is_refused() {
    let dir = TestDir::new();
    let cases = [
        ("", "learning_rate = 0", "`learning_rate` is 0"),
        ("plus_ratio = 0", "", "0 in every step"),
        ("", "steps = 1\nwarmup = 5", "0 in every step"),
        ("include = 'text_encoder'", "", "no layer is left"),
        ("layers = [{match = '*', rate = 0}]", "", "no layer is left"),
        ("include = 'to-q'", "", "\"to-q\" matches no layer"),
    ];
    for (lora, train, expected) in cases {
        write_job(&dir, "job", lora, train);
        dir.coord(&format!("plan job.toml {ALONE}")).failed(2, &[expected]);
    }
}

#[test]
fn a_recipe_comes_back_from_the_file_that_it_trained() {
    let dir = TestDir::new();
    let lora = "kind = 'loha'\nrank = 3\nexclude = ['mid_block']\nlayers = [{match = 'attn2', rate = 2}]";
    let settings = "steps = 3\noptimizer = 'came'\nschedule = 'rex'\nema = 0.5\n[optimizer]\nbetas = [0.8, 0.9, 0.99]\n[loss]\nip_noise_gamma = 0.1";
    write_job(&dir, "job", lora, settings);
    dir.edit("job.toml", "[lora]", "flip = true\nrepeats = 2\nresolution = 32\n[lora]");
    dir.coord(&format!("run job.toml {ALONE}")).succeeded();
    dir.coord("import out/job/job.safetensors --out again.toml").succeeded();
    let [original, mut again] = ["job.toml", "again.toml"]
        .map(|name| toml::from_str::<Value>(&std::fs::read_to_string(dir.path(name)).unwrap()).unwrap());
    // A file names neither the folders nor the captions.
    again["model"]["base"] = original["model"]["base"].clone();
    ["images", "prompt"].into_iter().for_each(|key| again["data"][0][key] = original["data"][0][key].clone());
    again["name"] = "again".into();
    dir.write("again.toml", toml::to_string(&again).unwrap());
    dir.coord(&format!("run again.toml {ALONE}")).succeeded();
    assert_eq!(dir.lora("again"), dir.lora("job"));
}

#[test]
fn a_pattern_for_layers_that_are_not_adapted_gets_a_warning() {
    let dir = TestDir::new();
    for (targets, warns) in [("transformer", true), ("all", false)] {
        write_job(
            &dir,
            "job",
            &format!("targets = '{targets}'\ninclude = ['attn2', 'resnets']"),
            "steps = 1",
        );
        let stderr = dir.coord(&format!("run job.toml {ALONE} --out {targets}")).succeeded().stderr;
        assert_eq!(
            stderr.contains("\"resnets\" matches only layers that are not adapted"),
            warns,
            "{stderr}"
        );
    }
}
