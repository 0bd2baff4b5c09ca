"""A site's validation of the coordinator's requests, and its dry run."""

import json
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from assertions import assert_error_output, raises_error
from network.in_process_site import RUN_OPTIONS, InProcessSite
from network.site_fixtures import create_site_table, find_leaked_values

import vedette
from vedette.config.settings import PATH_OPTIONS, load_settings
from vedette.errors import ErrorCode
from vedette.features.audit import compute_row_digests
from vedette.features.buckets import DIGEST_BUCKET_COUNT, compute_digest_buckets
from vedette.features.schema import Schema
from vedette.federation.network import protocol
from vedette.federation.network.protocol import BEGIN_REQUEST, RunConfig
from vedette.federation.network.sent_log import read_sent_log
from vedette.federation.queries.preparation import DESCRIBE
from vedette.federation.splits import Split
from vedette.section import Section


@pytest.fixture
def create_site(tmp_path):
    with ExitStack() as exit_stack:
        yield lambda *data, **policy: InProcessSite(tmp_path, exit_stack, *data, **policy)


@pytest.fixture(scope="module")
def trained_site(tmp_path_factory):
    with ExitStack() as exit_stack:
        site = InProcessSite(
            tmp_path_factory.mktemp("site"), exit_stack, ignore="duration"
        ).begin_run()
        yield site, site.train_model()


@pytest.mark.parametrize(
    ("policy", "options", "identifier"),
    [
        ({"secure_aggregation": True}, {}, "--secure-aggregation"),
        ({"privacy_epsilon": 3}, {}, "--privacy-epsilon 3"),
        ({"privacy_epsilon": 3}, {"privacy_epsilon": 3.5}, "--privacy-epsilon 3"),
        ({"privacy_epsilon": 3}, {"privacy_epsilon": 3, "privacy_delta": 1e-3}, "--privacy-delta"),
        ({"min_rows": 901}, {}, "901"),
        ({"label": "kind"}, {"label": "service"}, "'kind'"),
        ({"ignore": "Service"}, {"label": "service"}, "--ignore"),
        ({"ignore": "state"}, {"group_column": "state"}, "--ignore"),
        ({}, {"label": "src_ip"}, "--label"),
        ({}, {"label": "state"}, "--label"),
        ({}, {"label": "bytes_out"}, "--label"),
        ({}, {"group_column": "src_ip"}, "--group-column 'src_ip'"),
        ({"group_column": "state"}, {"group_column": "service"}, "--group-column 'service'"),
    ],
)
def test_settings_cannot_override_site_policy(create_site, policy, options, identifier):
    with raises_error(ErrorCode.POLICY_VIOLATION, identifier):
        create_site(**policy).begin_run(**options)


def test_site_rejects_model_that_requires_pooled_data(create_site):
    with raises_error(ErrorCode.UNSUPPORTED_MODEL, "--model knn"):
        create_site().begin_run(model="knn")


@pytest.mark.parametrize("name", [*PATH_OPTIONS, "config", "device"])
def test_settings_cannot_contain_paths(create_site, tmp_path, name):
    config = RunConfig(load_settings(**RUN_OPTIONS), "tabular").to_section("run")
    config.metadata["settings"][name] = [str(tmp_path)] if name == "data" else str(tmp_path)
    with raises_error(ErrorCode.POLICY_VIOLATION, "'begin'"):
        create_site().send_request(BEGIN_REQUEST, terms=config)


def test_keep_option_restores_neither_ignored_columns_nor_addresses(create_site):
    data = create_site_table(0).with_columns(device_id="src_ip")
    site = create_site(data, ignore="duration").begin_run(keep="duration,src_ip,device_id")
    column_types = dict(next(site.transport.send(DESCRIBE, {}))[1].metadata["columns"])
    assert (column_types["src_ip"], column_types["device_id"]) == ("an address", "a row id")
    assert not {"duration", "src_ip", "device_id"} & set(
        site.train_model().model_file.schema.columns
    )


def test_site_can_allow_grouping_by_address(create_site):
    run = create_site(group_column="SRC_IP").begin_run(group_column="src_ip").train_model()
    assert run.metrics["held_out"]["rows"]


@pytest.mark.parametrize("column", ["duration", "src_ip", "kind", "absent"])
def test_only_offered_columns_can_be_queried(trained_site, column):
    with raises_error(ErrorCode.POLICY_VIOLATION, column):
        trained_site[0].send_request("share_values", columns=Section({"names": [column]}))


def test_site_leaves_with_too_few_labeled_rows(create_site):
    sparsely_labeled = create_site_table(0).with_columns(
        kind=pl.when(pl.int_range(pl.len()) < 49).then("kind")
    )
    with raises_error(ErrorCode.POLICY_VIOLATION, "50", "--min-rows"):
        create_site(sparsely_labeled).begin_run()


