//! The ways of naming a model or a file on the hub.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

const EXTENSIONS: [&str; 6] = [".safetensors", ".gguf", ".ckpt", ".bin", ".pt", ".pth"];
const SITES: [&str; 3] = ["huggingface.co/", "www.huggingface.co/", "hf.co/"];
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

#[derive(Debug, PartialEq)]
pub(crate) struct HubAddress {
    /// `OWNER/MODEL`.
    pub id: String,
    pub revision: Option<String>,
    pub file: Option<String>,
}

fn is_name(part: &str) -> bool {
    part.starts_with(|c: char| c.is_ascii_alphanumeric())
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// Whether a path stays within its repository, on the hub and in the cache.
fn is_file_path(path: &str) -> bool {
    path.split('/').all(|part| {
        !["", ".", ".."].contains(&part) && !part.contains(|c: char| c.is_control() || "\\:".contains(c))
    })
}

pub(super) fn is_hex(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_hexdigit())
}

pub(super) fn encode(path: &str) -> String {
    utf8_percent_encode(path, RESERVED).to_string()
}

/// Splits `OWNER/MODEL/resolve/COMMIT/FILE` into the id, the commit and the file.
pub(super) fn parse_file_path(hub_path: &str) -> Option<(String, &str, &str)> {
    let [owner, model, "resolve", commit, file] = Vec::from_iter(hub_path.splitn(5, '/'))[..] else {
        return None;
    };
    (is_name(owner) && is_name(model) && is_hex(commit) && is_file_path(file))
        .then(|| (format!("{owner}/{model}"), commit, file))
}

impl HubAddress {
    /// Parses `owner/model`, optionally followed by the path of a weight file in that repository.
    pub fn from_id(text: &str) -> Option<Self> {
        let is_weights = EXTENSIONS.iter().any(|extension| text.ends_with(extension));
        let (owner, model, file) = match Vec::from_iter(text.splitn(3, '/'))[..] {
            [owner, model] if !is_weights => (owner, model, None),
            [owner, model, file] if is_weights && is_file_path(file) => (owner, model, Some(file.into())),
            _ => return None,
        };
        (is_name(owner) && is_name(model)).then(|| Self {
            id: format!("{owner}/{model}"),
            revision: None,
            file,
        })
    }

    /// Parses the address of a model's page, of a file's page, or of its download.
    pub fn from_url(text: &str) -> Option<Self> {
        let text = text.trim_start_matches("https://").trim_start_matches("http://");
        let path = SITES.iter().find_map(|site| text.strip_prefix(site))?.split(['?', '#']).next()?;
        let decode = |text| percent_decode_str(text).decode_utf8().ok().map(String::from);
        let (id, revision) = match Vec::from_iter(path.trim_end_matches('/').splitn(5, '/'))[..] {
            [owner, model] => (format!("{owner}/{model}"), None),
            [owner, model, "tree", revision] => (format!("{owner}/{model}"), decode(revision)),
            [owner, model, "blob" | "resolve", revision, file] => {
                (format!("{owner}/{model}/{}", decode(file)?), decode(revision))
            }
            _ => return None,
        };
        Some(Self { revision, ..Self::from_id(&id)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_and_pasted_urls_are_read_and_paths_are_not() {
        let address = |revision: Option<&str>, file: Option<&str>| {
            Some(HubAddress {
                id: "owner/sd-v1.5".into(),
                revision: revision.map(Into::into),
                file: file.map(Into::into),
            })
        };
        let (file, page) = ("fp16/a+b (v2).safetensors", "https://huggingface.co/owner/sd-v1.5");
        assert_eq!(HubAddress::from_id("owner/sd-v1.5"), address(None, None));
        assert_eq!(HubAddress::from_id(&format!("owner/sd-v1.5/{file}")), address(None, Some(file)));
        assert_eq!(HubAddress::from_url(&format!("{page}/")), address(None, None));
        assert_eq!(
            HubAddress::from_url(&format!("{page}/tree/refs%2Fpr%2F1")),
            address(Some("refs/pr/1"), None)
        );
        let download = format!("{page}/resolve/main/{}?download=true", encode(file));
        assert_eq!(HubAddress::from_url(&download), address(Some("main"), Some(file)));
        for path in [
            "sd15",
            "../sd15",
            "/models/sd15",
            "~/sd15",
            "a/b/c",
            "my models/sd",
            "a/b.safetensors",
            "a/b/../c.ckpt",
        ] {
            assert_eq!(HubAddress::from_id(path), None, "{path}");
        }
        assert!(
            parse_file_path("a/b/resolve/c0ffee/x y.ckpt").is_some()
                && parse_file_path("a/b/resolve/c0/../../x").is_none()
        );
    }
}
