//! Keeps a text from a model or a user text, in HTML, SVG and Markdown.

use super::terminal::{Column, printable};

pub fn xml_text(text: &str) -> String {
    let entities = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\"", "&quot;")];
    entities.iter().fold(printable(text), |text, (raw, entity)| text.replace(raw, entity))
}

pub fn markdown_text(text: &str) -> String {
    let escape = |letter: char| {
        if r"\`*_[]<>|&~$".contains(letter) { format!("\\{letter}") } else { letter.into() }
    };
    printable(text).chars().map(escape).collect()
}

/// The cells are Markdown already.
pub fn markdown_table(columns: &[Column], rows: Vec<Vec<String>>) -> Vec<String> {
    let headings = columns.iter().map(|column| column.heading().into()).collect();
    let rule = |column: &Column| if matches!(column, Column::Right(_)) { "---:" } else { "---" };
    let rules = columns.iter().map(|column| rule(column).into()).collect();
    let rows = [headings, rules].into_iter().chain(rows);
    rows.map(|cells| format!("| {} |", cells.join(" | "))).collect()
}
