//! Matching stored tensors with the states that take them, so that every mismatch is known before anything changes.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use hotloop_math::collective::ShardLayout;

use super::pieces::Pieces;
use crate::{ErrorKind, Param, Result, State, Tensor};

pub(crate) struct LoadPlan {
    /// The stored tensors that nothing has taken yet.
    pub unused: BTreeMap<String, Tensor>,
    pub problems: Vec<String>,
    writes: Vec<(Tensor, Target)>,
    /// The tensors for which those above only stand in.
    pieces: Pieces,
}

enum Target {
    Param(Param),
    /// What this rank holds of one.
    Own(Param),
    State(State),
}

impl LoadPlan {
    pub fn new(tensors: BTreeMap<String, Tensor>) -> LoadPlan {
        LoadPlan { unused: tensors, problems: Vec::new(), writes: Vec::new(), pieces: Pieces::default() }
    }

    /// With further tensors, which are read only by [`own`](Self::own).
    pub fn with_pieces(mut self, pieces: Pieces) -> Result<LoadPlan> {
        self.unused.extend(pieces.stand_ins()?);
        Ok(LoadPlan { pieces, ..self })
    }

    /// The values of the `tensor` that was taken under `name`, or with a `layout` this rank's shard of them.
    pub fn own(&self, name: &str, tensor: Tensor, layout: Option<&ShardLayout>) -> Result<Tensor> {
        let whole = || layout.into_iter().try_fold(tensor, |whole, layout| layout.own(&whole));
        self.pieces.read(name, layout)?.map_or_else(whole, Ok)
    }

    /// Plans to load what this rank holds of `param`, from the tensor called `name`, which all ranks have.
    pub fn own_param(&mut self, name: &str, param: &Param) -> Result<()> {
        if let Some(tensor) = self.take(name, param.shape()) {
            self.writes.push((self.own(name, tensor, param.layout())?, Target::Own(param.clone())));
        }
        Ok(())
    }

    /// The tensor called `name`; none, and a problem, unless it is there and has `shape`.
    pub fn take(&mut self, name: &str, shape: &[usize]) -> Option<Tensor> {
        let tensor = self.unused.remove(name);
        if tensor.is_none() {
            self.problems.push(format!("{name} is missing"));
        }
        tensor.filter(|tensor| self.check_shape(name, tensor, shape))
    }

    /// Whether `tensor` has `shape`. If not, that is a problem.
    pub fn check_shape(&mut self, name: &str, tensor: &Tensor, shape: &[usize]) -> bool {
        if tensor.shape() != shape {
            self.problems.push(format!("{name} has shape {:?}, not {shape:?}", tensor.shape()));
        }
        tensor.shape() == shape
    }

    /// Takes all tensors whose names begin with `prefix`, with the rest of their names.
    pub fn take_below(&mut self, prefix: &str) -> Vec<(String, Tensor)> {
        let below = self.unused.extract_if(prefix.to_owned().., |name, _| name.starts_with(prefix));
        below.map(|(name, tensor)| (name[prefix.len()..].to_owned(), tensor)).collect()
    }

    /// Plans to load `param`, which needs only one of its `names`.
    pub fn param(&mut self, names: &[String], param: &Param) -> Result<()> {
        let mut present = Vec::from_iter(names.iter().filter(|name| self.unused.contains_key(*name)));
        if present.is_empty() {
            present.extend(names.first());
        }
        let take = |name| Some((name, self.take(String::as_str(name), param.shape())?));
        let found = Vec::from_iter(present.into_iter().filter_map(take));
        let Some(((name, tensor), others)) = found.split_first() else { return Ok(()) };
        for (other, own) in others {
            let differs = Tensor::map([own, tensor], crate::DType::Bool, |[own, first]| {
                // NaN equals NaN here.
                own.eq(own).select(own.ne(first), first.eq(first))
            })?;
            if differs.sum()?.item::<i64>()? > 0 {
                self.problems.push(format!("{name} and {other} are tied, but differ"));
            }
        }
        self.writes.push((tensor.clone(), Target::Param(param.clone())));
        Ok(())
    }

    /// Plans to load `state` from the tensor called `name`.
    pub fn state(&mut self, name: &str, state: &State) {
        if let Some(tensor) = self.take(name, state.shape()) {
            self.write(tensor, state);
        }
    }

    /// Plans to load `state` from `tensor`, which has its shape.
    pub fn write(&mut self, tensor: Tensor, state: &State) {
        self.writes.push((tensor, Target::State(state.clone())));
    }

    /// As [`apply`](Self::apply), as one piece of work, unless the tensors come from another device and this one has no
    /// room for them all, or some are sharded.
    pub fn apply_at_once(self) -> Result<()> {
        let mut writes = Vec::new();
        for (tensor, target) in &self.writes {
            match target {
                Target::Param(param) if param.layout().is_some() => return self.apply(),
                Target::Param(param) | Target::Own(param) => {
                    writes.extend(param.states().map(|state| (state, tensor)))
                }
                Target::State(state) => writes.push((state.clone(), tensor)),
            }
        }
        let is_upload = writes.iter().any(|(state, tensor)| state.device() != tensor.device());
        match State::assign_all(&Vec::from_iter(writes.iter().map(|(state, tensor)| (state, *tensor)))) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && is_upload => self.apply(),
            result => result,
        }
    }

    /// Makes the planned writes, in place.
    pub fn apply(mut self) -> Result<()> {
        // Each passes through the device. The largest goes first, so a device with no room fails before any change.
        self.writes.sort_by_key(|(tensor, _)| Reverse(tensor.len() * tensor.dtype().size()));
        self.writes.into_iter().try_for_each(|(tensor, target)| match target {
            Target::Param(param) => param.assign(&tensor.to_device(param.master_state().device())?),
            Target::Own(param) => param.assign_own(&tensor.to_device(param.master_state().device())?),
            Target::State(state) => state.assign(&tensor.to_device(state.device())?),
        })
    }
}
