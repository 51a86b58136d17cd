"""The scheduler and its pages, driven by a stand-in for a model that writes each token's prefix into its slot."""

import zlib

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tpquant.engine.block_manager import BlockManager, pages_in_a_window
from tpquant.engine.requests import Request
from tpquant.engine.sampling import Sampling
from tpquant.engine.scheduler import Scheduler

POSITIONS = np.arange(100)
FIRSTS = {"full": POSITIONS * 0, "sliding": (POSITIONS - 4).clip(0), "chunked": POSITIONS // 6 * 6}


def next_token(prefix, seed):
    return zlib.crc32(bytes([*prefix, seed])) % 3


def place(table, at, size):
    assert at // size >= table.start
    return table.pages[at // size - table.start], at % size


def run(prompts, new_tokens, size, spare, max_batch, step_tokens, kinds=("full",), states=None, keeps=0, guesses=()):
    """Checks every step, and returns the scheduler and how many tokens were computed.

    `states` is how many checkpoints a recurrent model has, and `guesses` gives each step's draft.
    """
    sampling, longest = Sampling(new_tokens, 0, 0, 1, ()), max(map(len, prompts)) + new_tokens
    requests = [Request(prompt, 0, sampling) for prompt in prompts]
    pools = [
        BlockManager(pages_in_a_window(FIRSTS[kind][:longest], size) + spare, size, FIRSTS[kind], keeps)
        for kind in kinds
    ]
    checkpoints = None if states is None else BlockManager(states, size, POSITIONS, states)
    scheduler, computed = Scheduler(pools, max_batch, step_tokens, checkpoints), 0
    scheduler.add(requests)
    slots, kept_states, most_held = [{} for _ in kinds], {}, [0] * len(kinds)
    drafts = iter(guesses if kinds and states is None else ())
    while chunks := scheduler.next_step():
        assert len(chunks) <= max_batch and all(start < stop for _, start, stop, _ in chunks)
        assert sum(chunk.stop - chunk.start for chunk in chunks) <= max(step_tokens, max_batch)
        computed += sum(chunk.stop - chunk.start for chunk in chunks)
        for source, target in scheduler.copies:
            kept_states[target] = kept_states[source]
        for index, (pool, kind, stored) in enumerate(zip(pools, kinds, slots)):
            held = {page for request in scheduler.running for page in request.tables[index].pages}
            assert len(held) == pool.count - pool.free and max(held) < pool.count
            most_held[index] = max(most_held[index], len(held))
            assert pool.touched <= most_held[index] + keeps or scheduler.preemptions
            for request, start, stop, _ in chunks:
                table = request.tables[index]
                assert table.start == FIRSTS[kind][start] // size and (guesses or table.stop == -(-stop // size))
                stored |= {place(table, at, size): request.inputs(0, at + 1) for at in range(start, stop)}
            for request, start, stop, _ in chunks:
                for at in range(FIRSTS[kind][start], stop):
                    assert stored[place(request.tables[index], at, size)] == request.inputs(0, at + 1)
        for request, start, stop, rows in chunks:
            assert states is None or not start or kept_states[request.slot] == request.tokens[:start]
            kept_states[request.slot] = request.tokens[:stop]
            for seen in [request.inputs(0, end + 1) for end in range(stop - rows, stop)]:
                if request.cached >= len(request.tokens) and not request.finish_reason:
                    assert seen == request.tokens
                    request.append(next_token(seen, requests.index(request) // 2), 0.0)
            if request.finish_reason:
                scheduler.remove(request)
            elif rows:
                request.draft = next(drafts, [])[: request.longest - len(request.tokens) - 1]
        assert computed < 100_000, "it does not finish"
    assert all(len(request.new_tokens) == new_tokens for request in requests)
    assert all(pool.free == pool.count for pool in pools)
    assert all(slot < max_batch + (states or 0) for slot in kept_states)
    return scheduler, computed


@settings(max_examples=max(400, settings().max_examples))
@given(
    prompts=st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=14), min_size=1, max_size=8),
    new_tokens=st.integers(1, 10),
    size=st.integers(1, 4),
    spare=st.integers(0, 12),
    max_batch=st.integers(1, 6),
    step_tokens=st.integers(1, 20),
    kinds=st.lists(st.sampled_from(list(FIRSTS)), unique=True),
    states=st.none() | st.integers(0, 3),
    keeps=st.integers(0, 20),
    guesses=st.lists(st.lists(st.integers(0, 2), max_size=4), max_size=30),
)
def test_every_token_sees_its_own_prefix_and_all_finish(**problem):
    scheduler, _ = run(**problem)
    assert not scheduler.waiting and not scheduler.running


def test_the_least_recently_used_prefix_goes_first():
    often, others = [9] * 9, [[index] * 9 for index in range(6)]
    prompts = [prompt for other in others for prompt in (often, other)]
    _, computed = run([*prompts, others[0]], 1, 4, 3, 1, 100, keeps=100)
    assert computed == 9 + 5 * 1 + 7 * 9


def test_equal_prompts_are_computed_once():
    for step_tokens in (10, 1000):
        scheduler, computed = run([list(range(41))] * 8, 1, 4, 20, 8, step_tokens, ["full", "sliding"])
        assert computed == 41 + 7 and scheduler.pools[0].touched <= 10 + 8


def test_running_out_of_pages_preempts():
    scheduler, computed = run([[0], [1], [2]], 10, 2, 2, 3, 100)
    assert scheduler.preemptions and computed > 30
