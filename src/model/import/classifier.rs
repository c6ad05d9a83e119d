//! Gives a reranker's classifier the form in which llama.cpp scores with it.

use super::faults::missing;
use crate::container::Fault;
use crate::container::checkpoint::json::{Json, Object};
use crate::format::Format;
use crate::io::{Source, Span};
use crate::model::config::Config;
use crate::model::module::Module;
use crate::model::role::Role;
use crate::model::structure::Classifier;
use crate::model::transformer::Transformer;
use crate::tensor::Matrix;

/// What transformers calls two labels that were given no names. By custom the second is the
/// positive one.
const UNNAMED_LABELS: [&str; 2] = ["LABEL_0", "LABEL_1"];

/// The ids of the tokens with which a language model says whether a document fits a query. Its score
/// is σ(logit of yes − logit of no), or with no `no` σ(logit of yes).
#[derive(Clone, Copy)]
pub struct Answers {
    pub yes: usize,
    pub no: Option<usize>,
}

/// Makes a classifier of the LM head's rows for the answers.
pub fn add_from_head(model: &mut Transformer, answers: Answers) -> Result<(), Fault> {
    if model.hyperparameters.lacks_output {
        return Err(missing("lm_head.weight"));
    }
    let head = model.head();
    let row = |id: usize| {
        if id < head.weights.rows {
            Ok(head.weights.slice(id..id + 1))
        } else {
            Err(Fault::of_tensor(&head.name, format!("has no row for the token {id}, an answer")))
        }
    };
    let weights = yes_and_no(row(answers.yes)?, answers.no.map(row).transpose()?);
    let name = format!("{}[answers]", head.name);
    model.outer.insert(Module::new(Role::ClassifierOutput, None, name, weights));
    model.hyperparameters.labels = vec!["yes".into(), "no".into()];
    Ok(())
}

/// Checks that a `…ForSequenceClassification` has all of its classifier, and names its outputs.
pub fn settle_own(model: &mut Transformer, config: &Config) -> Result<(), Fault> {
    let family = model.family;
    for &role in Role::ALL.iter().filter(|role| role.is_of_classifier()) {
        if let Some(name) = family.names_of(role, None).next()
            && !model.outer.has(role)
        {
            return Err(missing(&format!("{name}.weight")));
        }
    }
    let mut output = model.outer[Role::ClassifierOutput].clone();
    let mut labels = labels_in(config, output.weights.rows)?;
    if labels.len() == 1 && family.classifier == Classifier::SoftmaxOfLast {
        output.weights = yes_and_no(output.weights, None);
        labels = vec!["yes".into(), "no".into()];
    } else if labels.len() > 1 {
        // llama-server ranks by the first output, so the positive label has to come first.
        if labels == UNNAMED_LABELS {
            labels.reverse();
            output.weights = output.weights.reordered([1, 0].into());
            output.bias = output.bias.map(|bias| bias.with_columns([1, 0].into()));
        }
        model.hyperparameters.caveats.push(format!(
            "its classifier has {} labels, and llama-server ranks by the first in the file, '{}'",
            labels.len(),
            labels[0]
        ));
    }
    model.outer.insert(output);
    model.hyperparameters.labels = labels;
    Ok(())
}

/// llama.cpp takes a softmax over the outputs, and that of one output would always be 1. With zeros
/// for a missing `no`, the first output is σ(yes · x), as in sentence-transformers.
fn yes_and_no(yes: Matrix, no: Option<Matrix>) -> Matrix {
    let no = no.unwrap_or_else(|| {
        let zeros =
            Source::owned(yes.source().path(), Format::F32.to_bytes(&vec![0.0; yes.columns]));
        Matrix::stored(Span::whole(zeros), Format::F32, 1, yes.columns)
    });
    Matrix::stacked(vec![yes, no])
}

fn labels_in(config: &Config, count: usize) -> Result<Vec<String>, Fault> {
    let names = config.get::<&Object>("id2label")?;
    let label = |id: usize| {
        let name = names.and_then(|names| names.get(&id.to_string())).and_then(Json::as_str);
        name.map_or_else(|| format!("LABEL_{id}"), Into::into)
    };
    Ok((0..count).map(label).collect())
}
