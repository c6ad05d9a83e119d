//! Where the inputs of a layer can be divided by scales at no cost: in whatever produces them.

use std::collections::HashMap;

use crate::container::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::format::scheme::{Data, Granularity, Method, Number, Scheme};
use crate::model::{Module, Role, bias_of, families, import};

/// Each output of the producer is divided by a scale, and each column of the consumers that takes
/// it is multiplied by the same.
pub struct Fold {
    pub producer: String,
    pub consumers: Vec<String>,
    /// For each column, the output that it takes. Heads of attention share their values.
    pub outputs: Vec<usize>,
    /// AWQ, which makes weights easier to round, instead of SmoothQuant, which does so for inputs.
    pub is_awq: bool,
}

impl Fold {
    pub fn tensors(&self) -> impl Iterator<Item = String> {
        self.consumers.iter().cloned().chain([self.producer.clone(), bias_of(&self.producer)])
    }
}

fn is_awq(scheme: Scheme) -> bool {
    scheme.method() == Method::Awq
}

/// Floats of eight bits have the range for outliers.
fn is_smoothed(scheme: Scheme) -> bool {
    let is_static = matches!(scheme.data(), Data::Ranges | Data::RangesPerStep);
    scheme.method() == Method::LowRank
        || (is_static && scheme.activations().is_some_and(|it| it.format == Number::Int(8)))
}

/// `schemes` are by the name of the weight. The folds come in an order in which each fold finds its consumers as they will be quantized.
pub fn find(
    model: &Checkpoint,
    schemes: &HashMap<String, Scheme>,
    warnings: &mut Vec<String>,
) -> Result<Vec<Fold>> {
    let any = |test: fn(Scheme) -> bool| schemes.values().any(|&scheme| test(scheme));
    if !any(is_awq) && !any(is_smoothed) {
        return Ok(Vec::new());
    } else if any(|scheme| scheme.data() == Data::Moments) || (any(is_awq) && any(is_smoothed)) {
        return Err(Error::Usage(
            "GPTQ, AWQ and smoothed types cannot be mixed in one model".into(),
        ));
    }
    if any(|scheme| {
        scheme.weights().is_some_and(|it| matches!(it.granularity, Granularity::TensorGroup(_)))
    }) {
        return Err(Error::Usage(
            "NVFP4 cannot be mixed with AWQ or smoothed types in one model".into(),
        ));
    }
    let damaged = |problem| Error::input(&model.path, problem);
    let Some(transformer) = import::outline(model).map_err(damaged)? else {
        let families = families::list(|it| it.is_plain && it.has(Role::Gate));
        let limit = format!("requant knows where to fold scales only in {families}");
        if any(is_awq) {
            return Err(Error::input(&model.path, format!("{limit}; GPTQ works for any model")));
        }
        warnings.push(format!("the activations are not smoothed: {limit}"));
        return Ok(Vec::new());
    };

    let (heads, mut folds) = (transformer.hyperparameters.heads(), Vec::new());
    for layer in &transformer.layers {
        let (Some(values), up) = (layer.get(Role::Value), &layer[Role::Up]) else { continue };
        let shared_value = |column: usize| {
            column / heads.len / (heads.queries / heads.keys) * heads.len + column % heads.len
        };
        let [attention, attention_output, ffn, ffn_output] = layer.dense_groups();
        let mut add =
            |producer: &String, consumers: &[Module], output_of: &dyn Fn(usize) -> usize| {
                let gains = |it: &Module| {
                    schemes.get(&it.name).is_some_and(|&it| is_awq(it) || is_smoothed(it))
                };
                // Rows that share one scale would lose more by being divided than the consumers gain.
                let granularity =
                    schemes.get(producer).and_then(|it| it.weights()).map(|it| it.granularity);
                if consumers.iter().any(gains) && granularity != Some(Granularity::Tensor) {
                    folds.push(Fold {
                        producer: producer.clone(),
                        consumers: consumers.iter().map(|it| it.name.clone()).collect(),
                        outputs: (0..consumers[0].weights.columns).map(output_of).collect(),
                        is_awq: any(is_awq),
                    });
                }
            };
        add(&values.name, attention_output, &shared_value);
        add(&up.name, ffn_output, &|column| column);
        add(&layer[Role::AttentionNorm].name, attention, &|column| column);
        add(&layer[Role::FfnNorm].name, ffn, &|column| column);
    }
    Ok(folds)
}
