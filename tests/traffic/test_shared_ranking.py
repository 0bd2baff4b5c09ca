"""Verdicts at one site change the ranking at the others, within bounds, and only if no worse."""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from hashlib import sha256
from html import unescape
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from assertions import raises_error
from traffic.prevalence_fixtures import (
    BROWSED_NAME,
    C2_NAME,
    CLIENT,
    MONDAY,
    POLLED_NAME,
    SITE_NAMES,
    simulate_browsing,
    simulate_timer,
    write_site_directories,
)

import vedette
from benchmarks.support.ranking import collect_inventory, create_site, federate_rankings
from vedette.errors import ErrorCode
from vedette.report.site import render_site_report
from vedette.section import Section
from vedette.traffic.engine import DetectionEngine
from vedette.traffic.incidents.open_incident import DISMISSAL_PREFIX
from vedette.traffic.logs.label_rules import read_label_rules
from vedette.traffic.ranking import patterns
from vedette.traffic.ranking.adoption import Adoption, ReplayCounts
from vedette.traffic.ranking.description import describe_ranking
from vedette.traffic.ranking.findings import LabeledFinding, label_findings
from vedette.traffic.ranking.indicators import load_indicators, store_indicators
from vedette.traffic.ranking.learned import LearnedRanking
from vedette.traffic.ranking.replay import select_candidate
from vedette.traffic.ranking.stores import assign_stores
from vedette.traffic.ranking.votes import VOTE_UNITS, VOTES_SHAPE, cast_votes, load_votes
from vedette.traffic.synthetic import merge_telemetry
from vedette.traffic.synthetic.command_and_control import (
    TUNNEL_PROFILES,
    BeaconProfile,
    simulate_dns_tunnel,
    simulate_inbound_beacon,
)
from vedette.traffic.triage.indicators import Indicator, create_indicator

BRIEF_BEACON = {"start_hour": 23.4, "period_seconds": 60}
"""Alone, it is only a finding."""
UNSEEN_NAME = "api.other-operator.test"
FORMAT_1_STORE = Path(__file__).parents[1] / "fixtures" / "format-1-store.db"


def list_findings(telemetry, model_file=None, ranking=None):
    telemetry, engine = merge_telemetry([telemetry]), DetectionEngine(model_file)
    engine.learned_ranking = ranking or engine.learned_ranking
    engine.process_batch(telemetry.flows, telemetry.events)
    return engine.tracker.list_open_incidents()


def get_finding(telemetry, model_file=None, ranking=None):
    (finding,) = list_findings(telemetry, model_file, ranking)
    return finding


def simulate_varied_poller(name, period_seconds=900, client=CLIENT):
    """Return a timer whose only evidence is its timing."""
    poller = simulate_timer(name, client=client, period_seconds=period_seconds, jitter=0.05)
    factors = np.resize([0.5, 1, 1.7], len(poller.flows))
    sizes = (pl.col("resp_ip_bytes") * factors).cast(poller.flows["resp_ip_bytes"].dtype)
    return replace(poller, flows=poller.flows.with_columns(sizes))


def cast_vote(telemetry, label):
    return cast_votes([LabeledFinding(get_finding(telemetry), label)])


def adopt_ranking(other_votes, findings=(), previous=None):
    labels = {incident.id: label for incident, label in findings}
    site = create_site("east", [item for item, _ in findings], lambda _, item: labels[item.id])
    site.previous = previous or LearnedRanking()
    return site.select_ranking(other_votes, None)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """East has confirmed and shared a brief beacon, and west has stored a finding on its name."""
    directory = tmp_path_factory.mktemp("ranking")
    sites = dict.fromkeys(SITE_NAMES, simulate_browsing([BROWSED_NAME]))
    sites["east"] = merge_telemetry([sites["east"], simulate_timer(C2_NAME, **BRIEF_BEACON)])
    write_site_directories(sites, directory)
    write_site_directories({"earlier": simulate_timer(C2_NAME, start_hour=21)}, directory)
    for logs, store in ("east", "first.db"), ("earlier", "west.db"):
        vedette.hunt(directory / logs, store=directory / store, include_findings=True)
    (stored,) = vedette.list_incidents(directory / "first.db", include_findings=True).incidents
    assert not stored.incident.is_alert
    vedette.record_verdict(directory / "first.db", stored.incident.id, "malicious", share=True)
    return directory


