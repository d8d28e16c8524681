"""A simulated accelerator: real values, computed by the CPU, under the rules of CUDA, NCCL and Apple's MPS.

`install` changes torch for good, so a test that calls it needs the marker `in_child` or `two_ranks`. From then on:

- An operator that mixes devices raises, and so does NumPy's view of a tensor on the device.
- A collective raises on a CPU tensor, and on a pickled object that holds a tensor on the device.
- With `like="mps"`, so do float64 and any operator for which torch's table lists no MPS kernel.
- Under `make_device_trainer`, a wait for the device raises in an ordinary step.
- The device has a random generator of its own.

It knows nothing of streams, pinned memory, real kernels or their rounding. It is built on torch's private interfaces.
"""

import contextlib
import functools
import threading
import traceback
from pathlib import Path

import lightning as L
import torch
import torchgen
import yaml
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import move_data_to_device
from torch import distributed
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import make_trainer

aten = torch.ops.aten
# These take their indices or lengths from the CPU, or exist to cross between devices.
MAY_MIX = {aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_, aten._ctc_loss}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# torch's tags name the other operators whose result the host must read.
ALSO_WAIT = {aten._ctc_loss, aten._linalg_check_errors, aten.histc}
# Under DDP, Lightning itself waits at every step to share its SIGTERM flag. That is recorded, but allowed.
UPSTREAM_WAITS = {"_broadcast_sigterm_tensor"}


class Device(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to CUDA, with the simulation's settings and records."""

    def __init__(self):
        self.like = "cuda"
        self.generator = torch.Generator()
        self.waits = []
        self.may_wait = True

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed + 1)

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def synchronize(self, device=None):
        self.wait("synchronize")

    def wait(self, cause):
        if threading.current_thread() is not threading.main_thread():
            return  # it holds up no step: a background save reads its own copy of the state
        self.waits.append(cause)
        if not self.may_wait and not is_called_from(UPSTREAM_WAITS):
            raise AssertionError(f"An ordinary step waits for the device, in {cause}")


DEVICE = Device()


def install(like="cuda"):
    """Add the device to this process, and return it."""
    DEVICE.like = like
    backend_registration._setup_privateuseone_for_python_backend("sim", DEVICE)
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.autograd.set_multithreading_enabled(False)  # the modes below hold for this thread only
    Operators().__enter__()
    Constructors().__enter__()
    torch.manual_seed(0)
    return torch.device("sim", 0)


@contextlib.contextmanager
def no_waits():
    DEVICE.may_wait = False
    try:
        yield
    finally:
        DEVICE.may_wait = True


class DeviceTensor(torch.Tensor):
    """A tensor that claims to be on the device, and keeps its values in the CPU tensor `values_on_cpu`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, inference=None):
        if DEVICE.like == "mps" and values.dtype in (torch.float64, torch.complex128):
            raise TypeError(f"MPS has no {values.dtype}")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        with torch.inference_mode(values.is_inference() if inference is None else inference):
            tensor = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device="sim:0", **layout)
        tensor.values_on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {})

    def __repr__(self):
        return f"DeviceTensor({self.values_on_cpu})"

    def __format__(self, spec):
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert a tensor on the device to numpy")
        return self.detach().cpu().numpy()

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin

    def __reduce_ex__(self, protocol):
        if in_object_collective():
            raise RuntimeError("A collective pickles a tensor on the device, which would open on the sender's GPU")
        return self.detach().cpu().__reduce_ex__(protocol)


class Operators(TorchDispatchMode):
    """Sees the operators that have no tensor on the device yet, such as `zeros` and `to`."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {})


