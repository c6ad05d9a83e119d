//! Compares what models predict over a text, scored as llama-perplexity scores it.

use std::path::Path;

use crate::backend::cpu::Cpu;
use crate::backend::gpu::Gpu;
use crate::container::Container;
use crate::engine::{Gpus, Hardware, MemoryNeed};
use crate::error::{Error, Result};
use crate::model::{Arrangement, Role, Transformer};
use crate::progress::{Meter, OnProgress, Stage};
use crate::runtime::product_speed;
use crate::runtime::{Pass, Predictions, Predictor, Sampling, Text, Tokens, open_to_judge, score};

/// The source runs once. Only the inputs of the heads are kept, and never the logits.
pub fn predictions(
    source: &Container,
    quantized: &[&Container],
    text: &Path,
    sampling: &Sampling,
    hardware: &Hardware,
    on_progress: OnProgress,
    on_warning: &dyn Fn(&str),
) -> Result<Vec<Predictions>> {
    let text = &Text::open(source, Arrangement::Checkpoint, Some(text), sampling)?;
    text.warnings.iter().for_each(|warning| on_warning(warning));
    let models = quantized.iter().map(|it| open_to_judge(it)).collect::<Result<Vec<_>>>()?;
    let source = &text.model;
    let known = source.embedding().weights.rows;
    let positions = |it: &Transformer| it.outer.get(Role::Positions).map(|it| it.weights.rows);
    if let Some(other) = models
        .iter()
        .find(|it| it.embedding().weights.rows != known || positions(it) != positions(source))
    {
        return Err(Error::input(
            &other.path,
            format!("its vocabulary or its positions are not those of {}", source.path.display()),
        ));
    }
    let cpu = Cpu::detect();
    let threads = hardware.thread_count();
    let runs = 1 + models.len();
    let need = MemoryNeed { bytes: text.bytes(threads) * runs as u64, ..MemoryNeed::default() };
    let gpus = Gpus::for_hardware(hardware, cpu, move || need.spare(0))?;
    let open = gpus.open_for_model(cpu, text.seconds(threads) * runs as f64)?;
    let measure =
        |gpu: Option<&Gpu>| measure_predictions(source, &text.tokens, &models, gpu, on_progress);
    let found = gpus.attempt(gpus.choose_for_model(&open, threads, product_speed)?, measure)?;
    gpus.warnings().iter().for_each(|warning| on_warning(warning));
    Ok(found)
}

fn measure_predictions(
    source: &Transformer,
    tokens: &Tokens,
    models: &[Transformer],
    gpu: Option<&Gpu>,
    on_progress: OnProgress,
) -> Result<Vec<Predictions>> {
    let all = || [source].into_iter().chain(models);
    let meter = Meter::new(
        on_progress,
        all().map(|it| (it.layers.len() + 1) * tokens.ids.len()).sum::<usize>() as u64,
    );
    let advance = |tokens: usize| meter.advance(Stage::Comparing, tokens as u64);
    let read = |model| Pass::new(model, tokens, gpu)?.finish(&|batch| advance(batch.len()));
    let predictors: Vec<Predictor> = all().map(read).collect::<Result<_>>()?;

    let found = score(&predictors, tokens, &|count| advance(count * predictors.len()))?;
    let summarize = |(found, model): (Predictions, &Transformer)| {
        Some(found).filter(|it| it.kld.is_finite()).ok_or_else(|| {
            Error::input(&model.path, "its logits or the source's overflow as they run")
        })
    };
    found.into_iter().zip(models).map(summarize).collect()
}
