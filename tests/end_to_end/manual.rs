//! Checks the commands, make targets and links in the README and docs/.

use std::fs;
use std::path::PathBuf;

use crate::support::{Daemon, TestDir, repository};

fn pages() -> Vec<(PathBuf, String)> {
    let manual = fs::read_dir(repository("docs")).unwrap().map(|entry| entry.unwrap().path());
    let paths = manual
        .filter(|path| path.extension() == Some("md".as_ref()))
        .chain(["README.md", "CONTRIBUTING.md"].map(repository));
    paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

fn shell_lines(page: &str) -> impl Iterator<Item = &str> {
    let blocks = page.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    blocks.flat_map(str::lines).map(|line| line.split(" # ").next().unwrap().trim())
}

/// Extra options replace the reader's GPU, the hub and the default port.
#[test]
fn the_readmes_commands_train_a_lora_alone_and_on_a_cluster() {
    let (dir, readme) = (TestDir::new(), fs::read_to_string(repository("README.md")).unwrap());
    dir.write("photos/dog/00.png", fs::read(repository("docs/examples/demo/images/00.png")).unwrap());
    let (mut daemons, mut trained) = (Vec::new(), 0);
    for line in shell_lines(&readme).filter_map(|line| line.strip_prefix("coord ")) {
        let with = |more: &str| dir.command(&format!("{line} {more}"));
        let finish = |more: &str| drop(Daemon::start(&mut with(more)).finish().succeeded());
        match line.split(' ').next().unwrap() {
            "setup" => finish("--build cpu"),
            "init" => {
                finish(&format!("--base {}", repository("tests/fixtures/shapes-sd").display()));
                dir.edit("job.toml", "steps = 400", "steps = 3");
            }
            "plan" => finish("--device cpu"),
            "serve" => {
                daemons.push(Daemon::start(&mut with("--listen 127.0.0.1:0")));
                daemons[0].wait_for_stderr("listening on ");
            }
            "agent" => daemons.push(Daemon::agent(&mut with("--device cpu"))),
            verb => {
                finish(if verb == "run" { "--device cpu" } else { "" });
                fs::remove_file(dir.path("out/dog/dog.safetensors")).unwrap();
                trained += 1;
            }
        }
    }
    assert_eq!(trained, 2);
}

#[test]
fn every_make_target_that_is_named_exists() {
    let makefile = fs::read_to_string(repository("Makefile")).unwrap();
    for (path, page) in pages() {
        let inline = page.split("`make ").skip(1);
        for rest in inline.chain(shell_lines(&page).filter_map(|line| line.strip_prefix("make "))) {
            let target = rest.split([' ', '`']).next().unwrap();
            assert!(makefile.contains(&format!("\n{target}:")), "{}: {target}", path.display());
        }
    }
}

#[test]
fn every_source_path_that_is_named_exists() {
    let folders = ["agent/", "coordinator/", "crates/", "deploy/", "docs/", "proto/", "tests/", "trainer/"];
    let mut checked = 0;
    for (path, page) in pages() {
        let words = page.split(|letter: char| letter.is_whitespace() || letter == '`');
        for word in words.filter(|word| folders.iter().any(|folder| word.starts_with(folder))) {
            let before_placeholder = word.split("NAME").next().unwrap().split('*').next().unwrap();
            assert!(repository(before_placeholder).exists(), "{}: {word}", path.display());
            checked += 1;
        }
    }
    assert!(checked > 50);
}

#[test]
fn every_link_leads_to_a_file_and_its_heading() {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|letter: char| !letter.is_alphanumeric() && letter != '-', "")
    };
    for (path, page) in pages() {
        let links = page.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_heading = || {
                let text = fs::read_to_string(&target).unwrap();
                text.lines().any(|line| line.starts_with('#') && anchor(line) == heading)
            };
            assert!(target.exists() && (heading.is_empty() || has_heading()), "{}: {link}", path.display());
        }
    }
}