class Constructors(TorchFunctionMode):
    """Makes `torch.tensor(data, device=...)` and its kin a copy from the CPU; they bypass the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor and isinstance(args[0], DeviceTensor):
            function, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype, "device": "sim", **kwargs}
        if function in (torch.tensor, torch.as_tensor) and is_device(kwargs.get("device")):
            if not isinstance(args[0], DeviceTensor):
                return function(*args, **kwargs | {"device": "cpu"}).to("sim:0")
        elif function is torch.Tensor.__setitem__ and isinstance(args[0], DeviceTensor) and is_number(args[2]):
            args = (*args[:2], args[0].new_full((), args[2]))
        return function(*args, **kwargs)


def is_number(value):
    return isinstance(value, int | float)


def is_device(device):
    return device is not None and torch.device(device).type == "sim"


def is_called_from(functions):
    return any(frame.f_code.co_name in functions for frame, _ in traceback.walk_stack(None))


def in_object_collective():
    return is_called_from({"all_gather_object", "broadcast_object_list", "gather_object"})


def map_tensors(function, nest):
    """Walk an operator's arguments or results. torch's pytree would take half of a simulated step."""
    if isinstance(nest, torch.Tensor):
        return function(nest)
    if type(nest) in (list, tuple):
        return type(nest)([map_tensors(function, item) for item in nest])
    return {key: map_tensors(function, item) for key, item in nest.items()} if type(nest) is dict else nest


@functools.cache
def is_made_of_others(operator):
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")


def dispatch(operator, args, kwargs):
    if operator is aten._conj.default:  # a lazy conjugate would lose its flag inside the wrapper
        operator = aten._conj_physical.default
    tensors = []
    map_tensors(tensors.append, (args, kwargs))
    here = [tensor for tensor in tensors if isinstance(tensor, DeviceTensor)]
    if operator.namespace == "c10d":
        check_collective(operator, tensors, here)
    if not here and not any(isinstance(leaf, torch.device) and is_device(leaf) for leaf in (*args, *kwargs.values())):
        return operator(*args, **kwargs)
    if operator.namespace == "aten" and operator.overloadpacket is not aten._has_compatible_shallow_copy_type:
        # In inference mode an operator that is made of others arrives whole.
        if is_made_of_others(operator):
            with Operators():
                return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        check_devices(operator, args, tensors, here)
        if DEVICE.like == "mps" and operator.name() in missing_on_mps():
            raise NotImplementedError(f"The operator '{operator.name()}' is not currently implemented for MPS")
        if waits(operator, args, kwargs, tensors, here):
            DEVICE.wait(operator.name())
    return compute(operator, args, kwargs, here)


def check_collective(operator, tensors, here):
    # Under NCCL, torch moves a barrier's tensor and pickled objects to the device itself, and waits for them.
    if operator.overloadpacket is torch.ops.c10d.barrier or in_object_collective():
        DEVICE.wait(operator.name())
    elif len(here) < len(tensors):
        raise RuntimeError(f"No backend type associated with device type cpu, in {operator.name()}")


def check_devices(operator, args, tensors, here):
    """An element-wise operator may read a number from a CPU tensor. Nothing else mixes devices."""
    if not here or len(here) == len(tensors) or operator.overloadpacket is aten.copy_:
        return
    if operator.overloadpacket in MAY_MIX:
        allowed = isinstance(args[0], DeviceTensor)
    else:
        name = operator.overloadpacket.__name__.rstrip("_")
        elementwise = torch.Tag.pointwise in operator.tags or name in ("allclose", "fill", "masked_fill", "where")
        numbers = all(tensor.ndim == 0 for tensor in tensors if not isinstance(tensor, DeviceTensor))
        allowed = elementwise and numbers and (isinstance(args[0], DeviceTensor) or not operator._schema.is_mutable)
    if not allowed:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operator.name()}")


def waits(operator, args, kwargs, tensors, here):
    kind = operator.overloadpacket
    if kind is aten._to_copy:
        crosses = "device" in kwargs and is_device(kwargs["device"]) != bool(here)
        return crosses and not kwargs.get("non_blocking")
    if kind is aten.copy_:
        return len(here) == 1 and args[1].ndim > 0 if isinstance(args[0], DeviceTensor) else True
    if kind in INDEXING:
        indices = [index for index in args[1] if index is not None]
        return any(index.dtype is torch.bool or not isinstance(index, DeviceTensor) for index in indices)
    return kind in ALSO_WAIT or bool(
        {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
    )


def compute(operator, args, kwargs, here):
    stays = is_device(kwargs["device"]) if kwargs.get("device") is not None else True
    if operator.overloadpacket is aten._to_copy and DEVICE.like == "mps" and kwargs.get("dtype") is torch.float64:
        raise TypeError("MPS has no torch.float64, not even on the way to the CPU")
    inner = map_tensors(lambda one: one.values_on_cpu if isinstance(one, DeviceTensor) else one, (args, kwargs))
    if kwargs.get("device") is not None:
        inner[1]["device"] = torch.device("cpu")
    with own_generator() if torch.Tag.nondeterministic_seeded in operator.tags else contextlib.nullcontext():
        result = operator(*inner[0], **inner[1])
    if not stays or (operator.overloadpacket is aten.copy_ and not isinstance(args[0], DeviceTensor)):
        return result
    written = {id(tensor.values_on_cpu): tensor for tensor in here if operator._schema.is_mutable}

    def wrap(values):
        if id(values) not in written:
            return DeviceTensor(values, args[0].is_inference() if operator.is_view else None)
        tensor = written[id(values)]
        if (tensor.shape, tensor.stride()) != (values.shape, values.stride()):  # as after `squeeze_`
            with torch.no_grad():
                tensor.data = DeviceTensor(values, tensor.is_inference())
        return tensor

    return map_tensors(wrap, result)


@contextlib.contextmanager
def own_generator():
    on_cpu = torch.get_rng_state()
    torch.set_rng_state(DEVICE.generator.get_state())
    try:
        yield
    finally:
        DEVICE.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(on_cpu)


@functools.cache
def missing_on_mps():
    """Read the installed torch's table of kernels."""
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    table = {entry["func"].partition("(")[0]: entry for entry in yaml.load(path.read_bytes(), yaml.CSafeLoader)}

    def backends(entry):
        own = {name.strip() for names in entry.get("dispatch", {}) for name in names.split(",")}
        own |= {"CPU"} if "ufunc_inner_loop" in entry else set()
        return own | backends(table[entry["structured_delegate"]]) if "structured_delegate" in entry else own

    listed = {name: backends(entry) for name, entry in table.items()}
    return {
        f"aten::{name}"
        for name, found in listed.items()
        if "CPU" in found and not any(backend == "MPS" or backend.startswith("Composite") for backend in found)
    }


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device("sim", 0)] * devices


