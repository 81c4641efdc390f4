//! Resolves the paths that a job.toml names.

use std::io;
use std::path::{Component, Path, PathBuf};

pub(super) const KEYS: [&str; 11] = [
    "base",
    "text_encoder",
    "tokenizer",
    "assistant",
    "vae",
    "start",
    "images",
    "mask",
    "metadata",
    "templates",
    "file",
];

/// Maps each path in a job.toml to a path on this machine, or refuses it.
///
/// Every path that a job names passes through here before anything opens it, so a server can confine an
/// uploaded job to its upload folder.
pub trait PathResolver {
    /// Resolves `written`, which a job.toml in `folder` names.
    ///
    /// The result grants access to everything under it, including the targets of symbolic links. It need not
    /// exist: a hub id also arrives here, and counts as one only if no such path exists.
    fn resolve(&self, folder: &Path, written: &Path) -> io::Result<PathBuf>;

    /// The path that the job's stored settings have in place of `written`, if any.
    fn recorded(&self, _folder: &Path, _written: &Path) -> Option<PathBuf> {
        None
    }
}

/// Allows any path, for a user's own job.toml. It expands `~` and translates Windows paths.
pub struct LocalPaths;

impl PathResolver for LocalPaths {
    fn resolve(&self, folder: &Path, written: &Path) -> io::Result<PathBuf> {
        Ok(resolve_local(folder, written))
    }

    /// An absolute path is still right in the results folder.
    fn recorded(&self, folder: &Path, written: &Path) -> Option<PathBuf> {
        std::path::absolute(resolve_local(folder, written)).ok().filter(|path| path.exists())
    }
}

/// Allows only paths within the job.toml's folder, which must hold no symbolic link.
pub struct ConfinedPaths;

impl PathResolver for ConfinedPaths {
    fn resolve(&self, folder: &Path, written: &Path) -> io::Result<PathBuf> {
        if written.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            Ok(folder.join(written))
        } else {
            Err(io::Error::other("only uploaded files and folders can be named here"))
        }
    }

    /// As it is written, `.` would mean the results folder, and a job from there would train on the samples.
    fn recorded(&self, folder: &Path, written: &Path) -> Option<PathBuf> {
        folder.join(written).exists().then(|| Path::new("uploaded").join(written).components().collect())
    }
}

pub(crate) fn resolve_local(folder: &Path, path: &Path) -> PathBuf {
    let locate = |path: &Path| match (path.strip_prefix("~"), dirs::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => folder.join(path),
    };
    let as_written = locate(path);
    match path.to_str() {
        Some(text) if !as_written.exists() && coord_platform::IS_UNIX => {
            locate(Path::new(&from_windows(text.trim())))
        }
        _ => as_written,
    }
}

/// Translates a Windows path, with its drive where WSL mounts it.
fn from_windows(path: &str) -> String {
    let path = path.replace('\\', "/");
    match path.as_bytes() {
        [drive, b':', b'/', ..] if drive.is_ascii_alphabetic() => {
            format!("/mnt/{}{}", char::from(drive.to_ascii_lowercase()), &path[2..])
        }
        _ => path,
    }
}

/// The line of a path such as "photos\new", in which TOML reads the backslash as an escape.
pub(super) fn escaped_by_accident(text: &str) -> Option<usize> {
    let mut lines = text.lines();
    lines
        .position(|line| line.contains('\\') && line.parse().is_ok_and(|table| has_control_in_path(&table)))
        .map(|index| index + 1)
}

pub(super) fn has_control_in_path(table: &toml::Table) -> bool {
    fn has_control(key: &str, value: &toml::Value) -> bool {
        match value {
            toml::Value::String(path) => KEYS.contains(&key) && path.contains(char::is_control),
            // A list of `templates` holds lines, not paths.
            toml::Value::Array(items) => {
                key != "templates" && items.iter().any(|item| has_control(key, item))
            }
            other => other.as_table().is_some_and(has_control_in_path),
        }
    }
    table.iter().any(|(key, value)| has_control(key, value))
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_windows_path_leads_where_wsl_has_it() {
        let resolved = |path: &str| resolve_local(Path::new("jobs"), Path::new(path));
        assert_eq!(resolved(r"C:\Users\Zoë\my dog"), Path::new("/mnt/c/Users/Zoë/my dog"));
        assert_eq!(resolved(r" photos\dog"), Path::new("jobs/photos/dog"));
        assert_eq!(resolved(r"~\dog"), dirs::home_dir().unwrap().join("dog"));
    }
}
