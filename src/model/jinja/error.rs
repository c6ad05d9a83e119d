//! What can be wrong with a chat template.

/// Each variant's message is written to follow the words "the template".
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum TemplateError {
    #[error("is longer than {mebibytes} MiB")]
    TooLong { mebibytes: usize },
    #[error("has an expression or a chain of conditions that is too long")]
    TooComplex,
    /// The template ends within a block, a tag or a string.
    #[error("is cut short ({0})")]
    CutShort(String),
    #[error("is not Jinja ({0})")]
    NotJinja(String),
    #[error("fails ({0})")]
    Fails(String),
    #[error("gives far too much text")]
    TooMuchText,
    #[error("gives far more or far less text than it gets")]
    ImplausibleText,
    #[error("leaves out what the user says")]
    DropsMessages,
    #[error("could not be run ({0})")]
    NotRun(String),
}

impl TemplateError {
    pub(super) fn of_syntax(error: minijinja::Error) -> Self {
        // minijinja has one error kind for all syntax errors, so only its text tells them apart.
        // That is safe because its version is pinned.
        if error.detail().is_some_and(|detail| detail.contains("unexpected end of")) {
            Self::CutShort(describe(&error))
        } else {
            Self::NotJinja(describe(&error))
        }
    }

    pub(super) fn of_rendering(error: minijinja::Error) -> Self {
        Self::Fails(describe(&error))
    }
}

fn describe(error: &minijinja::Error) -> String {
    const LONGEST_CAUSE: usize = 120;
    let cause = error.detail().map_or(error.kind().to_string(), Into::into);
    let cause: String = cause.chars().take(LONGEST_CAUSE).collect();
    match error.line() {
        Some(line) => format!("line {line}: {cause}"),
        None => cause,
    }
}
