//! Which models are run with which options, to which types.
//!
//! After a change to this table or to a fixture, record the digests again:
//! `REQUANT_RECORD_DIGESTS=1 tests/run digests_are`.

use super::options::Options::{self, *};
use crate::gguf::fixtures::file::Gguf;
use crate::gguf::fixtures::models::{self, LLAMA, SHALLOW, Transformer};
use crate::gguf::fixtures::quantized;
use crate::gguf::fixtures::tensor::{F16, F32};

const CASTS: &str = "F32 F16 BF16";
const ROUNDED: &str = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0";
const K_MIXES: &str = "Q2_K Q3_K_S Q3_K_M Q3_K_L Q4_K_S Q4_K_M Q5_K_S Q5_K_M Q6_K";
/// One file type for each K encoder.
const K_TYPES: &str = "Q2_K Q3_K_S Q4_K_M Q5_K_M Q6_K";
const NON_LINEAR: &str = "IQ4_NL IQ4_XS";
const TERNARY_AND_BINARY: &str = "TQ1_0 TQ2_0 Q1_0";

/// The file types to run, under each set of options.
type Jobs = &'static [(Options, &'static str)];

pub type Model = fn() -> Gguf;

#[rustfmt::skip]
pub const TABLE: &[(&str, Model, Jobs)] = &[
    ("llama", || LLAMA.build(), &[
        (Plain, CASTS), (Plain, ROUNDED), (Plain, K_MIXES),
        (WithImatrix, "F16 Q2_K_S"), (WithImatrix, ROUNDED), (WithImatrix, K_MIXES),
        (Pure, "Q4_0 Q3_K_L Q4_K_M"), (PureWithImatrix, "Q5_0 Q2_K_S"),
        (LegacyImatrix, "Q4_0 Q4_K_M"), (PartialImatrix, "Q4_0 Q4_K_M IQ4_XS"),
        (Plain, NON_LINEAR), (WithImatrix, NON_LINEAR), (Pure, "IQ4_XS TQ1_0 MXFP4_MOE"),
        (Plain, TERNARY_AND_BINARY), (WithImatrix, TERNARY_AND_BINARY), (Plain, "MXFP4_MOE"),
        (Flags("--tensor-type attn=nvfp4 --tensor-type ffn=mxfp4"), "Q8_0"),
        (FlagsWithImatrix("--tensor-type ffn=nvfp4"), "Q8_0"),
    ]),
    ("ordinary", models::ordinary, &[
        (Plain, ROUNDED), (Plain, K_TYPES), (WithImatrix, "Q3_K_S Q4_K_M"),
        (BareLegacyImatrix, "Q4_K_M"), (LongImatrixPath, "Q4_0"),
        (Plain, NON_LINEAR), (Plain, "COPY 0 1 7 12 25 30 32 36 37 38 40"),
    ]),
    ("powers-of-two", models::just_under_powers_of_two, &[(Plain, "MXFP4_MOE")]),

    // Flags.
    ("llama", || LLAMA.build(), &[
        (Flags("--leave-output-tensor"), "Q4_K_M F16"),
        (Flags("--output-tensor-type q5_0"), "Q4_K_M F16"),
        (Flags("--output-tensor-type F16 --token-embedding-type bf16"), "Q2_K"),
        (Flags("--output-tensor-type q8_0 --leave-output-tensor"), "Q4_0"),
        (Flags("--token-embedding-type iq4_xs"), "Q4_K_M F16"),
        (Flags("--token-embedding-type q8_0 --output-tensor-type q5_k --pure"), "Q4_0"),
        (FlagsWithImatrix("--include-weights attn_v --include-weights blk.1"), "Q4_K_M"),
        (FlagsWithImatrix("--exclude-weights ffn_down --exclude-weights blk.1."), "Q4_0 IQ4_NL"),
        // A pinned tensor is not counted, which moves the extra bits of every later block.
        (Flags(r"--tensor-type blk\.0\.(ffn_down|attn_v)=q8_0"), "Q4_K_M Q4_K_S Q3_K_M"),
        (Flags("--tensor-type ffn_down=q4_k"), "Q4_K_M"),
        (Flags("--tensor-type FFN_UP=Q5_1 --tensor-type ffn=f16"), "Q4_0"),
        (Flags("--tensor-type ^output=q4_1 --tensor-type embd|norm=q8_0"), "Q4_0"),
        (Flags("--tensor-type output=q4_1 --output-tensor-type q5_1"), "Q4_0"),
        (Flags(r"--tensor-type blk\.(?!1)\d+\.attn_[qk]=q6_k"), "Q4_0"),
        // Ignored under --pure and by a cast.
        (Flags("--tensor-type ffn_down=q8_0 --pure"), "Q4_K_M"),
        (Flags("--tensor-type ffn_down=q8_0"), "F16"),
        (TypeFile("ffn_up=q5_1 attn_[qk]=Q6_K\n\n\tffn=iq4_nl\n"), "Q4_K_M"),
        (Flags("--prune-layers 15,16"), "Q4_K_M"), (FlagsWithImatrix("--prune-layers 16"), "Q4_0"),
    ]),
    ("identical-blocks", models::identical_blocks, &[
        (Flags("--prune-layers 0"), "Q4_K_M"),
        (Flags("--prune-layers 16,3,4,3"), "Q4_K_M Q3_K_M F16 COPY"),
        (FlagsWithImatrix("--prune-layers 1,2,9"), "Q4_0 Q4_K_M"),
        (Flags(r"--prune-layers 1 --tensor-type blk\.2\.=q8_0"), "Q4_0"),
    ]),
    ("shallow", || SHALLOW.build(), &[
        (Flags("--override-kv a.int=int:7 --override-kv a.negative=int:-3"), "Q4_0"),
        (Flags("--override-kv a.float=float:0.1 --override-kv a.str=str:x=y:z"), "Q4_0"),
        (Flags("--override-kv a.yes=bool:true --override-kv a.no=bool:false"), "Q4_0"),
        (FlagsWithImatrix("--override-kv llama.context_length=int:64"), "Q4_0"),
        (Flags("--override-kv general.file_type=int:7"), "Q4_0"),
        // Grouped queries earn `attn_v` more bits.
        (Flags("--override-kv llama.attention.head_count_kv=int:2"), "Q2_K"),
    ]),

    // Quantized sources.
    ("every-block-type", quantized::every_block_type, &[(Flags("--allow-requantize"), "F32")]),
    ("moderate-blocks", quantized::moderate_blocks, &[
        (Flags("--allow-requantize"), "F16 BF16 Q8_0 Q4_K_M"),
        (FlagsWithImatrix("--allow-requantize"), "IQ4_XS"), (Plain, "COPY"),
    ]),

    // Architectures.
    ("bloom", || fused("bloom"), &[(Plain, "Q4_0 Q4_1 Q4_K_M")]),
    ("gptneox", || fused("gptneox"), &[(Plain, "Q5_0 Q8_0 Q3_K_M")]),
    ("starcoder", || fused("starcoder"), &[(Plain, "Q5_1 IQ4_XS"), (WithImatrix, "Q4_K_M")]),

    // What steers a mix.
    ("tied", || Transformer { tied_embeddings: true, ..SHALLOW }.build(), &[
        (Plain, "F16 Q4_0 Q8_0 Q2_K Q4_K_M"), (Pure, "Q4_K_M"), (WithImatrix, "Q2_K_S"),
        (Plain, "IQ4_XS TQ2_0 Q1_0 MXFP4_MOE"), (Flags("--leave-output-tensor"), "Q4_0"),
        (Flags("--output-tensor-type q5_0"), "Q4_K_M F16"),
        (Flags("--output-tensor-type q5_0 --pure"), "Q4_K_M"),
        (Flags("--output-tensor-type q5_0 --token-embedding-type q4_1"), "Q4_K_M"),
    ]),
    ("heads-in-pairs", || Transformer { kv_heads: 4, ..SHALLOW }.build(), &[(Plain, "Q2_K")]),
    ("heads-in-fours", || Transformer { kv_heads: 2, ..SHALLOW }.build(), &[
        (Plain, "Q2_K Q3_K_S"), (Plain, NON_LINEAR), (WithImatrix, "Q2_K_S"),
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
        (LegacyImatrix, "Q4_K_M"), (Plain, "MXFP4_MOE IQ4_NL"), (WithImatrix, "MXFP4_MOE IQ4_XS"),
    ]),
    ("8-experts", || Transformer { experts: 8, rows: 3, ..SHALLOW }.build(), &[
        (Plain, "BF16 Q4_0"), (Plain, K_MIXES), (WithImatrix, "Q5_0 Q2_K_S Q3_K_M Q6_K"),
        (Plain, "IQ4_XS TQ1_0 MXFP4_MOE"),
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
        (Plain, "IQ4_NL IQ4_XS TQ1_0 TQ2_0"), (Flags("--tensor-type ffn=q5_k"), "Q4_0"),
        // No lattice block is left, and so neither is the need for an imatrix.
        (WithImatrix, "IQ4_XS IQ1_S IQ2_M IQ3_XS"), (Plain, "IQ2_XXS IQ3_XXS"),
    ]),
    ("rows-96", || Transformer { width: 96, rows: 3, tied_embeddings: true, ..SHALLOW }.build(), &[
        (Plain, "Q5_0 Q8_0 Q3_K_M"), (WithImatrix, "Q4_0 IQ4_NL"),
        (Flags("--output-tensor-type q5_k"), "Q4_0"),
    ]),
    ("rows-48", models::one_narrow_matrix, &[
        (Plain, K_TYPES), (Plain, "IQ4_XS TQ2_0"), (WithImatrix, "Q4_K_M"),
    ]),

    // The container.
    ("f16-source", || Transformer { source: F16, ..SHALLOW }.build(), &[
        (Plain, CASTS), (Plain, "Q8_0 Q4_K_M"), (WithImatrix, "Q5_0"),
    ]),
    ("f32-source", || Transformer { source: F32, ..SHALLOW }.build(), &[
        (Plain, "F32 Q4_1 Q3_K_M"), (WithImatrix, "Q5_K_M"),
    ]),
    ("mixed-sources", models::mixed_sources, &[
        (Plain, CASTS), (Plain, "Q4_0 Q4_K_M IQ4_XS Q1_0 COPY"),
    ]),
    ("special-names", models::special_names, &[(Plain, "F32 Q4_K_M"), (Pure, "Q8_0")]),
    ("untidy-tensors", models::untidy_tensors, &[(Plain, "F16 Q4_K_M"), (WithImatrix, "Q4_0")]),
    ("untidy-metadata", models::untidy_metadata, &[
        (Plain, "Q8_0 COPY"), (WithImatrix, "Q4_0"),
    ]),
];

fn eighty_blocks(architecture: &'static str, kv_heads: u32) -> Gguf {
    Transformer { architecture, kv_heads, blocks: 80, ..LLAMA }.build()
}

/// The families that fuse their attention projections, and have biases beside their matrices.
fn fused(architecture: &'static str) -> Gguf {
    let mut model = Transformer { architecture, fused_qkv: true, blocks: 9, ..LLAMA }.build();
    if architecture == "gptneox" {
        model.set("gptneox.use_parallel_residual", true);
    }
    models::with_biases(model)
}
