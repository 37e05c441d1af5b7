//! A program with a loader and libraries on the scripted kernel. Its threads run one instruction at a
//! time, so a test can let anything happen between two of them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::rc::Rc;

use nix::libc;
use tempfile::TempDir;

use crate::elf::{Architecture::X86_64, ElfFile};
use crate::patch::{self, Cpu, Memory};
use crate::record::kernel::registers::x86;
use crate::record::kernel::{Call, Kernel, Position, Registers, Scripted, Stop, Tid};
use crate::record::outbox::Outbox;
use crate::record::probes::Probes;
use crate::record::request::Sampling;
use crate::record::session::recorder::{Recorder, Tracer};
use crate::unwind::{Counts, EventKind};

pub const MAIN: Tid = 10;
/// The program's only call returns here.
pub const CALLER: u64 = Scripted::START.pc;
pub const LIBRARY: u64 = 0x5000_0000;
pub const PLUGIN: u64 = 0x4000_0000;
const LOADER: u64 = 0x6000_0000;
const PAGE: u64 = 4096;

const MACROS: &str = r"
    .macro function name; .p2align 4; .globl \name; .protected \name; .type \name, @function
    \name: .cfi_startproc; .endm
    .macro end name; .cfi_endproc; .size \name, . - \name; .endm";
const LOADER_CODE: &str = "function _dl_debug_state; ret; end _dl_debug_state; .p2align 4";
/// `odd` reads the flags and the red zone that it is entered with, as a part of a function may.
/// `opaque` starts with a store that other threads may watch, so soprof does not interpret it.
const LIBRARY_CODE: &str = "
    function sum; lea (%rdi,%rsi), %rax; add $1, %rax; ret; end sum
    function odd; setb %al; movzbl %al, %eax; add -8(%rsp), %rax; add -128(%rsp), %rax; ret; end odd
    function opaque; mov %rdi, (%rcx); mov %rdi, %rax; ret; end opaque
    function wrapper; add $2, %rdi; sub $1, %rsi; {disp32} jmp sum; end wrapper
    function dispatch; add $2, %rdi; sub $1, %rsi; mov %rdx, %rax; jmp *%rax; end dispatch";
/// Its counters do not fit into the slots that were made for the library.
const PLUGIN_CODE: &str = r".irpc a, 0123456789; .irpc b, 0123456789; .irpc c, 0123
    function f\a\b\c; mov $7, %eax; ret; end f\a\b\c; .endr; .endr; .endr";

/// The lines of `/proc/PID/maps`, by their addresses.
type Maps = Rc<RefCell<BTreeMap<u64, String>>>;

pub struct Files {
    folder: TempDir,
    pub sampling: Sampling,
}

