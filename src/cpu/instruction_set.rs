//! Chooses the instruction set at run time.

use fearless_simd::Level;

/// The instruction set that the kernels run on.
#[derive(Clone, Copy, Debug)]
pub enum Cpu {
    #[cfg(target_arch = "x86_64")]
    Avx512(fearless_simd::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::Avx2),
    /// What every processor of the architecture has.
    Baseline(Baseline),
}

cfg_select! {
    target_arch = "x86_64" => {
        type Baseline = fearless_simd::Sse2;
        const BASELINE: (&str, fn(Level) -> Option<Baseline>) = ("SSE2", Level::as_sse2);
    }
    target_arch = "aarch64" => {
        type Baseline = fearless_simd::Neon;
        const BASELINE: (&str, fn(Level) -> Option<Baseline>) = ("NEON", Level::as_neon);
    }
    _ => {
        type Baseline = fearless_simd::Fallback;
        const BASELINE: (&str, fn(Level) -> Option<Baseline>) = ("portable", |_| Some(Baseline::new()));
    }
}

impl Cpu {
    /// Every instruction set that this machine has, widest first.
    pub fn all() -> impl Iterator<Item = Self> {
        let level = Level::new();
        let found = [
            #[cfg(target_arch = "x86_64")]
            level.as_avx512().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            level.as_avx2().map(Self::Avx2),
            BASELINE.1(level).map(Self::Baseline),
        ];
        found.into_iter().flatten()
    }

    /// The widest one, unless `REQUANT_SIMD` names another that the machine has.
    pub fn detect() -> Self {
        let wanted = std::env::var("REQUANT_SIMD").unwrap_or_default();
        let named = Self::all().find(|cpu| cpu.name().eq_ignore_ascii_case(&wanted));
        named.or(Self::all().next()).expect("every processor has the baseline")
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "AVX2",
            Self::Baseline(_) => BASELINE.0,
        }
    }
}

/// Compiles `$body` once for each instruction set, and runs it on that of `$cpu`. The macro of
/// `fearless_simd` would compile every kernel for SSE4.2 as well.
macro_rules! dispatch {
    ($cpu:expr, $simd:ident => $body:expr) => {
        match $cpu {
            #[cfg(target_arch = "x86_64")]
            Cpu::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            Cpu::Avx2($simd) => $body,
            Cpu::Baseline($simd) => $body,
        }
    };
}
pub(super) use dispatch;
