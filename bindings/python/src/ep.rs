//! Expert dispatch and combine. The package passes arrays that it has checked, and keeps them until their kernels have
//! run.

use std::ffi::c_void;
use std::sync::{Mutex, PoisonError};

use peal::Result;
use peal_ep::{Combine, Dispatch, Format, Sent, Shape};
use pyo3::prelude::*;

use crate::call::call;
use crate::context::Context;
use crate::group::Raised;
use crate::memory::Hold;
use crate::slot::Slot;

/// The most tokens, the hidden size, and the experts.
type Sizes = (u32, u32, u32);

fn shape((max_tokens, hidden, experts): Sizes) -> Shape {
    Shape { max_tokens, hidden, experts }
}

#[pyfunction]
pub fn expert_bytes(py: Python<'_>, sizes: Sizes, ranks: u32) -> PyResult<u64> {
    call(py, || peal_ep::buffer_bytes(shape(sizes), ranks))
}

struct Buffer {
    mutex: Mutex<peal_ep::Buffer>,
}

#[pyclass(frozen, module = "peal._core")]
pub struct ExpertBuffer(Slot<Buffer>);

impl ExpertBuffer {
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut peal_ep::Buffer) -> Result<T> + Send,
    ) -> PyResult<T> {
        let buffer = self.0.get(py)?;
        call(py, || work(&mut buffer.mutex.lock().unwrap_or_else(PoisonError::into_inner)))
    }
}

#[pymethods]
impl ExpertBuffer {
    #[new]
    fn new(
        py: Python<'_>,
        context: &Context,
        rank: u32,
        ranks: u32,
        bytes: u64,
        may_shrink: bool,
        all_gather: Py<PyAny>,
    ) -> PyResult<Self> {
        let (context, raised) = (context.slot.get(py)?, Raised::default());
        let gather = raised.gather_by(all_gather);
        let buffer = raised.call(py, || peal_ep::Buffer::new(&context, rank, ranks, bytes, may_shrink, gather))?;
        Ok(Self(Slot::new(&context, Buffer { mutex: Mutex::new(buffer) })))
    }

    fn rejoin(&self, py: Python<'_>, all_gather: Py<PyAny>) -> PyResult<()> {
        let raised = Raised::default();
        let gather = raised.gather_by(all_gather);
        self.call(py, |buffer| buffer.rejoin(gather)).map_err(|error| raised.or(error))
    }

    fn handle_bytes(&self, py: Python<'_>, sizes: Sizes) -> PyResult<u64> {
        self.call(py, |buffer| buffer.handle_bytes(shape(sizes)))
    }

    /// `arrays` are the addresses of the operands, in their order.
    fn dispatch(
        &self,
        py: Python<'_>,
        sizes: Sizes,
        format: usize,
        choices: (u32, u32),
        arrays: [usize; 6],
        stream: usize,
    ) -> PyResult<u64> {
        self.call(py, |buffer| {
            let [x, expert_ids, received, scales, counts, handle] = arrays.map(|address| address as *mut c_void);
            let (shape, format, (tokens, top_k)) = (shape(sizes), Format::ALL[format], choices);
            let (expert_ids, counts) = (expert_ids.cast(), counts.cast());
            let call = Dispatch { shape, format, tokens, top_k, x, expert_ids, received, scales, counts, handle };
            // SAFETY: the package passes a live stream, and arrays of these sizes. Likewise below.
            Ok(unsafe { buffer.dispatch(&call, stream as _) }?.0)
        })
    }

    fn combine(
        &self,
        py: Python<'_>,
        sizes: Sizes,
        choices: (u32, u32),
        arrays: [usize; 5],
        stream: usize,
    ) -> PyResult<u64> {
        self.call(py, |buffer| {
            let [x, expert_ids, weights, handle, out] = arrays.map(|address| address as *mut c_void);
            let (shape, (tokens, top_k), expert_ids, weights) =
                (shape(sizes), choices, expert_ids.cast(), weights.cast());
            let call = Combine { shape, tokens, top_k, x, expert_ids, weights, handle, out };
            // SAFETY: as above.
            Ok(unsafe { buffer.combine(&call, stream as _) }?.0)
        })
    }

    fn receive(&self, py: Python<'_>, step: u64, stream: usize) -> PyResult<()> {
        // SAFETY: as above.
        self.call(py, |buffer| unsafe { buffer.receive(Sent(step), stream as _) })
    }

    /// Its address, and what keeps it there.
    fn combine_buffer(&self, py: Python<'_>, sizes: Sizes, stream: usize) -> PyResult<(usize, Hold)> {
        // SAFETY: as above.
        let start =
            self.call(py, |buffer| Ok(unsafe { buffer.combine_buffer(shape(sizes), stream as _) }? as usize))?;
        Ok((start, Hold(Box::new(self.0.get(py)?))))
    }

    fn read_masks(&self, py: Python<'_>, masks: usize, stream: usize) -> PyResult<()> {
        // SAFETY: as above.
        self.call(py, |buffer| unsafe { buffer.read_masks(masks as _, stream as _) })
    }

    fn read_waits(&self, py: Python<'_>, waited_ns: usize, stream: usize) -> PyResult<()> {
        // SAFETY: as above.
        self.call(py, |buffer| unsafe { buffer.read_waits(waited_ns as _, stream as _) })
    }

    fn set_mask(&self, py: Python<'_>, rank: u32, is_masked: bool, stream: usize) -> PyResult<()> {
        // SAFETY: as above.
        self.call(py, |buffer| unsafe { buffer.set_mask(rank, is_masked, stream as _) })
    }

    fn reset(&self, py: Python<'_>, stream: usize) -> PyResult<()> {
        // SAFETY: as above.
        self.call(py, |buffer| unsafe { buffer.reset(stream as _) })
    }

    fn blocks(&self, py: Python<'_>) -> PyResult<u32> {
        self.call(py, |buffer| Ok(buffer.blocks()))
    }

    fn set_blocks(&self, py: Python<'_>, blocks: u32) -> PyResult<()> {
        self.call(py, |buffer| buffer.set_blocks(blocks))
    }

    fn path(&self, py: Python<'_>, rank: u32) -> PyResult<String> {
        self.call(py, |buffer| Ok(buffer.path(rank)?.to_string()))
    }

    fn take_failure(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, |buffer| buffer.take_failure())
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.0.close(py, |buffer| buffer.mutex.into_inner().unwrap_or_else(PoisonError::into_inner).destroy())
    }
}
