//! Reads the keys of a `config.json`. An absent or null key gives `None`. A value of the wrong type
//! is an error, so that it is never silently replaced by a default.

use super::folder::CONFIG;
use super::json::{Json, Object};
use crate::container::Problem;

/// How many characters of a bad value a message quotes.
const LONGEST_QUOTE: usize = 40;

const TEXT_CONFIG: &str = "text_config";

pub trait Setting<'a>: Sized {
    const KIND: &'static str;

    fn from_json(value: &'a Json) -> Option<Self>;
}

/// The one rule for where a setting is. A multimodal model keeps its LLM's settings in
/// `text_config`, and a key may be both there and at the top level. Then `text_config` wins, unless
/// the key describes the checkpoint as a whole.
pub fn look_up<'a>(config: &'a Object, key: &str) -> Option<&'a Json> {
    let at_top = config.get(key);
    let of_text_model = config.get(TEXT_CONFIG).and_then(|text| text.get(key));
    if describes_whole_checkpoint(key) && at_top.is_some_and(|value| !value.is_null()) {
        at_top
    } else {
        of_text_model.or(at_top)
    }
}

/// transformers reads these from the outer config: to pick the class, to load it and to generate.
fn describes_whole_checkpoint(key: &str) -> bool {
    const KEYS: [&str; 6] = [
        "_name_or_path",
        "architectures",
        "quantization",
        "quantization_config",
        "tie_word_embeddings",
        "tokenizer_class",
    ];
    KEYS.contains(&key) || key.ends_with("_token_id")
}

/// A setting of a whole config, wherever [`look_up`] finds it.
pub fn setting_in_config<'a, T: Setting<'a>>(
    config: &'a Object,
    key: &str,
) -> Result<Option<T>, Problem> {
    // A damaged `text_config` must not pass for one that lacks the key.
    setting_of::<&Object>(config, TEXT_CONFIG)?;
    parse_unless_null(key, look_up(config, key))
}

/// A key of this very object.
pub fn setting_of<'a, T: Setting<'a>>(object: &'a Object, key: &str) -> Result<Option<T>, Problem> {
    parse_unless_null(key, object.get(key))
}

fn parse_unless_null<'a, T: Setting<'a>>(
    key: &str,
    value: Option<&'a Json>,
) -> Result<Option<T>, Problem> {
    value.filter(|value| !value.is_null()).map(|value| parse_setting(key, value)).transpose()
}

/// `key` is only for the error.
pub fn parse_setting<'a, T: Setting<'a>>(key: &str, value: &'a Json) -> Result<T, Problem> {
    T::from_json(value).ok_or_else(|| {
        let mut quote = value.to_string();
        if let Some((end, _)) = quote.char_indices().nth(LONGEST_QUOTE) {
            quote.replace_range(end.., "…");
        }
        format!("its {CONFIG} has \"{key}\": {quote}, which is not {}", T::KIND)
    })
}

impl Setting<'_> for f64 {
    const KIND: &'static str = "a finite number";

    fn from_json(value: &Json) -> Option<Self> {
        value.as_f64().filter(|number| number.is_finite())
    }
}

impl Setting<'_> for usize {
    const KIND: &'static str = "a count";

    /// Accepts a whole float such as 4096.0.
    fn from_json(value: &Json) -> Option<Self> {
        let number = value.as_f64()?;
        (number >= 0.0 && number.fract() == 0.0).then_some(number as Self)
    }
}

impl Setting<'_> for bool {
    const KIND: &'static str = "true or false";

    fn from_json(value: &Json) -> Option<Self> {
        value.as_bool()
    }
}

impl<'a> Setting<'a> for &'a str {
    const KIND: &'static str = "a string";

    fn from_json(value: &'a Json) -> Option<Self> {
        value.as_str()
    }
}

impl<'a> Setting<'a> for &'a Object {
    const KIND: &'static str = "an object";

    fn from_json(value: &'a Json) -> Option<Self> {
        value.as_object()
    }
}

impl<'a, T: Setting<'a>> Setting<'a> for Vec<T> {
    const KIND: &'static str = "a list of the right kind";

    fn from_json(value: &'a Json) -> Option<Self> {
        value.as_array()?.iter().map(T::from_json).collect()
    }
}
