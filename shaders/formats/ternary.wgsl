// TQ1_0: `qs: [u8; 48]`, `qh: [u8; 4]`, `d: f16`. TQ2_0: `qs: [u8; 64]`, `d: f16`.

// For TQ1_0, whose bytes draw on several sub-blocks: two bits for each weight of the workgroup.
var<workgroup> trits: array<atomic<u32>, WORKGROUP_BLOCKS * 16u>;

fn encode() {
    var x = load_sub_block();
    let scale = abs(block_absmax(absmax(&x)));
    put_half(BLOCK_BYTES - 2u, scale);
    let multiplier = ratio(1.0, scale);
    for (var i = 0u; i < 32u; i++) {
        x[i] = add(round_away(mul(x[i], multiplier)), 1.0);
    }
    put_sub_block(&x);
    if FORMAT_TQ1_0 {
        workgroupBarrier();
        put_run(0u, 32u, 5u);
        put_run(32u, 16u, 5u);
        put_run(48u, 4u, 4u);
    }
}

fn put_codes(i: u32, codes: vec4<u32>) {
    if FORMAT_TQ1_0 {
        atomicOr(&trits[own_block * 16u + i / 16u], joined(codes, 2u) << (i % 16u * 2u));
    } else {
        put(i / 128u * 32u + i % 32u, i / 32u % 4u * 2u, joined(codes, 8u));
    }
}

// In a run of `len` bytes, each packs trits that are `len` weights apart.
fn put_run(first_byte: u32, len: u32, digits: u32) {
    for (var i = sub_block; i < len; i += SUB_BLOCKS) {
        var number = 0u;
        for (var digit = 0u; digit < 5u; digit++) {
            number *= 3u;
            if digit < digits {
                number += trit(5u * first_byte + digit * len + i);
            }
        }
        // ⌈number · 256 / 3⁵⌉, so that a decoder gets each trit by multiplying by 3.
        put(first_byte + i, 0u, (number * 256u + 242u) / 243u);
    }
}

fn trit(i: u32) -> u32 {
    return extractBits(atomicLoad(&trits[own_block * 16u + i / 16u]), i % 16u * 2u, 2u);
}
