"""A site's privacy loss, across changed settings and across runs."""

import re
import shutil
from contextlib import ExitStack
from itertools import product

import numpy as np
import polars as pl
import pytest
from assertions import raises_error
from network.in_process_site import InProcessSite
from network.site_fixtures import create_site_table
from network.test_stored_runs import STORED_RUNS

import vedette
from vedette.config.settings import Settings, load_settings
from vedette.errors import ErrorCode
from vedette.federation.host import SiteHost
from vedette.federation.network.policy import SitePolicy
from vedette.federation.network.privacy_ledger import ACCOUNT_FILE, ACCOUNT_FILE_TYPE, PrivacyLedger
from vedette.federation.network.sent_log import read_sent_log
from vedette.federation.protections.privacy.budget import (
    SAMPLE_RATE,
    PrivacyBudget,
    compose_epsilon,
    import_accountants,
)
from vedette.federation.protections.privacy.releases import PrivateSite
from vedette.federation.queries.preparation import SET_SPLITS
from vedette.section import Section
from vedette.storage import container
from vedette.training.domain import get_domain_training
from vedette.training.inputs import read_dataset

PRIVATE_OPTIONS = {"label": "kind", "privacy_epsilon": 8, "model": "linear-svm", "rounds": 2}
TABLE = create_site_table(0, 4000)

SPLIT_CHANGING_SETTINGS = {
    "ignore": "duration",
    "label": "service",
    "seed": 1,
    "test_share": 0.3,
    "validation_share": 0.3,
}
REJECTED_SETTINGS = {
    "keep": "src_ip",
    "group_column": "service",
    "time_column": "duration",
    "drop_duplicates": True,
    "smote": True,
    "privacy_epsilon": 8.001,
    "privacy_delta": 1.001e-6,
    "rounds": 3,
    "model": "dual-engine",
    "strategy": "fedavg",
    "options": {"fair": {"validate_every": 1}},
}
ACCEPTED_SETTINGS = {
    "normal": "scan",
    "classes": "binary",
    "local_epochs": "2",
    "miss_rate": 0.5,
    "false_alarm_rate": 0.2,
    "adapt": False,
    "max_rows": 100,
    "aggregate": "mean",
    "secure_aggregation": True,
}
INAPPLICABLE_SETTINGS = {
    *("data", "test", "device", "sites", "split", "site_column", "labels", "home_net"),
    *("alerts_per_day", "pipeline", "backbone", "backbone_path", "image_size", "pixel_size"),
    *("bands", "white", "polygons", "tile", "previous_run", "verdicts"),
}


def create_private_site(frame=TABLE, **changes):
    settings = load_settings(**PRIVATE_OPTIONS | changes)
    host = get_domain_training("tabular").host_sites(
        [read_dataset("east", frame, settings)], settings
    )
    return host.sites["east"].get_extension(PrivateSite)


def test_every_setting_is_classified_by_its_effect_on_the_split():
    classified = {
        *SPLIT_CHANGING_SETTINGS,
        *REJECTED_SETTINGS,
        *ACCEPTED_SETTINGS,
        *INAPPLICABLE_SETTINGS,
    }
    assert classified == Settings.model_fields.keys()


@pytest.mark.parametrize(("name", "value"), (SPLIT_CHANGING_SETTINGS | REJECTED_SETTINGS).items())
def test_account_is_rejected_under_settings_that_could_exceed_it(name, value):
    original = create_private_site()
    if name in SPLIT_CHANGING_SETTINGS:
        assert (
            create_private_site(**{name: value}).site.row_splits != original.site.row_splits
        ).any()
    create_private_site().restore_account(original.accountant.to_section())
    with pytest.raises(vedette.InputError):
        create_private_site(**{name: value}).restore_account(original.accountant.to_section())


@pytest.mark.parametrize(("name", "value"), ACCEPTED_SETTINGS.items())
def test_accepted_settings_do_not_change_the_split(name, value):
    original = create_private_site()
    changed = create_private_site(**{name: value})
    changed.restore_account(original.accountant.to_section())
    request = {"plan": Section({"shares": [0.4, 0.3]})}
    assert dict(SiteHost([changed.site]).send(SET_SPLITS, request)) == {"east": Section()}
    np.testing.assert_array_equal(changed.site.row_splits, original.site.row_splits)


def test_account_accepts_added_rows_but_not_changed_columns():
    original = create_private_site()
    extended = create_private_site(pl.concat([TABLE, create_site_table(1)]))
    extended.restore_account(account := original.accountant.to_section())
    np.testing.assert_array_equal(extended.site.row_splits[: len(TABLE)], original.site.row_splits)
    with pytest.raises(vedette.InputError, match="columns"):
        create_private_site(TABLE.rename({"duration": "seconds"})).restore_account(account)


