//! The jobs for which llama-quantize's output is on record.
//!
//! After a change to this table or to a fixture, record the digests again:
//! `REQUANT_RECORD_DIGESTS=1 tests/run digests_are`.

use std::sync::LazyLock;

use super::fixtures::file::Gguf;
use super::fixtures::folder_with;
use super::fixtures::imatrix::{Entry, Imatrix};
use super::fixtures::models::{self, LLAMA, SHALLOW, Transformer};
use super::fixtures::tensor::{F16, F32};
use super::llama_cpp::LlamaCpp;
use crate::support::digests::Digests;
use crate::support::run::Run;
use crate::support::scratch::Scratch;
use Options::*;

pub static DIGESTS: LazyLock<Digests> =
    LazyLock::new(|| Digests::load("tests/cli/gguf/llama-quantize.sha256"));

const CASTS: &str = "F32 F16 BF16";
const ROUNDED: &str = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0";
const K_MIXES: &str = "Q2_K Q3_K_S Q3_K_M Q3_K_L Q4_K_S Q4_K_M Q5_K_S Q5_K_M Q6_K";
/// One file type for each K encoder.
const K_TYPES: &str = "Q2_K Q3_K_S Q4_K_M Q5_K_M Q6_K";

/// The file types to run, under each set of options.
type Jobs = &'static [(Options, &'static str)];

type Model = fn() -> Gguf;

#[rustfmt::skip]
const TABLE: &[(&str, Model, Jobs)] = &[
    ("llama", || LLAMA.build(), &[
        (Plain, CASTS), (Plain, ROUNDED), (Plain, K_MIXES),
        (WithImatrix, "F16 Q2_K_S"), (WithImatrix, ROUNDED), (WithImatrix, K_MIXES),
        (Pure, "Q4_0 Q3_K_L Q4_K_M"), (PureWithImatrix, "Q5_0 Q2_K_S"),
        (LegacyImatrix, "Q4_0 Q4_K_M"), (PartialImatrix, "Q4_0 Q4_K_M"),
    ]),
    ("ordinary", models::ordinary, &[
        (Plain, ROUNDED), (Plain, K_TYPES), (WithImatrix, "Q3_K_S Q4_K_M"),
        (BareLegacyImatrix, "Q4_K_M"), (LongImatrixPath, "Q4_0"),
    ]),

    // What steers a mix.
    ("tied", || Transformer { tied_embeddings: true, ..SHALLOW }.build(), &[
        (Plain, "F16 Q4_0 Q8_0 Q2_K Q4_K_M"), (Pure, "Q4_K_M"), (WithImatrix, "Q2_K_S"),
    ]),
    ("heads-in-pairs", || Transformer { kv_heads: 4, ..SHALLOW }.build(), &[(Plain, "Q2_K")]),
    ("heads-in-fours", || Transformer { kv_heads: 2, ..SHALLOW }.build(), &[
        (Plain, "Q2_K Q3_K_S"), (WithImatrix, "Q2_K_S"),
    ]),
    ("heads-per-block", models::heads_per_block, &[(Plain, "Q2_K")]),
    ("fused-qkv", || Transformer { fused_qkv: true, ..LLAMA }.build(), &[
        (Plain, "Q2_K Q3_K_M Q3_K_L Q4_K_S Q4_K_M Q5_K_M"),
    ]),
    ("falcon", || Transformer { architecture: "falcon", fused_qkv: true, ..LLAMA }.build(), &[
        (Plain, "Q4_0 Q2_K Q3_K_M Q3_K_L Q4_K_S Q4_K_M Q5_K_M"),
    ]),
    ("4-experts", || Transformer { experts: 4, blocks: 9, ..LLAMA }.build(), &[
        (Plain, "Q2_K Q3_K_M Q4_K_S Q4_K_M"), (WithImatrix, "Q4_0 Q5_1 Q2_K_S Q5_K_M"),
        (LegacyImatrix, "Q4_K_M"),
    ]),
    ("8-experts", || Transformer { experts: 8, rows: 3, ..SHALLOW }.build(), &[
        (Plain, "BF16 Q4_0"), (Plain, K_MIXES), (WithImatrix, "Q5_0 Q2_K_S Q3_K_M Q6_K"),
    ]),
    ("16-experts", || Transformer { experts: 16, ..SHALLOW }.build(), &[
        (WithImatrix, "Q4_K_M"),
    ]),
    ("llama-70b", || eighty_blocks("llama", 1), &[(Plain, "Q4_0 Q2_K Q3_K_S Q4_K_M")]),
    ("llama-80-ungrouped", || eighty_blocks("llama", 8), &[(Plain, "Q4_K_M")]),
    ("qwen2-72b", || eighty_blocks("qwen2", 8), &[(Plain, "Q3_K_M")]),
    ("qwen3-80", || eighty_blocks("qwen3", 1), &[(Plain, "Q3_K_M")]),

    // Rows that do not fit a block.
    ("rows-576", || Transformer { width: 576, ..SHALLOW }.build(), &[
        (Plain, "Q4_0"), (Plain, K_TYPES), (WithImatrix, "Q4_1 Q2_K_S Q4_K_M Q5_K_M"),
    ]),
    ("rows-96", || Transformer { width: 96, rows: 3, tied_embeddings: true, ..SHALLOW }.build(), &[
        (Plain, "Q5_0 Q8_0 Q3_K_M"), (WithImatrix, "Q4_0"),
    ]),
    ("rows-48", models::one_narrow_matrix, &[(Plain, K_TYPES), (WithImatrix, "Q4_K_M")]),

    // The container.
    ("f16-source", || Transformer { source: F16, ..SHALLOW }.build(), &[
        (Plain, CASTS), (Plain, "Q8_0 Q4_K_M"), (WithImatrix, "Q5_0"),
    ]),
    ("f32-source", || Transformer { source: F32, ..SHALLOW }.build(), &[
        (Plain, "F32 Q4_1 Q3_K_M"), (WithImatrix, "Q5_K_M"),
    ]),
    ("mixed-sources", models::mixed_sources, &[(Plain, CASTS), (Plain, "Q4_0 Q4_K_M")]),
    ("special-names", models::special_names, &[(Plain, "F32 Q4_K_M"), (Pure, "Q8_0")]),
    ("untidy-tensors", models::untidy_tensors, &[(Plain, "F16 Q4_K_M"), (WithImatrix, "Q4_0")]),
    ("untidy-metadata", models::untidy_metadata, &[(Plain, "Q8_0"), (WithImatrix, "Q4_0")]),
];

