//! Named tensors in safetensors files: saving a model's, and loading them into one. Snapshots too.

pub(crate) mod file;
pub(crate) mod load_plan;
pub(crate) mod pieces;
mod shards;
mod stored;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use hotloop_hl::{ensure, error};
use load_plan::LoadPlan;
pub use shards::WeightFiles;

use crate::data::Preparation;
use crate::parallel::{alone, ranks};
use crate::{Param, Params, Result, State, Stream, Tensor, Worker};

const FORMAT: file::Format = file::Format { key: "hotloop_weights", version: 2, what: "file of weights" };
const PREPARATION: &str = "hotloop_preparation";

/// Writes a file of weights. `data` gives the bytes of `entries`.
fn write(
    path: &Path,
    preparation: Option<&Preparation>,
    entries: &[file::Entry],
    data: impl FnOnce(&mut file::Sink) -> Result<()>,
) -> Result<()> {
    // Version 2 adds the preparation, without which a reader would give the model the wrong inputs.
    let preparation = preparation.map(Preparation::to_string);
    let mut metadata = vec![(FORMAT.key, if preparation.is_some() { "2" } else { "1" }), ("format", "pt")];
    metadata.extend(preparation.as_deref().map(|json| (PREPARATION, json)));
    file::write(path, &metadata, entries, data)
}

fn stand_in(param: &Param) -> Result<Tensor> {
    pieces::stand_in(param.master_state().dtype(), param.shape())
}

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
    tensors: BTreeMap<String, Stored>,
    preparation: Option<Arc<Preparation>>,
}

#[derive(Clone, Debug)]
struct Stored {
    /// Shared with its aliases.
    tensor: Arc<Tensor>,
    /// Whether this is a further name of a tied tensor, which a model need not have.
    is_alias: bool,
}

impl Stored {
    fn new(tensor: Tensor) -> Stored {
        Stored { tensor: Arc::new(tensor), is_alias: false }
    }

    fn alias(&self) -> Stored {
        Stored { is_alias: true, ..self.clone() }
    }

    fn is_tied_to(&self, other: &Stored) -> bool {
        Arc::ptr_eq(&self.tensor, &other.tensor)
    }
}

impl Weights {
    /// Reads a safetensors file, the shards of an index such as `model.safetensors.index.json`, or a folder that holds
    /// that or `model.safetensors`. [`WeightFiles`] reads one tensor at a time instead.
    ///
    /// The checksum is checked if Hotloop wrote the file. f64 tensors become f32, and fp8 ones bf16. The names that
    /// the metadata gives to tied tensors, as Python's `save_model` writes them, count like the others.
    ///
    /// A duplicate name in a header and an f64 that overflows f32 are errors that name the tensor. For a file that is
    /// not weights, such as a Git LFS pointer, a web page or a GGUF file, the error says what it is.
    pub fn read(path: impl AsRef<Path>) -> Result<Weights> {
        let (mut stored, mut aliases) = (BTreeMap::new(), BTreeMap::new());
        for shard in WeightFiles::headers(path.as_ref())?.shards {
            let file::Contents { tensors, metadata, .. } = shard.contents()?;
            FORMAT.describes(&shard.path, &metadata)?;
            stored.extend(tensors.into_iter().map(|(name, own)| (name, Stored::new(own))));
            aliases.extend(metadata);
        }
        let source = path.as_ref().display().to_string();
        let preparation = aliases.remove(PREPARATION).map(|json| json.parse().map(Arc::new)).transpose();
        let preparation =
            preparation.map_err(|cause: crate::Error| error!(Data, "{source}: {}", cause.message()))?;
        let alias = |(name, other): (String, String)| Some((name, stored.get(&other)?.alias()));
        let mut tensors = BTreeMap::from_iter(aliases.into_iter().filter_map(alias));
        tensors.append(&mut stored);
        Ok(Weights { source, tensors, preparation })
    }

    /// How the model's inputs are prepared, if that was stored with the weights.
    pub fn preparation(&self) -> Option<&Preparation> {
        self.preparation.as_deref()
    }

