//! Samples from any reader on their way to a [`Split`]. The rules here look at values, never at the format, so
//! the same samples give the same numbers from every kind of file. The stored type decides only whether they stay integers.

use super::array::{Array, Family};
use super::classes::Classes;
use super::message::{bad, refuse};
use crate::data::{Dataset, Split, i64_row, reserve, with_room};
use crate::{DType, Device, Result, Tensor};

/// The fewest values of a flat sample that can be an image: 8 x 8.
const SMALLEST_IMAGE: usize = 64;
/// The most bytes that an array may have for each of its words, padding included.
const WIDEST_WORDS: usize = 1 << 20;

/// Input values, in the first of u8, f32 and i64 that holds them all.
pub struct Values {
    bytes: Vec<u8>,
    dtype: DType,
    /// Whether they come from an array of integers.
    are_integers: bool,
}

impl Values {
    /// None yet, for those of an array of this `family`.
    pub fn new(family: Family) -> Values {
        let are_integers = matches!(family, Family::Signed | Family::Unsigned);
        Values { bytes: Vec::new(), dtype: DType::U8, are_integers }
    }

    #[inline]
    pub fn push(&mut self, value: f32) -> Result<()> {
        if self.dtype == DType::U8 && f32::from(value as u8) != value {
            self.widen(DType::F32, |[byte]| f32::from(byte).to_le_bytes())?;
        }
        if self.dtype == DType::U8 { self.append([value as u8]) } else { self.append(value.to_le_bytes()) }
    }

    #[inline]
    fn push_integer(&mut self, value: i64) -> Result<()> {
        match self.dtype {
            DType::I64 => {}
            _ if value.unsigned_abs() <= 1 << f32::MANTISSA_DIGITS => return self.push(value as f32),
            DType::U8 => self.widen(DType::I64, |[byte]| i64::from(byte).to_le_bytes())?,
            _ => self.widen(DType::I64, |float| (f32::from_le_bytes(float) as i64).to_le_bytes())?,
        }
        self.append(value.to_le_bytes())
    }

    #[inline]
    fn append<const N: usize>(&mut self, value: [u8; N]) -> Result<()> {
        if self.bytes.capacity() - self.bytes.len() < N {
            reserve(&mut self.bytes, N)?;
        }
        self.bytes.extend_from_slice(&value);
        Ok(())
    }

    #[cold]
    fn widen<const N: usize, const M: usize>(
        &mut self,
        dtype: DType,
        convert: fn([u8; N]) -> [u8; M],
    ) -> Result<()> {
        let mut wide = with_room(self.bytes.len() / N * M)?;
        wide.extend(self.bytes.as_chunks().0.iter().copied().flat_map(convert));
        (self.bytes, self.dtype) = (wide, dtype);
        Ok(())
    }

    /// Appends the value at `position` of `array`, which must fit an i64 or be finite as an f32.
    #[inline]
    fn push_from(&mut self, array: &Array, position: usize, value: &[u8]) -> Result<()> {
        if self.are_integers {
            let too_large = |_| bad(array.place(position), "the value is too large for an i64");
            return self.push_integer(array.stored.integer(value).try_into().map_err(too_large)?);
        }
        match array.stored.number(value) {
            number if (number as f32).is_finite() => self.push(number as f32),
            number => refuse!(array.place(position), "expected a finite f32, found {number:?}"),
        }
    }
}

/// The training part or the test part.
pub struct Portion {
    pub values: Values,
    pub sample_shape: Vec<usize>,
    /// What [`Classes`] returned for each sample.
    pub labels: Vec<u32>,
}

pub struct Samples {
    name: String,
    pub classes: Classes,
    /// The headings of a table's inputs.
    pub columns: Vec<String>,
    /// The training part, and then maybe the test part.
    pub portions: Vec<Portion>,
}

impl Samples {
    pub fn new(name: &str) -> Samples {
        Samples { name: name.into(), classes: Classes::default(), columns: Vec::new(), portions: Vec::new() }
    }

    /// Adds a part whose labels are `[n]`, `[n, 1]`, or one-hot rows.
    pub fn add_arrays(&mut self, inputs: &Array, labels: &Array) -> Result<()> {
        check_inputs(inputs)?;
        let width = match labels.shape[..] {
            [len] | [len, 1] if len == inputs.shape[0] => 1,
            [len, width] if width > 1 && len == inputs.shape[0] && !labels.stored.is_word() => width,
            _ => {
                let (shape, name) = (&inputs.shape, inputs.name);
                refuse!(labels.name, "expected one label for each of {shape:?} in {name}, found {labels}");
            }
        };
        let rows = labels.bytes.chunks_exact(width * labels.stored.size).enumerate();
        let mut classes = with_room(rows.len())?;
        for (row, bytes) in rows {
            classes.push(self.label(labels, row * width, bytes)?);
        }

        let mut values = Values::new(inputs.stored.family);
        reserve(&mut values.bytes, inputs.values().len())?;
        if (inputs.stored.family, inputs.stored.size) == (Family::Unsigned, 1) {
            values.bytes.extend_from_slice(&inputs.bytes);
        } else {
            inputs
                .values()
                .enumerate()
                .try_for_each(|(position, value)| values.push_from(inputs, position, value))?;
        }
        let sample_shape = if inputs.shape.len() == 1 { vec![1] } else { inputs.shape[1..].to_vec() };
        self.portions.push(Portion { values, sample_shape, labels: classes });
        Ok(())
    }

