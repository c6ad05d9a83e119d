// Mamba-2's selective scan over some positions of every sequence. An invocation owns one column of
// one head's state S. x has each token's x, B and C, and `side` its decays and time steps.

struct Arguments {
    sequence_len: u32, start: u32, end: u32,
    heads: u32, head_len: u32, groups: u32, state_len: u32,
}

fn run(group: u32, lane: u32) {
    let width = args.heads * args.head_len;
    let sequence = (group * LANES + lane) / width;
    let column = (group * LANES + lane) % width;
    let own = sequence * args.state_len * width + column;
    if own >= state_len() {
        return;
    }
    let head = column / args.head_len;
    let first_b = width + head / (args.heads / args.groups) * args.state_len;
    let first_c = first_b + args.groups * args.state_len;
    for (var position = args.start; position < args.end; position++) {
        let token = sequence * args.sequence_len + position;
        let row = token * (width + 2u * args.groups * args.state_len);
        let decay = side_float(2u * token * args.heads + head);
        let time_step = side_float((2u * token + 1u) * args.heads + head);
        let inflow = time_step * x(row + column);
        var output = 0.0;
        for (var i = 0u; i < args.state_len; i++) {
            let updated = decay * state(own + i * width) + inflow * x(row + first_b + i);
            set_state(own + i * width, updated);
            output += updated * x(row + first_c + i);
        }
        set_y(token * width + column, output);
    }
}
