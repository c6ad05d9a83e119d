// RoPE. An invocation turns one pair of one head. x has the sine and cosine for each position and pair.

struct Arguments { heads: u32, head_len: u32, pairs: u32, are_neighbours: u32 }

@compute @workgroup_size(LANES)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let head = invocation_of(id) / args.pairs;
    let pair = invocation_of(id) % args.pairs;
    if head * args.head_len < arrayLength(&y) {
        let angle = 2u * (head / args.heads * args.pairs + pair) % arrayLength(&x);
        let a = head * args.head_len + select(pair, 2u * pair, args.are_neighbours == 1u);
        let b = a + select(args.pairs, 1u, args.are_neighbours == 1u);
        let turned = mat2x2(x[angle + 1u], x[angle], -x[angle], x[angle + 1u]) * vec2(y[a], y[b]);
        y[a] = turned.x;
        y[b] = turned.y;
    }
}
