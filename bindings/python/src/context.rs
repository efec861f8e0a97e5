//! A context.

use peal::Config;
use pyo3::prelude::*;

use crate::call::{call, call_aside};
use crate::connection::{Connection, raw_stream};
use crate::logging;
use crate::memory::Region;
use crate::slot::{Slot, Source};

#[pyclass(frozen, module = "peal._core")]
pub struct Context {
    pub slot: Slot<peal::Context>,
    #[pyo3(get)]
    name: String,
    #[pyo3(get)]
    id: u64,
    #[pyo3(get)]
    device: Option<u32>,
    #[pyo3(get)]
    timeout: f64,
    #[pyo3(get)]
    channels: u32,
}

impl Context {
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&peal::Context) -> peal::Result<T> + Send,
    ) -> PyResult<T> {
        let context = self.slot.get(py)?;
        call(py, || work(&context))
    }

    fn region(
        &self,
        py: Python<'_>,
        make: impl FnOnce(&peal::Context) -> peal::Result<peal::Region> + Send,
    ) -> PyResult<Region> {
        self.call(py, |context| Ok(Region(Source::Own(Slot::new(context, make(context)?)))))
    }
}

#[pymethods]
impl Context {
    #[new]
    fn new(py: Python<'_>, settings: Vec<(String, String)>) -> PyResult<Self> {
        logging::install();
        // It stays on this thread, whose current GPU is the default.
        call(py, || {
            let mut config = Config::from_env()?;
            settings.iter().try_for_each(|(name, value)| config.set(name, value))?;
            let context = peal::Context::new(&config)?;
            let (name, id, device) = (context.name().into(), context.id(), context.gpu_ordinal());
            let (timeout, channels) = (config.timeout.as_secs_f64(), config.channels);
            Ok(Self { slot: Slot::new(&context.clone(), context), name, id, device, timeout, channels })
        })
    }

    fn address(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        self.call(py, |context| Ok(context.address()))
    }

    fn connect(&self, py: Python<'_>, address: Vec<u8>) -> PyResult<Connection> {
        let context = self.slot.get(py)?.into_arc();
        call_aside(py, move || Ok(Connection(Source::Own(Slot::new(&context, context.connect(&address)?)))))
    }

    fn alloc(&self, py: Python<'_>, bytes: u64, on_host: bool) -> PyResult<Region> {
        self.region(py, |context| if on_host { context.alloc_host(bytes) } else { context.alloc(bytes) })
    }

    fn register(&self, py: Python<'_>, address: usize, bytes: u64, owner: Py<PyAny>) -> PyResult<Region> {
        // SAFETY: the package passes the memory that `owner` keeps allocated.
        self.region(py, |context| unsafe { context.register_owned(address as *mut u8, bytes, owner) })
    }

    fn peers(&self, py: Python<'_>) -> PyResult<Vec<(u64, String, bool, usize)>> {
        let peers = self.call(py, peal::Context::peers)?;
        Ok(peers.into_iter().map(|peer| (peer.id, peer.name, peer.is_evicted, peer.mapped_regions)).collect())
    }

    fn evict(&self, py: Python<'_>, id: u64) -> PyResult<()> {
        self.call(py, |context| context.evict(id))
    }

    /// Takes those that are there, up to a number that keeps busy senders from holding the caller.
    fn take_notifications(&self, py: Python<'_>) -> PyResult<Vec<(String, u64, Vec<u8>)>> {
        const MOST: usize = 1 << 16;
        self.call(py, |context| {
            let (mut buffer, mut taken) = ([0; peal::MAX_NOTIFICATION], Vec::new());
            while taken.len() < MOST
                && let Some(next) = context.take_notification(&mut buffer)?
            {
                taken.push((next.sender.to_string(), next.sender_id, buffer[..next.len].to_vec()));
            }
            Ok(taken)
        })
    }

    fn counters_json(&self, py: Python<'_>) -> PyResult<String> {
        self.call(py, peal::Context::counters_json)
    }

    fn diagnose(&self, py: Python<'_>) -> PyResult<String> {
        self.call(py, peal::Context::diagnose)
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        if self.device.is_none() {
            return Ok(());
        }
        let context = self.slot.get(py)?.into_arc();
        call_aside(py, move || context.synchronize().and_then(|()| context.stream_take_failure()))
    }

    fn wait_for_stream(&self, py: Python<'_>, stream: usize) -> PyResult<()> {
        // SAFETY: the package passes a live stream. It may be this thread's own, so no other can wait for it.
        self.call(py, |context| unsafe { context.stream_synchronize(raw_stream(stream)) })
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.slot.close(py, peal::Context::destroy)
    }
}
