//! Optimizers.

use std::collections::HashSet;
use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::sync::Arc;

use hotloop::optim::{Group, Optimizer, Rule, Schedule};
use hotloop::run::Builder;
use hotloop::{AdamW, Gradients, Params, Result, Run, Sgd};
use hotloop_hl::error;

use crate::arguments::{Setting, Settings, array, text, with};
use crate::autograd::{GRADIENTS, GradientsHandle};
use crate::handle::Handles;
use crate::params::{PARAMS, ParamsHandle, matching};
use crate::status::{Status, answer, call};
use crate::worker::placed;

/// Updates a set of parameters from their gradients.
pub struct OptimizerHandle;

/// Some of an optimizer's parameters, with settings of their own.
#[repr(C)]
pub struct ParamGroup {
    /// Chooses them by name, as for `hotloop_params_set_frozen`. Those that an earlier group has stay there.
    pub pattern: *const c_char,
    /// Of "lr" and "weight_decay". What is not set is the optimizer's.
    pub settings: *const Setting,
    /// How many settings there are.
    pub count: usize,
}

impl ParamGroup {
    /// # Safety
    /// The pattern is a C string, and there are `count` settings.
    unsafe fn read(&self, params: &Params) -> Result<Group> {
        // SAFETY: the caller's promise.
        let (pattern, settings) =
            unsafe { (text(self.pattern, "a group's pattern")?, Settings::read(self.settings, self.count)?) };
        settings.allow(&["lr", "weight_decay"])?;
        let names: HashSet<_> = matching(params, pattern)?.iter().map(|own| own.name().to_owned()).collect();
        let group =
            with(Group::new(move |param| names.contains(param.name())), settings.number("lr"), Group::lr);
        Ok(with(group, settings.number("weight_decay"), Group::weight_decay))
    }
}

/// An optimizer of any rule, with its parameters.
pub trait Trainer: Send + Sync {
    fn update(&self, gradients: Gradients) -> Result<()>;
    fn accumulate(&self, gradients: Gradients) -> Result<()>;
    fn set_lr(&self, lr: f64) -> Result<()>;
    fn run(&self) -> Builder;
}

impl<R: Rule> Trainer for (Params, Optimizer<R>) {
    fn update(&self, gradients: Gradients) -> Result<()> {
        self.1.update(gradients)
    }

    fn accumulate(&self, gradients: Gradients) -> Result<()> {
        self.1.accumulate(gradients)
    }

    fn set_lr(&self, lr: f64) -> Result<()> {
        self.1.set_lr(lr)
    }

    fn run(&self) -> Builder {
        Run::of(&self.0, &self.1)
    }
}

pub static OPTIMIZERS: Handles<OptimizerHandle, Arc<dyn Trainer>> = Handles::new("optimizer");

/// Applies the settings that all rules have.
fn finish<R: Rule>(
    params: &Params,
    optimizer: Optimizer<R>,
    settings: &Settings,
    own: &[&str],
    groups: Vec<Group>,
) -> Result<Arc<dyn Trainer>> {
    settings.allow(&[&["lr", "weight_decay", "clip_norm", "warmup_steps", "cosine_steps"], own].concat())?;
    let schedule = settings.whole("cosine_steps")?.map_or_else(Schedule::constant, Schedule::cosine);
    let optimizer = groups.into_iter().fold(optimizer, Optimizer::group);
    let optimizer = optimizer.schedule(with(schedule, settings.whole("warmup_steps")?, Schedule::warmup));
    let optimizer = with(optimizer, settings.number("lr"), Optimizer::lr);
    let optimizer = with(optimizer, settings.number("weight_decay"), Optimizer::weight_decay);
    Ok(Arc::new((params.clone(), with(optimizer, settings.number("clip_norm"), Optimizer::clip_norm))))
}

