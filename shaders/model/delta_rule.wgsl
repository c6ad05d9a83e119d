// The gated delta rule over some positions of every sequence. An invocation owns one column of one
// head's state S. x has each token's queries, keys and values, and `side` its α and β.

struct Arguments {
    sequence_len: u32, start: u32, end: u32,
    heads: u32, key_heads: u32, len: u32, goes_round_keys: u32,
}

fn run(group: u32, lane: u32) {
    let width = args.heads * args.len;
    let sequence = (group * LANES + lane) / width;
    let column = (group * LANES + lane) % width;
    let own = sequence * args.len * width + column;
    if own >= state_len() {
        return;
    }
    let head = column / args.len;
    let key_head = select(head / (args.heads / args.key_heads), head % args.key_heads, args.goes_round_keys == 1u);
    let keys = args.key_heads * args.len;
    for (var position = args.start; position < args.end; position++) {
        let token = sequence * args.sequence_len + position;
        let row = token * (2u * keys + width);
        let q = row + key_head * args.len;
        let alpha = side_float(2u * token * args.heads + head);
        let beta = side_float((2u * token + 1u) * args.heads + head);
        var error = x(row + 2u * keys + column);
        for (var i = 0u; i < args.len; i++) {
            error -= alpha * state(own + i * width) * x(q + keys + i);
        }
        var output = 0.0;
        for (var i = 0u; i < args.len; i++) {
            let updated = alpha * state(own + i * width) + beta * x(q + keys + i) * error;
            set_state(own + i * width, updated);
            output += updated * x(q + i);
        }
        set_y(token * width + column, output);
    }
}
