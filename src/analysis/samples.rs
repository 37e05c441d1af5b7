//! Gives every sample to a row.

use rustc_hash::FxHashMap;

use super::rows::Rows;
use crate::elf::{Binary, Code};
use crate::model::{Addresses, Bin, Frame, FunctionId, Recording, Spot, Stack};

/// Attributes the bins that lie in one function or none, and returns the positions of the rest.
pub fn attribute_bins(rows: &mut Rows, bins: &[Bin]) -> Vec<usize> {
    rows.profile.stacks.resize(bins.len(), Stack::default());
    let mut shared = Vec::new();
    for (position, bin) in bins.iter().enumerate() {
        let mut owners = rows.object(0).into_iter().flat_map(|object| owners(object, bin));
        match (owners.next(), owners.next()) {
            (owner, None) => give(rows, position, bin, owner),
            _ => shared.push(position),
        }
    }
    shared
}

/// A shared bin goes whole to a function that is known to have run, else to the one with more of
/// its bytes. All are decided before any is given, so that a guess is no evidence for the next.
pub fn attribute_shared_bins(rows: &mut Rows, bins: &[Bin], shared: Vec<usize>) {
    let Some(object) = rows.object(0) else { return };
    let best = |position: usize| {
        let claim = |&(code, part): &(Code, Spot)| (rows.existing(0, code).is_some(), part.width);
        (position, owners(object, &bins[position]).max_by_key(claim))
    };
    for (position, owner) in shared.into_iter().map(best).collect::<Vec<_>>() {
        give(rows, position, &bins[position], owner);
    }
}

fn owners(object: &Binary, bin: &Bin) -> impl Iterator<Item = (Code, Spot)> {
    let parts = object.code_map().within(bin.address..bin.address.saturating_add(bin.width.into()));
    parts.map(|(code, part)| {
        (code, Spot { address: part.start, width: (part.end - part.start) as u8 })
    })
}

fn give(rows: &mut Rows, position: usize, bin: &Bin, owner: Option<(Code, Spot)>) {
    let id = rows.row(0, owner.map(|(code, _)| code));
    rows.profile.functions[id].self_samples += bin.samples;
    let spot = owner.map(|(_, spot)| spot);
    rows.profile.stacks[position] =
        Stack { frames: vec![id], samples: bin.samples, spot, line: None };
}

#[derive(Clone, Copy)]
struct Resolved {
    id: FunctionId,
    /// An ELF address within the instruction.
    address: u64,
    is_signal_return: bool,
}

pub fn attribute_stacks(rows: &mut Rows, recording: &Recording) {
    let mut known: FxHashMap<(Frame, bool), Resolved> = FxHashMap::default();
    for recorded in &recording.stacks {
        let mut frames = Vec::with_capacity(recorded.frames.len());
        let mut addresses = Vec::with_capacity(recorded.frames.len());
        let mut is_interrupted = true;
        for &frame in &recorded.frames {
            let resolved = *known
                .entry((frame, is_interrupted))
                .or_insert_with(|| resolve(rows, frame, is_interrupted, recording.addresses));
            if let Some(&callee) = frames.last() {
                rows.note_call_site(resolved.id, callee, resolved.address);
            }
            frames.push(resolved.id);
            addresses.push(resolved.address);
            is_interrupted = resolved.is_signal_return;
        }
        let leaf = &mut rows.profile.functions[frames[0]];
        leaf.self_samples += recorded.samples;
        let spot = leaf.address.map(|_| Spot { address: addresses[0], width: 1 });
        rows.profile.stacks.push(Stack { frames, samples: recorded.samples, spot, line: None });
        rows.call_sites.by_stack.push(addresses);
    }
}

fn resolve(rows: &mut Rows, frame: Frame, is_interrupted: bool, addresses: Addresses) -> Resolved {
    let index = frame.object as usize;
    // A return address may already belong to the next function. The call is just before it.
    let within = frame.address.wrapping_sub(u64::from(!is_interrupted));
    let found = rows.object(index).and_then(|object| {
        let address = match addresses {
            Addresses::Elf => within,
            Addresses::FileOffsets => object.file.address_of_offset(within)?,
        };
        // No call leads to the code that a signal handler returns to.
        let after = address.wrapping_add(u64::from(!is_interrupted));
        let is_signal_return =
            object.unwind().is_signal_return(after) && object.unwind().is_signal_return(address);
        let address = if is_signal_return { after } else { address };
        Some((object.code_map().at(address), address, is_signal_return))
    });
    let (code, address, is_signal_return) = found.unwrap_or((None, 0, false));
    Resolved { id: rows.row(index, code), address, is_signal_return }
}
