// GPTQ on one panel of 256 columns. levels.wgsl or lattice.wgsl rounds them.
//
// Columns depend on each other, so 32 invocations, the members, share a row: each takes one
// candidate in a search, and four later columns when an error is propagated. Rows vary fastest, so
// that a step which needs few members leaves whole waves idle.

const ROWS = WORKGROUP_BLOCKS * BLOCK_LEN / PANEL;
const MEMBERS = WORKGROUP_SIZE / ROWS;
const QUADS = PANEL / 4u;

// The panel with GPTQ's updates so far. Once rounded, a quad holds its dequantized values.
var<workgroup> values: array<vec4<f32>, QUADS * ROWS>;
// The errors of the two quads that were rounded last.
var<workgroup> errors: array<vec4<f32>, 2u * ROWS>;
// For the unit of each row's strip: the bits of the largest magnitude, and a sum of squares.
var<workgroup> strip_absmaxes: array<atomic<u32>, ROWS>;
var<workgroup> strip_squares: array<atomic<u32>, ROWS>;

// The row's index within the workgroup, and within the batch.
var<private> row: u32;
var<private> row_index: u32;
var<private> member: u32;

fn enter_panel() {
    row = lane % ROWS;
    row_index = group_index * ROWS + row;
    member = lane / ROWS;
    own_block = row * (PANEL / BLOCK_LEN);
    load_panel();
}

fn weights_of(quad: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(source_bits(row_index * PANEL + 4u * quad));
}

fn load_panel() {
    var seen = NO_MAGNITUDES;
    for (var quad = member; quad < QUADS; quad += MEMBERS) {
        let x = weights_of(quad);
        let owed = bitcast<vec4<f32>>(source[owed_at(row_index) / 4u + quad]);
        values[quad * ROWS + row] = vec4(add(x.x, owed.x), add(x.y, owed.y), add(x.z, owed.z), add(x.w, owed.w));
        // A corrected value that is out of range shows in its error.
        seen = including(seen, x);
    }
    check_values(seen);
    workgroupBarrier();
}

// The nearest number with 12 significant bits, ties away from zero.
fn shortened(x: f32) -> f32 {
    return bitcast<f32>((bitcast<u32>(x) + 0x800u) & ~0xfffu);
}

// x[i] −= Σ error[k] · U[k, i], for k in quad `rounded` and i in quad `later`.
fn pass_errors_on(own: vec4<f32>, rounded: u32, later: u32, uncorrected: vec4<f32>) -> vec4<f32> {
    var x = uncorrected;
    for (var k = 0u; k < 4u; k++) {
        let shares = side_quad(rounded * PANEL + later + k * QUADS);
        for (var i = 0u; i < 4u; i++) {
            x[i] = sub_short_product(x[i], own[k], shares[i]);
        }
    }
    return x;
}

// All members propagate the `errors` of the eight columns from `quad` on.
fn pass_octet_on(quad: u32) {
    workgroupBarrier();
    for (var later = quad + 2u + member; later < QUADS; later += MEMBERS) {
        let x = pass_errors_on(errors[row], quad, later, values[later * ROWS + row]);
        values[later * ROWS + row] = pass_errors_on(errors[ROWS + row], quad + 1u, later, x);
    }
    workgroupBarrier();
}

// Writes W − Q of the row as a strip, behind the blocks. Each member has eight values of it.
fn store_strip() {
    var error: array<f32, 8>;
    var absmax = 0u;
    for (var i = 0u; i < 8u; i++) {
        let quad = 2u * member + i / 4u;
        error[i] = sub(weights_of(quad)[i % 4u], values[quad * ROWS + row][i % 4u]);
        absmax = max(absmax, magnitude_bits(error[i]));
    }
    atomicMax(&strip_absmaxes[row], absmax);
    workgroupBarrier();
    let power = max(i32(atomicLoad(&strip_absmaxes[row]) >> 23u) - 127, -40);
    var total = 0u;
    for (var i = 0u; i < 8u; i++) {
        let bound = to_code(round_product(abs(error[i]), power_of_two(6 - power))) + 1u;
        total += bound * bound;
    }
    atomicAdd(&strip_squares[row], total);
    workgroupBarrier();
    let unit_power = power - 6 - (i32(countLeadingZeros(atomicLoad(&strip_squares[row]))) - 8) / 2;

    let strip = row_count() * PANEL / 2u + row_index * STRIP_VECTORS * 4u;
    for (var pair = 0u; pair < 4u; pair++) {
        let low = to_code(round_product(error[2u * pair], power_of_two(-unit_power)));
        let high = to_code(round_product(error[2u * pair + 1u], power_of_two(-unit_power)));
        encoded[strip + 4u * member + pair] = (low & 0xffffu) | (high << 16u);
    }
    if member == 0u {
        encoded[strip + PANEL / 2u] = bitcast<u32>(power_of_two(unit_power));
    }
}

fn power_of_two(power: i32) -> f32 {
    return bitcast<f32>(u32(power + 127) << 23u);
}
