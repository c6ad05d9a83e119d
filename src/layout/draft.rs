//! A checkpoint whose tensors and files are decided, but whose tensors have no offsets yet.

use crate::container::checkpoint::json::{Json, Object};
use crate::container::checkpoint::{CONFIG, Dtype, Tensor};
use crate::format::{Content, Precision};
use crate::loader::{Assignment, QuantizedModel};
use crate::tensor::Matrix;

pub struct Draft {
    /// How each tensor of the model is stored, in the model's order.
    pub tensors: Vec<Storage>,
    pub files: Files,
    pub warnings: Vec<String>,
}

/// What the output's folder holds, besides copies of the source's side files.
#[derive(Default)]
pub struct Files {
    pub config: Object,
    pub shards: Shards,
    /// What takes the place of the metadata in the headers of the source's files.
    pub metadata: Option<Json>,
    /// The JSON files that the layout adds, by name.
    pub documents: Object,
    /// Whether the loader refuses files that every user can read.
    pub are_private: bool,
}

/// How the tensors are spread over files.
#[derive(Default, PartialEq, Debug)]
pub enum Shards {
    #[default]
    AsInSource,
    /// One file of this name, with no index.
    One(String),
    /// As few files of at most this many bytes as will do, with an index.
    AtMost(u64),
}

impl Draft {
    /// Starts a draft with the source's config. If the type is a cast, the config gets the new
    /// precision.
    pub fn new(model: &QuantizedModel, tensors: Vec<Storage>) -> Self {
        let files = Files { config: model.anatomy.model.config.clone(), ..Files::default() };
        let mut draft = Self { tensors, files, warnings: Vec::new() };
        if let Some(precision) = model.assignments.iter().find_map(|assignment| assignment.cast) {
            draft.set_dtype(precision);
        }
        draft
    }

    /// transformers renamed `torch_dtype` to `dtype`. This sets whichever the config has, or both.
    pub fn set_dtype(&mut self, precision: Precision) {
        let config = &mut self.files.config;
        let has_new_key = config.contains_key("dtype");
        if has_new_key {
            config["dtype"] = precision.torch_name().into();
        }
        if !has_new_key || config.contains_key("torch_dtype") {
            config.insert("torch_dtype".into(), precision.torch_name().into());
        }
    }

    pub fn set_quantization_config(&mut self, config: serde_json::Value) {
        if self.files.config.is_empty() {
            self.warnings.push(format!(
                "the source has no {CONFIG}, so the new one holds only how it was quantized"
            ));
        }
        self.files.config.insert("quantization_config".into(), config.into());
    }
}

/// The tensors of the output that stand for one tensor of the source.
pub struct Storage {
    /// The values to encode. A layout may replace the tensor's own with a rearranged view.
    pub matrix: Matrix,
    pub parts: Vec<DraftPart>,
}

/// One tensor of the output.
pub struct DraftPart {
    pub header: PartHeader,
    pub content: Content,
}

pub struct PartHeader {
    pub name: Box<str>,
    pub dtype: Dtype,
    pub shape: Box<[usize]>,
    /// Its place, if the output's tensor is a stack of such parts. `shape` is then that of one.
    pub member: Option<Member>,
    /// What calibration fills it with, if anything.
    pub measured: Option<Measured>,
}

impl PartHeader {
    /// Whether it is a whole tensor of the output, or the first member of one.
    pub fn starts_tensor(&self) -> bool {
        self.member.is_none_or(|member| member.index == 0)
    }

    /// The shape of the output's tensor.
    pub fn tensor_shape(&self) -> Vec<usize> {
        self.member
            .map(|member| member.count)
            .into_iter()
            .chain(self.shape.iter().copied())
            .collect()
    }
}

/// One of the parts that are stacked along a new first axis, such as an expert's codes.
#[derive(Clone, Copy)]
pub struct Member {
    pub index: usize,
    pub count: usize,
}

/// A part whose values come from calibration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measured {
    /// The static scale of the layer's activations.
    InputScale,
    /// The zero point of the layer's activations.
    InputOffset,
    /// For each row of the weight, the input's scale times that row's scale.
    OutputScales,
    /// For each row, bias / output scale − input offset × the sum of the row's codes.
    IntegerBias,
    /// The factor of a low-rank branch that is applied first, `[rank, inputs]`.
    LowRankInput,
    /// The other factor, `[outputs, rank]`.
    LowRankOutput,
}

impl Storage {
    /// Starts the storage of a tensor, with no parts yet.
    pub fn of(tensor: &Tensor) -> Self {
        let matrix = tensor.matrix().unwrap_or_else(|| Matrix::of_bytes(tensor.data.clone()));
        Self { matrix, parts: Vec::new() }
    }

    /// Stores a tensor that stays float, under its own name and in its assigned precision.
    pub fn unquantized(&Assignment { tensor, cast, .. }: &Assignment) -> Self {
        let Tensor { name, dtype, shape, view, .. } = tensor;
        // Weights and biases are cast even to their own precision, because a cast refuses NaN and
        // infinity. Other tensors may be masks, where infinity is valid, so those are copied.
        let is_checked = name.ends_with("weight") || name.ends_with("_proj.bias");
        let needs_cast = |to: &Precision| is_checked || view.is_some() || *dtype != (*to).into();
        let precision = dtype.precision().map(|own| cast.unwrap_or(own));
        let mut storage = Self::of(tensor);
        match precision.filter(needs_cast) {
            Some(to) => storage.add(name.clone(), to.into(), shape, Content::Cast(to.format())),
            None => storage.add(name.clone(), *dtype, shape, Content::Copy),
        }
        storage
    }

    pub fn add(&mut self, name: String, dtype: Dtype, shape: &[usize], content: Content) {
        self.push(
            PartHeader {
                name: name.into(),
                dtype,
                shape: shape.into(),
                member: None,
                measured: None,
            },
            content,
        );
    }

    pub fn add_measured(&mut self, name: String, dtype: Dtype, shape: &[usize], what: Measured) {
        let header = PartHeader {
            name: name.into(),
            dtype,
            shape: shape.into(),
            member: None,
            measured: Some(what),
        };
        self.push(header, Content::Blank);
    }

    fn push(&mut self, header: PartHeader, content: Content) {
        // An MoE model has some 100,000 tensors, so spare capacity adds up.
        self.parts.reserve_exact(1);
        self.parts.push(DraftPart { header, content });
    }
}