class Nccl(DDPStrategy):
    """Lightning's DDP strategy, with gloo behind NCCL's rules. torch's wrapper needs real memory, so it is left out."""

    def setup_distributed(self):
        self.set_world_ranks()
        if not distributed.is_initialized():
            distributed.init_process_group("gloo", rank=self.global_rank, world_size=self.world_size)

    def determine_ddp_device_ids(self):
        return None

    def _setup_model(self, model):
        return model

    def setup(self, trainer):
        L.pytorch.strategies.Strategy.setup(self, trainer)

    def post_backward(self, closure_loss):
        for parameter in self.lightning_module.parameters():
            if parameter.grad is not None:
                distributed.all_reduce(parameter.grad.div_(self.world_size))
        for buffer in self.lightning_module.buffers():
            distributed.broadcast(buffer, src=0)


class OrdinarySteps(L.Callback):
    """Forbids waits from the end of a loader's first batch to the end of its last, except in the `busy` steps."""

    def __init__(self, busy):
        self.busy, self.checked = busy, 0

    def on_train_batch_end(self, trainer, *_):
        self.checked += not DEVICE.may_wait
        DEVICE.may_wait = trainer.is_last_batch or trainer.global_step in (*self.busy, trainer.max_steps)

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx, dataloader_idx=0):
        lengths = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
        self.checked += not DEVICE.may_wait
        DEVICE.may_wait = trainer.sanity_checking or batch_idx + 1 == lengths[dataloader_idx]

    def allow(self, *_):
        DEVICE.may_wait = True

    on_test_batch_end = on_validation_batch_end
    on_validation_start = on_train_epoch_end = on_exception = allow


def make_device_trainer(*, ranks=1, busy=(), callbacks=(), **options):
    """A quiet Trainer on the device. It may wait in the step that follows each of the global steps in `busy`."""
    device = torch.device("sim", 0)
    if ranks == 1:
        strategy = SingleDeviceStrategy(device, accelerator=Accelerator())
    else:
        strategy = Nccl(accelerator=Accelerator(), parallel_devices=[device] * ranks)
    callbacks = [*callbacks, OrdinarySteps(busy)]
    return make_trainer(accelerator="auto", devices=ranks, strategy=strategy, callbacks=callbacks, **options)


def on_cpu(nest):
    return move_data_to_device(nest, "cpu")
