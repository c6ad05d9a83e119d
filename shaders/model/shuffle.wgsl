// Adds `len` columns of some rows of x to some rows of y. `side` may list the rows of either.

struct Arguments {
    rows: u32, len: u32,
    x_width: u32, x_column: u32, x_is_listed: u32,
    y_width: u32, y_column: u32, y_is_listed: u32,
}

fn row_of(index: u32, is_listed: u32) -> u32 {
    if is_listed == 1u {
        return side(index);
    }
    return index;
}

fn run(group: u32, lane: u32) {
    let row = (group * LANES + lane) / args.len;
    let column = (group * LANES + lane) % args.len;
    if row < args.rows {
        let value = x(row_of(row, args.x_is_listed) * args.x_width + args.x_column + column);
        add_to_y(row_of(row, args.y_is_listed) * args.y_width + args.y_column + column, value);
    }
}
