"""Sites count their domains across real processes."""

import shutil
from functools import partial

import pytest
from assertions import raises_error
from network.harness import LoopbackFederation
from traffic.prevalence_fixtures import (
    BROWSED_NAME,
    C2_NAME,
    SITE_NAMES,
    simulate_sites,
    simulate_timer,
    write_site_directories,
)

import vedette
from vedette.errors import ErrorCode
from vedette.traffic.prevalence.table import Prevalence, PrevalenceTable
from vedette.traffic.ranking.adoption import Adoption
from vedette.traffic.ranking.indicators import load_indicators
from vedette.traffic.ranking.votes import VOTE_UNITS, load_votes
from vedette.traffic.triage.indicators import Indicator

OPTED_OUT_SITE = "south"
SHARED_NAME = "api.shared-indicator.test"


def load_table(directory, site):
    model = vedette.load(directory / site / "sites" / f"{site}.vedette")
    return PrevalenceTable.from_model_file(model.model_file)


def create_store(directory):
    """Confirm two beacons, and share the one that is not in the training logs."""
    logs = {name: simulate_timer(name) for name in (C2_NAME, SHARED_NAME)}
    store = directory / "verdicts.db"
    for name, path in write_site_directories(logs, directory / "earlier").items():
        (incident,) = vedette.hunt(path, store=store).incidents
        vedette.record_verdict(store, incident.id, "malicious", share=name == SHARED_NAME)
    return store


@pytest.fixture(scope="module")
def sites():
    return simulate_sites([*SITE_NAMES, OPTED_OUT_SITE])


@pytest.fixture(scope="module")
def federation(sites, tmp_path_factory):
    """A finished run, in which each site has its own key and east trusts only the others' keys."""
    directory = tmp_path_factory.mktemp("prevalence")
    key_directory = directory / "keys"
    requests = [vedette.request_invite(site, key_directory) for site in sites]
    options = {site: ["--key", key_directory / f"{site}.key"] for site in sites}
    options["east"] += ["--peers", key_directory]
    options["north"] += ["--verdicts", create_store(directory)]
    options[OPTED_OUT_SITE].append("--no-prevalence")
    with LoopbackFederation(directory, requests) as federation:
        data = write_site_directories(sites, directory / "logs")
        federation.run_training(data, site_options=options)
    return federation


def test_only_each_participating_site_gets_the_result(federation):
    assert federation.read_metrics()["prevalence"] == {"sites": list(SITE_NAMES)}
    for site in SITE_NAMES:
        table = load_table(federation.directory, site)
        assert table.get_prevalence(BROWSED_NAME) == Prevalence.ENDORSED
        assert table.get_prevalence(C2_NAME) == Prevalence.SHARED
        assert table.get_prevalence(f"only-at-{site}.example") == Prevalence.UNKNOWN
    for directory in federation.run_directory, federation.directory / "east":
        model_file = vedette.load(directory / "model.vedette").model_file
        assert PrevalenceTable.from_model_file(model_file) is None


def test_verdicts_of_one_site_reach_the_others_by_secure_sum(federation):
    model_file = vedette.load(federation.directory / "east" / "sites" / "east.vedette").model_file
    assert Adoption.from_model_file(model_file).kept == "federated"
    assert load_indicators(model_file) == {"north": [Indicator("name", SHARED_NAME)]}
    votes, is_exact = load_votes(
        vedette.load(federation.run_directory / "model.vedette").model_file
    )
    # One site has malicious verdicts, and three have benign labels.
    assert (votes.max(axis=1) / VOTE_UNITS).tolist() == [1, 0, 3]
    assert is_exact


def test_site_that_opts_out_sends_and_gets_nothing(federation):
    entries = federation.read_sent_log(OPTED_OUT_SITE)
    (entry,) = [entry for entry in entries if "sketch" in entry.get("request", "")]
    assert entry["facts"] == entry["arrays"] == {}
    assert load_table(federation.directory, OPTED_OUT_SITE) is None


def test_join_rejects_invalid_peers_before_connecting(federation, tmp_path):
    join = partial(
        vedette.join,
        federation.invites["east"],
        federation.directory / "logs" / "east",
        tmp_path / "output",
        key=federation.directory / "keys" / "east.key",
        peers=tmp_path,
        wait=0,
    )
    with raises_error(ErrorCode.FILE_NOT_FOUND, "--peers"):
        join()
    shutil.copy(federation.invites["west"], tmp_path / "west.request")
    with raises_error(ErrorCode.CORRUPT_FILE, "west.request"):
        join()
