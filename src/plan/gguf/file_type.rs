//! The types that a user asks for. Each names a base format and the mix around it.

use crate::error::{Error, Result};
use crate::format::Format;

#[expect(non_camel_case_types, clippy::upper_case_acronyms, reason = "the field's own names")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileType {
    F32,
    F16,
    BF16,
    Q8_0,
    Q6_K,
    Q5_K_M,
    Q5_K_S,
    Q5_1,
    Q5_0,
    Q4_K_M,
    Q4_K_S,
    Q4_1,
    Q4_0,
    IQ4_NL,
    IQ4_XS,
    MXFP4_MOE,
    Q3_K_L,
    Q3_K_M,
    Q3_K_S,
    IQ3_M,
    IQ3_S,
    IQ3_XS,
    IQ3_XXS,
    Q2_K,
    Q2_K_S,
    IQ2_M,
    IQ2_S,
    IQ2_XS,
    IQ2_XXS,
    Q2_0,
    TQ2_0,
    IQ1_M,
    TQ1_0,
    IQ1_S,
    Q1_0,
    COPY,
    AUTO,
}

pub struct Entry {
    pub file_type: FileType,
    /// The value of `general.file_type`.
    pub id: u32,
    /// The format of a tensor for which the mix has no rule.
    pub base: Format,
    /// llama-quantize's own in capitals, and ipex-llm's names in lower case.
    pub aliases: &'static [&'static str],
    pub description: &'static str,
}

macro_rules! table {
    ($($name:ident $id:literal $base:ident $aliases:tt $description:literal)+) => {
        [$(Entry {
            file_type: FileType::$name,
            id: $id,
            base: Format::$base,
            aliases: &$aliases,
            description: $description,
        }),+]
    };
}

pub const TABLE: [Entry; 37] = table! {
    F32        0 F32     []                         "single precision"
    F16        1 F16     ["fp16"]                   "half precision"
    BF16      32 BF16    []                         "bfloat16"
    Q8_0       7 Q8_0    ["sym_int8"]               "8 bits, a scale for each 32"
    Q6_K      18 Q6_K    []                         "6 bits, two levels of scales"
    Q5_K_M    17 Q5_K    ["Q5_K"]                   "Q5_K, with Q6_K for half of the sensitive tensors"
    Q5_K_S    16 Q5_K    []                         "5 bits, two levels of scales and minimums"
    Q5_1       9 Q5_1    ["asym_int5"]              "5 bits, a scale and a minimum for each 32"
    Q5_0       8 Q5_0    ["sym_int5"]               "5 bits, a scale for each 32"
    Q4_K_M    15 Q4_K    ["Q4_K", "gguf_q4k_m"]     "Q4_K, with Q6_K for half of the sensitive tensors"
    Q4_K_S    14 Q4_K    ["gguf_q4k_s"]             "4 bits, two levels of scales and minimums"
    Q4_1       3 Q4_1    ["asym_int4"]              "4 bits, a scale and a minimum for each 32"
    Q4_0       2 Q4_0    ["sym_int4", "woq_int4"]   "4 bits, a scale for each 32"
    IQ4_NL    25 IQ4_NL  []                         "16 uneven levels, a scale for each 32"
    IQ4_XS    30 IQ4_XS  []                         "16 uneven levels, two levels of scales"
    MXFP4_MOE 38 MXFP4   []                         "4-bit floats for experts, and Q8_0 for the rest"
    Q3_K_L    13 Q3_K    []                         "Q3_K, with Q5_K for the sensitive tensors"
    Q3_K_M    12 Q3_K    ["Q3_K"]                   "Q3_K, with Q4_K for the sensitive tensors"
    Q3_K_S    11 Q3_K    []                         "3 bits, two levels of scales"
    IQ3_M     27 IQ3_S   []                         "IQ3_S, with Q4_K for the sensitive tensors"
    IQ3_S     26 IQ3_S   []                         "4 weights as one of 512 points"
    IQ3_XS    22 IQ3_S   []                         "IQ3_S, with IQ3_XXS for the robust tensors"
    IQ3_XXS   23 IQ3_XXS []                         "4 weights as one of 256 points"
    Q2_K      10 Q2_K    []                         "Q2_K, with Q3_K for the sensitive tensors"
    Q2_K_S    21 Q2_K    []                         "2 bits, two levels of scales and minimums"
    IQ2_M     29 IQ2_S   []                         "8 weights as one of 1,024 points"
    IQ2_S     28 IQ2_XS  []                         "IQ2_XS, with IQ3_S for the sensitive tensors"
    IQ2_XS    20 IQ2_XS  ["gguf_iq2_xs"]            "8 weights as one of 512 points"
    IQ2_XXS   19 IQ2_XXS ["gguf_iq2_xxs"]           "8 weights as one of 256 points"
    Q2_0      41 Q2_0    []                         "for ternary models, a scale for each 64"
    TQ2_0     37 TQ2_0   []                         "for ternary models, 4 weights in a byte"
    IQ1_M     31 IQ1_M   ["gguf_iq1_m"]             "IQ1_S with finer scales"
    TQ1_0     36 TQ1_0   []                         "for ternary models, 5 weights in a byte"
    IQ1_S     24 IQ1_S   ["gguf_iq1_s"]             "8 weights as one of 2,048 ternary points"
    Q1_0      40 Q1_0    []                         "for binary models, a sign for each weight"
    COPY       0 F32     []                         "converts nothing"
    AUTO       0 Q8_0    []                         "the best mix for --target-size or --target-bpw"
};

