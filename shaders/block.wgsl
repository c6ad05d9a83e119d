// What a kernel reads and what it writes: one block for each invocation.
//
// The host puts constants before this file that describe the format: BLOCK_LEN, SUB_BLOCK_LEN,
// BLOCK_BYTES, a flag such as FORMAT_Q4_K for each format, and WEIGHTED if there is an imatrix.

const SUB_BLOCKS = BLOCK_LEN / SUB_BLOCK_LEN;
const BLOCK_WORDS = (BLOCK_BYTES + 3u) / 4u;
const TABLE_LEN = select(GRID_LEN, BLOCK_LEN * BLOCK_LEN, FEEDBACK);

// Each block starts on a word here, so that no two invocations write the same one.
var<workgroup> packed: array<u32, WORKGROUP_BLOCKS * BLOCK_WORDS>;
var<workgroup> redo: array<atomic<u32>, 2>;

var<private> block_index: u32;
var<private> first_word: u32;

// The f32 bits of value `i` of the block.
fn load_bits(i: u32) -> u32 {
    let index = block_index * BLOCK_LEN + i;
    if params.source_format == SOURCE_F32 {
        return source[index];
    }
    let half = source[index / 2u] >> (index % 2u * 16u);
    return select(half << 16u, widen_half(half), params.source_format == SOURCE_F16);
}

// Whether these are the bits of zero, or of a magnitude from 2^low to just under 2^high.
fn is_within(bits: u32, low: i32, high: i32) -> bool {
    let magnitude = bits & ~SIGN;
    let power = i32(magnitude >> 23u) - 127;
    return magnitude == 0u || (power >= low && power < high);
}

// Within these two ranges, no term of a search's sums is subnormal: the smallest are a value
// cubed, and an importance times two values.
fn load(i: u32) -> f32 {
    let bits = load_bits(i);
    need(is_within(bits, -40, 16));
    return bitcast<f32>(bits);
}

fn importance(i: u32) -> f32 {
    let value = side_inputs[TABLE_LEN + block_index % params.blocks_per_row * BLOCK_LEN + i];
    need(is_within(bitcast<u32>(value), -36, 30));
    return value;
}

// What is known of the whole row, or of this span of it: its mean square, or its scale and its zero
// point.
fn row_input(index: u32) -> f32 {
    let first = TABLE_LEN + select(0u, params.blocks_per_row * BLOCK_LEN, WEIGHTED);
    let spans = (params.blocks_per_row - 1u) / SPAN_BLOCKS + 1u;
    let span = block_index / params.blocks_per_row * spans + block_index % params.blocks_per_row / SPAN_BLOCKS;
    let value = side_inputs[first + span * ROW_INPUTS + index];
    need(is_within(bitcast<u32>(value), -90, 32));
    return value;
}

fn load_sub_block(j: u32) -> SubBlock {
    var x: SubBlock;
    for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
        x[i] = load(j * SUB_BLOCK_LEN + i);
    }
    return x;
}

// Whether there is an imatrix over sub-block `j` that is not all zero.
fn has_importance(j: u32) -> bool {
    var found = false;
    for (var i = 0u; WEIGHTED && i < SUB_BLOCK_LEN; i++) {
        found |= !is_zero(importance(j * SUB_BLOCK_LEN + i));
    }
    return found;
}

fn is_weighted() -> bool {
    var found = false;
    for (var j = 0u; WEIGHTED && j < SUB_BLOCKS && !found; j++) {
        found = has_importance(j);
    }
    return found;
}

// Sets the bits of `field`, from bit `shift` of a byte on. They must not cross into the next word.
fn put(byte: u32, shift: u32, field: u32) {
    packed[first_word + byte / 4u] |= field << (byte % 4u * 8u + shift);
}

fn checked_half(value: f32) -> u32 {
    let half = to_half(value);
    need((half & 0x7fffu) != 0x7c00u);
    return half;
}

// Stores `value` as an f16, and returns what a decoder will read back.
fn put_half(byte: u32, value: f32) -> f32 {
    let half = checked_half(value);
    put(byte, 0u, half);
    return bitcast<f32>(widen_half(half));
}

// Byte `index` of the workgroup's blocks, counted without the padding between them.
fn packed_byte(index: u32) -> u32 {
    let byte = index % BLOCK_BYTES;
    return extractBits(packed[index / BLOCK_BYTES * BLOCK_WORDS + byte / 4u], byte % 4u * 8u, 8u);
}

@compute @workgroup_size(WORKGROUP_BLOCKS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    block_index = group.x * WORKGROUP_BLOCKS + lane;
    first_word = lane * BLOCK_WORDS;
    if block_index < params.block_count {
        encode_block();
        atomicOr(&redo[lane / 32u], u32(inexact) << (lane % 32u));
    }
    workgroupBarrier();

    let group_words = WORKGROUP_BLOCKS * BLOCK_BYTES / 4u;
    for (var word = lane; word < group_words; word += WORKGROUP_BLOCKS) {
        let byte = 4u * word;
        encoded[group.x * group_words + word] = packed_byte(byte) | (packed_byte(byte + 1u) << 8u)
            | (packed_byte(byte + 2u) << 16u) | (packed_byte(byte + 3u) << 24u);
    }
    if lane == 0u {
        reports[group.x] = Report(params.serial, array(atomicLoad(&redo[0]), atomicLoad(&redo[1])));
    }
}