fn make(kind: &str, params: &Params, settings: &Settings, groups: Vec<Group>) -> Result<Arc<dyn Trainer>> {
    match kind {
        "adamw" => {
            let [first, second] = hotloop::optim::AdamWRule::default().betas;
            let adamw = AdamW::new(params)
                .betas(settings.number("beta1").unwrap_or(first), settings.number("beta2").unwrap_or(second));
            let adamw = with(adamw, settings.number("epsilon"), AdamW::epsilon);
            finish(params, adamw, settings, &["beta1", "beta2", "epsilon"], groups)
        }
        "sgd" => {
            let sgd = with(Sgd::new(params), settings.number("momentum"), Sgd::momentum);
            finish(
                params,
                with(sgd, settings.switch("nesterov")?, Sgd::nesterov),
                settings,
                &["momentum", "nesterov"],
                groups,
            )
        }
        _ => Err(error!(Invalid, "there is no optimizer called {kind:?}; there are \"adamw\" and \"sgd\"")),
    }
}

/// # Safety
/// `kind` is a C string, and each group can be [read](ParamGroup::read).
unsafe fn create(
    params: *mut ParamsHandle,
    kind: *const c_char,
    settings: &Settings,
    groups: &[ParamGroup],
) -> Result<*mut OptimizerHandle> {
    placed()?;
    let params = PARAMS.get(params)?;
    // SAFETY: the caller's promise.
    let (kind, groups) = unsafe {
        (text(kind, "the kind")?, groups.iter().map(|group| group.read(&params)).collect::<Result<_>>()?)
    };
    Ok(OPTIMIZERS.insert(make(kind, &params, settings, groups)?))
}

/// An optimizer of `params`, with PyTorch's defaults. Both kinds take "lr", "weight_decay", "clip_norm",
/// "warmup_steps" and "cosine_steps". "adamw" also takes "beta1", "beta2" and "epsilon", and "sgd" takes
/// "momentum" and "nesterov".
///
/// # Safety
/// `kind` is a C string, and there are `count` settings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_optimizer_create(
    params: *mut ParamsHandle,
    kind: *const c_char,
    settings: *const Setting,
    count: usize,
    optimizer: Option<&mut MaybeUninit<*mut OptimizerHandle>>,
) -> Status {
    // SAFETY: the caller's promise.
    answer(optimizer, || unsafe { create(params, kind, &Settings::read(settings, count)?, &[]) })
}

/// As `hotloop_optimizer_create`, with groups of parameters that have their own settings.
///
/// # Safety
/// `kind` and the patterns are C strings, and each array holds as much as it is said to.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_optimizer_create_with_groups(
    params: *mut ParamsHandle,
    kind: *const c_char,
    settings: *const Setting,
    count: usize,
    groups: *const ParamGroup,
    group_count: usize,
    optimizer: Option<&mut MaybeUninit<*mut OptimizerHandle>>,
) -> Status {
    // SAFETY: the caller's promise.
    answer(optimizer, || unsafe {
        create(params, kind, &Settings::read(settings, count)?, array(groups, group_count, "the groups")?)
    })
}

/// Updates the parameters from `gradients`, averaged with any that were accumulated and with other ranks'.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_optimizer_update(
    optimizer: *mut OptimizerHandle,
    gradients: *mut GradientsHandle,
) -> Status {
    call(|| placed().and(OPTIMIZERS.get(optimizer))?.update(GRADIENTS.get(gradients)?))
}

/// Keeps `gradients` for the next update, weighted by how many things their loss averaged over.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_optimizer_accumulate(
    optimizer: *mut OptimizerHandle,
    gradients: *mut GradientsHandle,
) -> Status {
    call(|| placed().and(OPTIMIZERS.get(optimizer))?.accumulate(GRADIENTS.get(gradients)?))
}

/// Changes the learning rate, which the schedule multiplies, but not that of a group with its own. Recorded steps see it.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_optimizer_set_lr(optimizer: *mut OptimizerHandle, lr: f64) -> Status {
    call(|| placed().and(OPTIMIZERS.get(optimizer))?.set_lr(lr))
}
