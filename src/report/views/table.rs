//! A table of figures with a name after them. A column without data is left out, and the names get
//! the room that is left.

use std::io;

use super::{Page, names};
use crate::report::columns::{DIM, heat};
use crate::report::shorten;

/// A name is worth more than the remark after it, but on a narrow screen both give way.
const MIN_NAME: usize = 24;
const MAX_REMARK: usize = 30;
const GAP: usize = 2;

#[derive(Default)]
pub struct Row {
    pub figures: Vec<String>,
    /// What comes before the name and is never cut, such as a tree's branches.
    pub lead: String,
    pub name: String,
    /// What comes after it and is never cut.
    pub tail: String,
    pub remark: String,
    /// For its colour.
    pub percent: f64,
}

/// `headings` has one for each figure, and then those of the name and the remark. Returns the
/// whole names behind `#1`, `#2` and so on.
pub fn write(page: &mut Page, headings: &[&str], rows: &[Row]) -> io::Result<Vec<String>> {
    let length = |text: &str| text.chars().count();
    let [figure_headings @ .., name_heading, remark_heading] = headings else {
        return Ok(Vec::new());
    };
    let width_of = |(column, heading): (usize, &&str)| {
        let widest =
            rows.iter().filter_map(|row| row.figures.get(column)).map(|cell| length(cell)).max();
        widest.filter(|&widest| widest > 0).map(|widest| widest.max(length(heading)) + GAP)
    };
    let widths: Vec<_> = figure_headings.iter().enumerate().map(width_of).collect();
    let room =
        page.screen.width.saturating_sub(widths.iter().flatten().sum::<usize>() + GAP).max(8);
    let around = |row: &Row| length(&row.lead) + length(&row.tail);
    let widest_name = rows
        .iter()
        .map(|row| around(row) + length(&row.name))
        .chain([length(name_heading)])
        .max()
        .unwrap_or(0);
    let widest_remark =
        rows.iter().map(|row| length(&row.remark)).max().filter(|&widest| widest > 0);
    let claimed = room.saturating_sub(MIN_NAME + GAP).max(room * 2 / 5).min(MAX_REMARK);
    let spare = room.saturating_sub(widest_name + GAP).max(claimed);
    let remark_width =
        widest_remark.map_or(0, |widest| widest.max(length(remark_heading)).min(spare));
    let name_width = widest_name.min(room - if remark_width > 0 { remark_width + GAP } else { 0 });
    let names = rows.iter().map(|row| (row.name.clone(), name_width.saturating_sub(around(row))));
    let names = Vec::from_iter(names);
    let fitted = names::fit(&names);

    let heading = Row {
        figures: figure_headings.iter().map(|&text| text.into()).collect(),
        remark: (*remark_heading).into(),
        ..Row::default()
    };
    let body = rows.iter().zip(fitted.names).map(|(row, name)| (row, name, heat(row.percent)));
    for (row, name, style) in [(&heading, (*name_heading).to_owned(), DIM)].into_iter().chain(body)
    {
        let out = page.out.style(style);
        for (column, width) in
            widths.iter().enumerate().filter_map(|(at, width)| Some((at, (*width)?)))
        {
            out.text(&format!("{:>width$}", row.figures.get(column).map_or("", |cell| cell)));
        }
        let name = format!("{}{name}{}", row.lead, row.tail);
        if name.is_empty() && row.remark.is_empty() {
            out.end()?;
        } else if remark_width == 0 || row.remark.is_empty() {
            out.spaces(GAP).line(&name)?;
        } else {
            out.spaces(GAP)
                .left(&name, name_width + GAP)
                .style(DIM)
                .line(&shorten_place(&row.remark, remark_width))?;
        }
    }
    Ok(fitted.numbered.into_iter().map(String::from).collect())
}

/// A file's name gives way to the line or address after it.
fn shorten_place(place: &str, width: usize) -> String {
    // The line itself matters more than where it is inlined.
    let fits = |text: &String| text.chars().count() <= width;
    if let Some(whole) =
        [place.into(), place.replace(" inlined at ", " in ")].into_iter().find(fits)
    {
        return whole;
    }
    let place = place.split_once(" inlined at ").map_or(place, |(line, _)| line);
    let (file, within) = place.split_at(place.rfind(':').or(place.rfind("+0x")).unwrap_or(0));
    match width.saturating_sub(within.chars().count()) {
        room @ 4.. => shorten(file, room) + within,
        _ => shorten(place, width),
    }
}
