//! The size of a format's blocks.

/// How a format cuts up a row.
#[derive(Clone, Copy, Debug)]
pub struct BlockGeometry {
    /// Weights that are stored together. For a K-quant, this is ggml's super-block of 256.
    pub block_len: usize,
    /// Weights that share one scale.
    pub sub_block_len: usize,
    pub block_bytes: usize,
}

impl BlockGeometry {
    /// Each group's codes are followed by four bytes of scale and four of zero point. The kernels
    /// work on at least 32 columns, so groups of 16 come in pairs.
    pub(super) const fn of_groups(group_len: usize, code_bytes: usize) -> Self {
        let groups = if group_len == 16 { 2 } else { 1 };
        Self {
            block_len: groups * group_len,
            sub_block_len: group_len,
            block_bytes: groups * (code_bytes + 8),
        }
    }

    pub const fn sub_block_bytes(self) -> usize {
        self.block_bytes * self.sub_block_len / self.block_len
    }
}
