//! Turns the TOML reader's errors into a cause and a remedy.

/// The line of an error, and what to tell the user.
pub(super) fn explain(text: &str, error: &toml::de::Error) -> (Option<usize>, String) {
    let before = error.span().and_then(|span| text.get(..span.start));
    let line = before.map(|before| before.matches('\n').count() + 1);
    let source = line.and_then(|line| text.lines().nth(line - 1)).unwrap_or_default().trim();
    let mut problem = reword(error.message().trim(), source);
    if !source.is_empty() {
        let shown: String = source.chars().filter(|c| !c.is_control()).take(160).collect();
        problem += &format!("\n    {shown}");
    }
    (line, problem)
}

pub(super) fn line_of(text: &str, key: &str) -> Option<usize> {
    text.lines().position(|line| line.trim_start().starts_with(key)).map(|index| index + 1)
}

pub(super) fn reword(message: &str, source: &str) -> String {
    let quoted: Vec<_> = message.split('`').skip(1).step_by(2).collect();
    match quoted.split_first() {
        Some((key, known)) if message.starts_with("unknown field") => match nearest(key, known) {
            Some(near) if is_alike(key, near) => format!("unknown key `{key}`; did you mean `{near}`?"),
            Some(near) => {
                format!(
                    "unknown key `{key}`; the nearest is `{near}`, and the keys here are {}",
                    known.join(", ")
                )
            }
            None => format!("unknown key `{key}`"),
        },
        Some((value, known)) if message.starts_with("unknown variant") => {
            format!("\"{value}\" is not supported here; use \"{}\"", known.join("\" or \""))
        }
        Some((key, _)) if message.starts_with("missing field") => format!("this table needs the key `{key}`"),
        _ if source == "[data]" => "write [[data]] with double brackets, once for each folder".into(),
        _ if source.starts_with("```") => "remove the ``` lines around the text".into(),
        _ if source.contains('\r') => {
            "its lines end in a bare CR; save it with Unix or Windows line ends".into()
        }
        _ if source.contains(['\u{a0}', '“', '”', '‘', '’']) => {
            format!(
                "{message}. The line has curly quotes or a no-break space, as pasted text often does; retype it"
            )
        }
        _ if source.contains('\\') && source.contains('"') => format!(
            "{message}. In double quotes a backslash starts an escape: write a Windows path in single \
             quotes, or with forward slashes"
        ),
        _ => message.to_owned(),
    }
}

fn nearest<'a>(key: &str, known: &[&'a str]) -> Option<&'a str> {
    let key = key.to_lowercase();
    known
        .iter()
        .copied()
        .max_by(|a, b| strsim::jaro_winkler(&key, a).total_cmp(&strsim::jaro_winkler(&key, b)))
}

fn is_alike(key: &str, known: &str) -> bool {
    strsim::jaro_winkler(&key.to_lowercase(), known) > 0.8
}
