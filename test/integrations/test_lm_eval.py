import pytest
import torch
from support.models import real_tokenizer, tiny
from support.ranks import on_ranks

import tpquant

PAIRS = [("The capital of France is", " Paris"), ("Two and two make", " exactly four"), ("A", " b")]


@on_ranks(2)
def test_scores_do_not_depend_on_ranks_or_batches(mesh):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    tokenizer, floats = real_tokenizer(), tiny("llama", vocab_size=49152)
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(PAIRS)]
    model = tpquant.invariant_(tpquant.quantize_(tiny("llama", vocab_size=49152), "int8-exact"))
    alone = HFLM(model, tokenizer=tokenizer, batch_size=1).loglikelihood(requests)
    assert HFLM(tpquant.parallelize(model, mesh), tokenizer=tokenizer, batch_size=3).loglikelihood(requests) == alone

    ids = torch.tensor(tokenizer("".join(PAIRS[0])).input_ids)
    assert alone[0][0] == pytest.approx(floats(ids[None, :-1]).logits[0, -1].log_softmax(-1)[ids[-1]].item(), abs=0.1)
