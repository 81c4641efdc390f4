use proptest::prelude::*;

use super::*;
use crate::settings::{Count, Size, Workers};

const MINIMAL: &str = "[model]\nbase = \"base\"\n[[data]]\nimages = \"dog\"\n";

fn parse(rest: &str) -> Result<JobFile, String> {
    parse_all(rest).map(|mut jobs| jobs.remove(0))
}

fn parse_all(rest: &str) -> Result<Vec<JobFile>, String> {
    JobFile::parse(&format!("{MINIMAL}{rest}"), Path::new("jobs/rex.toml"), &LocalPaths)
        .map_err(|error| error.to_string())
}

#[test]
fn a_model_and_a_folder_are_enough() {
    let job = parse("").unwrap();
    assert_eq!(job.name.to_string(), "rex");
    assert_eq!(job.data[0].images, Path::new("jobs/dog"));
    assert_eq!(job.model.base.path, Path::new("jobs/base"));
    assert_eq!(job.settings.lora.defaults().rank_and_alpha(false).1, 16.0);
    assert_eq!(job.settings.total_steps(5), 800);
    assert_eq!(job.settings.train.text_rate(), None);
}

#[test]
fn numbers_may_be_quoted() {
    let plain = parse("[train]\nlearning_rate = 1e-4\nbatch = 2\nseed = 7\nresolution = [512, 768]").unwrap();
    let quoted =
        parse("[train]\nlearning_rate = \"1e-4\"\nbatch = \"2\"\nseed = \"7\"\nresolution = \"512,768\"")
            .unwrap();
    assert_eq!(plain, quoted);
    assert_eq!(plain.settings.train.resolution, Some(Size { width: 512, height: 768 }));
}

#[test]
fn epochs_round_up_to_whole_steps_and_a_list_of_rates_ends_the_job() {
    let steps = |train: &str| parse(&format!("[train]\n{train}")).unwrap().settings.total_steps(5);
    assert_eq!(steps("epochs = 3\nbatch = 4"), 4);
    assert_eq!(steps("steps = 900\nlearning_rate = \"0.01:100\""), 100);
}

#[test]
fn a_part_of_the_job_may_be_a_percentage() {
    let warmup = |value: &str| {
        parse(&format!("[train]\nwarmup = {value}")).map(|job| job.settings.train.warmup.steps(200))
    };
    assert_eq!([warmup("'10%'"), warmup("0.1"), warmup("20")], [Ok(20), Ok(20), Ok(20)]);
    assert!(warmup("'100%'").is_err());
}

#[test]
fn workers_is_auto_or_a_number() {
    assert_eq!(parse("[cluster]\nworkers = \"auto\"").unwrap().settings.cluster.workers, Workers::Auto);
    assert_eq!(
        parse("[cluster]\nworkers = 3").unwrap().settings.cluster.workers,
        Workers::Exactly(Count::of::<3>())
    );
}

