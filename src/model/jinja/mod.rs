//! Parses and renders chat templates as transformers does. A template comes with a model and may be
//! anything, so its stack, time and memory are all bounded.

mod built_ins;
mod clock;
mod error;
mod guards;

use std::collections::BTreeMap;
use std::thread;

use minijinja::machinery::{self, CodeGenerator, Token};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, Value};

use crate::error::catch_panic;
pub use error::TemplateError;

/// The most bytes in a template, and in its result. The longest published templates have some 150
/// KiB.
const LONGEST: usize = 1 << 20;

/// The most names and operators in one tag, and the most `elif`s in a template. The parser limits
/// the nesting of brackets and blocks itself, but recurses at each link of a chain such as
/// `a + b + …`.
const LONGEST_CHAIN: usize = 2000;

/// Compiling a chain takes time quadratic in its length, so the sum of the squared lengths is
/// bounded too.
const MOST_COMPILE_STEPS: usize = 2 * LONGEST_CHAIN * LONGEST_CHAIN;

/// The stack for a template's thread: twice what these limits need, given that minijinja is built
/// without optimisation even in a release.
const STACK: usize = 24 << 20;

/// minijinja's fuel for rendering one chat. Each instruction costs fuel, and so does each 64 bytes
/// that it makes.
const FUEL: u64 = 200_000;
const DEEPEST_CALL: usize = 100;

/// The name of a variable that is always 1. Each `a * b` becomes `a * _one * b`, so that minijinja
/// cannot fold it at compile time, where `[0] * 99999999` would be built with no limit.
const ONE: &str = "_one";

/// Fails unless `source` is a whole template.
pub fn check(source: &str) -> Result<(), TemplateError> {
    on_own_stack(|| parse(&prepare(source)?).map(drop))
}

/// Whether the template ends inside a block, a tag or a string. Any other failure of [`check`] may
/// be harmless, since Python accepts a few forms that minijinja does not, such as `{% if a: %}`.
pub fn is_cut_short(source: &str) -> bool {
    matches!(check(source), Err(TemplateError::CutShort(_)))
}

/// Renders `source` with each set of variables in turn.
pub fn render(
    source: &str,
    contexts: &[serde_json::Value],
) -> Result<Vec<Result<String, TemplateError>>, TemplateError> {
    on_own_stack(|| {
        let source = prepare(source)?;
        let mut generator = CodeGenerator::new("template", &source);
        generator.compile_stmt(&parse(&source)?);
        let (mut instructions, _) = generator.finish();
        guards::insert(&mut instructions);
        let render_one = |context| {
            let environment = environment();
            let blocks = BTreeMap::new();
            let variables = Value::from(Serde(context));
            let mut text = String::new();
            let output = &mut machinery::make_string_output(&mut text);
            machinery::eval(
                &environment,
                &instructions,
                variables,
                &blocks,
                output,
                AutoEscape::None,
            )
            .map_err(TemplateError::of_rendering)?;
            if text.len() > LONGEST { Err(TemplateError::TooMuchText) } else { Ok(text) }
        };
        Ok(contexts.iter().map(render_one).collect())
    })
}

fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_fuel(Some(FUEL));
    environment.set_recursion_limit(DEEPEST_CALL);
    environment.add_global(ONE, 1);
    built_ins::replace_in(&mut environment);
    environment.add_function("strftime_now", clock::strftime_now);
    environment.add_function("raise_exception", |message: String| -> Result<Value, _> {
        Err(minijinja::Error::new(minijinja::ErrorKind::InvalidOperation, message))
    });
    guards::add_filters(&mut environment);
    environment
}

fn syntax() -> SyntaxConfig {
    SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().unwrap_or_default()
}

fn parse(source: &str) -> Result<machinery::ast::Stmt<'_>, TemplateError> {
    machinery::parse(source, "template", syntax()).map_err(TemplateError::of_syntax)
}

/// Checks a template's size limits with the lexer, which does not recurse, and returns the template
/// with two changes. transformers' `generation` block, which only marks text for training, becomes
/// a standard block. Each `*` gets the extra factor [`ONE`], which prevents constant folding.
fn prepare(source: &str) -> Result<String, TemplateError> {
    if source.len() > LONGEST {
        return Err(TemplateError::TooLong { mebibytes: LONGEST >> 20 });
    }
    let mut prepared = String::new();
    let mut copied = 0;
    let mut previous = Token::BlockEnd;
    let mut chain = 0;
    let mut elifs = 0;
    let mut steps = 0;
    for token in machinery::tokenize(source, false, syntax()) {
        let (token, span) = token.map_err(TemplateError::of_syntax)?;
        let replacement = match (&previous, &token) {
            (Token::BlockStart, Token::Ident("generation")) => Some("if true".into()),
            (Token::BlockStart, Token::Ident("endgeneration")) => Some("endif".into()),
            // A star here unpacks arguments, and is no multiplication.
            (Token::ParenOpen | Token::Comma, Token::Mul) => None,
            (_, Token::Mul) => Some(format!("* {ONE} *")),
            _ => None,
        };
        if let Some(replacement) = replacement {
            prepared += &source[copied..span.start_offset as usize];
            prepared += &replacement;
            copied = span.end_offset as usize;
        }
        match token {
            Token::Ident("elif") => elifs += 1,
            Token::BlockStart | Token::VariableStart => chain = 0,
            // Literals and their separators do not count, since the parser does not recurse over a
            // long list or mapping.
            Token::Str(_) | Token::String(_) | Token::Int(_) | Token::Comma | Token::Colon => {}
            _ => {
                chain += 1;
                steps += chain;
            }
        }
        if chain.max(elifs) > LONGEST_CHAIN || steps > MOST_COMPILE_STEPS {
            return Err(TemplateError::TooComplex);
        }
        previous = token;
    }
    Ok(prepared + &source[copied..])
}

fn on_own_stack<T: Send>(
    work: impl FnOnce() -> Result<T, TemplateError> + Send,
) -> Result<T, TemplateError> {
    let result = thread::scope(|scope| {
        let builder = thread::Builder::new().stack_size(STACK);
        let worker = builder.spawn_scoped(scope, || catch_panic(work));
        let worker = worker.map_err(|error| error.to_string())?;
        worker.join().unwrap_or_else(|_| Err("a panic".into()))
    });
    result.map_err(TemplateError::NotRun)?
}

#[cfg(test)]
mod tests;
