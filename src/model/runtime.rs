//! The libraries that run parallel work, and wait for it by spinning.

use super::Object;
use crate::paths::base_name;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    GnuOpenMp,
    /// Intel's runtime is the same code.
    LlvmOpenMp,
    OpenBlas,
    Mpich,
    OpenMpi,
    /// Either MPI may leave the transport to it.
    Ucx,
}

/// Wheels rename their libraries, so only the start of a name counts. MPICH's may also be `libmpi.so.12`.
const NAMES: [(&str, Runtime); 12] = [
    ("libgomp", Runtime::GnuOpenMp),
    ("libomp", Runtime::LlvmOpenMp),
    ("libiomp", Runtime::LlvmOpenMp),
    ("libopenblas", Runtime::OpenBlas),
    ("libscipy_openblas", Runtime::OpenBlas),
    ("libmpich", Runtime::Mpich),
    ("libmpi.so.12", Runtime::Mpich),
    ("libmpi.", Runtime::OpenMpi),
    ("libopen-pal", Runtime::OpenMpi),
    ("mca_", Runtime::OpenMpi),
    ("libucp.", Runtime::Ucx),
    ("libuct", Runtime::Ucx),
];

impl Object {
    pub(crate) fn is_mpi(&self) -> bool {
        Runtime::of(&self.path).is_some_and(Runtime::is_mpi)
    }
}

impl Runtime {
    pub fn of(path: &str) -> Option<Self> {
        let name = base_name(path);
        NAMES
            .iter()
            .find(|known| name.starts_with(known.0))
            .map(|known| known.1)
            .filter(|_| !name.starts_with("libomptarget"))
    }

    pub fn is_openmp(self) -> bool {
        matches!(self, Self::GnuOpenMp | Self::LlvmOpenMp)
    }

    pub fn is_mpi(self) -> bool {
        matches!(self, Self::Mpich | Self::OpenMpi | Self::Ucx)
    }
}
