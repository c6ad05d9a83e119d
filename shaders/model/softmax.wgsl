// Turns attention's scores into shares. A workgroup takes one query of one head.
//
// x has each head's ALiBi slope and sink.

struct Arguments {
    queries: u32,
    keys: u32,
    window: u32,
    // 0 for none.
    cap: f32,
}

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    let first = group_of(id) * args.keys;
    let keys = select(0u, args.keys, first < arrayLength(&y));
    let head = group_of(id) / args.queries;
    let sink = x[2u * head + 1u];
    // The last query's own key is the last key.
    let own = args.keys - args.queries + group_of(id) % args.queries;

    var greatest = sink;
    for (var key = lane; key < keys; key += LANES) {
        var score = y[first + key];
        if args.cap > 0.0 {
            score = soft_cap(score, args.cap);
        }
        let is_seen = key <= own && own - key < args.window;
        y[first + key] = select(-1e30, score - x[2u * head] * f32(own - key), is_seen);
        greatest = max(greatest, y[first + key]);
    }
    greatest = reduce(lane, greatest, true);
    var total = 0.0;
    for (var key = lane; key < keys; key += LANES) {
        total += exp(max(y[first + key] - greatest, -80.0));
    }
    total = reduce(lane, total, false) + exp(max(sink - greatest, -80.0));
    for (var key = lane; key < keys; key += LANES) {
        y[first + key] = exp(max(y[first + key] - greatest, -80.0)) / total;
    }
}
