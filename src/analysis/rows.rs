//! The profile under construction. Code gets a row when there is evidence that it ran.

use rustc_hash::FxHashMap;

use super::Located;
use crate::elf::{Binary, Code, CodeKind};
use crate::model::{
    self, Function, FunctionId, FunctionKind, Inclusive, Profile, RecordedObject, Recording, SCHEMA,
};
use crate::paths::base_name;

/// Addresses within call instructions, which only line tables and inlined frames need.
#[derive(Default)]
pub struct CallSites {
    /// One for each caller and callee.
    pub by_call: FxHashMap<(FunctionId, FunctionId), u64>,
    /// One for each frame of each measured stack.
    pub by_stack: Vec<Vec<u64>>,
}

pub struct Rows<'r, 'a> {
    pub profile: Profile,
    pub call_sites: CallSites,
    pub wants_call_sites: bool,
    objects: &'r [Located<'a>],
    /// For each object, the rows of its symbols.
    by_symbol: Vec<Vec<Option<FunctionId>>>,
    others: FxHashMap<(usize, Key), FunctionId>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    Start(u64),
    Plt,
    Unknown,
}

impl<'r, 'a> Rows<'r, 'a> {
    pub fn new(recording: &Recording, objects: &'r [Located<'a>], wants_call_sites: bool) -> Self {
        let describe = |(id, located): (usize, &Located)| {
            let (path, build_id) = match located.get() {
                Some(object) => (&object.path, object.file.build_id()),
                None => (&recording.objects[id].path, recording.objects[id].build_id.clone()),
            };
            model::Object { id, path: path.display().to_string(), build_id }
        };
        let profile = Profile {
            schema: SCHEMA,
            source: recording.source,
            seconds_per_sample: recording.seconds_per_sample,
            total_samples: recording.total_samples().unwrap_or(0),
            omitted_samples: 0,
            omitted_functions: 0,
            inclusive: recording.counting.map_or(Inclusive::Measured, |_| Inclusive::Estimated),
            command: recording.command.clone(),
            cpu_seconds: recording.cpu.map(|cpu| cpu.total()),
            objects: objects.iter().enumerate().map(describe).collect(),
            functions: Vec::new(),
            calls: Vec::new(),
            notes: recording.notes.clone(),
            stacks: Vec::new(),
            inputs: Vec::new(),
        };
        let (call_sites, others) = Default::default();
        let by_symbol = vec![Vec::new(); objects.len()];
        Self { profile, call_sites, wants_call_sites, objects, by_symbol, others }
    }

    pub fn object(&self, object: usize) -> Option<&'r Binary<'a>> {
        self.objects[object].get()
    }

    /// The row of `code`, if it is known to have run.
    pub fn existing(&self, object: usize, code: Code) -> Option<FunctionId> {
        match code.kind {
            CodeKind::Symbol(symbol) => *self.by_symbol[object].get(symbol.index())?,
            _ => self
                .others
                .get(&(object, key(Some(self.object(object)?.code_map().row_of(code)))))
                .copied(),
        }
    }

    /// The row of `code`, or of whatever is unknown in `object`.
    pub fn row(&mut self, object: usize, code: Option<Code>) -> FunctionId {
        let known = match code {
            Some(code) => self.existing(object, code),
            None => self.others.get(&(object, Key::Unknown)).copied(),
        };
        if let Some(id) = known {
            return id;
        }
        let id = FunctionId::new(self.profile.functions.len());
        let found =
            self.object(object).zip(code).map(|(elf, code)| (elf, elf.code_map().row_of(code)));
        let mut function = match found {
            Some((elf, code)) => describe(elf, code),
            None => unknown(&self.profile.objects[object].path),
        };
        (function.id, function.object, function.calls_exact) = (id, Some(object), true);
        self.profile.functions.push(function);
        if let Some((elf, Code { kind: CodeKind::Symbol(symbol), .. })) = found {
            self.by_symbol[object].resize(elf.symbols().len(), None);
            self.by_symbol[object][symbol.index()] = Some(id);
        } else {
            self.others.insert((object, key(found.map(|(_, code)| code))), id);
        }
        id
    }

    /// The code that the row `id` was made for.
    pub fn code(&self, id: FunctionId) -> Option<Code> {
        let function = &self.profile.functions[id];
        self.object(function.object?)?.code_map().at(function.address?)
    }

    pub fn note_call_site(&mut self, caller: FunctionId, callee: FunctionId, address: u64) {
        if self.wants_call_sites {
            self.call_sites.by_call.entry((caller, callee)).or_insert(address);
        }
    }
}

fn key(code: Option<Code>) -> Key {
    match code {
        Some(Code { kind: CodeKind::Plt, .. }) => Key::Plt,
        Some(code) => Key::Start(code.start),
        None => Key::Unknown,
    }
}

/// A row with a symbol gets its name later, when all the rows that it must differ from are known.
fn describe(object: &Binary, code: Code) -> Function {
    let text = |bytes: &[u8]| match str::from_utf8(bytes) {
        Ok(text) => text.to_owned(),
        Err(_) => bytes.escape_ascii().to_string(),
    };
    let place = || format!("{}+{:#x}", object.name(), code.start);
    let mut function = Function {
        address: Some(code.start),
        size: Some(code.end - code.start),
        ..Function::default()
    };
    match (code.kind, object.code_map().naming(code)) {
        (CodeKind::Stub(_), Some(target)) => {
            (function.kind, function.stub_for) =
                (FunctionKind::Plt, Some(text(target.symbol).into()));
        }
        (CodeKind::Stub(_), None) => {
            (function.kind, function.name) = (FunctionKind::Plt, place() + "@plt")
        }
        (CodeKind::Plt, _) => {
            let name = if object.machine_code().is_some() { "<PLT header>" } else { "<PLT>" };
            (function.kind, function.name) = (FunctionKind::Plt, name.into());
        }
        (_, Some(naming)) => {
            function.symbol = Some(text(naming.symbol));
            function.aliases = naming.aliases.into_iter().map(text).collect();
            function.unit = naming.unit.map(|unit| text(unit).into());
        }
        (_, None) => (function.kind, function.name) = (FunctionKind::Unnamed, place()),
    }
    function
}

fn unknown(path: &str) -> Function {
    let name = match path {
        RecordedObject::KERNEL => "<kernel>".into(),
        RecordedObject::UNMAPPED => "<unknown>".into(),
        _ => format!("<unknown in {}>", base_name(path)),
    };
    Function { kind: FunctionKind::Unknown, name, ..Function::default() }
}
