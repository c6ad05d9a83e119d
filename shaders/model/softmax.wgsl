// Softmax over attention's scores, with the causal mask, softcap, ALiBi and sinks. A workgroup takes
// one query of one head.
//
// x has each head's ALiBi slope and sink.

struct Arguments {
    first_head: u32,
    queries: u32,
    keys: u32,
    window: u32,
    // 0 for none.
    cap: f32,
}

fn run(group: u32, lane: u32) {
    let first = group * args.keys;
    let head = args.first_head + group / args.queries;
    let slope = x(2u * head);
    let sink = x(2u * head + 1u);
    // The last query's own key is the last key.
    let own = args.keys - args.queries + group % args.queries;

    var greatest = sink;
    for (var key = lane; key < args.keys; key += LANES) {
        var score = y(first + key);
        if args.cap > 0.0 {
            score = soft_cap(score, args.cap);
        }
        let is_seen = key <= own && own - key < args.window;
        score = select(-1e30, score - slope * f32(own - key), is_seen);
        set_y(first + key, score);
        greatest = max(greatest, score);
    }
    greatest = reduce(lane, greatest, true);
    var total = 0.0;
    for (var key = lane; key < args.keys; key += LANES) {
        total += exp(max(y(first + key) - greatest, -80.0));
    }
    total = reduce(lane, total, false) + exp(max(sink - greatest, -80.0));
    for (var key = lane; key < args.keys; key += LANES) {
        set_y(first + key, exp(max(y(first + key) - greatest, -80.0)) / total);
    }
}
