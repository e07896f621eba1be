//! Samples on their way to a model: fitting a [`Preparation`] to the training part, and applying it to every part.

use super::columns::{self, Encoder, Numbers};
use super::message::refuse;
use super::samples::{Portion, Samples};
use crate::Result;
use crate::data::dataset::held_out_order;
use crate::data::preparation::{Arrays, Column, Encoding, Inputs, Scale};
use crate::data::{Dataset, Preparation, Split};
use crate::{DType, Tensor};

/// An array's divisor is found from about this many of its values.
const SAMPLED: usize = 1 << 20;

pub const TAKES_IMAGES: &str = "the model was trained on image files, and takes no table or array";

/// Whether each of the first part's `len` samples is trained on. Without a test part, a tenth is not.
pub fn training(name: &str, len: usize, has_test: bool) -> Result<Vec<bool>> {
    let mut trains = vec![true; len];
    if !has_test {
        if len < 2 {
            refuse!(name, "one sample is too few to hold some out");
        }
        let (order, held_out) = held_out_order(len)?;
        order[..held_out].iter().for_each(|&row| trains[row] = false);
    }
    Ok(trains)
}

/// Prepares all parts, as `known` says or else as suits the training part.
pub fn finish(samples: Samples, known: Option<&Preparation>, limit: usize) -> Result<(Split, Preparation)> {
    let Samples { name, labels, portions, known: inputs, are_encoded: is_encoded, .. } = samples;
    let trains = training(&name, portions[0].len, portions.len() > 1)?;
    let inputs = match inputs {
        Some(inputs) => inputs,
        None if portions[0].sample_shape.len() == 1 => {
            Inputs::Columns(fit_columns(&name, &portions[0], &trains)?)
        }
        None => Inputs::Arrays(fit_arrays(&portions[0], &trains)),
    };
    let (labels, target) = match known {
        Some(known) => (labels.matched(&name, &known.target)?, known.target.clone()),
        None => labels.fit(&name, |row| trains.get(row) == Some(&true))?,
    };
    let (mut parts, mut start) = (Vec::new(), 0);
    for portion in portions {
        let own = labels.slice(0, start..start + portion.len)?;
        start += portion.len;
        let (values, divisor) = apply(&name, &inputs, portion, is_encoded, limit)?;
        parts.push(divisor.into_iter().fold(Dataset::new(&values, &own)?, Dataset::divided_by));
    }
    let preparation = Preparation { inputs, target };
    Ok((Split { classes: preparation.classes().into(), ..Split::of(parts)? }, preparation))
}

/// The prepared inputs of samples that have no labels.
pub fn inputs(
    name: &str,
    inputs: &Inputs,
    portion: Portion,
    is_encoded: bool,
    limit: usize,
) -> Result<Tensor> {
    match apply(name, inputs, portion, is_encoded, limit)? {
        (values, Some(divisor)) => Tensor::map([&values], DType::F32, |[value]| value / divisor),
        (values, None) => Ok(values),
    }
}

/// The columns of a table in which each row is one of these arrays, flattened.
pub fn as_columns(name: &str, arrays: &Arrays, most: usize) -> Result<Vec<Column>> {
    let len = arrays.shape.iter().product();
    if len > most {
        refuse!(
            name,
            "the model was trained on arrays of shape {:?}, which this table is too small for",
            arrays.shape
        );
    }
    let encoding = Encoding::Number { scale: Scale { mean: 0.0, deviation: 1.0 }, marks_gaps: false };
    Ok(vec![Column { name: String::new(), encoding }; len])
}

fn fit_columns(name: &str, portion: &Portion, trains: &[bool]) -> Result<Vec<Column>> {
    let width = portion.sample_shape[0];
    let mut surveys = Vec::from_iter((0..width).map(|column| Numbers::new("", column == 0)));
    for row in (0..portion.len).filter(|&row| trains[row]) {
        surveys
            .iter_mut()
            .zip(row * width..)
            .for_each(|(survey, place)| survey.add(portion.values.get(place)));
    }
    let mut columns =
        Vec::from_iter(surveys.iter().map(|own| Column { name: String::new(), encoding: own.encoding() }));
    if width > 1 && surveys[0].numbers_the_rows() {
        log::warn!("{name}: leaving out column 1, as it only identifies the rows");
        columns[0].encoding = Encoding::Unused;
    }
    if columns.iter().all(|column| column.encoding == Encoding::Unused) {
        refuse!(name, "all inputs are NaN");
    }
    Ok(columns)
}

/// The divisor is the size that only a thousandth of the values pass, and at least 1. That is 255 for ordinary pixels,
/// and a stray value does not move it.
fn fit_arrays(portion: &Portion, trains: &[bool]) -> Arrays {
    let (shape, width) = (portion.sample_shape.clone(), portion.sample_shape.iter().product::<usize>());
    let rows = (0..portion.len).filter(|&row| trains[row]).step_by((portion.len * width).div_ceil(SAMPLED));
    let values =
        rows.flat_map(|row| row * width..(row + 1) * width).filter_map(|place| portion.values.get(place));
    let mut sizes = Vec::from_iter(values.map(f64::abs));
    let place = sizes.len() - 1 - sizes.len() / 1000;
    let size = *sizes.select_nth_unstable_by(place, f64::total_cmp).1;
    let divisor = if portion.values.are_bytes() && size >= 128.0 { 255.0 } else { size.max(1.0) };
    Arrays { channels_last: super::samples::has_channels_last(&shape), shape, divisor }
}

/// A part's inputs, and what each batch of them is still to be divided by. A table's are encoded as they are read.
fn apply(
    name: &str,
    inputs: &Inputs,
    portion: Portion,
    is_encoded: bool,
    limit: usize,
) -> Result<(Tensor, Option<f64>)> {
    let Portion { mut values, sample_shape, len } = portion;
    let width: usize = sample_shape.iter().product();
    match inputs {
        Inputs::Images(_) => refuse!(name, "{TAKES_IMAGES}"),
        Inputs::Columns(columns) => {
            if !is_encoded {
                let places = columns::find(name, columns, &vec![String::new(); width], None)?;
                let mut encoder = Encoder::new(name, columns, len, limit)?;
                for row in 0..len {
                    for (column, &index) in places.iter().enumerate() {
                        let place = || format!("{name}, index {:?}", [row, index]);
                        encoder.number(column, values.get(row * width + index), place)?;
                    }
                }
                values = encoder.finish(name, &places);
            }
            let width = columns.iter().map(|column| column.encoding.width()).sum();
            Ok((values.tensor(len, &[width])?, None))
        }
        Inputs::Arrays(Arrays { shape, channels_last, divisor }) => {
            let axes = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&size| size > 1));
            if axes(shape) != axes(&sample_shape) && sample_shape != [shape.iter().product::<usize>()] {
                refuse!(
                    name,
                    "the samples have shape {sample_shape:?}, but the model was trained on {shape:?}"
                );
            } else if sample_shape.len() == 1 && (0..len * width).any(|place| values.get(place).is_none()) {
                refuse!(
                    name,
                    "the samples hold NaN, which is filled in only for a model that was trained on columns"
                );
            }
            let values = values.tensor(len, shape)?;
            Ok((if *channels_last { values.permute([0, 3, 1, 2])? } else { values }, Some(*divisor)))
        }
    }
}
