//! A flame graph as a standalone SVG. It has no script, so it is safe to embed anywhere.
//! Callers are on top, so that a deep graph opens at its wide end.

use std::io::{self, BufWriter, Write};

use super::{decimals, flame_tree, how_totals_are_known, markup, omission, shorten, title};
use crate::english::count;
use crate::model::{FunctionKind, Profile};

const WIDTH: f64 = 1200.0;
const MARGIN: f64 = 12.0;
const ROW: usize = 18;
const CHARACTER: f64 = 7.25;
/// A box narrower than this could not be seen. Its samples stay in its caller's.
const NARROWEST: f64 = 0.1;

pub fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let shown = profile.total_samples - profile.omitted_samples;
    let scale = (WIDTH - 2.0 * MARGIN) / shown.max(1) as f64;
    let mut boxes = flame_tree::boxes(profile);
    boxes.retain(|flame| flame.samples as f64 * scale >= NARROWEST);
    let seconds =
        |samples: u64| format!("{:.*} s", decimals(profile), profile.seconds(samples as f64));
    let summary = format!(
        "{} in {}. {}",
        seconds(shown),
        count(shown, "sample"),
        how_totals_are_known(profile)
    );
    let remarks: Vec<_> = [summary].into_iter().chain(omission(profile)).collect();
    let rows = boxes.iter().map(|flame| flame.depth + 2).max().unwrap_or(1);
    let top = 42 + ROW * remarks.len();
    let height = top + ROW * rows + 12;

    let mut out = BufWriter::new(out);
    writeln!(out, r#"<?xml version="1.0" encoding="UTF-8"?>"#)?;
    writeln!(
        out,
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="ui-monospace, DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="12">"#
    )?;
    writeln!(out, r#"<rect width="100%" height="100%" fill="white"/>"#)?;
    writeln!(
        out,
        r#"<text x="{MARGIN}" y="26" font-size="17" font-weight="bold">{}</text>"#,
        markup(&shorten(&title(profile), 110))
    )?;
    for (row, remark) in remarks.iter().enumerate() {
        writeln!(
            out,
            r#"<text x="{MARGIN}" y="{}" fill="dimgray">{}</text>"#,
            46 + ROW * row,
            markup(remark)
        )?;
    }
    let mut draw = |name: &str, fill: &str, row: usize, offset: u64, samples: u64| {
        let (x, y, width) =
            (MARGIN + offset as f64 * scale, top + ROW * row, samples as f64 * scale);
        let tip = format!(
            "{name} ({}, {:.2}%)",
            count(samples, "sample"),
            profile.percent(samples as f64)
        );
        write!(out, "<g><title>{}</title>", markup(&tip))?;
        let gap = if width > 3.0 { 1.0 } else { 0.0 };
        write!(
            out,
            r#"<rect x="{x:.2}" y="{y}" width="{:.2}" height="{}" rx="2" fill="{fill}"/>"#,
            width - gap,
            ROW - 1
        )?;
        if let fitting @ 3.. = ((width - 6.0) / CHARACTER) as usize {
            write!(
                out,
                r#"<text x="{:.2}" y="{}">{}</text>"#,
                x + 3.0,
                y + 13,
                markup(&shorten(name, fitting))
            )?;
        }
        writeln!(out, "</g>")
    };
    draw("all", "#dcdfe4", 0, 0, shown)?;
    for flame in boxes {
        let name = flame.frame.label(profile);
        let kind = flame.frame.function().map(|id| profile.functions[id].kind);
        let fill = if kind.is_none_or(|kind| {
            matches!(kind, FunctionKind::Unknown | FunctionKind::Omitted | FunctionKind::Overhead)
        }) {
            "#c9ced6".into()
        } else {
            warm(&name)
        };
        draw(&name, &fill, flame.depth + 1, flame.offset, flame.samples)?;
    }
    writeln!(out, "</svg>")?;
    out.flush()
}

/// A colour that only tells neighbours apart, and is the same for a name in every graph.
fn warm(name: &str) -> String {
    let [a, b, ..] = crc32fast::hash(name.as_bytes()).to_le_bytes();
    format!("#{:02x}{:02x}{:02x}", 240 + a % 16, 140 + b % 75, 80 + a / 8)
}
