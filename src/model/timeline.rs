//! When each stack was seen, and in which thread, for a page that selects on those.

#[derive(Clone, Debug, Default)]
pub struct Timeline {
    /// Their names and IDs, most samples first.
    pub threads: Vec<String>,
    pub bucket_seconds: f64,
    pub moments: Vec<Moment>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment {
    /// An index into the profile's stacks.
    pub stack: usize,
    pub thread: usize,
    pub bucket: u32,
    pub samples: u64,
}
