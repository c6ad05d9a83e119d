//! What requant says that it would do with `model.gguf`.

use crate::support::run::items;
use crate::support::scratch::Scratch;

pub struct Plan {
    pub recipe: String,
    pub tensors: Vec<Choice>,
    pub warnings: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub struct Choice {
    pub name: String,
    pub to: String,
    pub reason: String,
}

impl Plan {
    #[track_caller]
    pub fn of(scratch: &Scratch, type_and_options: &str) -> Self {
        let job = format!("model.gguf out.gguf {type_and_options} --dry-run --json");
        let report = scratch.requant(&job).succeeds().json();
        let output = &report["outputs"][0];
        let tensors = items(&output["tensors"]).iter().map(|row| Choice {
            name: text(&row["name"]),
            to: text(&row["to"]),
            reason: text(&row["reason"]),
        });
        Self {
            recipe: text(&output["recipe"]),
            tensors: tensors.collect(),
            warnings: items(&report["warnings"]).iter().map(text).collect(),
        }
    }

    #[track_caller]
    pub fn tensor(&self, name: &str) -> &Choice {
        self.tensors.iter().find(|choice| choice.name == name).expect(name)
    }

    /// The tensors that get a type, in the order of the output.
    pub fn names_in(&self, tensor_type: &str) -> Vec<&str> {
        let chosen = self.tensors.iter().filter(|choice| choice.to == tensor_type);
        chosen.map(|choice| choice.name.as_str()).collect()
    }
}

fn text(value: &serde_json::Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string")).to_owned()
}
