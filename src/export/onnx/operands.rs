//! Facts about the operands of quantized operators.

/// The largest K for which MatMulInteger's int32 sum cannot overflow: 255 · 255 · K < 2³¹.
pub const LONGEST_INTEGER_SUM: usize = 33_025;

/// Drops the empty names at the end of a node's inputs. An empty name is an optional input that is
/// left out, and needs no placeholder there.
pub fn without_empty_end<'a>(inputs: &'a [&'a str]) -> &'a [&'a str] {
    &inputs[..inputs.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1)]
}
