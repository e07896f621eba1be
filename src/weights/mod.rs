//! Named tensors in safetensors files: saving a model's, and loading them into one. Snapshots too.

pub(crate) mod file;
pub(crate) mod fit;

use std::collections::BTreeMap;
use std::path::Path;

use fit::Fit;
use hotloop_hl::error;

use crate::{Params, Result, State, Stream, Tensor, Worker};

const FORMAT: file::Format = file::Format { key: "hotloop_weights", version: 1, what: "file of weights" };

/// Tensors by name, which never change: a file's, on the CPU, or a [snapshot](Params::snapshot) of a model's.
///
/// ```
/// use hotloop::{Linear, Params, Precision, Weights};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("model.safetensors");
/// let (trained, served) = (Params::new(Precision::F32), Params::new(Precision::Bf16));
/// let _layers = (Linear::new(trained.at("head"), 4, 2)?, Linear::new(served.at("head"), 4, 2)?);
/// trained.save(&path)?;
/// let weights = Weights::read(&path)?;
/// assert_eq!(Vec::from_iter(weights.iter().map(|(name, _)| name)), ["head.bias", "head.weight"]);
/// served.load(&weights)?;
/// # Ok::<(), hotloop::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Weights {
    source: String,
    tensors: BTreeMap<String, Tensor>,
    /// Further names that the metadata gives to tensors, as Python's `save_model` does for tied ones.
    aliases: BTreeMap<String, Tensor>,
}

impl Weights {
    /// Reads a safetensors file, and checks its checksum if Hotloop wrote it. f64 tensors become f32.
    pub fn read(path: impl AsRef<Path>) -> Result<Weights> {
        let contents = file::read(path.as_ref())?;
        FORMAT.describes(path.as_ref(), &contents)?;
        let file::Contents { tensors, metadata, .. } = contents;
        let alias = |(name, other): (String, String)| Some((name, tensors.get(&other)?.clone()));
        let aliases = metadata.into_iter().filter_map(alias).collect();
        Ok(Weights { source: path.as_ref().display().to_string(), tensors, aliases })
    }

    /// Where the tensors came from, for messages.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// The tensor called `name`.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name)
    }

    /// The tensors, in the order of their names.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// Renames, changes or leaves out each tensor, to fit another program's weights to a model.
    pub fn map(
        &self,
        mut change: impl FnMut(&str, &Tensor) -> Result<Option<(String, Tensor)>>,
    ) -> Result<Weights> {
        let mut changed = |tensors: &BTreeMap<String, Tensor>| {
            tensors
                .iter()
                .filter_map(|(name, tensor)| change(name, tensor).transpose())
                .collect::<Result<_>>()
        };
        let (tensors, aliases) = (changed(&self.tensors)?, changed(&self.aliases)?);
        Ok(Weights { source: self.source.clone(), tensors, aliases })
    }
}

impl Params {
    /// Writes the f32 parameters and the buffers below this path to a safetensors file, named without the path.
    ///
    /// Names and layouts are PyTorch's, and a tied parameter is there under each of its names, so that
    /// `load_state_dict` takes the file. Equal weights give equal bytes. A failure leaves any older file whole.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let params = self.named().into_iter().map(|(name, param)| (name, param.saved()));
        let buffers = self.buffers().into_iter().map(|(name, state)| (name, state.get()));
        let tensors = params.chain(buffers).map(|(name, value)| Ok((self.own_name(&name), value?)));
        let (entries, tensors) = file::lay_out(tensors.collect::<Result<_>>()?);
        let metadata = [(FORMAT.key, &*FORMAT.version.to_string()), ("format", "pt")];
        file::write(path.as_ref(), &metadata, &entries, |sink| file::pour(&tensors, sink))
    }

    /// A copy of the parameters and buffers below this path, on their device. Take it on the thread that updates
    /// them, so that it holds one version. The copies are only queued.
    ///
    /// A model of the same shape on any thread or device adopts it with [`load`](Params::load), and the steps that
    /// were recorded for that model compute with the new weights.
    #[track_caller]
    pub fn snapshot(&self) -> Result<Weights> {
        let (params, buffers) = (self.distinct(), self.buffers());
        let mut states = params
            .iter()
            .map(|(_, param)| param.master_state())
            .chain(buffers.iter().map(|(_, state)| state));
        // On a stream of its own, so that an adopter does not also wait for the steps that are queued later.
        let side = states.next().map(|state| Stream::new(state.device())).transpose()?;
        let _side = side.as_ref().map(Worker::use_stream);
        let values = params.iter().map(|(name, param)| (name, param.saved()));
        let values = values.chain(buffers.iter().map(|(name, state)| (name, state.get())));
        let copy =
            |(name, value): (&String, Result<Tensor>)| Ok((self.own_name(name), State::new(&value?)?.get()?));
        let _unsynced = Worker::pause_sync();
        let tensors = crate::check("snapshot", || values.map(copy).collect());
        Ok(Weights { source: "a snapshot".to_owned(), tensors: tensors?, aliases: BTreeMap::new() })
    }

    /// Copies `weights` into the parameters and buffers below this path, whose names they have without it.
    ///
    /// Types are converted. A tied parameter needs only one of its names. If any tensor is missing, extra or
    /// of the wrong shape, the error lists them all, and nothing changes.
    pub fn load(&self, weights: &Weights) -> Result<()> {
        let (mut fit, named) = (Fit::new(weights.tensors.clone()), self.named());
        for param in self.all() {
            let own = named.iter().filter(|(_, own)| own.name() == param.name());
            let names = Vec::from_iter(own.map(|(name, _)| self.own_name(name)));
            if !names.iter().any(|name| weights.tensors.contains_key(name)) {
                let alias = names.iter().find_map(|name| weights.aliases.get_key_value(name));
                fit.unused.extend(alias.map(|(name, tensor)| (name.clone(), tensor.clone())));
            }
            fit.param(&names, &param)?;
        }
        let buffers =
            Vec::from_iter(self.buffers().into_iter().map(|(name, state)| (self.own_name(&name), state)));
        buffers.iter().for_each(|(name, state)| fit.state(name, state));
        // PyTorch's batch norm also counts its batches, which changes no output.
        for layer in buffers.iter().filter_map(|(name, _)| name.strip_suffix("running_mean")) {
            fit.unused.remove(&format!("{layer}num_batches_tracked"));
        }
        fit.problems.extend(fit.unused.keys().map(|name| format!("{name} is not in the model")));
        if !fit.problems.is_empty() {
            let problems = fit.problems.join("; ");
            return Err(error!(Data, "{}: the weights do not fit the model: {problems}", weights.source));
        }
        fit.apply()
    }
}
