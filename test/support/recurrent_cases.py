"""Checks of the recurrent kernels that run on any device, against loops in float64."""

import itertools
import math

import torch
from hypothesis import strategies as st

from support.helpers import assert_equal
from tpquant.invariant import recurrence
from tpquant.kernels import recurrent as kernels
from tpquant.kernels.functions import Action

_SHARED = {
    "dtype": st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    "rows": st.integers(1, 3),
    "seed": st.integers(0, 1000),
}
KINDS = ["delta", "kimi", "mamba2", "mamba", "full delta"]
TOLERANCES = {torch.float32: 3e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}


def convolution_problems(most_tokens):
    sizes = {"channels": st.sampled_from([1, 7, 300]), "taps": st.integers(1, 4), "dilation": st.integers(1, 3)}
    options = {"spare": st.integers(0, 2), "has_bias": st.booleans(), "by_token": st.booleans()}
    return st.fixed_dictionaries(_SHARED | sizes | options | {"tokens": st.integers(1, most_tokens)})


def recurrence_problems(most_tokens):
    sizes = {"key_size": st.sampled_from([1, 5, 32]), "value_size": st.sampled_from([1, 9, 64, 150])}
    options = {"kind": st.sampled_from(KINDS), "key_heads": st.integers(1, 2), "group": st.integers(1, 2)}
    return st.fixed_dictionaries(_SHARED | sizes | options | {"tokens": st.integers(1, most_tokens)})


def random_actions(rows, tokens):
    shares = torch.tensor([0.75, min(0.1, 2 / tokens), 0.15])
    return torch.multinomial(shares, rows * tokens, replacement=True).view(rows, tokens)


def convolution_operands(rows, tokens, channels, taps, dilation, spare, has_bias, by_token, dtype):
    weight = torch.randn(*([rows, tokens] if by_token else []), channels, taps)
    x, states = torch.randn(rows, tokens, channels), torch.randn(rows, channels, (taps - 1) * dilation + spare)
    return x.to(dtype), weight.to(dtype), torch.randn(channels) if has_bias else None, states.to(dtype)


def recurrence_operands(rows, tokens, kind, key_heads, group, key_size, value_size, dtype):
    heads = key_heads * group
    query, key = (torch.randn(rows, tokens, key_heads, key_size).to(dtype) for _ in range(2))
    decays = {"delta": (1, 1), "mamba2": (1, 1), "kimi": (key_size, 1)}.get(kind, (key_size, value_size))
    log_decay = -(3 * torch.randn(rows, tokens, heads, *decays) - 3).exp()  # from no decay to far below float32's range
    beta = None if "mamba" in kind else torch.rand(rows, tokens, heads).to(dtype)
    value = torch.randn(rows, tokens, heads, value_size).to(dtype)
    return query, key, value, log_decay, beta, torch.randn(rows, heads, key_size, value_size)


def convolution_loop(x, weight, bias, states, actions, dilation):
    weight, outs, lasts = weight.expand(*x.shape, -1), [], []
    for row, state in enumerate(states):
        for token, action in enumerate(actions[row].tolist()):
            if action == Action.SKIP:
                outs.append(torch.zeros_like(x[row, token]))
                continue
            seen = torch.cat(
                [torch.zeros_like(state) if action == Action.RESTART else state, x[row, token, :, None]], 1
            )
            terms = [tap * seen[:, -1 - age * dilation] for age, tap in enumerate(weight[row, token].T.flip(0))]
            outs.append(sum(terms) + (0 if bias is None else bias))
            state = seen[:, 1:]
        lasts.append(state)
    return torch.stack(outs).view(x.shape), torch.stack(lasts)


def recurrence_loop(query, key, value, log_decay, beta, states, actions, scale, normalizes):
    query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], 2) for x in (query, key))
    if normalizes:
        query, key = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
    outs, lasts = [], []
    for row, state in enumerate(states):
        for token, action in enumerate(actions[row].tolist()):
            q, k, v = query[row, token], key[row, token], value[row, token]
            if action == Action.SKIP:
                outs.append(torch.zeros_like(v))
                continue
            state = torch.zeros_like(state) if action == Action.RESTART else state * log_decay[row, token].exp()
            if beta is not None:
                v = beta[row, token, :, None] * (v - torch.einsum("hkv,hk->hv", state, k))
            state = state + torch.einsum("hk,hv->hkv", k, v)
            outs.append(torch.einsum("hkv,hk->hv", state, q) * scale)
        lasts.append(state)
    return torch.stack(outs).view(value.shape), torch.stack(lasts)


def assert_near(actual, expected, tolerance):
    peak = float(expected.abs().max()) if expected.numel() else 0
    torch.testing.assert_close(actual.double().cpu(), expected, rtol=tolerance, atol=tolerance * max(peak, 1))


def moved(operands, to):
    return [None if x is None else x.to(to) for x in operands]


def scattered(x):
    """Returns the same values with the order of the strides reversed, and gaps between them."""
    if x is None:
        return None
    return x.new_full((*reversed(x.shape), 2), math.nan)[..., 1].permute(*reversed(range(x.ndim))).copy_(x)


