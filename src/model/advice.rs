//! The facts behind the notes that give advice.

/// The most that a piece of advice could save in one object.
#[derive(Clone, Debug, PartialEq)]
pub struct Saving {
    pub object: String,
    /// How often the costly thing happens there.
    pub count: u64,
    pub seconds: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PltCost {
    /// The share of the time in an object's stubs, and whether those mostly lead back into it.
    Sampled { percent: f64, is_inward: bool },
    /// The calls from a counted object to itself.
    Counted { calls: u64 },
}

/// The function in which a team's busiest thread is furthest from the mean.
#[derive(Clone, Debug, PartialEq)]
pub struct Imbalance {
    pub threads: u64,
    pub function: String,
    /// That thread's hottest line in the function.
    pub line: Option<UsersLine>,
    pub tid: u32,
    pub seconds: f64,
    pub mean_seconds: f64,
    pub spinning_percent: f64,
}

/// A line that is in no standard header.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct UsersLine {
    pub file: String,
    pub line: u32,
    /// The name of the inlined function that it belongs to, if any.
    pub inlined: Option<String>,
}
