// Softmax over attention's scores, with the mask, softcap, ALiBi and sinks. A workgroup takes
// one query of one head.
//
// x has each head's ALiBi slope and sink.

struct Arguments {
    first_head: u32,
    queries: u32,
    keys: u32,
    // Which of the keys is the first query's own.
    first_own: u32,
    // How many keys a query sees before its own, and after it.
    behind: u32,
    ahead: u32,
    // 0 for none.
    cap: f32,
}

// Unlike `max`, the comparison lets a NaN through, so that an overflow is noticed.
fn share(exponent: f32) -> f32 {
    return exp(select(exponent, -80.0, exponent < -80.0));
}

fn run(group: u32, lane: u32) {
    let first = group * args.keys;
    let head = args.first_head + group / args.queries;
    let slope = x(2u * head);
    let sink = x(2u * head + 1u);
    let own = args.first_own + group % args.queries;

    var greatest = sink;
    for (var key = lane; key < args.keys; key += LANES) {
        var score = y(first + key);
        if args.cap > 0.0 {
            score = soft_cap(score, args.cap);
        }
        let is_seen = key <= own + args.ahead && own <= key + args.behind;
        score = select(-1e30, score - slope * abs(f32(own) - f32(key)), is_seen);
        set_y(first + key, score);
        greatest = max(greatest, score);
    }
    greatest = reduce(lane, greatest, true);
    var total = 0.0;
    for (var key = lane; key < args.keys; key += LANES) {
        total += share(y(first + key) - greatest);
    }
    total = reduce(lane, total, false) + share(sink - greatest);
    for (var key = lane; key < args.keys; key += LANES) {
        set_y(first + key, share(y(first + key) - greatest) / total);
    }
}
