"""A second device with real values, on the CPU. It refuses what a GPU refuses, and counts each wait for a result.

`python standin.py COMMANDS.json` runs the `routelens` commands listed under "nvidia" and "apple", and writes
outcomes.json. As Apple's GPU, it also refuses float64, and each operator that torch's own table does not give that GPU.
Commands listed under "real" run on the machine's own GPU instead.
It changes torch for the whole process, so it runs in one of its own.
"""

import io
import json
import re
import sys
import traceback
from collections import Counter
from contextlib import redirect_stderr
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path

import torch
import torchgen
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from routelens import devices

NAME = "standin"
READS_BACK = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "bincount", "_unique2", "unique_dim"}
counts = Counter()
refusals = []  # they are noted as well as raised, since some callers try something else and say nothing


class Remote(torch.Tensor):
    """It says that it is on the device, and keeps its values in `local`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, local):
        layout = local.shape, local.stride(), local.storage_offset()
        if is_apple() and local.dtype in (torch.float64, torch.complex128):
            refuse(TypeError("Cannot convert a MPS Tensor to float64 dtype"))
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
            refuse(TypeError(f"can't convert {self.device} device type tensor to numpy"))
        return self.detach().cpu().numpy()


def is_apple():
    return devices.APPLE == NAME


def refuse(error):
    ours = [frame for frame in traceback.extract_stack() if "site-packages" not in frame.filename]
    place = [frame for frame in ours if frame.filename != __file__][-1]
    refusals.append(f"{place.filename}:{place.lineno}: {error}")
    raise error


@cache
def missing_on_apple():
    """Operators such as "add.Tensor" whose entry lists its kernels, with none for MPS and none for all devices."""
    table = Path(torchgen.__file__).with_name("packaged") / "ATen/native/native_functions.yaml"
    text = re.sub("#.*", "", table.read_text(encoding="utf-8"))
    entries = {entry.partition("(")[0]: entry for entry in text.split("\n- func: ")[1:]}

    def is_missing(entry):
        if re.search(r"\bMPS\b|Composite", entry):
            return False
        delegate = re.search(r"structured_delegate: (\S+)", entry)
        return is_missing(entries[delegate[1]]) if delegate else "dispatch:" in entry or "ufunc_inner_loop" in entry

    return {name for name, entry in entries.items() if is_missing(entry)}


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
            refuse(RuntimeError(f"Expected all tensors to be on the same device, not {NAME} and cpu ({operator})"))
    if to_device and kwargs.get("generator") is not None:
        refuse(RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'"))
    if is_apple() and operator.name().removeprefix("aten::") in missing_on_apple():
        refuse(NotImplementedError(f"The operator '{operator.name()}' is not currently implemented for the MPS device"))
    counts["operators"] += 1
    by_mask = is_indexing and any(each is not None and each.dtype == torch.bool for each in args[1])
    if name in READS_BACK or by_mask or (from_device != to_device and tensors and not kwargs.get("non_blocking")):
        counts["waits"] += 1

    plain_args, plain_kwargs = tree_map_only(Remote, lambda each: each.local, (args, kwargs))
    if name == "histc" and not args[0].is_floating_point():  # transformers gives it integers on any GPU but Apple's
        plain_args = (plain_args[0].float(), *plain_args[1:])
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
    """From here on, `--device auto` finds this one."""
    _setup_privateuseone_for_python_backend(NAME)
    backend = type(getattr(torch, NAME))
    backend.get_rng_state = backend.set_rng_state = backend.manual_seed = lambda *args, **kwargs: torch.zeros(1)
    backend.get_amp_supported_dtype = lambda self: [torch.bfloat16]
    backend.recommended_max_memory = lambda self: 2**30
    torch.Tensor.pin_memory = lambda self: refuse(RuntimeError("cannot pin memory for MPS")) if is_apple() else self
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch._C._set_only_lift_cpu_tensors(True)
    __import__("torch._dynamo")  # it cannot be imported under a dispatch mode
    devices.GPUS = (NAME,)
    NewTensors().__enter__()


def count_waits_in_steps():
    from routelens.training.step import Stepper

    def counted(method):
        def step(self, number):
            before = counts["waits"]
            result = method(self, number)
            counts["waits in steps"] += (counts["waits"] - before) * (number % self.batches.steps_per_epoch > 0)
            return result

        return step

    Stepper.gradients, Stepper.update = counted(Stepper.gradients), counted(Stepper.update)


def shorten_commands():
    """The demo trains for two steps, figures are built but not rendered, and a study's runs stay in this process."""
    from matplotlib.figure import Figure

    from routelens.cli import reporting
    from routelens.cli.commands import demo

    for settings in demo.MODELS.values():
        del settings["epochs"]
        settings |= {"steps": 2, "batch_size": 4, "limit": 16, "record_limit": 4}
        settings["validation"] = 0.003 if settings["data"] == "sample" else 0.0001
    reporting.USUAL_LIMIT = 2
    Figure.draw = lambda *args: None
    import_module("routelens.studies.reproduce").run_locally = lambda jobs, devices: (
        replace(job, device=devices[0])() or job for job in jobs
    )


def outcome_of(command):
    from routelens.cli import main

    counts.clear()
    refusals.clear()
    with redirect_stderr(io.StringIO()) as said:
        try:
            main(command.split())
        except SystemExit as stop:
            status = stop.code
        except Exception:
            status = traceback.format_exc(limit=-4)
    return {"status": status, "said": said.getvalue(), "refusals": list(refusals), "counts": dict(counts)}


if __name__ == "__main__":
    lists, outcomes = json.loads(Path(sys.argv[1]).read_text()), {}
    if "real" not in lists:
        install()
    count_waits_in_steps()
    shorten_commands()
    for kind, commands in lists.items():
        devices.APPLE = NAME if kind == "apple" else "mps"
        outcomes[kind] = {command: outcome_of(command) for command in commands}
    Path("outcomes.json").write_text(json.dumps(outcomes))