@pytest.fixture(scope="module")
def run(directory):
    stores = f"{directory / 'west.db'},{directory / 'first.db'}"
    return vedette.train([directory / name for name in SITE_NAMES], verdicts=stores)


def test_confirmed_variant_alerts_at_a_site_that_has_never_seen_it(run):
    variant = simulate_timer(UNSEEN_NAME, day=1, start_hour=23.2, period_seconds=100, jitter=0.3)
    alone, federated = get_finding(variant), get_finding(variant, run.sites["north"].model_file)
    assert federated.score > alone.score
    assert (alone.is_alert, federated.is_alert) == (False, True)
    assert get_finding(variant, run.model.model_file).score == alone.score
    unrelated = simulate_timer(UNSEEN_NAME, period_seconds=3600)
    assert (
        get_finding(unrelated, run.sites["north"].model_file).score == get_finding(unrelated).score
    )
    assert run.metrics["sent"]["kinds"].keys() >= {"sum_verdict_patterns_securely"}


def test_each_site_records_its_choice(run):
    adoptions = {name: Adoption.from_model_file(own.model_file) for name, own in run.sites.items()}
    assert {name: own.kept for name, own in adoptions.items()} == dict.fromkeys(
        SITE_NAMES, "federated"
    )
    counts = adoptions["east"].counts
    assert counts["federated"].confirmed == counts["local"].confirmed == 1
    assert counts["federated"].simulated >= counts["local"].simulated > 20
    assert Adoption.from_model_file(run.model.model_file) is None


def test_stored_features_teach_after_the_logs_are_gone(directory, run):
    lone_run = vedette.train(directory / "north", verdicts=[directory / "first.db"])
    (model,) = lone_run.sites.values()
    assert Adoption.from_model_file(model.model_file).kept == "local"
    assert get_finding(simulate_timer(UNSEEN_NAME, **BRIEF_BEACON), model.model_file).is_alert


def test_two_sites_send_no_vote_for_fewer_than_five_findings(directory):
    pair_run = vedette.train(
        [directory / "east", directory / "north"], verdicts=directory / "first.db"
    )
    assert not load_votes(pair_run.model.model_file)[0].any()
    incident = get_finding(simulate_timer(C2_NAME))
    findings = [LabeledFinding(replace(incident, domain=f"{n}.test"), "benign") for n in range(5)]
    assert not cast_votes(findings[:4], is_exact=False).any()
    assert cast_votes(findings, is_exact=False).any()


def test_site_has_one_vote_however_many_verdicts_it_has():
    incident = get_finding(simulate_timer(C2_NAME))
    findings = [LabeledFinding(replace(incident, domain=f"{n}.test"), "benign") for n in range(50)]
    assert cast_votes(findings).tolist() == cast_votes(findings[:1]).tolist()
    assert cast_votes(findings).max() == VOTE_UNITS


def test_benign_verdicts_dismiss_only_a_known_channel_to_a_server_that_they_name():
    poller, attack = (simulate_varied_poller(name, 600) for name in (POLLED_NAME, C2_NAME))
    # No two sites poll with the same period, and all have the attack.
    inventories = {
        site_name: collect_inventory(
            merge_telemetry([simulate_varied_poller(POLLED_NAME, period), attack])
        )
        for site_name, period in zip(SITE_NAMES, (600, 400, 290), strict=True)
    }

    def get_label(site_name, incident):
        return "benign" if incident.domain == POLLED_NAME else None

    ranking = federate_rankings(inventories, get_label)["east"]
    assert get_finding(poller).is_alert
    dismissed = get_finding(poller, ranking=ranking)
    assert not dismissed.is_alert
    assert dismissed.reasons[-1].startswith(DISMISSAL_PREFIX)
    mimic = simulate_varied_poller(POLLED_NAME, 600, client=CLIENT._replace(address="10.1.0.99"))
    for telemetry in attack, mimic:
        assert get_finding(telemetry).score > get_finding(telemetry, ranking=ranking).score > 0.5


