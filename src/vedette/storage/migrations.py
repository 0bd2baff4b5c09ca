"""Migrations of files that earlier releases stored. No other module handles an earlier format.

A migration runs as a file is read, and leaves a current file unchanged.
"""

from base64 import b64encode
from collections.abc import Callable, Collection, Mapping
from io import BytesIO
from itertools import product
from typing import Any

import numpy as np

from vedette.errors import ErrorCode, InputError
from vedette.section import Section, Sections, select_by_prefix

CONFIG_FORMAT_VERSION = 2
"""Of `config.toml` and of a checkpoint's settings. Format 1 has no `format` key."""

RENAMED_OPTIONS = {
    "rate": "learning_rate",
    "server_rate": "server_learning_rate",
    "decay": "weight_decay",
    "server_decay": "server_weight_decay",
    "batch": "batch_size",
    "optimiser": "optimizer",
    "most_sites": "max_sites",
    "balance": "class_weight_power",
    "focus": "focal_gamma",
    "rebuilding": "reconstruction_weight",
    "neighbours": "neighbors",
}
"""The options of models and strategies, from format 1 to format 2."""

_STORED_RUN_KEYS = {"rounds", "aggregate", "privacy_delta", "miss_rate", "alerts_per_day"}
"""Together these identify a file that a run wrote, which lists every default."""
_FIRST_RELEASE_OPTIONS: dict[str, dict[str, Any]] = {
    "fair": {"matrix_gain": 1.0},
    "boosted-trees": {"exact_search": True},
    "attention-cnn": {"max_keys": 0},
}
"""The values in effect before these options existed."""
_FIRST_RELEASE_SCALER_BOUNDS = ((-100.0,), (100.0,))
_UNPAIRED_RECORD_FIELDS = (
    *("src_ip", "src_port", "dest_ip", "dest_port", "ip_proto", "ts", "duration", "orig_pkts"),
    *("orig_ip_bytes", "resp_pkts", "resp_ip_bytes", "flags", "resp_flags"),
)

# The layouts that traffic models and watch states had before they stored these names. They are
# literals because they must not change when a feature, a behavior or a counter is added.
_ORIGINAL_FEATURE_SETS = {"flow": 1, "host-activity": 1, "host-pair": 1}
_ORIGINAL_BEHAVIORS = (
    *("src_failed_ports_minute", "src_failed_ports_hour"),
    *("sweep_failed_peers_minute", "sweep_failed_peers_hour"),
    *("sweep_peers_minute", "sweep_peers_hour"),
    *("dest_failures_minute", "dest_failures_hour", "dest_peers_minute"),
    *("pair_flows_minute", "pair_flows_hour", "steady", "upload"),
)
_ORIGINAL_STRATA = tuple(
    product(("outbound", "inbound", "internal"), ("other", "web", "name or time", "login"))
)
_ORIGINAL_HOST_FIELDS = {
    "subjects": [
        *("timestamp", "late_flow_count", "upload"),
        *("last_start_time", "interval_count", "mean_interval", "interval_deviation"),
        *("connected_seconds", "mean_connected_seconds"),
        *("flows_minute", "failures_minute", "sent_minute", "received_minute"),
        *("peers_minute", "ports_minute", "failed_peers_minute", "failed_ports_minute"),
        *("flows_hour", "failures_hour", "sent_hour", "received_hour"),
        *("peers_hour", "ports_hour", "failed_peers_hour", "failed_ports_hour"),
    ],
    "links": ["timestamp", "last_failure_time"],
}

type OptionLookup = Callable[[str], Collection[str] | None]
"""Returns the options that affect the run for a model or strategy, or None for an unknown name."""