    /// Adds a matrix whose `column`, counted from 0, holds the labels.
    pub fn add_matrix(&mut self, matrix: &Array, column: usize) -> Result<()> {
        check_inputs(matrix)?;
        let width = match matrix.shape[..] {
            [_, width] if width > 1 && column < width => width,
            _ => refuse!(matrix.name, "{matrix} is no matrix of inputs with a column {}", column + 1),
        };
        let (mut values, mut labels) = (Values::new(matrix.stored.family), with_room(matrix.shape[0])?);
        for (position, value) in matrix.values().enumerate() {
            if position % width == column {
                labels.push(self.label(matrix, position, value)?);
            } else {
                values.push_from(matrix, position, value)?;
            }
        }
        self.portions.push(Portion { values, sample_shape: vec![width - 1], labels });
        Ok(())
    }

    /// Notes the label in `bytes`: one value, or a one-hot row.
    fn label(&mut self, array: &Array, position: usize, bytes: &[u8]) -> Result<u32> {
        let (stored, place) = (array.stored, || array.place(position));
        if stored.is_word() && stored.size > WIDEST_WORDS {
            refuse!(array.name, "expected classes, found words of {} bytes", stored.size)
        } else if stored.is_word() {
            let word = stored.word(bytes);
            match word.trim().parse::<f64>() {
                Ok(number) if number.is_finite() => self.classes.number(number, place),
                _ => self.classes.word(word.trim(), place),
            }
        } else if bytes.len() == stored.size {
            self.classes.number(stored.number(bytes), place)
        } else {
            let row = bytes.chunks_exact(stored.size).map(|value| stored.number(value));
            let mut hot = row.enumerate().filter(|&(_, value)| value != 0.0);
            match (hot.next(), hot.next()) {
                (Some((class, 1.0)), None) => self.classes.number(class as f64, place),
                _ => refuse!(place(), "expected a one-hot row, with a single 1 among zeros"),
            }
        }
    }

    /// With `is_raw`, no inputs are taken for pixels or images.
    pub fn finish(self, is_raw: bool) -> Result<Split> {
        let Samples { name, classes, columns, mut portions } = self;
        let (class_of, classes) = classes.finish()?;
        let shape = match &portions[..] {
            [only] if only.labels.len() < 2 => refuse!(name, "one sample is too few to hold some out"),
            [train, test] if train.sample_shape != test.sample_shape => {
                let (train, test) = (&train.sample_shape, &test.sample_shape);
                refuse!(name, "training samples have shape {train:?}, but test samples {test:?}");
            }
            all => all[0].sample_shape.clone(),
        };
        let are_pixels = !is_raw
            && portions.iter().all(|portion| portion.values.dtype == DType::U8)
            && (shape.len() > 1 || shape[0] >= SMALLEST_IMAGE)
            && portions.iter().any(|portion| portion.values.bytes.iter().any(|&byte| byte >= 128));
        let are_integers = !are_pixels && portions.iter().all(|portion| portion.values.are_integers);

        let dataset = |Portion { values, labels, .. }| -> Result<Dataset> {
            let dtype = values.dtype;
            let mut inputs = Tensor::from_bytes(
                &values.bytes,
                dtype,
                [&[labels.len()], &shape[..]].concat(),
                Device::CPU,
            )?;
            drop(values);
            if !is_raw && matches!(shape[..], [height, _, ..=4] if height > 4) {
                inputs = inputs.permute([0, 3, 1, 2])?;
            }
            let labels = i64_row(labels.iter().map(|&label| class_of[label as usize]), Device::CPU)?;
            let mut data = Dataset::new(&inputs, &labels)?;
            if dtype != DType::F32 {
                data = data.divided_by(if are_pixels { 255.0 } else { 1.0 });
            }
            Ok(if are_integers { data.of_integers() } else { data })
        };
        let train = dataset(portions.remove(0))?;
        match portions.pop() {
            Some(test) => Ok(Split { train, test: dataset(test)?, classes, columns }),
            None => Ok(Split { classes, columns, ..train.hold_out()? }),
        }
    }
}

fn check_inputs(inputs: &Array) -> Result<()> {
    if inputs.stored.is_word() || inputs.shape.is_empty() || inputs.bytes.is_empty() {
        refuse!(inputs.name, "expected numbers for at least one sample, found {inputs}");
    }
    Ok(())
}
