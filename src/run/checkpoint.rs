//! A checkpoint: one safetensors file with a run's state, and its record in the metadata. What is sharded lies beside it, in
//! a file for each rank.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use hotloop_hl::error;

use super::checkpoint_dir::{self, CheckpointDir};
use super::ranks::{Found, differing, rank_prefix, to_rank_0};
use super::record::{Record, Settings};
use super::snapshot::{Downloader, Snapshot};
use crate::optim::{Saved, Share};
use crate::parallel::{rank, ranks};
use crate::weights::file::{self, Entry, Format};
use crate::weights::load_plan::LoadPlan;
use crate::weights::pieces::{Collected, Index, Pieces};
use crate::{DType, Device, Error, ErrorKind, Params, Result, State, Tensor, bf16};

const FORMAT: Format = Format { key: "hotloop_checkpoint", version: 4, what: "checkpoint" };
/// The version of a checkpoint with no shards, which earlier releases can read.
const WHOLE_VERSION: u32 = 3;
const RECORD_KEY: &str = "run";
const INDEX_KEY: &str = "shards";
const SHARD_KEY: &str = "shard";

/// What has state, each under a name that its tensors' names begin with.
#[derive(Default)]
pub(super) struct Parts {
    pub models: Vec<(String, Params)>,
    pub optimizers: Vec<Saved>,
}

impl Parts {
    /// What `list` gives of each model, under its name in a checkpoint.
    fn named<T>(&self, list: impl Fn(&Params) -> Vec<(String, T)>) -> Vec<(String, T)> {
        let of_model = self.models.iter().flat_map(|(model, params)| {
            list(params)
                .into_iter()
                .map(move |(name, own)| (format!("{model}/{}", params.own_name(&name)), own))
        });
        of_model.collect()
    }

    fn states(&self) -> Vec<(String, State)> {
        self.named(|params| [params.buffers(), params.states()].concat())
    }

    /// Whether each rank has a file of its own to write.
    pub fn has_shards(&self) -> Result<bool> {
        let of_models = self.models.iter().any(|(_, params)| params.has_shards());
        self.optimizers.iter().try_fold(of_models, |any, optimizer| Ok(any || optimizer.has_shards()?))
    }

    /// On rank 0, what the others have of their own, on the host: their shares of the gradients that wait for an
    /// update, and the states that differ from its own. All ranks call this.
    pub fn of_other_ranks(&self) -> Result<Vec<(String, Tensor)>> {
        if ranks() == 1 {
            return Ok(Vec::new());
        }
        let mut own = Collected { whole: differing(self.states())?, ..Collected::default() };
        self.optimizers.iter().try_for_each(|optimizer| optimizer.collect_share(&mut own))?;
        to_rank_0(own.whole)
    }

    /// Starts what `rank` writes of a checkpoint: of the state as it is after the work queued so far, and of `others`.
    pub fn capture(&self, rank: usize, record: Record, others: Vec<(String, Tensor)>) -> Result<Checkpoint> {
        let (params, mut tensors) =
            (self.named(Params::distinct), Collected { whole: others, ..Collected::default() });
        for (name, param) in &params {
            param.refresh_shard()?;
            tensors.push(name.clone(), param.master_state().get()?, param.layout());
        }
        for (name, state) in self.states() {
            tensors.push(name, state.get()?, None);
        }
        for optimizer in &self.optimizers {
            optimizer.collect(&mut tensors)?;
            optimizer.collect_share(&mut tensors)?;
        }
        let Collected { whole, shards, mut index } = tensors;
        index.files = record.generators.len();
        let trained =
            params.into_iter().filter(|(_, param)| !param.is_frozen()).map(|(name, _)| name).collect();
        let shard = self.has_shards()?.then(|| Contents::take(shards)).transpose()?;
        let main = (rank == 0).then(|| Contents::take(whole)).transpose()?;
        Ok(Checkpoint { record, rank, main, shard, index, trained })
    }