def migrate_config(
    config: dict[str, Any], source: str, list_options: OptionLookup
) -> dict[str, Any]:
    """Return the settings of a TOML file or a checkpoint in the current format, minus `format`."""
    config = dict(config)
    version = config.pop("format", 1)
    if version not in (1, CONFIG_FORMAT_VERSION):
        raise InputError(
            f"{source}: has format {version!r}, and this release reads up to "
            f"{CONFIG_FORMAT_VERSION}. Upgrade Vedette.",
            ErrorCode.NEWER_FORMAT,
        )
    if not isinstance(tables := config.get("options"), dict):
        return config
    is_stored_run = config.keys() >= _STORED_RUN_KEYS
    if is_stored_run:
        tables = tables | {
            owner: defaults | tables[owner]
            for owner, defaults in _FIRST_RELEASE_OPTIONS.items()
            if isinstance(tables.get(owner), dict)
        }
    if version == 1:
        tables = {
            owner: _migrate_options(options, list_options(owner), is_stored_run)
            for owner, options in tables.items()
        }
    return config | {"options": tables}


def _migrate_options(
    options: Any, effective_names: Collection[str] | None, is_stored_run: bool
) -> Any:
    if effective_names is None or not isinstance(options, dict):
        return options  # Validation reports these.
    renamed = {
        name if name in effective_names else RENAMED_OPTIONS.get(name, name): value
        for name, value in options.items()
    }
    if isinstance(grid := renamed.get("grid"), dict):
        renamed["grid"] = {RENAMED_OPTIONS.get(name, name): values for name, values in grid.items()}
    if not is_stored_run:
        return renamed
    # A run also stored the options that had no effect on it, which are now errors.
    return {name: value for name, value in renamed.items() if name in effective_names}


def get_original_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that a stored run used and did not store."""
    return {"max_rows": 0} if "seed" in config and "max_rows" not in config else {}


def get_original_defaults(
    config: dict[str, Any], changed_defaults: Mapping[str, Collection[str]]
) -> dict[str, dict[str, Any]]:
    """Return, by model or strategy, the options of a stored run that today's defaults would alter.

    Those are the options that it did not store, and those that `changed_defaults` names.
    """
    original_defaults = {}
    for owner, stored in config["options"].items():
        implicit = _FIRST_RELEASE_OPTIONS.get(owner, {})
        used = implicit | {RENAMED_OPTIONS.get(name, name): value for name, value in stored.items()}
        used["rounds"] = config.get("rounds")  # The strategy's option is stored as a setting.
        names = (implicit.keys() - stored.keys()).union(changed_defaults.get(owner, ()))
        original_defaults[owner] = {name: used[name] for name in names & used.keys()}
    return original_defaults


def migrate_sections(kind: str, sections: Sections) -> Sections:
    """Return the sections of a stored container in the current format."""
    for migrate in _MIGRATIONS.get(kind, ()):
        sections = sections | migrate(sections)
    return sections


def _add_scaler_bounds(sections: Sections) -> Sections:
    """The log scaler clipped every column to the same bounds, and did not store them."""
    bounds = {"bounds": np.array(_FIRST_RELEASE_SCALER_BOUNDS, np.float32)}
    return {
        name: Section(section.metadata, bounds | section.arrays)
        for name, section in sections.items()
        if name.endswith("encoder") and section.metadata.get("kind") == "log-z-score"
    }


def _add_novelty_class_axis(sections: Sections) -> Sections:
    """All classes shared one covariance. An axis of length 1 broadcasts over them."""
    migrated = {}
    for name, section in sections.items():
        arrays = section.arrays
        if name.endswith("novelty") and np.ndim(arrays.get("centre", 0)) == 1:
            shared = arrays.keys() & {"centre", "scale", "directions"}
            migrated[name] = Section(
                section.metadata, arrays | {key: arrays[key][None] for key in shared}
            )
    return migrated


def _add_traffic_layout(sections: Sections) -> Sections:
    """A traffic model did not name its feature sets, or the axes of its baseline."""
    layout = {
        "feature_sets": dict(_ORIGINAL_FEATURE_SETS),
        "behaviors": list(_ORIGINAL_BEHAVIORS),
        "strata": list(map(list, _ORIGINAL_STRATA)),
    }
    return {
        name: Section(layout | section.metadata, section.arrays)
        for name, section in sections.items()
        if name.endswith("traffic") and "usual" in section.arrays
    }


def _add_host_field_names(sections: Sections) -> Sections:
    """A watch state did not name the fields of its host statistics."""
    return {
        name: Section({"fields": _ORIGINAL_HOST_FIELDS} | section.metadata, section.arrays)
        for name, section in sections.items()
        if name == "context"
    }


def _add_home_network_estimate(sections: Sections) -> Sections:
    """A watch state had no home network estimate. Estimation then starts with the next flow."""
    no_pairs = dict.fromkeys(("block", "partner"), np.empty(0, np.uint64))
    return {"survey": sections.get("survey", Section({}, no_pairs))}


def _convert_flagged_groups(sections: Sections) -> Sections:
    """A watch state's incidents were all the trained model's groups of flagged flows."""
    if "incidents" not in sections:
        return {}
    arrays, watch = sections["incidents"].arrays, sections["watch"]
    first_seen, last_seen, count, weight, _, next_count = arrays["states"].reshape(-1, 6).T
    groups = {
        "key": arrays["keys"],
        "priority": np.arange(1, len(count) + 1, dtype=np.uint64),
        "clock": np.array([len(count)]),
        "first_seen": first_seen,
        "last_seen": last_seen,
        "updated_at": last_seen,
        "event_count": count,
        "reported_count": next_count / 10,
        "weight": weight,
    }
    recent_times = watch.arrays | {"recent model": watch.arrays["recent"]}
    return {"model groups": Section({}, groups), "watch": Section(watch.metadata, recent_times)}


def _move_unpaired_records(sections: Sections) -> Sections:
    """A watch's decoder buffered the NetFlow records that waited for their reverse direction."""
    watch = sections.get("watch", Section({}))
    position = watch.metadata.get("position")
    if not (position and (rows := position.get("decoder", {}).get("held"))):
        return {}
    import polars as pl

    flags = (pl.col("flags").fill_null(0) | pl.col("resp_flags").fill_null(0)).clip(0) & 0x1F
    records = pl.DataFrame(rows, _UNPAIRED_RECORD_FIELDS, orient="row", infer_schema_length=None)
    records = records.cast({"flags": pl.Int64, "resp_flags": pl.Int64}).select(
        pl.exclude("flags", "resp_flags"),
        conn_state=pl.lit("OTH"),
        history=pl.format(">netflow:{}", flags),
    )
    records.write_ipc(content := BytesIO())
    position = position | {
        "decoder": position["decoder"] | {"held": []},
        "buffer": {"rows": {"conn": b64encode(content.getbuffer()).decode()}},
    }
    return {"watch": Section(watch.metadata | {"position": position}, watch.arrays)}


