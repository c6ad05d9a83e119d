// Includes the rows of x in Σx², the minimum and the maximum of each column. y has these three rows
// for each of `shares` shares of the tokens.

struct Arguments { width: u32, shares: u32, is_first: u32, start: u32, end: u32 }

fn run(group: u32, lane: u32) {
    let i = group * LANES + lane;
    if i >= args.shares * args.width {
        return;
    }
    let at = vec3(i / args.width * 3u * args.width + i % args.width) + vec3(0u, 1u, 2u) * args.width;
    var found = select(vec3(0.0, y(at.y), y(at.z)), vec3(0.0, 3e38, -3e38), args.is_first == 1u);
    for (var k = args.start * args.width + i; k < args.end * args.width; k += args.shares * args.width) {
        let value = x(k);
        found = vec3(found.x + value * value, min(found.y, value), max(found.z, value));
    }
    add_to_y(at.x, found.x);
    set_y(at.y, found.y);
    set_y(at.z, found.z);
}