    /// Where the tensors came from, for messages.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// The tensor called `name`.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name).map(|stored| &*stored.tensor)
    }

    /// The tensors, in the order of their names. A tied one appears under each of its names.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.tensors.iter().map(|(name, stored)| (name.as_str(), &*stored.tensor))
    }

    /// Renames, changes or leaves out each tensor, to fit another program's weights to a model.
    ///
    /// It is an error to give two tensors one name.
    pub fn map(
        &self,
        mut change: impl FnMut(&str, &Tensor) -> Result<Option<(String, Tensor)>>,
    ) -> Result<Weights> {
        let (mut tensors, mut origins) = (BTreeMap::new(), BTreeMap::<String, (&str, &Stored)>::new());
        // Aliases last, so that they give way to their tensors.
        let (aliases, own): (Vec<_>, Vec<_>) = self.tensors.iter().partition(|(_, stored)| stored.is_alias);
        for (old, stored) in own.into_iter().chain(aliases) {
            let Some((name, tensor)) = change(old, &stored.tensor)? else { continue };
            match origins.get(&name) {
                Some((_, first)) if first.is_tied_to(stored) => {}
                Some((first, _)) => {
                    return Err(error!(
                        Data,
                        "{}: {first} and {old} would both be called {name}", self.source
                    ));
                }
                None => {
                    origins.insert(name.clone(), (old, stored));
                    tensors.insert(name, Stored { is_alias: stored.is_alias, ..Stored::new(tensor) });
                }
            }
        }
        Ok(Weights { source: self.source.clone(), tensors, preparation: self.preparation.clone() })
    }
}

