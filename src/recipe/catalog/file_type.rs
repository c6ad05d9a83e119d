//! What llama-quantize calls a file type, and the formats of single tensors.

use super::{ContainerKind, FileType, GgufType, TYPES, Type};
use crate::error::{Error, Result};
use crate::format::Format;

impl FileType {
    /// Takes a name or an alias in any letter case, or a number.
    pub fn from_name(name: &str) -> Result<Self> {
        if let Some(found) = Type::named(name).find_map(Type::gguf) {
            return Ok(found.file_type);
        }
        let known = Type::all_for(ContainerKind::Gguf).flat_map(|known| known.names);
        Err(Error::unknown_type(name, known.map(|name| name.to_string())))
    }

    /// Returns the plainest file type whose base is `format`, to label a mix that has no name of
    /// its own.
    pub fn around(format: Format) -> Option<Self> {
        if let Ok(namesake) = Self::from_name(&format.to_string()) {
            return Some(namesake);
        }
        let first = TYPES.iter().filter_map(Type::gguf).find(|known| known.base == format)?;
        Some(first.file_type)
    }

    /// The names of this file type. They are found by index, since the table starts with the file
    /// types in their order.
    fn names(self) -> &'static [&'static str] {
        TYPES[self as usize].names
    }

    fn definition(self) -> GgufType {
        TYPES[self as usize].gguf().expect("the table starts with the file types")
    }

    pub fn id(self) -> u32 {
        self.definition().id
    }

    pub fn name(self) -> String {
        self.names()[0].into()
    }

    /// The type's spelling in a default file name. llama-quantize keeps a name as it was typed, and
    /// replaces a number with the shortest name.
    pub fn name_as_typed(self, typed: &str) -> String {
        let short = self.names().get(1).filter(|alias| alias.starts_with('Q'));
        let is_short =
            |alias: &&&str| alias.eq_ignore_ascii_case(typed) || typed.parse::<u32>().is_ok();
        short.filter(is_short).map_or(self.name(), |alias| alias.to_string())
    }

    pub fn base(self) -> Format {
        self.definition().base
    }

    /// For a publishers' mix such as Q4_K_L, returns the llama-quantize type that it is based on.
    /// The two differ only in that the mix has Q8_0 for the token embedding and the LM head.
    pub fn without_large_ends(self) -> Option<Self> {
        match self {
            Self::Q6_K_L => Some(Self::Q6_K),
            Self::Q5_K_L => Some(Self::Q5_K_M),
            Self::Q4_K_L => Some(Self::Q4_K_M),
            Self::Q3_K_XL => Some(Self::Q3_K_L),
            Self::Q2_K_L => Some(Self::Q2_K),
            _ => None,
        }
    }

    /// Whether a tensor of this format would be ruined without an imatrix.
    pub fn needs_importance_for(self, format: Format) -> bool {
        use Format::*;
        matches!(format, IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS)
            || (self == Self::Q2_K_S && format == Q2_K)
    }

    pub fn needs_imatrix(self) -> bool {
        self == Self::IQ3_XS || self.needs_importance_for(self.base())
    }
}

/// Parses the name of a format for single tensors. An alias of a file type means that type's base
/// format.
pub fn tensor_format(name: &str) -> Result<Format> {
    let is_alias = |file_type: FileType| {
        file_type.names()[1..].iter().any(|alias| alias.eq_ignore_ascii_case(name))
    };
    Format::from_name(name, Format::GGUF_TARGETS.into_iter()).or_else(|unknown| {
        match FileType::from_name(name) {
            Ok(file_type) if is_alias(file_type) => Ok(file_type.base()),
            Ok(mix) => Err(Error::Usage(format!(
                "'{name}' is for a whole model; a tensor takes a format such as {}",
                mix.base()
            ))),
            Err(_) => Err(unknown),
        }
    })
}

/// The GGUF mix that a bare width means: Q4_K_M for `Q4`, `4bit`, `4-bit` or `int4`.
pub fn usual_mix_of_width(name: &str) -> Option<&'static str> {
    let name = name.to_ascii_lowercase();
    let after = ["q", "int"].into_iter().find_map(|prefix| name.strip_prefix(prefix));
    let before = ["-bit", "bit"].into_iter().find_map(|suffix| name.strip_suffix(suffix));
    match after.or(before)? {
        "2" => Some("Q2_K"),
        "3" => Some("Q3_K_M"),
        "4" => Some("Q4_K_M"),
        "5" => Some("Q5_K_M"),
        "6" => Some("Q6_K"),
        "8" => Some("Q8_0"),
        _ => None,
    }
}
