//! The thread's modes: training or evaluating, tracking gradients, and the precision of matmuls.

use std::cell::Cell;
use std::marker::PhantomData;

/// Settings of the calling thread that change what operations do. A step is recorded for each set.
///
/// ```
/// # use hotloop_math::Modes;
/// let _modes = Modes::current().with_tf32(true).enter();
/// assert!(Modes::current().tf32);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Modes {
    /// Whether layers such as dropout behave as in training. On at first.
    pub training: bool,
    /// Whether operations remember how to find their gradients. On at first.
    pub gradients: bool,
    /// Whether a GPU may round the operands of f32 matmuls to TF32's 10 bits. Off at first.
    pub tf32: bool,
    /// Whether a recorded step may round the operands of large bf16 matmuls, and of their gradients' matmuls, to fp8. Off
    /// at first. Layers whose precision is fp8 turn it on for themselves.
    pub fp8: bool,
    /// Whether libraries keep to algorithms whose results repeat bit for bit. On at first.
    pub deterministic: bool,
}

thread_local! {
    static MODES: Cell<Modes> = const { Cell::new(Modes { training: true, gradients: true, tf32: false, fp8: false, deterministic: true }) };
}

impl Modes {
    /// The calling thread's modes.
    #[inline]
    pub fn current() -> Modes {
        MODES.get()
    }

    /// These modes, with [`training`](Self::training) set.
    pub fn with_training(self, training: bool) -> Modes {
        Modes { training, ..self }
    }

    /// These modes, with [`gradients`](Self::gradients) set.
    pub fn with_gradients(self, gradients: bool) -> Modes {
        Modes { gradients, ..self }
    }

    /// These modes, with [`tf32`](Self::tf32) set.
    pub fn with_tf32(self, tf32: bool) -> Modes {
        Modes { tf32, ..self }
    }

    /// These modes, with [`fp8`](Self::fp8) set.
    pub fn with_fp8(self, fp8: bool) -> Modes {
        Modes { fp8, ..self }
    }

    /// These modes, with [`deterministic`](Self::deterministic) set.
    pub fn with_deterministic(self, deterministic: bool) -> Modes {
        Modes { deterministic, ..self }
    }

    /// Makes these the calling thread's modes until the guard is dropped.
    pub fn enter(self) -> ModesGuard {
        ModesGuard { previous: MODES.replace(self), not_send: PhantomData }
    }
}

/// Stops tracking gradients on this thread until the guard is dropped.
pub fn no_grad() -> ModesGuard {
    Modes::current().with_gradients(false).enter()
}

/// Makes layers behave as in evaluation on this thread until the guard is dropped. Gradients are still tracked.
pub fn eval_mode() -> ModesGuard {
    Modes::current().with_training(false).enter()
}

/// Puts the thread's earlier [`Modes`] back when dropped.
#[must_use = "the modes end when the guard is dropped"]
pub struct ModesGuard {
    previous: Modes,
    not_send: PhantomData<*const ()>,
}

impl Drop for ModesGuard {
    fn drop(&mut self) {
        MODES.set(self.previous);
    }
}
