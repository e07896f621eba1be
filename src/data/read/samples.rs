//! Samples from any reader on their way to a [`Split`]. The rules here look at values, never at the format, so
//! the same samples give the same numbers from every kind of file. The stored type decides only whether they stay integers.

use std::path::Path;

use super::array::{Array, Family};
use super::labels::Labels;
use super::message::{bad, refuse};
use crate::data::preparation::Inputs;
use crate::data::{Dataset, Split, Task, reserve, with_room};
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
    /// Whether an array's NaN is kept, as a gap.
    takes_gaps: bool,
}

impl Values {
    /// None yet, for those of an array of this `family`.
    pub fn new(family: Family) -> Values {
        let are_integers = matches!(family, Family::Signed | Family::Unsigned);
        Values { bytes: Vec::new(), dtype: DType::U8, are_integers, takes_gaps: false }
    }

    /// None yet, with room for this many f32.
    pub fn floats(len: usize) -> Result<Values> {
        Ok(Values {
            bytes: with_room(len * size_of::<f32>())?,
            dtype: DType::F32,
            ..Values::new(Family::Float)
        })
    }

    pub fn are_bytes(&self) -> bool {
        self.dtype == DType::U8
    }

    /// The value at `place`; none for a gap.
    #[inline]
    pub fn get(&self, place: usize) -> Option<f64> {
        match self.dtype {
            DType::U8 => Some(self.bytes[place].into()),
            DType::I64 => Some(i64::from_le_bytes(self.bytes.as_chunks().0[place]) as f64),
            _ => Some(f64::from(f32::from_le_bytes(self.bytes.as_chunks().0[place])))
                .filter(|own| !own.is_nan()),
        }
    }

    /// All values on the CPU, as `len` samples of this `shape`.
    pub fn tensor(self, len: usize, shape: &[usize]) -> Result<Tensor> {
        Tensor::from_bytes(&self.bytes, self.dtype, [&[len], shape].concat(), Device::CPU)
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
            number if (number as f32).is_finite() || number.is_nan() && self.takes_gaps => {
                self.push(number as f32)
            }
            number => refuse!(array.place(position), "expected a finite f32, found {number:?}"),
        }
    }
}

/// The training part or the test part.
pub struct Portion {
    pub values: Values,
    pub sample_shape: Vec<usize>,
    pub len: usize,
}

impl Portion {
    /// The samples along the first axis of `inputs`. With `takes_gaps`, flat ones may hold NaN.
    pub fn of(inputs: &Array, takes_gaps: bool) -> Result<Portion> {
        check_inputs(inputs)?;
        let sample_shape = if inputs.shape.len() == 1 { vec![1] } else { inputs.shape[1..].to_vec() };
        let mut values =
            Values { takes_gaps: takes_gaps && sample_shape.len() == 1, ..Values::new(inputs.stored.family) };
        reserve(&mut values.bytes, inputs.values().len())?;
        if (inputs.stored.family, inputs.stored.size) == (Family::Unsigned, 1) {
            values.bytes.extend_from_slice(&inputs.bytes);
        } else {
            inputs
                .values()
                .enumerate()
                .try_for_each(|(position, value)| values.push_from(inputs, position, value))?;
        }
        Ok(Portion { values, sample_shape, len: inputs.shape[0] })
    }
}

/// Whether samples of this shape are images of `[height, width, channels]`.
pub fn has_channels_last(shape: &[usize]) -> bool {
    matches!(shape, [height, _, ..=4] if *height > 4)
}

pub struct Samples {
    pub name: String,
    pub labels: Labels,
    /// Whether they are read to be prepared for a model, and not to be given as they are.
    pub are_prepared: bool,
    /// The headings of a table's inputs, if those are given as they are.
    pub columns: Vec<String>,
    /// How they are prepared, once that is known.
    pub known: Option<Inputs>,
    /// Whether the parts hold prepared inputs already, as a table's do.
    pub are_encoded: bool,
    /// The training part, and then maybe the test part.
    pub portions: Vec<Portion>,
}

