//! Cuts requant's own texts into inputs of the sizes that a search model meets.

use super::entry::Entry;

/// Takes the `articles` in turn as sentences, as paragraphs and whole. So about a third of the
/// tokens are in inputs as short as queries, and a third in inputs as long as indexed documents.
pub fn in_all_sizes<'a>(articles: impl Iterator<Item = &'a str>) -> impl Iterator<Item = Entry> {
    let pieces = articles.enumerate().flat_map(|(index, article)| match index % 3 {
        0 => sentences(article),
        1 => article.split("\n\n").collect(),
        _ => vec![article],
    });
    // A line of code may be a lone bracket, which nobody searches for.
    pieces.filter(|piece| piece.contains(char::is_alphanumeric)).map(Entry::passage)
}

fn sentences(text: &str) -> Vec<&str> {
    let mut sentences = Vec::new();
    let mut start = 0;
    for (at, mark) in text.match_indices(['.', '?', '!', '。', '\n']) {
        let end = at + mark.len();
        // A full stop within a number or a name has no space after it.
        if matches!(mark, "。" | "\n") || text[end..].starts_with(' ') {
            sentences.push(&text[start..end]);
            start = end;
        }
    }
    sentences.push(&text[start..]);
    sentences
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn articles_take_turns_as_sentences_paragraphs_and_wholes() {
        let article = "It cost 1.5 euros. Why?\n\n}\n\n好。Fine";
        let entries = in_all_sizes([article; 3].into_iter());
        let found: Vec<_> = entries.map(|entry| entry.documents[0].trim().to_owned()).collect();
        let sentences = ["It cost 1.5 euros.", "Why?", "好。", "Fine"];
        assert_eq!(found[..4], sentences);
        assert_eq!(found[4..], ["It cost 1.5 euros. Why?", "好。Fine", article]);
    }
}
