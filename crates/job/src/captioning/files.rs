//! Finds the images of a folder that need a caption, and writes their caption files.

use std::collections::{HashMap, HashSet};
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use coord_blobs::{Digest, write_atomically};

use crate::DataSource;
use crate::dataset::{self, CaptionOrigin, DatasetError, Overlay, Progress, ScannedImage};

/// Lists the images whose captions an unfinished run has replaced. Datasets ignore names that start with a dot.
const JOURNAL: &str = ".coord-captions";

pub struct CaptionFolder {
    pub pending: Vec<Pending>,
    /// The number of images that keep their captions.
    pub kept: usize,
    pub warnings: Vec<String>,
    /// The journal of a run that replaces captions, and the hash of that run's options.
    journal: Option<(PathBuf, Digest)>,
}

pub struct Pending {
    pub image: PathBuf,
    name: String,
    target: PathBuf,
    replaced: Vec<PathBuf>,
}

impl CaptionFolder {
    /// With `overwrite`, which describes the run's options, images that have a caption file are pending too. Those that
    /// an interrupted run with the same options has done are not.
    pub fn read(folder: &Path, overwrite: Option<&str>, progress: Progress) -> Result<Self, DatasetError> {
        // The prompt keeps an image without a caption from being a problem.
        let source = DataSource::plain(folder.into(), Some(String::new()));
        let scan = dataset::survey(&source, &[], &Overlay::default(), progress)?;
        if scan.images.is_empty() && scan.problems.is_empty() {
            return Err(DatasetError::Empty(folder.into()));
        }
        let journal = overwrite.map(|options| (folder.join(JOURNAL), Digest::of(options)));
        let journal_text = journal.iter().flat_map(|(path, _)| fs::read_to_string(path)).collect::<String>();
        let done: HashSet<_> = journal_text.lines().collect();
        let stem = |image: &ScannedImage| image.path.with_extension("").to_string_lossy().to_lowercase();
        let mut with_stem = HashMap::<_, u32>::new();
        scan.images.iter().for_each(|image| *with_stem.entry(stem(image)).or_default() += 1);

        let mut warnings = Vec::from_iter(scan.problems.iter().map(|problem| problem.text.clone()));
        let (mut pending, mut in_metadata) = (Vec::new(), 0);
        for image in &scan.images {
            let is_wanted = match &journal {
                Some((_, options)) => !done.contains(entry(options, &image.name).as_str()),
                None => image.origin == CaptionOrigin::Fallback,
            };
            match image.caption_files.clone().filter(|_| is_wanted) {
                None => in_metadata += usize::from(is_wanted),
                Some(mut replaced) => {
                    // a.jpg and a.png would otherwise share a.txt.
                    let is_shared = with_stem[&stem(image)] > 1;
                    let path = &image.path;
                    let target =
                        if is_shared { path.with_added_extension("txt") } else { path.with_extension("txt") };
                    replaced.retain(|file| !is_shared || file.file_stem() == path.file_name());
                    pending.push(Pending { image: path.clone(), name: image.name.clone(), target, replaced });
                }
            }
        }
        if in_metadata > 0 {
            warnings.push(format!(
                "{in_metadata} of the images are left as they are, since their rows of the metadata would override a caption file"
            ));
        }
        Ok(Self { kept: scan.images.len() - pending.len(), pending, warnings, journal })
    }

    /// An earlier caption file is kept, with `.bak` after its name.
    pub fn write(&self, pending: &Pending, caption: &str) -> io::Result<()> {
        // Someone may have written this caption while the model worked on others.
        let is_new = pending.target.exists() && !pending.replaced.contains(&pending.target);
        if is_new && self.journal.is_none() {
            return Ok(());
        }
        let earlier = pending.replaced.iter().chain(is_new.then_some(&pending.target));
        for file in earlier.filter(|file| file.exists()) {
            let numbered = (2..).map(|number| format!("{number}.bak"));
            let mut backups =
                ["bak".to_owned()].into_iter().chain(numbered).map(|end| file.with_added_extension(end));
            fs::rename(file, backups.find(|backup| !backup.exists()).unwrap_or_default())?;
        }
        write_atomically(&pending.target, format!("{caption}\n").as_bytes()).map_err(io::Error::other)?;
        self.journal.iter().try_for_each(|(path, options)| {
            writeln!(
                OpenOptions::new().append(true).create(true).open(path)?,
                "{}",
                entry(options, &pending.name)
            )
        })
    }

    /// Call this when every pending image has its caption.
    pub fn finish(self) {
        self.journal.into_iter().for_each(|(path, _)| drop(fs::remove_file(path)));
    }
}

fn entry(options: &Digest, image_name: &str) -> String {
    let within_folder = image_name.split_once('/').map_or(image_name, |(_, rest)| rest);
    Digest::of(format!("{options} {within_folder}")).to_string()
}
