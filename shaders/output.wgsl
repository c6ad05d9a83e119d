// What a kernel writes: the workgroup's blocks, and a report of those that the CPU has to redo.

const WORKGROUP_WORDS = WORKGROUP_BLOCKS * BLOCK_BYTES / 4u;

// The blocks end to end, and a spare word. Invocations share words, so they OR their fields in.
var<workgroup> packed: array<atomic<u32>, WORKGROUP_WORDS + 1u>;
var<workgroup> redo: array<atomic<u32>, 8>;

var<private> group_index: u32;
// This invocation's place in the workgroup.
var<private> lane: u32;
// The block of the workgroup that `put` writes to, and that `need` marks.
var<private> own_block: u32;

// Reports any `need` that failed for the current block, and switches to `block`.
fn work_for(block: u32) {
    if inexact {
        atomicOr(&redo[own_block / 32u], 1u << (own_block % 32u));
    }
    inexact = false;
    own_block = block;
}

// ORs `field` in at bit `shift` of `byte` of the block. Where blocks are whole words, it must not
// cross into the next word.
fn put(byte: u32, shift: u32, field: u32) {
    if BLOCK_BYTES % 4u == 0u {
        atomicOr(&packed[own_block * (BLOCK_BYTES / 4u) + byte / 4u], field << (byte % 4u * 8u + shift));
    } else {
        put_across(byte, shift, field);
    }
}

// Like `put`, for a field that may straddle two words.
fn put_across(byte: u32, shift: u32, field: u32) {
    let bit = 8u * (own_block * BLOCK_BYTES + byte) + shift;
    atomicOr(&packed[bit / 32u], field << (bit % 32u));
    atomicOr(&packed[bit / 32u + 1u], (field >> 1u) >> (31u - bit % 32u));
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

// Copies the blocks out, with neighbouring invocations on neighbouring words, and then reports.
fn finish() {
    work_for(own_block);
    workgroupBarrier();
    for (var first = 0u; first < WORKGROUP_WORDS; first += WORKGROUP_SIZE) {
        if first + lane < WORKGROUP_WORDS {
            encoded[group_index * WORKGROUP_WORDS + first + lane] = atomicLoad(&packed[first + lane]);
        }
    }
    if lane < 8u {
        reports[group_index].redo[lane] = atomicLoad(&redo[lane]);
    }
    // wgpu ignores the status of a command buffer on Metal, so there the serial number is the only
    // sign that a workgroup ran to its end. It has to follow every store of every invocation.
    storageBarrier();
    if lane == 0u {
        reports[group_index].serial = params.serial;
    }
}
