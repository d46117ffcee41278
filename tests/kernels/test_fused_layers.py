"""Layers and training with the kernels: folded norms, capture, compilation, and falling back."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import routelens
from routelens.kernels import switch
from routelens.models.symmetry import P4, PLANE
from routelens.routing.fused import FusedResult
from routelens.routing.kernels import cpu, ops, trust
from routelens.training.step import Stepper

HERE = "cuda" if torch.cuda.is_available() else "cpu"
STEP_TOLERANCE = 1e-3


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


def loss_of(result):
    return result.outputs.sin().sum() + result.entropy.square().sum()


def after_a_pass(layer, poses):
    """Outputs, every gradient and the running statistics."""
    result = layer(poses)
    found = [result.outputs, *torch.autograd.grad(loss_of(result), [poses, *layer.parameters()]), *layer.buffers()]
    return [each.float() for each in found]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("symmetry", "selu"), [(PLANE, True), (PLANE, False), (P4(), True)])
def test_a_folded_norm_is_torchs_batch_norm(device, symmetry, selu, training):
    layer = routelens.ConvCapsules(4, 3, 3, 2, dim=7, selu=selu, symmetry=symmetry).to(device).train(training)
    for tensor in (*layer.norm.parameters(), layer.norm.running_mean, layer.norm.running_var):
        tensor.detach().uniform_(0.3, 1)
    poses = torch.randn(2, *symmetry.axes, 3, 4, 5, 4, device=device, requires_grad=True)
    expected = after_a_pass(copy.deepcopy(layer).double(), poses.double())
    assert_close(after_a_pass(layer, poses), expected, rtol=1e-4, atol=1e-4)
    assert isinstance(layer(poses), FusedResult) and layer(poses).votes.selu == selu


def test_a_folded_norm_keeps_the_statistics_of_bfloat16_votes_in_float32():
    layer = routelens.ConvCapsules(4, 3, 1, dim=7)
    layer.norm.momentum, poses = 1.0, torch.randn(4, 6, 6, 5, 4, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        result = layer(poses)
    assert result.votes.given.dtype == torch.bfloat16
    assert_close(layer.norm.running_var, result.votes.given.float().flatten(0, 3).var(0).flatten())
    exact = torch.autograd.grad(loss_of(copy.deepcopy(layer).double()(poses.double())), poses)[0]
    assert (torch.autograd.grad(loss_of(result), poses)[0] - exact).norm() < 0.03 * exact.norm()


def test_a_folded_norm_without_momentum_averages_its_batches():
    layer = routelens.ConvCapsules(4, 3, 3, dim=7)
    layer.norm.momentum = None
    reference = copy.deepcopy(layer).double()
    for poses in torch.randn(3, 2, 4, 4, 5, 4):
        assert layer(poses).votes.affine is not None
        reference(poses.double())
    assert_close(list(layer.buffers()), list(reference.float().buffers()))


def test_second_derivatives_through_a_folded_norm():
    def curvature(layer, poses):
        (slope,) = torch.autograd.grad(loss_of(layer(poses)), poses, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), poses)[0].float()

    layer, poses = routelens.ConvCapsules(4, 3, 3, dim=7), torch.randn(2, 4, 4, 5, 4, requires_grad=True)
    assert_close(curvature(layer, poses), curvature(layer.double(), poses.double()), rtol=1e-3, atol=1e-3)


def test_a_hook_on_the_norm_still_fires():
    layer, seen = routelens.ConvCapsules(4, 3, 3, dim=7), []
    layer.norm.register_forward_hook(lambda *_: seen.append(True))
    assert isinstance(layer(torch.randn(2, 3, 3, 5, 4)), FusedResult) and seen


def test_capture_changes_no_bit(device):
    layer = routelens.ConvCapsules(4, 3, 3, dim=7).to(device)
    poses = torch.randn(2, 3, 3, 5, 4, device=device, requires_grad=True)
    unwatched = after_a_pass(copy.deepcopy(layer), poses)
    with routelens.capture(layer) as trace:
        assert_close(after_a_pass(layer, poses), unwatched, rtol=0, atol=0)
    assert_close(trace["layer"].couplings, layer.double()(poses.double()).couplings.float())


def errors_along_a_training_run(folder, monkeypatch):
    """For each step, the kernels' worst relative error against the loop, in loss, gradients and running statistics.

    Both start each step from the same weights. Two whole runs cannot be compared: eight steps turn a change in the
    last bit of the weights into one of up to 0.01, with no kernel and in float64 too.
    """
    gradients, errors = Stepper.gradients, []

    def both_ways(stepper, step):
        before, found = copy.deepcopy(stepper.model.state_dict()), []
        for on in (False, True):
            stepper.model.load_state_dict(before)
            with switch.kernels(on):
                statistics = gradients(stepper, step)
            tensors = [statistics[0], *(each.grad for each in stepper.parameters), *stepper.model.buffers()]
            found.append([each.double() for each in tensors])
        floor = 0.01 * statistics[2]  # of the gradient's norm: a bias before a batch norm has only rounding for one
        errors.append(max(float((a - b).norm() / a.norm().clamp_min(floor)) for a, b in zip(*found, strict=True)))
        return statistics

    monkeypatch.setattr(Stepper, "gradients", both_ways)
    settings = {"arch": "caps1", "size": 12, "steps": 8, "batch_size": 8, "limit": 64, "entropy_weight": 0.4}
    settings |= {"optimizer": "sgd", "lr": 0.01, "precision": "float32", "validation": 0.01, "data": "sample"}
    routelens.train(folder / "ckpt.pt", device=HERE, **settings)
    return sorted(errors)


def test_a_short_training_run_agrees_with_and_without_the_kernels(tmp_path, monkeypatch):
    errors = errors_along_a_training_run(tmp_path, monkeypatch)
    assert len(errors) == 8 and errors[0] > 0, "both ways took the same path"
    assert errors[-1] < STEP_TOLERANCE


@pytest.mark.parametrize("wrong", ["of_votes", "of_affine", "of_entropy"])
def test_the_short_training_run_catches_a_gradient_that_is_off_by_one_percent(wrong, tmp_path, monkeypatch):
    backend = ops.backend(torch.device(HERE))
    backward = backend.backward

    def faulty(of_entropy, **arguments):
        backward(of_entropy=of_entropy * (1.01 if wrong == "of_entropy" else 1), **arguments)
        if wrong in arguments:
            arguments[wrong] *= 1.01

    monkeypatch.setattr(backend, "backward", faulty)
    monkeypatch.setattr("routelens.routing.dispatch.trusted", lambda *_: True)  # or the first-use check would catch it
    errors = errors_along_a_training_run(tmp_path, monkeypatch)
    assert errors[-1] > STEP_TOLERANCE


def test_the_operator_keeps_torchs_rules(device):
    votes = torch.randn(2, 5, 2, 21, device=device).transpose(1, 2).requires_grad_()
    affine, initial = (torch.rand(shape, device=device, requires_grad=True) for shape in [(3, 21), (4, 3, 7)])
    torch._C._set_deterministic_algorithms(False)
    torch.library.opcheck(torch.ops.routelens.route, (votes, affine, initial, 3, "attention", 1.0, True, 2, 1))


@pytest.mark.parametrize("router", ["dynamic", "optim", "em", "sda", "group", "calibrated"])
def test_a_layer_compiles_as_one_graph(router):
    torch.compiler.reset()
    layer = routelens.ConvCapsules(4, 3, 3, dim=7, routing=routelens.Routing(router, 2), selu=True).to(HERE)
    poses, graphs = torch.randn(2, 4, 4, 5, 4, device=HERE, requires_grad=True), []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    expected = after_a_pass(copy.deepcopy(layer), poses)
    found = after_a_pass(torch.compile(layer, fullgraph=True, backend=backend), poses)
    assert_close(found, expected, rtol=1e-3, atol=1e-3)
    assert ("routelens.route" in graphs[0]) == (router in ("dynamic", "optim"))


@pytest.mark.skipif(HERE == "cpu", reason="needs a GPU")
def test_cuda_graphs_follow_new_votes():
    compiled = torch.compile(lambda votes: loss_of(routelens.route(votes)), mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        votes = (0.4 * torch.randn(8, 5, 3, 7, device=HERE)).requires_grad_()
        expected = torch.autograd.grad(loss_of(routelens.route(votes.double())), votes)
        assert_close(torch.autograd.grad(compiled(votes), votes), expected, rtol=1e-4, atol=1e-4)


def test_the_triton_kernels_compile_for_sm_90(tmp_path):
    pytest.importorskip("triton")
    script = Path(__file__).parents[2] / "benchmarks" / "registers.py"
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    run = subprocess.run([sys.executable, script, "--quick"], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    rows = run.stdout.splitlines()[2:]
    assert len(rows) == 3 and rows[0].endswith(", 0 |"), run.stdout


@pytest.mark.parametrize("fault", ["wrong gradient", "cannot compile"])
def test_a_faulty_kernel_is_reported_once_and_never_used(fault, monkeypatch):
    class Faulty:
        forward, workers = cpu.forward, cpu.workers

        def backward(**arguments):
            if fault == "cannot compile":
                raise RuntimeError("out of registers")
            cpu.backward(**arguments)
            arguments["of_votes"] *= 1.001

    votes, warnings = torch.randn(2, 5, 3, 7, requires_grad=True), []
    with monkeypatch.context() as patch:
        patch.setattr(trust, "_verdicts", {})
        patch.setattr(trust.log, "warning", lambda message, *values: warnings.append(message % values))
        patch.setattr(ops, "backend", lambda device: Faulty)
        results = [routelens.route(votes) for _ in range(2)]
    assert not any(isinstance(result, FusedResult) for result in results)
    assert len(warnings) == 1 and ("out of registers" in warnings[0] or "gradient of votes off by" in warnings[0])


@pytest.mark.parametrize("missing", ["triton", "llvmlite"])
def test_gradients_need_neither_compiler_and_never_import_torchs(missing):
    program = f"""
import sys; sys.modules["{missing}"] = None
import routelens, torch
votes = torch.randn(64, 32, 10, 16, requires_grad=True)
result = routelens.route(votes)
result.outputs.sum().backward()
print(type(result).__name__, bool(votes.grad.isfinite().all()), "torch._dynamo" in sys.modules)
"""
    environment = os.environ | {"ROUTELENS_KERNELS": "1"}
    run = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert run.stdout.split() == ["FusedResult" if missing == "triton" else "RoutingResult", "True", "False"], (
        run.stderr
    )