def test_classes_cannot_be_narrowed_to_few_rows_after_split(create_site, trained_site):
    rare = pl.when(pl.int_range(pl.len()) < 3).then(pl.lit("rare")).otherwise("kind")
    site = create_site(create_site_table(0).with_columns(kind=rare)).begin_run()
    labels = trained_site[1].model_file.labels
    site.send_request(
        "adopt_labels", labels=replace(labels, classes=("normal", "rare")).to_section()
    )
    site.send_request("hold_out", plan=Section({"shares": [0.1, 0.1]}))
    with raises_error(ErrorCode.POLICY_VIOLATION, "50", "--min-rows"):
        site.send_request(
            "adopt_labels", labels=replace(labels, classes=("rare", "none")).to_section()
        )


def test_split_cannot_leave_few_training_rows(create_site, trained_site):
    site = create_site().begin_run()
    site.send_request("adopt_labels", labels=trained_site[1].model_file.labels.to_section())
    _, body = site.send_request(
        "count_buckets", columns=Section({"numbers": ["bytes_out"], "categories": []})
    )
    # The request does not ask for suppression, and the site applies it anyway.
    assert not np.isin(protocol.parse_body(body)["reply"].arrays["rows"], range(1, 5)).any()
    column = create_site_table(0)["bytes_out"]
    row_counts = np.bincount(
        compute_digest_buckets(compute_row_digests(len(column), [column], []), seed=0),
        minlength=DIGEST_BUCKET_COUNT,
    )
    bucket_splits = np.where(
        np.arange(len(row_counts)) == list(row_counts).index(1), Split.TRAIN, Split.TEST
    )
    with raises_error(ErrorCode.POLICY_VIOLATION, "5 training rows"):
        site.send_request(
            "hold_out", plan=Section({"shares": [0.1, 0.1]}, {"bucket_parts": bucket_splits})
        )


def replace_arrays(section, **arrays):
    return replace(section, arrays=section.arrays | arrays)


def test_invalid_request_is_rejected_and_site_stays(trained_site):
    site, run = trained_site
    model = run.model_file.to_sections()
    weights = run.training_state.best_parameters["weights"]
    network = model["network"]
    encoder = model["encoder"]
    round_metadata = {"number": 1, "sites": 1, "rows": 9, "fewest_epochs": 1, "most_epochs": 1}
    broadcast = Section(round_metadata, {"weights": weights, "log_loss": np.zeros(1, np.float32)})
    first_layer = network.arrays["layers.0.weight"]
    invalid_requests = [
        ("fingerprint", {}),
        ("fit_pooled", {}),
        ("validate", {"model": Section({}, {"weights": weights[1:]})}),
        ("validate", {"model": Section({}, {"weights": weights * np.nan})}),
        ("train", {"brief": replace(broadcast, metadata=round_metadata | {"sites": -1})}),
        ("cross_tabulate", {"bins": Section({}, {"edges": np.zeros((3, 10_000), np.float32)})}),
        (
            "count_signals",
            model
            | {"network": replace_arrays(network, **{"layers.0.weight": first_layer[:, 16:]})},
        ),
        (
            "count_signals",
            model | {"network": replace_arrays(network, **{"normal.precision": weights[:3]})},
        ),
        ("count_signals", model | {"network": replace(network, metadata={"architecture": "onnx"})}),
        ("count_signals", model | {"encoder": replace_arrays(encoder, flagged=np.int32([99]))}),
    ]
    for request, sections in invalid_requests:
        assert site.get_refusal_reason(request, **sections)
    assert site.is_accepted("count_signals", **model)
    assert site.is_accepted("train", brief=broadcast)


def test_requests_must_be_in_order(create_site, trained_site):
    site = create_site()
    assert "'begin'" in site.get_refusal_reason("describe")
    assert "'adopt_schema'" in site.begin_run().get_refusal_reason("count_numbers")
    with raises_error(ErrorCode.POLICY_VIOLATION, "'hold_out'", "'adopt_encoder'"):
        trained_site[0].send_request("hold_out", plan=Section({"shares": [0.1, 0.1]}))


def test_invalid_preparation_request_makes_site_leave(create_site, trained_site):
    site = create_site(ignore="duration").begin_run()
    model = trained_site[1].model_file.to_sections()
    _, body = site.send_request("adopt_labels", is_replay=True, labels=model["labels"])
    assert protocol.parse_body(body) == {"reply": Section()}
    with raises_error(ErrorCode.POLICY_VIOLATION, "'hold_out'"):
        site.send_request("hold_out", plan=Section({"shares": [0.5, 0.499]}))
    site.send_request("hold_out", plan=Section({"shares": [0.1, 0.1]}))
    with raises_error(ErrorCode.POLICY_VIOLATION, "'adopt_schema'", "address"):
        site.send_request(
            "adopt_schema", schema=Schema((), {"state": ("via 203.0.113.9",)}).to_section()
        )
    site.send_request("adopt_schema", schema=model["schema"])
    with raises_error(ErrorCode.POLICY_VIOLATION, "'adopt_encoder'"):
        site.send_request(
            "adopt_encoder", encoder=replace_arrays(model["encoder"], flagged=np.int32([99]))
        )


