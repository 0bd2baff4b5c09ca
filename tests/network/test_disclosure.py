"""What the coordinator learns from a traffic run of real processes, on synthetic logs.

The run has prevalence, labels, verdicts, a previous run, signed keys and `--peers`.
"""

import re
from pathlib import Path

import numpy as np
import pytest
from federation.test_query_contract import QUERIES
from network.harness import LoopbackFederation
from network.identifier_search import PREFIX_BYTES, find_encodings, list_identifier_encodings
from small_groups import list_small_differences, list_small_groups
from traffic.prevalence_fixtures import (
    C2_NAME,
    SITE_NAMES,
    simulate_sites,
    write_site_directories,
)

import vedette
from vedette.config.settings import load_settings
from vedette.federation.disclosure import (
    DisclosureForm,
    describe_figures,
    get_disclosure_form,
    list_disclosures,
)
from vedette.federation.network import protocol
from vedette.federation.query import NoReply
from vedette.report.page import format_byte_size
from vedette.traffic.prevalence.table import PrevalenceTable
from vedette.traffic.ranking.adoption import Adoption

DOCS_PAGE = Path(__file__).parents[2] / "docs/concepts/secure-aggregation.md"
QUERIES_BY_NAME = {query.name: query for query in reversed(QUERIES)}
UNREADABLE_FORMS = {DisclosureForm.MASKED, DisclosureForm.PROTOCOL}


@pytest.fixture(scope="module")
def sites():
    return simulate_sites()


@pytest.fixture(scope="module")
def federation(sites, tmp_path_factory):
    directory = tmp_path_factory.mktemp("disclosure")
    data = write_site_directories(sites, directory / "logs")
    store_path, labels_path = directory / "east.db", directory / "labels.csv"
    vedette.hunt(data["east"], store=store_path)
    for stored in vedette.list_incidents(store_path).incidents:
        vedette.record_verdict(store_path, stored.incident.id, "malicious", note=C2_NAME)
    (c2_address,) = sites["west"].events["ssl"].filter(server_name=C2_NAME)["dest_ip"].unique()
    labels_path.write_text(f"address,start,end,class\n{c2_address},,,implant\n")
    # It also compiles the kernels, so that the processes do not each compile them.
    vedette.train(list(data.values()), directory / "previous", labels=labels_path, rounds=1)

    key_directory = directory / "keys"
    requests = [vedette.request_invite(site, key_directory) for site in sites]
    options = {
        site: [
            *("--key", key_directory / f"{site}.key", "--peers", key_directory),
            *("--previous-run", directory / "previous"),
        ]
        for site in sites
    }
    options["east"] += ["--verdicts", store_path]
    options["west"] += ["--labels", labels_path, "--home-net", "10.1.0.0/24"]
    with LoopbackFederation(directory, requests) as federation:
        federation.run_training(data, "--rounds", 1, site_options=options)
    return federation


def load_own_model(federation, site):
    return vedette.load(federation.directory / site / "sites" / f"{site}.vedette").model_file


def list_site_disclosures(federation, site):
    return list_disclosures(federation.read_sent_log(site), QUERIES_BY_NAME, load_settings())


def iter_messages(federation):
    """Yield the request name and the bytes of each message that a site sent."""
    for site in SITE_NAMES:
        for entry in federation.read_sent_log(site):
            path = federation.directory / site / "sent" / entry["sha256"]
            yield entry.get("request", ""), path.read_bytes()


def is_unreadable(request_name):
    query = QUERIES_BY_NAME.get(request_name)
    return query and get_disclosure_form(query, load_settings()) in UNREADABLE_FORMS


def read_files(*path_groups):
    return b"".join(path.read_bytes() for paths in path_groups for path in paths if path.is_file())


def read_documented_names():
    """Return the request names in the first column of the list of per-site figures."""
    section = DOCS_PAGE.read_text().split("## What the coordinator reads of each site")[1]
    cells = re.findall(r"^\| (.*?) \|", section.split("\n## ")[0], re.MULTILINE)
    return set(re.findall(r"`(\w+)`", " ".join(cells)))


