import pytest
import torch
from helpers import untrained
from torch.testing import assert_close

from routelens import ConvCapsules, DenseCapsules, InputError, Routing, capture, rerouted
from routelens.models.symmetry import P4, PLANE
from routelens.routing import ROUTERS

PUBLISHED = [  # architecture, size, channels, classes, options, parameters
    ("capsnet", 28, 1, 10, {}, 6_804_224),
    ("capsnet", 28, 1, 10, {"decoder": True}, 6_804_224 + 1_411_344),
    ("caps1", 32, 1, 5, {}, 220_657),
    ("caps1", 32, 1, 10, {}, 252_897),
    ("caps1", 32, 3, 10, {}, 1_917_745),
    ("caps2", 32, 1, 5, {}, 1_748_929),
    ("caps2", 32, 1, 10, {}, 1_754_289),
    ("caps2", 32, 3, 10, {}, 1_755_441),
    ("caps3", 32, 1, 5, {}, 872_689),
    ("caps3", 32, 1, 10, {}, 1_000_929),
    ("caps3", 32, 3, 10, {}, 7_639_345),
    ("face-caps1", 128, 3, 2, {}, 1_655_936),
    ("face-caps2", 128, 3, 2, {}, 1_716_928),
    ("face-caps2", 128, 3, 2, {"decoder": True}, 1_716_928 + 25_355_008),
    ("cnn1", 128, 3, 2, {}, 194_370),
    ("cnn2", 128, 3, 2, {}, 194_370),
    ("cnn3", 128, 3, 2, {}, 3_324_178),
    ("cnn4", 128, 3, 2, {}, 772_290),
    ("resnet34-caps", 32, 3, 10, {}, 21_276_992 + 32 * 10 * 16 * 16),
]


@pytest.mark.parametrize(("arch", "size", "channels", "classes", "options", "count"), PUBLISHED)
def test_parameter_counts(arch, size, channels, classes, options, count):
    model = untrained(arch, size=size, channels=channels, classes=classes, **options)
    assert sum(parameter.numel() for parameter in model.parameters()) == count


@pytest.mark.parametrize(
    ("arch", "size", "channels", "shapes"),
    [
        ("capsnet", 28, 1, [(1152, 10)]),
        ("caps1", 32, 1, [(7, 7, 16, 32), (5, 5, 32, 16), (1, 1, 16, 10)]),
        ("caps3", 32, 1, [(4, 7, 7, 16, 32), (4, 5, 5, 32, 16), (4, 1, 1, 16, 10)]),
        ("caps2", 32, 1, [*[(side, side, 16, 16) for side in (8, 4, 2) for _ in range(3)], (1, 1, 16, 10)]),
        ("face-caps2", 128, 3, [(28, 28, 8, 8), (13, 13, 8, 16), (9, 9, 16, 16), (4, 4, 16, 4), (1, 1, 4, 10)]),
    ],
)
def test_published_grids(arch, size, channels, shapes):
    model = untrained(arch, size=size, channels=channels)
    with capture(model) as trace, torch.no_grad():
        assert model(torch.rand(2, channels, size, size)).shape == (2, 10)
    assert [layer.couplings.shape for layer in trace.values()] == [(3, 2, *shape) for shape in shapes]


@pytest.mark.parametrize("router", [*ROUTERS, "uniform"])
@pytest.mark.parametrize(
    ("arch", "size", "options"),
    [("capsnet-small", 20, {}), ("caps1", 14, {}), ("resnet34-caps", 8, {"stem": "two-layer", "capsule_layers": 2})],
)
def test_an_image_does_not_depend_on_its_batch(arch, size, options, router):
    model = untrained(arch, router, size, **options).double().eval()
    images = torch.rand(3, 1, size, size)
    assert_close(model(images)[:1], model(images[:1]))


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("arch", ["capsnet-small", "caps1", "face-caps1"])
def test_the_router_changes_no_initial_weight(arch, router):
    states = []
    for name in ("dynamic", router):
        torch.manual_seed(1)
        states.append(untrained(arch, name).state_dict())
    assert_close({key: value for key, value in states[1].items() if ".learned." not in key}, states[0], rtol=0, atol=0)


def test_p4_layers_are_equivariant():
    """Turning the image turns each grid of poses, and shifts the rotation axis by one."""
    on = P4()
    stem = torch.nn.Sequential(on.conv(2, 6, 3, lift=True), on.batch_norm(6), on.conv(6, 8, 3, 2, 1), on.max_pool(3, 1))
    layer = ConvCapsules(4, 3, 3, 2, routing=Routing("sda"), symmetry=on)

    def poses(images):
        return layer(stem(images).movedim(1, -1).unflatten(-1, (2, 4))).outputs

    images = torch.randn(2, 2, 19, 19)
    upright = poses(images)
    assert (upright - upright.roll(1, 1)).abs().max() > 0.01
    assert_close(poses(images.rot90(1, (2, 3))), upright.rot90(1, (2, 3)).roll(1, 1), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("channels", "padding"), [(3, 0), (8, 1)])
