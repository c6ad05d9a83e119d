//! The text for a calibration that is given none. A language model wrote it, to be as varied as it
//! could: a model is fitted to the kinds of text that it is calibrated on.
//!
//! In each file, a line of `%%` ends a passage.

use std::thread;

use minijinja::Environment;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use serde_json::{Value, json};

use super::tokenizer::Tokenizer;
use crate::container::Container;
use crate::error::{Error, Result, catch_panic};
use crate::model::vocabulary::ChatTemplate;

pub const NAME: &str = "the built-in text";

const DIALOGUE: &str = include_str!("dialogue.txt");
const OTHERS: [&str; 4] = [
    include_str!("prose.txt"),
    include_str!("code.txt"),
    include_str!("mathematics.txt"),
    include_str!("languages.txt"),
];

/// A template comes from the model, and may not run for ever.
const TEMPLATE_STEPS: u64 = 200_000;
/// Jinja's compiler recurses at each operator of a chain such as `a + b + …`, so its stack has to grow with the template.
const LONGEST_TEMPLATE: usize = 64 << 10;
const STACK_PER_BYTE: usize = 2 << 10;

pub fn tokens(model: &Container, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    let text = text(ChatTemplate::of(model)?.as_ref());
    tokenizer.encode_with_controls(&text).map_err(|problem| Error::input(model.path(), problem))
}

/// The kinds take turns, so that any part of it has them all.
fn text(template: Option<&ChatTemplate>) -> String {
    let passages = |file: &'static str| file.split("\n%%").map(str::trim);
    // A chat that the template refuses, as some do one with a system turn, stays as it is.
    let framed = |chat: &str| template.and_then(|it| render(it, chat)).unwrap_or(chat.into());
    let mut kinds: Vec<Vec<String>> =
        OTHERS.map(|it| passages(it).map(Into::into).collect()).into();
    kinds.push(passages(DIALOGUE).map(framed).collect());
    let placed = kinds.iter().flat_map(|kind| {
        kind.iter().enumerate().map(|(index, it)| ((2 * index + 1) * 10_000 / kind.len(), &**it))
    });
    let mut placed: Vec<_> = placed.collect();
    placed.sort_by_key(|it| it.0);
    Vec::from_iter(placed.into_iter().map(|it| it.1)).join("\n\n")
}

/// With the settings that transformers gives Jinja.
fn render(ChatTemplate { source, start, end }: &ChatTemplate, chat: &str) -> Option<String> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().ok()?);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.set_fuel(Some(TEMPLATE_STEPS));
    let values = json!({ "messages": messages(chat), "bos_token": start, "eos_token": end });
    let stack =
        (source.len() <= LONGEST_TEMPLATE).then(|| (2 << 20) + STACK_PER_BYTE * source.len())?;
    let rendered = thread::scope(|scope| {
        let render = || catch_panic(|| jinja.render_str(source, Serde(&values)));
        let worker = thread::Builder::new().stack_size(stack).spawn_scoped(scope, render).ok()?;
        if let Ok(Ok(Ok(text))) = worker.join() { Some(text) } else { None }
    });
    rendered.filter(|it| (chat.len() / 2..4 * chat.len()).contains(&it.len()))
}

fn messages(chat: &str) -> Vec<Value> {
    let mut turns = Vec::<(&str, String)>::new();
    for line in chat.split_inclusive('\n') {
        match (line.split_once(": "), turns.last_mut()) {
            (Some((role @ ("System" | "User" | "Assistant"), start)), _) => {
                turns.push((role, start.into()))
            }
            (_, Some((_, content))) => content.push_str(line),
            _ => {}
        }
    }
    turns
        .iter()
        .map(
            |(role, content)| json!({ "role": role.to_lowercase(), "content": content.trim_end() }),
        )
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_template(source: &str) -> String {
        text(Some(&ChatTemplate { source: source.into(), start: "<s>".into(), end: "</s>".into() }))
    }

    #[test]
    fn chats_go_through_the_template_unless_it_fails() {
        let framed = with_template(
            "{% for it in messages %}\n[{{ it.role.upper() }}]{{ it.content }}{{ eos_token }}{% endfor %}",
        );
        assert_eq!(
            framed.matches("</s>[ASSISTANT]").count(),
            DIALOGUE.matches("\nAssistant: ").count()
        );
        let endless =
            "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
        let chain = |len| format!("{{{{ a{} }}}}", "~a".repeat(len));
        for broken in
            ["{% if", "", "{{ raise_exception('no') }}", endless, &chain(10_000), &chain(100_000)]
        {
            assert!(with_template(broken) == text(None), "{broken}");
        }
    }
}
