"""The device "sim": it computes on the CPU, and is as strict as a GPU about what lives where.

Import it in a process of its own, before any backward pass: it takes torch's PrivateUse1 slot for
good. It does not reach autocast, real kernels or any branch on `"cuda"`.
"""

from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("sim")
torch.autograd.set_multithreading_enabled(False)

SIM, aten = torch.device("sim", 0), torch.ops.aten
rules = SimpleNamespace(has_float64=True, missing_operations=())

_COPIES = (aten.copy_, aten._to_copy)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_FACTORIES = (
    *(aten.empty.memory_format, aten.empty_strided.default, aten.linspace.default),
    *(aten.arange.start_step, aten.arange.start, aten.arange.default),
    *(aten.eye.default, aten.eye.m, aten.copy_.default),
)

_generator = torch.Generator()  # like a GPU's, it is not the CPU's
torch.sim.manual_seed = torch.sim.manual_seed_all = _generator.manual_seed
torch.sim.get_rng_state = lambda device=None: _generator.get_state()
torch.sim.set_rng_state = lambda state, device=None: _generator.set_state(state)
torch.sim.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]


class SimTensor(torch.Tensor):
    """A CPU tensor, `host`, that says it is on the device."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        if host.dtype == torch.float64 and not rules.has_float64:
            raise TypeError("This device does not support float64.")
        self = cls._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=SIM
        )
        self.host = host
        return self

    def __tensor_flatten__(self):  # so that Module.to swaps whole parameters
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return SimTensor(inner["host"])

    def __repr__(self):
        return f"sim({self.host})"

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert sim:0 device type tensor to numpy. Use Tensor.cpu().")
        return self.detach().cpu().numpy()

    @classmethod
    def __torch_dispatch__(cls, op, _, args=(), kwargs=None):
        out = _run(op, *args, **kwargs or {})
        return return_and_correct_aliasing(op, args, kwargs or {}, out) if op.is_view else out


def _run(op, *args, **kwargs):
    leaves = tree_leaves((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    is_copy = op.overloadpacket in _COPIES
    if not is_copy:
        _require_on_device(op, args, tensors)
    if op.overloadpacket.__name__ in rules.missing_operations:
        raise NotImplementedError(f"{op} is missing on this device.")
    if any(isinstance(leaf, torch.Generator) for leaf in leaves):
        raise RuntimeError(f"{op} was given a CPU generator.")

    target = torch.device(kwargs.get("device") or (args[0].device if is_copy else SIM))
    given = {id(getattr(tensor, "host", tensor)): tensor for tensor in tensors}
    args, kwargs = tree_map(lambda leaf: getattr(leaf, "host", leaf), (args, kwargs))
    with _own_generator() if torch.Tag.nondeterministic_seeded in op.tags else nullcontext():
        out = op(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))

    def placed(host):
        if id(host) in given:  # an operation in place returns its argument
            return given[id(host)]
        return SimTensor(host) if target.type == "sim" else host

    return tree_map_only(torch.Tensor, placed, out)


def _require_on_device(op, args, tensors):
    """From the CPU, a GPU takes only scalars and indices, and it writes to neither."""
    indices = args[1] if op.overloadpacket in _INDEXING and not args[0].is_cpu else ()
    strays = [t for t in tensors if t.is_cpu and t.ndim and not any(t is i for i in indices)]
    if strays or (op._schema.is_mutable and tensors[0].is_cpu):
        raise RuntimeError(f"Expected all tensors to be on the same device: sim:0 and cpu in {op}")


@contextmanager
def _own_generator():
    of_cpu = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(of_cpu)


_library = torch.library.Library("aten", "IMPL")  # factories have no SimTensor to dispatch on
for _factory in _FACTORIES:
    _library.impl(_factory, partial(_run, _factory), "PrivateUse1")
_autocast = torch.library.Library("_", "IMPL")  # autocast is accepted, and casts nothing
_autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
