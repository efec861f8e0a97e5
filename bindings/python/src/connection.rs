//! A connection.

use peal::RawStream;
use pyo3::prelude::*;

use crate::call::{call, duration, wait};
use crate::memory::Import;
use crate::slot::{Slot, Source, handle_bytes};

#[pyclass(frozen, module = "peal._core")]
pub struct Connection(pub Source<peal::Connection, peal::Communicator>);

pub fn raw_stream(stream: usize) -> RawStream {
    RawStream::from(stream as *mut std::ffi::c_void)
}

#[pymethods]
impl Connection {
    /// The peer's name and id, and the path.
    fn describe(&self, py: Python<'_>) -> PyResult<(String, u64, &'static str)> {
        self.0.get(py).map(|it| (it.peer_name().into(), it.peer_id(), it.path().name()))
    }

    fn handle(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        Ok(handle_bytes(self.0.get(py)?.handle()))
    }

    fn import_key(&self, py: Python<'_>, key: Vec<u8>) -> PyResult<Import> {
        let connection = self.0.get(py)?;
        let context = connection.context().clone();
        connection.call_aside(py, move |it| Ok(Import(Source::Own(Slot::new(&context, it.import(&key)?)))))
    }

    fn flush(&self, py: Python<'_>, channel: u32, timeout: f64, stream: Option<usize>) -> PyResult<()> {
        let connection = self.0.get(py)?;
        let Some(stream) = stream else { return wait(py, timeout, |left| connection.flush(channel, left)) };
        // SAFETY: the package passes a live stream, and the connection ends only after the GPU's queued work.
        call(py, || unsafe { connection.stream_flush(channel, duration(timeout), raw_stream(stream)) })
    }

    fn has_failed(&self, py: Python<'_>) -> PyResult<bool> {
        let connection = self.0.get(py)?;
        call(py, || Ok(connection.failure()?.is_some()))
    }

    fn notify(&self, py: Python<'_>, bytes: &[u8]) -> PyResult<()> {
        let connection = self.0.get(py)?;
        call(py, || connection.notify(bytes))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.0.close(py, peal::Connection::disconnect)
    }
}
