//! File names that Windows does not allow.
//!
//! Where such a name comes from a zip or an upload, each offending character is stored as U+F000 plus its code, as WSL and
//! Cygwin do. So a dataset has the same names on both systems.

use crate::System;

const OFFSET: u32 = 0xF000;

/// Whether Windows takes this name for a device, whatever its extension.
fn is_reserved(name: &str) -> bool {
    let stem = name.split('.').next().unwrap_or_default().trim_end().to_ascii_uppercase();
    let number = stem.strip_prefix("COM").or(stem.strip_prefix("LPT"));
    ["CON", "PRN", "AUX", "NUL", "CONIN$", "CONOUT$"].contains(&&*stem)
        || number.is_some_and(|number| number.chars().count() == 1 && "123456789¹²³".contains(number))
}

impl System {
    /// The name under which each part of a path, joined by `/`, can be stored.
    pub fn encode_path(self, path: &str) -> String {
        let encode = |name: &str| -> String {
            // Windows drops dots and spaces from the end of a name.
            let is_forbidden = |at: usize, letter: char| {
                letter < ' '
                    || r#"\:*?"<>|"#.contains(letter)
                    || at + 1 == name.len() && ". ".contains(letter) && ![".", ".."].contains(&name)
                    || at == 0 && is_reserved(name)
            };
            let shift = |(at, letter)| {
                char::from_u32(OFFSET + letter as u32).filter(|_| is_forbidden(at, letter)).unwrap_or(letter)
            };
            name.char_indices().map(shift).collect()
        };
        if self == Self::Windows {
            Vec::from_iter(path.split('/').map(encode)).join("/")
        } else {
            path.into()
        }
    }

    pub fn decode_name(self, name: &str) -> String {
        let shift = |letter: char| match (letter as u32).checked_sub(OFFSET) {
            Some(code @ 1..0x80) if self == Self::Windows && code != u32::from(b'/') => {
                char::from(code as u8)
            }
            _ => letter,
        };
        name.chars().map(shift).collect()
    }

    pub fn allows_path(self, path: &str) -> bool {
        self.encode_path(path) == path
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_windows_forbids_is_stored_under_another_name_and_read_back() {
        for name in [
            "aux.png",
            "NUL",
            "com1.tar.gz",
            "Con .txt",
            "LPT²",
            "what?.png",
            "a \"b\" *",
            "dog.",
            "dog ",
            "a\tb",
        ] {
            let stored = System::Windows.encode_path(name);
            assert!(stored != name && System::Windows.allows_path(&stored), "{name}");
            assert_eq!(System::Windows.decode_name(&stored), name);
            assert!(System::Linux.allows_path(name));
        }
        for path in ["auxiliary.png", "com10", "a.con", "./Zoë/犬 1.png", "../a"] {
            assert!(System::Windows.allows_path(path), "{path}");
        }
        assert!(!System::Windows.allows_path("out/aux/a.png"));
    }
}
