//! The values of `tokenizer.ggml.pre` that llama.cpp has for byte-level BPE. It refuses a file with
//! any other.

use crate::error::terms::{OVERRIDE_KV, PRE_TOKENIZER};
use crate::error::{Error, Likeness, Result};

/// The names that llama.cpp's build 9222 knows, with white space between them.
const NAMES: &str = include_str!("pre_tokenizer_names.txt");

const IN_LATER_BUILDS: &[&str] = &[
    "cohere2moe",
    "glm5",
    "granite-embed-multi-97m",
    "hy_v4",
    "k2-horizon",
    "laguna",
    "mellum2",
    "minicpm5",
    "spark2_5",
    "talkie",
    "ufakzeka",
];

/// Refuses a name that llama.cpp lacks. Gives a warning for one that only its later builds have.
pub fn check(name: &str) -> Result<Option<String>> {
    if NAMES.split_whitespace().any(|known| known == name) {
        return Ok(None);
    } else if IN_LATER_BUILDS.contains(&name) {
        return Ok(Some(format!("the pre-tokenizer '{name}' takes a llama.cpp after build 9222")));
    }
    let nearest = NAMES.split_whitespace().min_by_key(|known| Likeness::of(name, known));
    Err(Error::Usage(format!(
        "llama.cpp has no pre-tokenizer '{name}', and the nearest name that it has is {}; if a newer llama.cpp than requant knows has added '{name}', pass {PRE_TOKENIZER} default and {OVERRIDE_KV} tokenizer.ggml.pre=str:{name}",
        nearest.unwrap_or_default()
    )))
}
