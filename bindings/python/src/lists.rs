//! Lists, prepared lists and requests. Arrays come as bytes, since the stable ABI of Python 3.10 has no buffers.

use std::time::Duration;

use peal::{Error, HostElement, HostGetElement, ListOptions, Posted, Result, Status};
use pyo3::prelude::*;
use zerocopy::{FromBytes, Immutable, KnownLayout};

use crate::call::{call, wait};
use crate::connection::{Connection, raw_stream};
use crate::context::Context;
use crate::memory::{Import, Region, Signal, SignalArgument};
use crate::slot::Slot;

/// A channel, a signal and a notification.
type OptionsArgument = (u32, Option<SignalArgument>, Option<Vec<u8>>);

struct Options {
    channel: u32,
    signal: Option<Signal>,
    notification: Option<Vec<u8>>,
}

impl Options {
    fn new(py: Python<'_>, (channel, signal, notification): OptionsArgument) -> PyResult<Self> {
        Ok(Self { channel, signal: signal.map(|signal| Signal::new(py, signal)).transpose()?, notification })
    }

    fn borrow(&self) -> ListOptions<'_> {
        let mut options = ListOptions::default().channel(self.channel);
        if let Some(Signal { import, offset, op, value }) = &self.signal {
            options = options.signal(import, *offset, *op, *value);
        }
        self.notification.iter().fold(options, |options, bytes| options.notification(bytes))
    }

    fn start(&self, py: Python<'_>, start: impl FnOnce(ListOptions) -> Result<Posted> + Send) -> PyResult<Request> {
        let request = call(py, || start(self.borrow().no_immediate_completion()))?.request;
        Ok(Request(request.expect("the option asks for one")))
    }
}

fn array<T: FromBytes + Immutable + KnownLayout>(bytes: &[u8]) -> Result<&[T]> {
    if bytes.is_empty() {
        return Ok(&[]);
    }
    <[T]>::ref_from_bytes(bytes).map_err(|_| Error::new(Status::Internal, "an array's bytes are misaligned"))
}

#[pyclass(frozen, module = "peal._core")]
pub struct PreparedList(Slot<peal::PreparedList>);

#[pymethods]
impl PreparedList {
    /// Each row has a region's index, an offset and a length.
    #[staticmethod]
    fn local(py: Python<'_>, context: &Context, regions: Vec<Py<Region>>, rows: &[u8]) -> PyResult<Self> {
        let regions = regions.iter().map(|it| it.get().0.get(py)).collect::<PyResult<Vec<_>>>()?;
        let (context, page) = (context.slot.get(py)?, |row: &[u64; 3]| (&*regions[row[0] as usize], row[1], row[2]));
        call(py, || Ok(Self(Slot::new(&context, context.prepare(array(rows)?.iter().map(page))?))))
    }

    /// The same for imports.
    #[staticmethod]
    fn remote(py: Python<'_>, connection: &Connection, imports: Vec<Py<Import>>, rows: &[u8]) -> PyResult<Self> {
        let imports = imports.iter().map(|it| it.get().0.get(py)).collect::<PyResult<Vec<_>>>()?;
        let (peer, page) = (connection.0.get(py)?, |row: &[u64; 3]| (&*imports[row[0] as usize], row[1], row[2]));
        call(py, || Ok(Self(Slot::new(peer.context(), peer.prepare(array(rows)?.iter().map(page))?))))
    }

    fn transfer(
        &self,
        py: Python<'_>,
        dst_indices: &[u8],
        src: &Self,
        src_indices: &[u8],
        options: OptionsArgument,
    ) -> PyResult<Request> {
        let (dst, src) = (self.0.get(py)?, src.0.get(py)?);
        Options::new(py, options)?
            .start(py, |options| dst.transfer(array(dst_indices)?, &src, array(src_indices)?, options))
    }

    fn stream_transfer(
        &self,
        py: Python<'_>,
        src: &Self,
        indices: (usize, usize, u32),
        options: OptionsArgument,
        stream: usize,
    ) -> PyResult<()> {
        let (to, from, count) = indices;
        let (dst, src, options) = (self.0.get(py)?, src.0.get(py)?, Options::new(py, options)?);
        // SAFETY: the package passes a live stream and the GPU's arrays of that length, and the objects end only after
        // the GPU's queued work.
        call(py, || unsafe {
            dst.stream_transfer(to as _, &src, from as _, count, options.borrow(), raw_stream(stream))
        })
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.0.close(py, |_| Ok(()))
    }
}

#[pyclass(frozen, module = "peal._core")]
pub struct Request(peal::Request);

#[pymethods]
impl Request {
    /// Starts a list. Each row has an import's index and offset, a region's index and offset, and a length.
    #[staticmethod]
    fn start(
        py: Python<'_>,
        connection: &Connection,
        objects: (Vec<Py<Import>>, Vec<Py<Region>>),
        rows: &[u8],
        is_get: bool,
        options: OptionsArgument,
    ) -> PyResult<Self> {
        let (imports, regions) = objects;
        let imports = imports.iter().map(|it| it.get().0.get(py)).collect::<PyResult<Vec<_>>>()?;
        let regions = regions.iter().map(|it| it.get().0.get(py)).collect::<PyResult<Vec<_>>>()?;
        let connection = connection.0.get(py)?;
        let put = |&[import, dst_offset, region, src_offset, bytes]: &[u64; 5]| HostElement {
            dst: &imports[import as usize],
            dst_offset,
            src: &regions[region as usize],
            src_offset,
            bytes,
        };
        let get = |&[import, src_offset, region, dst_offset, bytes]: &[u64; 5]| {
            let (dst, src) = (&*regions[region as usize], &*imports[import as usize]);
            HostGetElement { dst, dst_offset, src, src_offset, bytes }
        };
        Options::new(py, options)?.start(py, |options| {
            let rows = array(rows)?.iter();
            match is_get {
                true => connection.get_list(&Vec::from_iter(rows.map(get)), options),
                false => connection.put_list(&Vec::from_iter(rows.map(put)), options),
            }
        })
    }

    /// Raises its failure, if it has ended with one.
    fn is_done(&self, py: Python<'_>) -> PyResult<bool> {
        call(py, || {
            let polled = peal::Request::wait_any([&self.0], Duration::ZERO);
            match self.0.outcome() {
                Some(outcome) => outcome.map(|()| true),
                None => polled
                    .map(|_| false)
                    .or_else(|it| if it.status() == Status::TimedOut { Ok(false) } else { Err(it) }),
            }
        })
    }

    /// Its bytes, its elements, and the seconds until it was posted and until it was complete.
    fn stats(&self, py: Python<'_>) -> PyResult<(u64, u64, Option<f64>, Option<f64>)> {
        let (stats, seconds) = (call(py, || self.0.stats())?, |time: Duration| time.as_secs_f64());
        Ok((stats.bytes, stats.elements, stats.posted.map(seconds), stats.completed.map(seconds)))
    }
}

/// The position of a request that has ended, well or not.
#[pyfunction]
pub fn wait_any(py: Python<'_>, requests: Vec<Py<Request>>, timeout: f64) -> PyResult<usize> {
    let requests = Vec::from_iter(requests.iter().map(|request| &request.get().0));
    wait(py, timeout, |left| peal::Request::wait_any(requests.iter().copied(), left))
}
