//! Finds the perf maps of the processes in a perf.data: beside it, or else in `/tmp`.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use nix::unistd::{geteuid, gethostname};
use rustc_hash::FxHashSet;

use crate::input::perf_map::{self, Distrusted, Writer};

const TMP: &str = "/tmp";
/// After its last sample, perf may take this long to finish the file.
const FINISHING: Duration = Duration::from_secs(60);

pub struct PerfMaps<'c> {
    pub data: &'c Path,
    pub host: Option<&'c str>,
    /// Gives the time of the last event, in nanoseconds.
    pub end: &'c dyn Fn() -> u64,
    pub tried: FxHashSet<(u32, Option<u64>)>,
    pub distrusted: Option<Distrusted>,
}

impl PerfMaps<'_> {
    pub fn read(&mut self, pid: u32, started: Option<u64>, from: u64) -> Vec<u8> {
        if !self.tried.insert((pid, started)) {
            return Vec::new();
        }
        let folder = self.data.with_file_name(".").canonicalize().unwrap_or_default();
        let beside = perf_map::path_in(&folder, pid);
        let is_shared = folder.metadata().is_ok_and(|folder| folder.mode() & 0o002 != 0);
        let is_this_host =
            self.host.is_none_or(|host| gethostname().is_ok_and(|ours| ours == host));
        let text = if self.data.is_file() && beside.exists() && !is_shared {
            perf_map::read(&beside, from, || None).map(|text| [text, vec![b'\n']].concat())
        } else if is_this_host {
            perf_map::read(&perf_map::path_in(Path::new(TMP), pid), from, || {
                Some(self.writer(started))
            })
        } else {
            Ok(Vec::new())
        };
        text.unwrap_or_else(|distrusted| {
            self.distrusted.get_or_insert(distrusted);
            Vec::new()
        })
    }

    /// perf's clock is not the calendar's, so the file's own time must tie the two together.
    fn writer(&self, started: Option<u64>) -> Writer {
        let file = self.data.metadata().ok().filter(|file| file.is_file());
        let written = file.as_ref().and_then(|file| file.modified().ok());
        let written = written.unwrap_or_else(SystemTime::now);
        let age = started.filter(|&time| time > 0).map(|time| (self.end)().saturating_sub(time));
        let born = age.and_then(|age| written.checked_sub(Duration::from_nanos(age) + FINISHING));
        let user = file.map_or(geteuid().as_raw(), |file| file.uid());
        Writer { user, life: born.unwrap_or(SystemTime::UNIX_EPOCH)..=written }
    }
}
