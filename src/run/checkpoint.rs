//! A checkpoint: one safetensors file with all of a run's state, and its record in the metadata.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use hotloop_hl::error;

use super::folder::{Folder, checkpoints_in};
use super::ranks::{Found, differing, rank_prefix, to_rank_0};
use super::record::{Record, Settings};
use super::snapshot::{Downloader, Snapshot};
use crate::optim::{Saved, Share};
use crate::parallel::{rank, ranks};
use crate::weights::file::{self, Entry, Format};
use crate::weights::load_plan::LoadPlan;
use crate::{DType, ErrorKind, Params, Result, State, Tensor, bf16};

const FORMAT: Format = Format { key: "hotloop_checkpoint", version: 3, what: "checkpoint" };
const RECORD_KEY: &str = "run";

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

    /// On rank 0, what the others have of their own, on the host: their shares of the gradients that wait for an
    /// update, and the states that differ from its own. All ranks call this.
    pub fn of_other_ranks(&self) -> Result<Vec<(String, Tensor)>> {
        if ranks() == 1 {
            return Ok(Vec::new());
        }
        let mut own = differing(self.states())?;
        self.optimizers.iter().try_for_each(|optimizer| optimizer.collect_share(&mut own))?;
        to_rank_0(own)
    }

    /// Starts a checkpoint of the state as it is after the work queued so far, and of `others`.
    pub fn capture(&self, record: Record, others: Vec<(String, Tensor)>) -> Result<Checkpoint> {
        let params = self.named(Params::distinct);
        let masters = params.iter().map(|(name, param)| (name.clone(), param.master_state().clone()));
        let read = |(name, state): (String, State)| Ok((name, state.get()?));
        let mut tensors = masters.chain(self.states()).map(read).collect::<Result<Vec<_>>>()?;
        for optimizer in &self.optimizers {
            optimizer.collect(&mut tensors)?;
            optimizer.collect_share(&mut tensors)?;
        }
        tensors.extend(others);
        let (entries, tensors) = file::lay_out(tensors);
        let trained =
            params.into_iter().filter(|(_, param)| !param.is_frozen()).map(|(name, _)| name).collect();
        Ok(Checkpoint { record, snapshot: Snapshot::take(&entries, tensors)?, entries, trained })
    }

    /// Loads `tensors`, which `savers` ranks stored, unless there are mismatches or earlier `problems`. Then it returns
    /// them all, and changes nothing.
    pub fn restore(
        &self,
        tensors: BTreeMap<String, Tensor>,
        savers: usize,
        problems: Vec<String>,
    ) -> Result<Vec<String>> {
        let mut plan = LoadPlan::new(tensors);
        plan.problems = problems;
        self.named(Params::distinct).into_iter().try_for_each(|(name, param)| plan.param(&[name], &param))?;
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
                let stored = optimizer.take_share(&rank_prefix(saver), &mut plan)?;
                if saver % ranks() == rank() {
                    share.add(stored)?;
                }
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
}

/// A checkpoint on its way to a file.
pub(super) struct Checkpoint {
    pub record: Record,
    pub snapshot: Snapshot,
    entries: Vec<Entry>,
    /// The names of the parameters that are not frozen.
    trained: HashSet<String>,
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
    /// Writes the file, unless weights are not finite, as an assignment can make them.
    pub fn write(self, path: &Path, downloader: &mut Downloader) -> Result<()> {
        let Checkpoint { record, snapshot, entries, trained } = self;
        let metadata = [(FORMAT.key, &*FORMAT.version.to_string()), (RECORD_KEY, &record.to_json())];
        let (trained, mut start) =
            (Vec::from_iter(entries.iter().filter(|own| trained.contains(&own.name))), 0);
        file::write(path, &metadata, &entries, |sink| {
            snapshot.write_to(downloader, &mut |chunk| {
                let end = start + chunk.len();
                let first = trained.partition_point(|entry| entry.bytes.end <= start);
                for Entry { name, bytes, dtype, .. } in
                    trained[first..].iter().take_while(|own| own.bytes.start < end)
                {
                    if !is_finite(&chunk[bytes.start.max(start) - start..bytes.end.min(end) - start], *dtype)
                    {
                        let step = record.step;
                        return Err(error!(
                            Data,
                            "{name} is not finite after step {step}, so it was not saved"
                        ));
                    }
                }
                start = end;
                sink(chunk)
            })
        })
    }
}

fn read(path: &Path) -> Result<(Record, BTreeMap<String, Tensor>)> {
    let (contents, shown) = (file::read(path)?, path.display());
    let foreign = || error!(Data, "{shown}: this file is damaged, or is not a checkpoint of Hotloop's");
    if !(contents.is_checked && FORMAT.describes(path, &contents.metadata)?) {
        return Err(foreign());
    }
    let record = contents.metadata.get(RECORD_KEY).and_then(|text| Record::from_json(text));
    Ok((record.ok_or_else(foreign)?, contents.tensors))
}

/// The recipe of the newest whole checkpoint in a folder that no run has taken yet.
pub(super) fn newest_settings(folder: &Path) -> Result<Option<Settings>> {
    let paths = if folder.is_dir() { checkpoints_in(folder)? } else { Vec::new() };
    Ok(paths.iter().find_map(|path| Some(read(path).ok()?.0.recipe)))
}

/// Reads the newest whole checkpoint; none if the folder has no checkpoint at all.
pub(super) fn newest(folder: &Folder) -> Result<Option<Found>> {
    let (mut damaged, mut reasons) = (Vec::new(), Vec::new());
    for path in folder.checkpoints()? {
        match read(&path) {
            Ok((record, tensors)) => {
                reasons.iter().for_each(|reason| log::warn!("{reason}; falling back to {}", path.display()));
                return Ok(Some(Found { path, record, tensors, damaged }));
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
