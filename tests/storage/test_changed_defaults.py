"""A default that changed applies to new runs, and not to those that an earlier release stored."""

import pytest

from vedette.config.settings import load_settings
from vedette.federation.checkpoint import Checkpoint
from vedette.storage import container

EARLIER_INCEPTION_OPTIONS = {
    "fair": {"rounds": 150, "batch_size": 1536, "validate_every": 10},
    "inception": {"batch_norm_share": 0.5},
}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"model": "inception"}, (300, 192)),
        ({"model": "inception", "rounds": 7, "options": {"fair": {"batch_size": 1536}}}, (7, 1536)),
        ({"model": "inception", "privacy_epsilon": 8}, (300, 192)),
        ({"model": "inception", "strategy": "fedavg"}, (30, 64)),
        ({"model": "attention-cnn"}, (150, 1536)),
    ],
)
def test_tuned_defaults_apply_to_one_model_and_strategy(settings, expected):
    strategy = load_settings(**settings).create_strategy()
    assert (strategy.rounds, strategy.batch_size) == expected


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("inception", EARLIER_INCEPTION_OPTIONS),
        ("attention-cnn", {"attention-cnn": {"max_keys": 0}}),
    ],
)
def test_checkpoint_resumes_with_earlier_defaults(tmp_path, model, options):
    earlier_settings = load_settings(model=model, options=options)
    Checkpoint(tmp_path, earlier_settings).save({})
    path = tmp_path / "latest.safetensors"
    sections = container.read_container("checkpoint", path)
    sections["settings"].metadata.pop("options.attention-cnn.max_keys", None)
    path.write_bytes(container.serialize_container("checkpoint", sections))

    checkpoint = Checkpoint(tmp_path, load_settings(model=model))

    assert checkpoint.load() is not None
    assert checkpoint.settings.to_resolved_dict() == earlier_settings.to_resolved_dict()