def _check_cuts(run, by_token, states, actions, out, last):
    """Runs the rows again in pieces, in other slots, with other strides and threads, and compares the bits."""
    (rows, tokens), device = actions.shape, states.device
    slots, found = torch.randperm(rows + 1, device=device)[:rows], []
    pool = states.new_full((rows + 1, *states.shape[1:]), math.nan)
    for row, slot in enumerate(slots):
        if [action for action in actions[row].tolist() if action != Action.SKIP][:1] != [Action.RESTART]:
            pool[slot] = states[row]  # a restart must not read the NaN
    updates = torch.stack([slots[:, None].where(actions != Action.SKIP, -1), actions], -1)
    cuts, threads = sorted({0, tokens - 1, tokens, *torch.randint(tokens, (2,)).tolist()}), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for start, stop in itertools.pairwise(cuts):
            *pieces, piece_updates = (x if x is None else x[:, start:stop].flatten(0, 1) for x in (*by_token, updates))
            found.append(run(*map(scattered, pieces), pool, piece_updates).unflatten(0, (rows, -1)))
    finally:
        torch.set_num_threads(threads)
    assert_equal(torch.cat(found, 1), out)
    assert_equal(pool[slots], last)
    assert pool.isnan().sum() == pool[0].numel()


def check_convolution(device, seed, **sizes):
    torch.manual_seed(seed)
    operands, dilation = convolution_operands(**sizes), sizes["dilation"]
    actions = random_actions(sizes["rows"], sizes["tokens"])
    expected = convolution_loop(*moved(operands, torch.float64), actions, dilation)
    x, weight, bias, states, actions = moved([*operands, actions], device)
    out, last = recurrence.convolve(x, weight, bias, states, actions, dilation)
    assert_near(out, expected[0], TOLERANCES[sizes["dtype"]])
    assert_equal(last.double().cpu(), expected[1])

    def run(x, own_weight, pool, updates):
        states = scattered(pool)
        out = kernels.convolve(
            x, weight if own_weight is None else own_weight, scattered(bias), states, updates, dilation
        )
        pool.copy_(states)
        return out

    _check_cuts(run, [x, weight if sizes["by_token"] else None], states, actions, out, last)


def check_recurrence(device, seed, **sizes):
    torch.manual_seed(seed)
    operands, options = recurrence_operands(**sizes), (0.3, "mamba" not in sizes["kind"])
    actions = random_actions(sizes["rows"], sizes["tokens"])
    expected = recurrence_loop(*moved(operands, torch.float64), actions, *options)
    *by_token, states, actions = moved([*operands, actions], device)
    out, last = recurrence.recur(*by_token, states, actions, *options)
    assert_near(out, expected[0], TOLERANCES[sizes["dtype"]])
    assert_near(last, expected[1], TOLERANCES[torch.float32])
    _check_cuts(lambda *pieces: kernels.recur(*pieces, *options), by_token, states, actions, out, last)
    # A rank that holds only the last head.
    one_head = [None if x is None else x[:, :, -1:] for x in by_token]
    assert_equal(recurrence.recur(*one_head, states[:, -1:], actions, *options)[0], out[:, :, -1:])


def check_gradients(device, function, loop, operands, actions, *options):
    """Compares the gradients of a weighted sum of the output and the last states. Padding is filled with NaN."""
    found, weights = [], None
    for run, to in ((loop, torch.float64), (function, device)):
        leaves = [None if x is None else x.detach().to(to).requires_grad_() for x in operands]
        if run is loop:
            results = run(*leaves, torch.zeros(operands[0].shape[:2]) if actions is None else actions, *options)
            weights = [torch.randn(x.shape) for x in results]
        else:
            first = leaves[0].clone()
            if actions is not None:
                first.data[actions == Action.SKIP] = math.nan
            results = run(first, *leaves[1:], *moved([actions], device), *options)
        loss = sum((x * weight.to(x.device)).sum() for x, weight in zip(results, weights))
        found.append(torch.autograd.grad(loss, [x for x in leaves if x is not None], materialize_grads=True))
    for expected, actual in zip(*found, strict=True):
        assert_near(actual, expected, 3e-4)


def check_recurrence_gradients(device, kind, has_actions):
    torch.manual_seed(0)
    operands, actions = recurrence_operands(2, 70, kind, 2, 2, 4, 3, torch.float32), random_actions(2, 70)
    actions[0], options = actions[0].where(actions[0] != Action.RESTART, 0), (0.3, "mamba" not in kind)
    actions[1, 40] = Action.RESTART
    check_gradients(device, recurrence.recur, recurrence_loop, operands, actions if has_actions else None, *options)


def check_convolution_gradients(device, by_token, has_actions):
    torch.manual_seed(0)
    operands, actions = convolution_operands(3, 12, 5, 3, 2, 1, True, by_token, torch.float32), random_actions(3, 12)
    actions[0, 2:], actions[1, 10] = Action.SKIP, Action.RESTART
    check_gradients(device, recurrence.convolve, convolution_loop, operands, actions if has_actions else None, 2)
