//! Predicts the KL divergence that each format would add in each weight, by running the model
//! forward.
//!
//! For small errors, the divergence is a sum over the weights of a sensitivity times the squared
//! error of the weight's output (the linearity theorem of HIGGS; Malinovskii et al., 2024). The
//! errors come from GPTQ on a few rows. Each sensitivity comes from a probe: a run of the model
//! with [`Noise`] of a known size added.
//!
//! The [loss](crate::Agreement::loss) of an embedder or a reranker is quadratic in small errors too,
//! and takes the place of the divergence.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;

use crate::backend::gpu::Gpu;
use crate::error::Result;
use crate::format::Format;
use crate::method::gptq::hessian_bytes;
use crate::method::{FormatErrors, Moments};
use crate::model::{Group, InputId, Module, Modules, Purpose, Role, Transformer};
use crate::runtime::{Noise, Pass, Text, Tokens, score};

/// The Hessians are summed over at most this many sequences of `HESSIAN_LEN` tokens, which is
/// enough to rank formats. Short sequences cover more kinds of text.
const HESSIAN_SEQUENCES: usize = 16;
const HESSIAN_LEN: usize = 128;

/// A probe runs sequences of this length, and scores all but the first eighth of each.
const PROBE_LEN: usize = 128;

/// How many sequences one probe runs.
const SEQUENCES_OF_PROBE: RangeInclusive<usize> = 4..=8;

/// A reranker's probes run this many times as much, since each pair gives only one number.
const MORE_FOR_RERANKER: usize = 4;

/// All probes together run about this many sequences for each chunk of the text, up to
/// `MOST_PROBED`.
const PROBED_PER_CHUNK: usize = 9;
const MOST_PROBED: usize = 640;

/// The formats that a weight may take, by its name.
pub type Candidates<'a> = HashMap<&'a str, &'a [Format]>;

/// Called with the share of the whole job that was done since the last call.
type OnShare<'a> = &'a (dyn Fn(f64) -> Result<()> + Sync);

/// One route by which a weight's errors reach the logits. A tied embedding has two: the lookup and
/// the LM head.
struct ErrorPath<'a> {
    module: &'a Module,
    /// Whether the weight is used as an embedding table, and not in a matrix product.
    is_lookup: bool,
    /// The error of each candidate format, in the same units as the size of a [`Noise`].
    errors: Vec<f64>,
    /// The size of the noise that probes this path, which is the error of a format of about four
    /// bits.
    noise: f64,
}

/// Paths of one role that get their noise in the same run, and so share one sensitivity.
type Probe<'a> = Vec<&'a ErrorPath<'a>>;

/// The work that [`predict`] does if every weight has candidates, for estimates of time.
pub struct Outline {
    pub for_hessians: Tokens,
    pub for_probes: Tokens,
    /// How many runs over `for_probes` start at each layer.
    pub runs_by_first_layer: BTreeMap<usize, usize>,
}

pub fn outline(text: &Text) -> Outline {
    let model = &text.model;
    let path = |module, is_lookup| ErrorPath { module, is_lookup, errors: Vec::new(), noise: 0.0 };
    let modules = Group::all(model).flat_map(|group| group.modules);
    let mut paths: Vec<_> = modules.map(|module| path(module, false)).collect();
    paths.push(path(model.embedding(), true));

    let probes = group_into_probes(text, &paths);
    let mut runs_by_first_layer: BTreeMap<_, _> =
        probes.iter().map(|(&layer, probes)| (layer, probes.len())).collect();
    let for_probes = tokens_for_probes(text, runs_by_first_layer.values().sum());
    // The model also runs twice without noise: for the reference logits, and for probes to branch
    // from.
    *runs_by_first_layer.entry(0).or_default() += 2;
    Outline { for_hessians: tokens_for_hessians(text), for_probes, runs_by_first_layer }
}

/// How many sequences all the probes run together.
fn budget(text: &Text) -> usize {
    (PROBED_PER_CHUNK * text.tokens.chunks()).min(MOST_PROBED)
}