#[test]
fn every_mistake_gets_its_line_and_a_remedy() {
    let cases = [
        (
            "[train]\nlearning_rte = 1",
            "rex.toml:6: unknown key `learning_rte`; did you mean `learning_rate`?",
        ),
        ("[trian]", "rex.toml:5: unknown key `trian`; did you mean `train`?"),
        ("[lora]\nzzz = 1", "the keys here are kind, rank, alpha"),
        ("[train]\n\nbatch = 0", "rex.toml:7: use a whole number from 1 to 4096\n    batch = 0"),
        ("[train]\nsteps = 1.5", "rex.toml:6: use a whole number"),
        ("[train]\nresolution = 500", "rex.toml:6: use a multiple of 8"),
        ("[train]\nlearning_rate = nan", "rex.toml:6: use a rate"),
        ("[train]\nsteps = 1\nepochs = 1", "rex.toml:7: give either"),
        ("[lora]\ntargets = \"unet\"", "rex.toml:6: \"unet\" is not supported here; use \"transformer\" or"),
        ("[checkpoint]\nevery = \"often\"", "rex.toml:6: use a number of steps, or a time"),
        ("[cluster]\nworkers = \"all\"", "or \"auto\""),
        ("[prior]\ncount = 5", "rex.toml:5: [prior] needs a `prompt`"),
        ("[embedding]\nvectors = 2", "rex.toml:5: [embedding] needs method"),
        ("[output]\nformat = \"diffusers\"", "rex.toml:6: only method"),
        ("[lora]\ndropout = 1", "rex.toml:6: use a probability"),
        ("[train]\nmax_tokens = 77", "rex.toml:6: use 75, 150 or 225"),
        ("[loss]\ntimesteps = [500, 100]", "rex.toml:6: write [first, end]"),
        (
            "[samples]\nprompts = [\"a dog --w 5000\"]",
            "rex.toml:6: in `--w 5000`, use a whole number from 16 to 4096",
        ),
        ("[samples]\nfile = \"none.txt\"", "rex.toml:6: cannot read jobs/none.txt"),
        ("[train]\nprecision = “fp16”", "curly quotes"),
        ("```", "remove the ``` lines"),
        ("[sweep]\nlora.rank = 4", "rex.toml:5: in [sweep], lora.rank needs a list"),
        ("[sweep]\nlora.rank = [4, 0]", "rex.toml:5: in [sweep], rank-0: use a whole number"),
        ("[sweep]\nlora.rnak = [4]", "did you mean `rank`?"),
        ("[sweep]\nlora.rank = [4, 4]", "two jobs would be called"),
        ("[[data]]\nimages = \"C:\\Users\\me\"", "single quotes"),
        ("[[data]]\nimages = \"photos\\new\"", "rex.toml:6: In double quotes a backslash"),
        ("flip = \"yes\"", "rex.toml:5: use true or false"),
        ("prompt = 3", "rex.toml:5: use text in quotes"),
        ("rank = 4", "rex.toml:5: unknown key `rank`; it belongs under [lora] or [[lora.layers]]"),
        ("scale_weight_norms = 1", "in coord it is `max_norm` under [lora]"),
        ("name = \"x\"", "it belongs at the top"),
        ("network_dim = 4", "`coord import`"),
        ("[lora.layers]\nmatch = 'attn2'", "rex.toml:5: write [[lora.layers]]"),
        ("[[lora.layers]]\nmatch = 'attn2'\nlearning_rate = 1e-4", "`rate` multiplies"),
        ("[lora]\nkind = 'DoRA'", "write dora = true"),
        ("[lora]\nfactor = -1", "leave `factor` out"),
        ("[lora]\nrank = 100000", "write full_matrix = true"),
        ("[train]\nema = true", "such as 0.999"),
        ("[train]\nema = 1", "such as 0.999"),
        ("[optimizer]\nname = 'lion'", "`optimizer` under [train]"),
        ("encoding = \"ansi\"", "rex.toml:5: use a code page"),
        ("templates = \"none.txt\"", "rex.toml:5: cannot read jobs/none.txt"),
        ("[samples]\nprompts = \"a dog\"", "rex.toml:6: use a list"),
        ("[train]\nseed = -1", "rex.toml:6: use a whole number"),
        ("[train]\nresolution = 512\n[buckets]\nmax = 256", "rex.toml:7: in [buckets], the resolution"),
    ];
    for (text, expected) in cases {
        let error = parse(text).unwrap_err();
        assert!(error.contains(expected), "{text:?} gave {error:?}");
    }
}

