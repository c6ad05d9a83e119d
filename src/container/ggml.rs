//! The files from before GGUF: ggml, ggmf with a version, and ggjt with aligned tensors.
//!
//! Each has a header of 32-bit integers, a list of tokens, and then tensors up to its end. What the
//! integers mean depends on the family, which the file does not name. So each family's layout is
//! tried, and the right one is that which leads to the family's first tensor.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use super::cursor::Cursor;
use super::gguf::GgufTensor;
use super::{Fault, Problem};
use crate::error::Result;
use crate::format::Format;
use crate::io::{Source, Span};

const MOST_TOKENS: usize = 1 << 20;
const LONGEST_TOKEN: usize = 1 << 12;
const LARGEST_VOCABULARY: usize = 256 << 20;
const MOST_TENSORS: usize = 1 << 16;
const LONGEST_NAME: usize = 256;
const GGJT_ALIGNMENT: usize = 32;

pub struct Ggml {
    pub file: Arc<Source>,
    /// `ggml`, `ggmf` or `ggjt`.
    pub magic: &'static str,
    pub dialect: Dialect,
    pub header: Vec<(&'static str, u32)>,
    /// By id. Each family's converter spells them in its own way.
    pub tokens: Vec<Vec<u8>>,
    /// One for each token, or none.
    pub scores: Vec<f32>,
    /// Vectors and matrices of F16 or F32, none of them empty.
    pub tensors: Vec<GgufTensor>,
}

/// A family's layout of the file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Llama,
    Bloom,
    GptNeox,
    StarCoder,
}

impl Dialect {
    pub const ALL: [Self; 4] = [Self::Llama, Self::Bloom, Self::GptNeox, Self::StarCoder];
    pub const NAMES: &str = "llama, bloom, gptneox or starcoder";

    /// ipex-llm's `model_family`, which is also GGUF's `general.architecture`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Llama => "llama",
            Self::Bloom => "bloom",
            Self::GptNeox => "gptneox",
            Self::StarCoder => "starcoder",
        }
    }

    fn fields(self) -> &'static str {
        match self {
            Self::Llama => "n_vocab n_embd n_mult n_head n_layer n_rot ftype",
            Self::Bloom => "n_vocab n_embd n_mult n_head n_layer ftype",
            Self::GptNeox => "n_vocab n_ctx n_embd n_head n_layer n_rot par_res ftype",
            Self::StarCoder => "n_vocab n_ctx n_embd n_head n_layer ftype n_tokens",
        }
    }

    /// How the name of the first tensor starts.
    fn first_name(self) -> &'static [u8] {
        match self {
            Self::Llama | Self::Bloom => b"tok_embeddings.",
            Self::GptNeox => b"gpt_neox.",
            Self::StarCoder => b"model/",
        }
    }
}

/// The magic is a little-endian integer, so its letters are stored backwards.
pub fn magic_of(bytes: &[u8]) -> Option<&'static str> {
    let is_at_start = |magic: &&str| magic.bytes().rev().eq(bytes.iter().copied().take(4));
    ["ggml", "ggmf", "ggjt"].into_iter().find(is_at_start)
}

impl Ggml {
    pub fn read(file: Arc<Source>, magic: &'static str) -> Result<Self> {
        parse(&file, magic).map_err(|fault| fault.in_file(file.path()))
    }

    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// A number of the header, or 0 if this family's has no such field.
    pub fn field(&self, name: &str) -> usize {
        self.header.iter().find(|it| it.0 == name).map_or(0, |it| it.1 as usize)
    }
}

fn parse(file: &Arc<Source>, magic: &'static str) -> Result<Ggml, Fault> {
    let mut problem = format!(
        "it is a {magic} file from before GGUF that is damaged, or whose family is not {}",
        Dialect::NAMES
    );
    // Scores came with ggmf, but ipex-llm's GPT-NeoX has that magic and no scores.
    for (dialect, has_scores) in Dialect::ALL.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        match read_head(file, magic, dialect, has_scores) {
            Ok(Some((model, end))) => {
                return Ok(Ggml { tensors: read_tensors(file, end, magic == "ggjt")?, ..model });
            }
            Ok(None) => {}
            // A wrong layout soon meets an absurd length, so one that gets this far is right.
            Err(cause) => problem = cause,
        }
    }
    Err(problem.into())
}

