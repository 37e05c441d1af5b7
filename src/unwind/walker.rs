//! From one sample to its frames: through files, soprof's own stubs, generated code and scripts.

use super::address_spaces::AddressSpaces;
use super::events::{Chain, ChainOrigin, Snapshot};
use super::generated::{Generated, NamedCode};
use super::names::Names;
use super::unwinder::{self, Cursor, Unwinder, Unwound};
use super::{FileId, MappedFiles, frame_pointers};
use crate::elf::Architecture;
use crate::model::{Frame, NamedPlace, RecordedObject};
use crate::scripts::{NativeFrame, NativeStack, join};

const MAX_FRAMES: usize = 4096;

pub struct Walker<'w, F> {
    files: &'w mut F,
    spaces: &'w AddressSpaces,
    tables: &'w mut Tables,
    pid: u32,
    time: u64,
    frames: Vec<Frame>,
    /// Where scripts are to be joined: each unwound frame, with the number of `frames` up to and with it.
    native: Option<Vec<(usize, NativeFrame)>>,
}

/// What all walks share.
#[derive(Default)]
pub struct Tables {
    unwinder: Unwinder,
    pub generated: Generated,
    pub names: Names,
}

pub struct Walk {
    pub frames: Vec<Frame>,
    /// If the stack was truncated: how many frames come before the cut. A script's may follow it.
    pub cut: Option<usize>,
    /// Whether a script was running whose frames could not be placed.
    pub lacks_script: bool,
}

/// What is at an address.
enum Code {
    /// The code is at this ELF address of a file.
    InFile(FileId, u64),
    Generated(NamedCode),
    /// The code cannot be read, so its caller cannot be found.
    Unreadable(Frame),
}

impl<'w, 'a, F: MappedFiles<'a>> Walker<'w, F> {
    pub fn new(
        files: &'w mut F,
        spaces: &'w AddressSpaces,
        tables: &'w mut Tables,
        (pid, time): (u32, u64),
    ) -> Self {
        Self { files, spaces, tables, pid, time, frames: Vec::new(), native: None }
    }

    pub fn unwind(mut self, snapshot: &Snapshot) -> Walk {
        self.native = (!snapshot.scripts.is_empty()).then(Vec::new);
        if snapshot.in_kernel {
            self.push_without_file(RecordedObject::KERNEL);
        }
        // During exec and exit, the user registers belong to no program.
        let is_in_program = |cursor: &Cursor| self.spaces.find(self.pid, cursor.pc()).is_some();
        let cursor = Cursor::new(snapshot).filter(|at| !snapshot.in_kernel || is_in_program(at));
        let is_truncated = cursor.is_some_and(|cursor| !self.reach_outermost(cursor));
        self.ensure_a_frame();
        let walk = Walk {
            cut: is_truncated.then_some(self.frames.len()),
            frames: Vec::new(),
            lacks_script: false,
        };
        self.with_scripts(walk, snapshot)
    }

    /// A script's frames go just outside the native frame that runs them, as if they had called it.
    fn with_scripts(mut self, mut walk: Walk, snapshot: &Snapshot) -> Walk {
        let native = self.native.take().into_iter().flatten();
        let (ends, frames): (Vec<_>, Vec<_>) =
            native.filter(|at| at.0 <= self.frames.len()).unzip();
        let stack_pointer = Cursor::new(snapshot).map_or(0, |cursor| cursor.stack_start);
        let is_truncated = walk.cut.is_some();
        let native =
            NativeStack { frames: &frames, is_truncated, stack_pointer, bytes: &snapshot.stack };
        let mut placed = Vec::new();
        for script in &snapshot.scripts {
            let file = self.spaces.find(self.pid, script.interpreter.code.start);
            let activations = join(script, &native);
            walk.lacks_script |= activations.is_none();
            let Some((activations, (file, _))) = activations.zip(file) else { continue };
            for (index, activation) in activations {
                placed.extend(activation.frames.iter().map(|place| (ends.get(index), file, place)));
            }
        }
        placed.sort_by_key(|&(end, ..)| (end.is_none(), end));
        if placed.last().is_some_and(|(end, ..)| end.is_none()) {
            self.push_without_file(RecordedObject::LOST_CALLER);
        }
        let mut copied = 0;
        for (end, file, place) in placed {
            walk.cut = walk.cut.map(|cut| cut + usize::from(end.is_some()));
            let end = end.copied().unwrap_or(self.frames.len());
            walk.frames.extend(&self.frames[std::mem::replace(&mut copied, end)..end]);
            let object = Some(self.files.object(file));
            walk.frames.push(self.tables.names.frame(NamedPlace { object, ..place.clone() }));
        }
        walk.frames.extend(&self.frames[copied..]);
        walk
    }

