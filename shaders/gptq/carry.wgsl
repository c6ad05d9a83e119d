// GPTQ's update of a panel from all earlier ones: E · B, as src/backend/gptq/mod.rs defines it.
//
// Here `source` is E, a strip for each earlier panel and row, which never leaves the device.
// `encoded` is the buffer that panel.wgsl then reads as its `source`.

const TILE_ROWS = 64u;
const TILE_COLUMNS = 32u;
// A step is 32 values of each strip, or 8 vectors. A ninth pads each line against bank conflicts.
const STEP_VECTORS = 4u;
const LINE = 9u;

// A step of the tile's rows, and then of its columns.
var<workgroup> lines: array<vec4<f32>, (TILE_ROWS + TILE_COLUMNS) * LINE>;

fn store_eight(line: u32, part: u32, pairs: vec4<u32>) {
    let words = bitcast<vec4<i32>>(pairs);
    lines[line * LINE + 2u * part] = vec4<f32>((words << vec4(16u)) >> vec4(16u));
    lines[line * LINE + 2u * part + 1u] = vec4<f32>(words >> vec4(16u));
}

// Sums of products of strips' integers are exact, so they need no `pin`.
fn add_products(sums: mat4x4<f32>, rows: mat4x4<f32>, column: vec4<f32>) -> mat4x4<f32> {
    return sums + mat4x4(rows[0] * column, rows[1] * column, rows[2] * column, rows[3] * column);
}

fn in_units(sums: vec4<f32>, row_unit: u32, column_unit: u32) -> f32 {
    let total = add(add(sums.x, sums.y), add(sums.z, sums.w));
    return mul(total, mul(bitcast<f32>(row_unit), bitcast<f32>(column_unit)));
}

// Each invocation sums four rows by two columns, both 16 apart.
@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    let top = group.x / (PANEL / TILE_COLUMNS) * TILE_ROWS;
    let left = group.x % (PANEL / TILE_COLUMNS) * TILE_COLUMNS;
    let row = lane / 16u;
    let column = lane % 16u;

    var owed: mat4x2<f32>;
    for (var panel = 0u; panel < params.earlier_panels; panel++) {
        let errors_at = (panel * row_count() + top) * STRIP_VECTORS;
        let carry_at = (ROW_INPUTS_AT + 2u * row_count()) / 4u + (panel * PANEL + left) * STRIP_VECTORS;
        var first = mat4x4<f32>();
        var second = mat4x4<f32>();
        for (var step = params.zero; step < PANEL / 8u; step += STEP_VECTORS) {
            let line = lane / STEP_VECTORS;
            let part = lane % STEP_VECTORS;
            store_eight(line, part, source[errors_at + line * STRIP_VECTORS + step + part]);
            if line < TILE_COLUMNS {
                store_eight(TILE_ROWS + line, part, side_inputs[carry_at + line * STRIP_VECTORS + step + part]);
            }
            workgroupBarrier();
            for (var k = 0u; k < 2u * STEP_VECTORS; k++) {
                let a = row * LINE + k;
                let b = (TILE_ROWS + column) * LINE + k;
                let rows = mat4x4(lines[a], lines[a + 16u * LINE], lines[a + 32u * LINE], lines[a + 48u * LINE]);
                first = add_products(first, rows, lines[b]);
                second = add_products(second, rows, lines[b + 16u * LINE]);
            }
            workgroupBarrier();
        }

        // From here on sums are rounded, so they are taken in the CPU's order: panel by panel.
        let first_unit = side_inputs[carry_at + (column + 1u) * STRIP_VECTORS - 1u].x;
        let second_unit = side_inputs[carry_at + (column + 17u) * STRIP_VECTORS - 1u].x;
        for (var r = 0u; r < 4u; r++) {
            let row_unit = source[errors_at + (row + 16u * r + 1u) * STRIP_VECTORS - 1u].x;
            owed[r] = vec2(
                add(owed[r].x, in_units(first[r], row_unit, first_unit)),
                add(owed[r].y, in_units(second[r], row_unit, second_unit)),
            );
        }
    }

    for (var r = 0u; r < 4u; r++) {
        let at = owed_at(top + row + 16u * r) + left + column;
        encoded[at] = bitcast<u32>(owed[r].x);
        encoded[at + 16u] = bitcast<u32>(owed[r].y);
    }
}
