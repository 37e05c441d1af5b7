//! An R function has no name of its own. Like Rprof, we take the one that it was called by.

use rustc_hash::FxHashMap;

use super::objects::{CALL, CAR, CDR, CLOSURE, ENVIRONMENT, Heap, PAIR, TAG};

const ANONYMOUS: &str = "<Anonymous>";
/// Functions are hardly ever nested more deeply in their source.
const MAX_ENCLOSURES: usize = 20;

pub struct Names {
    base_namespace: u64,
    /// The package of each environment that this stack has led to.
    packages: FxHashMap<u64, Option<String>>,
}

impl Names {
    pub fn new(base_namespace: u64) -> Self {
        Self { base_namespace, packages: FxHashMap::default() }
    }

    /// Returns a name such as `r::stats::median`.
    pub fn of_closure(&mut self, heap: &mut Heap, closure: u64, call: u64) -> Option<String> {
        let environment = heap.field(closure, CLOSURE, TAG)?;
        let name = called_name(heap, call).unwrap_or_else(|| ANONYMOUS.into());
        Some(match self.package(heap, environment, MAX_ENCLOSURES) {
            Some(package) => format!("r::{package}::{name}"),
            None => format!("r::{name}"),
        })
    }

    /// The global environment is enclosed by the attached packages, of which none is a namespace.
    fn package(&mut self, heap: &mut Heap, environment: u64, steps_left: usize) -> Option<String> {
        if environment == self.base_namespace {
            return Some("base".into());
        } else if let Some(known) = self.packages.get(&environment) {
            return known.clone();
        }
        let facts = heap.variable(environment, ".__NAMESPACE__.");
        let own =
            facts.and_then(|at| heap.variable(at, "spec")).and_then(|at| heap.first_string(at));
        let package = own.or_else(|| {
            let global = heap.field(self.base_namespace, ENVIRONMENT, CDR)?;
            let enclosure =
                heap.field(environment, ENVIRONMENT, CDR).filter(|_| environment != global)?;
            self.package(heap, enclosure, steps_left.checked_sub(1)?)
        });
        self.packages.entry(environment).or_insert(package).clone()
    }
}

/// Knows `f()`, `package::f()` and `object$f()`.
fn called_name(heap: &mut Heap, call: u64) -> Option<String> {
    let callee = heap.field(call, CALL, CAR)?;
    let Some(operands) = heap.field(callee, CALL, CDR) else { return heap.symbol_name(callee) };
    let second = heap.field(operands, PAIR, CDR)?;
    let [operator, left, right] = [(callee, CALL), (operands, PAIR), (second, PAIR)]
        .map(|(pair, of_type)| heap.field(pair, of_type, CAR).and_then(|at| heap.symbol_name(at)));
    match &*operator? {
        "::" | ":::" => right,
        "$" => Some(format!("{}${}", left?, right?)),
        _ => None,
    }
}
