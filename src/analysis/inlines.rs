//! `--inlines`: gives inlined functions rows of their own, as if they had been called.

use rustc_hash::FxHashMap;

use super::lines::{Instructions, object_of, remap};
use super::rows::CallSites;
use super::{Detail, Located, totals};
use crate::elf::{Dwarf, SourceFrame};
use crate::model::{Function, FunctionId, FunctionKind, Inclusive, Profile};

pub fn expand(profile: &mut Profile, objects: &[Located], call_sites: &CallSites, detail: &Detail) {
    let mut inlined = Inlined { detail, rows: FxHashMap::default() };
    let mut chains: FxHashMap<(FunctionId, u64), Vec<FunctionId>> = FxHashMap::default();
    let mut instructions = Instructions::default();
    for (position, stack) in profile.stacks.iter_mut().enumerate() {
        let mut frames = Vec::new();
        for (depth, &id) in stack.frames.iter().enumerate() {
            let function = &profile.functions[id];
            if let Some(index) = function.object.filter(|_| function.address.is_some())
                && let Some(object) = object_of(objects, function)
                && let Some(dwarf) = object.dwarf()
                && let Some(address) = match depth {
                    0 => stack.spot.map(|spot| instructions.first_in(object, spot)),
                    _ => Some(call_sites.by_stack[position][depth]),
                }
            {
                let chain = || inlined.chain(&mut profile.functions, index, dwarf, address);
                frames.extend(chains.entry((id, address)).or_insert_with(chain).iter());
            }
            frames.push(id);
        }
        profile.functions[stack.frames[0]].self_samples -= stack.samples;
        profile.functions[frames[0]].self_samples += stack.samples;
        stack.frames = frames;
    }
    // Even a histogram shows exactly how many samples lie in each copy of an inlined function.
    if profile.inclusive == Inclusive::Estimated {
        profile.calls.extend(totals::sampled_calls(profile, false));
    }
}

struct Inlined<'d> {
    detail: &'d Detail,
    /// By object, name and declaration, so that all copies of a function share a row.
    rows: FxHashMap<Identity, FunctionId>,
}

type Identity = (usize, Option<String>, Option<String>, Option<u32>);

impl Inlined<'_> {
    /// The rows of the functions inlined at `address`, innermost first.
    fn chain(
        &mut self,
        functions: &mut Vec<Function>,
        object: usize,
        dwarf: &Dwarf,
        address: u64,
    ) -> Vec<FunctionId> {
        let mut frames = dwarf.frames(address);
        frames.pop();
        let row = |frame: &SourceFrame| {
            let (file, line) = dwarf.declaration(address, frame);
            let symbol = frame.name.map(|name| String::from_utf8_lossy(name).into_owned());
            // g++ gives no linkage name to lambdas and other local functions.
            let is_mangled = symbol
                .as_ref()
                .is_some_and(|symbol| symbol.starts_with("_Z") || symbol.starts_with("_R"));
            let source_name = if is_mangled { None } else { dwarf.scoped_name(address, frame) };
            let identity = (object, source_name.clone().or(symbol.clone()), file.clone(), line);
            *self.rows.entry(identity).or_insert_with(|| {
                let id = FunctionId::new(functions.len());
                functions.push(Function {
                    id,
                    kind: FunctionKind::Inlined,
                    name: "<unnamed>".into(),
                    symbol,
                    source_name: source_name.map(String::into_boxed_str),
                    object: Some(object),
                    file: file.map(|file| remap(&file, self.detail)),
                    line,
                    calls_exact: true,
                    ..Function::default()
                });
                id
            })
        };
        frames.iter().map(row).collect()
    }
}
