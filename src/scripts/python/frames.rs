//! Walks a thread's frames, and splits them where native code has entered the evaluation loop.

use std::mem::take;

use super::layout::{self, Field};
use super::objects::Heap;
use crate::model::NamedPlace;
use crate::scripts::{Activation, Anchor, MAX_FRAMES};

/// The import system's frames are in this file, and in one whose name goes on with `_external`.
const IMPORT_SYSTEM: &str = "<frozen importlib._bootstrap";
/// Each import calls this once, with the module's name as the first argument.
const IMPORT: &str = "_find_and_load";
const MODULE: &str = "<module>";
/// From 3.13 on, a frame with this name and file stands behind a constructor and checks its result.
const CONSTRUCTOR_SHIM: &str = "__init__";

pub fn walk(heap: &mut Heap, state: u64) -> Option<Vec<Activation>> {
    let mut record = heap.field(state, Field::Top)?;
    let mut frame = match heap.layout.minor {
        11 => heap.reader.word(record, layout::RECORD_FRAME)?,
        12 => heap.reader.word(record, 0)?,
        _ => record,
    };
    let (mut activations, mut frames) = (Vec::<Activation>::new(), Vec::new());
    for _ in 0..MAX_FRAMES {
        if frame == 0 {
            return frames.is_empty().then(|| named(activations));
        }
        let (caller, is_entry) = (heap.field(frame, Field::Caller)?, is_entry_frame(heap, frame)?);
        let has_function = !is_entry || heap.layout.minor <= 11;
        // The innermost generator is at its `yield` too, for a moment before and after it is suspended.
        if let Some(inner) = activations.last_mut().filter(|_| has_function && frames.is_empty())
            && is_suspended(heap, frame)?
        {
            inner.frames.push(place_of(heap, frame)?);
            frame = caller;
            continue;
        } else if has_function {
            frames.push(place_of(heap, frame)?);
        }
        if is_entry {
            let anchor = match heap.layout.minor {
                ..=10 => Anchor::Pointer(frame),
                11 => {
                    let outer = heap.reader.word(record, layout::RECORD_CALLER)?;
                    // The two chains disagree for a moment when the loop is entered.
                    (heap.reader.word(outer, layout::RECORD_FRAME)? == caller).then_some(())?;
                    Anchor::Address(std::mem::replace(&mut record, outer))
                }
                _ => Anchor::Address(frame),
            };
            activations.push(Activation { anchor, frames: take(&mut frames) });
        }
        frame = caller;
    }
    None
}

/// While an exception is thrown into the coroutine that another awaits, that other is linked in as its caller.
/// It runs in no evaluation loop, so it goes with the one that it awaits.
fn is_suspended(heap: &mut Heap, frame: u64) -> Option<bool> {
    let Some(version) = usize::from(heap.layout.minor).checked_sub(11) else { return Some(false) };
    let instruction = heap.field(frame, Field::Instruction)?;
    let [before, _, current] = heap.reader.array(instruction.wrapping_sub(2), 0)?;
    Some(match version.checked_sub(2) {
        None => current == layout::YIELD[version],
        Some(later) => before == layout::YIELD[version] && layout::RESUME[later].contains(&current),
    })
}

/// Before 3.11, each frame has its own call of the evaluation loop.
pub fn is_entry_frame(heap: &mut Heap, frame: u64) -> Option<bool> {
    let mut mark = || heap.reader.byte(frame, heap.layout[Field::Entry]);
    Some(match heap.layout.minor {
        ..=10 => true,
        11 => mark()? != 0,
        _ => mark()? >= layout::ENTRY_OWNER,
    })
}

/// The frame of an import gets the name of its module, and loses the import system's file.
fn place_of(heap: &mut Heap, frame: u64) -> Option<NamedPlace> {
    let place = heap.place_of(frame)?;
    let module = (is_of_import_system(&place) && place.name == IMPORT)
        .then(|| heap.reference(frame, Field::Locals).and_then(|name| heap.string(name)));
    Some(match module.flatten() {
        Some(name) => NamedPlace { name, kind: place.kind, ..NamedPlace::default() },
        None => place,
    })
}

fn is_of_import_system(place: &NamedPlace) -> bool {
    place.file.as_ref().is_some_and(|file| file.starts_with(IMPORT_SYSTEM))
}

/// Gives the frames their names in a report. Like a traceback, it leaves out Python's own machinery.
fn named(mut activations: Vec<Activation>) -> Vec<Activation> {
    let is_shim = |at: &NamedPlace| at.file.as_deref() == Some(CONSTRUCTOR_SHIM);
    let mut importing = None;
    for Activation { frames, .. } in activations.iter_mut().rev() {
        frames.retain(|place| !is_of_import_system(place) && !is_shim(place));
        for NamedPlace { name, file, .. } in frames.iter_mut().rev() {
            *name = match importing.take() {
                _ if file.is_none() => format!("py::<import {}>", importing.insert(take(name))),
                Some(module) if name == MODULE => format!("py::<module {module}>"),
                _ => format!("py::{name}"),
            };
        }
    }
    activations
}