impl Params {
    /// Writes the f32 parameters and the buffers below this path to a safetensors file, named without the path.
    ///
    /// Names and layouts are PyTorch's, and a tied parameter is there under each of its names, so that
    /// `load_state_dict` takes the file. Equal weights give equal bytes. A failure leaves any older file whole.
    ///
    /// If any are [sharded](Self::with_sharding), all ranks call this, or rank 0 [alone]. Rank 0 writes the file, and gathers
    /// one tensor at a time.
    #[track_caller]
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_with(path, None)
    }

    /// As [`save`](Self::save), with how the model's inputs are prepared. [`Weights::preparation`] gives it back.
    #[track_caller]
    pub fn save_with(&self, path: impl AsRef<Path>, preparation: Option<&Preparation>) -> Result<()> {
        let write = || self.write(path.as_ref(), preparation, |param| param.export(param.whole_master()?));
        if ranks() > 1 && self.has_shards() { alone(write).map(drop) } else { write() }
    }

    /// Writes a file of the size that [`save`](Self::save) gives, with no help from other ranks.
    pub(crate) fn save_trial(&self, path: &Path) -> Result<()> {
        self.write(path, None, stand_in)
    }

    /// `gather` gives the values of a sharded parameter.
    #[track_caller]
    fn write(
        &self,
        path: &Path,
        preparation: Option<&Preparation>,
        gather: impl Fn(&Param) -> Result<Tensor>,
    ) -> Result<()> {
        let tensors = crate::check("save", || {
            let (weights, prefix) = (self.weights(Ok, stand_in)?, self.full_name(""));
            // A slip in the path would put an empty file in the place of a good one.
            ensure!(
                prefix.is_empty() || !weights.tensors.is_empty(),
                "no name in the model begins with {prefix:?}"
            );
            Ok(Vec::from_iter(weights.iter().map(|(name, tensor)| (name.to_owned(), tensor.clone()))))
        })?;
        let (entries, tensors) = file::lay_out(tensors);
        write(path, preparation, &entries, |sink| {
            entries.iter().zip(tensors).try_for_each(|(entry, tensor)| {
                let sharded = self.get(&entry.name).ok().filter(|param| param.layout().is_some());
                file::write_tensors(&[sharded.as_ref().map_or(Ok(tensor), &gather)?], sink)
            })
        })
    }

    /// A copy of the parameters and buffers below this path, on their device. The copies are only queued. It holds one
    /// version, also while another thread runs a [`Step`](crate::Step) that updates them.
    ///
    /// A model of the same shape on any thread or device adopts it with [`load`](Params::load), and the steps that
    /// were recorded for that model compute with the new weights. If any are sharded, all ranks call this, or rank 0 [alone].
    #[track_caller]
    pub fn snapshot(&self) -> Result<Weights> {
        let masters = self.all().into_iter().map(|param| param.master_state().device());
        let device = masters.chain(self.buffers().iter().map(|(_, state)| state.device())).next();
        // On a stream of its own, so that an adopter does not also wait for the steps that are queued later.
        // A rank's collectives stay on one stream.
        let side = device.filter(|_| !self.has_shards()).map(Stream::new).transpose()?;
        let (_side, _unsynced) = (side.as_ref().map(Worker::use_stream), Worker::pause_sync());
        let copy = |value: Tensor| State::new(&value)?.get();
        crate::check("snapshot", || self.weights(copy, |param| copy(param.export(param.whole_master()?)?)))
    }

    /// What `keep` makes of each parameter and buffer, as they are at one moment. A sharded one is what `gather` gives.
    fn weights(
        &self,
        keep: impl Fn(Tensor) -> Result<Tensor>,
        gather: impl Fn(&Param) -> Result<Tensor>,
    ) -> Result<Weights> {
        let (params, buffers, mut tensors) = (self.with_names(), self.buffers(), BTreeMap::new());
        let masters = params.iter().map(|(_, param)| param.master_state());
        let states = Vec::from_iter(masters.chain(buffers.iter().map(|(_, state)| state)));
        let mut values = State::get_all(&states)?.into_iter();
        for ((names, param), master) in params.iter().zip(values.by_ref()) {
            let stored = Stored::new(if param.layout().is_some() {
                gather(param)
            } else {
                keep(param.export(master)?)
            }?);
            tensors.extend(names[1..].iter().map(|name| (name.clone(), stored.alias())));
            tensors.insert(names[0].clone(), stored);
        }
        for ((name, _), value) in buffers.iter().zip(values) {
            tensors.insert(self.own_name(name), Stored::new(keep(value)?));
        }
        Ok(Weights { source: "a snapshot".to_owned(), tensors, preparation: None })
    }

    /// Each parameter once, with all its names below this path.
    fn with_names(&self) -> Vec<(Vec<String>, Param)> {
        let named = self.named();
        let names_of = |param: &Param| {
            let own = named.iter().filter(|(_, own)| own.master_state().is(param.master_state()));
            Vec::from_iter(own.map(|(name, _)| self.own_name(name)))
        };
        self.all().into_iter().map(|param| (names_of(&param), param)).collect()
    }

    /// Copies `weights` into the parameters and buffers below this path, whose names they have without it. A
    /// [`Step`](crate::Step) on another thread computes with all of the old values or all of the new ones.
    ///
    /// Types are converted. A tied parameter needs only one of its names. If any tensor is missing, extra or
    /// of the wrong shape, or if those of a tied parameter differ, the error lists them all, and nothing changes.
    /// If any are sharded, all ranks call this, and rank 0's values count for those.
    #[track_caller]
    pub fn load(&self, weights: &Weights) -> Result<()> {
        self.load_except(weights, &[])
    }

    /// As [`load`](Self::load), but all at or below `paths`, such as a new head, keeps its values, whatever `weights`
    /// has there. A path with nothing at it in the model is an error.
    #[track_caller]
    pub fn load_except(&self, weights: &Weights, paths: &[&str]) -> Result<()> {
        crate::check("load", || {
            let is_at = |name: &str, path: &str| {
                name.strip_prefix(path).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
            };
            let is_wanted = |name: &str| !paths.iter().any(|path| is_at(name, path));
            let (mut params, mut buffers) = (self.with_names(), self.buffers());
            buffers.iter_mut().for_each(|(name, _)| *name = self.own_name(name));
            for path in paths {
                let mut names = params.iter().flat_map(|own| &own.0).chain(buffers.iter().map(|own| &own.0));
                ensure!(
                    names.any(|name| is_at(name, path)),
                    "the model has nothing at {path:?} to leave out"
                );
            }
            params.iter_mut().for_each(|(names, _)| names.retain(|name| is_wanted(name)));
            params.retain(|(names, _)| !names.is_empty());
            buffers.retain(|(name, _)| is_wanted(name));

            let wanted = weights.iter().filter(|(name, _)| is_wanted(name));
            let mut plan = LoadPlan::new(wanted.map(|(name, own)| (name.to_owned(), own.clone())).collect());
            for (names, param) in params {
                // Comparing a tensor with its own alias would wait for the device.
                let mut distinct = Vec::<String>::new();
                for name in names {
                    let tied = |other: &String| weights.tensors.get(&name).zip(weights.tensors.get(other));
                    match distinct.iter().filter_map(tied).any(|(own, other)| own.is_tied_to(other)) {
                        true => _ = plan.unused.remove(&name),
                        false => distinct.push(name),
                    }
                }
                plan.param(&distinct, &param)?;
                for state in param.derived_forms().filter_map(|form| form.reset_by_load()) {
                    plan.write(Tensor::zeros(state.shape(), state.dtype())?, state);
                }
            }
            buffers.iter().for_each(|(name, state)| plan.state(name, state));
            // PyTorch's batch norm also counts its batches, which changes no output.
            for (name, _) in &buffers {
                if let Some(layer) = name.strip_suffix("running_mean") {
                    plan.unused.remove(&format!("{layer}num_batches_tracked"));
                }
            }
            let extra = plan.unused.keys().filter(|name| !weights.tensors[*name].is_alias);
            plan.problems.extend(extra.map(|name| format!("{name} is not in the model")));
            if !plan.problems.is_empty() {
                let problems = plan.problems.join("; ");
                return Err(error!(Data, "{}: the weights do not fit the model: {problems}", weights.source));
            }
            plan.apply_at_once()
        })
    }
}
