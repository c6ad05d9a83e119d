//! The only names that a pickle may use. Each stands for a kind of data, and none is ever called.

use crate::container::Problem;
use crate::container::checkpoint::safetensors::Dtype;

/// How many characters of a refused name a message quotes.
const LONGEST_QUOTE: usize = 100;

#[derive(Clone, Copy)]
pub enum Global {
    OrderedDict,
    /// Takes (storage, offset, shape, strides, requires_grad, hooks).
    RebuildTensorV2,
    /// Takes the same and a dtype, for the types that have no storage class of their own.
    RebuildTensorV3,
    /// Takes (tensor, requires_grad, hooks).
    RebuildParameter,
    /// A class such as `torch.FloatStorage`, with the type of its elements.
    Storage(Dtype),
    /// An argument such as `torch.float8_e4m3fn`.
    Dtype(Dtype),
}

impl Global {
    pub fn named(module: &str, name: &str) -> Result<Self, Problem> {
        let known = match (module, name) {
            ("collections", "OrderedDict") => Some(Self::OrderedDict),
            ("torch._utils", "_rebuild_tensor_v2") => Some(Self::RebuildTensorV2),
            ("torch._utils", "_rebuild_tensor_v3") => Some(Self::RebuildTensorV3),
            ("torch._utils", "_rebuild_parameter") => Some(Self::RebuildParameter),
            ("torch.storage", "UntypedStorage") => Some(Self::Storage(Dtype::U8)),
            ("torch", _) => storage_class(name).map(Self::Storage).or(dtype(name).map(Self::Dtype)),
            _ => None,
        };
        known.ok_or_else(|| {
            let whole_name = module.chars().chain(['.']).chain(name.chars());
            let quote: String = whole_name.take(LONGEST_QUOTE).collect();
            format!(
                "its pickle names '{quote}', which is no part of a plain state_dict, and requant runs no code from a model; if you trust the file, load it in PyTorch and save its weights as safetensors"
            )
        })
    }
}

fn storage_class(name: &str) -> Option<Dtype> {
    Some(match name {
        "BoolStorage" => Dtype::BOOL,
        "ByteStorage" => Dtype::U8,
        "CharStorage" => Dtype::I8,
        "ShortStorage" => Dtype::I16,
        "IntStorage" => Dtype::I32,
        "LongStorage" => Dtype::I64,
        "HalfStorage" => Dtype::F16,
        "BFloat16Storage" => Dtype::BF16,
        "FloatStorage" => Dtype::F32,
        "DoubleStorage" => Dtype::F64,
        "ComplexFloatStorage" => Dtype::C64,
        _ => return None,
    })
}

fn dtype(name: &str) -> Option<Dtype> {
    Some(match name {
        "float8_e4m3fn" => Dtype::F8_E4M3,
        "float8_e4m3fnuz" => Dtype::F8_E4M3FNUZ,
        "float8_e5m2" => Dtype::F8_E5M2,
        "float8_e5m2fnuz" => Dtype::F8_E5M2FNUZ,
        "float8_e8m0fnu" => Dtype::F8_E8M0,
        "uint16" => Dtype::U16,
        "uint32" => Dtype::U32,
        "uint64" => Dtype::U64,
        _ => return None,
    })
}
