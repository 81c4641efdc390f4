//! `coord import`.

use std::io::Read;
use std::path::{Path, PathBuf};

use coord_job::import::{self, ImportOptions, ImportedJob, Input};
use coord_proto::printable;

use super::init::{path_for_job_file, write_new};
use crate::arguments::Import;
use crate::failure::{Failure, Outcome};
use crate::terminal::{print, print_status};

const MAX_PASTED_BYTES: u64 = 1 << 20;

pub fn import(Import { mut words, base, out }: Import) -> Outcome {
    // clap passes on everything after the first word unparsed, including coord's own options.
    let base = take_option(&mut words, "--base").or(base);
    let out = take_option(&mut words, "--out").map_or(out, PathBuf::from);
    let import_options =
        ImportOptions { base: base.as_deref(), rebase: &|path| path_for_job_file(&out, path) };
    let ImportedJob { job_toml, report } =
        import::import(inputs(words)?, &import_options).map_err(Failure::bad_input)?;
    if out == Path::new("-") {
        print(job_toml);
        return Ok(());
    }
    write_new(&out, &job_toml)?;
    for (title, lines) in report.sections() {
        print_status(format_args!("{title}:"));
        lines.iter().for_each(|line| print_status(format_args!("  {}", printable(line))));
    }
    print_status(format_args!(
        "wrote {0}; `coord plan {0}` shows what it will do",
        super::init::as_argument(&out)
    ));
    Ok(())
}

fn take_option(words: &mut Vec<String>, option: &str) -> Option<String> {
    let at = words.iter().position(|word| word.split('=').next() == Some(option))?;
    let word = words.remove(at);
    word.split_once('=')
        .map(|(_, value)| value.into())
        .or_else(|| (at < words.len()).then(|| words.remove(at)))
}

fn inputs(words: Vec<String>) -> Outcome<Vec<Input>> {
    match &words[..] {
        [only] if only == "-" => {
            let mut pasted = Vec::new();
            std::io::stdin().take(MAX_PASTED_BYTES).read_to_end(&mut pasted)?;
            Ok(vec![Input::Text(pasted)])
        }
        [only] if only.contains(" --") && !Path::new(only).exists() => {
            Ok(vec![Input::Text(only.clone().into())])
        }
        _ if words.iter().any(|word| word.starts_with("--")) => {
            let is_file = |word: &&String| {
                [".toml", ".json", ".yaml", ".yml", ".safetensors"]
                    .iter()
                    .any(|ending| word.ends_with(ending))
                    && !word.starts_with("--")
            };
            let files = words.iter().take_while(is_file).map(|word| Input::File(word.into()));
            Ok(files.chain([Input::Words(words.clone())]).collect())
        }
        _ => Ok(words.into_iter().map(|word| Input::File(word.into())).collect()),
    }
}
