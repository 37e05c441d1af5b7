//! Walks R's contexts. Each keeps the place in the source at which it was begun, which is its caller's.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::names::Names;
use super::objects::{CLOSURE, Heap, SYMBOL};
use super::sources::{Sources, Span, instruction_index, reference_in_bytecode};
use crate::elf::Architecture;
use crate::model::{FunctionKind, NamedPlace};
use crate::scripts::memory::Thread;
use crate::scripts::{Activation, Anchor, MAX_FRAMES};

/// These are offsets in `RCNTXT`, of R's `Defn.h`.
pub const NEXT: u64 = 0;
pub const FLAGS: u64 = 8;
const JUMP_BUFFER: u64 = 16;
/// These count from the end of the jump buffer.
const ARGUMENTS: u64 = 8;
pub const FUNCTION: u64 = 16;
pub const CALL: u64 = 32;
const BYTECODE_BODY: u64 = 96;
const BYTECODE_PC: u64 = 104;
/// From R 4.4 on, this is the index of an instruction, or -1. Before, it is a pointer.
const INSTRUCTION: u64 = 112;
const REFERENCE: u64 = 152;
pub const REFERENCE_SINCE_4_4: u64 = 168;
pub const IS_FUNCTION: i32 = 4;

/// This is the code that `eval` runs outside any function, as it does for `source`.
const TOP_LEVEL: &str = "r::<top level>";

pub struct Globals {
    /// The srcref of the running statement, or a marker symbol while bytecode runs.
    pub reference: u64,
    pub base_namespace: u64,
    /// The running bytecode and the address of its program counter are among these.
    pub values: Vec<u64>,
}

/// What each context of a thread's last sample has said. Working that out anew took over 7 µs for each.
#[derive(Default)]
pub struct KnownContexts(FxHashMap<Identity, Rc<Meaning>>);

/// A context's arguments, function, calling environment, call and own environment, and the place of the
/// call. R allocates two of these for each call, and frees none while that lasts.
type Identity = ([u8; 40], Option<Place>);

#[derive(Default)]
struct Meaning {
    /// This is `None` unless it is a closure's.
    name: Option<String>,
    definition: Option<Span>,
    /// The statement that has begun it.
    origin: Option<Span>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Place {
    Reference(u64),
    Bytecode { body: u64, instruction: u64 },
}

struct Frame<'m> {
    context: u64,
    meaning: &'m Meaning,
    statement: Option<&'m Span>,
    /// Whether a statement further in has decided its line, or that it has none.
    is_settled: bool,
}

pub fn fields_offset(architecture: Architecture) -> u64 {
    JUMP_BUFFER
        + match architecture {
            Architecture::X86_64 => 200,
            Architecture::Aarch64 => 312,
        }
}

pub fn walk(
    heap: &mut Heap,
    thread: &Thread,
    innermost: u64,
    globals: Globals,
    known: &mut KnownContexts,
) -> Option<Vec<Activation>> {
    let stack = thread.stack_addresses();
    let chain = std::iter::successors(Some(innermost), |&at| heap.reader.word(at, NEXT));
    let mut contexts = Vec::from_iter(chain.take(MAX_FRAMES));
    // R has one thread. For any other, the contexts are changing and none of its business.
    if !contexts.iter().any(|context| stack.contains(context)) {
        return Some(Vec::new());
    }
    (contexts.pop()? == 0).then_some(())?;

    let (mut names, mut sources) = (Names::new(globals.base_namespace), Sources::default());
    let running =
        running_place(heap, &globals).and_then(|place| span_at(heap, &mut sources, place));
    let (earlier, mut meanings) = (std::mem::take(&mut known.0), Vec::new());
    for context in contexts {
        let fields = context.checked_add(fields_offset(thread.architecture))?;
        let is_function = heap.reader.int(context, FLAGS)? & IS_FUNCTION != 0;
        let identity = (heap.reader.array(fields, ARGUMENTS)?, saved_place(heap, fields));
        let meaning = earlier.get(&identity).cloned().or_else(|| {
            let origin = identity.1.and_then(|place| span_at(heap, &mut sources, place));
            let mut meaning = Meaning { origin, ..Meaning::default() };
            let (function, call) =
                (heap.reader.word(fields, FUNCTION)?, heap.reader.word(fields, CALL)?);
            if heap.is(function, CLOSURE) {
                meaning.name = Some(names.of_closure(heap, function, call)?);
                meaning.definition =
                    heap.attribute(function, "srcref").and_then(|at| sources.span(heap, at));
            }
            (!heap.reader.is_exhausted()).then(|| meaning.into())
        })?;
        known.0.insert(identity, meaning.clone());
        meanings.push((context, is_function, meaning));
    }

    let (mut frames, mut statements) = (Vec::new(), vec![(0, running.as_ref())]);
    for &(context, is_function, ref meaning) in &meanings {
        frames.extend(is_function.then_some(Frame {
            context,
            meaning,
            statement: None,
            is_settled: false,
        }));
        statements.push((frames.len(), meaning.origin.as_ref()));
    }
    for (depth, statement) in statements {
        statement.into_iter().for_each(|statement| assign(&mut frames[depth..], statement));
    }
    into_activations(frames, thread)
}