def get_full_cost(budget):
    return {
        "noise": budget.noise_multipliers,
        "uses": budget.max_use_counts,
        "selection_delta": budget.selection_delta,
    }


def test_total_epsilon_bounds_independent_accountant_for_every_split_pair():
    """The reference composes privacy loss distributions numerically, without Rényi divergences."""
    budget = PrivacyBudget(3, 1e-6, round_count=20, validation_count=3)
    cost = get_full_cost(budget)
    all_row_releases = {"class_names", "column_kinds", "count_rows"}
    validation_releases = {"validate", "count_signals", "count_scores"}
    splits = [
        {"test"},
        validation_releases,
        budget.max_use_counts.keys() - validation_releases - all_row_releases - {"test"},
    ]
    references = []
    for first, second in product(splits, repeat=2):
        release_names = [*all_row_releases, *first, *all_row_releases, *second]
        precision = sum(
            budget.max_use_counts[release] / budget.noise_multipliers[release] ** 2
            for release in release_names
            if release != "train"
        )
        accountant = import_accountants().PRVAccountant()
        training = [(budget.noise_multipliers["train"], SAMPLE_RATE, 20)] * release_names.count(
            "train"
        )
        accountant.history = [(precision**-0.5, 1.0, 1), *training]
        with np.errstate(divide="ignore"):
            references.append(accountant.get_epsilon(5e-7, eps_error=0.05))
    total = compose_epsilon(cost, [[cost]], 1e-6)
    assert 3.5 < max(references) <= total < 1.15 * max(references)
    assert compose_epsilon(cost, [[cost, cost]], 1e-6) == total
    assert compose_epsilon(cost, [], 1e-6) == pytest.approx(
        budget.compute_epsilon(budget.max_use_counts)
    )
    assert compose_epsilon(cost, [[cost | {"selection_delta": 1e-6}]], 1e-6) == np.inf


@pytest.fixture
def start_site(tmp_path):
    """Start a site in this process. All such sites have the same run id."""

    def begin_run(exit_stack, directory, name="east", data=TABLE, settings=None, **policy):
        site = InProcessSite(tmp_path / directory, exit_stack, data, name, **policy)
        return site.begin_run(**PRIVATE_OPTIONS | (settings or {}))

    return begin_run


@pytest.fixture
def run_site(start_site):
    def run_to_completion(*arguments, **options):
        with ExitStack() as exit_stack:
            return start_site(exit_stack, *arguments, **options).train_model()

    return run_to_completion


def test_summary_of_first_run_counts_no_other_runs(tmp_path):
    accountant = create_private_site().accountant
    policy = SitePolicy(privacy_ledger=str(tmp_path / "ledger"))
    summary = PrivacyLedger(policy, accountant, "east", "run", tmp_path).summary
    *counts, epsilon, delta = re.findall(r"\d[\d.e-]*\d|\d", summary.replace(str(tmp_path), ""))
    assert counts == []
    assert float(epsilon) == pytest.approx(8, abs=0.05)
    assert float(delta) == accountant.budget.delta


def test_epsilon_limit_applies_across_runs_until_increased(run_site, tmp_path, caplog):
    run_site("first")
    extended = pl.concat([TABLE, create_site_table(1)])
    for options in ({}, {"name": "west"}, {"data": extended}, {"settings": {"seed": 1}}):
        with raises_error(ErrorCode.POLICY_VIOLATION, "--privacy-epsilon"):
            run_site("second", privacy_epsilon=8, **options)
    assert not read_sent_log(tmp_path / "second")
    required_epsilon = float(re.findall(r"1 more in .* at most ε = ([\d.]+),", caplog.text)[-1])
    assert 11 < required_epsilon < 14
    with raises_error(ErrorCode.POLICY_VIOLATION, "--privacy-epsilon"):
        run_site("second", privacy_epsilon=required_epsilon - 0.02)
    run_site("second", privacy_epsilon=required_epsilon)
    with raises_error(ErrorCode.POLICY_VIOLATION, "--privacy-epsilon"):
        run_site("third", privacy_epsilon=required_epsilon)
    run_site("third", privacy_epsilon=8, privacy_ledger=str(tmp_path / "unrelated"))


def test_new_site_name_in_same_directory_does_not_reset_total(run_site):
    run_site("first")
    with raises_error(ErrorCode.POLICY_VIOLATION, "--privacy-epsilon"):
        run_site("first", name="west", privacy_epsilon=8)


