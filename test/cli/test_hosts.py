"""A job across two hosts. As a script, this is one of its ranks."""

import json
import sys

import pytest
import torch
from support.selection import Needs

import tpquant
from tpquant.comm.group import exchange, group_of
from tpquant.comm.transport import transport_for
from tpquant.launch import launcher

TOKENS = torch.tensor([[5, 100, 17, 3, 64]])


def observe(mesh):
    logits = tpquant.load(sys.argv[1], mesh, "int8-exact")(TOKENS).logits
    group = group_of(mesh)
    return exchange((type(transport_for(logits, group.name)).__name__, logits.tolist()), group)


@pytest.mark.slow
def test_ranks_fall_back_together_and_keep_the_bits(tmp_path):
    import namespaces
    from support.models import tiny

    if not namespaces.available():
        Needs.NAMESPACES.skip()
    tiny("llama").save_pretrained(tmp_path)
    with namespaces.two_hosts() as hosts:
        results = hosts.torchrun((2, 1), __file__, tmp_path)
    assert [result.returncode for result in results] == [0, 0], [result.stderr for result in results]
    expected = tpquant.load(tmp_path, config="int8-exact")(TOKENS).logits.tolist()
    # The first host's two ranks could share memory, but not with the third.
    assert json.loads(results[0].stdout) == [["ProcessGroupTransport", expected]] * 3


if __name__ == "__main__" and (report := launcher.run(observe, None)):
    print(json.dumps(report))