def test_coordinator_receives_and_stores_no_identifier_or_unkeyed_hash(federation, sites):
    encodings = list_identifier_encodings(sites)
    for site in SITE_NAMES:
        table = PrevalenceTable.from_model_file(load_own_model(federation, site))
        encodings += [table.hash_key, *map(np.uint64.tobytes, table.domain_hashes)]
    messages = list(iter_messages(federation))
    feature_names = "mask_sketch", "sum_histograms_securely", "sum_verdict_patterns_securely"
    assert {name for name, _ in messages} >= {*feature_names, "sum_summary"}

    # Only random bytes are exempt from the search for 4-byte addresses.
    readable = b"".join(content for name, content in messages if not is_unreadable(name))
    readable += read_files(
        federation.run_directory.rglob("*"),
        federation.state_directory.rglob("*"),
        federation.directory.glob("*-serve.log"),
    )
    random = b"".join(content for name, content in messages if is_unreadable(name))
    random += read_files(federation.directory.glob("requests/*"))
    assert find_encodings(encodings, readable) == []
    assert find_encodings([item for item in encodings if len(item) >= PREFIX_BYTES], random) == []

    for pattern in ("logs/east/*", "east/sites/*", "east.db"):
        assert find_encodings(encodings, read_files(federation.directory.glob(pattern))), pattern


def test_search_finds_every_encoding_at_any_offset_of_a_message(federation, sites):
    encodings = list_identifier_encodings(sites)
    _, message = next(iter_messages(federation))
    content = b"".join(message[:index] + item for index, item in enumerate(encodings))
    assert find_encodings(encodings, content) == encodings
    assert find_encodings(encodings, message) == []


def test_documented_list_has_every_query_that_the_coordinator_can_read():
    readable_names = {
        query.name
        for query in QUERIES
        if get_disclosure_form(query, load_settings()) not in UNREADABLE_FORMS
        and not (isinstance(query.aggregation, NoReply) or query.omits_small_groups)
        and not (query.summary and not any(describe_figures(query)))
    }
    # A pooled fit is never networked.
    assert read_documented_names() == readable_names - {"fit_pooled"}


def test_sites_send_only_documented_replies_without_masks(federation):
    for site in SITE_NAMES:
        disclosures = list_site_disclosures(federation, site)
        readable = [item for item in disclosures if item.form not in UNREADABLE_FORMS]
        assert {item.request_name for item in readable} <= read_documented_names()
        assert DisclosureForm.SUPPRESSED not in {item.form for item in readable}
    for request_name, content in iter_messages(federation):
        query = QUERIES_BY_NAME.get(request_name)
        if query and query.requires_secure_sum:
            reply = protocol.parse_body(protocol.parse_message(content)[1])["reply"]
            assert all(np.abs(words).min(initial=2**62) > 2**16 for words in reply.arrays.values())
        elif query and (body := protocol.parse_message(content)[1]):
            reply = protocol.parse_body(body)["reply"]
            assert list_small_groups(query, reply) == list_small_differences([(query, reply)]) == []


def test_site_report_has_its_ranking_and_accounts_for_every_byte(federation):
    report = (federation.directory / "east" / "report.html").read_text()
    disclosures = list_site_disclosures(federation, "east")
    byte_count = sum(entry["bytes"] for entry in federation.read_sent_log("east"))
    assert sum(item.byte_count for item in disclosures) == byte_count
    assert format_byte_size(byte_count) in report
    sections = dict(re.findall(r'<section id="(\w+)">(.*?)</section>', report, re.DOTALL))
    assert {form for form, html in sections.items() if "count_peaks" in html} == {
        "figures",
        "masked",
    }
    assert {form for form, html in sections.items() if "measure_accuracy" in html} == {"exact"}
    adoption = Adoption.from_model_file(load_own_model(federation, "east"))
    assert next(adoption.describe_result()) in report


def test_summaries_of_a_site_take_under_half_a_megabyte(federation):
    summary_names = {"count_peaks", "count_numbers", "cross_tabulate", "count_scores", "test"}
    disclosures = list_site_disclosures(federation, "east")
    sizes = [item.byte_count for item in disclosures if item.request_name in summary_names]
    assert len(sizes) >= len(summary_names)
    assert sum(sizes) < 500_000
