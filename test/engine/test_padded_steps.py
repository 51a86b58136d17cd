"""A GPU pads each step to the size of a CUDA graph. Here the CPU runs those padded steps."""

from unittest import mock

import pytest
from support import invariance
from support.architectures import MODEL_TYPES
from support.helpers import assert_equal
from support.selection import quick_and_slow

from tpquant import Generator
from tpquant.engine import graphs, model_runner


class PaddedSteps(graphs.CudaGraphs):
    """Keeps a bucket's first step, and so its tensors, as a graph does."""

    def __init__(self, groups):
        super().__init__(groups)
        self.steps = {}

    def run(self, bucket, step):
        return self.steps.setdefault(bucket, step)()


@pytest.mark.parametrize("name", quick_and_slow(["Qwen3_5ForCausalLM"], ["Gemma3ForCausalLM", "DeepseekV3ForCausalLM"]))
def test_padding_changes_no_bit(name):
    _, model = invariance.models(name, MODEL_TYPES[name])
    tokens = invariance.TOKENS[0].tolist()
    calls = [[tokens[:20]], [tokens[3:30]], [tokens[:40], tokens[50:55], [9]], [tokens[:7], tokens[10:60]]]
    plain = Generator(model, max_batch=4, cache_tokens=512)
    expected = [[each.logprobs for each in plain.generate(prompts, 3, stop_token_ids=[])] for prompts in calls]
    with mock.patch.object(model_runner, "Recordings", PaddedSteps):
        padded = Generator(model, max_batch=4, cache_tokens=512)
        padded.generate([tokens] * 4, 1)  # so that the cache need not grow
        for prompts, logprobs in zip(calls * 2, expected * 2):
            assert_equal([each.logprobs for each in padded.generate(prompts, 3, stop_token_ids=[])], logprobs)
    assert {(32, 1), (64, 4), (4, None)} <= padded._engine.runner.graphs.steps.keys()
