//! A Rust library. Its own calls bypass the PLT, so ld.so counts none of them.

mod kernel {
    #[inline(never)]
    pub fn churn(turns: usize) -> u32 {
        (0..turns).fold(1, |x: u32, _| std::hint::black_box(x.wrapping_mul(1_664_525) + 1))
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn never_called() -> u32 {
    7
}

#[unsafe(no_mangle)]
pub extern "C" fn run(turns: usize) -> u32 {
    kernel::churn(turns) ^ 1
}
