//! Picking and adding up by index.

use hotloop::{DType, Execution, Result, Step, Tensor};

use crate::support::check::{assert_same_bits, assert_values, both_ways, with_all_passes, with_slope};
use crate::support::reference::{Array, Numbers};
use crate::support::{assert_fails, is_brief};

impl Array {
    pub fn gather_rows(&self, indices: &Array) -> Result<Array> {
        Ok(Array::from_fn(&[indices.shape(), &self.shape()[1..]].concat(), |index| {
            let (own, rest) = index.split_at(indices.rank());
            self.at(&[&[indices.at(own) as usize], rest].concat())
        }))
    }

    pub fn gather(&self, axis: usize, indices: &Array) -> Result<Array> {
        Ok(Array::from_fn(indices.shape(), |index| {
            self.at(&[&index[..axis], &[indices.at(index) as usize], &index[axis + 1..]].concat())
        }))
    }

    fn scatter_add(&self, axis: usize, indices: &Array, values: &Array) -> Result<Array> {
        let places = Array::new(self.shape(), (0..self.len()).map(|place| place as f64).collect())
            .gather(axis, indices)?;
        let mut sums = self.clone();
        places
            .values
            .iter()
            .zip(&values.values)
            .for_each(|(&place, value)| sums.values[place as usize] += value);
        Ok(sums)
    }

    fn scatter(&self, axis: usize, indices: &Array, values: &Array) -> Result<Array> {
        let sums = |values: &Array| self.mul(0.0)?.scatter_add(axis, indices, values);
        let counts = sums(&values.each(|_| 1.0)?)?;
        counts.select(sums(values)?.div(&counts)?, self)
    }

    fn scatter_max(&self, axis: usize, indices: &Array, values: &Array) -> Result<Array> {
        let places = Array::new(self.shape(), (0..self.len()).map(|place| place as f64).collect());
        let mut largest = self.clone();
        for (&place, &value) in places.gather(axis, indices)?.values.iter().zip(&values.values) {
            largest.values[place as usize] = largest.values[place as usize].max(value);
        }
        Ok(largest)
    }

    fn scatter_add_rows(&self, indices: &Array, rows: usize) -> Result<Array> {
        let named =
            |row: usize| indices.values.iter().enumerate().filter(move |(_, index)| **index == row as f64);
        self.along(0, rows, |row, at| named(row).map(|(position, _)| at(position)).sum())
    }
}

check_op!(gather_rows, [[5, 8], [7], [300, 2, 3], [4, 0]], |x| x
    .gather_rows(&x.integers(&[3, 4], x.size(0)?)?));
check_op!(scatter_into_many_rows, [[70, 264], [3, 5]], |x| x
    .scatter_add_rows(&x.integers(&x.shape()[..1], 150)?, 201));
check_op!(scatter_add_rows, [[9, 8], [5000, 3], [1, 4], [0, 4]], |x| x
    .scatter_add_rows(&x.integers(&x.shape()[..1], 6)?, 7));
check_op!(scatter_to_many_rows, [[300, 4]], |x| x.scatter_add_rows(&x.integers(&[300], 100)?, 100));

check_op!(gather, [[3, 5, 4]], |x| x.gather(1, &x.integers(&[2, 7, 4], 5)?));
check_op!(scatter_add, [([3, 5], [3, 4])], |x, values| x.scatter_add(1, &x.integers(&[3, 4], 5)?, values));
check_op!(scatter, [([5, 4], [3, 4])], |x, values| x.scatter(0, &x.integers(&[3, 4], 5)?, values));
check_op!(scatter_max, [([5, 4], [9, 4])], |x, values| x.scatter_max(0, &x.integers(&[9, 4], 5)?, values));

/// The rows of each table, of which the last needs three passes of the sort; and their widths.
const TABLES: [[usize; 2]; 5] = [[1, 8], [3, 16], [256, 8], [5000, 24], [70_000, 8]];

/// For `[count, tables]` ids: all tables' rows side by side, and the tables' gradients for these slopes.
fn many_tables([ids, slopes]: [&Tensor; 2]) -> Result<Vec<Tensor>> {
    let table = |column: usize| {
        let shape @ [rows, width] = TABLES[column % TABLES.len()];
        Tensor::arange(rows * width, DType::F32)?.reshape(shape)?.tracked()
    };
    let tables = (0..ids.size(1)?).map(table).collect::<Result<Vec<_>>>()?;
    let found = tables.iter().enumerate().map(|(column, table)| table.gather_rows(&ids.index(1, column)?));
    let joined = Tensor::concat(&found.collect::<Result<Vec<_>>>()?, 1)?;
    let gradients = joined.mul(slopes)?.sum()?.backward()?;
    tables.iter().map(|table| gradients.of(table).cloned()).chain([Ok(joined)]).collect()
}

