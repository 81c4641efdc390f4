//! Lays out sample images in one labelled grid.

use std::path::PathBuf;

use image::{Rgb, RgbImage, imageops};
use unifont::Glyph;

use crate::images;

/// A cell's longer side stays within these, in pixels, and the grid's within about `MAX_GRID`.
const CELL_SIDES: (u32, u32) = (128, 768);
const MAX_GRID: u32 = 8192;
const GAP: u32 = 8;
/// The height of a line of GNU Unifont, which has every script, with its spacing.
const LINE: u32 = 18;
const MAX_LINES: usize = 5;
const ROW_LABEL_WIDTH: u32 = 208;

/// A heading above one or more columns, each of which may have a heading of its own.
pub struct ColumnGroup {
    pub heading: String,
    pub columns: Vec<String>,
}

pub struct Row {
    pub label: String,
    /// An image file for each column. One that cannot be read leaves its cell empty.
    pub cells: Vec<PathBuf>,
}

/// A PNG, or `None` if no cell has an image.
pub fn png(groups: &[ColumnGroup], rows: &[Row]) -> Option<Vec<u8>> {
    let columns = groups.iter().map(|group| group.columns.len() as u32).sum::<u32>();
    let side = (MAX_GRID / columns.max(rows.len() as u32).max(1)).clamp(CELL_SIDES.0, CELL_SIDES.1);
    let read = |path: &PathBuf| {
        let image =
            images::shrink(images::decode(&std::fs::read(path).ok()?).ok()?.over_white(), side).ok()?;
        let zoom = CELL_SIDES.0.div_ceil(image.width().max(image.height()));
        Some(RgbImage::from_fn(image.width() * zoom, image.height() * zoom, |x, y| {
            image[(x / zoom, y / zoom)]
        }))
    };
    let cells = Vec::from_iter(rows.iter().map(|row| Vec::from_iter(row.cells.iter().map(read))));
    let largest = |length: fn(&RgbImage) -> u32| cells.iter().flatten().flatten().map(length).max();
    let (width, height) = (largest(RgbImage::width)?, largest(RgbImage::height)?);
    let scale = if width.min(height) >= 400 { 2 } else { 1 };

    let span = |group: &ColumnGroup| group.columns.len() as u32 * (width + GAP);
    let headings = Vec::from_iter(
        groups.iter().map(|group| wrap(&group.heading, span(group).saturating_sub(GAP) / scale)),
    );
    let has_second_row = groups.iter().flat_map(|group| &group.columns).any(|heading| !heading.is_empty());
    let second_row = GAP + headings.iter().map(Vec::len).max()? as u32 * LINE * scale;
    let (left, top) =
        (ROW_LABEL_WIDTH * scale + 2 * GAP, second_row + u32::from(has_second_row) * LINE * scale + GAP);
    let mut grid = RgbImage::from_pixel(
        left + columns * (width + GAP),
        top + rows.len() as u32 * (height + GAP),
        Rgb([255; 3]),
    );

    let mut x = left;
    for (group, heading) in groups.iter().zip(&headings) {
        draw(&mut grid, heading, (x, GAP), scale);
        for column in &group.columns {
            draw(&mut grid, &wrap(column, width / scale)[..1], (x, second_row), scale);
            x += width + GAP;
        }
    }
    for ((row, cells), y) in rows.iter().zip(&cells).zip((top..).step_by((height + GAP) as usize)) {
        draw(&mut grid, &wrap(&row.label, ROW_LABEL_WIDTH), (GAP, y), scale);
        for (cell, x) in cells.iter().zip((left..).step_by((width + GAP) as usize)) {
            cell.iter().for_each(|image| imageops::replace(&mut grid, image, x.into(), y.into()));
        }
    }
    crate::parameters::png(&grid, None).ok()
}

fn glyph(letter: char) -> Option<&'static Glyph> {
    unifont::get_glyph(letter).or_else(|| unifont::get_glyph(char::REPLACEMENT_CHARACTER))
}

fn width_of(text: &str) -> u32 {
    text.chars().filter_map(glyph).map(|glyph| glyph.get_width() as u32).sum()
}

/// Breaks `text` into at least one line of at most `width` pixels, after spaces and hyphens where it can.
fn wrap(text: &str, width: u32) -> Vec<String> {
    let mut lines = Vec::new();
    for paragraph in text.split('\n') {
        let mut line = String::new();
        for word in paragraph.split_inclusive([' ', '-']) {
            if !line.is_empty() && width_of(&line) + width_of(word.trim_end()) > width {
                lines.push(std::mem::take(&mut line));
            }
            for letter in word.chars().filter(|letter| !letter.is_control()) {
                if letter != ' ' && !line.is_empty() && width_of(&format!("{line}{letter}")) > width {
                    lines.push(std::mem::take(&mut line));
                }
                line.push(letter);
            }
        }
        lines.push(line);
    }
    if lines.len() > MAX_LINES {
        lines.truncate(MAX_LINES);
        lines[MAX_LINES - 1].pop();
        lines[MAX_LINES - 1].push('…');
    }
    lines
}

fn draw(grid: &mut RgbImage, lines: &[String], (left, top): (u32, u32), scale: u32) {
    for (line, top) in lines.iter().zip((top..).step_by((LINE * scale) as usize)) {
        let mut left = left;
        for glyph in line.chars().filter_map(glyph) {
            let width = glyph.get_width() as u32 * scale;
            for (x, y) in (0..width).flat_map(|x| (0..16 * scale).map(move |y| (x, y))) {
                if glyph.get_pixel((x / scale) as usize, (y / scale) as usize) {
                    grid.get_pixel_mut_checked(left + x, top + y)
                        .into_iter()
                        .for_each(|pixel| *pixel = Rgb([0; 3]));
                }
            }
            left += width;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_breaks_between_words_and_within_those_that_are_too_long() {
        assert_eq!(wrap("a red dog\nrank-16-x", 48), ["a red ", "dog", "rank-", "16-x"]);
        assert_eq!(wrap("赤い犬の写真", 48), ["赤い犬", "の写真"]);
        assert_eq!(wrap(&"x".repeat(99), 24).last().unwrap(), "xx…");
        assert_eq!(wrap("", 24), [""]);
    }
}
