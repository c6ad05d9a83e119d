// For the formats that store one code for each weight. Each defines `put_codes(i, codes)`, which
// takes the codes of weights `i` to `i + 3` of the block, counted from the lowest level.

// Stores the integer part of each `q`.
fn put_sub_block(q: ptr<function, SubBlock>) {
    for (var i = 0u; i < SUB_BLOCK_LEN; i += 4u) {
        put_codes(sub_block * SUB_BLOCK_LEN + i, vec4<u32>(vec4<i32>(vec4(q[i], q[i + 1u], q[i + 2u], q[i + 3u]))));
    }
}
