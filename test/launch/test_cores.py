import os

from ranks import on_ranks

from tpquant.launch import cores


def two_sockets(root):
    """Eight cores of two threads each, numbered as Linux does: alternating nodes, siblings eight apart."""
    for cpu in range(16):
        (root / f"cpu{cpu}/topology").mkdir(parents=True)
        (root / f"cpu{cpu}/node{cpu % 2}").mkdir()
        (root / f"cpu{cpu}/topology/thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
    return cores.cores_by_node(set(range(16)), root)


def test_ranks_get_whole_cores_of_one_node(tmp_path):
    nodes = two_sockets(tmp_path)
    assert cores.shares(nodes, 3) == [[[0, 8], [2, 10]], [[4, 12], [6, 14]], [[1, 9], [3, 11], [5, 13], [7, 15]]]
    assert [len(share) for share in cores.shares(nodes, 1)] == [8]
    assert cores.shares(nodes, 9) == [[]] * 9


@on_ranks(2)
def test_claiming_pins_the_process(mesh):
    import torch

    allowed = os.sched_getaffinity(0)
    try:
        cores.claim(mesh.get_local_rank(), 2, None)
        own = cores.shares(cores.cores_by_node(allowed), 2)[mesh.get_local_rank()]
        assert os.sched_getaffinity(0) == ({cpu for core in own for cpu in core} or allowed)
        assert torch.get_num_threads() == max(1, len(own))
    finally:
        os.sched_setaffinity(0, allowed)
        torch.set_num_threads(1)
