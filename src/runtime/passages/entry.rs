//! One line or record of a text, and the queries that a reranker gets for a text that has none.

/// A made-up query has at most this many words, and characters.
const QUERY_WORDS: usize = 10;
const QUERY_CHARS: usize = 80;

/// Some documents, and the query that they are candidates for, if the text gives one.
#[derive(Clone)]
pub struct Entry {
    pub query: Option<String>,
    pub documents: Vec<String>,
}

impl Entry {
    pub fn passage(text: &str) -> Self {
        Self { query: None, documents: vec![text.into()] }
    }

    /// Reads a line as llama-embedding reads it for a reranker: a tab separates a query from its
    /// document.
    pub fn of_line(line: &str) -> Self {
        match line.trim().split_once('\t') {
            Some((query, document)) => {
                Self { query: Some(query.into()), documents: vec![document.into()] }
            }
            None => Self::passage(line),
        }
    }

    /// Returns the entry's query, or else the first words of its longest document. That document
    /// then answers the query, and its neighbours in the text are near misses.
    pub fn query_or_opening(&self) -> String {
        if let Some(query) = &self.query {
            return query.clone();
        }
        let longest = self.documents.iter().max_by_key(|document| document.len());
        let words = longest.into_iter().flat_map(|document| document.split_whitespace());
        Vec::from_iter(words.take(QUERY_WORDS)).join(" ").chars().take(QUERY_CHARS).collect()
    }
}
