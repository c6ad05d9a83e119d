//! Seeded jobs over odd shapes, alignments, source types and options.
//!
//! The fixtures' reader checks the layout of each output. Then the converted tensors of all jobs go
//! into one model, for llama.cpp to encode again and to decode.

use std::collections::BTreeSet;

use super::fixtures::file::Gguf;
use super::fixtures::folder_with;
use super::fixtures::imatrix::{Entry, Imatrix};
use super::fixtures::models::SHALLOW;
use super::fixtures::tensor::{BF16, Dtype, F8_E4M3, F16, F32, I32, Q2_0, Tensor};
use super::llama_cpp::LlamaCpp;
use super::newer_types::as_q2_0;
use crate::support::scratch::Scratch;
use crate::support::weights::{Random, Texture};

const JOBS: usize = 150;

const COLUMNS: [usize; 16] = [1, 7, 31, 32, 33, 48, 64, 96, 160, 192, 256, 256, 288, 384, 512, 768];
const ROWS: [usize; 8] = [1, 2, 3, 5, 15, 16, 17, 33];
const ALIGNMENTS: [u32; 8] = [8, 16, 24, 32, 40, 64, 72, 1000];
const LAYERS: [&str; 6] = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down"];

const TYPES: &str =
    "F32 F16 BF16 Q8_0 Q6_K Q5_K_M Q5_1 Q5_0 Q4_K_M Q4_1 Q4_0 IQ4_NL IQ4_XS MXFP4_MOE
    Q3_K_M Q2_K Q2_0 TQ2_0 TQ1_0 Q1_0 IQ3_S";
const TYPES_WITH_IMATRIX: &str = "Q2_K_S IQ3_XXS IQ2_M IQ2_XS IQ2_XXS IQ1_M IQ1_S";
const TENSOR_TYPES: &str = "keep f16 q8_0 q5_k q3_k q2_0 q1_0 mxfp4 nvfp4";

fn pick<T: Copy>(random: &mut Random, choices: &[T]) -> T {
    choices[random.below(choices.len())]
}

fn pick_word<'a>(random: &mut Random, words: &'a str) -> &'a str {
    pick(random, &words.split_whitespace().collect::<Vec<_>>())
}

fn random_tensor(random: &mut Random, name: &str, shape: &[usize]) -> Tensor {
    let mut tensor = Tensor::hole(name, shape, pick(random, &[F32, F16, BF16, F8_E4M3]));
    if tensor.dtype != F8_E4M3 {
        let weights = random.weights(tensor.weight_count(), Texture::Unrounded);
        return Tensor::new(name, shape, tensor.dtype, &weights);
    }
    // Magnitudes below 2, of either sign.
    tensor.data = (0..tensor.weight_count()).map(|_| random.below(256) as u8 & !0x40).collect();
    tensor
}

fn random_model(random: &mut Random) -> Gguf {
    // Every recipe and type can quantize the first.
    let mut tensors = vec![random_tensor(random, "blk.1.ffn_gate.weight", &[256, 17])];
    for layer in LAYERS {
        let shape = [pick(random, &COLUMNS), pick(random, &ROWS), pick(random, &[1, 1, 1, 3])];
        let shape = &shape[..if shape[2] == 1 { 2 } else { 3 }];
        tensors.push(random_tensor(random, &format!("blk.0.{layer}.weight"), shape));
    }
    let mut model = Gguf { tensors, ..SHALLOW.build() };
    model.set("general.alignment", pick(random, &ALIGNMENTS));
    model
}

/// Bits per weight that force a choice, and that a size target can meet.
fn reachable_bits(model: &Gguf) -> f64 {
    let bits = |tensor: &Tensor| match tensor.shape[0] % 32 {
        0 if tensor.weight_count() > tensor.shape[0] => 6 * tensor.weight_count(),
        _ => 8 * tensor.byte_count(),
    };
    let total = |count: &dyn Fn(&Tensor) -> usize| model.tensors.iter().map(count).sum::<usize>();
    total(&bits) as f64 / total(&Tensor::weight_count) as f64
}

struct Job {
    model: Gguf,
    file_types: BTreeSet<&'static str>,
    flags: String,
    has_imatrix: bool,
    shard_limit: Option<usize>,
}

