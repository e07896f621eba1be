//! Reading the files that people have. This file chooses the reader: by a file's content, or a folder's names.

mod array;
pub(super) mod classes;
mod columns;
pub(super) mod file;
pub(super) mod idx;
pub(super) mod kind;
mod labels;
pub(super) mod lines;
mod message;
mod npy;
mod npz;
mod number;
mod parts;
mod prepare;
mod samples;
mod table;
mod text;
pub(super) mod tokens;

use std::path::Path;

use classes::folded;
use file::Input;
use kind::Kind;
use labels::Labels;
use message::{bad, listed, refuse};
use npz::Npz;
use parts::{Part, Role, is_table};
use samples::{Portion, Samples};
use table::{Table, Wanted};

use super::preparation::{Column, Encoding, Inputs};
use super::{Preparation, Split, Task};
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
///
/// # Tables
///
/// - The separator is whichever of tab, `;`, `|`, `,` and spaces fits the first 100 rows. The header is the row among
///   those that names the label column, ignoring case and spacing. Rows above it are skipped.
/// - Empty rows, comments that begin `# `, code fences and repeats of the header are skipped too.
/// - One decimal mark holds for the whole file. `1,234` follows the decimal mark of the file's other numbers, and is
///   an error if none has one. So does `1.234` in a file separated by semicolons; in other files its point is decimal.
/// - Text encodings are detected as [`Tokens::read`](super::Tokens::read) describes.
///
/// # Arrays
///
/// [`read_array`] lists the supported types. An `.npz` archive may be stored or deflated, and each array's checksum is
/// verified. A size in a header is checked against the file before anything is allocated.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Reader {
    label: Option<String>,
    limit: Option<usize>,
    is_raw: bool,
    task: Option<Task>,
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

    /// Sets whether [`prepare`](Self::prepare) takes the labels for classes or for a quantity. By default they decide
    /// that, and it is an error if they could be either.
    pub fn task(self, task: Task) -> Reader {
        Reader { task: Some(task), ..self }
    }

    /// Reads a CSV or TSV table, an `.npz` archive, a `.npy` matrix, or a folder of IDX files, `.npy` files or
    /// tables. Any file may be gzipped. Without a test part, a tenth is [held out](super::Dataset::hold_out).
    ///
    /// The samples are kept on the CPU and reach a batch as f32, with pixels divided by 255. Other arrays of integers,
    /// such as token ids, reach it as i64. Whatever is left out or merged is
    /// logged as a warning. `docs/formats.md` has the file layouts and the size limits.
    ///
    /// - **Inputs** must be finite. They count as pixels if all are integers from 0 to 255, one is 128 or more, and a
    ///   sample has two or more axes or at least 64 values. Nothing else is scaled.
    ///   [`Dataset::divisor`](super::Dataset::divisor) returns the divisor, and
    ///   [`divided_by`](super::Dataset::divided_by) overrides it.
    /// - **Samples of `[height, width, channels]`,** with up to 4 channels and more than 4 rows, are permuted to
    ///   channels first. [`raw`](Self::raw) turns off both this and the division.
    /// - **A table's inputs** are its numeric columns in the file's order, listed in [`Split::columns`]. Columns of
    ///   words and empty ones are dropped, as is a first column headed `id`, `Unnamed: 0` or nothing. Missing values,
    ///   dates and units are errors.
    /// - **Labels** are always classes, named in [`Split::classes`]. Integers from 0 to 65,535 are their own class
    ///   indices, so labels 1 to 3 make four classes. Others are ordered as in [`prepare`](Self::prepare). A negative
    ///   label is an error, unless all are -1 or 1.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Split> {
        let mut samples = Samples::new(path.as_ref(), Some(Task::Classify), false);
        self.read(path.as_ref(), &mut samples)?;
        samples.finish(self.is_raw)
    }

    /// Reads what [`load`](Self::load) reads, and prepares it for a model: columns are standardised, words become
    /// one-hot categories, and gaps are filled in. All of that is fitted on the training part alone.
    ///
    /// The labels are the numbers of the classes that occur, or a standardised quantity in f32.
    /// `docs/formats.md` has the encodings. The finer rules follow.
    ///
    /// # Columns
    ///
    /// A numeric column that is constant in the training set is always 0. A column of up to 32 distinct values may mix
    /// words and numbers, such as `2`, `3` and `4+`, and is then one-hot encoded. A column is dropped as row ids if it:
    ///
    /// - is the first, and has 8 or more distinct integers that are nearly consecutive, in any order;
    /// - is headed `id` or `index`, and has distinct integers; or
    /// - is the first, and is headed `id`, `Unnamed: 0` or nothing.
    ///
    /// # Arrays
    ///
    /// Samples with two or more axes must be finite. They are divided by the 99.9th percentile of the training values'
    /// magnitudes, if that is above 1. For bytes, a percentile of 128 or more becomes 255. Channels are permuted as in
    /// [`load`](Self::load).
    ///
    /// # The task
    ///
    /// Unless [`task`](Self::task) sets it, the labels decide:
    ///
    /// | Labels | Task |
    /// |---|---|
    /// | Words, or one-hot rows in an array | Classification |
    /// | Up to 20 distinct integers that repeat, and are not negative or are -1 and 1 | Classification |
    /// | Integers that count from 0 or 1. With over 20, each needs two samples and a tenth of the mean class size. | Classification |
    /// | Fractions, or over 20 scattered integers of which at least a quarter occur only once | Regression |
    /// | Anything else, such as ages, one fraction among a few integers, or over 20 words that hardly repeat or are numbers with one unit | An error |
    ///
    /// # Classes
    ///
    /// - Numbers come first, in increasing order, and then words, by their code points: in lower case, but for single letters.
    /// - Words that differ only in case, spacing, a final full stop or Unicode normalisation are one class, named by the
    ///   most frequent spelling. Single letters keep their case, for handwriting data. A column's categories are merged
    ///   in the same way.
    /// - `007` keeps its zeros in the class's name. It is the same class as `7`, `+7` and `7.0`, which are named `7`.
    /// - Warnings name merged spellings, single letters that differ only in case, and a word with only one sample.
    /// - These labels are errors: an empty or missing one (`NaN`, `N/A`, `?`), a lone `Total`, a word that occurs once
    ///   among numbers or a number that occurs once among words, a fraction among classes, and any word in regression.
    pub fn prepare(&self, path: impl AsRef<Path>) -> Result<(Split, Preparation)> {
        let mut samples = Samples::new(path.as_ref(), self.task, true);
        self.read(path.as_ref(), &mut samples)?;
        prepare::finish(samples, None, self.bytes())
    }

    /// Reads labelled samples as a trained model takes them. Columns and classes are matched by name, and a missing
    /// column or a new class is an error.
    pub fn prepare_as(&self, path: impl AsRef<Path>, known: &Preparation) -> Result<Split> {
        let (path, task) = (path.as_ref(), known.task());
        if let Some(asked) = self.task.filter(|&asked| asked != task) {
            refuse!(path.display(), "{asked} is asked for, but the model was trained for {task}");
        }
        let mut samples =
            Samples { known: Some(known.inputs.clone()), ..Samples::new(path, Some(task), true) };
        self.read(path, &mut samples)?;
        Ok(prepare::finish(samples, Some(known), self.bytes())?.0)
    }

    /// Reads a table or an array as a trained model takes it: an f32 tensor on the CPU, with the samples in the file's
    /// order. Labels need not be there, and are ignored. Of an archive or a folder, it reads the only file, or else the
    /// test inputs, or else the training inputs.
    ///
    /// A row of empty cells is a sample if data follows it, so that input and output rows line up. A blank line is not.
    pub fn inputs(&self, path: impl AsRef<Path>, known: &Preparation) -> Result<Tensor> {
        let (mut path, limit) = (path.as_ref().to_owned(), self.bytes());
        if path.is_dir() {
            let names = file_names(&path)?;
            path.push(&names[parts::to_predict(&path.display().to_string(), &names)?]);
        }
        let mut input = Input::read(&path, limit)?;
        if input.kind == Kind::Npz {
            input = Npz::open(&input)?.inputs(limit)?;
        }
        let portion = match input.kind {
            Kind::Text => self.encode(&input, &known.inputs, None)?,
            Kind::Idx | Kind::Npy => Portion::of(&input.array()?, true)?,
            _ => return Err(input.is_not("a table or arrays of samples")),
        };
        prepare::inputs(&input.name, &known.inputs, portion, input.kind == Kind::Text, limit)
    }

    fn bytes(&self) -> usize {
        self.limit.unwrap_or_else(file::default_limit)
    }

    fn read(&self, path: &Path, samples: &mut Samples) -> Result<()> {
        if path.is_dir() {
            return self.folder(path, file_names(path)?, samples);
        }
        let input = Input::read(path, self.bytes())?;
        let role = path.file_name().and_then(|name| Role::of(&name.to_string_lossy()));
        match role.filter(|role| role.part == Part::Train && self.label.is_none()) {
            // One array stands for the data set that it belongs to.
            Some(role) if matches!(input.kind, Kind::Idx | Kind::Npy) => {
                drop(input);
                let folder =
                    path.parent().filter(|folder| folder != &Path::new("")).unwrap_or(Path::new("."));
                let mut names = file_names(folder)?;
                names.retain(|name| Role::of(name).is_none_or(|other| other.family == role.family));
                self.folder(folder, names, samples)
            }
            _ => self.parse(input, samples),
        }
    }

    /// Reads a file that holds a whole data set. This touches nothing but the input's bytes.
    fn parse(&self, input: Input, samples: &mut Samples) -> Result<()> {
        let name = &input.name;
        let read = match input.kind {
            Kind::Text => self.table(&input, false, samples),
            Kind::Npz => Npz::open(&input).and_then(|npz| npz.read(self.bytes(), samples)).and_then(|()| self.has_no_columns(name)),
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
                read
            }
        }
    }

    fn folder(&self, folder: &Path, names: Vec<String>, samples: &mut Samples) -> Result<()> {
        let (place, open) = (folder.display().to_string(), |index: usize| {
            Input::read(&folder.join(&names[index]), self.bytes())
        });
        if names.iter().any(|name| Role::of(name).is_some() && !is_table(name)) {
            self.has_no_columns(&place)?;
            return parts::read(&place, &names, open, samples);
        }
        let find = |part, what| {
            parts::find(&place, &names, what, |name| is_table(name) && Part::of(name) == Some(part))
        };
        let (Some(train), test) = (find(Part::Train, "training table")?, find(Part::Test, "test table")?)
        else {
            let wanted = "train-images-idx3-ubyte, x_train.npy or train.csv";
            refuse!(&place, "{wanted} is missing; there is {}", listed(&names));
        };
        for index in [train].into_iter().chain(test) {
            let (input, first) = (open(index)?, samples.columns.clone());
            if input.kind != Kind::Text {
                return Err(input.is_not("a table"));
            }
            self.table(&input, test.is_some(), samples)?;
            let differ = |(first, own): &(&String, &String)| folded(first) != folded(own);
            if let Some((wanted, found)) = first.iter().zip(&samples.columns).find(differ) {
                refuse!(&input.name, "it has the column {found:?} where {} has {wanted:?}", names[train]);
            }
        }
        Ok(())
    }

    /// Adds a table as the next part. The first that is prepared decides how all are.
    fn table(&self, input: &Input, has_test: bool, samples: &mut Samples) -> Result<()> {
        samples.are_encoded = samples.are_prepared;
        if let Some(known) = &samples.known {
            samples.portions.push(self.encode(input, known, Some(&mut samples.labels))?);
            return Ok(());
        }
        let (name, text) = (&input.name, text::decode(input, self.bytes())?);
        let mut table =
            Table::new(name, &text, &Wanted { label: self.label.as_deref(), ..Wanted::default() })?;
        let portion;
        if samples.are_prepared {
            let columns = table::survey::fit(&mut table, |len| prepare::training(name, len, has_test))?;
            portion = table::encode::read(&mut table, &columns, Some(&mut samples.labels), self.bytes())?;
            samples.known = Some(Inputs::Columns(columns));
        } else {
            (portion, samples.columns) = table::plain::read(&mut table, &mut samples.labels)?;
        }
        samples.portions.push(portion);
        Ok(())
    }

    /// Reads a table whose preparation is `known`. It needs a label only if there are `labels` to add to.
    fn encode(&self, input: &Input, known: &Inputs, labels: Option<&mut Labels>) -> Result<Portion> {
        let (name, text) = (&input.name, text::decode(input, self.bytes())?);
        let columns: &[Column] = match known {
            Inputs::Columns(columns) => columns,
            Inputs::Images(_) => refuse!(name, "{}", prepare::TAKES_IMAGES),
            Inputs::Arrays(arrays) => &prepare::as_columns(name, arrays, text.len())?,
        };
        let stored = columns.iter().zip(1usize..).find(|(column, _)| column.encoding == Encoding::Label);
        let stored = stored
            .map(|(own, number)| if own.name.is_empty() { number.to_string() } else { own.name.clone() });
        let used = columns.iter().filter(|column| column.encoding.width() > 0);
        let wanted = Wanted {
            label: self.label.as_deref().or(stored.as_deref()),
            may_lack_label: labels.is_none(),
            inputs: used.map(|column| &*column.name).collect(),
        };
        table::encode::read(&mut Table::new(name, &text, &wanted)?, columns, labels, self.bytes())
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
/// All six types of IDX are supported. Of `.npy` versions 1 to 3, so are bool, integers of 1 to 8 bytes, floats of 2 to
/// 8 bytes and long double on x86-64, in either byte order and in C or Fortran order. Complex numbers, dates, records
/// and pickled objects are refused. Only a [`Reader`] takes arrays of strings, as labels.
///
/// Types that tensors lack are converted: i16 to i32, u32 and u64 to i64, and wider floats to f32.
pub fn read_array(path: impl AsRef<Path>) -> Result<Tensor> {
    Input::read(path.as_ref(), file::default_limit())?.array()?.tensor()
}
