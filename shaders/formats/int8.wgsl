// ONNX's QuantizeLinear with a scale for each row: q = clamp(round(x / scale) + zero_point).
//
// The host defines LOW and HIGH.

fn encode() {
    let scale = row_input(0u);
    let zero_point = row_input(1u);
    var x = load_sub_block();
    for (var i = 0u; i < 32u; i++) {
        x[i] = clamp(add(round(div(x[i], scale)), zero_point), LOW, HIGH);
    }
    put_sub_block(&x);
}

// The codes are the levels themselves, in two's complement.
fn put_codes(i: u32, codes: vec4<u32>) {
    put(i, 0u, joined(codes & vec4(0xffu), 8u));
}