/// Chooses the tokens that every probe runs, given the number of `probes`.
fn tokens_for_probes(text: &Text, probes: usize) -> Tokens {
    let share = budget(text) / probes.max(1);
    let count = share.clamp(*SEQUENCES_OF_PROBE.start(), *SEQUENCES_OF_PROBE.end());
    let is_reranker = text.model.purpose() == Purpose::Reranking;
    let tokens =
        sample(text, if is_reranker { MORE_FOR_RERANKER * count } else { count }, PROBE_LEN);
    Tokens { first_scored: tokens.sequence_len / 8, ..tokens }
}

fn tokens_for_hessians(text: &Text) -> Tokens {
    sample(text, HESSIAN_SEQUENCES, HESSIAN_LEN)
}

/// Takes `count` sequences of `len` tokens, or whole passages with about as many tokens.
fn sample(text: &Text, count: usize, len: usize) -> Tokens {
    match text.model.purpose() {
        Purpose::Generating => text.tokens.sample(count, len),
        _ => text.tokens.sample_of_passages(count * len, len),
    }
}

/// Predicts the KL divergence of each candidate format, for every weight that the forward pass
/// uses. Finding the errors is reported as `share_of_errors` of the progress, and the probes as the
/// rest.
pub fn predict(
    text: &Text,
    candidates: &Candidates,
    gpu: Option<&Gpu>,
    share_of_errors: f64,
    on_progress: OnShare,
) -> Result<HashMap<String, Vec<f64>>> {
    let model = &text.model;
    let for_hessians = tokens_for_hessians(text);
    let on_errors = |share| on_progress(share_of_errors * share);
    let paths = find_errors(model, &for_hessians, candidates, gpu, &on_errors)?;

    let probes = group_into_probes(text, &paths);
    let tokens = tokens_for_probes(text, probes.values().map(Vec::len).sum());
    // A probe runs from the layer where its noise starts through the LM head.
    let layers_from = |first: usize| model.layers.len() + 1 - first;
    let all_layers: usize =
        probes.iter().map(|(&first, probes)| layers_from(first) * probes.len()).sum();

    let on_batch = &|_| on_progress(0.0);
    let mut clean = Pass::trunk(model, &tokens, gpu)?;
    let mut predictors = vec![clean.branch(None)?.finish(on_batch)?];
    let mut predicted = HashMap::<String, Vec<f64>>::new();
    for layer in 0..=model.layers.len() {
        if let Some(starting_here) = probes.get(&layer) {
            predictors.truncate(1);
            for probe in starting_here {
                predictors.push(clean.branch(Some(noise_for(probe)))?.finish(on_batch)?);
                on_progress(
                    (1.0 - share_of_errors) * layers_from(layer) as f64 / all_layers as f64,
                )?;
            }
            let scores = score(&Vec::from_iter(&predictors), &tokens, &|_| Ok(()))?;
            for (probe, score) in starting_here.iter().zip(scores) {
                add_losses(probe, score.agreement.loss(), &mut predicted);
            }
        }
        if layer < model.layers.len() {
            clean.skip_next(on_batch)?;
        }
    }
    // An embedder or a reranker may have kept an LM head, which never runs.
    if let Some(head) = model.outer.get(Role::Output)
        && model.purpose() != Purpose::Generating
        && let Some(formats) = candidates.get(&*head.name)
    {
        predicted.insert(head.name.clone(), vec![0.0; formats.len()]);
    }
    Ok(predicted)
}

/// The memory that [`predict`] needs: the largest layer's Hessians, the factors of one Hessian, and
/// the activations.
pub fn bytes(text: &Text) -> u64 {
    let of_layer = |layer: &Modules| {
        let dense = layer.groups().filter(|group| group[0].stacked.is_none());
        let sizes: Vec<_> = dense.map(|group| hessian_bytes(group[0].weights.columns)).collect();
        sizes.iter().chain(sizes.iter().max()).sum::<u64>()
    };
    text.model.layers.iter().map(of_layer).max().unwrap_or(0) + text.bytes(1)
}

/// Adds the predicted KLD of each format to `losses`. Each path of the `probe` is assumed to have
/// caused an equal share of the measured `kld`.
fn add_losses(probe: &Probe, kld: f64, losses: &mut HashMap<String, Vec<f64>>) {
    // Rounding can make a tiny divergence zero.
    let share = kld.max(1e-7) / probe.len() as f64;
    for ErrorPath { module, errors, noise, .. } in probe {
        let sensitivity = share / noise;
        let sums = losses.entry(module.name.clone()).or_insert(vec![0.0; errors.len()]);
        for (sum, error) in sums.iter_mut().zip(errors) {
            *sum += sensitivity * error;
        }
    }
}

