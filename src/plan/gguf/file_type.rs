//! The types that a user asks for. Each names a base format and the mix around it.

use crate::error::{Error, Result};
use crate::format::Format;

/// The numbers are those of `general.file_type`.
#[expect(non_camel_case_types, reason = "the field's own names")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileType {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q4_1 = 3,
    Q8_0 = 7,
    Q5_0 = 8,
    Q5_1 = 9,
    Q2_K = 10,
    Q3_K_S = 11,
    Q3_K_M = 12,
    Q3_K_L = 13,
    Q4_K_S = 14,
    Q4_K_M = 15,
    Q5_K_S = 16,
    Q5_K_M = 17,
    Q6_K = 18,
    Q2_K_S = 21,
    BF16 = 32,
}

use FileType::*;

const ALL: [FileType; 18] = [
    F32, F16, BF16, Q8_0, Q6_K, Q5_K_M, Q5_K_S, Q5_1, Q5_0, Q4_K_M, Q4_K_S, Q4_1, Q4_0, Q3_K_L,
    Q3_K_M, Q3_K_S, Q2_K, Q2_K_S,
];

const ALIASES: [(&str, FileType); 3] = [("Q3_K", Q3_K_M), ("Q4_K", Q4_K_M), ("Q5_K", Q5_K_M)];

impl FileType {
    pub fn from_name(name: &str) -> Result<Self> {
        let names = || {
            ALL.into_iter()
                .map(|it| (it.name(), it))
                .chain(ALIASES.map(|(alias, it)| (alias.into(), it)))
        };
        let found = names()
            .find(|(known, it)| known.eq_ignore_ascii_case(name) || name.parse() == Ok(*it as u32));
        found
            .map(|(_, it)| it)
            .ok_or_else(|| Error::unknown_type(name, names().map(|(known, _)| known)))
    }

    pub fn name(self) -> String {
        format!("{self:?}")
    }

    /// The format of a tensor for which the mix has no rule.
    pub fn base(self) -> Format {
        match self {
            F32 => Format::F32,
            F16 => Format::F16,
            BF16 => Format::BF16,
            Q4_0 => Format::Q4_0,
            Q4_1 => Format::Q4_1,
            Q5_0 => Format::Q5_0,
            Q5_1 => Format::Q5_1,
            Q8_0 => Format::Q8_0,
            Q2_K | Q2_K_S => Format::Q2_K,
            Q3_K_S | Q3_K_M | Q3_K_L => Format::Q3_K,
            Q4_K_S | Q4_K_M => Format::Q4_K,
            Q5_K_S | Q5_K_M => Format::Q5_K,
            Q6_K => Format::Q6_K,
        }
    }
}