    /// The kernel follows frame pointers whether or not the code keeps them. Where it does not, the
    /// next address is no caller's but at best an outer one's, so a marker goes between.
    /// Also returns whether a caller was lost so.
    pub fn follow(mut self, chain: &Chain) -> (Vec<Frame>, bool) {
        if chain.in_kernel {
            self.push_without_file(RecordedObject::KERNEL);
        }
        let (mut has_gap, mut lacks_frame) = (false, false);
        let is_exact = chain.origin == ChainOrigin::BranchRecords;
        for (depth, &address) in chain.addresses.iter().enumerate().take(MAX_FRAMES) {
            // Readers step back from a return address into its call, and so they do from this.
            let pc = address.wrapping_add(u64::from(is_exact && depth > 0));
            if depth > 0 && !is_exact && !self.can_return_to(pc) {
                break;
            }
            if lacks_frame {
                has_gap = true;
                self.push_without_file(RecordedObject::LOST_CALLER);
            }
            let step_back = u64::from(!self.frames.is_empty());
            let Some(code) = self.code_at(pc.wrapping_sub(u64::from(depth > 0)), step_back) else {
                break;
            };
            self.push(&code, step_back);
            lacks_frame = match code {
                _ if is_exact => false,
                Code::InFile(file, address) => (self.files.binary(file))
                    .is_some_and(|binary| self.tables.unwinder.lacks_frame(file, binary, address)),
                Code::Generated(_) | Code::Unreadable(_) => false,
            };
            // Further out, a chain is bound to end in the code that started the thread.
            has_gap |= lacks_frame && depth == 0;
        }
        self.ensure_a_frame();
        (self.frames, has_gap)
    }

    fn ensure_a_frame(&mut self) {
        if self.frames.is_empty() {
            self.push_without_file(RecordedObject::UNMAPPED);
        }
    }

    fn push_without_file(&mut self, name: &'static str) {
        let file = self.files.without_file(name);
        self.frames.push(Frame::Native { object: self.files.object(file), address: 0 });
    }

    /// Readers step back one byte from every frame but the first and those after a signal.
    fn push(&mut self, code: &Code, step_back: u64) {
        let frame = match *code {
            Code::InFile(file, address) => Frame::Native {
                object: self.files.object(file),
                address: address.wrapping_add(step_back),
            },
            // Python's trampolines name the functions that are read from its memory anyway.
            Code::Generated(ref named)
                if self.native.is_some() && named.name.starts_with("py::") =>
            {
                return;
            }
            Code::Generated(ref named) => {
                let file = self.files.without_file(RecordedObject::GENERATED);
                self.tables.names.frame(NamedPlace::generated(self.files.object(file), &named.name))
            }
            Code::Unreadable(frame) => frame,
        };
        self.frames.push(frame);
    }

    fn named_at(&mut self, address: u64) -> Option<NamedCode> {
        self.tables.generated.find(self.files, (self.pid, self.time), address)
    }

    fn code_at(&mut self, address: u64, step_back: u64) -> Option<Code> {
        let found = self.spaces.find(self.pid, address);
        let Some((file, offset)) = found.filter(|&(file, _)| self.files.is_file(file)) else {
            if let Some(named) = self.named_at(address) {
                return Some(Code::Generated(named));
            }
            let object = self.files.object(found?.0);
            return Some(Code::Unreadable(Frame::Native { object, address: 0 }));
        };
        let object = self.files.object(file);
        Some(match self.files.binary(file).map(|binary| binary.file.address_of_offset(offset)) {
            Some(Some(address)) => Code::InFile(file, address),
            Some(None) => Code::Unreadable(Frame::Native { object, address: 0 }),
            // The offset lets a report name it, once the user has found the file.
            None => match self.named_at(address) {
                Some(named) => Code::Generated(named),
                None => Code::Unreadable(Frame::Native {
                    object,
                    address: offset.wrapping_add(step_back),
                }),
            },
        })
    }

    /// Code that cannot be read gets the benefit of the doubt.
    fn can_return_to(&mut self, pc: u64) -> bool {
        self.spaces.find(self.pid, pc.wrapping_sub(1)).is_some()
            && self.follows_call(pc) != Some(false)
    }

