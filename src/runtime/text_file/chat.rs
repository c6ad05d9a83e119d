//! Converts a chat from OpenAI's or ShareGPT's form to the one that transformers passes to a chat
//! template.

use serde_json::{Map, Value, json};

use crate::container::Problem;

/// A part of a message is skipped as media if its `type` contains one of these words.
const MEDIA: [&str; 5] = ["image", "audio", "video", "file", "document"];

/// A chat with at most this many messages is short enough for any template, and is never halved.
const SHORT_CHAT: usize = 8;

#[derive(Clone)]
pub struct Chat {
    /// Each message has a `role` and a `content`, which are strings.
    pub messages: Vec<Value>,
    /// The definitions of the tools, or null if the chat has none.
    pub tools: Value,
}

impl Chat {
    pub fn new(tools: &Value) -> Self {
        let tools = parse_if_encoded(tools);
        let has_tools = tools.as_array().is_some_and(|tools| !tools.is_empty());
        Self { messages: Vec::new(), tools: if has_tools { tools } else { Value::Null } }
    }

    pub fn push_text(&mut self, role: &str, content: &str) {
        self.messages.push(json!({ "role": role, "content": content }));
    }

    pub fn push_all(&mut self, messages: &[Value]) -> Result<(), Problem> {
        // If a record has a system prompt both as a field and as its first message, the message
        // wins.
        if self.messages.len() == 1
            && self.messages[0]["role"] == "system"
            && messages.first().and_then(role_of).as_deref() == Some("system")
        {
            self.messages.clear();
        }
        for (number, message) in (1..).zip(messages) {
            let message = normalize(message);
            self.messages.push(message.map_err(|problem| format!("message {number} {problem}"))?);
        }
        Ok(())
    }

    /// Joins the contents and tool calls of the messages, for use without a chat template.
    pub fn plain_text(&self) -> String {
        let mut paragraphs = Vec::new();
        for message in &self.messages {
            paragraphs.push(content_of(message).to_owned());
            let calls = message["tool_calls"].as_array().into_iter().flatten();
            paragraphs.extend(calls.map(|call| call["function"].to_string()));
        }
        paragraphs.retain(|paragraph| !paragraph.is_empty());
        paragraphs.join("\n\n")
    }

    /// Returns the first line of the first user message. A template whose output lacks this line
    /// has dropped the messages.
    pub fn first_line_of_user(&self) -> &str {
        let message = self.messages.iter().find(|message| message["role"] == "user");
        let content = message.map(content_of).unwrap_or_default();
        content.trim().lines().next().unwrap_or_default().trim()
    }

    /// Returns the first half of the messages, or None if the chat is already short.
    pub fn first_half(&self) -> Option<Self> {
        if self.messages.len() <= SHORT_CHAT {
            return None;
        }
        let messages = self.messages[..self.messages.len() / 2].to_vec();
        Some(Self { messages, tools: self.tools.clone() })
    }

    /// Moves the system prompt to the start of the next message, for templates such as Gemma 2's
    /// that refuse the system role. Returns None if the chat has no system prompt.
    pub fn without_system_role(&self) -> Option<Self> {
        let [system, next, ..] = &self.messages[..] else { return None };
        if system["role"] != "system" {
            return None;
        }
        let mut messages = self.messages[1..].to_vec();
        messages[0]["content"] = format!("{}\n\n{}", content_of(system), content_of(next)).into();
        Some(Self { messages, tools: self.tools.clone() })
    }
}

pub fn is_message(value: &Value) -> bool {
    role_of(value).is_some() && (value.get("content").is_some() || value.get("value").is_some())
}

/// Parses a string that holds JSON, and returns any other value as it is. Data sets often store
/// JSON as a string, since the columns of a table have fixed types.
pub fn parse_if_encoded(value: &Value) -> Value {
    let parsed = value.as_str().and_then(|text| serde_json::from_str(text).ok());
    parsed.unwrap_or_else(|| value.clone())
}

fn content_of(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

fn role_of(message: &Value) -> Option<String> {
    let role = message["role"].as_str().or(message["from"].as_str())?.to_lowercase();
    Some(match &*role {
        "human" => "user".into(),
        "gpt" | "chatgpt" | "bing" | "bard" | "bot" | "model" => "assistant".into(),
        "developer" => "system".into(),
        "observation" | "function" | "function_response" => "tool".into(),
        _ => role,
    })
}

/// Converts one message to transformers' form. The caller puts "message N" in front of an error.
fn normalize(message: &Value) -> Result<Value, Problem> {
    let mut role = role_of(message).ok_or("has neither a `role` nor a `from`")?;
    // Null fields are removed, because templates test whether a key is defined.
    let mut fields: Map<_, _> = message.as_object().cloned().unwrap_or_default();
    fields.retain(|_, value| !value.is_null());

    let mut calls = match fields.shift_remove("tool_calls").as_ref().map(parse_if_encoded) {
        Some(Value::Array(calls)) => calls,
        Some(_) => return Err("has `tool_calls` that are not a list".into()),
        None => Vec::new(),
    };
    calls.extend(fields.shift_remove("function_call"));
    let mut content = match fields.get("content").or(fields.get("value")) {
        Some(content) => text_of(content)?,
        None if is_message(message) || !calls.is_empty() => String::new(),
        None => return Err("has neither a `content` nor a `value`".into()),
    };
    // ShareGPT stores a tool call as a message of its own, with the role `function_call`.
    if role == "function_call" {
        role = "assistant".into();
        match serde_json::from_str(&content) {
            Ok(Value::Array(several)) => calls = several,
            Ok(call @ Value::Object(_)) => calls = vec![call],
            _ => {}
        }
        if !calls.is_empty() {
            content.clear();
        }
    }

    fields.shift_remove("from");
    fields.shift_remove("value");
    fields.insert("role".into(), role.into());
    fields.insert("content".into(), content.into());
    if !calls.is_empty() {
        let calls = calls.into_iter().map(normalize_call).collect::<Result<_, _>>()?;
        fields.insert("tool_calls".into(), calls);
    }
    Ok(fields.into())
}

/// Returns a message's content as text. A list of parts is joined by newlines, as in llama.cpp's
/// server and vLLM.
fn text_of(content: &Value) -> Result<String, Problem> {
    let parts = match content {
        Value::String(text) => return Ok(text.clone()),
        Value::Array(parts) => parts,
        // Any other JSON value is taken to be the result of a tool.
        other => return Ok(other.to_string()),
    };
    let mut texts = Vec::new();
    for part in parts {
        let kind = part["type"].as_str().unwrap_or_default();
        if let Some(text) = part.as_str().or(part["text"].as_str()) {
            texts.push(text);
        } else if !MEDIA.iter().any(|medium| kind.contains(medium)) {
            return Err(format!(
                "has a part of the type '{kind}', which is neither text nor media"
            ));
        }
    }
    Ok(texts.join("\n"))
}

/// OpenAI's `arguments` are JSON in a string, and templates expect the object.
fn normalize_call(mut call: Value) -> Result<Value, Problem> {
    if !call["function"].is_object() {
        call = json!({ "type": "function", "function": call });
    }
    if !call["function"]["name"].is_string() {
        return Err("has a tool call with no `name`".into());
    }
    if let Some(arguments) = call["function"].get_mut("arguments") {
        *arguments = parse_if_encoded(arguments);
    }
    Ok(call)
}
