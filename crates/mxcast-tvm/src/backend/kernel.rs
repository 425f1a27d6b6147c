//! A TVM-FFI function as a kernel.

use std::ffi::c_void;
use std::ptr;

use mxcast::backend::{Argument, Arguments, DLTensor, Failure, Kernel, OperationKernel, Outcome};
use mxcast_core::offer::Description;
use tvm_ffi::{Any, AnyView, Function, NDAllocator, Tensor, TensorView};

use super::gate::Gated;

fn view(tensor: &DLTensor) -> TensorView {
    // SAFETY: both crates' types are DLPack's `DLTensor`, and each view here ends with its launch.
    unsafe { TensorView::from_raw(ptr::from_ref(tensor).cast()) }
}

impl OperationKernel for Gated {
    fn launch(&self, arguments: &[Argument]) -> Result<Outcome, Failure> {
        const ROOM: usize = Description::ROOM + 1;
        let (mut views, mut streams) = ([const { None }; ROOM], [ptr::null_mut(); ROOM]);
        let mut packed = [AnyView::new(); ROOM];
        let places = packed.iter_mut().zip(views.iter_mut().zip(&mut streams));
        for (argument, (packed, (view_place, stream_place))) in arguments.iter().zip(places) {
            *packed = match argument {
                Argument::Tensor(tensor) => AnyView::from(&*view_place.insert(view(tensor))),
                Argument::Integer(integer) => integer.into(),
                Argument::Number(number) => number.into(),
                Argument::Stream(stream) => {
                    *stream_place = stream.as_raw();
                    AnyView::from(&*stream_place)
                }
            };
        }
        self.call(&packed[..arguments.len()], |result| match result.try_as() {
            Some(false) => Ok(Outcome::Declined),
            _ => Ok(Outcome::Ran),
        })
    }
}

impl Kernel for Gated {
    fn launch(&self, arguments: &Arguments) -> Result<(), Failure> {
        let tensors = [
            Some(arguments.input),
            arguments.data,
            arguments.scale,
            arguments.columnwise_data,
            arguments.columnwise_scale,
            arguments.amax,
            arguments.activation_input,
            arguments.workspace,
        ];
        let views = tensors.map(|tensor| tensor.map(view));
        let [x, data, scale, columnwise_data, columnwise_scale, amax, activation_input, workspace] =
            views.each_ref().map(AnyView::from);
        let pointers = [arguments.noop.cast_mut().cast(), arguments.stream.as_raw()];
        let [noop, stream] = pointers.each_ref().map(AnyView::from);
        let arguments = [
            x,
            data,
            scale,
            columnwise_data,
            columnwise_scale,
            amax,
            noop,
            activation_input,
            workspace,
            stream,
        ];
        self.call(&arguments, |_| Ok(()))
    }
}

/// A function that calls `callee` with a tensor object in place of each borrowed view, which
/// Python could not hand to `from_dlpack`. The objects borrow the same memory.
pub(super) fn with_tensor_objects(callee: Function) -> Function {
    Function::from_packed(move |arguments| {
        let own = |argument: &AnyView| match argument.try_as::<TensorView>() {
            Some(view) => {
                let memory = Borrowed(view.data_ptr());
                Tensor::from_nd_alloc(memory, view.shape(), view.dtype(), view.device()).into()
            }
            None => Any::from(*argument),
        };
        let owned: Vec<Any> = arguments.iter().map(own).collect();
        callee.call_packed(&owned.iter().map(AnyView::from).collect::<Vec<_>>())
    })
}

/// "Allocates" memory that is the caller's.
struct Borrowed(*mut c_void);

// SAFETY: the memory holds the tensor that it came from, for as long as a kernel may use it.
unsafe impl NDAllocator for Borrowed {
    const MIN_ALIGN: usize = 1;

    unsafe fn alloc_data(&mut self, _: &tvm_ffi_sys::dlpack::DLTensor) -> *mut c_void {
        self.0
    }

    unsafe fn free_data(&mut self, _: &tvm_ffi_sys::dlpack::DLTensor) {}
}