/// A tensor that a job converted.
struct Conversion {
    job: String,
    source: Tensor,
    output: Tensor,
    importance: Option<Entry>,
    /// The blocks should be llama-quantize's.
    is_exact: bool,
}

impl Job {
    fn random(random: &mut Random) -> Self {
        let model = random_model(random);
        let has_imatrix = random.below(2) == 0;
        let mut flags = vec![format!("--threads {}", 1 + random.below(4))];
        flags.push(pick(random, &["", "", "--effort fast", "--effort high"]).into());
        flags.extend(has_imatrix.then(|| "--imatrix imatrix".into()));

        let mut file_types = BTreeSet::new();
        if random.below(10) == 0 {
            file_types.insert("auto");
            flags.push(format!("--target-bpw {}", reachable_bits(&model)));
        } else {
            for _ in 0..=random.below(3) {
                let needs_imatrix = has_imatrix && random.below(4) == 0;
                let words = if needs_imatrix { TYPES_WITH_IMATRIX } else { TYPES };
                file_types.insert(pick_word(random, words));
            }
            flags.push(pick(random, &["", "", "--pure", "--recipe generic"]).into());
            let (layer, tensor_type) = (pick(random, &LAYERS), pick_word(random, TENSOR_TYPES));
            flags.push(format!("--tensor-type {layer}={tensor_type}"));
        }

        let largest = model.tensors.iter().map(Tensor::weight_count).max().unwrap();
        let shard_limit = (random.below(4) == 0).then_some(4 * largest + 3000);
        flags.extend(shard_limit.map(|limit| format!("--split-max-size {limit}")));
        Self { model, file_types, flags: flags.join(" "), has_imatrix, shard_limit }
    }

    fn run(&self, seed: usize) -> Vec<Conversion> {
        let scratch = folder_with(&self.model);
        Imatrix::for_model(&self.model).write_gguf(&scratch.path("imatrix"));
        let list = Vec::from_iter(self.file_types.iter().copied()).join(",");
        let arguments = format!("model.gguf out-{{type}}-.gguf {list} {}", self.flags);
        scratch.requant_on_cpu(&arguments).succeeds();

        let mut conversions = Vec::new();
        for file_type in &self.file_types {
            let job = format!("{file_type} from seed {seed}: {arguments}");
            let outputs = self.tensors_written(&scratch, file_type);
            assert_eq!(outputs.len(), self.model.tensors.len(), "{job}");
            for mut output in outputs {
                let source = self.model.tensor(&output.name).clone();
                output.shape.resize(source.shape.len(), 1);
                assert_eq!(output.shape, source.shape, "{job}");
                if output.dtype == source.dtype {
                    assert_eq!(output.difference(&source), None, "{job}");
                    continue;
                }
                let experts = *source.shape.get(2).unwrap_or(&1);
                let importance =
                    self.has_imatrix.then(|| Entry::random(&source.name, source.shape[0], experts));
                let is_exact = !self.flags.contains("--effort") && !is_lattice(output.dtype);
                conversions.push(Conversion {
                    job: job.clone(),
                    source,
                    output,
                    importance,
                    is_exact,
                });
            }
        }
        conversions
    }

    /// From one file, or from all of its shards.
    fn tensors_written(&self, scratch: &Scratch, file_type: &str) -> Vec<Tensor> {
        let names = scratch.names();
        let files = names.iter().filter(|name| name.starts_with(&format!("out-{file_type}-")));
        let tensors = |name: &String| {
            let bytes = scratch.read(name);
            assert!(self.shard_limit.is_none_or(|limit| bytes.len() <= limit), "{name}");
            let file = Gguf::parse(&bytes);
            let alignment = file.get("general.alignment").cloned().unwrap_or(32.into());
            assert_eq!(Some(&alignment), self.model.get("general.alignment"), "{name}");
            file.tensors
        };
        files.flat_map(tensors).collect()
    }
}

fn is_lattice(dtype: Dtype) -> bool {
    dtype.name.starts_with("IQ") && !dtype.name.starts_with("IQ4")
}

