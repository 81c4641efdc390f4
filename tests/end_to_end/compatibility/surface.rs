//! Commands, flags, job.toml, JSON and `coord.v1`. Each is reduced to a set of facts, which may only grow.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use serde_json::Value;

use super::{RELEASES, released_report, start_cluster, steps, unpack};
use crate::support::repository;

type Facts = BTreeSet<String>;

#[track_caller]
fn assert_kept(subject: &str, released: &Facts, current: &Facts) {
    assert!(!released.is_empty(), "{subject}");
    assert_eq!(Vec::from_iter(released.difference(current)), [""; 0], "these are gone from {subject}");
}

/// Each flag with whether it takes a value, each value that is listed, and the number of arguments.
fn flags(help: &str) -> Facts {
    let mut facts = Facts::new();
    for line in help.lines().map(str::trim_start).filter(|line| line.starts_with('-')) {
        let spellings = line.split("  ").next().unwrap();
        let value = if spellings.contains('<') { " VALUE" } else { "" };
        let names = spellings.split([' ', ',']).filter(|word| word.starts_with('-'));
        facts.extend(names.map(|name| format!("{name}{value}")));
    }
    for list in help.split("[possible values: ").skip(1) {
        facts.extend(list.split(']').next().unwrap().split(',').map(|value| value.trim().to_owned()));
    }
    let usage = help.lines().find(|line| line.starts_with("Usage:")).unwrap();
    facts.insert(format!("{} required arguments", usage.matches('<').count()));
    facts
}

#[test]
fn every_released_command_and_flag_exists() {
    for (dir, record) in RELEASES.map(unpack) {
        for (command, released) in record["help"].as_object().unwrap() {
            let current = dir.coord(&format!("{command} --help")).succeeded().stdout;
            assert_kept(command, &flags(released.as_str().unwrap()), &flags(&current));
        }
    }
}

/// Each key of a JSON Schema, with its types and its listed values.
fn schema_facts(schema: &Value, path: &str) -> Facts {
    let each = |keyword: &str| match &schema[keyword] {
        Value::Array(values) => values.clone(),
        Value::Null => Vec::new(),
        value => vec![value.clone()],
    };
    let leaves = [each("type"), each("enum"), each("const")].concat();
    let mut facts: Facts = leaves.iter().map(|leaf| format!("{path}: {leaf}")).collect();
    for inner in [each("anyOf"), each("oneOf"), each("items")].concat() {
        facts.extend(schema_facts(&inner, path));
    }
    for (key, inner) in schema["properties"].as_object().into_iter().flatten() {
        facts.insert(format!("{path}.{key}"));
        facts.extend(schema_facts(inner, &format!("{path}.{key}")));
    }
    facts
}

#[test]
fn every_released_job_toml_key_and_value_exists() {
    for (dir, record) in RELEASES.map(unpack) {
        let released = schema_facts(&record["schema"], "");
        assert!(released.contains(".train.optimizer: \"lion\""));
        assert_kept("job.toml", &released, &schema_facts(&dir.coord("schema").json(), ""));
    }
}

/// Each key, and the type of each value that is not null.
fn json_facts(value: &Value, path: &str) -> Facts {
    let typed = |name| [format!("{path}: {name}")].into();
    let mut facts: Facts = match value {
        Value::Null => Facts::new(),
        Value::Bool(_) => typed("boolean"),
        Value::Number(_) => typed("number"),
        Value::String(_) => typed("string"),
        Value::Array(items) => items.iter().flat_map(|item| json_facts(item, &format!("{path}[]"))).collect(),
        Value::Object(fields) => {
            fields.iter().flat_map(|(key, field)| json_facts(field, &format!("{path}.{key}"))).collect()
        }
    };
    facts.insert(path.into());
    facts
}

#[test]
fn every_released_json_key_exists_with_its_type() {
    for (dir, record) in RELEASES.map(unpack) {
        let (cluster, _agent) = start_cluster(dir);
        let dir = &cluster.dir;
        cluster.coord(&format!("resume adamw --steps {}", steps(dir, &record, "adamw")[1])).succeeded();
        cluster.fetch_when_done("adamw");
        let [released, current] =
            [released_report(dir, "adamw"), dir.report("adamw")].map(|report| json_facts(&report, ""));
        assert_kept("report.json", &released, &current);

        for (command, released) in record["json"].as_object().unwrap() {
            let line = format!("{command} --json");
            let finished = if line.starts_with("doctor") { dir.coord(&line) } else { cluster.coord(&line) };
            let printed = finished.succeeded().stdout;
            let first = serde_json::Deserializer::from_str(&printed).into_iter().next().unwrap().unwrap();
            assert_kept(command, &json_facts(released, ""), &json_facts(&first, ""));
        }
    }
}

/// Each call, field and enum value, with all that decides its encoding.
fn proto_facts(folder: &Path) -> Facts {
    let sources = fs::read_dir(folder.join("coord/v1")).unwrap().map(|entry| entry.unwrap().path());
    let mut compiler = protox::Compiler::new([folder]).unwrap();
    let (pool, mut facts) = (compiler.open_files(sources).unwrap().descriptor_pool(), Facts::new());
    for method in pool.services().flat_map(|service| Vec::from_iter(service.methods())) {
        let [input, output] = [method.input(), method.output()].map(|message| message.full_name().to_owned());
        let streams = [method.is_client_streaming(), method.is_server_streaming()];
        facts.insert(format!("{}({input}) -> {output} {streams:?}", method.full_name()));
    }
    for field in pool.all_messages().flat_map(|message| Vec::from_iter(message.fields())) {
        let encoding = (field.number(), field.cardinality(), field.supports_presence(), field.kind());
        facts.insert(format!("{} {encoding:?}", field.full_name()));
    }
    for value in pool.all_enums().flat_map(|kind| Vec::from_iter(kind.values())) {
        facts.insert(format!("{} = {}", value.full_name(), value.number()));
    }
    facts
}

#[test]
fn every_released_call_and_field_of_coord_v1_exists() {
    for (dir, _) in RELEASES.map(unpack) {
        assert_kept("coord.v1", &proto_facts(&dir.path("proto")), &proto_facts(&repository("proto")));
    }
}
