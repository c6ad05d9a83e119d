//! Replaces some of minijinja's filters and methods: those that need a size limit because they do
//! their work before fuel is charged for it, and those that differ from Python's.

use std::borrow::Cow;

use minijinja::value::{Kwargs, Rest, StringInput, ValueOrKwargs};
use minijinja::{Environment, Error, ErrorKind, State, Value, filters};
use minijinja_contrib::pycompat;

const WIDEST_INDENT: usize = 16;
const MOST_STRIPPED: usize = 256;
const MOST_FIELDS: usize = 32;
const MOST_WIDTH_DIGITS: usize = 4;

pub fn replace_in(environment: &mut Environment) {
    environment.add_filter("tojson", tojson);
    environment.add_filter("trim", trim);
    environment.add_filter("format", format);
    environment.set_unknown_method_callback(method);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    // `debug` prints every variable at once, with no limit on the size.
    environment.remove_global("debug");
}

/// The filter `tojson`. transformers' other arguments, such as `ensure_ascii`, are accepted and
/// ignored.
fn tojson(value: &Value, indent: Option<usize>, options: Kwargs) -> Result<Value, Error> {
    let indent = indent.or(options.get("indent")?).map(|indent| indent.min(WIDEST_INDENT));
    let no_options = Kwargs::from_iter::<[(&str, Value); 0]>([]);
    let json = filters::tojson(value, indent.map(Value::from), no_options)?.to_string();
    // minijinja escapes these characters for HTML, and transformers does not. The same sequence
    // after an escaped backslash is literal text, and is left alone.
    let unescape = |piece: &str| {
        let escapes = [(r"\u003c", "<"), (r"\u003e", ">"), (r"\u0026", "&"), (r"\u0027", "'")];
        escapes.iter().fold(piece.to_owned(), |piece, (escape, sign)| piece.replace(escape, sign))
    };
    Ok(json.split(r"\\").map(unescape).collect::<Vec<_>>().join(r"\\").into())
}

fn trim(text: StringInput, letters: Option<Cow<str>>) -> Result<Value, Error> {
    check_stripped(letters.as_deref())?;
    Ok(filters::trim(text, letters))
}

fn format(state: &mut State, text: &Value, values: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    check_format(text)?;
    filters::format(state, text, values)
}

fn method(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    match name {
        "format" => check_format(value)?,
        "strip" | "lstrip" | "rstrip" => check_stripped(args.first().and_then(Value::as_str))?,
        _ => {}
    }
    pycompat::unknown_method_callback(state, value, name, args)
}

/// Limits the set of `letters` that `strip` removes, since its time is proportional to their number
/// times the text's length.
fn check_stripped(letters: Option<&str>) -> Result<(), Error> {
    if letters.is_some_and(|letters| letters.len() > MOST_STRIPPED) {
        return Err(Error::new(
            ErrorKind::InvalidOperation,
            "strip was given too many characters to remove",
        ));
    }
    Ok(())
}

/// Limits a format string, since each of its fields may repeat a long value or be padded to any
/// width.
fn check_format(text: &Value) -> Result<(), Error> {
    let text = text.as_str().unwrap_or_default();
    let mut numbers = text.split(|letter: char| !letter.is_ascii_digit());
    if text.matches(['%', '{']).count() > MOST_FIELDS
        || numbers.any(|digits| digits.len() > MOST_WIDTH_DIGITS)
    {
        return Err(Error::new(
            ErrorKind::InvalidOperation,
            "a format string has too many fields, or too wide a field",
        ));
    }
    Ok(())
}
