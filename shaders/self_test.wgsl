// Each operation of exact.wgsl on one pair of values, for the host to compare with its own.

fn encode() {
    let a = load(0u);
    let b = load(1u);
    var results = array(
        add(a, b),
        sub(a, b),
        mul(a, b),
        // Zero unless the product is fused with the subtraction.
        sub(mul(a, b), mul(b, a)),
        div(a, b),
        root(abs(a)),
        round(a),
        round_away(a),
        bitcast<f32>(widen_half(to_half(a))),
    );
    for (var i = 0u; i < BLOCK_WORDS; i++) {
        put(4u * i, 0u, bitcast<u32>(results[i]));
    }
}
