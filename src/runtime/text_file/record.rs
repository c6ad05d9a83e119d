//! Recognizes the common forms of a data set's records, each of which is a text or a chat.

use serde_json::Value;

use super::chat::{Chat, is_message, parse_if_encoded};
use crate::container::Problem;

/// The keys that hold a list of messages in OpenAI's, ShareGPT's and LMSYS's records.
const MESSAGE_LISTS: [&str; 3] = ["messages", "conversations", "conversation"];
const QUESTIONS: [&str; 6] = ["instruction", "prompt", "question", "query", "problem", "input"];
/// The keys for the context of a question, in Alpaca and in Dolly.
const CONTEXTS: [&str; 2] = ["input", "context"];
const ANSWERS: [&str; 6] = ["output", "response", "completion", "solution", "answer", "chosen"];
const SYSTEM_PROMPTS: [&str; 2] = ["system", "system_prompt"];
const TEXTS: [&str; 5] = ["text", "content", "article", "chosen", "prompt"];

const LONGEST_QUOTE: usize = 160;

pub enum Record {
    Text(String),
    Chat(Chat),
}

impl Record {
    pub fn of(record: Value) -> Result<Self, Problem> {
        if let Some(chat) = chat_in(&record)? {
            return Ok(Self::Chat(chat));
        }
        match record.as_str().or(text_or_empty(&record, &TEXTS)) {
            Some(text) => Ok(Self::Text(text.into())),
            None => Err(format!(
                "requant does not know a record {}; it reads those with `text`, `messages`, \
                 `conversations`, or `instruction` and `output`",
                describe(&record)
            )),
        }
    }
}

/// Reads the record as a chat, or returns None if it is not one.
fn chat_in(record: &Value) -> Result<Option<Chat>, Problem> {
    let mut chat = Chat::new(&record["tools"]);
    if let Some(system) = first_text_of(record, &SYSTEM_PROMPTS) {
        chat.push_text("system", system);
    }
    let question = first_of(record, &QUESTIONS).unwrap_or(&Value::Null);
    let answer = first_of(record, &ANSWERS).unwrap_or(&Value::Null);

    if let Value::Array(messages) = record {
        chat.push_all(messages)?;
    } else if let Some(list) = first_of(record, &MESSAGE_LISTS) {
        let Value::Array(messages) = parse_if_encoded(list) else {
            return Err("the messages of this record are not a list".into());
        };
        chat.push_all(&messages)?;
    } else if let Some(answers) = answer.as_array().filter(|_| is_message(&answer[0])) {
        // In TRL's records the answer is a list of messages, which may follow those of the prompt.
        match question {
            Value::Array(questions) => chat.push_all(questions)?,
            // A prompt that is a string is usually repeated as the first of those messages.
            Value::String(text) if answer[0]["role"] == "assistant" => chat.push_text("user", text),
            _ => {}
        }
        chat.push_all(answers)?;
    } else if (question.is_string() || answer.is_string())
        && let Some(question) = text_or_empty(record, &QUESTIONS)
        && let Some(answer) = text_or_empty(record, &ANSWERS)
    {
        // LLaMA-Factory's Alpaca records have their earlier turns as pairs.
        for pair in record["history"].as_array().into_iter().flatten() {
            let (Some(question), Some(answer)) = (pair[0].as_str(), pair[1].as_str()) else {
                return Err("the `history` of this record is not a list of pairs of texts".into());
            };
            chat.push_text("user", question);
            chat.push_text("assistant", answer);
        }
        match first_text_of(record, &CONTEXTS).filter(|&context| context != question) {
            Some(context) => chat.push_text("user", &format!("{question}\n{context}")),
            None => chat.push_text("user", question),
        }
        chat.push_text("assistant", answer);
    } else {
        return Ok(None);
    }
    Ok(Some(chat))
}

/// Returns the value of the first of the `keys` that is not null. An exported table has every key
/// in every record, with null for the unused ones.
fn first_of<'a>(record: &'a Value, keys: &[&str]) -> Option<&'a Value> {
    keys.iter().map(|&key| &record[key]).find(|value| !value.is_null())
}

/// Like [`first_of`], but for a string. Null counts as "", since that is how a table's empty cell
/// is exported. Returns None if the record has none of the keys, or the value is not a string.
fn text_or_empty<'a>(record: &'a Value, keys: &[&str]) -> Option<&'a str> {
    match first_of(record, keys) {
        Some(value) => value.as_str(),
        None => keys.iter().any(|&key| record.get(key).is_some()).then_some(""),
    }
}

fn first_text_of<'a>(record: &'a Value, keys: &[&str]) -> Option<&'a str> {
    keys.iter().filter_map(|&key| record[key].as_str()).find(|text| !text.is_empty())
}

fn describe(record: &Value) -> String {
    let description = match record.as_object().filter(|fields| !fields.is_empty()) {
        Some(fields) => {
            let describe_key = |(key, value): (&String, &Value)| match value {
                Value::String(_) => format!("`{key}`"),
                _ => format!("`{key}` (no string)"),
            };
            let keys: Vec<_> = fields.iter().map(describe_key).collect();
            format!("with the keys {}", keys.join(", "))
        }
        None => format!("such as {record}"),
    };
    match description.char_indices().nth(LONGEST_QUOTE) {
        Some((end, _)) => format!("{}…", &description[..end]),
        None => description,
    }
}
