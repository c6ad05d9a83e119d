//! Reads the keys of a `config.json`. An absent or null key gives `None`. A value of the wrong type
//! is an error, so that it is never silently replaced by a default.

use serde_json::{Map, Value};

use super::{CONFIG, Checkpoint, json};
use crate::container::Problem;

/// How many characters of a bad value a message quotes.
const LONGEST_QUOTE: usize = 40;

pub type Object = Map<String, Value>;

pub trait Setting<'a>: Sized {
    const KIND: &'static str;

    fn from_json(value: &'a Value) -> Option<Self>;
}

impl Checkpoint {
    /// A top-level key, or else one in `text_config`, where a multimodal model has its LLM's.
    pub fn setting<'a, T: Setting<'a>>(&'a self, key: &str) -> Result<Option<T>, Problem> {
        if let Some(own) = setting_of(&self.config, key)? {
            return Ok(Some(own));
        }
        let inner = setting_of::<&Object>(&self.config, "text_config")?;
        inner.map_or(Ok(None), |inner| setting_of(inner, key))
    }
}

/// The error is worded to follow "it has" or "a model with".
pub fn setting_of<'a, T: Setting<'a>>(object: &'a Object, key: &str) -> Result<Option<T>, Problem> {
    let Some(value) = object.get(key).filter(|value| !value.is_null()) else { return Ok(None) };
    T::from_json(value).map(Some).ok_or_else(|| {
        let mut quote = json::to_line(value);
        if let Some((end, _)) = quote.char_indices().nth(LONGEST_QUOTE) {
            quote.replace_range(end.., "…");
        }
        format!("\"{key}\": {quote} in its {CONFIG}, which is not {}", T::KIND)
    })
}

impl Setting<'_> for f64 {
    const KIND: &'static str = "a finite number";

    fn from_json(value: &Value) -> Option<Self> {
        json::number(value).filter(|number| number.is_finite())
    }
}

impl Setting<'_> for usize {
    const KIND: &'static str = "a count";

    /// Accepts a whole float such as 4096.0.
    fn from_json(value: &Value) -> Option<Self> {
        let number = json::number(value)?;
        (number >= 0.0 && number.fract() == 0.0).then_some(number as Self)
    }
}

impl Setting<'_> for bool {
    const KIND: &'static str = "true or false";

    fn from_json(value: &Value) -> Option<Self> {
        value.as_bool()
    }
}

impl<'a> Setting<'a> for &'a str {
    const KIND: &'static str = "a string";

    fn from_json(value: &'a Value) -> Option<Self> {
        json::text(value)
    }
}

impl<'a> Setting<'a> for &'a Object {
    const KIND: &'static str = "an object";

    fn from_json(value: &'a Value) -> Option<Self> {
        value.as_object()
    }
}

impl<'a, T: Setting<'a>> Setting<'a> for Vec<T> {
    const KIND: &'static str = "a list of the right kind";

    fn from_json(value: &'a Value) -> Option<Self> {
        value.as_array()?.iter().map(T::from_json).collect()
    }
}

impl Checkpoint {
    /// The value of the first of these keys that the config has.
    pub fn first_setting<'a, T: Setting<'a>>(
        &'a self,
        keys: &[&str],
    ) -> Result<Option<T>, Problem> {
        let first = keys.iter().find_map(|key| self.setting(key).transpose());
        first.transpose().map_err(|problem| format!("it has {problem}"))
    }
}
