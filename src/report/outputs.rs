//! Compares what models make of a text: their predictions, their embeddings or their rankings.

use crate::backend::cpu::Cpu;
use crate::backend::gpu::Gpu;
use crate::container::Container;
use crate::engine::{Gpus, Hardware, MemoryNeed};
use crate::error::{Error, Result};
use crate::model::gguf_keys::GgufKeys;
use crate::model::{Arrangement, Pooling, Purpose, Role, Transformer};
use crate::progress::{Meter, OnProgress, Stage};
use crate::runtime::product_speed;
use crate::runtime::{
    Agreement, Pass, Predictor, Sampling, Scores, Text, TextSource, Tokens, open_to_judge,
    readout_of, score,
};

/// The source runs once. Only the inputs of the heads are kept, and never the logits.
pub fn agreements(
    source: &Container,
    quantized: &[&Container],
    text: TextSource,
    sampling: &Sampling,
    hardware: &Hardware,
    on_progress: OnProgress,
    on_warning: &dyn Fn(&str),
) -> Result<Vec<Agreement>> {
    // A folder may have been converted with another pooling than its own.
    let readout = readout_of(source, quantized.iter().find_map(|model| stated_pooling(model)))?;
    let mut text = Text::with_readout(source, readout, Arrangement::Checkpoint, text, sampling)?;
    if quantized.iter().any(|model| matches!(model, Container::Gguf(_))) {
        text.use_one_token_type();
    }
    check_has_ranking(&text)?;
    text.warnings.iter().for_each(|warning| on_warning(warning));
    if quantized.is_empty() {
        return Ok(Vec::new());
    }
    let source = &text.model;
    let models =
        quantized.iter().map(|model| open_like(source, model)).collect::<Result<Vec<_>>>()?;

    let cpu = Cpu::detect();
    let threads = hardware.thread_count();
    let runs = 1 + models.len();
    let need = MemoryNeed { bytes: text.bytes(threads) * runs as u64, ..MemoryNeed::default() };
    let gpus = Gpus::for_hardware(hardware, cpu, move || need.spare(0))?;
    let open = gpus.open_for_model(cpu, text.seconds(threads) * runs as f64)?;
    let measure_on = |gpu: Option<&Gpu>| measure(source, &text.tokens, &models, gpu, on_progress);
    let found = gpus.attempt(gpus.choose_for_model(&open, threads, product_speed)?, measure_on)?;
    gpus.warnings().iter().for_each(|warning| on_warning(warning));
    Ok(found)
}

fn stated_pooling(model: &Container) -> Option<Pooling> {
    let Container::Gguf(file) = model else { return None };
    let pooling = GgufKeys::read(&file.metadata).ok()?.pooling_type.value;
    pooling.filter(|&pooling| pooling != Pooling::None)
}

/// Opens a quantized model, and checks that it takes and gives what its `source` does.
fn open_like(source: &Transformer, container: &Container) -> Result<Transformer> {
    let pooling = source.hyperparameters.pooling;
    let readout = readout_of(container, Some(pooling).filter(|&pooling| pooling != Pooling::None))?;
    let mut model = open_to_judge(container, &readout)?;
    // A GGUF file may leave the pooling to its caller.
    if model.hyperparameters.pooling == Pooling::None && pooling != Pooling::Rank {
        model.hyperparameters.pooling = pooling;
    }

    let rows = |model: &Transformer| {
        [Role::Embedding, Role::Positions, Role::TokenTypes]
            .map(|role| model.outer.get(role).map(|table| table.weights.rows))
    };
    let output_len = |model: &Transformer| match model.purpose() {
        Purpose::Embedding => Some(
            model.modules_after_pooling().last().map_or(model.width(), |last| last.weights.rows),
        ),
        _ => None,
    };
    let difference = if rows(&model) != rows(source) {
        "its vocabulary or its positions are not those"
    } else if model.purpose() != source.purpose() || model.pooled_tokens() != source.pooled_tokens()
    {
        "its pooling is not that"
    } else if output_len(&model) != output_len(source) {
        "the length of its embeddings is not that"
    } else {
        return Ok(model);
    };
    Err(Error::input(&model.path, format!("{difference} of {}", source.path.display())))
}

fn check_has_ranking(text: &Text) -> Result<()> {
    let queries = &text.tokens.queries;
    if queries.is_empty() || queries.windows(2).any(|pair| pair[0] == pair[1]) {
        return Ok(());
    }
    Err(Error::input(&text.path, "none of its queries has two documents to rank"))
}

fn measure(
    source: &Transformer,
    tokens: &Tokens,
    models: &[Transformer],
    gpu: Option<&Gpu>,
    on_progress: OnProgress,
) -> Result<Vec<Agreement>> {
    let all = || [source].into_iter().chain(models);
    let meter = Meter::new(
        on_progress,
        all().map(|it| (it.layers.len() + 1) * tokens.ids.len()).sum::<usize>() as u64,
    );
    let advance = |tokens: usize| meter.advance(Stage::Comparing, tokens as u64);
    let read = |model| Pass::new(model, tokens, gpu)?.finish(&|batch| advance(batch.len()));
    let predictors: Vec<Predictor> = all().map(read).collect::<Result<_>>()?;

    let found =
        score(&Vec::from_iter(&predictors), tokens, &|count| advance(count * predictors.len()))?;
    let summarize = |(found, model): (Scores, &Transformer)| {
        Some(found.agreement).filter(|it| it.loss().is_finite()).ok_or_else(|| {
            Error::input(&model.path, "its logits or the source's overflow as they run")
        })
    };
    found.into_iter().zip(models).map(summarize).collect()
}