impl Files {
    pub fn build() -> Self {
        let counted = Some(vec!["libx.so".into(), "plugin.so".into()]);
        let sampling = Sampling { counted, ..Sampling::default() };
        let files = Self { folder: tempfile::tempdir().unwrap(), sampling };
        for (name, code) in
            [("ld.so", LOADER_CODE), ("libx.so", LIBRARY_CODE), ("plugin.so", PLUGIN_CODE)]
        {
            std::fs::write(files.path("x.s"), format!("{MACROS}\n{code}\n")).unwrap();
            let mut cc = Command::new("cc");
            cc.args(["-shared", "-nostdlib", "x.s", "-o", name]).current_dir(&files.folder);
            assert!(cc.status().unwrap().success());
        }
        files
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Returns the ELF address of a function, which is its offset too.
    pub fn address(&self, file: &str, function: &str) -> u64 {
        let content = std::fs::read(self.path(file)).unwrap();
        let file = ElfFile::parse(&content).unwrap();
        file.dynamic.exports().find(|(name, _)| *name == function.as_bytes()).unwrap().1
    }

    fn with_kernel<T>(&self, entered: Option<Call>, test: impl FnOnce(Program) -> T) -> T {
        let kernel = Scripted::new(X86_64);
        let outbox = Outbox::new(&kernel);
        kernel.add_task(MAIN, MAIN, 1);
        kernel.task(MAIN).status.caught_signals = 1 << (libc::SIGUSR1 - 1);
        let maps = Maps::new(RefCell::new([(Scripted::VDSO.start, kernel.maps.take())].into()));
        answer_calls(
            &kernel,
            maps.clone(),
            entered,
            !self.sampling.latency.is_empty() || self.sampling.pid.is_some(),
        );
        let program =
            Program { kernel: &kernel, recorder: None, outbox: &outbox, files: self, maps };
        program.map("ld.so", LOADER, "r-xp");
        test(program)
    }

    /// Starts the program, whose loader has yet to load anything.
    pub fn start<T>(&self, test: impl FnOnce(Program) -> T) -> T {
        self.with_kernel(Some((libc::SYS_execve, [0; 6])), |mut program| {
            program.trace(Tracer::of_child(program.kernel, MAIN).unwrap());
            program.kernel.exec(MAIN);
            program.serve();
            test(program)
        })
    }

    /// Starts the program with its library, and without soprof.
    pub fn start_alone<T>(&self, test: impl FnOnce(Program) -> T) -> T {
        self.with_kernel(None, |program| {
            program.map("libx.so", LIBRARY, "r-xp");
            test(program)
        })
    }

    /// Starts the program, and lets it load the library.
    pub fn start_linked<T>(&self, test: impl FnOnce(Program) -> T) -> T {
        self.start(|mut program| {
            program.load("libx.so", LIBRARY);
            test(program)
        })
    }
}

/// Lets threads make the system calls that soprof sets up. One has `entered` a call already. With
/// `can_be_held`, the main thread also takes an interrupt while soprof waits for that.
fn answer_calls(kernel: &Scripted, maps: Maps, entered: Option<Call>, can_be_held: bool) {
    kernel.while_waiting(move |kernel| {
        let Some(tid) = kernel.following_calls() else {
            if can_be_held {
                kernel.deliver_interrupt(MAIN);
            }
            return answer_calls(kernel, maps, entered, can_be_held);
        };
        let Some((number, [start, length, ..])) = entered else {
            return answer_calls(kernel, maps, kernel.enter_call(tid), can_be_held);
        };
        let result = match number {
            libc::SYS_mmap if start != 0 => {
                let line = format!("{start:x}-{:x} r-xp 0 00:00 0\n", start + length);
                set_line(kernel, &maps, start, line);
                start
            }
            libc::SYS_mmap | libc::SYS_mremap => Scripted::SHARED_FILE,
            _ => 0,
        };
        kernel.leave_call(tid, result as i64);
        answer_calls(kernel, maps, None, can_be_held);
    });
}

fn set_line(kernel: &Scripted, maps: &Maps, start: u64, line: String) {
    maps.borrow_mut().insert(start, line);
    kernel.maps.replace(maps.borrow().values().cloned().collect());
}

pub struct Program<'k> {
    pub kernel: &'k Scripted,
    /// This is `None` once soprof has died.
    pub recorder: Option<Recorder<'k>>,
    outbox: &'k Outbox<'k>,
    files: &'k Files,
    maps: Maps,
}