on_each_device! {
    fn many_tables_and_much_repeated_indices_have_exact_gradients(_) {
        // One run; more tables than a launch takes; the most keys of one block; and several blocks and levels.
        for (count, tables) in [(31, 5), (100, 35), (8192, 5), (if is_brief() { 8200 } else { 70_001 }, 5)] {
            let (mut numbers, sizes) = (Numbers(count as u64), || TABLES.iter().cycle().take(tables));
            // Half of the ids are among a table's last three.
            let mut draw = |rows: usize| rows - 1 - [numbers.below(rows), numbers.below(rows.min(3))][numbers.below(2)];
            let ids = Array::from_fn(&[count, tables], |at| draw(TABLES[at[1] % TABLES.len()][0]) as f64);
            let total = sizes().map(|[_, width]| width).sum();
            let slopes = Array::from_fn(&[count, total], |_| numbers.below(9) as f64 - 4.0);
            let inputs = [ids.tensor(DType::I64)?, slopes.tensor(DType::F32)?];

            let mut step = with_all_passes(Step::new(many_tables));
            let (listing, found) = (step.listing(inputs.each_ref())?, step.run(inputs.each_ref())?);
            for name in ["= gather(", "= sort_indices(", "= scatter_add("] {
                assert_eq!(listing.matches(name).count(), 1, "{listing}");
            }
            assert_same_bits(&found, &step.execution(Execution::Eager).run(inputs.each_ref())?, "eagerly");
            let (joined, mut start) = (Array::of(&found[tables])?, 0);
            for (table, &[rows, width]) in sizes().enumerate() {
                let mut sums = vec![0.0; rows * width];
                for (row, column) in (0..count).flat_map(|row| (0..width).map(move |column| (row, column))) {
                    let (place, at) = (ids.values[row * tables + table] as usize * width + column, row * total + start + column);
                    assert_eq!(joined.values[at], place as f64);
                    sums[place] += slopes.values[at];
                }
                assert!(Array::of(&found[table])?.values == sums, "table {table} of {count} ids");
                start += width;
            }
        }
    }

    fn an_index_out_of_range_in_one_of_many_tables_is_named(_) {
        let ids = Tensor::from_slice(&[0i64, 2, 255, 0, 1, 256], [2, 3])?;
        let found = with_all_passes(Step::new(many_tables)).run([&ids, &Tensor::ones([2, 32], DType::F32)?]);
        assert_fails(found.and_then(|all| all[0].to_bytes()), &["gather: index 256 at position 1 is outside 0..256", "gather.rs"]);
    }

    fn equal_maxima_share_the_gradient_and_nan_wins(_) {
        let (base, indices) = (Tensor::from_slice(&[2.0f32, -9.0, -1.0, 7.0], [4])?, Tensor::from_slice(&[0i64, 0, 1, 1, 2], [5])?);
        let values = Tensor::from_slice(&[2.0f32, 2.0, -3.0, -2.0, -4.0], [5])?;
        for [largest, gradient] in both_ways([&values], |[values]| with_slope(values, |own| base.scatter_max(0, &indices, own)))? {
            assert_values(&largest, &[2.0, -2.0, -1.0, 7.0]);
            assert_values(&gradient, &[1.0 / 3.0, 1.0 / 3.0, 0.0, 1.0, 0.0]);
        }
        let spoiled = Tensor::from_slice(&[-f32::NAN, 5.0, f32::NEG_INFINITY, -10.0, 0.0], [5])?;
        let largest = base.scatter_max(0, &indices, &spoiled)?.to_vec::<f32>()?;
        assert!(largest[0].is_nan() && largest[1..] == [-9.0, 0.0, 7.0], "{largest:?}");
        assert_fails(base.scatter_max(0, &indices.add(2)?, &values), &["index 4 at position 4 is outside 0..4"]);
    }

    fn an_index_out_of_range_is_named(_) {
        let (table, indices) = (Tensor::ones([3, 2], DType::F32)?, Tensor::from_slice(&[0i32, 3, 1], [3])?);
        assert_fails(table.gather_rows(&indices), &["gather: index 3 at position 1 is outside 0..3"]);
        assert_fails(table.scatter_add_rows(&Tensor::from_slice(&[0i64, -3, 1], [3])?, 3), &["index -3 at position 1"]);
        assert_fails(table.gather(1, &Tensor::from_slice(&[1i64, 2], [2, 1])?), &["index 2 at position 1 is outside 0..2"]);
        assert_fails(table.gather(1, &Tensor::zeros([4, 1], DType::I64)?), &["indices of shape [4, 1] do not fit"]);
        let bytes = Tensor::from_slice(&[1u8, 2, 3, 4, 5, 6], [2, 3])?;
        assert_eq!(bytes.gather_rows(&Tensor::from_slice(&[1u16, 0], [2])?)?.to_vec::<u8>()?, [4, 5, 6, 1, 2, 3]);
    }
}