def test_concurrent_sites_of_one_run_count_once(start_site, run_site, caplog):
    with ExitStack() as exit_stack:
        sites = [start_site(exit_stack, name, name, privacy_epsilon=8) for name in ("east", "west")]
        for site in sites:
            site.begin_run(
                **PRIVATE_OPTIONS
            ).train_model()  # A reconnection before the first reply costs nothing.
        with raises_error(ErrorCode.POLICY_VIOLATION, "--privacy-epsilon"):
            start_site(exit_stack, "east-again", "east", privacy_epsilon=8)
    caplog.clear()
    run_site("later")
    assert "this run and 1 more" in caplog.text


def test_concurrent_runs_cannot_exceed_limit_together(start_site):
    with ExitStack() as exit_stack:
        first, second = (start_site(exit_stack, name, privacy_epsilon=8) for name in ("one", "two"))
        first.train_model()
        with raises_error(ErrorCode.POLICY_VIOLATION, "--privacy-epsilon"):
            second.send_request("describe")


def test_copied_output_directory_does_not_reset_account(start_site, tmp_path):
    with ExitStack() as exit_stack:
        original = start_site(exit_stack, "original")
        original.send_request("describe")
        shutil.copytree(tmp_path / "original", tmp_path / "copy")
        copy = start_site(exit_stack, "copy")
        labels = original.train_model().model_file.labels.to_section()
        with raises_error(ErrorCode.RESOURCE_BUSY, "privacy-ledger"):
            copy.train_model()
        assert copy.begin_run(**PRIVATE_OPTIONS).is_accepted("adopt_labels", labels=labels)
    assert not any(entry.get("arrays") for entry in read_sent_log(tmp_path / "copy"))


def test_corrupt_ledger_stops_site(run_site, state_directory):
    run_site("first")
    ledger = state_directory / "vedette" / "privacy-ledger.safetensors"
    ledger.write_bytes(ledger.read_bytes()[:-9])
    with raises_error(ErrorCode.CORRUPT_FILE, "privacy-ledger"):
        run_site("second")


def test_dry_run_records_nothing(tmp_path, state_directory):
    invite = vedette.enroll("east", tmp_path, "localhost:1")["east"]
    assert vedette.rehearse(invite, TABLE, label="kind", privacy_epsilon=20)
    assert not state_directory.exists()


@pytest.fixture
def stored_directory(tmp_path):
    (directory := tmp_path / "stored").mkdir()
    shutil.copyfile(STORED_RUNS / "privacy.safetensors", directory / "privacy.safetensors")
    return directory


@pytest.mark.usefixtures("stored_directory")
def test_account_of_earlier_release_resumes_and_is_bound_to_its_settings(start_site, run_site):
    for _ in range(2):
        with ExitStack() as exit_stack:
            site = start_site(exit_stack, "stored", privacy_epsilon=8)
            assert site.is_accepted("describe")
    with pytest.raises(vedette.InputError, match="settings"):
        run_site("stored", settings={"ignore": "duration"})
    with raises_error(ErrorCode.POLICY_VIOLATION, "--privacy-epsilon"):
        run_site("new", privacy_epsilon=8)


def test_unscoped_account_is_verified_against_sent_description(start_site, tmp_path):
    with ExitStack() as exit_stack:
        assert start_site(exit_stack, "stored").is_accepted("describe")
    account_path = tmp_path / "stored" / ACCOUNT_FILE
    accounts = container.read_container(ACCOUNT_FILE_TYPE, account_path)
    for account in accounts.values():
        del account.metadata["scope"]  # As an earlier release stored it.
    account_path.write_bytes(content := container.serialize_container(ACCOUNT_FILE_TYPE, accounts))

    with ExitStack() as exit_stack, raises_error(ErrorCode.CHECKPOINT_MISMATCH):
        start_site(exit_stack, "stored", settings={"ignore": "duration"})
    assert account_path.read_bytes() == content
    with ExitStack() as exit_stack:
        assert start_site(exit_stack, "stored").is_accepted("describe")


def test_finished_run_of_earlier_release_counts_toward_total(
    run_site, stored_directory, tmp_path, caplog
):
    (stored_directory / "model.vedette").touch()
    invite = vedette.enroll("east", tmp_path / "fed", "localhost:1")["east"]
    for _ in range(2):
        with raises_error(ErrorCode.OUTPUT_EXISTS, stored_directory):
            vedette.join(invite, TABLE, stored_directory)
    with raises_error(ErrorCode.POLICY_VIOLATION, "--privacy-epsilon"):
        run_site("new", privacy_epsilon=8)
    assert "this run and 1 more" in caplog.text