@pytest.mark.parametrize(
    "attack",
    [
        simulate_timer(C2_NAME),
        simulate_timer("203.0.113.7"),
        simulate_varied_poller("203.0.113.7"),
        simulate_varied_poller(C2_NAME),
    ],
    ids=["named", "bare", "bare_and_varied", "named_and_varied"],
)
def test_benign_votes_for_every_pattern_hide_no_attack(attack):
    votes = np.zeros(VOTES_SHAPE, np.int64)
    votes[-1] = 1000 * VOTE_UNITS
    ranking, adoption = adopt_ranking(votes)
    assert adoption.kept == "federated"
    assert get_finding(attack, ranking=ranking).is_alert


def test_attack_that_alerted_anyway_opens_no_new_incident():
    votes = 3 * cast_vote(simulate_timer(C2_NAME, period_seconds=60), "malicious")
    brief = simulate_timer(UNSEEN_NAME, **BRIEF_BEACON)
    federated = get_finding(brief, ranking=adopt_ranking(votes)[0])
    assert get_finding(brief).score < federated.score < 0.5


def test_finding_that_a_site_already_has_alerts_only_with_two_sites():
    brief = simulate_timer(POLLED_NAME, **BRIEF_BEACON)
    votes, own = cast_vote(brief, "malicious"), LabeledFinding(get_finding(brief))
    one, two = (get_finding(brief, ranking=adopt_ranking(n * votes, [own])[0]) for n in (1, 2))
    assert own.incident.score < one.score < 0.5 < two.score


def test_own_verdicts_overrule_other_sites():
    for telemetry, own_label, other_label in (
        (simulate_timer(POLLED_NAME, **BRIEF_BEACON), "benign", "malicious"),
        (simulate_varied_poller(C2_NAME), "malicious", "benign"),
    ):
        own = LabeledFinding(get_finding(telemetry), own_label)
        ranking, adoption = adopt_ranking(3 * cast_vote(telemetry, other_label), [own])
        assert adoption.kept == "federated"
        assert get_finding(telemetry, ranking=ranking).is_alert == (own_label == "malicious")


def test_replay_rejects_a_ranking_that_loses_a_confirmed_attack():
    inventories = dict.fromkeys(SITE_NAMES, collect_inventory(simulate_timer(C2_NAME)))
    previous = federate_rankings(inventories, lambda *_: "benign")["east"]
    attack = LabeledFinding(get_finding(simulate_timer(C2_NAME)), "malicious")
    _, adoption = adopt_ranking(np.zeros(VOTES_SHAPE, np.int64), [attack], previous)
    assert (adoption.counts["previous"].lost, adoption.kept) == (1, "local")


@pytest.mark.parametrize(
    ("federated", "previous", "expected"),
    [
        ({}, {}, "federated"),
        ({}, {"false": 1}, "previous"),
        ({"false": 0, "lost": 1}, {}, "previous"),
        ({"false": 3, "confirmed": 9}, {"lost": 1}, "local"),
        ({"untriaged": 11}, {"lost": 1}, "local"),
    ],
)
def test_best_candidate_is_no_worse_than_local(federated, previous, expected):
    changes = {"federated": federated, "previous": previous, "local": {}}
    counts = {name: ReplayCounts(**{"false": 2} | own) for name, own in changes.items()}
    assert select_candidate(counts, alert_budget=10) == expected


