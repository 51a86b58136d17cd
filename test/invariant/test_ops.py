"""Each replaced op by itself. The oracle is torch's own op in float64."""

import pytest
import torch
import torch.nn.functional as F
from support.helpers import assert_equal
from support.selection import quick_and_slow

from tpquant.invariant import ops
from tpquant.invariant.mode import Invariant

WIDTH = 70  # no multiple of a vector's length


def fixed(*shape, like):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) / 4
    return values.bfloat16().to(like.dtype)


def attend(x, **options):
    heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads.flip(-1), heads * 2, **options)


def rotated(x):
    pairs = torch.view_as_complex(x.to(torch.promote_types(x.dtype, torch.float32)).contiguous().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(pairs.real), pairs.imag.flip(-1))).to(x.dtype)


def batch_norm(x):
    mean, variance, gain = (fixed(5, like=x).abs() + shift for shift in (0, 1, 2))
    return F.batch_norm(x, mean, variance, gain, mean)


def written_to(x):
    return torch.sum(x.detach(), -1, out=x.new_empty(0)) + x[..., 0] * 0


def positive(x):
    return x.abs() + 0.5


def along(x):
    return (torch.arange(WIDTH) % 3).expand(x.shape)


# Each takes `[batch, 5, WIDTH]`, and keeps the batch first and its rows apart.
CASES = {
    **{
        name: getattr(F, name) for name in ["silu", "gelu", "softplus", "mish", "elu", "logsigmoid", "glu", "normalize"]
    },
    **{name: getattr(torch, name) for name in ["sigmoid", "tanh", "exp", "cos", "sin", "erf", "expm1", "square"]},
    **{name: lambda x, name=name: getattr(torch, name)(positive(x)) for name in ["log", "sqrt", "rsqrt", "log1p"]},
    **{f"pow {power}": lambda x, power=power: positive(x) ** power for power in [2, 3, 0.5, -0.5, 1.7, -1]},
    **{
        f"{name} over {dim}": lambda x, name=name, dim=dim: getattr(torch, name)(x, dim)
        for name in ["sum", "mean", "var", "std", "logsumexp"]
        for dim in [-1, 1, (1, 2)]
    },
    **{
        f"{name} over {dim}": lambda x, name=name, dim=dim: getattr(torch, name)(x, dim)
        for name in ["softmax", "log_softmax", "cumsum"]
        for dim in [-1, 1]
    },
    "a power of a number": lambda x: 2**x,
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus with a beta": lambda x: F.softplus(x, 2),
    "in place": lambda x: F.silu(x * 2, inplace=True).add_(x, alpha=0.3),
    "out": written_to,
    "alpha": lambda x: torch.sub(x, x.flip(-1), alpha=0.3),
    "lerp": lambda x: torch.lerp(x, x.flip(-1), 0.3).addcmul(x, x),
    "of integers": lambda x: x * torch.arange(1, WIDTH + 1).log().to(x.dtype),
    "complex": rotated,
    "var_mean": lambda x: torch.stack([*torch.var_mean(x, -1, correction=0), *torch.std_mean(x, -1)], -1),
    "norms": lambda x: torch.stack([x.norm(power, -1) for power in (1, 2, 3, torch.inf)], -1),
    "cosine": lambda x: F.cosine_similarity(x, x.flip(1), -1),
    "safe softmax": lambda x: torch.ops.aten._safe_softmax(
        x.masked_fill(torch.arange(5)[:, None] == 2, -torch.inf), -1
    ),
    "layer norm": lambda x: F.layer_norm(x, [WIDTH], fixed(WIDTH, like=x), fixed(WIDTH, like=x)),
    "layer norm of two dims": lambda x: F.layer_norm(x, [5, WIDTH]),
    "rms norm": lambda x: F.rms_norm(x, [WIDTH], fixed(WIDTH, like=x), 1e-6),
    "group norm": lambda x: F.group_norm(x, 5, fixed(5, like=x)),
    "instance norm": lambda x: F.instance_norm(x, weight=fixed(5, like=x)),
    "nansum and cross": lambda x: torch.linalg.cross(x[..., :3], x[..., 3:6]).nansum(-1),
    "batch norm": batch_norm,
    "linear": lambda x: F.linear(x, fixed(33, WIDTH, like=x), fixed(33, like=x)),
    "mm": lambda x: x @ fixed(WIDTH, 9, like=x),
    "matmul": lambda x: x @ x.mT,
    "einsum": lambda x: torch.einsum("btd,bte->bde", x, x),
    "baddbmm": lambda x: torch.baddbmm(x[..., :5], x, x.mT, beta=0.5, alpha=0.25),
    "mv": lambda x: torch.addmv(x[:, 0, 0], x[:, 1], fixed(WIDTH, like=x)) + x[:, 2] @ fixed(WIDTH, like=x),
    "dot": lambda x: torch.stack([row[0] @ row[1] for row in x]),
    "conv1d": lambda x: F.conv1d(x, fixed(10, 1, 4, like=x), fixed(10, like=x), padding=3, dilation=2, groups=5),
    "conv2d": lambda x: F.conv2d(x.unflatten(-1, (7, 10)), fixed(6, 5, 3, 2, like=x), stride=(2, 1), padding=(1, 0)),
    "pooling": lambda x: F.avg_pool2d(x.unflatten(-1, (7, 10)), 3),
    "resizing": lambda x: F.interpolate(x.unflatten(-1, (7, 10)), (9, 4), mode="bicubic"),
    "scatter_add": lambda x: torch.zeros_like(x).scatter_add(-1, along(x), x),
    "index_add": lambda x: torch.zeros_like(x).index_add(-1, along(x)[0, 0], x),
    "sort": lambda x: x.sort(-1, descending=True).values,
    "topk": lambda x: x.topk(3, -1).values,
    "attention": attend,
    "causal attention": lambda x: attend(x, is_causal=True, scale=0.1),
    "attention with a bias": lambda x: attend(x, attn_mask=fixed(2, 5, 5, like=x)),
}
every_case = pytest.mark.parametrize("name", CASES)
every_dtype = pytest.mark.parametrize(
    "dtype", quick_and_slow([torch.float32, torch.bfloat16], [torch.float16]), ids=str
)