def test_private_site_rejects_requests_that_could_bypass_noise(create_site, trained_site):
    site = create_site().begin_run(privacy_epsilon=8)
    model = trained_site[1].model_file.to_sections()
    width = trained_site[1].model_file.encoder.width
    site.send_request("adopt_labels", labels=model["labels"])
    site.send_request("hold_out", plan=Section({"shares": [0.1, 0.1]}))
    site.send_request("adopt_schema", schema=model["schema"])
    with raises_error(ErrorCode.POLICY_VIOLATION, "'adopt_encoder'"):
        site.send_request("adopt_encoder", encoder=Section({"kind": "unchanged"}))
    site.send_request("adopt_encoder", encoder=model["encoder"])

    request = Section({"normal_only": False, "radius": 1.0}, {"centre": np.zeros(width)})
    for arrays in ({"centre": np.zeros((600, width))}, {"paired": np.array([-1, width - 1])}):
        assert site.get_refusal_reason("sum_moments", wanted=replace_arrays(request, **arrays))
    assert site.is_accepted("sum_moments", wanted=request)

    spec = model | {"network": Section({"architecture": "none"}), "moments": Section()}
    with raises_error(ErrorCode.POLICY_VIOLATION, "'adopt_blueprint'", "class"):
        site.send_request("adopt_blueprint", classes=Section({}, {"rows": np.ones(2)}), **spec)
    assert "'grid'" in site.get_refusal_reason("count_numbers")
    with raises_error(ErrorCode.POLICY_VIOLATION, "'count_numbers'", "failed"):
        site.send_request("count_numbers", grid=Section({"normal_only": False}))


@pytest.mark.parametrize("model", ["linear-svm", "gru-attention", "attention-cnn"])
def test_site_accepts_each_network_family(create_site, tmp_path, model):
    create_site(create_site_table(0, 300)).begin_run(model=model).train_model()
    assert {entry["kind"] for entry in read_sent_log(tmp_path)} == {"reply"}


@pytest.mark.parametrize("options", [[], ["--label", "kind"]])
def test_dry_run_shows_all_text_without_coordinator(tmp_path, cli, options):
    invite = vedette.enroll("east", tmp_path, "localhost:1")["east"]
    create_site_table(0).filter(kind="normal").write_csv(data := tmp_path / "east.csv")
    command = "join", invite, data, "-o", tmp_path / "mine", "--dry-run", "--ignore", "state"
    stdout = cli(*command, *options).out
    assert all(text in stdout for text in ("train", '"https"', json.dumps(["state", "on request"])))
    assert '"rsto"' not in stdout
    assert not find_leaked_values(stdout.encode(), tmp_path)
    assert not (tmp_path / "mine").exists()


def test_dry_run_shows_the_sums_of_a_model_that_requires_masks(tmp_path):
    invite = vedette.enroll("east", tmp_path, "localhost:1")["east"]
    (config := tmp_path / "run.toml").write_text('model = "logistic"')
    entries = vedette.rehearse(invite, create_site_table(0), config=config, label="kind")
    assert "sum_logistic_derivatives" in {entry["request"] for entry in entries}


def test_dry_run_applies_privacy_required_by_site(tmp_path):
    invite = vedette.enroll("east", tmp_path, "localhost:1")["east"]
    policy = {"label": "kind", "privacy_epsilon": 20, "privacy_delta": 1e-8}
    entries = vedette.rehearse(invite, create_site_table(0, 4000), **policy)
    assert [entry["facts"]["loss"] for entry in entries if entry["request"] == "train"] == [0]


def test_invalid_options_stop_site_before_connecting(tmp_path, cli):
    invite = vedette.enroll("east", tmp_path, "localhost:1")["east"]
    create_site_table(0).head(20).write_csv(data := tmp_path / "east.csv")
    command = "join", invite, data, "-o", tmp_path / "mine"
    assert "--min-rows" in cli(*command, status=2).err
    assert "min_rows" in cli(*command, "--min-rows", 1, status=2).err
    assert "'servise'" in cli(*command, "--ignore", "servise", status=2).err
    assert_error_output(cli("join", data, invite, status=2).err, ErrorCode.CORRUPT_FILE, data)
