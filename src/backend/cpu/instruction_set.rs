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

/// The instruction sets of all architectures, to tell an unavailable one from a typo.
const NAMES: [&str; 5] = ["AVX-512", "AVX2", "SSE2", "NEON", "portable"];

fn wanted_name() -> String {
    std::env::var_os("REQUANT_SIMD").unwrap_or_default().to_string_lossy().trim().into()
}

/// `avx512` is `AVX-512`.
fn is_same_name(a: &str, b: &str) -> bool {
    a.replace('-', "").eq_ignore_ascii_case(&b.replace('-', ""))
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

    pub(super) fn baseline() -> Baseline {
        BASELINE.1(Level::new()).expect("every processor has the baseline")
    }

    /// The widest one, unless `REQUANT_SIMD` names another that the machine has.
    pub fn detect() -> Self {
        let named = Self::named(&wanted_name());
        named.or(Self::all().next()).expect("every processor has the baseline")
    }

    /// A warning if [`Cpu::detect`] cannot honour `REQUANT_SIMD`.
    pub fn warning() -> Option<String> {
        let wanted = wanted_name();
        if wanted.is_empty() || Self::named(&wanted).is_some() {
            return None;
        }
        let is_known = NAMES.iter().any(|name| is_same_name(name, &wanted));
        let problem = if is_known {
            "is not an instruction set that requant can use on this processor"
        } else {
            "names no instruction set"
        };
        let choices: Vec<_> = Self::all().map(Self::name).collect();
        Some(format!(
            "REQUANT_SIMD={wanted} {problem}, so {} is used; the choices here are {}",
            Self::detect().name(),
            choices.join(", ")
        ))
    }

    fn named(wanted: &str) -> Option<Self> {
        Self::all().find(|cpu| is_same_name(cpu.name(), wanted))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_ignores_case_and_hyphens() {
        for spelling in ["avx512", "avx-512", "AVX512", "AVX-512"] {
            let matching: Vec<_> = NAMES.iter().filter(|it| is_same_name(it, spelling)).collect();
            assert_eq!(matching, [&"AVX-512"]);
        }
        assert!(Cpu::all().all(|cpu| NAMES.contains(&cpu.name())));
    }
}