def invariantly(function, *operands):
    with Invariant():
        return function(*operands)


@every_case
@every_dtype
def test_equal_bits_across_batch_strides_threads_and_modes(name, dtype):
    function, x, threads = CASES[name], torch.randn(211, 5, WIDTH).to(dtype), torch.get_num_threads()
    whole = invariantly(function, x)
    assert whole.dtype == dtype
    for rows in (slice(1), slice(200, 203)):
        assert_equal(invariantly(function, x[rows]), whole[rows])
    assert_equal(invariantly(function, x[:7].permute(2, 0, 1).contiguous().permute(1, 2, 0)), whole[:7])
    assert_equal(invariantly(function, x[:7].clone().requires_grad_()).detach(), whole[:7])
    with torch.inference_mode():
        assert_equal(invariantly(function, x[:7]), whole[:7])
    try:
        torch.set_num_threads(3)
        assert_equal(invariantly(function, x), whole)
    finally:
        torch.set_num_threads(threads)


@every_case
@every_dtype
def test_values_and_gradients_against_float64(name, dtype):
    # Distinct values, since a gradient goes to only one of several equal ones.
    x = (torch.rand(3, 5, WIDTH).argsort(-1) / 32 - 1.109375).to(dtype).requires_grad_()
    doubles = x.detach().double().requires_grad_()
    actual, expected = invariantly(CASES[name], x), CASES[name](doubles)
    weights = fixed(*actual.shape, like=x)
    ((actual * weights).sum() + (expected * weights).sum()).backward()
    for ours, theirs, roundings in [(actual, expected, 4), (x.grad, doubles.grad, 20)]:
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() <= roundings * torch.finfo(dtype).eps * max(theirs.norm(), 1)


def test_every_replacement_has_a_case(monkeypatch):
    ran = set()
    for table in (ops.REPLACEMENTS, ops.IN_A_LAYER):
        for name, function in table.items():
            monkeypatch.setitem(table, name, lambda *a, name=name, f=function, **k: (ran.add(name), f(*a, **k))[1])
    for function in CASES.values():
        invariantly(function, torch.randn(2, 5, WIDTH))
    only_on_gpus_or_in_graphs = {"_fused_rms_norm", "cudnn_batch_norm"}
    only_on_gpus_or_in_graphs |= {"_native_batch_norm_legit_no_training", "_batch_norm_no_update"}
    assert not ops.REPLACEMENTS.keys() - ran - only_on_gpus_or_in_graphs


@every_dtype
def test_zeros_and_masked_keys_change_no_bit_wherever_they_are(dtype):
    x, kept = torch.randn(2, 37, WIDTH).to(dtype), torch.randperm(90) < 37
    padded = torch.zeros(2, 90, WIDTH, dtype=dtype).masked_scatter(kept[:, None], x)
    with Invariant():
        assert_equal(padded.sum(1), x.sum(1))
        assert_equal(padded.mT @ padded, x.mT @ x)
        assert_equal(padded.masked_fill(~kept[:, None], torch.finfo(dtype).min).softmax(1)[:, kept], x.softmax(1))
        for mask in (kept, torch.zeros(90, dtype=dtype).masked_fill(~kept, -torch.inf)):
            assert_equal(attend(padded, attn_mask=mask[None])[:, :, kept], attend(x))


def test_floor_division_rounds_its_divisor_as_torch_does():
    x = torch.tensor([1.5, 0.9]).bfloat16()
    assert_equal(invariantly(torch.floor_divide, x, 0.3), x // 0.3)


def test_of_equal_values_the_first_leads():
    with Invariant():
        assert torch.zeros(300).topk(40).indices.tolist() == list(range(40))
        assert torch.zeros(300, dtype=torch.long).argsort(descending=True).tolist() == list(range(300))


def test_an_output_is_laid_out_as_torchs_is():
    x = torch.randn(3, 4, 5).permute(2, 0, 1)
    for function in (F.silu, torch.erf, lambda x: x.softmax(0), lambda x: x.sum(1)):
        assert invariantly(function, x).stride() == function(x).stride()


def test_empty_and_scalar_operands():
    for x in (torch.tensor(1.5), torch.empty(0, 3), torch.empty(3, 0)):
        for function in (torch.sum, torch.exp, lambda x: x.sum(-1), lambda x: x.mean(0), lambda x: x.softmax(-1)):
            torch.testing.assert_close(invariantly(function, x), function(x), equal_nan=True)
    assert_equal(invariantly(torch.mm, torch.empty(3, 0), torch.empty(0, 2)), torch.zeros(3, 2))
