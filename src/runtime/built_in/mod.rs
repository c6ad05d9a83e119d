//! The built-in calibration text. A language model wrote it to be as varied as possible, because a
//! model gains most on the kinds of text that it is calibrated on.
//!
//! In each file, a line of `%%` ends a passage.

use serde_json::{Value, json};

use super::passages::{Entry, in_all_sizes};
use super::tokenizer::Tokenizer;
use crate::container::Container;
use crate::error::{Error, Result};
use crate::model::jinja::{self, TemplateError};
use crate::model::vocabulary::ChatTemplate;

pub const NAME: &str = "the built-in text";

const DIALOGUE: &str = include_str!("dialogue.txt");
const OTHERS: [&str; 4] = [
    include_str!("prose.txt"),
    include_str!("code.txt"),
    include_str!("mathematics.txt"),
    include_str!("languages.txt"),
];

/// The most bytes that a template may add to a chat besides the markers of its turns, as for a
/// system prompt of its own.
const LONGEST_PREAMBLE: usize = 4 << 10;

pub fn tokens(
    model: &Container,
    tokenizer: &Tokenizer,
    warnings: &mut Vec<String>,
) -> Result<Vec<u32>> {
    let mut chats: Vec<String> = passages(DIALOGUE).map(Into::into).collect();
    if let Some(template) = tokenizer.chat_template(model)? {
        match framed(&template, &chats) {
            Ok(framed) => chats = framed,
            Err(problem) => warnings.push(format!(
                "the chat template {problem}, so the chats of {NAME} are used without it"
            )),
        }
    }
    let ids = tokenizer.encode_with_controls(&text(chats));
    ids.map_err(|problem| Error::input(model.path(), problem))
}

/// The text for an embedder or a reranker, which reads chats without a template.
pub fn entries() -> impl Iterator<Item = Entry> {
    in_all_sizes(interleave(passages(DIALOGUE).collect()).into_iter())
}

fn passages(file: &str) -> impl Iterator<Item = &str> {
    file.split("\n%%").map(str::trim)
}

fn text(chats: Vec<String>) -> String {
    interleave(chats.iter().map(String::as_str).collect()).join("\n\n")
}

/// Spreads the passages of each kind evenly, so that any part of the text has all kinds.
fn interleave(chats: Vec<&str>) -> Vec<&str> {
    let mut kinds: Vec<Vec<&str>> = OTHERS.map(|file| passages(file).collect()).into();
    kinds.push(chats);
    let mut placed = Vec::new();
    for kind in &kinds {
        for (index, &passage) in kind.iter().enumerate() {
            // Where the passage goes in the whole text, from 0 to 20,000. The passages of each kind
            // are evenly spaced over that range.
            let position = (2 * index + 1) * 10_000 / kind.len();
            placed.push((position, passage));
        }
    }
    placed.sort_by_key(|&(position, _)| position);
    placed.into_iter().map(|(_, passage)| passage).collect()
}

/// Applies the chat template to each chat. A chat that the template refuses, as some refuse a
/// system turn, stays plain text. It is an error if the template refuses them all.
fn framed(template: &ChatTemplate, chats: &[String]) -> Result<Vec<String>, TemplateError> {
    let variables = |chat: &String| template.variables(&messages(chat), &Value::Null);
    let mut rendered =
        jinja::render(&template.source, &chats.iter().map(variables).collect::<Vec<_>>())?;
    for (result, chat) in rendered.iter_mut().zip(chats) {
        let plausible = chat.len() / 2..4 * chat.len() + LONGEST_PREAMBLE;
        if result.as_ref().is_ok_and(|text| !plausible.contains(&text.len())) {
            *result = Err(TemplateError::ImplausibleText);
        }
    }
    if rendered.iter().all(Result::is_err) {
        rendered[0].clone()?;
    }
    Ok(rendered
        .into_iter()
        .zip(chats)
        .map(|(result, chat)| result.unwrap_or(chat.clone()))
        .collect())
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

    fn with_template(source: &str) -> Result<String, TemplateError> {
        let template = ChatTemplate {
            source: source.into(),
            bos_token: "<s>".into(),
            eos_token: "</s>".into(),
        };
        framed(&template, &passages(DIALOGUE).map(Into::into).collect::<Vec<_>>()).map(text)
    }

    #[test]
    fn chats_go_through_the_template_unless_it_fails() {
        let turns = "{% for it in messages %}\n[{{ it.role.upper() }}]{{ it.content }}{{ eos_token }}{% endfor %}";
        for preamble in ["", "{{ strftime_now('%Y') }}{{ 'You are helpful. ' * 200 }}"] {
            assert_eq!(
                with_template(&format!("{preamble}{turns}"))
                    .unwrap()
                    .matches("</s>[ASSISTANT]")
                    .count(),
                DIALOGUE.matches("\nAssistant: ").count()
            );
        }
        for broken in ["{% if", "", "{{ raise_exception('no') }}"] {
            assert!(with_template(broken).is_err(), "{broken}");
        }
    }
}
