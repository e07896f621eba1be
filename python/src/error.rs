//! Hotloop's errors as Python exceptions, and Python's exceptions on their way through Hotloop.

use std::cell::Cell;

use hotloop::ErrorKind;
use pyo3::exceptions::{PyMemoryError, PyRuntimeError};
use pyo3::prelude::*;

pyo3::create_exception!(hotloop, Error, PyRuntimeError, "Hotloop could not do what was asked.");
pyo3::create_exception!(hotloop, DataError, Error, "A step met bad data, and changed nothing.");

thread_local! {
    /// What a callback has raised, while the error that stands for it travels up.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

pub struct Failure(PyErr);

pub type Result<T> = std::result::Result<T, Failure>;

impl From<hotloop::Error> for Failure {
    fn from(error: hotloop::Error) -> Failure {
        Failure(RAISED.take().unwrap_or_else(|| match error.kind() {
            ErrorKind::Data => DataError::new_err(error.to_string()),
            ErrorKind::OutOfMemory => PyMemoryError::new_err(error.to_string()),
            _ => Error::new_err(error.to_string()),
        }))
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Failure {
        Failure(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> PyErr {
        failure.0
    }
}

pub fn invalid(message: impl Into<String>) -> hotloop::Error {
    hotloop::Error::new(ErrorKind::Invalid, message)
}

/// Calls Python from inside Hotloop. An exception comes out unchanged where Python called Hotloop.
pub fn call_back<T>(call: impl FnOnce(Python<'_>) -> PyResult<T>) -> hotloop::Result<T> {
    Python::attach(call).map_err(|raised| {
        RAISED.set(Some(raised));
        invalid("Python raised an exception")
    })
}
