"""An FSDP rank writes two files at once. Neither may be cut short, and no error may be lost."""

import threading
import time

import pytest
import torch

from verl_sglang_fast.glue.verl09.fixes.fsdp_writes import written_together


class RunsWhenSaved:
    """It loads as a list of its action's result."""

    def __init__(self, action):
        self.action = action

    def __reduce__(self):
        return list, ([self.action()],)


def test_both_files_are_written_at_once(tmp_path):
    both = threading.Barrier(2, timeout=10)
    with written_together("model.pt", "optim.pt"):
        torch.save(RunsWhenSaved(both.wait), tmp_path / "model.pt")
        torch.save(RunsWhenSaved(both.wait), tmp_path / "optim.pt")
    places = [torch.load(tmp_path / file, weights_only=False) for file in ("model.pt", "optim.pt")]
    assert sorted(places) == [[0], [1]]


def test_the_first_file_is_whole_when_the_second_is(tmp_path):
    weight = torch.ones(4)
    with written_together("model.pt", "optim.pt"):
        torch.save([RunsWhenSaved(lambda: time.sleep(0.2)), weight], tmp_path / "model.pt")
        torch.save({}, tmp_path / "optim.pt")
        weight.zero_()
    assert torch.load(tmp_path / "model.pt", weights_only=False)[1].tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize("later_files", [["optim.pt"], []])
def test_the_first_files_error_is_raised(tmp_path, later_files):
    torchs_save = torch.save
    with pytest.raises(RuntimeError, match="missing does not exist"), written_together("model.pt", "optim.pt"):
        torch.save({}, tmp_path / "missing" / "model.pt")
        for file in later_files:
            torch.save({}, tmp_path / file)
    assert torch.save is torchs_save
