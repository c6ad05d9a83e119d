// TQ1_0: `qs: [u8; 48]`, `qh: [u8; 4]`, `d: f16`. TQ2_0: `qs: [u8; 64]`, `d: f16`.

fn encode() {
    var scale = 0.0;
    for (var i = 0u; i < 256u; i++) {
        scale = max(scale, abs(load(i)));
    }
    put_half(BLOCK_BYTES - 2u, scale);
    let multiplier = ratio(1.0, scale);

    if FORMAT_TQ1_0 {
        put_run(0u, 32u, 5u, multiplier);
        put_run(32u, 16u, 5u, multiplier);
        put_run(48u, 4u, 4u, multiplier);
        return;
    }
    for (var i = 0u; i < 256u; i++) {
        put(i / 128u * 32u + i % 32u, i / 32u % 4u * 2u, trit(i, multiplier));
    }
}

// A byte takes its digits from as far apart as its run is long.
fn put_run(first_byte: u32, len: u32, digits: u32, multiplier: f32) {
    for (var i = 0u; i < len; i++) {
        var number = 0u;
        for (var digit = 0u; digit < 5u; digit++) {
            number *= 3u;
            if digit < digits {
                number += trit(5u * first_byte + digit * len + i, multiplier);
            }
        }
        // As a fraction of 256, rounded up, so that a decoder needs only to multiply by three.
        put(first_byte + i, 0u, (number * 256u + 242u) / 243u);
    }
}

fn trit(i: u32, multiplier: f32) -> u32 {
    return to_code(round_away(mul(load(i), multiplier))) + 1u;
}
