//! A rank's connection to the others of a data-parallel job.

use std::panic::resume_unwind;

use hotloop::hl::collective::{Communicator, Placement, Seat};
use pyo3::prelude::*;

use crate::error::{Result, invalid};
use crate::memory::device_of;

#[pyclass(frozen, from_py_object, module = "hotloop._native")]
#[derive(Clone)]
pub struct Rank(pub Communicator);

#[pymethods]
impl Rank {
    /// How many processes a launcher has started.
    #[staticmethod]
    fn launched() -> Result<usize> {
        Ok(Placement::from_environment()?.map_or(1, |placement| placement.ranks))
    }

    /// Joins those, on the GPU of this index.
    #[staticmethod]
    fn of_process(py: Python<'_>, gpu: Option<u32>) -> Result<Rank> {
        let placement =
            Placement::from_environment()?.ok_or_else(|| invalid("no launcher started this process"))?;
        let seat = Seat::for_process(placement, Some(device_of(gpu)))?;
        Ok(Rank(py.detach(|| seat.join())?))
    }

    /// A whole job, for as many threads of this process on one device. It is how ranks are tested with no GPUs.
    #[staticmethod]
    fn of_threads(gpu: Option<u32>, count: usize) -> Result<Vec<Rank>> {
        let seats = Seat::for_threads(&vec![device_of(gpu); count])?;
        let threads = Vec::from_iter(seats.into_iter().map(|seat| std::thread::spawn(|| seat.join())));
        let joined = threads.into_iter().map(|own| own.join().unwrap_or_else(|panic| resume_unwind(panic)));
        joined.map(|own| Ok(Rank(own?))).collect()
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }
}
