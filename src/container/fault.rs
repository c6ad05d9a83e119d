//! What is wrong with a file, before it is known which path to blame.

use std::fmt::{self, Display};
use std::path::Path;

use crate::error::Error;

/// What is wrong with a file, worded to follow its path: "it is not a GGUF file".
pub type Problem = String;

/// A problem, and the tensor that it concerns, if any.
#[derive(Debug)]
pub struct Fault {
    problem: Problem,
    tensor: Option<String>,
}

impl Fault {
    /// Gives "tensor '`name`' `clause`".
    pub fn of_tensor(name: &str, clause: impl Display) -> Self {
        Self::naming(name, format!("tensor '{name}' {clause}"))
    }

    /// For a `problem` whose text already names the tensor.
    pub fn naming(tensor: &str, problem: Problem) -> Self {
        Self { problem, tensor: Some(tensor.into()) }
    }

    /// Puts the problem into a longer sentence.
    pub fn within(self, sentence: impl FnOnce(Problem) -> Problem) -> Self {
        Self { problem: sentence(self.problem), ..self }
    }

    pub fn in_file(self, path: &Path) -> Error {
        Error::Input { path: path.into(), problem: self.problem, tensor: self.tensor }
    }
}

impl Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.problem)
    }
}

impl<Text: Into<Problem>> From<Text> for Fault {
    fn from(problem: Text) -> Self {
        Self { problem: problem.into(), tensor: None }
    }
}
