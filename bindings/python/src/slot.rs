//! Objects that Python may close while its other threads, or its tensors, still use them.

use std::ops::Deref;
use std::sync::{Arc, Mutex, PoisonError};

use peal::{Error, Result, Status};
use pyo3::prelude::*;

use crate::call::{call_aside, exception};
use crate::logging;

/// An object, which waits for the GPU's queued work before it ends: that work may name it.
pub struct Live<T> {
    object: Option<T>,
    pub context: peal::Context,
}

impl<T> Deref for Live<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.object.as_ref().expect("only its end takes it")
    }
}

impl<T> Drop for Live<T> {
    fn drop(&mut self) {
        if self.object.is_some() {
            // It fails only in a forked child, or on a GPU that runs nothing more.
            _ = self.context.synchronize();
        }
    }
}

/// One user's hold on an object. The last one ends it, which may wait for a peer, and so lets go of the GIL.
pub struct Held<T: Send + Sync>(Option<Arc<Live<T>>>);

impl<T: Send + Sync> Deref for Held<T> {
    type Target = Live<T>;

    fn deref(&self) -> &Live<T> {
        self.0.as_ref().expect("only its end takes it")
    }
}

impl<T: Send + Sync> Held<T> {
    /// A hold for a thread that must not touch the interpreter.
    pub fn into_arc(mut self) -> Arc<Live<T>> {
        self.0.take().expect("only its end takes it")
    }
}

impl<T: Send + Sync> Drop for Held<T> {
    fn drop(&mut self) {
        if let Some(last) = self.0.take().and_then(Arc::into_inner) {
            Python::try_attach(|py| {
                py.detach(|| drop(last));
                _ = logging::forward(py);
            });
        }
    }
}

/// The hold of a Python object, until that is closed. Only a thread with the GIL locks it, so a fork finds it free.
pub struct Slot<T: Send + Sync>(Mutex<Option<Held<T>>>);

impl<T: Send + Sync + 'static> Slot<T> {
    pub fn new(context: &peal::Context, object: T) -> Self {
        Self(Mutex::new(Some(Held(Some(Arc::new(Live { object: Some(object), context: context.clone() }))))))
    }

    pub fn get(&self, py: Python<'_>) -> PyResult<Held<T>> {
        let held = self.0.lock().unwrap_or_else(PoisonError::into_inner).as_ref().map(|held| Held(held.0.clone()));
        held.ok_or_else(|| {
            let name = std::any::type_name::<T>().rsplit("::").next().unwrap_or_default();
            exception(py, &Error::new(Status::StaleHandle, format_args!("the {name} is closed")))
        })
    }

    /// Ends the object with `end`, unless others hold it. The last of them then drops it.
    pub fn close(&self, py: Python<'_>, end: fn(T) -> Result<()>) -> PyResult<()> {
        let held = self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        let Some(mut last) = held.map(Held::into_arc).and_then(Arc::into_inner) else { return Ok(()) };
        call_aside(py, move || {
            _ = last.context.synchronize();
            last.object.take().map_or(Ok(()), end)
        })
    }
}

/// An object that has parts of the type `T`.
pub trait Whole<T>: Send + Sync + 'static {
    fn part(&self, index: usize) -> &T;
}

/// An object of its own, or a part of a window or a group.
pub enum Source<T: Send + Sync, W: Whole<T>> {
    Own(Slot<T>),
    Part(Arc<Slot<W>>, usize),
}

/// A hold on either.
pub enum Shared<T: Send + Sync, W: Whole<T>> {
    Own(Held<T>),
    Part(Held<W>, usize),
}

impl<T: Send + Sync + 'static, W: Whole<T>> Source<T, W> {
    pub fn get(&self, py: Python<'_>) -> PyResult<Shared<T, W>> {
        match self {
            Self::Own(slot) => slot.get(py).map(Shared::Own),
            Self::Part(whole, index) => Ok(Shared::Part(whole.get(py)?, *index)),
        }
    }

    /// A part ends only with its whole.
    pub fn close(&self, py: Python<'_>, end: fn(T) -> Result<()>) -> PyResult<()> {
        if let Self::Own(slot) = self { slot.close(py, end) } else { Ok(()) }
    }
}

impl<T: Send + Sync + 'static, W: Whole<T>> Shared<T, W> {
    pub fn context(&self) -> &peal::Context {
        match self {
            Self::Own(held) => &held.context,
            Self::Part(held, _) => &held.context,
        }
    }

    /// Runs a call on it that waits for a peer, as [`call_aside`] does.
    pub fn call_aside<R: Send + 'static>(
        self,
        py: Python<'_>,
        work: impl FnOnce(&T) -> Result<R> + Send + 'static,
    ) -> PyResult<R> {
        match self {
            Self::Own(held) => {
                let own = held.into_arc();
                call_aside(py, move || work(&own))
            }
            Self::Part(held, index) => {
                let whole = held.into_arc();
                call_aside(py, move || work(whole.part(index)))
            }
        }
    }
}

impl<T: Send + Sync, W: Whole<T>> Deref for Shared<T, W> {
    type Target = T;

    fn deref(&self) -> &T {
        match self {
            Self::Own(held) => held,
            Self::Part(held, index) => held.part(*index),
        }
    }
}

/// The bytes of a handle, as a kernel takes it.
pub fn handle_bytes<H: Copy>(handle: H) -> Vec<u8> {
    // SAFETY: handles are plain words with no padding.
    unsafe { std::slice::from_raw_parts((&raw const handle).cast(), size_of::<H>()) }.to_vec()
}
