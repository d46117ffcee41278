"""A second device with real values, on the CPU. It refuses what a GPU refuses, and counts each wait for a result.

`python standin.py COMMANDS.json` runs each of those `routelens` commands on it, and prints what failed.
It changes torch for the whole process, so it runs in one of its own.
"""

import json
import sys
import traceback
from collections import Counter
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"
READS_BACK = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "bincount", "_unique2", "unique_dim"}
waits = Counter()


class Remote(torch.Tensor):
    """It says that it is on the device, and keeps its values in `local`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, local):
        layout = local.shape, local.stride(), local.storage_offset()
        remote = cls._make_wrapper_subclass(cls, *layout, dtype=local.dtype, device=f"{NAME}:0")
        remote.local = local
        return remote

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return run(operator, args, kwargs or {})

    def __repr__(self):
        return f"Remote({self.local})"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.local.data_ptr()

    def untyped_storage(self):
        return self.local.untyped_storage()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        return self.detach().cpu().numpy()


def run(operator, args, kwargs):
    name, asked = operator.overloadpacket.__name__, kwargs.get("device")
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    from_device = any(isinstance(each, Remote) for each in tensors)
    to_device = from_device if asked is None else asked.type == NAME
    if not from_device and not to_device:
        return operator(*args, **kwargs)
    is_indexing = name.strip("_").startswith(("index_put", "unsafe_index")) or name == "index"
    # A GPU takes indices and single numbers from the host, but nothing else, and writes nothing there.
    operands = [] if name == "copy_" else [args[0], *args[2:3]] if is_indexing else tensors
    for each in operands if from_device else ():
        is_target = each is args[0] and (is_indexing or name.endswith("_"))
        if torch.is_tensor(each) and not isinstance(each, Remote) and (each.ndim or is_target or name == "stack"):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {NAME} and cpu ({operator})")
    if to_device and kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    by_mask = is_indexing and any(each is not None and each.dtype == torch.bool for each in args[1])
    if name in READS_BACK or by_mask or (from_device != to_device and tensors and not kwargs.get("non_blocking")):
        waits[name] += 1

    plain_args, plain_kwargs = tree_map_only(Remote, lambda each: each.local, (args, kwargs))
    result = operator(*plain_args, **plain_kwargs | ({"device": torch.device("cpu")} if asked else {}))
    if name == "copy_":
        return args[0]
    if not to_device:
        return result
    result = tree_map_only(torch.Tensor, Remote, result)
    may_alias = from_device and not name.startswith(("_to_copy", "_fused", "_foreach"))
    return return_and_correct_aliasing(operator, args, kwargs, result) if may_alias else result


class NewTensors(TorchDispatchMode):
    """An operator that makes a tensor from nothing has no `Remote` operand to catch it."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return run(operator, args, kwargs or {})


def install():
    """From here on, every `--device` but cpu is this one."""
    _setup_privateuseone_for_python_backend(NAME)
    backend = type(getattr(torch, NAME))
    backend.get_rng_state = backend.set_rng_state = lambda *args, **kwargs: torch.zeros(1)
    backend.get_amp_supported_dtype = lambda self: [torch.bfloat16]
    torch.Tensor.pin_memory = lambda self: self
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch._C._set_only_lift_cpu_tensors(True)
    __import__("torch._dynamo")  # it cannot be imported under a dispatch mode

    from routelens import devices

    devices.find_device = lambda name="auto": torch.device("cpu" if str(name) == "cpu" else f"{NAME}:0")
    NewTensors().__enter__()


def count_waits_in_steps():
    from routelens.training.step import Stepper

    def counted(method):
        def step(self, number):
            before = waits.total()
            result = method(self, number)
            waits_in_steps[number > 0] += waits.total() - before
            return result

        return step

    waits_in_steps = Counter()
    Stepper.gradients, Stepper.update = counted(Stepper.gradients), counted(Stepper.update)
    return waits_in_steps


if __name__ == "__main__":
    install()
    in_steps, failures = count_waits_in_steps(), {}
    from routelens.cli import main

    for command in json.loads(Path(sys.argv[1]).read_text()):
        try:
            main(command.split())
        except SystemExit as stop:
            failures |= (
                {command: f"exit status {stop.code}"}
                if stop.code not in ((0, 1) if command.startswith("check") else (0,))
                else {}
            )
        except Exception:
            failures[command] = traceback.format_exc(limit=-4)
    Path("outcome.json").write_text(
        json.dumps({"failures": failures, "waits": waits.total(), "in steps": in_steps[True]})
    )
