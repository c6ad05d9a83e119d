//! The text that llama.cpp puts around the input of a search model.

use serde_json::{Value, json};

use super::readout::Readout;
use crate::container::Problem;
use crate::model::structure::Classifier;
use crate::model::vocabulary::{ChatTemplate, Vocabulary};
use crate::model::{Pooling, Role, Transformer, jinja};

/// The name of the template in which llama.cpp replaces [`QUERY`] and [`DOCUMENT`]. It is plain
/// text, and not Jinja.
pub const RERANK: &str = "rerank";
pub const QUERY: &str = "{query}";
pub const DOCUMENT: &str = "{document}";

const QWEN3_INSTRUCTION: &str =
    "Given a web search query, retrieve relevant passages that answer the query";

/// Gives a reranker its prompt, and warns of what the caller has to do, or llama.cpp cannot.
pub fn settle(
    vocabulary: &mut Vocabulary,
    model: &Transformer,
    readout: &Readout,
    warnings: &mut Vec<String>,
) -> Result<(), Problem> {
    let ranks = readout.pooling == Pooling::Rank;
    if ranks && model.family.classifier == Classifier::SoftmaxOfLast {
        if let Some(prompt) = rerank_prompt(vocabulary, readout)? {
            vocabulary.chat_templates.insert(RERANK.into(), prompt);
            // The prompt is whole, and llama-embedding would add these to it.
            vocabulary.special.adds_bos = false;
            vocabulary.special.adds_eos = false;
            return Ok(());
        }
        warnings.push(format!(
            "it has no prompt for reranking, so llama.cpp joins the query and the document as they are; if it was trained with one, put that in additional_chat_templates/{RERANK}.jinja, with {QUERY} and {DOCUMENT}"
        ));
    }

    if let Some(prompt) = readout.default_prompt().filter(|_| readout.pooling != Pooling::None) {
        warnings.push(format!(
            "sentence-transformers starts each text with the prompt {prompt:?}, and with llama.cpp the caller has to"
        ));
    }
    let has_types = model.outer.get(Role::TokenTypes).is_some_and(|types| types.weights.rows > 1);
    if ranks && has_types && vocabulary.special.marks_second_text {
        warnings.push("llama.cpp gives every token the type 0, where the model was trained with 1 for a document, so it scores and ranks otherwise than transformers; a reranker of XLM-RoBERTa, ModernBERT or Qwen3 has no such types".into());
    }
    Ok(())
}

/// Returns the prompt of a reranker that is a decoder, or None if nothing tells what it is.
pub fn rerank_prompt(
    vocabulary: &Vocabulary,
    readout: &Readout,
) -> Result<Option<String>, Problem> {
    let has_both_texts = |prompt: &String| prompt.contains(QUERY) && prompt.contains(DOCUMENT);
    if let Some(own) = vocabulary.chat_templates.get(RERANK) {
        if !has_both_texts(own) {
            return Err(format!("its chat template '{RERANK}' lacks {QUERY} or {DOCUMENT}"));
        }
        return Ok(Some(own.clone()));
    }
    let instruction = readout.default_prompt();
    let rendered = render_pair(vocabulary, instruction).filter(has_both_texts);
    let usual = || qwen3_prompt(instruction.unwrap_or(QWEN3_INSTRUCTION));
    Ok(rendered.or_else(|| readout.is_like_qwen3_reranker().then(usual)))
}

/// sentence-transformers and vLLM give the chat template a pair as two messages, with the roles
/// `query` and `document`. A template for ordinary chats fails on those, or leaves them out.
fn render_pair(vocabulary: &Vocabulary, instruction: Option<&str>) -> Option<String> {
    let text_of = |id: Option<usize>| id.map(|id| vocabulary.tokens[id].text.clone());
    let template = ChatTemplate {
        source: vocabulary.chat_templates.get("default")?.clone(),
        bos_token: text_of(vocabulary.special.bos).unwrap_or_default(),
        eos_token: text_of(vocabulary.special.eos).unwrap_or_default(),
    };
    // Plain ChatML prints any role, and is no prompt for a reranker.
    if !["'query'", "\"query\""].iter().any(|role| template.source.contains(role)) {
        return None;
    }
    let message = |role: &str, content: &str| json!({ "role": role, "content": content });
    let mut messages = Vec::from_iter(instruction.map(|text| message("system", text)));
    messages.extend([message("query", QUERY), message("document", DOCUMENT)]);
    let mut variables = template.variables(&messages, &Value::Null);
    // The model's answer is the next token.
    variables["add_generation_prompt"] = true.into();
    jinja::render(&template.source, &[variables]).ok()?.pop()?.ok()
}

/// The prompt that Qwen3-Reranker was trained with, as its model card gives it.
fn qwen3_prompt(instruction: &str) -> String {
    format!(
        "<|im_start|>system\n\
         Judge whether the Document meets the requirements based on the Query and the Instruct \
         provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n\
         <|im_start|>user\n\
         <Instruct>: {instruction}\n<Query>: {QUERY}\n<Document>: {DOCUMENT}<|im_end|>\n\
         <|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
}
