//! Joins equal links into one, equal lines into one, and rows into one.

use std::mem::take;

use super::evidence::{Evidence, InstructionCount, Link, Location, Row, Stated, add_counts};
use crate::model::{CallIndex, FunctionId, LineCount};

/// Leaves one link for each caller and callee among this many `rows`, where the first of them stood.
pub fn links(mut links: Vec<Link>, rows: usize) -> Vec<Link> {
    let incoming = CallIndex::new(rows, &links, |link| Some(link.callee));
    let outside = rows;
    // Going callee by callee needs no hashing, which matters with 50,000 of them.
    // For each caller, the position of its link to the callee that it was last seen with.
    let mut latest: Vec<Option<usize>> = vec![None; rows + 1];
    let mut is_kept = vec![true; links.len()];
    for position in (0..rows).flat_map(|callee| incoming.of(FunctionId::new(callee))) {
        let link = links[position];
        let latest = &mut latest[link.caller.map_or(outside, FunctionId::index)];
        match latest.filter(|&first| links[first].callee == link.callee) {
            Some(first) => {
                add_link(&mut links[first], &link);
                is_kept[position] = false;
            }
            None => *latest = Some(position),
        }
    }
    links.into_iter().zip(is_kept).filter_map(|(link, is_kept)| is_kept.then_some(link)).collect()
}

fn add_link(whole: &mut Link, part: &Link) {
    whole.proof = whole.proof.min(part.proof);
    whole.count = add_counts(whole.count, part.count);
    whole.weight += part.weight;
    whole.site = whole.site.or(part.site);
    whole.line = whole.line.or(part.line);
}

/// Merges each row into `heads[row]`, which must be its own head. Also returns each row's new ID.
pub fn rows(mut evidence: Evidence, heads: &[FunctionId]) -> (Evidence, Vec<FunctionId>) {
    let mut new_ids = heads.to_vec();
    if evidence.ids().all(|id| heads[id] == id) {
        return (evidence, new_ids);
    }
    let mut rows = Vec::new();
    for id in evidence.ids().filter(|&id| heads[id] == id) {
        new_ids[id] = FunctionId::new(rows.len());
        rows.push(take(&mut evidence.rows[id]));
    }
    for id in evidence.ids().filter(|&id| heads[id] != id) {
        new_ids[id] = new_ids[heads[id]];
        add_row(&mut rows[new_ids[id]], take(&mut evidence.rows[id]));
    }

    rows.iter_mut().flat_map(Row::timed_frames).for_each(|id| *id = new_ids[*id]);

    // Going from one part of a function to another is no call, and no frame of its own.
    let is_internal = |a: FunctionId, b: FunctionId| a != b && new_ids[a] == new_ids[b];
    let mut moved_links = Vec::new();
    for link in evidence.links {
        let callee = new_ids[link.callee];
        if !link.caller.is_some_and(|caller| is_internal(caller, link.callee)) {
            moved_links.push(Link { caller: link.caller.map(|id| new_ids[id]), callee, ..link });
        } else if let Some(internal) = link.count {
            let calls = &mut rows[callee].count.from_others;
            *calls = calls.map(|calls| calls.saturating_sub(internal)).filter(|&calls| calls > 0);
        }
    }
    let samples = evidence.samples.rewrite(|mut frames| {
        frames.dedup_by(|outer, inner| is_internal(outer.row, inner.row));
        frames.into_iter().map(|frame| Location { row: new_ids[frame.row], ..frame }).collect()
    });
    for id in evidence.findings.0.iter_mut().flat_map(|(_, ids)| ids) {
        *id = new_ids[*id];
    }
    evidence.sites.retain(|site| !is_internal(site.caller, site.callee));
    for site in &mut evidence.sites {
        (site.caller, site.callee) = (new_ids[site.caller], new_ids[site.callee]);
    }
    let links = links(moved_links, rows.len());
    let stated =
        Stated { graph: None, total_waiting: None, line_totals: Vec::new(), ..evidence.stated };
    (Evidence { rows, links, samples, stated, ..evidence }, new_ids)
}

fn add_row(whole: &mut Row, part: Row) {
    let (count, more) = (&mut whole.count, part.count);
    count.from_others = add_counts(count.from_others, more.from_others);
    count.from_itself = count.from_itself.saturating_add(more.from_itself);
    count.is_doubted |= more.is_doubted;
    count.mark = count.mark.max(more.mark);
    whole.saved_spread = None;
    part.latency.into_iter().for_each(|more| whole.add_latency(*more));
    part.instructions.into_iter().for_each(|more| add_instructions(whole, *more));
}

pub fn add_instructions(row: &mut Row, part: InstructionCount) {
    let whole =
        row.instructions.get_or_insert_with(|| InstructionCount::of(Vec::new(), true).into());
    whole.count = whole.count.saturating_add(part.count);
    whole.calls_out = whole.calls_out.saturating_add(part.calls_out);
    whole.is_exact &= part.is_exact;
    whole.executed.extend(part.executed);
    if let Some(more) = part.lines {
        whole.lines = Some(lines(whole.lines.take().into_iter().flatten().chain(more).collect()));
    }
}

/// Sorts them, and leaves one for each line.
pub fn lines(mut lines: Vec<LineCount>) -> Vec<LineCount> {
    lines.sort_by(|a, b| (&a.file, a.line).cmp(&(&b.file, b.line)));
    lines.dedup_by(|later, first| {
        let is_same = (&later.file, later.line) == (&first.file, first.line);
        if is_same {
            first.instructions = first.instructions.saturating_add(later.instructions);
            first.executions = first.executions.saturating_add(later.executions);
        }
        is_same
    });
    lines
}
