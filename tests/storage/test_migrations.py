"""Each migration supplies the value that earlier releases used, and preserves a stored one."""

from pathlib import Path

import numpy as np
import pytest
from assertions import raises_error

from vedette.errors import ErrorCode
from vedette.section import Section
from vedette.storage.container import read_container
from vedette.storage.migrations import get_original_defaults, migrate_config, migrate_sections

TRAFFIC_DIRECTORY = Path(__file__).parents[1] / "fixtures/flows-format-1"
STORED_RUN = dict.fromkeys(("rounds", "aggregate", "privacy_delta", "miss_rate", "alerts_per_day"))
OPTION_NAMES = {"fair": {"learning_rate", "matrix_gain"}, "plugin": {"rate"}, "knn": {"grid"}}


def migrate_options(options, **config):
    return migrate_config(config | {"options": options}, "config.toml", OPTION_NAMES.get)["options"]


def test_format_1_options_are_renamed_unless_their_owner_still_has_the_name():
    options = {
        "fair": {"rate": 0.1, "typo": 1},
        "plugin": {"rate": 0.2},
        "knn": {"grid": {"neighbours": [3]}},
        "unknown": {"rate": 0.3},
    }
    assert migrate_options(options) == options | {
        "fair": {"learning_rate": 0.1, "typo": 1},
        "knn": {"grid": {"neighbors": [3]}},
    }


def test_stored_run_gains_original_defaults_and_loses_ineffective_options():
    migrated = migrate_options({"fair": {"rate": 0.1, "summed_loss": True}}, **STORED_RUN)
    assert migrated == {"fair": {"learning_rate": 0.1, "matrix_gain": 1.0}}
    options = {"fair": {"matrix_gain": 3.0}}
    assert migrate_options(options, **STORED_RUN) == options


def test_original_defaults_are_those_that_a_run_did_not_store():
    def get_defaults(**options):
        return get_original_defaults({"options": options}, {})

    assert get_defaults(fair={"rate": 1}) == {"fair": {"matrix_gain": 1}}
    assert get_defaults(fair={"matrix_gain": 3}) == {"fair": {}}
    assert get_defaults() == {}


def test_original_defaults_include_the_stored_values_of_changed_defaults():
    stored = {"rounds": 150, "options": {"fair": {"batch": 1536, "cap": 2, "matrix_gain": 2}}}
    defaults = get_original_defaults(stored, {"fair": ["rounds", "batch_size"]})
    assert defaults == {"fair": {"rounds": 150, "batch_size": 1536}}


@pytest.mark.parametrize("version", [1, 2])
def test_only_a_stored_attention_run_keeps_all_keys(version):
    options = {"attention-cnn": {"scaling": "min-max"}}
    migrated = migrate_options(options, format=version, **STORED_RUN)
    assert migrated == {"attention-cnn": {"scaling": "min-max", "max_keys": 0}}
    assert migrate_options(options, format=version) == options


def test_current_config_is_unchanged_and_newer_config_is_rejected():
    options = {"fair": {"rate": 0.1}}
    assert migrate_options(options, format=2) == options
    with raises_error(ErrorCode.NEWER_FORMAT, "config.toml", 3):
        migrate_options(options, format=3)


@pytest.mark.parametrize("kind", ["model", "checkpoint"])
def test_log_scaler_gains_its_original_bounds(kind):
    def migrate_encoder(encoder_kind, arrays):
        sections = {"encoder": Section({"kind": encoder_kind}, arrays)}
        return migrate_sections(kind, sections)["encoder"].arrays

    assert migrate_encoder("log-z-score", {})["bounds"].tolist() == [[-100], [100]]
    assert migrate_encoder("log-z-score", {"bounds": np.ones(1)})["bounds"].tolist() == [1]
    assert migrate_encoder("ramps", {}) == {}


def test_novelty_gains_a_class_axis_once():
    shapes = {"centre": (4,), "scale": (4,), "directions": (4, 2), "means": (3, 2)}
    sections = {"novelty": Section({}, {name: np.ones(shape) for name, shape in shapes.items()})}
    expected = {"centre": (1, 4), "scale": (1, 4), "directions": (1, 4, 2), "means": (3, 2)}
    for _ in range(2):
        sections = migrate_sections("model", sections)
        assert {name: array.shape for name, array in sections["novelty"].arrays.items()} == expected