impl FileType {
    /// Takes a name or an alias in any letter case, or a number.
    pub fn from_name(name: &str) -> Result<Self> {
        let is_named = |entry: &&Entry| {
            name.parse() == Ok(entry.id) || entry.names().any(|it| it.eq_ignore_ascii_case(name))
        };
        let found = TABLE.iter().find(is_named).map(|entry| entry.file_type);
        found.ok_or_else(|| Error::unknown_type(name, TABLE.iter().flat_map(Entry::names)))
    }

    /// The plainest type with this base, as a label for a mix that has no name.
    pub fn around(format: Format) -> Option<Self> {
        let named = Self::from_name(&format.to_string()).ok();
        named.or(TABLE.iter().find(|entry| entry.base == format).map(|entry| entry.file_type))
    }

    pub fn entry(self) -> &'static Entry {
        TABLE.iter().find(|entry| entry.file_type == self).expect("the table has every type")
    }

    pub fn name(self) -> String {
        if self == Self::AUTO { "auto".into() } else { format!("{self:?}") }
    }

    /// In a default file name, llama-quantize spells a type as it was typed, and a number by the
    /// shortest name.
    pub fn name_as_typed(self, typed: &str) -> String {
        let short = self.entry().aliases.first().filter(|alias| alias.starts_with('Q'));
        let is_short =
            |alias: &&&str| alias.eq_ignore_ascii_case(typed) || typed.parse::<u32>().is_ok();
        short.filter(is_short).map_or(self.name(), |alias| alias.to_string())
    }

    pub fn base(self) -> Format {
        self.entry().base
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

impl Entry {
    fn names(&self) -> impl Iterator<Item = String> {
        [self.file_type.name()]
            .into_iter()
            .chain(self.aliases.iter().map(|alias| alias.to_string()))
    }
}

/// A format for single tensors. The aliases of a file type serve for its base.
pub fn tensor_format(name: &str) -> Result<Format> {
    let is_alias = |entry: &Entry| entry.aliases.iter().any(|it| it.eq_ignore_ascii_case(name));
    Format::from_name(name, Format::GGUF_TARGETS.into_iter()).or_else(|unknown| {
        match FileType::from_name(name) {
            Ok(file_type) if is_alias(file_type.entry()) => Ok(file_type.base()),
            Ok(mix) => Err(Error::Usage(format!(
                "'{name}' is for a whole model; a tensor takes a format such as {}",
                mix.base()
            ))),
            Err(_) => Err(unknown),
        }
    })
}

/// The same, where `keep` means the format that the tensor has.
pub fn tensor_format_or_keep(name: &str) -> Result<Option<Format>> {
    if name.eq_ignore_ascii_case("keep") { Ok(None) } else { tensor_format(name).map(Some) }
}
