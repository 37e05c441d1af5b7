//! Random C libraries, and the calls that they make, worked out from their source.

use std::collections::{BTreeMap, BTreeSet};

/// The program calls this many functions, which are always exported.
const ENTRY_POINTS: usize = 2;
const ROUNDS: u32 = 12;
/// Each call passes one less, and none is made at 0. So any graph ends.
const DEPTH: u32 = 4;

pub struct Dice(u64);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % limit
    }
}

struct Call {
    callee: usize,
    by_pointer: bool,
    /// Then the compiler can make it a jump.
    returns_at_once: bool,
    /// It is made where `x` is a multiple of this.
    period: u32,
}

struct Function {
    linkage: &'static str,
    calls: Vec<Call>,
}

pub struct Program(Vec<Function>);

/// The number of calls by caller and callee.
#[derive(Debug, Default)]
pub struct Truth(BTreeMap<(String, String), u64>);

impl Program {
    pub fn random(dice: &mut Dice) -> Self {
        const LINKAGES: [&str; 6] =
            ["", "", "", "", "static", "__attribute__((visibility(\"hidden\")))"];
        let count = 4 + dice.below(7);
        let mut functions = Vec::new();
        for index in 0..count {
            let mut calls = Vec::new();
            for _ in 0..dice.below(4) {
                // Mostly onward, as in real code.
                let first = if dice.below(6) == 0 { 0 } else { (index + 1).min(count - 1) };
                calls.push(Call {
                    callee: first + dice.below(count - first),
                    by_pointer: dice.below(6) == 0,
                    returns_at_once: dice.below(2) == 0,
                    period: [1, 1, 2, 3, 1000][dice.below(5)],
                });
            }
            let linkage = if index < ENTRY_POINTS { "" } else { LINKAGES[dice.below(6)] };
            functions.push(Function { linkage, calls });
        }
        Self(functions)
    }

    pub fn has(name: &str) -> bool {
        name.strip_prefix('f').is_some_and(|number| number.parse::<u32>().is_ok())
    }

    pub fn library(&self) -> String {
        let head = |index: usize| {
            let linkage = self.0[index].linkage;
            format!("__attribute__((noipa, used)) {linkage} int f{index}(int x, int depth)")
        };
        let mut lines = vec!["static volatile int work;".to_owned()];
        // ld.so profiles no library without a PLT.
        lines.push("int getpid(void); int needs_plt(void) { return getpid() + 1; }".into());
        lines.extend((0..self.0.len()).map(|index| head(index) + ";"));
        let calls = self.0.iter().flat_map(|function| &function.calls);
        for at in BTreeSet::from_iter(calls.filter(|call| call.by_pointer).map(|call| call.callee))
        {
            lines.push(format!("static int (*volatile pointer{at})(int, int) = f{at};"));
        }
        for (index, function) in self.0.iter().enumerate() {
            lines.push(format!("{} {{\n  work++;", head(index)));
            for Call { callee, by_pointer, returns_at_once, period } in &function.calls {
                let name = if *by_pointer { "pointer" } else { "f" };
                let use_of_it = if *returns_at_once { "return" } else { "work +=" };
                lines.push(format!(
                    "  if (depth && x % {period} == 0) {use_of_it} {name}{callee}(x + 1, depth - 1);"
                ));
            }
            lines.push("  return work;\n}".into());
        }
        lines.join("\n")
    }

    pub fn main() -> String {
        let each = |text: fn(usize) -> String| (0..ENTRY_POINTS).map(text).collect::<String>();
        format!(
            "{} int main(void) {{ for (int x = 1; x <= {ROUNDS}; x++) {{ {} }} }}",
            each(|index| format!("int f{index}(int, int);")),
            each(|index| format!("f{index}(x, {DEPTH});"))
        )
    }

    pub fn truth(&self) -> Truth {
        let mut truth = Truth::default();
        for x in 1..=ROUNDS {
            for index in 0..ENTRY_POINTS {
                self.call("<outside>", index, x, DEPTH, &mut truth);
            }
        }
        truth
    }

    fn call(&self, caller: &str, index: usize, x: u32, depth: u32, truth: &mut Truth) {
        let name = format!("f{index}");
        *truth.0.entry((caller.into(), name.clone())).or_default() += 1;
        for call in &self.0[index].calls {
            if depth > 0 && x.is_multiple_of(call.period) {
                self.call(&name, call.callee, x + 1, depth - 1, truth);
                if call.returns_at_once {
                    return;
                }
            }
        }
    }
}

impl Truth {
    /// Those that ran.
    pub fn functions(&self) -> BTreeSet<&str> {
        self.0.keys().map(|(_, callee)| callee.as_str()).collect()
    }

    pub fn calls(&self, caller: &str, callee: &str) -> u64 {
        self.0.get(&(caller.into(), callee.into())).copied().unwrap_or(0)
    }

    pub fn calls_from_others(&self, callee: &str) -> u64 {
        let pairs = self.0.iter().filter(|((from, to), _)| to == callee && from != callee);
        pairs.map(|(_, count)| count).sum()
    }
}
