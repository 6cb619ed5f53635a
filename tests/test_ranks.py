"""The tests' own launcher."""

import os
import signal
import time

import pytest

from support.ranks import on_ranks, raise_the_cause


def fail_beside_a_stuck_rank(how):
    if os.environ["RANK"] == "0":
        time.sleep(600)
    if how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    raise LookupError("the cause")


def test_a_failure_ends_the_other_ranks_and_is_not_blamed_on_them():
    with pytest.raises(AssertionError, match="rank 1 died with status -9"):
        on_ranks(2, fail_beside_a_stuck_rank, "killed")
    with pytest.raises(LookupError, match="the cause"):
        on_ranks(2, fail_beside_a_stuck_rank, "raises")


def test_a_kill_is_reported_although_the_lost_connection_was_seen_first(tmp_path):
    for name in ("0.log", "1.log", "1.error"):
        (tmp_path / name).touch()
    with pytest.raises(AssertionError, match="rank 0 died with status -9"):
        raise_the_cause([-9, 1], 1, tmp_path)
