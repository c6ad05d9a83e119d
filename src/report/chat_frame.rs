//! The fixed texts that a chat template puts around the turns of a plain chat. They are found by
//! rendering marked chats, and serve a program that does not read Jinja.

use serde_json::{Value, json};

use crate::container::Container;
use crate::model::jinja;
use crate::model::vocabulary::ChatTemplate;

const SYSTEM: &str = "QxSystemxQ";
const FIRST: &str = "QxFirstxQ";
const ANSWER: &str = "QxAnswerxQ";
const SECOND: &str = "QxSecondxQ";

/// A chat is `start`, a question, and then either `before_reply`, or `before_answer`, an earlier
/// answer, `before_question` and the next question. All come from the model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ChatFrame {
    /// With any default system prompt, and without a BOS token that the tokenizer adds.
    pub start: String,
    /// In the place of `start`: the texts before and after a system prompt. None if the template
    /// takes none.
    pub around_system: Option<[String; 2]>,
    /// Between a question and an earlier answer.
    pub before_answer: String,
    /// Between an earlier answer and the next question.
    pub before_question: String,
    /// After the last question.
    pub before_reply: String,
}

/// None unless the model is a GGUF file whose template frames each turn by fixed texts.
pub fn chat_frame(model: &Container) -> Option<ChatFrame> {
    let Container::Gguf(file) = model else { return None };
    let template = ChatTemplate::of_gguf(&file.metadata)?;
    let adds_bos = file.metadata.flag("tokenizer.ggml.add_bos_token").ok()? != Some(false);
    let without_bos = |text: String| match text.strip_prefix(&template.bos_token) {
        Some(rest) if adds_bos => rest.into(),
        _ => text,
    };

    let chat = [("user", FIRST), ("assistant", ANSWER), ("user", SECOND)];
    let [start, before_answer, before_question, before_reply] = gaps(&template, &chat)?;
    let around_system = gaps(&template, &[("system", SYSTEM), ("user", FIRST)])
        .map(|[before, after, _]| [without_bos(before), after]);
    Some(ChatFrame {
        start: without_bos(start),
        around_system,
        before_answer,
        before_question,
        before_reply,
    })
}

/// The texts before, between and after the marks of these turns.
fn gaps<const N: usize>(template: &ChatTemplate, turns: &[(&str, &str)]) -> Option<[String; N]> {
    let context = |content: fn(&str) -> Value| {
        let message =
            |(role, mark): &(&str, &str)| json!({ "role": role, "content": content(mark) });
        let messages = Vec::from_iter(turns.iter().map(message));
        let mut variables = template.variables(&messages, &Value::Null);
        variables["add_generation_prompt"] = true.into();
        variables
    };
    // The template of a multimodal model may take only a list of parts.
    let contexts =
        [context(|mark| json!(mark)), context(|mark| json!([{ "type": "text", "text": mark }]))];
    let cut = |text: String| {
        let mut rest = &*text;
        let mut gaps = Vec::new();
        for (_, mark) in turns {
            let (gap, after) = rest.split_once(mark).filter(|_| text.matches(mark).count() == 1)?;
            gaps.push(gap.to_owned());
            rest = after;
        }
        gaps.push(rest.into());
        gaps.try_into().ok()
    };
    jinja::render(&template.source, &contexts).ok()?.into_iter().flatten().find_map(cut)
}