def test_previous_ranking_is_replayed(directory, run, tmp_path):
    run.save(tmp_path / "first")
    (model,) = vedette.train(directory / "north", previous_run=tmp_path / "first").sites.values()
    counts = Adoption.from_model_file(model.model_file).counts
    assert (
        counts["previous"]
        == Adoption.from_model_file(run.sites["north"].model_file).counts["federated"]
    )


def test_label_of_an_infected_host_covers_only_its_incidents(tmp_path):
    timers = simulate_timer(C2_NAME), simulate_timer(POLLED_NAME, **BRIEF_BEACON)
    (tmp_path / "labels.csv").write_text(f"address,start,end,class\n{CLIENT.address},,,botnet\n")
    incidents = collect_inventory(merge_telemetry(timers)).incidents
    findings = label_findings(incidents, (), read_label_rules(tmp_path / "labels.csv"))
    assert {item.domain: label for item, label in findings} == {
        C2_NAME: "malicious",
        POLLED_NAME: None,
    }


def test_shared_indicator_matches_live_and_in_stores(directory, run, tmp_path):
    contact = simulate_browsing([C2_NAME], flow_count=1)
    logs = write_site_directories({"logs": contact}, tmp_path)["logs"]
    assert not vedette.hunt(logs).incidents
    (incident,) = vedette.hunt(logs, model=run.sites["north"], store=tmp_path / "db").incidents
    assert (incident.type, incident.source, incident.domain) == (
        "indicator",
        CLIENT.address,
        C2_NAME,
    )
    assert vedette.get_incident(tmp_path / "db", incident.id).evidence
    (stored,) = vedette.list_incidents(directory / "west.db", include_findings=True).incidents
    matches = {
        name: Adoption.from_model_file(own.model_file).indicator_matches
        for name, own in run.sites.items()
    }
    assert matches == {"east": (), "north": (), "west": (stored.incident.id,)}


def test_each_kind_of_indicator_matches_its_attack(run):
    rng, profile = np.random.default_rng(0), BeaconProfile(period_seconds=600)
    for attack in (
        simulate_timer("203.0.113.7"),
        simulate_inbound_beacon(rng, MONDAY, "203.0.113.8", CLIENT.address, profile),
        simulate_dns_tunnel(rng, MONDAY, CLIENT, "t.tunnel.invalid", TUNNEL_PROFILES["slow_c2"]),
    ):
        indicator = create_indicator(get_finding(attack))
        model_file = store_indicators(run.model.model_file, {"east": [indicator]})
        (match,) = [item for item in list_findings(attack, model_file) if item.type == "indicator"]
        assert (match.is_alert, match.local_host) == (True, CLIENT.address)
        assert not list_findings(simulate_browsing([BROWSED_NAME]), model_file)


def test_indicator_is_shared_only_on_request(directory, run, tmp_path, cli):
    assert load_indicators(run.model.model_file) == {"east": [Indicator("name", C2_NAME)]}
    store = shutil.copy(directory / "first.db", tmp_path)
    (stored,) = vedette.list_incidents(store, include_findings=True).incidents
    with raises_error(ErrorCode.CONFLICTING_OPTIONS, "--share"):
        vedette.record_verdict(store, stored.incident.id, "benign", share=True)
    with raises_error(ErrorCode.INVALID_OPTION, "--share"):
        create_indicator(replace(stored.incident, domain=None, direction="internal"))
    assert C2_NAME in cli("verdict", store, stored.incident.id, "malicious", "--share").out
    assert C2_NAME in cli("verdict", store, stored.incident.id, "malicious").err
    assert (
        C2_NAME.encode()
        not in vedette.train(directory / "east", verdicts=store).model.model_file.to_bytes()
    )


def test_undo_names_only_an_indicator_that_it_withdraws(directory, tmp_path, cli):
    store = shutil.copy(directory / "first.db", tmp_path)
    (stored,) = vedette.list_incidents(store, include_findings=True).incidents
    vedette.record_verdict(store, stored.incident.id, "malicious", share=True)
    assert C2_NAME not in cli("verdict", store, stored.incident.id, "undo").err
    assert C2_NAME in cli("verdict", store, stored.incident.id, "undo").err


