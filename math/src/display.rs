//! Printing a tensor's elements.

use std::fmt;

use hotloop_hl::Result;

use crate::{DType, Tensor};

/// A tensor with more elements than this shows only the ends of each long axis.
const WHOLE: usize = 1000;
const END: usize = 3;

/// How many positions of an axis are shown, and whether some are left out between them.
type Shown = (usize, bool);

impl Tensor {
    /// The text of each element that is shown, and what is shown of each axis.
    fn cells(&self, precision: usize) -> Result<(Vec<String>, Vec<Shown>)> {
        let (mut shown, mut axes) = (self.detach(), Vec::new());
        for (axis, &size) in self.shape().iter().enumerate() {
            let cut = self.len() > WHOLE && size > 2 * END;
            if cut {
                shown = Tensor::concat(&[shown.slice(axis, ..END)?, shown.slice(axis, size - END..)?], axis)?;
            }
            axes.push((shown.shape()[axis], cut));
        }
        let float = |value: f32| match value.abs() {
            size if size >= 1e8 || size > 0.0 && size < 1e-4 => format!("{value:.precision$e}"),
            _ => format!("{value:.precision$}"),
        };
        let cells = match self.dtype() {
            DType::Bool => shown.to_vec::<bool>()?.iter().map(bool::to_string).collect(),
            dtype if dtype.is_integer() => shown.to_vec::<i64>()?.iter().map(i64::to_string).collect(),
            _ => shown.to_vec::<f32>()?.into_iter().map(float).collect(),
        };
        Ok((cells, axes))
    }
}

fn nest(
    f: &mut fmt::Formatter<'_>,
    cells: &[String],
    axes: &[Shown],
    depth: usize,
    width: usize,
) -> fmt::Result {
    let Some((&(size, cut), inner)) = axes.split_first() else { return write!(f, "{:>width$}", cells[0]) };
    let separator = if inner.is_empty() {
        ", ".to_owned()
    } else {
        format!(",{}{}", "\n".repeat(inner.len()), " ".repeat(depth + 1))
    };
    f.write_str("[")?;
    for (index, part) in cells.chunks((cells.len() / size.max(1)).max(1)).enumerate() {
        if index > 0 {
            f.write_str(&separator)?;
        }
        if cut && index == END {
            write!(f, "...{separator}")?;
        }
        nest(f, part, inner, depth + 1, width)?;
    }
    f.write_str("]")
}

/// Waits for the elements and prints them, with 4 decimals unless the format has a precision. Where they
/// cannot be read, as while a step is being recorded, it prints the reason.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.cells(f.precision().unwrap_or(4)) {
            Ok((cells, axes)) => nest(f, &cells, &axes, 0, cells.iter().map(String::len).max().unwrap_or(0)),
            Err(error) => write!(f, "<{self:?}: {error}>"),
        }
    }
}
