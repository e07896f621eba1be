//! The folder of a model or an adapter, and writing files into one.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use hotloop::{Error, Result};

use crate::{Hub, adapter};

/// A model's weights in one file, and the list of their shards.
pub const WHOLE: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
/// The files of a model beside its config and its weights.
pub const COMPANIONS: [&str; 9] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
];

/// The files of a model or an adapter on this machine.
#[derive(Clone, Debug)]
pub struct Folder {
    /// Its name on the Hub, or else its whole path.
    pub(crate) name: String,
    pub(crate) path: PathBuf,
}

impl Folder {
    /// The folder at `name` or, if there is none and the name has the form `owner/model`, that of the [`Hub`].
    pub fn find(name: impl AsRef<Path>) -> Result<Folder> {
        let (path, shown) = (name.as_ref(), name.as_ref().display());
        if path.is_dir() {
            let whole = std::path::absolute(path).map_err(|cause| Error::io(path, &cause))?;
            return Ok(Folder { name: whole.display().to_string(), path: path.to_owned() });
        }
        ensure!(!path.exists(), "{shown} is a file; give the folder that holds it");
        let Some(name) = path.to_str().filter(|name| Hub::is_name(name)) else {
            return Err(error!(
                Io,
                "{shown}: there is no such folder, and a name on the Hub has the form owner/model"
            ));
        };
        Hub::from_environment()?.download(name).map_err(|cause| match cause.kind() {
            hotloop::ErrorKind::Io => {
                error!(Io, "there is no folder {name}, and the download failed: {cause}")
            }
            _ => cause,
        })
    }

    /// Its name on the Hub, or else its absolute path.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where the files are.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Fails if `out` holds any file of a model, a tokenizer or an adapter, which saving there could replace.
    pub fn check_vacant(out: &Path) -> Result<()> {
        let own = [WHOLE, INDEX, "config.json", adapter::CONFIG, adapter::WEIGHTS];
        match own.into_iter().chain(COMPANIONS).find(|name| out.join(name).exists()) {
            Some(name) => {
                let advice = "choose another folder";
                Err(error!(
                    Invalid,
                    "{} holds a model or an adapter already, with its {name}; {advice}",
                    out.display()
                ))
            }
            None => Ok(()),
        }
    }

    /// Whether `other` is this folder, by any path.
    pub fn is_at(&self, other: &Path) -> bool {
        matches!((self.path.canonicalize(), other.canonicalize()), (Ok(own), Ok(other)) if own == other)
    }
}

/// Makes the folder `out`, which must not be that of the `source` model.
pub fn create(out: &Path, source: Option<&Folder>) -> Result<()> {
    ensure!(
        !source.is_some_and(|source| source.is_at(out)),
        "{} is the model's own folder; choose another",
        out.display()
    );
    fs::create_dir_all(out).map_err(|cause| Error::io(out, &cause))
}

/// Fills the file at `path` from `source`, or leaves it alone on a failure.
pub fn replace(path: &Path, source: &mut dyn Read) -> Result<()> {
    let write = |source: &mut dyn Read| -> io::Result<()> {
        // `make_in` leaves the permissions to the umask, where a temporary file would be private.
        let folder = path.parent().unwrap_or(Path::new("."));
        let mut file =
            tempfile::Builder::new().suffix(".partial").make_in(folder, |own| fs::File::create_new(own))?;
        io::copy(source, file.as_file_mut())?;
        file.as_file().sync_all()?;
        Ok(file.persist(path).map(drop)?)
    };
    write(source).map_err(|cause| Error::io(path, &cause))
}

pub fn write_json(path: &Path, json: &serde_json::Value) -> Result<()> {
    replace(path, &mut format!("{json:#}\n").as_bytes())
}