def test_checkpoint_gains_empty_message_counts():
    assert migrate_sections("checkpoint", {})["ledger"] == Section({"sites": []})
    ledger = Section({"sites": ["east"]})
    assert migrate_sections("checkpoint", {"ledger": ledger})["ledger"] == ledger


@pytest.mark.parametrize(
    ("metadata", "other_sections", "expected"),
    [
        ({"flows": True}, {}, "traffic"),
        ({"flows": False}, {}, "tabular"),
        ({"flows": False}, {"blueprint backbone": Section()}, "imagery"),
        ({"domain": "imagery"}, {}, "imagery"),
    ],
)
def test_served_checkpoint_gains_its_data_domain(metadata, other_sections, expected):
    sections = migrate_sections("checkpoint", {"data": Section(metadata)} | other_sections)
    assert sections["data"].metadata == {"domain": expected}


@pytest.mark.parametrize("kind", ["checkpoint", "privacy budget"])
def test_privacy_account_retains_its_split_algorithm(kind):
    accounts = {"budget traffic": Section(), "budget west": Section({"splits_by_cell": True})}
    sections = migrate_sections(kind, accounts)
    assert sections["budget traffic"].metadata == {"splits_by_cell": False}
    assert sections["budget west"].metadata == {"splits_by_cell": True}


def test_traffic_model_gains_the_names_of_its_baseline_axes():
    traffic = read_container("model", TRAFFIC_DIRECTORY / "model.vedette")["traffic"]
    assert traffic.metadata["feature_sets"] == {"flow": 1, "host-activity": 1, "host-pair": 1}

    def get_level(direction, service, behavior):
        row = traffic.metadata["strata"].index([direction, service])
        return traffic.arrays["usual"][row, traffic.metadata["behaviors"].index(behavior)]

    # The fixture had no inbound traffic, so these are that release's minimum levels.
    assert {name: get_level("inbound", "web", name) for name in traffic.metadata["behaviors"]} == {
        "src_failed_ports_minute": 10,
        "src_failed_ports_hour": 25,
        "sweep_failed_peers_minute": 12,
        "sweep_failed_peers_hour": 40,
        "sweep_peers_minute": 150,
        "sweep_peers_hour": 600,
        "dest_failures_minute": 60,
        "dest_failures_hour": 300,
        "dest_peers_minute": 200,
        "pair_flows_minute": 300,
        "pair_flows_hour": 2000,
        "steady": 12,
        "upload": 4e6,
    }
    assert get_level("inbound", "login", "pair_flows_minute") == 12
    assert get_level("inbound", "name or time", "steady") == 60


def test_current_traffic_layout_is_preserved():
    metadata = {"feature_sets": {"flow": 2}, "behaviors": ["upload"], "strata": [["a", "b"]]}
    sections = {"traffic": Section(metadata, {"usual": np.ones((1, 1))})}
    assert migrate_sections("model", sections)["traffic"].metadata == metadata


def test_watch_state_gains_field_names_and_an_empty_home_network_estimate():
    sections = read_container("watch state", TRAFFIC_DIRECTORY / "watch.state")
    estimate = sections["survey"].arrays
    assert {name: (array.dtype, array.size) for name, array in estimate.items()} == {
        "block": (np.uint64, 0),
        "partner": (np.uint64, 0),
    }
    context = sections["context"]
    field_names = context.metadata["fields"]["subjects"]
    fields = dict(zip(field_names, context.arrays["subjects.values"].T, strict=True))
    assert (fields["timestamp"] > 1.7e9).all()
    assert (fields["flows_hour"] >= fields["flows_minute"]).all()
    assert (fields["sent_hour"] >= 40 * fields["flows_hour"] - 1e-6).all()  # One header per flow.


def test_current_watch_state_is_preserved():
    sections = {"context": Section({"fields": {}}), "survey": Section({"marker": 1})}
    assert migrate_sections("watch state", sections) == sections
