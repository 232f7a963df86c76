"""The experiments' tasks, and their commands at tiny sizes."""

import functools
import sys

import pandas as pd
import pytest
import torch

from figures.experiments import induction_heads, selective_copying, training


def test_the_induction_answer_follows_the_only_earlier_trigger():
    tokens, answers = induction_heads.draw(200, 6, "cpu")
    places = set()
    for row, answer in zip(tokens.tolist(), answers[:, 0].tolist(), strict=True):
        place = row.index(induction_heads.TRIGGER)
        assert row.count(row[place]) == 2 and row[-1] == row[place] != answer == row[place + 1]
        places.add(place)
    assert places == {0, 1, 2, 3}


def test_the_copying_answers_are_the_data_in_order():
    tokens, answers = selective_copying.draw(50, 12, 4, "cpu")
    assert torch.equal(tokens[tokens > selective_copying.MARKER].view(50, 4), answers)
    assert (tokens[:, 12:] == selective_copying.MARKER).all()


def test_evaluating_in_pieces_changes_nothing(monkeypatch):
    model, found = training.two_layers(16, 8, "cpu"), []
    for piece in (64, 9):
        monkeypatch.setattr(induction_heads, "PIECE", piece)
        torch.manual_seed(1)
        found.append(induction_heads.evaluate(model, 20, 70, "cpu"))
    assert found[0] == pytest.approx(found[1], rel=1e-6)


def test_training_learns_and_only_selection_varies_delta(device):
    names = ("selective", "fixed")
    models = {name: selective_copying.build(name, 16, device.type) for name in names}
    task = functools.partial(selective_copying.draw, 16, 3, 1, device.type)
    run = selective_copying.train(models, task, 2e-2, 100, 600, progress=False)
    assert all(selective_copying.accuracy(model, task, 4) > 0.9 for model in models.values())
    values = run.deltas.groupby(["model", "layer"])["delta"].nunique()
    assert values["fixed"].max() == 1 < values["selective"].min()


@pytest.mark.parametrize(
    ("experiment", "flags"),
    [
        (induction_heads, "--train-length 8 --longest 7 --round 2"),
        (selective_copying, "--length 8 --recall 2"),
    ],
)
def test_the_commands_repeat_and_write_when_time_runs_out(tmp_path, monkeypatch, experiment, flags):
    name = experiment.__name__.rpartition(".")[2]

    def run(more):
        small = f"{flags} --device cpu --d-model 4 --batch 2 --samples 4 --steps 4 {more}"
        monkeypatch.setattr(sys, "argv", [name, *small.split(), "--out", str(tmp_path)])
        experiment.main()
        return [pd.read_csv(tmp_path / f"{name}{suffix}.csv") for suffix in ("", "_training")]

    results, history = run("")
    assert set(results["stopped_by"]) == {"steps"} and set(results["steps"]) == {4}
    assert history["loss"].equals(run("")[1]["loss"])
    assert not history["loss"].equals(run("--seed 1")[1]["loss"])
    results, _ = run("--seconds 1e-9")
    assert set(results["stopped_by"]) == {"seconds"} and results["steps"].max() < 4
    assert "--seconds 1e-09" in results["command"][0]