    /// Loads `tensors` and `pieces`, which `savers` ranks stored, unless there are mismatches or earlier `problems`. Then it returns
    /// them all, and changes nothing. It makes no collective.
    pub fn restore(
        &self,
        tensors: BTreeMap<String, Tensor>,
        pieces: Pieces,
        savers: usize,
        problems: Vec<String>,
    ) -> Result<Vec<String>> {
        let (mut plan, params) = (LoadPlan::new(tensors).with_pieces(pieces)?, self.named(Params::distinct));
        plan.problems = problems;
        params.iter().try_for_each(|(name, param)| plan.own_param(name, param))?;
        for (name, state) in self.states() {
            // With another number of ranks, all go on from rank 0's.
            for saver in 1..savers {
                let own = plan.unused.remove(&(rank_prefix(saver) + &name));
                plan.unused.extend(
                    own.filter(|_| (saver, savers) == (rank(), ranks())).map(|own| (name.clone(), own)),
                );
            }
            plan.state(&name, &state);
        }
        let is_of_optimizer = |name: &str| {
            let part = name.split('/').nth(if name.starts_with('/') { 3 } else { 0 });
            self.optimizers.iter().any(|optimizer| Some(optimizer.name()) == part)
        };
        let extra = |name: &String| format!("{name} is not in this run");
        plan.problems.extend(plan.unused.keys().filter(|name| !is_of_optimizer(name)).map(extra));
        // The optimizers of another model would only repeat its mismatches.
        if !plan.problems.is_empty() {
            return Ok(plan.problems);
        }
        let lazy = self.optimizers.iter().map(|own| own.plan_load(&mut plan)).collect::<Result<Vec<_>>>()?;
        let mut shares = Vec::from_iter(self.optimizers.iter().map(|_| Share::default()));
        for saver in 0..savers {
            for (optimizer, share) in self.optimizers.iter().zip(&mut shares) {
                share.add(optimizer.take_share(
                    &rank_prefix(saver),
                    saver % ranks() == rank(),
                    &mut plan,
                )?)?;
            }
        }
        plan.problems.extend(plan.unused.keys().map(extra));
        if !plan.problems.is_empty() {
            return Ok(plan.problems);
        }
        self.optimizers.iter().zip(lazy).try_for_each(|(own, lazy)| own.make(lazy, &mut plan))?;
        self.optimizers.iter().zip(shares).try_for_each(|(own, share)| own.make_share(share, &mut plan))?;
        plan.apply().map(|()| Vec::new())
    }

    /// After a restore, gathers the whole weights that layers compute with. All ranks call this.
    pub fn refresh(&self) -> Result<()> {
        self.named(Params::distinct).iter().try_for_each(|(_, param)| param.refresh_whole())
    }
}

/// One rank's part of a checkpoint, on its way to the disk.
pub(super) struct Checkpoint {
    pub record: Record,
    rank: usize,
    main: Option<Contents>,
    shard: Option<Contents>,
    index: Index,
    /// The names of the parameters that are not frozen.
    trained: HashSet<String>,
}

/// The tensors of one file.
struct Contents {
    entries: Vec<Entry>,
    snapshot: Snapshot,
}

impl Contents {
    fn take(tensors: Vec<(String, Tensor)>) -> Result<Contents> {
        let (entries, tensors) = file::lay_out(tensors);
        Ok(Contents { snapshot: Snapshot::take(&entries, tensors)?, entries })
    }
}

/// What a shard says of itself.
fn shard_name(step: u64, rank: usize, ranks: usize) -> String {
    format!("step {step}, rank {rank} of {ranks}")
}

fn is_finite(bytes: &[u8], dtype: DType) -> bool {
    // With no early way out, the loops are vectorised.
    if dtype == DType::Bf16 {
        return bytes
            .as_chunks()
            .0
            .iter()
            .fold(true, |all, &value| all & bf16::from_le_bytes(value).is_finite());
    }
    bytes.as_chunks().0.iter().fold(true, |all, &value| all & f32::from_le_bytes(value).is_finite())
}

impl Checkpoint {
    /// For each file, the device that holds a copy of its tensors.
    pub fn places(&self) -> Vec<Option<Device>> {
        self.main.iter().chain(&self.shard).map(|own| own.snapshot.device()).collect()
    }

    /// Writes this rank's files, unless weights are not finite, as an assignment can make them.
    pub fn write(self, dir: &CheckpointDir, downloader: &mut Downloader) -> Result<()> {
        let Checkpoint { record, rank, main, shard, index, trained } = self;
        let (path, step, json) = (dir.main(record.step), record.step, record.to_json());
        let mut write =
            |path: &Path, version: u32, metadata: &[(&str, &str)], Contents { entries, snapshot }| {
                let (trained, mut start) =
                    (Vec::from_iter(entries.iter().filter(|own| trained.contains(&own.name))), 0);
                file::write(
                    path,
                    &[&[(FORMAT.key, &*version.to_string())], metadata].concat(),
                    &entries,
                    |sink| {
                        snapshot.write_to(downloader, &mut |chunk| {
                            if let Some(name) = first_not_finite(&trained, start, chunk) {
                                return Err(error!(
                                    Data,
                                    "{name} is not finite after step {step}, so it was not saved"
                                ));
                            }
                            start += chunk.len();
                            sink(chunk)
                        })
                    },
                )
            };
        let Some(shard) = shard else {
            return main.map_or(Ok(()), |main| write(&path, WHOLE_VERSION, &[(RECORD_KEY, &json)], main));
        };
        let (ranks, index) = (index.files, serde_json::json!(index).to_string());
        write(
            &checkpoint_dir::shard_of(&path, rank, ranks),
            FORMAT.version,
            &[(SHARD_KEY, &shard_name(step, rank, ranks))],
            shard,
        )?;
        if let Some(main) = main {
            write(
                &checkpoint_dir::pending(&path),
                FORMAT.version,
                &[(RECORD_KEY, &json), (INDEX_KEY, &index)],
                main,
            )?;
        }
        dir.commit(step, ranks)
    }
}