fn span_at(heap: &mut Heap, sources: &mut Sources, place: Place) -> Option<Span> {
    let reference = match place {
        Place::Reference(reference) => reference,
        Place::Bytecode { body, instruction } => reference_in_bytecode(heap, body, instruction)?,
    };
    sources.span(heap, reference)
}

fn running_place(heap: &mut Heap, Globals { reference, values, .. }: &Globals) -> Option<Place> {
    if !heap.is(*reference, SYMBOL) {
        return Some(Place::Reference(*reference));
    }
    // Another variable may pass for bytecode, but not also have a program counter that points into it.
    let mut pairs = values.iter().flat_map(|&body| values.iter().map(move |&pc| (body, pc)));
    pairs.find_map(|(body, pc)| {
        Some(Place::Bytecode { body, instruction: instruction_index(heap, body, pc)? })
    })
}

fn saved_place(heap: &mut Heap, fields: u64) -> Option<Place> {
    const LOWEST_POINTER: i64 = 1 << 22;
    let saved_index =
        Some(heap.reader.word(fields, INSTRUCTION)? as i64).filter(|&at| at < LOWEST_POINTER);
    let offset = if saved_index.is_some() { REFERENCE_SINCE_4_4 } else { REFERENCE };
    let reference = heap.reader.word(fields, offset)?;
    if !heap.is(reference, SYMBOL) {
        return Some(Place::Reference(reference));
    }
    let body = heap.reader.word(fields, BYTECODE_BODY)?;
    let instruction = match saved_index {
        Some(index) => index.try_into().ok(),
        None => {
            heap.reader.word(fields, BYTECODE_PC).and_then(|at| instruction_index(heap, body, at))
        }
    };
    Some(Place::Bytecode { body, instruction: instruction? })
}

/// An argument is evaluated when it is needed, within the callee. So a statement belongs to the nearest
/// of the `frames` whose source has it, and no line of those within that one is running. The
/// innermost statement comes first.
fn assign<'m>(frames: &mut [Frame<'m>], statement: &'m Span) {
    let has_it =
        |frame: &Frame| frame.meaning.definition.as_ref().is_some_and(|at| at.contains(statement));
    let of_eval = || frames.iter().position(|frame| frame.meaning.name.is_none());
    if let Some(index) = frames.iter().position(has_it).or_else(of_eval) {
        let owner = &mut frames[index];
        owner.statement = owner.statement.or(Some(statement).filter(|_| !owner.is_settled));
        frames[..=index].iter_mut().for_each(|frame| frame.is_settled = true);
    }
}

/// From R 4.4 on, bytecode calls bytecode without a native frame, and keeps that context elsewhere.
fn into_activations(frames: Vec<Frame>, thread: &Thread) -> Option<Vec<Activation>> {
    let (mut activations, mut places) = (Vec::new(), Vec::new());
    for Frame { context, meaning: Meaning { name, definition, .. }, statement, .. } in frames {
        if let Some(name) = name.as_deref().or(statement.and(Some(TOP_LEVEL))) {
            places.push(NamedPlace {
                object: None,
                kind: FunctionKind::Script,
                name: name.into(),
                first_line: definition.as_ref().map(|span| span.first.0),
                line: statement.map(|span| span.first.0),
                file: definition.as_ref().or(statement).map(|span| span.file.clone()),
            });
        }
        if thread.stack_addresses().contains(&context) {
            let frames = std::mem::take(&mut places);
            activations.push(Activation { anchor: Anchor::Address(context), frames });
        }
    }
    places.is_empty().then_some(activations)
}