def _add_sent_counts(sections: Sections) -> Sections:
    """A checkpoint did not count the messages sent. Counting then starts with the resumed run."""
    return {"ledger": sections.get("ledger", Section({"sites": []}))}


def _add_data_domain(sections: Sections) -> Sections:
    """A served checkpoint stored only whether the data were flows."""
    metadata: Mapping[str, Any] = sections.get("data", Section()).metadata
    if "flows" not in metadata:
        return {}
    other = "imagery" if "blueprint backbone" in sections else "tabular"
    return {"data": Section({"domain": "traffic" if metadata["flows"] else other})}


def _add_split_algorithm(sections: Sections) -> Sections:
    """The first privacy accounts hashed rows by column type. A resumed run must keep that split."""
    return {
        f"budget {site_name}": Section({"splits_by_cell": False} | account.metadata, account.arrays)
        for site_name, account in select_by_prefix("budget ", sections).items()
    }


_MODEL_MIGRATIONS = (_add_scaler_bounds, _add_novelty_class_axis, _add_traffic_layout)
_MIGRATIONS: dict[str, tuple[Callable[[Sections], Sections], ...]] = {
    "model": _MODEL_MIGRATIONS,
    "checkpoint": (*_MODEL_MIGRATIONS, _add_sent_counts, _add_data_domain, _add_split_algorithm),
    "privacy budget": (_add_split_algorithm,),
    "watch state": (
        _add_host_field_names,
        _add_home_network_estimate,
        _convert_flagged_groups,
        _move_unpaired_records,
    ),
}
