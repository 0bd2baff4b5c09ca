"""Complete runs of real processes, compared with the simulation of the same sites.

The simulation comes first, so that the processes load its compiled kernels and do not each compile.
"""

import hashlib
import signal
from functools import partial

import pytest
from assertions import assert_error_output
from network.fault_injection import (
    disable_grace_period,
    limit_mask_group_size,
    signal_site_after_training,
)
from network.harness import LogFragment, LoopbackFederation
from network.site_fixtures import (
    SITE_NAMES,
    compute_prediction_agreement,
    create_site_table,
    find_leaked_values,
    write_site_logs,
    write_site_tables,
)

import vedette
from vedette.errors import ErrorCode


@pytest.fixture
def federation(tmp_path):
    with LoopbackFederation(tmp_path, SITE_NAMES) as federation:
        yield federation


def assert_nothing_leaked(federation):
    assert len(federation.list_message_paths()) > 100
    for path in federation.list_message_paths():
        assert not find_leaked_values(path.read_bytes(), federation.directory), path


def test_tabular_run_matches_simulation_and_leaks_no_identifiers(federation, tmp_path):
    paths = write_site_tables(tmp_path)
    test_table = create_site_table(9, 3000)
    assert len(set(find_leaked_values(paths["east"].read_bytes(), tmp_path))) > 100
    test_table.write_csv(tmp_path / "test.csv")
    simulated = vedette.train(list(paths.values()), label="kind", rounds=3)
    model = federation.run_training(
        paths, "--label", "kind", "--model", "auto", "--rounds", 3, "--test", tmp_path / "test.csv"
    )

    assert compute_prediction_agreement(model, simulated.model, test_table) >= 0.995
    assert federation.read_metrics().keys() >= simulated.metrics.keys() | {"test"}
    assert federation.read_metrics()["gain"] == simulated.metrics["gain"] | {"sites": {}}
    assert "<title>Vedette serve" in (federation.run_directory / "report.html").read_text()
    output_names = {path.name for path in federation.run_directory.iterdir()}
    assert output_names == {
        "model.vedette",
        "metrics.json",
        "config.toml",
        "checkpoint",
        "report.html",
    }
    for site in SITE_NAMES:
        global_model_bytes = (tmp_path / site / "model.vedette").read_bytes()
        assert global_model_bytes == (federation.run_directory / "model.vedette").read_bytes()
        personalized = vedette.load(tmp_path / site / "sites" / f"{site}.vedette")
        assert (
            compute_prediction_agreement(personalized, simulated.sites[site], test_table) >= 0.995
        )
        points = simulated.site_gains[site].points
        assert f"{points:+.2f}" in next(tmp_path.glob(f"*-{site}.log")).read_text()
        copies = (path.read_bytes() for path in (tmp_path / site / "sent").iterdir())
        logged_digests = {entry["sha256"] for entry in federation.read_sent_log(site)}
        assert logged_digests == {hashlib.sha256(content).hexdigest() for content in copies}
    assert_nothing_leaked(federation)


def test_traffic_run_uses_label_file_of_one_site(federation, tmp_path):
    paths, test_log, labels_path = write_site_logs(tmp_path, host_count=1)
    simulated = vedette.train(list(paths.values()), rounds=4, labels=labels_path)
    model = federation.run_training(
        paths, "--rounds", 4, site_options={"east": ["--labels", labels_path]}
    )

    assert model.model_file.labels.classes == ("normal", "implant")
    assert federation.read_metrics()["held_out"]["rows"] == simulated.metrics["held_out"]["rows"]
    assert set(model.predict(test_log)["prediction"]) >= {"normal", "implant"}
    assert compute_prediction_agreement(model, simulated.model, test_log) >= 0.995
    assert_nothing_leaked(federation)


def test_traffic_run_matches_simulation_with_several_mask_groups(tmp_path):
    sites = [f"site-{index}" for index in range(6)]
    paths, _, _ = write_site_logs(tmp_path, host_count=1, sites=sites)
    simulated = vedette.train(list(paths.values()))
    with LoopbackFederation(tmp_path, sites) as federation:
        coordinator = federation.start_coordinator(
            "--secure-aggregation", setup_hook=limit_mask_group_size
        )
        for process in [
            *(federation.start_site(site, path) for site, path in paths.items()),
            coordinator,
        ]:
            process.wait_for_exit()

    request_names = [entry.get("request") for entry in federation.read_sent_log("site-5")]
    assert request_names.count("adopt_baseline") == 2
    for site in sites:
        personalized = vedette.load(tmp_path / site / "sites" / f"{site}.vedette").model_file
        expected = simulated.sites[site].model_file
        assert (
            personalized.extra_sections["calibration"].metadata
            == expected.extra_sections["calibration"].metadata
        )


