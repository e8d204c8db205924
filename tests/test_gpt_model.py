"""The suites' GPT, apart from any sharding."""

import torch

from pytest_distparallel.suites.gpt.model import GPTConfig, make_model


def test_weights_stay_tied_where_moving_a_module_replaces_its_parameters(monkeypatch):
    monkeypatch.setattr(torch.__future__, "_overwrite_module_params_on_conversion", True)
    model = make_model(GPTConfig(tied=True, dtype=torch.float64), torch.device("cpu"))
    assert model.head.weight is model.embed.tokens.weight
