//! Groups and windows. Their collective calls stay on the caller's thread, where the launcher's all-gather expects to run.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use peal::{Communicator, Error, Result, Status};
use peal_ep::AllGather;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::call::{call, duration, wait};
use crate::connection::{Connection, raw_stream};
use crate::context::Context;
use crate::memory::{Import, Region};
use crate::slot::{Slot, Source, Whole, handle_bytes};

impl Whole<peal::Connection> for Communicator {
    fn part(&self, rank: usize) -> &peal::Connection {
        &self.connections()[rank]
    }
}

impl Whole<peal::Import> for peal::Window {
    fn part(&self, rank: usize) -> &peal::Import {
        &self.imports()[rank]
    }
}

impl Whole<peal::Region> for peal::Window {
    fn part(&self, _: usize) -> &peal::Region {
        self.region()
    }
}

/// What the all-gather has raised, for the collective call to raise in turn.
#[derive(Clone, Default)]
pub struct Raised(Arc<Mutex<Option<PyErr>>>);

impl Raised {
    fn swap(&self, error: Option<PyErr>) -> Option<PyErr> {
        std::mem::replace(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner), error)
    }

    /// `all_gather` takes this rank's bytes, and gives all the ranks', end to end.
    pub fn gather_by(&self, all_gather: Py<PyAny>) -> impl AllGather + use<> {
        let keeper = self.clone();
        move |mine: &[u8], all: &mut [u8]| {
            Python::attach(|py| {
                let gathered = all_gather.bind(py).call1((mine,)).and_then(|it| Ok(it.cast_into::<PyBytes>()?));
                let gathered = gathered.map_err(|error| {
                    keeper.swap(Some(error));
                    Error::new(Status::Aborted, "it raised an exception")
                })?;
                if gathered.as_bytes().len() != all.len() {
                    return Err(Error::new(Status::InvalidArgument, "it did not return each rank's bytes"));
                }
                all.copy_from_slice(gathered.as_bytes());
                Ok(())
            })
        }
    }

    pub fn or(&self, error: PyErr) -> PyErr {
        self.swap(None).unwrap_or(error)
    }

    pub fn call<T: Send>(&self, py: Python<'_>, collective: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
        call(py, collective).map_err(|error| self.or(error))
    }
}

#[pyclass(frozen, module = "peal._core")]
pub struct Group {
    slot: Arc<Slot<Communicator>>,
    raised: Raised,
}

impl Group {
    fn window(
        &self,
        py: Python<'_>,
        make: impl FnOnce(&Communicator) -> Result<peal::Window> + Send,
    ) -> PyResult<Window> {
        let group = self.slot.get(py)?;
        self.raised.call(py, || Ok(Window(Arc::new(Slot::new(&group.context, make(&group)?)))))
    }
}

#[pymethods]
impl Group {
    #[new]
    fn new(py: Python<'_>, context: &Context, rank: u32, size: u32, all_gather: Py<PyAny>) -> PyResult<Self> {
        let (context, raised) = (context.slot.get(py)?, Raised::default());
        let gather = raised.gather_by(all_gather);
        let group = raised.call(py, || Communicator::new(&context, rank, size, gather))?;
        Ok(Self { slot: Arc::new(Slot::new(&context, group)), raised })
    }

    fn connection(&self, rank: usize) -> Connection {
        Connection(Source::Part(self.slot.clone(), rank))
    }

    fn handle(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        Ok(handle_bytes(self.slot.get(py)?.handle()))
    }

    fn alloc_window(&self, py: Python<'_>, bytes: u64) -> PyResult<Window> {
        self.window(py, |group| group.alloc_window(bytes))
    }

    fn register_window(&self, py: Python<'_>, address: usize, bytes: u64, owner: Py<PyAny>) -> PyResult<Window> {
        // SAFETY: the package passes the memory that `owner` keeps allocated.
        self.window(py, |group| unsafe { group.register_window_owned(address as *mut u8, bytes, owner) })
    }

    fn barrier(&self, py: Python<'_>, number: u32, timeout: f64, stream: Option<usize>) -> PyResult<()> {
        /// How long a rank that has passed gives its own arrival to go out.
        const LINGER: Duration = Duration::from_secs(1);
        let group = self.slot.get(py)?;
        if let Some(stream) = stream {
            // SAFETY: the package passes a live stream, and the group ends only after the GPU's queued work.
            return call(py, || unsafe { group.stream_barrier(number, duration(timeout), raw_stream(stream)) });
        }
        wait(py, timeout, |left| group.barrier(left))?;
        // A poll leaves the barrier no time for this, and the process may be about to exit.
        py.detach(|| group.connections().iter().for_each(|peer| _ = peer.flush(0, LINGER)));
        Ok(())
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.slot.close(py, Communicator::destroy)
    }
}

#[pyclass(frozen, module = "peal._core")]
pub struct Window(Arc<Slot<peal::Window>>);

#[pymethods]
impl Window {
    fn region(&self) -> Region {
        Region(Source::Part(self.0.clone(), 0))
    }

    fn at(&self, rank: usize) -> Import {
        Import(Source::Part(self.0.clone(), rank))
    }

    fn handle(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        Ok(handle_bytes(self.0.get(py)?.handle()))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.0.close(py, peal::Window::destroy)
    }
}
