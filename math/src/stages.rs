//! Writing an operation as several expressions and reductions. They run as one kernel where they can, in eager code too.

use std::cell::RefCell;
use std::sync::Arc;

use hotloop_hl::{Device, Result, Worker};
use hotloop_kernels::ops::elementwise::fused::{FusedReduction, Member};
use hotloop_kernels::ops::elementwise::{Builder, Combine, Elementwise, Term};
use hotloop_kernels::{Call, DType, Dims, View, Views};
use rustc_hash::FxHashMap;

use crate::Tensor;
use crate::dispatch::{dispatch, only};
use crate::formula::{common_shape, order_to_follow};
use crate::site::caller;

/// What a stage can read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Value {
    Number(f64),
    /// An input, or an earlier stage's result.
    Array(usize, DType),
}

/// Gives a stage its operands, and notes which they are.
#[derive(Default)]
pub(crate) struct Reader {
    builder: Builder,
    arrays: RefCell<Vec<usize>>,
}

impl Reader {
    /// The element of `value`, broadcast.
    pub fn get(&self, value: Value) -> Term<'_> {
        let (array, dtype) = match value {
            Value::Number(number) => return self.builder.number(number),
            Value::Array(array, dtype) => (array, dtype),
        };
        let mut arrays = self.arrays.borrow_mut();
        let position = arrays.iter().position(|&known| known == array).unwrap_or_else(|| {
            arrays.push(array);
            arrays.len() - 1
        });
        self.builder.input(position, dtype)
    }
}

pub(crate) struct Stages {
    name: &'static str,
    device: Device,
    reduced_axes: Dims,
    views: Vec<View>,
    /// The arrays that exist so far.
    tensors: FxHashMap<usize, Tensor>,
    /// Each stage's call, inputs and result.
    stages: Vec<(Call, Vec<usize>, [usize; 1])>,
}

impl Stages {
    /// For tensors like this one, whose axes from `first` on are reduced.
    pub fn new(name: &'static str, like: &Tensor, first: usize) -> Stages {
        let (device, reduced_axes) = (like.device(), (first..like.rank()).collect());
        Stages {
            name,
            device,
            reduced_axes,
            views: Vec::new(),
            tensors: FxHashMap::default(),
            stages: Vec::new(),
        }
    }

    pub fn input(&mut self, tensor: &Tensor) -> Value {
        self.tensors.insert(self.views.len(), tensor.detach());
        self.array(tensor.view.clone())
    }

    fn array(&mut self, view: View) -> Value {
        let value = Value::Array(self.views.len(), view.dtype());
        self.views.push(view);
        value
    }

    /// Adds a stage that stores `expression` as `dtype`, laid out as the first operand that repeats nothing.
    #[track_caller]
    pub fn map(&mut self, dtype: DType, expression: impl FnOnce(&Reader) -> Term<'_>) -> Result<Value> {
        self.push(dtype, None, expression)
    }

    /// Adds a stage that combines `expression` in f32. The reduced axes keep size 1.
    #[track_caller]
    pub fn reduce(
        &mut self,
        combine: Combine,
        expression: impl FnOnce(&Reader) -> Term<'_>,
    ) -> Result<Value> {
        self.push(DType::F32, Some(combine), expression)
    }

    #[track_caller]
    fn push(
        &mut self,
        dtype: DType,
        combine: Option<Combine>,
        expression: impl FnOnce(&Reader) -> Term<'_>,
    ) -> Result<Value> {
        let reader = Reader::default();
        let (result, arrays) = (expression(&reader), reader.arrays.take());
        let views = arrays.iter().map(|&array| &self.views[array]);
        let shape = common_shape(views.clone())?;
        let views = views.map(|view| view.broadcast_to(&shape)).collect::<Result<Views>>()?;
        let op = Elementwise::new(self.name, &shape, &reader.builder, &[(result, dtype)]);
        let op = op.in_order(views.iter().find_map(order_to_follow).unwrap_or_default());
        let op = combine.into_iter().fold(op, |op, combine| op.reduced(combine, &self.reduced_axes));
        let call = Call::new(Arc::new(op), views, caller())?;
        let view = call.outputs()[0].clone();
        self.stages.push((call, arrays, [self.views.len()]));
        Ok(self.array(view))
    }

    /// Runs the stages, and returns these results of theirs.
    #[track_caller]
    pub fn run(mut self, wanted: &[Value]) -> Result<Vec<Tensor>> {
        let is_wanted = |array: usize| wanted.contains(&Value::Array(array, self.views[array].dtype()));
        let members = self.stages.iter().map(|(call, inputs, results)| Member { call, inputs, results });
        let target = Worker::stream_on(self.device)?.gpu().map(|gpu| gpu.target());
        let fused = (self.stages.len() > 1)
            .then(|| FusedReduction::new(&Vec::from_iter(members), is_wanted, target, None));
        if let Some(fused) = fused.flatten().filter(|fused| fused.sum_parts().is_none()) {
            let inputs = fused.inputs().map(|(array, view)| (&self.tensors[&array].data, view.clone()));
            let ((data, views), stored): ((Vec<_>, Views), Vec<_>) =
                (inputs.unzip(), fused.stored().collect());
            let results = dispatch(Arc::new(fused), views, &data, &[], self.device)?;
            self.tensors.extend(stored.into_iter().zip(results));
        } else {
            for (call, inputs, [result]) in &self.stages {
                let data = Vec::from_iter(inputs.iter().map(|array| &self.tensors[array].data));
                let own = only(dispatch(call.op().clone(), call.inputs().into(), &data, &[], self.device)?)?;
                self.tensors.insert(*result, own);
            }
        }
        let tensor = |value: &Value| match value {
            Value::Array(array, _) => self.tensors.remove(array),
            Value::Number(_) => None,
        };
        Ok(wanted.iter().filter_map(tensor).collect())
    }
}
