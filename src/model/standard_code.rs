//! Tells the standard libraries of C, C++ and Fortran from the code that a user can change.

use super::{FunctionKind, Object, RecordedObject};
use crate::paths::{base_name, is_dynamic_linker, is_library_name};

const LIBRARIES: [&str; 12] = [
    "libc",
    "libdl",
    "libm",
    "libmvec",
    "libpthread",
    "libgcc_s",
    "libstdc++",
    "libc++",
    "libc++abi",
    "libgfortran",
    RecordedObject::KERNEL,
    RecordedObject::VDSO,
];
/// How the mangled names in `std` and `__gnu_cxx` start.
const NAMESPACES: [&str; 5] = ["_ZSt", "_ZNSt", "_ZNKSt", "_ZN9__gnu_cxx", "_ZNK9__gnu_cxx"];
/// A template with a lambda of gcc or clang among its arguments, or the body of a `std::function`.
const CALLBACKS: [&str; 4] = ["Ul", "$_", "_Function_handler", "6__func"];

/// Whether `file` is a header of the system or of a standard library.
pub fn is_standard_header(file: &str) -> bool {
    const FOLDERS: [&str; 5] =
        ["/usr/include/", "/include/c++/", "/lib/gcc/", "/lib/clang/", "/rustc/"];
    FOLDERS.iter().any(|folder| file.contains(folder))
}

/// The kernel and ld.so count too, since they also work only for their callers.
pub fn is_standard_library(object: &Object) -> bool {
    let name = base_name(&object.path);
    is_dynamic_linker(&object.path) || LIBRARIES.iter().any(|known| is_library_name(name, known))
}

/// Whether `symbol` is an instance of a standard C++ template, which lies in the user's library. One
/// that may have inlined the user's callback is not.
pub fn is_standard_template(symbol: Option<&str>) -> bool {
    symbol.is_some_and(|symbol| {
        NAMESPACES.iter().any(|start| symbol.starts_with(start))
            && !CALLBACKS.iter().any(|part| symbol.contains(part))
    })
}

/// Whether a function's time is best explained by its caller: standard code, a PLT stub, or unknown code.
pub fn is_standard_code(kind: FunctionKind, object: Option<&Object>, symbol: Option<&str>) -> bool {
    matches!(kind, FunctionKind::Plt | FunctionKind::Unknown)
        || object.is_some_and(is_standard_library)
        || is_standard_template(symbol)
}