/// What llama-quantize makes of each source. Its lattice searches take seconds to start, and give
/// other blocks anyway, so those tensors stay F32.
fn encoded_by_peer(llama: &LlamaCpp, conversions: &[Conversion]) -> Vec<Tensor> {
    let (mut model, mut imatrix) = (SHALLOW.build(), Imatrix::for_model(&Gguf::new()));
    let (mut names, mut pins) = (Vec::new(), BTreeSet::new());
    for (index, Conversion { source, output, importance, .. }) in conversions.iter().enumerate() {
        let dtype =
            if is_lattice(output.dtype) || output.dtype == Q2_0 { F32 } else { output.dtype };
        let name = format!("blk.0.{index}.{}.weight", dtype.name.to_lowercase());
        pins.insert(format!(r"--tensor-type \.{0}\.={0} ", dtype.name));
        model.tensors.push(Tensor::new(&name, &source.shape, F32, &source.values()));
        imatrix
            .entries
            .extend(importance.iter().map(|entry| Entry { name: name.clone(), ..entry.clone() }));
        names.push(name);
    }
    let scratch = folder_with(&model);
    imatrix.write_gguf(&scratch.path("imatrix"));
    let flags = format!("--imatrix imatrix {}", String::from_iter(pins));
    let encoded = Gguf::parse(&llama.quantize(&scratch, &flags, "model.gguf", "Q8_0"));
    let tensor = |(name, conversion): (&String, &Conversion)| match conversion.output.dtype {
        Q2_0 => as_q2_0(&conversion.source),
        _ => Tensor { name: conversion.source.name.clone(), ..encoded.tensor(name).clone() },
    };
    names.iter().zip(conversions).map(tensor).collect()
}

fn decoded_by_peer<'a>(
    llama: &LlamaCpp,
    tensors: impl Iterator<Item = &'a Tensor>,
) -> Vec<Vec<f32>> {
    let renamed = |(index, tensor): (usize, &Tensor)| {
        let name = format!("blk.{index}.decoded.weight");
        match tensor.dtype {
            Q2_0 => Tensor::new(&name, &tensor.shape, F32, &tensor.values()),
            _ => Tensor { name, ..tensor.clone() },
        }
    };
    let model = Gguf { tensors: tensors.enumerate().map(renamed).collect(), ..SHALLOW.build() };
    llama.decode(&folder_with(&model), "model.gguf").tensors.iter().map(Tensor::values).collect()
}

impl Conversion {
    /// The squared error relative to the weights, both weighted by the imatrix if there is one.
    fn error(&self, decoded: &[f32]) -> f32 {
        let (columns, rows) = (self.source.shape[0], self.source.shape[1]);
        let means: Option<Vec<_>> = self.importance.as_ref().map(|entry| entry.means().collect());
        let (mut error, mut total) = (0.0, 0.0);
        for (index, (x, y)) in self.source.values().iter().zip(decoded).enumerate() {
            let place = index / (columns * rows) * columns + index % columns;
            let importance = means.as_ref().map_or(1.0, |means| means[place]);
            error += importance * (x - y) * (x - y);
            total += importance * x * x;
        }
        error / total
    }
}

#[test]
fn llama_cpp_agrees_with_every_tensor_of_random_jobs() {
    let Some(llama) = LlamaCpp::reference_build_or_skip() else { return };
    let run = |seed| Job::random(&mut Random::named(&format!("job {seed}"))).run(seed);
    let conversions: Vec<_> = (0..JOBS).flat_map(run).collect();
    let theirs = encoded_by_peer(&llama, &conversions);
    let our_values = decoded_by_peer(&llama, conversions.iter().map(|it| &it.output));
    let their_values = decoded_by_peer(&llama, theirs.iter());

    for (index, conversion) in conversions.iter().enumerate() {
        let Conversion { job, output, is_exact, .. } = conversion;
        if *is_exact {
            assert_eq!(output.difference(&theirs[index]), None, "{job}");
        }
        // Blocks in the wrong place, or of zeros, have an error of 1 or more.
        let limit = if is_lattice(output.dtype) {
            0.5
        } else {
            2.0 * conversion.error(&their_values[index])
        };
        let error = conversion.error(&our_values[index]);
        assert!(
            error <= limit,
            "{error} > {limit} for {} as {} in {job}",
            output.name,
            output.dtype.name
        );
    }
    for dtype in Dtype::all().filter(|dtype| ![I32, F8_E4M3].contains(dtype)) {
        assert!(
            conversions.iter().any(|it| it.output.dtype == dtype),
            "no job gave {}",
            dtype.name
        );
    }
}