fn noise_for(probe: &Probe) -> Noise {
    if probe[0].is_lookup {
        return Noise::Embedding(probe[0].noise as f32);
    }
    let sizes = probe.iter().map(|path| (path.module.layer, path.noise as f32)).collect();
    Noise::Outputs { role: probe[0].module.role, sizes }
}

/// Groups the weights into about as many noise probes as the budget allows, keyed by the layer
/// where each probe starts. Neighbouring layers share one probe for each role. The first and the
/// last layer differ most from the others, so they get their own.
fn group_into_probes<'a>(text: &Text, paths: &'a [ErrorPath]) -> BTreeMap<usize, Vec<Probe<'a>>> {
    let layers = text.model.layers.len();
    let most = budget(text) / SEQUENCES_OF_PROBE.start();
    let layers_per_probe = paths.len().div_ceil(most.max(1));
    let start_of = |path: &ErrorPath| match path.module.layer {
        None if path.is_lookup => 0,
        None => layers,
        Some(layer) if layer == 0 || layer + 1 == layers => layer,
        Some(layer) => layer - (layer - 1) % layers_per_probe,
    };
    let mut by_start_and_role = BTreeMap::<(usize, Role), Probe>::new();
    for path in paths {
        by_start_and_role.entry((start_of(path), path.module.role)).or_default().push(path);
    }
    let mut probes = BTreeMap::<_, Vec<_>>::new();
    for ((start, _), probe) in by_start_and_role {
        probes.entry(start).or_default().push(probe);
    }
    probes
}

fn find_errors<'a>(
    model: &'a Transformer,
    tokens: &'a Tokens,
    candidates: &Candidates,
    gpu: Option<&Gpu>,
    on_progress: OnShare,
) -> Result<Vec<ErrorPath<'a>>> {
    let formats_of = |module: &Module| candidates.get(&*module.name).copied();
    let mut pass = Pass::new(model, tokens, gpu)?;
    // The noise scales with each token's input, so the errors are measured on normalized inputs.
    pass.normalizes_inputs = true;
    let mut paths = Vec::new();
    for layer in 0..=model.layers.len() {
        let mut groups = Group::in_layer(model, layer);
        groups.retain(|group| group.modules.iter().any(|module| formats_of(module).is_some()));
        // The inputs of stacked experts or heads are pooled, and get no Hessian.
        let wants_hessian =
            |input: InputId| input.member.is_none() && groups.iter().any(|group| group.has(input));
        let mut observations = pass.observe_next(&wants_hessian, &|_| on_progress(0.0))?;
        for group in &groups {
            let members = group.inputs().filter_map(|input| observations.remove(&input));
            let moments = Moments::pooled(members.collect(), pass.multiplier())?;
            for module in group.modules {
                let Some(formats) = formats_of(module) else { continue };
                let FormatErrors { of_outputs, of_weights } =
                    moments.errors(&module.name, &module.weights, formats)?;
                paths.extend(ErrorPath::new(module, false, of_outputs, formats));
                if module.role == Role::Embedding {
                    paths.extend(ErrorPath::new(module, true, of_weights, formats));
                }
            }
        }
        on_progress(1.0 / (1 + model.layers.len()) as f64)?;
    }

    let embedding = model.embedding();
    let is_tied = model.purpose() == Purpose::Generating && model.head().role == Role::Embedding;
    if !is_tied && let Some(formats) = formats_of(embedding) {
        let errors =
            Moments::uniform(model.width()).errors(&embedding.name, &embedding.weights, formats)?;
        paths.extend(ErrorPath::new(embedding, true, errors.of_weights, formats));
    }
    Ok(paths)
}

impl<'a> ErrorPath<'a> {
    /// Returns None if the weight's error at about four bits is zero, subnormal or not finite.
    fn new(
        module: &'a Module,
        is_lookup: bool,
        errors: Vec<f64>,
        formats: &[Format],
    ) -> Option<Self> {
        let has_four_bits = |format: &Format| 8 * format.bytes_for(256) >= 4 * 256;
        let noise = errors[formats.iter().position(has_four_bits).unwrap_or(0)];
        (noise as f32).is_normal().then_some(Self { module, is_lookup, errors, noise })
    }
}