def test_a_strided_pointwise_convolution_equals_torchs_in_float64(channels, padding):
    """In float32 and channels-last, torch 2.13's own backward pass writes out of bounds at these sizes."""
    conv = PLANE.conv(channels, 16, 1, 2, padding).to(memory_format=torch.channels_last)
    images = torch.randn(8, channels, 64, 64).contiguous(memory_format=torch.channels_last)
    plain = torch.nn.functional.conv2d(images.double(), conv.weight.double(), conv.bias.double(), 2, padding)
    gradients = [torch.autograd.grad(out.square().mean(), conv.weight) for out in (conv(images), plain)]
    assert_close(conv(images), plain.float())
    assert_close(*gradients)


def test_caps3_is_invariant_on_odd_sides():
    model = untrained("caps3", size=17)
    images = torch.rand(2, 1, 17, 17)
    assert_close(model(images.rot90(1, (2, 3))), model(images), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: ConvCapsules(2, 3, 2, dim=2, selu=True), (2, 3, 3, 2, 2)),
        (lambda: DenseCapsules(3, 2, 2, 3), (2, 3, 2)),
    ],
)
def test_layers_pass_gradcheck(make, shape):
    layer = make().double()
    names = [name for name, _ in layer.named_parameters()]

    def outputs(poses, *weights):
        return torch.func.functional_call(layer, dict(zip(names, weights, strict=True)), poses).outputs

    assert torch.autograd.gradcheck(outputs, [torch.randn(shape).double().requires_grad_(), *layer.parameters()])


def test_dense_votes_follow_their_formulas():
    poses = torch.randn(2, 3, 4)
    layer = DenseCapsules(3, 4, 2, 4)
    assert_close(layer(poses).votes.tensor[1, 2, 0], layer.weight[2, 0] @ poses[1, 2])
    layer = DenseCapsules(3, 4, 2, 4, Routing("optim"))
    assert_close(layer(poses).votes.tensor[1, 2, 0], layer.weight[2, 0] @ poses[1, 2] / layer.weight[2, 0].norm())
    layer = DenseCapsules(3, 4, 2, 4, matrix_poses=True)
    assert_close(layer(poses).votes.tensor[1, 2, 0], (layer.weight[2, 0] @ poses[1, 2].view(2, 2)).flatten())
    layer = DenseCapsules(3, 4, 2, 4, shared_weights=True)
    assert_close(layer(poses).votes.tensor[1, 2, 1], layer.weight[0, 1] @ poses[1, 2])


@pytest.mark.parametrize("layer", [DenseCapsules(3, 4, 2, routing="em"), ConvCapsules(4, 2, 1, routing="em")])
def test_poses_of_the_wrong_shape_are_refused(layer):
    with pytest.raises(InputError, match=r"4\], not \[2, 4, 3\]"):
        layer(torch.zeros(2, 4, 3))


def test_a_baseline_put_in_later_keeps_the_router_and_is_undone():
    model = untrained("capsnet-small", "em")
    with rerouted(model, router="uniform", iterations=7):
        assert model.classes.routing == Routing("em", 7, links="uniform")
    assert model.classes.routing == Routing("em", 3)


def test_settings_of_another_architecture_are_refused():
    with pytest.raises(InputError, match="applies to: resnet34-caps"):
        untrained("caps1", regroup=True)
    with pytest.raises(InputError, match="at least 17 px"):
        untrained("capsnet", size=16)
    with pytest.raises(InputError, match=r"\[batch, 1, 28, 28\], but these have shape \[2, 3, 28, 28\]"):
        untrained("capsnet-small")(torch.rand(2, 3, 28, 28))


def test_weights_that_meet_only_padding_get_no_gradient_in_bfloat16():
    conv = PLANE.conv(16, 32, 3, 2, 1)
    features = torch.randn(4, 16, 1, 1).contiguous(memory_format=torch.channels_last)
    for _ in range(3):
        with torch.autocast("cpu", torch.bfloat16):
            total = conv(features).float().sum()
        torch.full_like(conv.weight, torch.nan)  # This is freed at once, and an unwritten gradient would show it.
        gradient = torch.autograd.grad(total, conv.weight)[0].flatten(2)
        assert gradient[..., 4].any() and not gradient[..., [0, 1, 2, 3, 5, 6, 7, 8]].any()
