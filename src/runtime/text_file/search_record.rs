//! Recognizes the records of data sets for search: a query with its documents, or a pair of
//! sentences.

use serde_json::Value;

use super::record::Record;
use crate::container::Problem;
use crate::runtime::passages::Entry;

const QUERIES: [&str; 5] = ["query", "question", "anchor", "sentence1", "premise"];

/// The keys of sentence-transformers' and FlagEmbedding's training data, and of a request to
/// `/rerank`. Each holds a text or a list of texts.
const DOCUMENTS: [&str; 12] = [
    "positive",
    "pos",
    "answer",
    "sentence2",
    "hypothesis",
    "document",
    "documents",
    "passage",
    "passages",
    "texts",
    "negative",
    "neg",
];

/// Reads any record that a language model could read, too. A chat is one passage.
pub fn entry_of(record: Value) -> Result<Entry, Problem> {
    let query = QUERIES.iter().find_map(|&key| record[key].as_str());
    let mut documents = Vec::new();
    for key in DOCUMENTS {
        let value = &record[key];
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let texts = items.iter().filter_map(|item| item.as_str().or(item["text"].as_str()));
        documents.extend(texts.map(String::from));
    }
    if !documents.is_empty() {
        return Ok(Entry { query: query.map(String::from), documents });
    }
    let lone_text = query.or(record["sentence"].as_str()).map(Entry::passage);
    match Record::of(record) {
        Ok(Record::Text(text)) => Ok(Entry::passage(&text)),
        Ok(Record::Chat(chat)) => Ok(Entry::passage(&chat.plain_text())),
        Err(problem) => lone_text
            .ok_or_else(|| format!("{problem}, and for search those with `query` and `documents`")),
    }
}