impl<'k> Program<'k> {
    fn trace(&mut self, tracer: Tracer<'k>) -> &mut Recorder<'k> {
        let probes = Probes::new(self.kernel, self.outbox, &self.files.sampling);
        self.recorder.insert(Recorder::new(tracer, self.outbox, None, Some(probes)))
    }

    pub fn attach(&mut self) {
        let (tracer, found) = Tracer::attach(self.kernel, MAIN).unwrap();
        let recorder = self.trace(tracer);
        recorder.handle(found);
        recorder.attach_probes(MAIN).unwrap();
    }

    /// Returns the code of the loader and of the library.
    pub fn code(&self) -> [Vec<u8>; 2] {
        [LOADER, LIBRARY].map(|bias| self.kernel.read(MAIN, bias + PAGE, PAGE as usize))
    }

    /// Maps a file's code, without a word to the hook.
    pub fn map(&self, name: &str, bias: u64, access: &str) {
        let path = self.files.path(name);
        let content = std::fs::read(&path).unwrap();
        let file = ElfFile::parse(&content).unwrap();
        let code = file.loads().find(|at| at.is_executable()).unwrap();
        let (start, offset, length) = (bias + code.p_vaddr, code.p_offset, code.p_filesz);
        self.kernel.store(start, &content[offset as usize..][..length as usize]);
        let (end, inode) = ((start + length).next_multiple_of(PAGE), name.len());
        let path = path.display();
        let line = format!("{start:x}-{end:x} {access} {offset:x} 08:01 {inode} {path}\n");
        set_line(self.kernel, &self.maps, start, line);
    }

    /// Replaces the line of the maps for the library's code, which is its second page.
    pub fn remap_library(&self, line: &str) {
        set_line(self.kernel, &self.maps, LIBRARY + PAGE, line.into());
    }

    pub fn load(&mut self, name: &str, bias: u64) {
        self.map(name, bias, "r-xp");
        self.enter_hook();
        self.run(MAIN);
    }

    pub fn hook(&self) -> u64 {
        LOADER + self.files.address("ld.so", "_dl_debug_state")
    }

    pub fn enter_hook(&self) {
        self.enter(MAIN, self.hook(), 0);
    }

    /// Calls the code at `pc`, with `third` as its third argument. The other registers and the red
    /// zone get values that tell them apart, and the carry flag is set.
    pub fn enter(&self, tid: Tid, pc: u64, third: u64) {
        // A probe may copy the rest of the page.
        let stack_pointer = Scripted::START.stack_pointer - (u64::from(tid) << 16) - 16;
        self.kernel.store_words(stack_pointer - 128, &Vec::from_iter((1..=16).chain([CALLER])));
        let general = std::array::from_fn(|at| if at == 1 { third } else { 100 * at as u64 });
        let registers = &mut self.kernel.task(tid).registers;
        *registers =
            registers.with_general(&general).with(x86::FLAGS, 1).at(Position { pc, stack_pointer });
    }

    pub fn add_thread(&mut self, tid: Tid) {
        self.kernel.add_task(tid, MAIN, 1);
        let inherited = self.registers(MAIN);
        self.kernel.task(tid).registers = inherited;
        self.kernel.stop(tid, Stop::Interrupt);
        self.serve();
    }

    pub fn registers(&self, tid: Tid) -> Registers {
        self.kernel.task(tid).registers
    }

    pub fn pc(&self, tid: Tid) -> u64 {
        self.registers(tid).position().pc
    }

    /// Lets soprof deal with what has happened. Only the threads `that_run` take its interrupts.
    pub fn serve_threads(&mut self, that_run: &[Tid]) {
        for &tid in that_run {
            self.kernel.deliver_interrupt(tid);
        }
        self.recorder.iter_mut().for_each(Recorder::serve);
    }

    pub fn serve(&mut self) {
        self.serve_threads(&[MAIN]);
    }

    /// Runs at most this many instructions, unseen by soprof. Returns whether the call has returned.
    pub fn step(&self, tid: Tid, count: usize) -> bool {
        let registers = self.registers(tid);
        let mut cpu = Cpu {
            pc: registers.position().pc,
            general: registers.for_unwinding().values.map(Option::unwrap_or_default),
            flags: registers[x86::FLAGS],
            gs_base: registers[x86::GS_BASE],
            ..Cpu::default()
        };
        for _ in 0..count {
            if cpu.pc != CALLER {
                self.kernel.pass_time(1);
                cpu.ticks = Some(self.kernel.now());
                let code = self.kernel.read(tid, cpu.pc, 15);
                patch::interpret(X86_64, &code, false, &mut cpu, &mut Access(self.kernel, tid))
                    .unwrap_or_else(|| panic!("{code:02x?} at {:#x}", cpu.pc));
            }
        }
        let after = registers.with_general(&cpu.general).with(x86::FLAGS, cpu.flags);
        self.kernel.task(tid).registers = after.at(Position { pc: cpu.pc, ..after.position() });
        cpu.pc == CALLER
    }

    /// Runs until the call returns, with soprof beside it. Returns all that the caller can see.
    pub fn run(&mut self, tid: Tid) -> (Registers, Vec<u8>) {
        let has_returned = (0..100).any(|_| {
            self.serve_threads(&[tid]);
            self.step(tid, 20)
        });
        assert!(has_returned, "it hangs at {:#x}", self.pc(tid));
        let registers = self.registers(tid).with(x86::GS_BASE, 0);
        (registers, self.kernel.read(tid, registers.position().stack_pointer - 136, 136))
    }

    pub fn signal(&mut self, tid: Tid) {
        self.kernel.stop(tid, Stop::Signal(libc::SIGUSR1));
        self.serve_threads(&[]);
    }

    /// This is the end of `sigreturn`, if soprof has asked to see that.
    pub fn return_from_handler(&mut self, tid: Tid) {
        if self.kernel.following_calls() == Some(tid) {
            let registers = self.registers(tid);
            self.kernel.task(tid).registers = registers.with(x86::ORIG_RAX, u64::MAX);
            self.kernel.stop(tid, Stop::Syscall);
            self.serve_threads(&[]);
            let after = self.registers(tid).with(x86::ORIG_RAX, registers[x86::ORIG_RAX]);
            self.kernel.task(tid).registers = after;
        }
    }

    /// Returns the timed and the untimed calls of all functions.
    pub fn timed_calls(&mut self) -> [u64; 2] {
        self.recorder.as_mut().unwrap().probes.as_mut().unwrap().report();
        let Some(EventKind::Timings(timings)) = self.outbox.take().pop().map(|event| event.kind)
        else {
            panic!()
        };
        let all = timings.functions.iter().map(|function| &function.latency);
        [all.clone().map(|at| at.calls).sum(), all.map(|at| at.untimed).sum()]
    }

    pub fn counts(&mut self) -> Counts {
        self.recorder.as_mut().unwrap().probes.as_mut().unwrap().report();
        match self.outbox.take().pop().map(|event| event.kind) {
            Some(EventKind::Counts(counts)) => *counts,
            _ => Counts::default(),
        }
    }
}

struct Access<'k>(&'k Scripted, Tid);

impl Memory for Access<'_> {
    fn load(&mut self, address: u64, size: usize) -> Option<u64> {
        Some(self.0.read_word(self.1, address)? & u64::MAX >> (64 - 8 * size))
    }

    fn store(&mut self, address: u64, size: usize, value: u64) -> Option<()> {
        self.0.write(self.1, address, &value.to_le_bytes()[..size]).ok()
    }
}