def test_site_report_lists_indicators_and_patterns(run):
    def render_sections(site_name, *arguments):
        page = render_site_report(site_name, run.sites[site_name].model_file, None, *arguments)
        return dict(re.findall(r'<section id="([\w-]+)">(.*?)</section>', page.decode(), re.S))

    east, north = render_sections("east", None), render_sections("north", None)
    assert C2_NAME in east["shared-indicators"]
    assert C2_NAME in north["received-indicators"]
    assert "received-indicators" not in east
    assert "shared-indicators" not in north
    assert describe_ranking(run.sites["north"].model_file)["patterns"][0]["pattern"] in unescape(
        north["patterns"]
    )
    facts = {"indicators": [{"kind": "name", "value": UNSEEN_NAME}]}
    networked = render_sections("north", [], [{"request": "share_indicators", "facts": facts}])
    assert UNSEEN_NAME in networked["shared-indicators"]


def test_store_without_features_opens_and_is_not_modified(directory, tmp_path):
    store = Path(shutil.copy(FORMAT_1_STORE, tmp_path))
    vedette.list_incidents(store)  # Verdicts expire when a store is opened.
    with closing(sqlite3.connect(store)) as connection:
        content = list(connection.iterdump())
        vedette.train(directory / "north", verdicts=store)
        assert list(connection.iterdump()) == content
        vedette.hunt(directory / "earlier", store=store, include_findings=True)
        ((features,),) = connection.execute("SELECT features FROM features")
    assert json.loads(features)["period_seconds"] == pytest.approx(600, rel=0.1)


def test_store_must_exist_and_belong_to_one_site(directory):
    with raises_error(ErrorCode.FILE_NOT_FOUND, "absent.db"):
        vedette.train(directory / "east", verdicts=directory / "absent.db")
    stores, sources = [directory / "first.db", directory / "west.db"], {"a": (), "b": ()}
    assert assign_stores(stores, sources) == {"a": stores[:1], "b": stores[1:]}
    with raises_error(ErrorCode.INVALID_OPTION, "first.db"):
        assign_stores(stores[:1], sources)


def test_inspect_shows_what_was_learned(run, tmp_path, cli):
    run.sites["west"].model_file.save(tmp_path / "west.vedette")
    learned = vedette.inspect(tmp_path / "west.vedette")["learned"]
    (row,) = learned["patterns"]
    assert (row["log_odds"], row["can_cross_threshold"]) == (1.5, True)
    assert learned["adoption"]["kept"] == "federated"
    output = cli("inspect", tmp_path / "west.vedette").out
    assert row["pattern"] in output
    assert C2_NAME in output


@pytest.mark.parametrize(
    ("name", "metadata", "factor"),
    [
        ("pattern_ranker", {}, 10),
        ("pattern_ranker", {"layout": 2}, 1),
        ("indicators", {"sites": {"east": [{"kind": "name", "value": "\x1b[2J"}]}}, 1),
        ("adoption", {"kept": "other"}, 1),
        ("adoption", {"kept_model": "baseline", "model_counts": {}}, 1),
    ],
)
def test_model_with_an_invalid_section_is_rejected(run, tmp_path, name, metadata, factor):
    model_file = run.sites["west"].model_file
    section = model_file.extra_sections[name]
    arrays = {
        key: values * factor if key == "weights" else values
        for key, values in section.arrays.items()
    }
    model_file.with_sections(**{name: Section(section.metadata | metadata, arrays)}).save(
        tmp_path / "model"
    )
    with raises_error(ErrorCode.CORRUPT_FILE, name):
        vedette.load(tmp_path / "model")


def test_layout_of_stored_cells_is_unchanged():
    descriptions = "\n".join(map(patterns.describe_cell, range(patterns.CELL_COUNT)))
    assert (patterns.LAYOUT_VERSION, sha256(descriptions.encode()).hexdigest()[:12]) == (
        1,
        "13e739d0fa64",
    )
