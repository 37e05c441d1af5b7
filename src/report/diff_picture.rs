//! `soprof diff` as a differential flame graph, and as a page with that and the table.

use std::collections::BTreeMap;
use std::io::{self, Write};

use super::call_paths;
use super::flame_tree::Builder;
use super::flamegraph::{GREY, Look, Picture, XML_HEADER};
use super::{Scale, diff, diff_instructions, diff_latency, how_totals_are_known, markup, title};
use crate::escape::printable;
use crate::model::{
    Diff, FunctionKind, Growth, InstructionsChange, Measured, Profile, TotalChange, noise,
};

const MAX_ROWS: usize = 500;
const STYLE: &str = include_str!("html/diff.css");

/// `sides` are the old and the new runs, narrowed as `diff` is.
pub fn write_svg(diff: &Diff, sides: [&[Profile]; 2], out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "{XML_HEADER}")?;
    out.write_all(&flame_graph(diff, sides)?)
}

pub fn write_page(diff: &Diff, sides: [&[Profile]; 2], out: &mut dyn Write) -> io::Result<()> {
    let mut page = format!(
        "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\"><link rel=\"icon\" href=\"data:,\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">\n\
         <title>{} · soprof diff</title><style>{STYLE}</style>\n<div class=\"picture\">{}</div>\n",
        markup(&title(&sides[1][0])),
        String::from_utf8_lossy(&flame_graph(diff, sides)?)
    );
    let notes =
        diff.notes.iter().filter(|note| !note.minor).map(|note| format!("Note: {}", note.message));
    for sentence in
        diff::totals(diff).into_iter().skip(1).chain([diff::about_runs(diff)]).chain(notes)
    {
        page += &format!("<p>{}</p>\n", markup(&sentence));
    }
    page.extend(diff.instructions.as_ref().map(instructions_table));
    page.extend(diff.latency.iter().map(diff_latency::html_table));
    for lines in diff::small_tables(diff) {
        page += &format!(
            "<pre>{}</pre>\n",
            Vec::from_iter(lines.iter().map(|line| markup(line))).join("\n")
        );
    }
    page += "<table><tr><th>Old self<th>New self<th>Change in self<th>Change in total<th>Calls<th>Change in calls<th>Function\n";
    let (rows, folded) = diff::changed_rows(diff, MAX_ROWS);
    let scale = Scale::of_diff(diff);
    for row in rows {
        let change = |seconds: f64, is_noise| {
            let class = if is_noise {
                "noise"
            } else if seconds > 0.0 {
                "slower"
            } else {
                "faster"
            };
            format!(
                "<td class=\"{class}\">{}{}",
                markup(&scale.show_change(seconds)),
                if is_noise { " ~" } else { "" }
            )
        };
        page += &format!(
            "<tr><td>{}<td>{}{}{}<td>{}<td>{}<td><code>{}</code>{}\n",
            markup(&scale.show(row.old.self_seconds)),
            markup(&scale.show(row.new.self_seconds)),
            change(row.self_change_seconds, row.self_within_noise),
            change(row.total_change_seconds, row.total_within_noise),
            diff::calls(row, true),
            diff::calls_change(row),
            markup(&row.name),
            diff::presence(row)
        );
    }
    page += &format!(
        "</table>\n<p>~ is within {}. {}</p></html>\n",
        diff.noise_name(),
        diff::left_out(diff, folded).unwrap_or_default()
    );
    out.write_all(page.as_bytes())
}