impl Samples {
    pub fn new(path: &Path, task: Option<Task>, are_prepared: bool) -> Samples {
        let (name, labels) = (path.display().to_string(), Labels::new(task));
        Samples {
            name,
            labels,
            are_prepared,
            columns: Vec::new(),
            known: None,
            are_encoded: false,
            portions: Vec::new(),
        }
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
        for (row, bytes) in labels.bytes.chunks_exact(width * labels.stored.size).enumerate() {
            self.label(labels, row * width, bytes)?;
        }
        self.portions.push(Portion::of(inputs, self.are_prepared)?);
        Ok(())
    }

    /// Adds a matrix whose `column`, counted from 0, holds the labels.
    pub fn add_matrix(&mut self, matrix: &Array, column: usize) -> Result<()> {
        check_inputs(matrix)?;
        let width = match matrix.shape[..] {
            [_, width] if width > 1 && column < width => width,
            _ => refuse!(matrix.name, "{matrix} is no matrix of inputs with a column {}", column + 1),
        };
        let mut values = Values { takes_gaps: self.are_prepared, ..Values::new(matrix.stored.family) };
        for (position, value) in matrix.values().enumerate() {
            if position % width == column {
                self.label(matrix, position, value)?;
            } else {
                values.push_from(matrix, position, value)?;
            }
        }
        self.portions.push(Portion { values, sample_shape: vec![width - 1], len: matrix.shape[0] });
        Ok(())
    }

    /// Notes the label in `bytes`: one value, or a one-hot row.
    fn label(&mut self, array: &Array, position: usize, bytes: &[u8]) -> Result<()> {
        let (stored, place) = (array.stored, || array.place(position));
        if stored.is_word() && stored.size > WIDEST_WORDS {
            refuse!(array.name, "expected classes, found words of {} bytes", stored.size)
        } else if stored.is_word() {
            let word = stored.word(bytes);
            match word.trim().parse::<f64>() {
                Ok(number) if number.is_finite() => self.labels.number(number, word.trim(), place),
                _ => self.labels.word(word.trim(), place),
            }
        } else if bytes.len() == stored.size {
            self.labels.number(stored.number(bytes), "", place)
        } else {
            let row = bytes.chunks_exact(stored.size).map(|value| stored.number(value));
            let mut hot = row.enumerate().filter(|&(_, value)| value != 0.0);
            match (hot.next(), hot.next()) {
                (Some((class, 1.0)), None) => {
                    self.labels.task.get_or_insert(Task::Classify);
                    self.labels.number(class as f64, "", place)
                }
                _ => refuse!(place(), "expected a one-hot row, with a single 1 among zeros"),
            }
        }
    }

    /// The samples as they are, but for pixels. With `is_raw`, no inputs are taken for pixels or images.
    pub fn finish(self, is_raw: bool) -> Result<Split> {
        let Samples { name, labels, columns, portions, .. } = self;
        let (labels, classes) = labels.numbered()?;
        let shape = match &portions[..] {
            [only] if only.len < 2 => refuse!(name, "one sample is too few to hold some out"),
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

        let mut start = 0;
        let dataset = |Portion { values, len, .. }| -> Result<Dataset> {
            let mut inputs = values.tensor(len, &shape)?;
            if !is_raw && has_channels_last(&shape) {
                inputs = inputs.permute([0, 3, 1, 2])?;
            }
            start += len;
            let mut data = Dataset::new(&inputs, &labels.slice(0, start - len..start)?)?;
            if inputs.dtype() != DType::F32 {
                data = data.divided_by(if are_pixels { 255.0 } else { 1.0 });
            }
            Ok(if are_integers { data.of_integers() } else { data })
        };
        Ok(Split {
            classes,
            columns,
            ..Split::of(portions.into_iter().map(dataset).collect::<Result<_>>()?)?
        })
    }
}

fn check_inputs(inputs: &Array) -> Result<()> {
    if inputs.stored.is_word() || inputs.shape.is_empty() || inputs.bytes.is_empty() {
        refuse!(inputs.name, "expected numbers for at least one sample, found {inputs}");
    }
    Ok(())
}