    /// Returns `None` if `pc` is in no file whose code can be read.
    fn follows_call(&mut self, pc: u64) -> Option<bool> {
        let (file, offset) = self.spaces.find(self.pid, pc.wrapping_sub(1))?;
        self.files.is_file(file).then(|| self.files.object(file))?;
        let binary = self.files.binary(file).filter(|binary| binary.machine_code().is_some())?;
        Some(unwinder::can_return_to(
            binary,
            binary.file.address_of_offset(offset)?.wrapping_add(1),
        ))
    }

    /// Moves a cursor in soprof's own code to the program's. Returns false if the stack ends there.
    fn unwind_stubs(&mut self, cursor: &mut Cursor) -> bool {
        if self.spaces.is_in_gadget(self.pid, cursor.pc()) && cursor.pop_gadget_frame().is_none() {
            return false;
        }
        let Some(stubs) = self.spaces.stubs_at(self.pid, cursor.pc()) else { return true };
        if let Some(origin) = stubs.origin(cursor.pc()) {
            cursor.move_to(origin);
            return true;
        }
        self.push_without_file(RecordedObject::OVERHEAD);
        // On AArch64 a probe calls a routine.
        let mut places = [cursor.pc()].into_iter().chain(cursor.link());
        let probed = places.find_map(|place| stubs.probed_instruction(place));
        if stubs.has_frame_at(cursor.pc()) && cursor.pop_stub_frame().is_none() {
            return false;
        }
        if let Some(instruction) = probed {
            cursor.move_to(instruction);
            return true;
        }
        match cursor.architecture() {
            Architecture::X86_64 => cursor.pop_return_address().is_some(),
            Architecture::Aarch64 => cursor.follow_link().is_some(),
        }
    }

    fn unwind_generated(&mut self, cursor: &mut Cursor, named: &NamedCode) -> Unwound {
        let spaces = self.spaces;
        let top = cursor.top_of_stack().and_then(|word| spaces.find(self.pid, word));
        let mut is_return_address = |word| self.follows_call(word) == Some(true);
        match frame_pointers::unwind(cursor, named, top.is_some(), &mut is_return_address) {
            Some(()) => Unwound::LikelyCaller,
            None => Unwound::Truncated,
        }
    }

    fn step(&mut self, cursor: &mut Cursor, code: &Code) -> Unwound {
        let (file, address) = match *code {
            Code::InFile(file, address) => (file, address),
            Code::Generated(ref named) => return self.unwind_generated(cursor, named),
            Code::Unreadable(_) => return Unwound::Truncated,
        };
        let lacks_rules = |binary| self.tables.unwinder.lacks_rules(file, binary, address);
        // A runtime's own stubs, such as V8's builtins, are in its file and in its map.
        if self.files.binary(file).is_some_and(lacks_rules)
            && let Some(named) = self.named_at(cursor.instruction())
        {
            return self.unwind_generated(cursor, &named);
        }
        let Some(binary) = self.files.binary(file) else { return Unwound::Truncated };
        self.tables.unwinder.step(cursor, file, binary, address)
    }

    fn reach_outermost(&mut self, mut cursor: Cursor) -> bool {
        let mut follows_signal = false;
        // The frames beyond this number were worked out from the code, and are not confirmed yet.
        let mut certain = None;
        while self.frames.len() < MAX_FRAMES {
            if cursor.is_interrupted && !self.unwind_stubs(&mut cursor) {
                break;
            }
            follows_signal &= cursor.is_interrupted;
            let step_back = u64::from(!self.frames.is_empty() && !follows_signal);
            let Some(code) = self.code_at(cursor.instruction(), step_back) else { break };
            if let Code::InFile(file, address) = code
                && let Some(binary) = self.files.binary(file)
            {
                let after = address.wrapping_add(1);
                if certain.is_some() && !unwinder::can_return_to(binary, after) {
                    break;
                }
                if !cursor.is_interrupted
                    && self.tables.unwinder.is_coroutine_base(file, binary, after)
                {
                    self.push(&Code::InFile(file, after), step_back);
                    return true;
                }
            }
            self.push(&code, step_back);
            self.native.iter_mut().for_each(|all| all.push((self.frames.len(), cursor.frame())));
            match self.step(&mut cursor, &code) {
                Unwound::Caller => certain = None,
                Unwound::LikelyCaller => certain = certain.or(Some(self.frames.len())),
                Unwound::Outermost => return true,
                Unwound::Truncated => break,
            }
            follows_signal = cursor.is_interrupted;
        }
        self.frames.truncate(certain.unwrap_or(usize::MAX));
        false
    }
}
