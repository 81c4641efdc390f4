//! Turns the TOML reader's errors into a cause and a remedy.

pub(super) const BACKSLASH: &str = "In double quotes a backslash starts an escape: write a Windows path in single quotes, or with forward slashes";
/// The endings of serde's type errors, each with its remedy.
const TYPES: [(&str, &str); 5] = [
    ("expected a boolean", "use true or false, without quotes"),
    ("expected a string", "use text in quotes"),
    ("expected path string", "use one path, in quotes"),
    ("expected a sequence", "use a list in square brackets, such as [\"a\", \"b\"]"),
    ("expected an array of length 2", "use two numbers in square brackets, such as [0, 1000]"),
];
const KOHYA_KEYS: [&str; 9] = [
    "pretrained_model",
    "network_",
    "train_data_dir",
    "max_train_",
    "datasets",
    "_arguments",
    "discrete_flow",
    "clip_l",
    "t5xxl",
];
/// kohya's names that resemble none of coord's.
const KOHYA_NAMES: [(&str, &str); 5] = [
    ("algo", "`kind` under [lora]"),
    ("dora_wd", "`dora` under [lora]"),
    ("scale_weight_norms", "`max_norm` under [lora]"),
    ("enable_wildcard", "`wildcards` under [[data]]"),
    ("optimizer_args", "the table [optimizer]"),
];

/// How lines begin that are right in another trainer, without their spaces and quotes, and what to write here.
const HABITS: [(&str, &str); 5] = [
    ("[lora.layers]", "write [[lora.layers]] with double brackets, once for each group of layers"),
    ("kind=dora", "DoRA works with every kind; write dora = true"),
    ("factor=-1", "leave `factor` out for the default"),
    ("rank=1000", "use a rank up to 1024; for a LoKr of whole matrices, write full_matrix = true"),
    ("ema=", "use a decay below 1, such as 0.999"),
];

/// The line of an error, and what to tell the user.
pub(crate) fn explain(text: &str, error: &toml::de::Error) -> (Option<usize>, String) {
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
    let bare = source.to_lowercase().replace([' ', '\t', '"', '\''], "");
    let is_bad_value =
        ["use ", "invalid type", "unknown variant"].iter().any(|start| message.starts_with(start));
    if let Some((_, remedy)) = HABITS.iter().find(|(start, _)| is_bad_value && bare.starts_with(start)) {
        return (*remedy).into();
    }
    if let Some((_, remedy)) =
        TYPES.iter().find(|(ending, _)| message.ends_with(ending)).filter(|_| source != "[data]")
    {
        return (*remedy).into();
    }
    let unknown = quoted.split_first().filter(|_| message.starts_with("unknown field"));
    if let Some((key, known)) = unknown
        && let Some(place) = place_of(key, known)
    {
        let plural = known.iter().find(|own| own.strip_suffix('s') == Some(key));
        let guess = plural.map(|own| format!("did you mean `{own}`? Otherwise ")).unwrap_or_default();
        return format!("unknown key `{key}`; {guess}{place}");
    }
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
        _ if message.contains("expected struct") => {
            "this is a table; write its name in square brackets ([[data]] in double ones), with its keys below".into()
        }
        _ if source.starts_with("```") => "remove the ``` lines around the text".into(),
        _ if source.contains('\r') => {
            "its lines end in a bare CR; save it with Unix or Windows line ends".into()
        }
        _ if source.contains(['\u{a0}', '“', '”', '‘', '’']) => {
            format!(
                "{message}. The line has curly quotes or a no-break space, as pasted text often does; retype it"
            )
        }
        _ if source.contains('\\') && source.contains('"') => format!("{message}. {BACKSLASH}"),
        _ => message.to_owned(),
    }
}

/// Says where a key belongs that is valid in another table, or in another trainer.
fn place_of(key: &str, known: &[&str]) -> Option<String> {
    let header = |table: &str| match table {
        "data" | "lora.layers" => format!("[[{table}]]"),
        _ => format!("[{table}]"),
    };
    let mut keys = super::schema::keys();
    keys.sort_by_key(|path| path.matches('.').count());
    let tables: Vec<_> =
        keys.iter().filter_map(|path| path.strip_suffix(key)?.strip_suffix('.')).map(header).collect();
    if key == "learning_rate" && known.contains(&"match") {
        Some("`rate` multiplies the learning rate of these layers".into())
    } else if ["name", "type", "kind"].contains(&key) && known.contains(&"betas") {
        Some("name the optimizer as `optimizer` under [train]".into())
    } else if !tables.is_empty() {
        Some(format!("it belongs under {}", tables.join(" or ")))
    } else if let Some((_, own)) = KOHYA_NAMES.iter().find(|(theirs, _)| *theirs == key) {
        Some(format!("in coord it is {own}"))
    } else if ["name", "method"].contains(&key) && !known.contains(&key) {
        Some("it belongs at the top, before the first table".into())
    } else if ["fp8", "quantiz", "quantis"].iter().any(|part| key.contains(part)) {
        Some("to quantise the base model, set frozen_weights = \"fp8\" under [train]".into())
    } else if ["_to_swap", "checkpointing", "offload", "low_vram"].iter().any(|part| key.contains(part)) {
        Some("remove it, since coord plans each device's memory itself".into())
    } else {
        let is_kohyas = KOHYA_KEYS.iter().any(|part| key.contains(part));
        is_kohyas.then(|| "it is one of kohya's, whose settings `coord import` turns into a job.toml".into())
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