/// All that comes before the tensors, and where they start. None if the file has another layout.
fn read_head(
    file: &Arc<Source>,
    magic: &'static str,
    dialect: Dialect,
    has_scores: bool,
) -> Result<Option<(Ggml, usize)>, Problem> {
    let mut cursor = Cursor::new(file, LARGEST_VOCABULARY);
    cursor.take(magic.len())?;
    // Versions 2 and 3 of ggjt changed only the quantized blocks.
    let version = if magic == "ggml" { 1 } else { cursor.read::<u32>()? };
    if !(1..=3).contains(&version) {
        return Err(format!("it is {magic} version {version}, and requant reads versions 1 to 3"));
    }
    let header = dialect.fields().split(' ').map(|name| Ok((name, cursor.read::<u32>()?)));
    let header = header.collect::<Result<Vec<_>, Problem>>()?;
    let count = header[0].1 as usize;
    if count > MOST_TOKENS {
        return Ok(None);
    }
    let mut tokens = Vec::new();
    let mut scores = Vec::new();
    for _ in 0..count {
        let len = cursor.read::<u32>()? as usize;
        if len > LONGEST_TOKEN {
            return Ok(None);
        }
        tokens.push(cursor.take(len)?.to_vec());
        if has_scores {
            scores.push(cursor.read()?);
        }
    }
    let end = cursor.position();
    let fits = read_info(&mut cursor)?.is_some_and(|it| it.name.starts_with(dialect.first_name()));
    let file = file.clone();
    Ok(fits.then(|| (Ggml { file, magic, dialect, header, tokens, scores, tensors: vec![] }, end)))
}

struct GgmlTensorInfo<'a> {
    name: &'a [u8],
    shape: Vec<usize>,
    type_id: u32,
}

/// None if these bytes describe no vector or matrix.
fn read_info<'a>(cursor: &mut Cursor<'a>) -> Result<Option<GgmlTensorInfo<'a>>, Problem> {
    let [rank, name_len, type_id] = cursor.read::<[u32; 3]>()?;
    if !(1..=2).contains(&rank) || name_len as usize > LONGEST_NAME {
        return Ok(None);
    }
    let shape = (0..rank).map(|_| cursor.read::<u32>().map(|len| len as usize));
    let shape = shape.collect::<Result<Vec<_>, _>>()?;
    let name = cursor.take(name_len as usize)?;
    Ok((!shape.contains(&0)).then_some(GgmlTensorInfo { name, shape, type_id }))
}

fn read_tensors(
    file: &Arc<Source>,
    start: usize,
    is_aligned: bool,
) -> Result<Vec<GgufTensor>, Fault> {
    let mut cursor = Cursor::new(file, file.len());
    cursor.take(start)?;
    let mut tensors = Vec::new();
    let mut names = HashSet::new();
    while cursor.remaining() > 0 {
        let at = cursor.position();
        let info = read_info(&mut cursor)
            .map_err(|_| format!("the file is truncated: it ends at byte {}", file.len()))?;
        let GgmlTensorInfo { name: raw_name, shape, type_id } =
            info.ok_or_else(|| format!("the file is damaged: no tensor starts at byte {at}"))?;
        let name = String::from_utf8_lossy(raw_name);
        if !names.insert(raw_name) {
            return Err(Fault::naming(&name, format!("it has the tensor '{name}' twice")));
        } else if names.len() > MOST_TENSORS {
            return Err(format!("it has more than the limit of {MOST_TENSORS} tensors").into());
        }
        // One number meant several layouts of blocks over time, and others again in ipex-llm.
        let format = *[Format::F32, Format::F16].get(type_id as usize).ok_or_else(|| {
            let advice = "start from the 16- or 32-bit file, or from the original weights";
            let what = format!("is already quantized, as type {type_id} from before GGUF");
            Fault::of_tensor(&name, format!("{what}; {advice}"))
        })?;
        let start = cursor.position().next_multiple_of(if is_aligned { GGJT_ALIGNMENT } else { 1 });
        let len = shape.iter().fold(format.bytes_for(1), |len, &it| len.saturating_mul(it));
        let end = start.saturating_add(len);
        cursor.take(end - cursor.position()).map_err(|_| {
            let size =
                format!("it has {} bytes, and tensor '{name}' claims up to {end}", file.len());
            Fault::naming(&name, format!("the file is truncated: {size}"))
        })?;
        let span = Span { source: file.clone(), range: start..end };
        tensors.push(GgufTensor::stored(raw_name.into(), shape, format, span));
    }
    Ok(tensors)
}