#[test]
fn a_sweep_makes_a_job_for_each_combination() {
    let jobs = parse_all(
        "[train]\nseed = 7\n[sweep]\nlora.rank = [4, 8]\n\"train.learning_rate\" = [1e-3, \"0.1:5\"]",
    )
    .unwrap();
    let names: Vec<_> = jobs.iter().map(|job| job.name.to_string()).collect();
    assert_eq!(names[0], "rex-rank-4-learning_rate-0.001");
    assert_eq!((names.len(), names[3].as_str()), (4, "rex-rank-8-learning_rate-0.1_5"));
    let Settings { lora, train, .. } = &jobs[2].settings;
    assert_eq!((lora.rank.get(), jobs[2].settings.rate().at(1), train.seed), (8, 1e-3, 7));
}

#[test]
fn a_name_cannot_leave_the_results_folder() {
    let error =
        JobFile::parse(&format!("name = \"../x\"\n{MINIMAL}"), Path::new("j.toml"), &LocalPaths).unwrap_err();
    assert!(error.to_string().starts_with("j.toml:1: a name becomes a file name"), "{error}");
}

#[test]
fn notepads_encodings_read_alike() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("job.toml");
    let text = format!("\u{feff}{MINIMAL}prompt = \"é\"\n").replace('\n', "\r\n");
    for bytes in [text.clone().into_bytes(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        std::fs::write(&path, bytes).unwrap();
        assert_eq!(JobFile::read(&path, &[]).unwrap()[0].data[0].prompt.as_deref(), Some("é"));
    }
}

proptest! {
    #[test]
    fn any_value_is_accepted_or_refused_at_a_line(
        key in "steps|batch|resolution|learning_rate|seed|precision",
        value in r#"[-0-9a-z.,:"'\[\]{}é\\ ]{0,12}"#,
    ) {
        if let Err(error) = parse(&format!("[train]\n{key} = {value}")) {
            prop_assert!(error.starts_with("jobs/rex.toml:6: "), "{error}");
        }
    }
}

#[test]
fn letter_case_does_not_matter_in_any_choice() {
    fn choices(schema: &serde_json::Value) -> Vec<&str> {
        let listed = ["enum", "const"]
            .iter()
            .flat_map(|key| schema[key].as_array().map_or(std::slice::from_ref(&schema[key]), |all| all));
        let nested = ["anyOf", "oneOf"]
            .iter()
            .filter_map(|key| schema[key].as_array())
            .flatten()
            .chain(schema.get("items"));
        listed.filter_map(|word| word.as_str()).chain(nested.flat_map(choices)).collect()
    }
    let (whole, mut tried) = (schema(), 0);
    for path in schema::keys() {
        let (table, key) = path.split_once('.').unwrap_or(("", &path));
        let parent = if table.is_empty() { &whole } else { &whole["properties"][table] };
        let property = &parent.get("items").unwrap_or(parent)["properties"][key];
        for word in choices(property) {
            let word = toml::Value::from(word.to_uppercase());
            let value = if property.get("items").is_some() { vec![word].into() } else { word };
            check(table, key, &value).unwrap_or_else(|error| panic!("{path} = {value}: {error}"));
            tried += 1;
        }
    }
    assert!(tried > 50, "{tried}");
    let job = |text: &str| {
        let job = JobFile::parse(&format!("model.base = 'b'\n{text}"), Path::new("j.toml"), &LocalPaths)
            .unwrap()
            .remove(0);
        // The inputs keep the user's spelling.
        JobFile { inputs: Default::default(), ..job }
    };
    assert_eq!(
        job("cluster.workers = 'Auto'\ndata = [{images = 'd', mask = 'ALPHA', templates = 'Style'}]"),
        job("cluster.workers = 'auto'\ndata = [{images = 'd', mask = 'alpha', templates = 'style'}]")
    );
}

#[test]
fn a_file_in_a_code_page_is_refused_with_the_line() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("job.toml");
    std::fs::write(&path, b"model.base = 'b'\r\n[[data]]\r\nimages = 'caf\xe9'\r\n").unwrap();
    let error = JobFile::read(&path, &[]).unwrap_err().to_string();
    assert!(error.contains("job.toml:3: it is not UTF-8"), "{error}");
}
