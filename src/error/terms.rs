//! How messages name an option. The library knows it as a field of [`Options`](crate::Options), and
//! a program may know it as a flag or a button.

use std::fmt;
use std::sync::OnceLock;

static SPELLING: OnceLock<fn(&str) -> String> = OnceLock::new();

/// Sets how errors, warnings and reasons name the options and functions of this crate, for a
/// program that has its own names for them. `spell` gets a path such as `Options::imatrix`, which
/// is otherwise shown in backticks. Only the first call in a process has any effect.
pub fn name_options_with(spell: fn(&str) -> String) {
    SPELLING.get_or_init(|| spell);
}

/// A part of the API that a message refers to.
#[derive(Clone, Copy)]
pub struct Term(&'static str);

impl fmt::Display for Term {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match SPELLING.get() {
            Some(spell) => formatter.write_str(&spell(self.0)),
            None => write!(formatter, "`{}`", self.0),
        }
    }
}

pub const CALIBRATE: Term = Term("Model::plan_imatrix");
pub const LIST_DEVICES: Term = Term("devices");
pub const LIST_TYPES: Term = Term("types");

pub const BACKEND: Term = Term("Hardware::backend");
pub const DEVICE: Term = Term("Hardware::device");
pub const THREADS: Term = Term("Hardware::threads");
pub const ACCURACY_LEVEL: Term = Term("Options::accuracy_level");
pub const ALLOW_REQUANTIZE: Term = Term("Options::allow_requantize");
pub const ASYMMETRIC: Term = Term("Options::asymmetric");
pub const BLOCK_SIZE: Term = Term("Options::block_size");
pub const CALIBRATION: Term = Term("Options::calibration");
pub const CONTEXT: Term = Term("Options::context");
pub const CHUNKS: Term = Term("Options::chunks");
pub const EFFORT: Term = Term("Options::effort");
pub const EXCLUDE: Term = Term("Options::exclude");
pub const EXCLUDE_WEIGHTS: Term = Term("Options::exclude_weights");
pub const EXTERNAL_DATA: Term = Term("Options::external_data");
pub const FAMILY: Term = Term("Options::family");
pub const IMATRIX: Term = Term("Options::imatrix");
pub const INCLUDE: Term = Term("Options::include");
pub const INCLUDE_WEIGHTS: Term = Term("Options::include_weights");
pub const KEEP_SPLIT: Term = Term("Options::keep_split");
pub const LAYOUT: Term = Term("Options::layout");
pub const LEAVE_OUTPUT_TENSOR: Term = Term("Options::leave_output_tensor");
pub const LORA: Term = Term("Options::lora");
pub const MMPROJ: Term = Term("Options::mmproj");
pub const MTP: Term = Term("Options::mtp");
pub const OPS: Term = Term("Options::ops");
pub const OUTPUT_TENSOR_TYPE: Term = Term("Options::output_tensor_type");
pub const OVERRIDE_KV: Term = Term("Options::override_kv");
pub const PARSE_SPECIAL: Term = Term("Options::parse_special");
pub const PER_CHANNEL: Term = Term("Options::per_channel");
pub const PER_TENSOR: Term = Term("Options::per_tensor");
pub const POOLING: Term = Term("Options::pooling");
pub const PRE_TOKENIZER: Term = Term("Options::pre_tokenizer");
pub const PRUNE_LAYERS: Term = Term("Options::prune_layers");
pub const PURE: Term = Term("Options::pure");
pub const QDQ: Term = Term("Options::qdq");
pub const RECIPE: Term = Term("Options::recipe");
pub const REDUCE_RANGE: Term = Term("Options::reduce_range");
pub const SAVE_RECIPE: Term = Term("Options::save_recipe");
pub const SIGNED_WEIGHTS: Term = Term("Options::signed_weights");
pub const SPLIT_MAX_SIZE: Term = Term("Options::split_max_size");
pub const STATS: Term = Term("Options::stats");
pub const SYMMETRIC: Term = Term("Options::symmetric");
pub const TARGET_BPW: Term = Term("Options::target_bpw");
pub const TARGET_CONTEXT: Term = Term("Options::target_context");
pub const TARGET_MEMORY: Term = Term("Options::target_memory");
pub const TARGET_SIZE: Term = Term("Options::target_size");
pub const TENSOR_TYPES: Term = Term("Options::tensor_types");
pub const TOKENIZER: Term = Term("Options::tokenizer");
pub const TOKEN_EMBEDDING_TYPE: Term = Term("Options::token_embedding_type");