fn instructions_table(change: &InstructionsChange) -> String {
    let (rows, left_out) = diff_instructions::rows(change, true);
    if rows.is_empty() {
        return String::new();
    }
    let mut table = String::from(
        "<table><tr><th>Old instructions<th>New instructions<th>Change<th>Function, and its lines\n",
    );
    for diff_instructions::Row { instructions, name, is_line } in rows {
        let (Growth { old, new }, by) = (instructions, instructions.change());
        let (row, cell) =
            (if is_line { "line" } else { "" }, if by > 0 { "slower" } else { "faster" });
        table += &format!(
            "<tr class=\"{row}\"><td>{old}<td>{new}<td class=\"{cell}\">{by:+}<td><code>{}</code>\n",
            markup(&name)
        );
    }
    table + &format!("</table>\n<p>{}</p>\n", left_out.unwrap_or_default())
}

/// A box is as wide as its old and new time together, so that what vanished shows too.
fn flame_graph(diff: &Diff, sides: [&[Profile]; 2]) -> io::Result<Vec<u8>> {
    let scale = Scale::of_diff(diff);
    // Widths are whole numbers.
    let steps = if diff.unit.is_some() && !diff.has_fractions { 1.0 } else { 1e6 };
    let periods = Vec::from_iter(sides.into_iter().flatten().map(Profile::period));
    let nothing = vec![0.0; periods.len()];
    // Each path has its time in each run.
    let mut paths: BTreeMap<Vec<String>, Vec<f64>> = BTreeMap::new();
    for (run, profile) in sides.into_iter().flatten().enumerate() {
        let name = |step: &call_paths::Step| match step.function().map(|id| &profile.functions[id])
        {
            // Its address need not be the same in the other build.
            Some(row) if row.kind == FunctionKind::Unnamed => {
                format!("<unnamed in {}>", printable(profile.object_name(row)))
            }
            _ => step.label(profile).into_owned(),
        };
        for path in call_paths::of(profile) {
            let names = path.frames.iter().map(name).collect();
            paths.entry(names).or_insert_with(|| nothing.clone())[run] +=
                profile.amount(path.samples as f64);
        }
    }
    let means =
        |by_run: &[f64]| Measured::sides(by_run, &periods, diff.runs.old).map(|side| side.mean());
    let (mut builder, mut times) = (Builder::default(), Vec::new());
    for (names, by_run) in &paths {
        let [old, new] = means(by_run);
        builder.add(
            &Vec::from_iter(names.iter().map(String::as_str)),
            ((old + new) * steps).round() as u64,
        );
        times.resize(builder.boxes.len(), nothing.clone());
        for &open in &builder.open {
            times[open].iter_mut().zip(by_run).for_each(|(sum, more)| *sum += more);
        }
    }
    let look_of = |name: &str, [old, new]: [f64; 2], is_noise: bool| {
        let pale = (210.0 - 120.0 * (new - old).abs() / old.max(new)) as u8;
        let fill = match new > old {
            _ if is_noise => GREY.into(),
            true => format!("#ff{pale:02x}{pale:02x}"),
            false => format!("#{pale:02x}{:02x}ff", pale + 25),
        };
        let figures = format!(
            "{} -> {}{}",
            scale.show(old),
            scale.show(new),
            if is_noise { ", within noise" } else { "" }
        );
        Look { name: name.into(), figures, fill }
    };
    let look = |index: usize| {
        let ([old, new], sides) =
            (means(&times[index]), Measured::sides(&times[index], &periods, diff.runs.old));
        look_of(builder.boxes[index].frame, [old, new], (new - old).abs() <= noise(sides))
    };
    let TotalChange { old_seconds, new_seconds, within_noise, .. } = diff.sampled;
    let root = look_of("all", [old_seconds, new_seconds], within_noise);
    let legend = "Red got slower, blue faster, and grey is within noise. Widths are the old and new time together.";
    let remarks = [
        diff::totals(diff).remove(0),
        scale.words(legend).into(),
        how_totals_are_known(&sides[1][0]).into(),
    ];
    let figures = |both: u64| format!("{}, old and new together", scale.show(both as f64 / steps));
    Picture { title: &title(&sides[1][0]), remarks: &remarks, root, look: &look, figures: &figures }
        .draw(&builder.boxes)
}
