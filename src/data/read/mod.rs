//! Reading the files that people have. This file chooses the reader: by a file's content, or a folder's names.

mod array;
mod classes;
pub(super) mod file;
pub(super) mod idx;
pub(super) mod kind;
pub(super) mod lines;
mod message;
mod npy;
mod npz;
mod parts;
mod samples;
mod table;
mod text;
pub(super) mod tokens;

use std::path::Path;

use classes::folded;
use file::Input;
use kind::Kind;
use message::{bad, listed, refuse};
use parts::{Part, Role};
use samples::Samples;

use super::Split;
use crate::{Error, Result, Tensor};

/// Reads labelled samples, with options. [`load`](super::load) is this with none.
///
/// ```
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("pets.csv");
/// std::fs::write(&path, "Weight;Height;Species\n4,5;25;cat\n31;60,5;dog\n3,9;23;cat\n")?;
/// let pets = hotloop::data::Reader::new().label("species").load(&path)?;
/// assert_eq!(pets.classes, ["cat", "dog"]);
/// assert_eq!(pets.columns, ["Weight", "Height"]);
/// assert_eq!((pets.train.len(), pets.train.sample_shape()), (2, &[2][..]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Reader {
    label: Option<String>,
    limit: Option<usize>,
    is_raw: bool,
}

impl Reader {
    /// A reader that takes a table's labels from the column headed `label`.
    pub fn new() -> Reader {
        Reader::default()
    }

    /// Sets the column of labels in a table or a `.npy` matrix: its heading, or its number counted from 1.
    pub fn label(self, column: impl Into<String>) -> Reader {
        Reader { label: Some(column.into()), ..self }
    }

    /// Sets the most bytes that one file or array may hold once it is unpacked. The default is half of the
    /// memory that is free, within any limit of a container or of `ulimit`.
    pub fn limit(self, bytes: usize) -> Reader {
        Reader { limit: Some(bytes), ..self }
    }

    /// Leaves the inputs as the file has them, where they would be taken for pixels and divided by 255, or for images
    /// and given their channels first. Token ids need this if all are below 256.
    pub fn raw(self) -> Reader {
        Reader { is_raw: true, ..self }
    }

    /// Reads a CSV or TSV table, an `.npz` archive, a `.npy` matrix, or a folder of IDX files, `.npy` files or
    /// tables. Any file may be gzipped. Without a test part, a tenth is [held out](super::Dataset::hold_out).
    ///
    /// The samples are kept on the CPU and reach a batch as f32, with pixels divided by 255. Other arrays of integers,
    /// such as token ids, reach it as i64. Whatever is left out or merged is
    /// logged as a warning. `docs/formats.md` has the rules.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Split> {
        let (path, limit) = (path.as_ref(), self.limit.unwrap_or_else(file::default_limit));
        let samples = if path.is_dir() {
            self.folder(path, file_names(path)?, limit)?
        } else {
            let input = Input::read(path, limit)?;
            let role = path.file_name().and_then(|name| Role::of(&name.to_string_lossy()));
            match role.filter(|role| role.part == Part::Train && self.label.is_none()) {
                // One array stands for the data set that it belongs to.
                Some(role) if matches!(input.kind, Kind::Idx | Kind::Npy) => {
                    drop(input);
                    let folder =
                        path.parent().filter(|folder| folder != &Path::new("")).unwrap_or(Path::new("."));
                    let mut names = file_names(folder)?;
                    names.retain(|name| Role::of(name).is_none_or(|other| other.family == role.family));
                    self.folder(folder, names, limit)?
                }
                _ => self.parse(input, limit)?,
            }
        };
        samples.finish(self.is_raw)
    }

    /// Reads a file that holds a whole data set. This touches nothing but the input's bytes.
    fn parse(&self, input: Input, limit: usize) -> Result<Samples> {
        let (name, mut samples) = (&input.name, Samples::new(&input.name));
        let read = match input.kind {
            Kind::Text => table::read(&input, self.label.as_deref(), limit, &mut samples).map(|columns| samples.columns = columns),
            Kind::Npz => npz::read(&input, limit).and_then(|read| self.has_no_columns(name).map(|()| samples = read)),
            Kind::Idx | Kind::Npy => input.array().and_then(|array| {
                let column = self.label.as_ref().and_then(|label| label.parse::<usize>().ok()?.checked_sub(1));
                let advice = "give the number of its label column, counted from 1, or name it x_train and put \
                              y_train beside it";
                let column = column.ok_or_else(|| bad(name, format_args!("this is one array, {array}; {advice}")))?;
                samples.add_matrix(&array, column)
            }),
            _ => return Err(input.is_not("a table or arrays of samples")),
        };
        match (read, input.misnamed()) {
            (Err(cause), Some(remark)) => {
                Err(Error::new(cause.kind(), format!("{} ({remark})", cause.message())))
            }
            (read, remark) => {
                remark.inspect(|remark| log::warn!("{name}: {remark}"));
                read.map(|()| samples)
            }
        }
    }

    fn folder(&self, folder: &Path, names: Vec<String>, limit: usize) -> Result<Samples> {
        let (place, open) =
            (folder.display().to_string(), |index: usize| Input::read(&folder.join(&names[index]), limit));
        let is_table = |name: &str| matches!(&*file::extension(name), "csv" | "tsv");
        if names.iter().any(|name| Role::of(name).is_some() && !is_table(name)) {
            self.has_no_columns(&place)?;
            return parts::read(&place, &names, open);
        }
        let find = |part, what| {
            parts::find(&place, &names, what, |name| is_table(name) && Part::of(name) == Some(part))
        };
        let Some(train) = find(Part::Train, "training table")? else {
            let wanted = "train-images-idx3-ubyte, x_train.npy or train.csv";
            refuse!(&place, "{wanted} is missing; there is {}", listed(&names));
        };
        let mut samples = Samples::new(&place);
        for index in [Some(train), find(Part::Test, "test table")?].into_iter().flatten() {
            let input = open(index)?;
            if input.kind != Kind::Text {
                return Err(input.is_not("a table"));
            }
            let own = table::read(&input, self.label.as_deref(), limit, &mut samples)?;
            let differ = |(first, own): &(&String, &String)| folded(first) != folded(own);
            if index == train {
                samples.columns = own;
            } else if let Some((wanted, found)) = samples.columns.iter().zip(&own).find(differ) {
                refuse!(&input.name, "it has the column {found:?} where {} has {wanted:?}", names[train]);
            }
        }
        Ok(samples)
    }

    fn has_no_columns(&self, name: &str) -> Result<()> {
        let problem =
            |label| bad(name, format_args!("the labels are an array here, so there is no column {label:?}"));
        self.label.as_ref().map(problem).map_or(Ok(()), Err)
    }
}

fn file_names(folder: &Path) -> Result<Vec<String>> {
    let entries = std::fs::read_dir(folder).map_err(|cause| Error::io(folder, &cause))?;
    let files = entries.flatten().filter(|entry| !entry.path().is_dir());
    let mut names = Vec::from_iter(files.map(|entry| entry.file_name().to_string_lossy().into_owned()));
    names.sort();
    Ok(names)
}

/// Reads an IDX or `.npy` file, gzipped or not, into a tensor on the CPU.
///
/// Types that tensors lack are converted: i16 to i32, u32 and u64 to i64, and wider floats to f32.
pub fn read_array(path: impl AsRef<Path>) -> Result<Tensor> {
    Input::read(path.as_ref(), file::default_limit())?.array()?.tensor()
}
