//! `coord caption`.

use std::fs;

use anyhow::{Context, anyhow};
use coord_job::captioning::{CaptionFolder, Endpoint, Instructions, Style};
use coord_proto::counted;

use crate::arguments::{Caption, CaptionServer};
use crate::failure::{Failure, Outcome};
use crate::progress::{self, ItemBar};
use crate::terminal::{duration, print_status, print_warnings, warning};

const NO_URL: &str = "name a server that has a vision model with --url. To start one on this machine:

  With Ollama:     ollama pull qwen2.5vl:3b
                   coord caption FOLDER --url http://localhost:11434 --model qwen2.5vl:3b
  With llama.cpp:  llama-server -hf ggml-org/Qwen2.5-VL-3B-Instruct-GGUF
                   coord caption FOLDER --url http://localhost:8080

A hosted OpenAI-compatible API works too, with its key in COORD_CAPTION_KEY. It then sees your images.";
/// When this many images have failed and none has succeeded, the server or the model is the cause.
const MAX_FIRST_FAILURES: usize = 5;

impl CaptionServer {
    pub fn endpoint(self) -> Option<Endpoint> {
        self.caption_url.map(|url| Endpoint::new(url, self.caption_model))
    }
}

pub fn caption(Caption { folder, url, model, tags, trigger, instruction, overwrite }: Caption) -> Outcome {
    let url = url.ok_or_else(|| Failure::bad_input(anyhow!(NO_URL)))?;
    if !folder.is_dir() {
        return Err(Failure::bad_input(anyhow!(
            "{} is not a folder; name the one that the images are in, and unpack a zip first",
            folder.display()
        )));
    }
    let style = if tags { Style::Tags } else { Style::Sentences };
    let instructions = Instructions {
        style,
        trigger: trigger.unwrap_or_default(),
        instruction: instruction.unwrap_or_default(),
    };
    let options = overwrite.then(|| format!("{model:?} {instructions:?}"));
    let files = CaptionFolder::read(&folder, options.as_deref(), &progress::counts("reading images"))
        .map_err(Failure::bad_input)?;
    print_warnings(&files.warnings);
    let (endpoint, total) = (Endpoint::new(url, model), files.pending.len());
    if total > 0 {
        // This fails before a hosted model has charged for an answer.
        let cannot_write = || {
            format!(
                "cannot write captions into {}; copy the images to a folder of your own",
                folder.display()
            )
        };
        tempfile::tempfile_in(&folder).with_context(cannot_write).map_err(Failure::bad_input)?;
        print_status(format_args!("sending {} to {}", counted(total, "image"), endpoint.server()));
    }
    let (bar, mut written, mut failed) = (ItemBar::new(total), 0, 0);
    let stopped = |written| {
        format!("it stopped after {}, and the same command goes on from there", counted(written, "caption"))
    };
    for pending in &files.pending {
        let name = pending.image.strip_prefix(&folder).unwrap_or(&pending.image).display();
        let bytes = fs::read(&pending.image).with_context(|| format!("cannot read {name}"))?;
        let announce = |wait: std::time::Duration| {
            bar.print(format!("the server is busy; trying again in {}", duration(wait.as_secs_f64())))
        };
        match endpoint.caption(&bytes, &instructions, announce) {
            Ok(caption) => {
                files
                    .write(pending, &caption)
                    .with_context(|| format!("cannot write the caption of {name}"))?;
                bar.advance(&format!("{name}: {caption}"));
                written += 1;
            }
            Err(error) if error.concerns_one_image() && (written > 0 || failed + 1 < MAX_FIRST_FAILURES) => {
                bar.advance(&format!("{name}: no caption"));
                bar.print(warning(&format!("{name}: {error}")));
                failed += 1;
            }
            Err(error) if written == 0 => return Err(error.into()),
            Err(error) => return Err(anyhow!(error).context(stopped(written)).into()),
        }
    }
    drop(bar);
    let kept = match files.kept {
        0 => String::new(),
        kept if overwrite => format!(", and left {kept} as they are"),
        kept => format!(", and kept {kept} that exist; --overwrite replaces those"),
    };
    print_status(format_args!("wrote {}{kept}", counted(written, "caption")));
    if failed > 0 {
        return Err(anyhow!(
            "{} got no caption; the same command tries only those again",
            counted(failed, "image")
        )
        .into());
    }
    files.finish();
    Ok(())
}
