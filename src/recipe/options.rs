//! The options for each kind of output. `job` makes them from the public `Options`, and has already
//! refused those that contradict each other. The public fields of the same names have the
//! documentation.

use std::path::PathBuf;

use crate::backend::effort::Effort;
use crate::model::Pooling;
use crate::recipe::catalog::FileType;

/// Gives another type to the tensors whose names match a pattern.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Override {
    /// `REGEX=TYPE`.
    Item(String),
    /// A text file with such items between white space.
    File(PathBuf),
}

/// Where a GGUF model's layer for multi-token prediction (MTP) goes. llama.cpp drafts tokens with
/// that layer, which makes generation faster and leaves the text as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mtp {
    /// In the model's own file.
    Inside,
    /// In a file `mtp-<Name>-<TYPE>.gguf` beside the model, for llama.cpp to take as a draft model.
    Separate,
    /// Nowhere: it is left out.
    None,
}

/// The options that pick tensors by their names.
#[derive(Clone, Default)]
pub struct Patterns {
    pub tensor_types: Vec<Override>,
    pub include: Vec<String>,
    pub exclude: Vec<String>,
}

#[derive(Default)]
pub struct GgufOptions {
    pub patterns: Patterns,
    pub recipe: Option<PathBuf>,
    pub pure: bool,
    pub allow_requantize: bool,
    pub leave_output_tensor: bool,
    pub output_tensor_type: Option<String>,
    pub token_embedding_type: Option<String>,
    pub imatrix: Option<PathBuf>,
    pub imatrix_filter: ImatrixFilter,
    pub prune_layers: Vec<usize>,
    /// Whether the source's layers for multi-token prediction are pruned too.
    pub drops_mtp: bool,
    /// Whether those layers get fixed formats. They do unless the job is one that llama-quantize
    /// could do, whose bytes it has to match.
    pub fixes_mtp_formats: bool,
    pub sharding: Sharding,
    pub override_kv: Vec<String>,
    pub size_limit: Option<SizeLimit>,
    /// Set if the size limit is one of memory.
    pub room_to_run: Option<RoomToRun>,
    pub save_recipe: Option<PathBuf>,
}

/// Which entries of an imatrix are used, by parts of their names.
#[derive(Default, PartialEq)]
pub enum ImatrixFilter {
    #[default]
    All,
    Only(Vec<String>),
    Except(Vec<String>),
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Sharding {
    #[default]
    OneFile,
    /// The same shards as the input has.
    AsInput,
    /// Shards of at most this many bytes.
    AtMost(u64),
}

#[derive(Clone, Copy)]
pub enum SizeLimit {
    /// The total size of all the output's files.
    Bytes(u64),
    /// The mean bits per weight of the tensors, without the header.
    BitsPerWeight(f64),
}

/// What has to fit a [`SizeLimit::Bytes`] beside the output's own files.
#[derive(Clone, Copy)]
pub struct RoomToRun {
    /// The tokens of context. None means the default.
    pub context: Option<usize>,
    /// The files that are loaded with the model, such as its mmproj.
    pub companion_bytes: u64,
}

/// The options for converting a checkpoint, or a file from before GGUF, to GGUF.
pub struct ConversionOptions {
    pub allow_requantize: bool,
    pub pre_tokenizer: Option<String>,
    pub pooling: Option<Pooling>,
    pub family: Option<String>,
    pub tokenizer: Option<PathBuf>,
    pub mtp: Option<Mtp>,
    /// The type of a separate file for the MTP layer.
    pub mtp_file_type: FileType,
    pub override_kv: Vec<String>,
    pub mmproj: MmprojChoice,
    /// Whether a Qwen3 is converted for acestep.cpp, and not for llama.cpp.
    pub is_for_ace_step: bool,
}

/// Whether a vision tower is converted, and to which type.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MmprojChoice {
    None,
    /// The default. With no type, the tower keeps its own 16 bits.
    IfPossible(Option<FileType>),
    Required(FileType),
}

#[derive(Clone)]
pub struct OnnxOptions {
    pub patterns: Patterns,
    pub block_size: Option<usize>,
    pub symmetric: bool,
    pub accuracy_level: Option<u8>,
    pub ops: Vec<String>,
    pub per_tensor: bool,
    pub reduce_range: bool,
    pub signed_weights: bool,
    pub qdq: bool,
    pub external_data: bool,
}

#[derive(Default)]
pub struct CheckpointOptions {
    pub patterns: Patterns,
    pub recipe: Option<PathBuf>,
    pub effort: Effort,
    pub layout: Option<String>,
    pub block_size: Option<usize>,
    pub per_channel: bool,
    pub asymmetric: bool,
    /// The kind of calibration that the job has, which decides what types are possible.
    pub data: Option<CalibrationData>,
    pub size_limit: Option<SizeLimit>,
    /// Every type of the job. The group options are refused only if none of these has groups.
    pub listed_types: Vec<String>,
}

/// What a job has to calibrate with.
#[derive(Clone, Copy, PartialEq)]
pub enum CalibrationData {
    /// An imatrix, which gives only mean squares.
    Imatrix,
    /// A text to run the model over, which gives mean squares, ranges and Hessians.
    Text,
    /// A statistics file, which may give all that a text does, and also a range for each diffusion
    /// timestep.
    Stats,
}

impl ImatrixFilter {
    pub fn admits(&self, name: &str) -> bool {
        match self {
            Self::All => true,
            Self::Only(parts) => parts.iter().any(|part| name.contains(part)),
            Self::Except(parts) => !parts.iter().any(|part| name.contains(part)),
        }
    }
}