def test_fedma_changes_shapes_between_rounds(federation, tmp_path):
    paths = write_site_tables(tmp_path)
    config = tmp_path / "fedma.toml"
    config.write_text(
        'label = "kind"\nmodel = "mlp"\nstrategy = "fedma"\nrounds = 2\n'
        "options.mlp.hidden = [16, 8]\noptions.fedma.sigma = 0.3\n"
    )
    simulated = vedette.train(list(paths.values()), config=config)
    model = federation.run_training(paths, "--config", config)

    assert len(model.model_file.parameters.arrays["layers.0.bias"]) > 16
    assert compute_prediction_agreement(model, simulated.model, create_site_table(9, 3000)) >= 0.995


def test_secure_aggregation_survives_dropout_and_masks_updates(tmp_path):
    sites = [*SITE_NAMES, "south"]
    paths = write_site_tables(tmp_path, sites)
    unmasked_run = vedette.train(
        list(paths.values()), label="kind", model="dual-engine", rounds=12, aggregate="mean"
    )
    with LoopbackFederation(tmp_path, sites) as federation:
        options = "--label", "kind", "--rounds", 12, "--secure-aggregation"
        coordinator = federation.start_coordinator(*options, setup_hook=disable_grace_period)
        surviving_sites = [
            federation.start_site(site, paths[site], "--secure-aggregation") for site in SITE_NAMES
        ]
        federation.start_site(
            "south",
            paths["south"],
            setup_hook=partial(signal_site_after_training, signal.SIGKILL, 9),
        )
        for process in (*surviving_sites, coordinator):
            process.wait_for_exit()
        # A site that was down at the end still receives the model, without a quorum.
        south = federation.start_site("south", paths["south"])
        south.wait_for_output(LogFragment.WAITING_FOR_COORDINATOR)
        federation.start_coordinator(*options, "--resume").wait_for_output(LogFragment.RUN_FINISHED)
        south.wait_for_exit()

    model = (tmp_path / "south" / "model.vedette").read_bytes()
    assert model == (tmp_path / "east" / "model.vedette").read_bytes()
    rounds = federation.read_metrics()["rounds"]
    assert [entry["sites"] for entry in rounds[9:]] == [4, 3, 3, 3]
    assert rounds[9]["loss"] == pytest.approx(unmasked_run.metrics["rounds"][9]["loss"], rel=0.02)
    updates = [
        entry for entry in federation.read_sent_log("east") if entry.get("request") == "train"
    ]
    assert len(updates) == 12
    for update in updates:
        assert not update["facts"]
        assert all(array_type.startswith("int64") for array_type in update["arrays"].values())


def test_restart_does_not_reset_privacy_budget(federation, tmp_path):
    paths = write_site_tables(tmp_path, row_count=6000)
    options = "--label", "kind", "--rounds", 6, "--privacy-epsilon", 8, "--quorum", 3
    coordinator = federation.start_coordinator(*options)
    sites = [
        federation.start_site(site, paths[site], "--privacy-epsilon", 8) for site in SITE_NAMES[1:]
    ]
    killed_site = federation.start_site(
        "east", paths["east"], setup_hook=partial(signal_site_after_training, signal.SIGKILL, 2)
    )
    killed_site.wait_for_exit(-signal.SIGKILL)
    for process in (federation.start_site("east", paths["east"]), coordinator, *sites):
        process.wait_for_exit()

    assert federation.read_metrics()["privacy"]["epsilon"] <= 8
    assert sites[0].output.count("differential privacy at ε = 8") == 1
    # The unsent update spent budget, so east has none left for the last round.
    assert [entry["sites"] for entry in federation.read_metrics()["rounds"][1:]] == [3] * 5 + [2]

    # Another output directory does not reset the budget either.
    (tmp_path / "west").rename(tmp_path / "first-west")
    federation.run_directory = tmp_path / "second-run"
    federation.start_coordinator(*options[:-1], 1, "--wait", 0)
    output = federation.start_site("west", paths["west"], "--privacy-epsilon", 8).wait_for_exit(2)
    assert_error_output(output, ErrorCode.POLICY_VIOLATION, "--privacy-epsilon 8", "1 more")
    assert not any("arrays" in entry for entry in federation.read_sent_log("west"))


def test_logistic_run_with_secure_aggregation_matches_simulation(federation, tmp_path):
    paths = write_site_tables(tmp_path)
    (tmp_path / "config.toml").write_text("[options.logistic]\nregularization = 10\n")
    simulated = vedette.train(
        list(paths.values()), label="kind", model="logistic", config=tmp_path / "config.toml"
    )
    options = "--label", "kind", "--model", "logistic", "--config", tmp_path / "config.toml"
    model = federation.run_training(paths, *options, "--secure-aggregation")

    actual, expected = (
        trained.model_file.parameters.arrays["weight"] for trained in (model, simulated.model)
    )
    assert actual == pytest.approx(expected, abs=1e-4)
    importance = federation.read_metrics()["feature_importance"]
    assert importance == pytest.approx(simulated.metrics["feature_importance"], abs=0.01)
