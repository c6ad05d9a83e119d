//! The message for an adapter whose config asks for more than requant can merge.

use std::fmt::Display;

use crate::container::Problem;

pub fn cannot_merge(feature: impl Display) -> Problem {
    format!(
        "requant cannot merge an adapter with {feature}; merge it with PEFT, and quantize the result"
    )
}
