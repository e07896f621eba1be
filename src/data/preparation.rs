//! How samples are turned into a model's inputs, and its outputs into answers. It is stored with the weights, as JSON.

use std::fmt;
use std::str::FromStr;

use hotloop_hl::error;
use serde::{Deserialize, Serialize};

use super::ImageTransform;
use super::read::classes::{not_among, word_key};
use crate::{Error, Result};

/// What a model is to tell of a sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
#[non_exhaustive]
pub enum Task {
    /// Its class.
    #[display("classification")]
    Classify,
    /// A quantity.
    #[display("regression")]
    Regress,
}

/// The preprocessing that a model was trained with: the names and scaling of its columns, and the names of its classes.
///
/// [`Reader::prepare`](super::Reader::prepare) fits one, a [run](crate::run::Builder::preparation) stores it with the
/// weights, and [`Weights::preparation`](crate::Weights::preparation) finds it there. As text, it is JSON.
///
/// ```
/// use hotloop::data::Reader;
///
/// # let folder = tempfile::tempdir()?;
/// # let [known, new] = ["known.csv", "new.csv"].map(|name| folder.path().join(name));
/// let rows = "4.5,short,cat\n31,long,dog\n,short,cat\n25,short,dog\n".repeat(5);
/// std::fs::write(&known, format!("weight,fur,label\n{rows}"))?;
/// let (pets, preparation) = Reader::new().prepare(&known)?;
/// // The weight, a mark for its gaps, and two kinds of fur.
/// assert_eq!(pets.train.sample_shape(), [4]);
/// assert_eq!(preparation.classes(), ["cat", "dog"]);
///
/// std::fs::write(&new, "Fur;Weight\nlong;28,5\n")?;
/// assert_eq!(Reader::new().inputs(&new, &preparation)?.shape(), [1, 4]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Preparation {
    pub(super) inputs: Inputs,
    pub(super) target: Target,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Inputs {
    /// All columns of a table or a matrix, in the file's order.
    Columns(Vec<Column>),
    Arrays(Arrays),
    Images(ImageTransform),
}

/// Samples of two or more axes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Arrays {
    /// As the file has it.
    pub shape: Vec<usize>,
    /// Whether the last of three axes is moved to the front.
    pub channels_last: bool,
    pub divisor: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Column {
    /// Empty if the file has none for it.
    pub name: String,
    #[serde(flatten)]
    pub encoding: Encoding,
}

/// The inputs that a column gives.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(super) enum Encoding {
    Label,
    Unused,
    /// The standardised number, or 0 for a gap. With `marks_gaps`, a second input is 1 for a gap.
    Number {
        #[serde(flatten)]
        scale: Scale,
        marks_gaps: bool,
    },
    /// One-hot. The empty word stands for a gap.
    Category {
        values: Vec<String>,
    },
}

/// A mean and a standard deviation.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Scale {
    pub mean: f64,
    pub deviation: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Target {
    Classes(Vec<String>),
    Quantity(Scale),
}

impl Scale {
    /// A column that never varied has taught the model nothing, so it stays 0.
    pub fn standardise(self, value: f64) -> f32 {
        if self.deviation == 0.0 { 0.0 } else { ((value - self.mean) / self.deviation) as f32 }
    }
}

impl Encoding {
    pub fn width(&self) -> usize {
        match self {
            Encoding::Label | Encoding::Unused => 0,
            Encoding::Number { marks_gaps, .. } => 1 + usize::from(*marks_gaps),
            Encoding::Category { values } => values.len(),
        }
    }
}

impl Preparation {
    /// For classifying samples of this `shape`, which are divided by `divisor`, of 1 or more, and otherwise taken as they are.
    pub fn of_arrays(shape: &[usize], divisor: f64, classes: &[String]) -> Preparation {
        let inputs = Inputs::Arrays(Arrays { shape: shape.into(), channels_last: false, divisor });
        Preparation { inputs, target: Target::Classes(classes.into()) }
    }

    /// For classifying image files.
    pub fn of_images(transform: ImageTransform, classes: &[String]) -> Preparation {
        Preparation { inputs: Inputs::Images(transform), target: Target::Classes(classes.into()) }
    }

    /// How images reach the model, if it takes image files.
    pub fn images(&self) -> Option<ImageTransform> {
        if let Inputs::Images(transform) = self.inputs { Some(transform) } else { None }
    }

    /// The number of the class that has this name, or else differs from it only as a table's spellings may.
    pub fn class(&self, name: &str) -> Result<usize> {
        let (names, key) = (self.classes(), word_key(name));
        let found = names
            .iter()
            .position(|own| own == name)
            .or_else(|| names.iter().position(|own| word_key(own) == key));
        found.ok_or_else(|| error!(Data, "{}", not_among(name, names)))
    }

    /// What the model tells.
    pub fn task(&self) -> Task {
        if matches!(self.target, Target::Classes(_)) { Task::Classify } else { Task::Regress }
    }

    /// The name of each class, in the order of the model's outputs. Regression has none.
    pub fn classes(&self) -> &[String] {
        if let Target::Classes(names) = &self.target { names } else { &[] }
    }

    /// The shape of one prepared sample.
    pub fn sample_shape(&self) -> Vec<usize> {
        match &self.inputs {
            Inputs::Images(transform) => vec![3, transform.size, transform.size],
            Inputs::Columns(columns) => vec![columns.iter().map(|column| column.encoding.width()).sum()],
            Inputs::Arrays(Arrays { shape, channels_last, .. }) => {
                let mut shape = shape.clone();
                shape.rotate_right(usize::from(*channels_last));
                shape
            }
        }
    }

    /// How many outputs the model has: one for each class, or one for the quantity.
    pub fn outputs(&self) -> usize {
        self.classes().len().max(1)
    }

    /// The quantity that an output or a label stands for, in the file's unit. Regression trains on standardised ones.
    pub fn quantity(&self, output: f64) -> f64 {
        match self.target {
            Target::Quantity(Scale { mean, deviation }) => output * deviation + mean,
            Target::Classes(_) => output,
        }
    }

    /// Whether a stored one can be used. JSON has no numbers that are not finite.
    fn is_sound(&self) -> bool {
        let has_inputs = match &self.inputs {
            Inputs::Images(ImageTransform { size, crop, deviation, .. }) => {
                (1..=4096).contains(size)
                    && (0.1..=1.0).contains(crop)
                    && deviation.iter().all(|&own| own > 0.0)
            }
            Inputs::Columns(_) => self.sample_shape() != [0],
            Inputs::Arrays(Arrays { shape, channels_last, divisor }) => {
                let len = shape.iter().fold(1usize, |len, &size| len.saturating_mul(size));
                let has_axes = if *channels_last { shape.len() == 3 } else { (1..8).contains(&shape.len()) };
                has_axes && (1..=u32::MAX as usize).contains(&len) && *divisor >= 1.0
            }
        };
        has_inputs && self.target != Target::Classes(Vec::new())
    }
}

impl fmt::Display for Preparation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_json::to_string(self).map_err(|_| fmt::Error)?)
    }
}

impl FromStr for Preparation {
    type Err = Error;

    fn from_str(json: &str) -> Result<Preparation> {
        match serde_json::from_str::<Preparation>(json) {
            Ok(read) if read.is_sound() => Ok(read),
            Ok(_) => Err(error!(Data, "the preparation describes no model's inputs and outputs")),
            Err(cause) => {
                Err(error!(Data, "the preparation cannot be read: {}", cause.to_string().escape_debug()))
            }
        }
    }
}
