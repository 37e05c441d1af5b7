//! `soprof diff` as text.

use std::io::{self, Write};

use anstyle::Style;

use super::columns::{BOLD, Columns, DIM, GREEN, RED};
use crate::english::count;
use crate::escape::printable;
use crate::model::{CallsChange, Change, Diff, Growth, Presence, TotalChange};

pub fn write(diff: &Diff, colour: bool, out: &mut dyn Write) -> io::Result<()> {
    let mut out = Columns::new(out, colour);
    total(&mut out, diff.what.label(), &diff.sampled)?;
    if let Some(command) = &diff.command {
        total(&mut out, Diff::COMMAND_LABEL, command)?;
    }
    if let Some(CallsChange { all, .. }) = &diff.calls {
        let (Growth { old, new }, by) = (*all, i128::from(all.new) - i128::from(all.old));
        out.style(BOLD)
            .line(&format!("Counted calls: {old} -> {new} ({by:+}, {:+.1}%)", all.percent()))?;
    }
    out.end()?;
    out.line("------- self seconds -------  ------- total seconds ------  ------- calls -------")?;
    out.line(
        "     old      new    change        old      new    change          new     change  name",
    )?;
    for change in &diff.functions {
        out.style(style(change));
        let (old, new) = (change.old, change.new);
        seconds(&mut out, old.self_seconds, new.self_seconds, change.self_within_noise);
        seconds(&mut out, old.total_seconds, new.total_seconds, change.total_within_noise);
        let calls = new.calls.map(|calls| calls.to_string()).unwrap_or_default();
        let calls_change = change
            .calls_change
            .filter(|&by| by != 0)
            .map(|by| format!("{by:+}"))
            .unwrap_or_default();
        out.text(&format!("{calls:>10} {calls_change:>10}  ")).text(&printable(&change.name));
        out.line(match change.status {
            Presence::Both => "",
            Presence::New => "  (new)",
            Presence::Vanished => "  (vanished)",
        })?;
    }
    if diff.omitted_functions > 0 {
        out.line(&format!(
            "Left out: {} that changed less.",
            count(diff.omitted_functions as u64, "function")
        ))?;
    }
    out.end()?;
    out.line(" ~  within sampling noise: less than three standard deviations")?;
    out.flush()
}

fn total(out: &mut Columns, label: &str, change: &TotalChange) -> io::Result<()> {
    let &TotalChange { old_seconds: old, new_seconds: new, noise_seconds: noise, .. } = change;
    let percent = change.change_percent.map(|by| format!(", {by:+.1}%")).unwrap_or_default();
    let verdict = if change.within_noise { "within" } else { "beyond" };
    out.style(BOLD).line(&format!(
        "{label}: {old:.3} s -> {new:.3} s ({:+.3} s{percent}), {verdict} the sampling noise of \
         ±{noise:.3} s",
        new - old
    ))
}

fn seconds(out: &mut Columns, old: f64, new: f64, is_noise: bool) {
    out.text(&format!(
        "{old:8.3} {new:8.3} {:+9.3}{}  ",
        new - old,
        if is_noise { "~" } else { " " }
    ));
}

fn style(change: &Change) -> Style {
    match (change.self_within_noise, change.total_within_noise) {
        (false, _) if change.self_change_seconds > 0.0 => RED,
        (false, _) => GREEN,
        (true, true) if change.calls_change.unwrap_or(0) == 0 => DIM,
        _ => Style::new(),
    }
}
