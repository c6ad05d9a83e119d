//! Any stack of views, read in any tile, gives what index arithmetic gives.

use half::{bf16, f16};

use super::{Matrix, Tile};
use crate::format::Format;
use crate::io::Span;

type FloatRows = Vec<Vec<f32>>;

fn round(format: Format, value: f32) -> f32 {
    match format {
        Format::F16 => f16::from_f32(value).into(),
        Format::BF16 => bf16::from_f32(value).into(),
        _ => value,
    }
}

fn rows_from(rows: usize, columns: usize, mut value: impl FnMut(usize, usize) -> f32) -> FloatRows {
    (0..rows).map(|row| (0..columns).map(|column| value(row, column)).collect()).collect()
}

fn add_view(random: &mut fastrand::Rng, matrix: Matrix, values: &FloatRows) -> (Matrix, FloatRows) {
    let rows = matrix.rows;
    let columns = matrix.columns;
    match random.u8(..10) {
        0 => (matrix.transposed(), rows_from(columns, rows, |row, column| values[column][row])),
        1 => {
            let to = random.choice([Format::F32, Format::F16, Format::BF16]).unwrap();
            (
                matrix.cast(to),
                rows_from(rows, columns, |row, column| round(to, values[row][column])),
            )
        }
        2 => {
            let order: Vec<_> = (0..random.usize(1..80)).map(|_| random.usize(..rows)).collect();
            let reordered = order.iter().map(|&row| values[row].clone()).collect();
            (matrix.reordered(order.into()), reordered)
        }
        3 => {
            let order: Vec<_> = (0..random.usize(1..80)).map(|_| random.usize(..columns)).collect();
            let reordered = rows_from(rows, order.len(), |row, column| values[row][order[column]]);
            (matrix.with_columns(order.into()), reordered)
        }
        4 => {
            let reversed = matrix.clone().reordered((0..rows).rev().collect());
            (
                Matrix::stacked(vec![matrix, reversed]),
                values.iter().chain(values.iter().rev()).cloned().collect(),
            )
        }
        5 => {
            let format = matrix.format;
            let ones = Format::F32.to_bytes(&vec![1.0; rows]);
            let left = Matrix::stored(Span::owned(ones), Format::F32, rows, 1);
            let right = matrix.slice(0..1);
            let sum = |row: usize, column: usize| {
                round(format, values[row][column] + 0.5 * values[0][column])
            };
            (matrix.plus_product(left, right, 0.5), rows_from(rows, columns, sum))
        }
        6 => {
            let len = random
                .choice(Vec::from_iter((1..=columns).filter(|it| columns.is_multiple_of(*it))));
            let len = len.unwrap();
            let cut = values.concat().chunks(len).map(Vec::from).collect();
            (matrix.with_row_len(len).unwrap(), cut)
        }
        7 => {
            // The first row takes the place of any, or is added at the end.
            let index = random.usize(..=rows);
            let mut replaced = values.clone();
            replaced.resize(rows.max(index + 1), Vec::new());
            replaced[index] = values[0].clone();
            (matrix.clone().with_rows_replaced(&[index], matrix.slice(0..1)).unwrap(), replaced)
        }
        8 if values.iter().all(|row| row.iter().any(|value| value.abs() > 0.01)) => {
            let wanted = Vec::from_iter((0..rows).map(|_| 0.5 + random.f32()));
            let norm =
                |row: &Vec<f32>| row.iter().map(|&it| f64::from(it).powi(2)).sum::<f64>().sqrt();
            let norms = Vec::from_iter(values.iter().map(norm));
            let scaled =
                |row: usize, column: usize| values[row][column] * (wanted[row] / norms[row] as f32);
            let bytes = Span::owned(Format::F32.to_bytes(&wanted));
            (
                matrix.with_row_norms(Matrix::stored(bytes, Format::F32, 1, rows)),
                rows_from(rows, columns, scaled),
            )
        }
        _ => {
            let first = random.usize(..rows);
            (matrix.slice(first..rows), values[first..].into())
        }
    }
}

#[test]
fn a_tile_of_any_stack_of_views_has_the_values_of_its_definition() {
    let mut random = fastrand::Rng::with_seed(0);
    for _ in 0..400 {
        let format = random.choice([Format::F32, Format::F16, Format::BF16]).unwrap();
        let rows = random.usize(1..80);
        let columns = random.usize(1..80);
        let mut values = rows_from(rows, columns, |_, _| round(format, random.f32() - 0.5));
        let bytes = Span::owned(format.to_bytes(&values.concat()));
        let mut matrix = Matrix::stored(bytes, format, rows, columns);
        for _ in 0..random.u8(..5) {
            (matrix, values) = add_view(&mut random, matrix, &values);
        }

        let [rows, columns] = [matrix.rows, matrix.columns].map(|len| {
            let start = random.usize(..len);
            start..random.usize(start + 1..=len)
        });
        let expected: Vec<_> =
            values[rows.clone()].iter().flat_map(|row| &row[columns.clone()]).copied().collect();
        assert_eq!(matrix.read(&Tile { rows, columns }).unwrap(), expected);
    }
}