fn eighty_blocks(architecture: &'static str, kv_heads: u32) -> Gguf {
    Transformer { architecture, kv_heads, blocks: 80, ..LLAMA }.build()
}

#[derive(Clone, Copy, Debug)]
enum Options {
    Plain,
    Pure,
    WithImatrix,
    PureWithImatrix,
    LegacyImatrix,
    /// No call counts and no trailer.
    BareLegacyImatrix,
    /// Lacks some entries, and has some that are unusual or of no use.
    PartialImatrix,
    /// Longer than the output's metadata keeps.
    LongImatrixPath,
}

impl Options {
    /// Writes the imatrix, if any, and returns the flags. Its path is relative, since the output
    /// records it.
    fn prepare(self, scratch: &Scratch, model: &Gguf) -> String {
        let gguf = |imatrix: Imatrix, name: &str| {
            imatrix.write_gguf(&scratch.path(name));
            format!("--imatrix {name}")
        };
        let legacy = |imatrix: Imatrix| {
            imatrix.write_legacy(&scratch.path("imatrix.dat"));
            "--imatrix imatrix.dat".to_owned()
        };
        let whole = || Imatrix::for_model(model);
        match self {
            Plain => String::new(),
            Pure => "--pure".to_owned(),
            WithImatrix => gguf(whole(), "imatrix.gguf"),
            PureWithImatrix => gguf(whole(), "imatrix.gguf") + " --pure",
            LegacyImatrix => legacy(whole()),
            BareLegacyImatrix => legacy(Imatrix { chunks: 0, datasets: Vec::new(), ..whole() }),
            LongImatrixPath => gguf(whole(), &"long".repeat(35)),
            PartialImatrix => {
                let mut imatrix = whole();
                imatrix.entries.retain(|entry| entry.name.contains("attn"));
                imatrix.entries.extend([
                    Entry::random("output.weight", model.tensor("output.weight").shape[0], 1),
                    Entry::random("token_embd.weight", 100, 1),
                    Entry::random("blk.99.absent.weight", 32, 1),
                ]);
                // The content tells the format, whatever the name suggests.
                gguf(imatrix, "imatrix.dat")
            }
        }
    }
}

pub struct Case {
    /// `model/Options/TYPE`.
    pub name: String,
    model: Model,
    options: Options,
    file_type: &'static str,
}

impl Case {
    pub fn all() -> impl Iterator<Item = Self> {
        TABLE.iter().flat_map(|&(model_name, model, jobs)| {
            jobs.iter().flat_map(move |&(options, file_types)| {
                file_types.split(' ').map(move |file_type| {
                    let name = format!("{model_name}/{options:?}/{file_type}");
                    Self { name, model, options, file_type }
                })
            })
        })
    }

    pub fn named(name: &str) -> Self {
        Self::all().find(|case| case.name == name).expect(name)
    }

    fn prepare(&self) -> (Scratch, String) {
        let model = (self.model)();
        let scratch = folder_with(&model);
        let flags = self.options.prepare(&scratch, &model);
        (scratch, flags)
    }

    pub fn run_peer(&self, llama: &LlamaCpp) -> Vec<u8> {
        let (scratch, flags) = self.prepare();
        llama.quantize(&scratch, &flags, "model.gguf", self.file_type)
    }

    /// Runs requant. If its output is not the peer's, the error says how.
    pub fn check(&self, extra_flags: &str) -> Result<(Run, Vec<u8>), String> {
        let Self { name, file_type, .. } = self;
        let (scratch, flags) = self.prepare();
        let run =
            scratch.requant(&format!("{flags} model.gguf out.gguf {file_type} {extra_flags}"));
        if run.code() != Some(0) {
            return Err(format!("{name}: {run}"));
        }
        let output = scratch.read("out.gguf");
        if DIGESTS.matches(name, &output) {
            return Ok((run, output));
        }
        let how = match LlamaCpp::installed() {
            None => "the digest differs; tests/run can tell where".to_owned(),
            Some(llama) => Gguf::parse(&output)
                .difference(&Gguf::parse(&self.run_peer(&llama)))
                .unwrap_or_else(|| "the peer agrees, so the digest is stale".to_owned()),
        };
        Err(format!("{name}: {how}"))
    }

    #[track_caller]
    pub fn assert_same_bytes(&self, extra_flags: &str) -> (Run, Vec<u8>) {
        self.check(extra_flags).unwrap_or_else(|difference| panic!("{difference}"))
    }
}

/// llama-quantize's output for a case, had without it: requant writes it and the digest vouches.
pub fn peer_output(case: &str) -> Vec<u8> {
    Case::named(case).assert_same_bytes("--backend cpu").1
}
