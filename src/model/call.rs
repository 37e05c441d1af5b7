//! An edge of the call graph, and how JSON spells it.

use serde::{Deserialize, Serialize};

use super::{FunctionId, Line};

/// An edge of the call graph.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "StoredCall", into = "StoredCall")]
#[non_exhaustive]
pub struct Call {
    /// `None` stands for all callers outside the library.
    pub caller: Option<FunctionId>,
    /// The function called.
    pub callee: FunctionId,
    /// How the call is known.
    pub origin: Origin,
    /// The number of calls, where they were counted.
    pub count: Option<u64>,
    /// The part of the callee's total that this caller is charged.
    pub samples: f64,
    /// Callers share a callee's time in proportion to this.
    pub(crate) weight: f64,
    pub(crate) role: CallRole,
    /// The line of a call site, in the caller's file.
    pub(crate) line: Option<u32>,
    /// The counted instructions that this caller is charged, as estimated from the calls.
    pub(crate) instructions: f64,
}

impl Call {
    pub(crate) fn is_only_possible(&self) -> bool {
        self.role == CallRole::Possible
    }

    pub(crate) fn is_recursive(&self) -> bool {
        self.caller == Some(self.callee)
    }
}

/// How a call is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Origin {
    /// The recorder counted it.
    Counted,
    /// The recorder counted it for the caller's caller, and the machine code shows the jump.
    Tail,
    /// The machine code shows it.
    Inferred,
    /// Samples show it.
    Sampled,
    /// The recorder counted it, but it may have passed through other functions by tail calls.
    Indirect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallRole {
    Plain,
    /// The caller could have made this call, but nothing shows that it did.
    Possible,
    /// Stacks were cut where they enter a library, and this call stands for all that was cut off.
    EntryPoint,
}

/// Schema 1 has no field for the role. It gives a possible call the weight 0, and an entry point
/// is a sampled call without a caller.
#[derive(Serialize, Deserialize)]
struct StoredCall {
    caller: Option<FunctionId>,
    callee: FunctionId,
    origin: Origin,
    count: Option<u64>,
    samples: f64,
    weight: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    line: Option<u32>,
}

/// Keeps a real caller that is charged nothing from being read back as a possible one.
const MIN_STORED_WEIGHT: f64 = 1e-9;

impl From<Call> for StoredCall {
    fn from(call: Call) -> Self {
        let weight = match call.role {
            CallRole::Possible => 0.0,
            _ if call.is_recursive() => call.weight,
            _ => call.weight.max(MIN_STORED_WEIGHT),
        };
        let Call { caller, callee, origin, count, samples, line, .. } = call;
        Self { caller, callee, origin, count, samples, weight: Some(weight), line }
    }
}

impl From<StoredCall> for Call {
    fn from(stored: StoredCall) -> Self {
        let StoredCall { caller, callee, origin, count, samples, weight, line } = stored;
        let weight = weight.unwrap_or(count.map_or(samples, |count| count as f64));
        let role = match (origin, caller) {
            (Origin::Inferred, _) if weight == 0.0 => CallRole::Possible,
            (Origin::Sampled, None) => CallRole::EntryPoint,
            _ => CallRole::Plain,
        };
        Self { caller, callee, origin, count, samples, weight, role, line, instructions: 0.0 }
    }
}

/// The part of a call that one line of its caller makes.
#[derive(Clone, Debug)]
pub struct CallSite {
    pub caller: FunctionId,
    pub callee: FunctionId,
    pub line: Option<u32>,
    /// The line that really makes the call, if that is in code which is inlined at `line`.
    pub inlined: Option<Line>,
    pub samples: u64,
    pub count: Option<u64>,
}

/// A line of one of the user's libraries, with the time in a function outside them that it calls.
#[derive(Clone, Debug)]
pub struct CallingLine {
    pub caller: FunctionId,
    /// This is the innermost line.
    pub line: Option<Line>,
    pub callee: FunctionId,
    pub samples: u64,
}

/// A line of a script, with the time in it and in the installed code that it calls.
#[derive(Clone, Debug)]
pub struct ScriptLine {
    pub function: FunctionId,
    pub line: Option<Line>,
    pub samples: u64,
    /// The busiest function in the library that has most of that time. For time in the interpreter, it is the
    /// installed function that the line called, or `None` if the line called none.
    pub native: Option<FunctionId>,
    pub native_samples: u64,
    /// Only the costliest line can have this.
    pub caller: Option<ScriptCaller>,
}

/// Of the user's lines that call a script's function, the one with most of a line's samples. There is
/// none unless there are several.
#[derive(Clone, Debug)]
pub struct ScriptCaller {
    pub function: FunctionId,
    pub line: Line,
    pub samples: u64,
}
