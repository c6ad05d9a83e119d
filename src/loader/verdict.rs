//! Asks each loader of a layout about an output, and refuses one that none of them would load.

use super::assignment::QuantizedModel;
use super::interface::{Answer, Loader};
use crate::container::Problem;

#[derive(Default)]
pub struct Verdict {
    /// The programs that are known to load it.
    pub loaders: Vec<&'static str>,
    pub warnings: Vec<String>,
}

pub fn judge(model: &QuantizedModel, loaders: &[&dyn Loader]) -> Result<Verdict, Problem> {
    let mut verdict = Verdict::default();
    if model.quantized().next().is_none() {
        return Ok(verdict);
    }
    let mut untested = Vec::new();
    let mut objections = Vec::new();
    for loader in loaders {
        match loader.answer(model) {
            Answer::Loads => verdict.loaders.push(loader.name()),
            Answer::Untested => untested.push(loader.name()),
            Answer::Objects(objection) => objections.push(objection),
            Answer::Declines => {}
        }
    }

    if !objections.is_empty() {
        let objections = objections.join("; ");
        let willing = [&verdict.loaders[..], &untested].concat().join(" or ");
        if willing.is_empty() {
            return Err(format!("no program would load it: {objections}"));
        }
        verdict.warnings.push(format!("only {willing} loads it: {objections}"));
    }
    if !untested.is_empty() {
        let model_type = match model.anatomy.model_type {
            Some(name) => format!("of the type '{name}'"),
            None => "of this architecture".into(),
        };
        verdict.warnings.push(format!(
            "no test has loaded a quantized model {model_type}; check that {} loads it with no \
             missing or unexpected weights",
            untested.join(" or ")
        ));
    }
    Ok(verdict)
}
