//! DLPack's capsules, in the unversioned form that every framework makes and takes.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use pyo3::ffi;
use pyo3::prelude::*;

const UNUSED: &CStr = c"dltensor";
/// `kDLUInt`, 8 bits, one lane.
const BYTE: DataType = DataType { code: 1, bits: 8, lanes: 1 };

#[repr(C)]
struct DataType {
    code: u8,
    bits: u8,
    lanes: u16,
}

/// `DLManagedTensor`.
#[repr(C)]
struct ManagedTensor {
    data: *mut u8,
    device: [i32; 2],
    ndim: i32,
    dtype: DataType,
    shape: *const i64,
    /// In elements, or null for a contiguous tensor.
    strides: *const i64,
    byte_offset: u64,
    manager: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut ManagedTensor)>,
}

/// An address, the bits of an element, a shape, and strides if it has any.
type Description = (usize, u32, Vec<i64>, Option<Vec<i64>>);

/// Reads a capsule and leaves it unused, so that it goes on owning its tensor.
#[pyfunction]
pub fn describe_dlpack(capsule: &Bound<'_, PyAny>) -> PyResult<Description> {
    // SAFETY: the call checks the object's type and name, and a capsule of this name holds such a tensor.
    unsafe {
        let tensor = ffi::PyCapsule_GetPointer(capsule.as_ptr(), UNUSED.as_ptr()).cast::<ManagedTensor>();
        let tensor = tensor.as_ref().ok_or_else(|| PyErr::fetch(capsule.py()))?;
        let read = |from: *const i64| Vec::from_iter((0..tensor.ndim as usize).map(|nth| *from.add(nth)));
        let (address, bits) = (tensor.data as usize, u32::from(tensor.dtype.bits) * u32::from(tensor.dtype.lanes));
        let strides = (!tensor.strides.is_null()).then(|| read(tensor.strides));
        Ok((address + tensor.byte_offset as usize, bits, read(tensor.shape), strides))
    }
}

#[repr(C)]
struct Exported {
    tensor: ManagedTensor,
    length: i64,
    _owner: Py<PyAny>,
}

unsafe extern "C" fn delete(tensor: *mut ManagedTensor) {
    // SAFETY: the tensor is the first field of a box from `to_dlpack`, and is deleted once.
    let exported = unsafe { Box::from_raw(tensor.cast::<Exported>()) };
    // Without the interpreter, PyO3 only notes that the owner is to be released.
    Python::try_attach(|_| drop(exported));
}

unsafe extern "C" fn delete_if_unused(capsule: *mut ffi::PyObject) {
    // SAFETY: a consumer renames the capsule when it takes the tensor over.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, UNUSED.as_ptr()) != 0 {
            delete(ffi::PyCapsule_GetPointer(capsule, UNUSED.as_ptr()).cast());
        }
    }
}

/// A capsule of the bytes that `owner` keeps allocated.
#[pyfunction]
pub fn to_dlpack(
    py: Python<'_>,
    address: usize,
    length: i64,
    device: [i32; 2],
    owner: Py<PyAny>,
) -> PyResult<Bound<'_, PyAny>> {
    let (data, shape, strides, manager) = (address as *mut u8, null_mut(), null_mut(), null_mut());
    let tensor = ManagedTensor {
        data,
        device,
        ndim: 1,
        dtype: BYTE,
        shape,
        strides,
        byte_offset: 0,
        manager,
        deleter: Some(delete),
    };
    let exported = Box::into_raw(Box::new(Exported { tensor, length, _owner: owner }));
    // SAFETY: the box lasts until its deleter runs, which the capsule or its consumer sees to.
    unsafe {
        (*exported).tensor.shape = &raw const (*exported).length;
        let capsule = ffi::PyCapsule_New(exported.cast(), UNUSED.as_ptr(), Some(delete_if_unused));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| delete(exported.cast()))
    }
}
