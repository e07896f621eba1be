//! Schedules of the learning rate. They are computed on the device from the step count, so a replayed
//! step follows them with no help from the host.

use std::f64::consts::PI;
use std::sync::Arc;

use hotloop_hl::Result;
use hotloop_math::{DType, Tensor};

type Custom = dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync;

/// A factor for the learning rate that depends on how many updates have been made.
#[derive(Clone, derive_more::Debug)]
#[must_use]
#[debug("{}", self.describe())]
pub struct Schedule {
    shape: Shape,
    warmup: u64,
    floor: f64,
}

#[derive(Clone)]
enum Shape {
    Constant,
    Cosine(u64),
    Linear(u64),
    Stairs(u64, f64),
    Custom(String, Arc<Custom>),
}

impl Schedule {
    fn of(shape: Shape) -> Schedule {
        Schedule { shape, warmup: 0, floor: 0.0 }
    }

    /// Always 1.
    pub fn constant() -> Schedule {
        Self::of(Shape::Constant)
    }

    /// Half a cosine wave from 1 down to the floor, which it reaches after `steps` updates, warm-up included.
    pub fn cosine(steps: u64) -> Schedule {
        Self::of(Shape::Cosine(steps))
    }

    /// A straight line from 1 down to the floor, which it reaches after `steps` updates, warm-up included.
    pub fn linear(steps: u64) -> Schedule {
        Self::of(Shape::Linear(steps))
    }

    /// Multiplied by `factor` after every `steps` updates.
    pub fn stairs(steps: u64, factor: f64) -> Schedule {
        Self::of(Shape::Stairs(steps.max(1), factor))
    }

    /// What `factor` makes of the number of updates so far, an f32 scalar.
    ///
    /// A [`Run`](crate::Run) cannot look into a function, so it compares `description` when it resumes. Put the
    /// function's constants there.
    ///
    /// ```
    /// # use hotloop::optim::Schedule;
    /// let steps = 1000.0;
    /// let schedule = Schedule::custom(format!("inverse root over {steps}"), move |done| done.div(steps)?.add(1)?.rsqrt());
    /// ```
    pub fn custom(
        description: impl Into<String>,
        factor: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Schedule {
        Self::of(Shape::Custom(description.into(), Arc::new(factor)))
    }

    /// Begins with a straight rise, in which update `i` of the first `steps` has the factor `i / steps`.
    pub fn warmup(self, steps: u64) -> Schedule {
        Schedule { warmup: steps, ..self }
    }

    /// Makes the schedule fall toward `factor`, and not toward 0.
    pub fn floor(self, factor: f64) -> Schedule {
        Schedule { floor: factor, ..self }
    }

    /// The schedule in words, which checkpoints store and compare.
    pub(super) fn describe(&self) -> String {
        let shape = match &self.shape {
            Shape::Constant => "constant".to_owned(),
            Shape::Cosine(steps) => format!("a cosine over {steps} steps"),
            Shape::Linear(steps) => format!("a line over {steps} steps"),
            Shape::Stairs(steps, factor) => format!("times {factor} every {steps} steps"),
            Shape::Custom(description, _) => format!("custom: {description}"),
        };
        format!("{shape} (warm-up {}, floor {})", self.warmup, self.floor)
    }

    /// The factor after `done` updates; none if it is always 1.
    pub(super) fn factor(&self, done: &Tensor) -> Result<Option<Tensor>> {
        let warmup = self.warmup as f64;
        let progress = |steps: u64| done.sub(warmup)?.div((steps as f64 - warmup).max(1.0))?.clamp(0.0, 1.0);
        let falling = match &self.shape {
            Shape::Constant if self.warmup == 0 => return Ok(None),
            Shape::Constant => done.cast(DType::F32)?.full_like(1)?,
            Shape::Cosine(steps) => progress(*steps)?.mul(PI)?.cos()?.add(1.0)?.mul(0.5)?,
            Shape::Linear(steps) => progress(*steps)?.neg()?.add(1.0)?,
            Shape::Stairs(steps, factor) => Tensor::map([done], DType::F32, |[done]| {
                (done * 0.0 + *factor).pow(done.quotient(*steps as i64))
            })?,
            Shape::Custom(_, factor) => factor(&done.cast(DType::F32)?)?.reshape([])?,
        };
        let factor = Tensor::map([done, &falling], DType::F32, |[done, falling]| {
            done.lt(warmup).select((done + 1.0) / warmup, falling * (1.0 - self.floor) + self.floor)
        })?;
        Ok(Some(factor))
    }
}