/// The first of `entries` that is not finite within `chunk`, which begins at byte `start` of the data.
fn first_not_finite<'a>(entries: &[&'a Entry], start: usize, chunk: &[u8]) -> Option<&'a str> {
    let (first, end) = (entries.partition_point(|entry| entry.bytes.end <= start), start + chunk.len());
    let mut within = entries[first..].iter().take_while(|own| own.bytes.start < end);
    let is_bad = |Entry { bytes, dtype, .. }: &Entry| {
        !is_finite(&chunk[bytes.start.max(start) - start..bytes.end.min(end) - start], *dtype)
    };
    within.find(|own| is_bad(own)).map(|own| &*own.name)
}

/// Opens the shards of the checkpoint at `path`, of which `index` is the JSON.
pub(super) fn open_shards(path: &Path, index: Option<&str>) -> Result<Pieces> {
    let Some(index) = index else { return Ok(Pieces::default()) };
    let index: Index = serde_json::from_str(index).map_err(|_| foreign(path))?;
    Pieces::open(path, &index, (0..index.files).map(|rank| checkpoint_dir::shard_of(path, rank, index.files)))
}

fn foreign(path: &Path) -> Error {
    error!(Data, "{}: this file is damaged, or is not a checkpoint of Hotloop's", path.display())
}

/// Reads the main file at `path`, and checks its shards.
fn read(path: &Path) -> Result<Found> {
    let file::Contents { tensors, mut metadata, is_checked } = file::read(path)?;
    if !(is_checked && FORMAT.describes(path, &metadata)?) {
        return Err(foreign(path));
    }
    let record =
        metadata.get(RECORD_KEY).and_then(|text| Record::from_json(text)).ok_or_else(|| foreign(path))?;
    let (index, ranks) = (metadata.remove(INDEX_KEY), record.generators.len());
    let mut shards =
        (0..ranks).filter(|_| index.is_some()).map(|rank| checkpoint_dir::shard_of(path, rank, ranks));
    if let Some(missing) = shards.find(|own| own.try_exists().is_ok_and(|exists| !exists)) {
        return Err(error!(Data, "{}: this shard of a checkpoint is missing", missing.display()));
    }
    open_shards(path, index.as_deref())?
        .verify(|rank, own| own.get(SHARD_KEY) == Some(&shard_name(record.step, rank, ranks)))?;
    Ok(Found { path: path.to_owned(), record, tensors, index, damaged: Vec::new() })
}

/// The recipe of the newest whole checkpoint in a folder that no run has taken yet.
pub(super) fn newest_settings(folder: &Path) -> Result<Option<Settings>> {
    let paths = if folder.is_dir() { CheckpointDir::of(folder).checkpoints()? } else { Vec::new() };
    Ok(paths.iter().find_map(|path| Some(read(path).ok()?.record.recipe)))
}

/// Reads the newest whole checkpoint; none if the folder has no checkpoint at all.
pub(super) fn newest(dir: &CheckpointDir) -> Result<Option<Found>> {
    let (mut damaged, mut reasons) = (Vec::new(), Vec::new());
    for path in dir.checkpoints()? {
        match read(&path) {
            Ok(found) => {
                reasons.iter().for_each(|reason| log::warn!("{reason}; falling back to {}", path.display()));
                return Ok(Some(Found { damaged, ..found }));
            }
            Err(error) if error.kind() == ErrorKind::Data => reasons.push(error.message().to_owned()),
            Err(error) => return Err(error),
        }
        damaged.push(path);
    }
    if reasons.is_empty() {
        return Ok(None);
    }
    Err(error!(Data, "there is no good checkpoint to resume from: {}", reasons.join("; ")))
}
