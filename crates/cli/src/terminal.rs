//! Prints a command's results to standard output, and everything else to standard error.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, UNIX_EPOCH};

use console::{Alignment, measure_text_width, pad_str, style};
pub use coord_proto::duration;
use coord_proto::printable;

// Write errors are ignored, since a closed pipe, as after `| head`, is no failure.

pub fn print(text: impl Display) {
    let _ = writeln!(io::stdout(), "{}", sanitize(text));
}

pub fn print_status(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

pub fn warning(text: &str) -> String {
    format!("{} {}", style("warning:").for_stderr().yellow().bold(), printable(text))
}

pub fn print_warnings(warnings: &[String]) {
    warnings.iter().for_each(|text| print_status(warning(text)));
}

/// Removes control characters, since names and messages from other machines must not control the terminal.
pub fn sanitize(text: impl Display) -> String {
    text.to_string().lines().map(printable).collect::<Vec<_>>().join("\n")
}

pub fn print_json(value: &serde_json::Value) {
    let _ = io::stdout().write_all(format!("{value:#}\n").as_bytes());
}

pub fn print_table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let rows = rows.into_iter().map(|row| row.map(|cell| printable(&cell)));
    let rows: Vec<_> = [header.map(str::to_owned)].into_iter().chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| measure_text_width(&row[column])).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| pad_str(cell, width, Alignment::Left, None)).collect();
        cells.join("  ").trim_end().to_owned()
    };
    print(rows.iter().map(line).collect::<Vec<_>>().join("\n"));
}

pub fn size(bytes: u64) -> String {
    if bytes == 0 { "-".into() } else { bytesize::ByteSize(bytes).to_string() }
}

/// RFC 3339, which cannot represent times after the year 9999.
pub fn timestamp(unix_seconds: u64) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(unix_seconds.min(253_402_300_799)))
        .to_string()
}

pub fn speed(seconds_per_step: f64) -> String {
    if seconds_per_step >= 1.0 {
        format!("{seconds_per_step:.1} s/step")
    } else {
        format!("{:.1} steps/s", seconds_per_step.recip())
    }
}
