//! Regions and imports, and the operations on one range or one word.

use peal::{Compare, SignalOp};
use pyo3::prelude::*;

use crate::call::{call, duration, wait};
use crate::connection::raw_stream;
use crate::slot::{Shared, Source, handle_bytes};

#[pyclass(frozen, module = "peal._core")]
pub struct Region(pub Source<peal::Region, peal::Window>);

#[pyclass(frozen, module = "peal._core")]
pub struct Import(pub Source<peal::Import, peal::Window>);

/// Keeps memory in place for a tensor, even after its region or import has been closed.
#[pyclass(frozen, module = "peal._core")]
pub struct Hold(#[allow(dead_code, reason = "it is only dropped")] pub Box<dyn Send + Sync>);

/// An import, an offset, whether to add, and a value.
pub type SignalArgument = (Py<Import>, u64, bool, u64);

pub struct Signal {
    pub import: Shared<peal::Import, peal::Window>,
    pub offset: u64,
    pub op: SignalOp,
    pub value: u64,
}

impl Signal {
    pub fn new(py: Python<'_>, (import, offset, adds, value): SignalArgument) -> PyResult<Self> {
        let op = if adds { SignalOp::Add } else { SignalOp::Set };
        Ok(Self { import: import.get().0.get(py)?, offset, op, value })
    }
}

#[pymethods]
impl Region {
    /// Its address, its length, its kind of memory, and whether that is the host's.
    fn describe(&self, py: Python<'_>) -> PyResult<(usize, u64, String, bool)> {
        self.0.get(py).map(|it| (it.as_ptr() as usize, it.len(), it.kind().to_string(), it.kind().is_host()))
    }

    fn handle(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        Ok(handle_bytes(self.0.get(py)?.handle()))
    }

    fn hold(&self, py: Python<'_>) -> PyResult<Hold> {
        Ok(Hold(Box::new(self.0.get(py)?)))
    }

    fn key(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        let region = self.0.get(py)?;
        call(py, || region.key())
    }

    fn read_signal(&self, py: Python<'_>, offset: u64) -> PyResult<u64> {
        let region = self.0.get(py)?;
        call(py, || region.signal_read(offset))
    }

    fn write(&self, py: Python<'_>, offset: u64, bytes: &[u8]) -> PyResult<()> {
        let region = self.0.get(py)?;
        call(py, || region.write(offset, bytes))
    }

    fn wait_signal(
        &self,
        py: Python<'_>,
        awaited: (u64, u32, u64),
        timeout: f64,
        stream: Option<usize>,
    ) -> PyResult<Option<u64>> {
        let (offset, compare, value) = awaited;
        let (region, compare) = (self.0.get(py)?, call(py, || Ok(Compare::from_code(compare)?))?);
        let Some(stream) = stream else {
            return wait(py, timeout, |left| region.wait_signal(offset, compare, value, left).map(Some));
        };
        // SAFETY: the package passes a live stream, and the region ends only after the GPU's queued work.
        call(py, || unsafe {
            region.stream_wait_signal(offset, compare, value, duration(timeout), raw_stream(stream))
        })?;
        Ok(None)
    }

    fn stream_wait_count(&self, py: Python<'_>, counted: (u64, u64, u64), timeout: f64, stream: usize) -> PyResult<()> {
        let (offset, count_offset, step) = counted;
        let region = self.0.get(py)?;
        // SAFETY: as in `wait_signal`.
        call(py, || unsafe {
            region.stream_wait_count(offset, count_offset, step, duration(timeout), raw_stream(stream))
        })
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.0.close(py, peal::Region::destroy)
    }
}

#[pymethods]
impl Import {
    /// Its address here or 0, its length, its path, and why it is not mapped.
    fn describe(&self, py: Python<'_>) -> PyResult<(usize, u64, &'static str, Option<String>)> {
        let import = self.0.get(py)?;
        let address = import.as_ptr().map_or(0, |start| start.as_ptr() as usize);
        Ok((address, import.len(), import.path().name(), import.why_not_mapped().map(Into::into)))
    }

    fn handle(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        Ok(handle_bytes(self.0.get(py)?.handle()))
    }

    fn hold(&self, py: Python<'_>) -> PyResult<Hold> {
        Ok(Hold(Box::new(self.0.get(py)?)))
    }

    fn stream_put(
        &self,
        py: Python<'_>,
        ranges: (u64, Py<Region>, u64, u64),
        signal: Option<SignalArgument>,
        channel: u32,
        stream: usize,
    ) -> PyResult<()> {
        let (there, local, here, bytes) = ranges;
        let (import, local) = (self.0.get(py)?, local.get().0.get(py)?);
        let signal = signal.map(|signal| Signal::new(py, signal)).transpose()?;
        // SAFETY: the package passes a live stream, and the objects end only after the GPU's queued work.
        call(py, || unsafe {
            let stream = raw_stream(stream);
            match &signal {
                None => import.stream_put(there, &local, here, bytes, channel, stream),
                Some(Signal { import: signal, offset, op, value }) => {
                    import.stream_put_signal(there, &local, here, bytes, signal, *offset, *op, *value, channel, stream)
                }
            }
        })
    }

    fn stream_get(
        &self,
        py: Python<'_>,
        ranges: (u64, Py<Region>, u64, u64),
        channel: u32,
        stream: usize,
    ) -> PyResult<()> {
        let (there, local, here, bytes) = ranges;
        let (import, local) = (self.0.get(py)?, local.get().0.get(py)?);
        // SAFETY: as in `stream_put`.
        call(py, || unsafe { local.stream_get(here, &import, there, bytes, channel, raw_stream(stream)) })
    }

    #[staticmethod]
    fn stream_signal(py: Python<'_>, signal: SignalArgument, channel: u32, stream: usize) -> PyResult<()> {
        let Signal { import, offset, op, value } = &Signal::new(py, signal)?;
        // SAFETY: as in `stream_put`.
        call(py, || unsafe { import.stream_signal(*offset, *op, *value, channel, raw_stream(stream)) })
    }

    fn fetch_add(&self, py: Python<'_>, offset: u64, value: u64, channel: u32) -> PyResult<u64> {
        self.0.get(py)?.call_aside(py, move |import| import.fetch_add(offset, value, channel))
    }

    fn compare_swap(&self, py: Python<'_>, offset: u64, expected: u64, value: u64, channel: u32) -> PyResult<u64> {
        self.0.get(py)?.call_aside(py, move |import| import.compare_swap(offset, expected, value, channel))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.0.close(py, peal::Import::release)
    }
}
