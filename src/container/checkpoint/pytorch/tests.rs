//! Files that PyTorch would not write. `tests/convert/test_pytorch.py` has those that it does.

use std::sync::Arc;

use super::{fetch_header, read};
use crate::container::checkpoint::safetensors::Tensor;
use crate::io::Source;
use crate::tensor::Tile;

/// The one storage of each file has this many floats, each of which is its own index.
const ELEMENTS: i64 = 240;

fn storage() -> Vec<u8> {
    (0..ELEMENTS).flat_map(|index| (index as f32).to_le_bytes()).collect()
}

fn text(text: &str) -> Vec<u8> {
    [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat()
}

fn int(value: i64) -> Vec<u8> {
    [b"\x8a\x08", &value.to_le_bytes()[..]].concat()
}

fn tuple(items: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    [b"(".to_vec(), Vec::from_iter(items).concat(), b"t".to_vec()].concat()
}

fn tensor(offset: i64, shape: &[i64], strides: &[i64]) -> Vec<u8> {
    let class = b"ctorch\nFloatStorage\n".to_vec();
    let id = tuple([text("storage"), class, text("0"), text("cpu"), int(ELEMENTS)]);
    let arguments = tuple([
        [id, b"Q".to_vec()].concat(),
        int(offset),
        tuple(shape.iter().copied().map(int)),
        tuple(strides.iter().copied().map(int)),
        b"\x89".to_vec(),
        b"ccollections\nOrderedDict\n)R".to_vec(),
    ]);
    [&b"ctorch._utils\n_rebuild_tensor_v2\n"[..], &arguments, b"R"].concat()
}

fn pickled(object: &[u8]) -> Vec<u8> {
    [b"\x80\x02", object, b"."].concat()
}

/// The tensors are called by their indices.
fn state_dict(tensors: &[Vec<u8>]) -> Vec<u8> {
    let item = |(index, tensor): (usize, &Vec<u8>)| [text(&index.to_string()), tensor.clone()];
    let items: Vec<_> = tensors.iter().enumerate().flat_map(item).collect();
    pickled(&[&b"}q\x00("[..], &items.concat(), b"u"].concat())
}

fn legacy(state_dict: &[u8]) -> Vec<u8> {
    [
        pickled(b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"),
        pickled(&int(1001)),
        pickled(b"}"),
        state_dict.to_vec(),
        pickled(&[&b"]"[..], &text("0"), b"a"].concat()),
        ELEMENTS.to_le_bytes().to_vec(),
        storage(),
    ]
    .concat()
}

/// An archive in the form that one of over 4 GiB has: every size and offset is in a ZIP64 field.
fn zip64(state_dict: &[u8]) -> Vec<u8> {
    let wide = |value: usize| (value as u64).to_le_bytes();
    let mut file = Vec::new();
    let mut directory = Vec::new();
    for (name, data) in [("a/data.pkl", state_dict), ("a/data/0", &storage())] {
        let name_len = (name.len() as u16).to_le_bytes();
        let fixed = [&b"PK\x01\x02"[..], &[0; 16], &[0xff; 8], &name_len, &[28, 0], &[0; 10]];
        directory.extend([&fixed.concat(), &[0xff; 4][..], name.as_bytes()].concat());
        directory.extend([1, 0, 24, 0]);
        directory.extend([data.len(), data.len(), file.len()].map(wide).concat());
        file.extend(
            [&b"PK\x03\x04"[..], &[0; 22], &name_len, &[0, 0], name.as_bytes(), data].concat(),
        );
    }
    let place = [directory.len(), file.len()].map(wide).concat();
    file.extend(directory);
    let locator = [&b"PK\x06\x07"[..], &[0; 4], &wide(file.len()), &[0; 4]].concat();
    file.extend([&b"PK\x06\x06"[..], &[0; 36], &place, &locator].concat());
    file.extend([&b"PK\x05\x06"[..], &[0xff; 16], &[0, 0]].concat());
    file
}

fn open(bytes: Vec<u8>) -> Result<Vec<Tensor>, String> {
    let file = Arc::new(Source::owned("file".as_ref(), bytes));
    read(&file, 0).map_err(|fault| fault.in_file(file.path()).to_string())
}

#[track_caller]
fn assert_refused(state_dict: &[u8], cause: &str) {
    for file in [legacy(state_dict), zip64(state_dict)] {
        let message = open(file).err().expect("it is refused");
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn each_element_is_at_its_offset_plus_its_indices_times_the_strides() {
    let mut random = fastrand::Rng::with_seed(0);
    for round in 0..500 {
        let rank = random.usize(..5);
        let shape: Vec<_> = (0..rank).map(|_| random.i64(1..5)).collect();
        let strides: Vec<_> =
            (0..rank).map(|_| [0, 1, 1, 2, 3, 4, 12][random.usize(..7)]).collect();
        let offset = random.i64(0..90);
        let mut expected = vec![offset];
        for (&len, stride) in shape.iter().zip(&strides) {
            let along = |&start: &i64| (0..len).map(move |index| start + index * stride);
            expected = expected.iter().flat_map(along).collect();
        }

        let pack = [legacy, zip64][round % 2];
        let tensors = open(pack(&state_dict(&[tensor(offset, &shape, &strides)]))).unwrap();
        let matrix = tensors[0].matrix().unwrap();
        let rows = random.usize(..matrix.rows)..matrix.rows;
        let columns = random.usize(..matrix.columns)..matrix.columns;
        let lines = expected.chunks(matrix.columns).skip(rows.start);
        let expected = lines.flat_map(|line| &line[columns.clone()]).map(|&index| index as f32);
        let expected: Vec<_> = expected.collect();
        assert_eq!(
            matrix.read(&Tile { rows, columns }).unwrap(),
            expected,
            "{shape:?} {strides:?}"
        );
    }
}

#[test]
fn a_tensor_must_end_inside_its_storage() {
    assert!(open(zip64(&state_dict(&[tensor(0, &[24, 10], &[10, 1])]))).is_ok());
    for outside in [
        tensor(1, &[24, 10], &[10, 1]),
        tensor(0, &[24, 10], &[11, 1]),
        tensor(ELEMENTS, &[], &[]),
        tensor(0, &[5], &[1 << 62]),
        tensor(0, &[1 << 40, 1 << 40], &[0, 0]),
    ] {
        assert_refused(&state_dict(&[outside]), "tensor '0' does not fit its storage");
    }
    assert_refused(&state_dict(&[tensor(9, &[2], &[-1])]), "a tensor is malformed");
}

#[test]
fn a_tiny_file_cannot_describe_a_huge_model() {
    assert_refused(&state_dict(&[tensor(0, &[1 << 20, 1 << 20], &[0, 0])]), "16 times as large");
    let repeated = tensor(0, &[8, ELEMENTS], &[0, 1]);
    assert!(open(legacy(&state_dict(std::slice::from_ref(&repeated)))).is_ok());
    assert_refused(&state_dict(&vec![repeated; 10]), "16 times as large");
}

#[test]
fn nesting_and_cycles_are_harmless_and_opcodes_are_counted() {
    // Each has a tensor, since a legacy file is refused sooner if nothing uses its storage.
    let scalar = tensor(0, &[], &[]);
    assert_refused(&pickled(&[&scalar[..], &[0x85; 100_000]].concat()), "no state_dict");
    let holds_itself =
        [&b"}q\x00("[..], &text("scalar"), &scalar, &text("self"), b"h\x00u"].concat();
    assert_refused(&pickled(&holds_itself), "'self' is not a tensor");
    assert_refused(&pickled(&vec![b'('; 4_000_000]), "limit of 4000000 opcodes");
}

#[test]
fn python_2_gave_an_ordered_dict_its_items_as_an_argument() {
    let pair = [&b"](U\x06weight"[..], &tensor(7, &[2], &[1]), b"e"].concat();
    let call = [&b"ccollections\nOrderedDict\n]"[..], &pair, b"a\x85R"].concat();
    let tensors = open(legacy(&pickled(&call))).unwrap();
    assert_eq!(tensors[0].name, "weight");
    assert_eq!(tensors[0].matrix().unwrap().read_all("").unwrap(), [7.0, 8.0]);
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused() {
    let state_dict = state_dict(&[tensor(0, &[4], &[1])]);
    for file in [legacy(&state_dict), zip64(&state_dict)] {
        assert!(open(file.clone()).is_ok());
        for len in 0..file.len() {
            let message = open(file[..len].into()).err().expect("it is refused");
            assert!(len < 4 || message.contains("truncated"), "{len}: {message}");
        }
    }
}

#[test]
fn a_mutated_file_is_refused_or_can_be_read_to_its_end() {
    const EDGES: [u8; 6] = [0, 1, 0x7f, 0x80, 0xfe, 0xff];
    let state_dict = state_dict(&[
        tensor(0, &[4, 6], &[6, 1]),
        tensor(3, &[4, 6], &[1, 4]),
        tensor(5, &[2, 3, 4], &[1, 0, 9]),
        tensor(2, &[5], &[3]),
    ]);
    let seeds = [legacy(&state_dict), zip64(&state_dict)];
    let mut random = fastrand::Rng::with_seed(0);
    let mut read_files = 0;
    const ROUNDS: usize = 20_000;
    for round in 0..ROUNDS {
        let mut file = seeds[round % 2].clone();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..file.len());
            match random.u8(..8) {
                0 => _ = file.remove(at),
                1 => file.insert(at, file[random.usize(..file.len())]),
                2..5 => file[at] = EDGES[random.usize(..EDGES.len())],
                _ => file[at] ^= 1 << random.u8(..8),
            }
        }
        let is_inside = |range| file.get::<std::ops::Range<usize>>(range).map(drop).ok_or(());
        assert!(fetch_header(&file, is_inside).is_ok());
        let Ok(tensors) = open(file) else { continue };
        read_files += 1;
        for tensor in tensors {
            let matrix = tensor.matrix().unwrap();
            assert_eq!(matrix.weights(), tensor.shape.iter().product::<usize>());
            // A mutated value may be NaN, which is an error but no panic.
            let _ = matrix.read_all(&tensor.name);
        }
    }
    assert!((ROUNDS / 20..ROUNDS / 2).contains(&read_files), "{read_files}");
}
