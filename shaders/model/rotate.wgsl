// RoPE. An invocation turns one pair of one head. x has the sine and cosine for each position and pair.

struct Arguments { heads: u32, head_len: u32, pairs: u32, are_neighbours: u32 }

fn run(group: u32, lane: u32) {
    let head = (group * LANES + lane) / args.pairs;
    let pair = (group * LANES + lane) % args.pairs;
    if head * args.head_len < y_len() {
        let angle = 2u * (head / args.heads * args.pairs + pair) % x_len();
        let a = head * args.head_len + select(pair, 2u * pair, args.are_neighbours == 1u);
        let b = a + select(args.pairs, 1u, args.are_neighbours == 1u);
        let turned = mat2x2(x(angle + 1u), x(angle), -x(angle), x(angle + 1u)) * vec2(y(a), y(b));
        set_y(a, turned.x);
        set_y(b, turned.y);
    }
}
