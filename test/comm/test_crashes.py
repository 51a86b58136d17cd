import os

import crashes
from ranks import PROCESSES


def first_error(target, *argument_lists):
    errors, segments = PROCESSES.Queue(), set(os.listdir("/dev/shm"))
    processes = [PROCESSES.Process(target=target, args=(*arguments, errors)) for arguments in argument_lists]
    try:
        for process in processes:
            process.start()
        return errors.get(timeout=60)
    finally:
        for process in processes:
            process.join(10)
            process.kill()
        assert set(os.listdir("/dev/shm")) <= segments


def test_a_waiting_rank_notices_that_its_peer_was_killed(tmp_path):
    assert "another rank has exited" in first_error(crashes.sum_until_rank_1_is_killed, (0, tmp_path), (1, tmp_path))


def test_the_launcher_names_the_rank_that_was_killed():
    assert first_error(crashes.launch_and_kill_rank_1, ()) == "rank 1 ended with SIGKILL"
