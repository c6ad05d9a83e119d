//! Joins texts and chats into one run of tokens. Chats go through the model's template.

use std::{iter, mem, slice};

use serde_json::Value;

use super::chat::Chat;
use crate::container::Problem;
use crate::model::jinja::{self, TemplateError};
use crate::model::vocabulary::ChatTemplate;
use crate::runtime::tokenizer::Tokenizer;

/// Chats are rendered this many at a time, so that the template is compiled once for all of them.
const CHATS_AT_ONCE: usize = 32;
const BETWEEN_TEXTS: &str = "\n\n";

pub struct TokenStream<'a> {
    /// The tokens so far. They are complete only after [`Self::flush`].
    pub ids: Vec<u32>,
    tokenizer: &'a Tokenizer,
    template: Option<ChatTemplate>,
    parses_special: bool,
    /// Text that has yet to be tokenized. It comes before `pending_chats` in the stream.
    pending_text: String,
    pending_chats: Vec<PendingChat>,
    chat_count: usize,
    /// The chats on which the template failed, and which were used as plain text.
    refusals: Vec<Refusal>,
}

struct PendingChat {
    chat: Chat,
    line: usize,
}

struct Refusal {
    line: usize,
    cause: TemplateError,
}

impl<'a> TokenStream<'a> {
    pub fn new(
        tokenizer: &'a Tokenizer,
        template: Option<ChatTemplate>,
        parses_special: bool,
    ) -> Self {
        Self {
            ids: Vec::from_iter(tokenizer.start),
            tokenizer,
            template,
            parses_special,
            pending_text: String::new(),
            pending_chats: Vec::new(),
            chat_count: 0,
            refusals: Vec::new(),
        }
    }

    pub fn push_text(&mut self, text: &str) -> Result<(), Problem> {
        self.flush_chats()?;
        if !self.pending_text.is_empty() && !text.is_empty() {
            self.pending_text += BETWEEN_TEXTS;
        }
        self.pending_text += text;
        Ok(())
    }

    pub fn push_chat(&mut self, chat: Chat, line: usize) -> Result<(), Problem> {
        if chat.messages.is_empty() {
            return Ok(());
        }
        self.chat_count += 1;
        if self.template.is_none() {
            return self.push_text(&chat.plain_text());
        }
        self.pending_chats.push(PendingChat { chat, line });
        if self.pending_chats.len() == CHATS_AT_ONCE {
            self.flush_chats()?;
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Result<(), Problem> {
        self.flush_chats()?;
        self.flush_text()
    }

    pub fn warning(&self) -> Option<String> {
        if self.template.is_none() && self.chat_count > 0 {
            return Some("the model has no chat template, so chats are used as plain text".into());
        }
        let Refusal { line, cause } = self.refusals.first()?;
        Some(format!(
            "{} of {} chats are used as plain text; for the chat on line {line}, the chat template {cause}",
            self.refusals.len(),
            self.chat_count
        ))
    }

    fn flush_text(&mut self) -> Result<(), Problem> {
        let text = mem::take(&mut self.pending_text);
        self.ids.extend(self.tokenizer.encode_piece(&text, self.parses_special)?);
        Ok(())
    }

    fn flush_chats(&mut self) -> Result<(), Problem> {
        let pending = mem::take(&mut self.pending_chats);
        let chats: Vec<_> = pending.iter().map(|pending| pending.chat.clone()).collect();
        let results = self.render(&chats);
        for (PendingChat { chat, line }, result) in pending.into_iter().zip(results) {
            match result.or_else(|cause| self.render_simpler(&chat).ok_or(cause)) {
                Ok(text) => self.push_rendered(&text)?,
                Err(cause) => {
                    self.refusals.push(Refusal { line, cause });
                    self.push_text(&chat.plain_text())?;
                }
            }
        }
        Ok(())
    }

    /// Retries a chat that the template failed on, without the system role and then with fewer
    /// messages. A template may refuse that role, or hit its step limit, since many are quadratic
    /// in the number of messages.
    fn render_simpler(&self, chat: &Chat) -> Option<String> {
        let mut simpler = Vec::from_iter(chat.without_system_role());
        for start in iter::successors(chat.first_half(), Chat::first_half) {
            let without_system_role = start.without_system_role();
            simpler.push(start);
            simpler.extend(without_system_role);
        }
        simpler.iter().find_map(|chat| self.render(slice::from_ref(chat)).pop()?.ok())
    }

    fn push_rendered(&mut self, text: &str) -> Result<(), Problem> {
        self.flush_text()?;
        let ids = self.tokenizer.encode_escaped(text)?;
        // Avoid a double BOS when the first rendered chat starts with its own.
        if self.ids.len() == 1 && self.tokenizer.start == ids.first().copied() {
            self.ids.clear();
        }
        self.ids.extend(ids);
        Ok(())
    }

    /// Renders the chats with the template, and returns one result for each.
    fn render(&self, chats: &[Chat]) -> Vec<Result<String, TemplateError>> {
        let Some(template) = self.template.as_ref().filter(|_| !chats.is_empty()) else {
            return Vec::new();
        };
        let mut chats = chats.to_vec();
        if !self.parses_special {
            for chat in &mut chats {
                chat.messages.iter_mut().for_each(|message| self.escape(message));
                self.escape(&mut chat.tools);
            }
        }
        let variables = |chat: &Chat| template.variables(&chat.messages, &chat.tools);
        let contexts: Vec<_> = chats.iter().map(variables).collect();
        let results = match jinja::render(&template.source, &contexts) {
            Ok(results) => results,
            Err(error) => vec![Err(error); chats.len()],
        };
        let check = |(result, chat): (Result<String, _>, &Chat)| match result {
            Ok(text) if text.is_empty() || !text.contains(chat.first_line_of_user()) => {
                Err(TemplateError::DropsMessages)
            }
            result => result,
        };
        results.into_iter().zip(&chats).map(check).collect()
    }

    /// Escapes the control tokens in every string and key of `value`, so that they stay plain text.
    fn escape(&self, value: &mut Value) {
        match value {
            Value::String(text) => self.tokenizer.escape_controls(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.escape(item)),
            Value::Object(fields) => {
                for (mut key, mut item) in mem::take(fields) {
                    self.tokenizer.escape_controls(&mut key);
                    self.escape(&mut item);
                    fields.insert(key, item);
                }
            }
            _ => {}
        }
    }
}
