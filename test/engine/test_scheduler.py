"""The scheduler and its pages, driven by a stand-in for a model that writes each token's prefix into its slot."""

import zlib

from hypothesis import given, settings
from hypothesis import strategies as st

from tpquant.engine.block_manager import BlockManager
from tpquant.engine.requests import Request, Sampling
from tpquant.engine.scheduler import Scheduler


def next_token(prefix, seed):
    return zlib.crc32(bytes([*prefix, seed])) % 3


def run(prompts, new_tokens, size, spare, max_batch, step_tokens):
    """Checks every step, and returns the scheduler and how many tokens were computed."""
    sampling = Sampling(new_tokens, 0, 0, 1, ())
    requests = [Request(prompt, 0) for prompt in prompts]
    pages = BlockManager(-(-(max(map(len, prompts)) + new_tokens) // size) + spare, size)
    scheduler, slots, computed, most_held = Scheduler(requests, pages, max_batch, step_tokens), {}, 0, 0
    while chunks := scheduler.next_step():
        assert len(chunks) <= max_batch
        assert sum(chunk.stop - chunk.start for chunk in chunks) <= max(step_tokens, max_batch)
        held = {page for request in scheduler.running for page in request.pages}
        assert len(held) == pages.count - pages.free and max(held) < pages.count
        assert all(len(request.pages) * size < len(request.tokens) + size for request in scheduler.running)
        most_held = max(most_held, len(held))
        assert pages.touched == most_held or scheduler.preemptions
        for request, start, stop in chunks:
            assert start < stop
            computed += stop - start
            slots |= {(request.pages[at // size], at % size): request.tokens[: at + 1] for at in range(start, stop)}
        for chunk in chunks:
            request = chunk.request
            assert all(
                slots[request.pages[at // size], at % size] == request.tokens[: at + 1] for at in range(chunk.stop)
            )
            if chunk.reaches_the_end:
                request.append(next_token(request.tokens, requests.index(request) // 2), 0.0, sampling)
        assert computed < 100_000, "it does not finish"
    assert all(len(request.new_tokens) == new_tokens for request in requests) and pages.free == pages.count
    return scheduler, computed


@settings(max_examples=max(400, settings().max_examples))
@given(
    prompts=st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=14), min_size=1, max_size=8),
    new_tokens=st.integers(1, 10),
    size=st.integers(1, 4),
    spare=st.integers(0, 12),
    max_batch=st.integers(1, 6),
    step_tokens=st.integers(1, 20),
)
def test_every_token_sees_its_own_prefix_and_all_finish(prompts, new_tokens, size, spare, max_batch, step_tokens):
    scheduler, _ = run(prompts, new_tokens, size, spare, max_batch, step_tokens)
    assert not scheduler.waiting and not scheduler.running


def test_equal_prompts_are_computed_once():
    for step_tokens in (10, 1000):
        scheduler, computed = run([list(range(41))] * 8, 1, 4, 8, 8, step_tokens)
        assert computed == 41 + 7 and scheduler.pages.touched <= 10 + 8


def test_running_out_of_pages_preempts():
    scheduler, computed = run([[0], [1], [2]], 10, 2, 2, 3, 100)
    assert scheduler.preemptions and computed > 30
