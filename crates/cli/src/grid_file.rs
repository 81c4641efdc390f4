//! Writes a grid of samples into a results folder.

use std::fs;
use std::path::Path;

use coord_blobs::write_atomically;
use coord_job::grid::{self, ColumnGroup, Row};

use crate::failure::Outcome;
use crate::terminal::print_status;

/// It is `grid.png`, or `grid-2.png` and so on if that is another grid.
pub fn write(folder: &Path, groups: &[ColumnGroup], rows: &[Row]) -> Outcome {
    let Some(png) = grid::png(groups, rows) else { return Ok(()) };
    let names = ["grid.png".to_owned()].into_iter().chain((2..).map(|number| format!("grid-{number}.png")));
    let is_free =
        |path: &std::path::PathBuf| !path.exists() || fs::read(path).is_ok_and(|there| there == png);
    let path = names.map(|name| folder.join(name)).find(is_free).unwrap_or_default();
    write_atomically(&path, &png)?;
    print_status(format_args!("wrote the grid {}", path.display()));
    Ok(())
}
