// One byte for each weight, against a scale and zero point that the whole row shares.
//
// The host defines LOW and HIGH.

fn encode() {
    let scale = row_input(0u);
    let zero_point = row_input(1u);
    for (var i = 0u; i < 32u; i++) {
        let q = add(round(div(load(i), scale)), zero_point);
        put(i, 0u, to_code(clamp(q, LOW, HIGH)) & 0xffu);
    }
}
