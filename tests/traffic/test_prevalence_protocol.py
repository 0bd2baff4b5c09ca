"""The keyed sketch and its verified sum, with honest and dishonest parties."""

from functools import partial

import numpy as np
import polars as pl
import pytest

from benchmarks.support.prevalence import PrevalenceFederation
from vedette.errors import BadMessageError
from vedette.federation.network.certificates import parse_certificate
from vedette.federation.protections.secure.identity import SiteIdentity
from vedette.section import Section
from vedette.traffic.prevalence import coordinator, queries, sketch
from vedette.traffic.prevalence.inventory import DomainInventory
from vedette.traffic.prevalence.key_agreement import KeyAgreement
from vedette.traffic.prevalence.sketch import KeyedSketch
from vedette.traffic.prevalence.table import Prevalence
from vedette.traffic.prevalence.verified_sum import PRIME, ROW_COUNT

COMMON, C2 = "common.example", "c2.example"
BAD_SITE_DOMAIN = "only-at-bad-site.example"


def create_inventory(domains, incident_domains=()):
    has_incident = [domain in incident_domains for domain in domains]
    frame = pl.DataFrame({"domain": domains, "has_incident": has_incident})
    times = {"first_seen": 0.0, "last_seen": 1000.0}
    return DomainInventory(
        frame.with_columns(**times, flow_count=100, has_finding="has_incident"), 1000.0
    )


def create_inventories(site_count=4):
    """site-0 is the victim of the C2 of site-1, and all the sites use `COMMON`."""
    inventories = {f"site-{index}": create_inventory([COMMON]) for index in range(site_count)}
    inventories["site-0"] = create_inventory([COMMON, C2], [C2])
    inventories["site-1"] = create_inventory([BAD_SITE_DOMAIN, COMMON, C2])
    return inventories


def tamper_with_sketch(monkeypatch, modify_bits):
    """Make the site with `BAD_SITE_DOMAIN` send, and then prove, `modify_bits(bits)`."""
    encode_domains = KeyedSketch.encode_domains

    def encode_and_modify(self, is_endorsed):
        bits = encode_domains(self, is_endorsed)
        return modify_bits(bits) if len(is_endorsed) == 3 else bits

    monkeypatch.setattr(KeyedSketch, "encode_domains", encode_and_modify)


class RecordingFederation(PrevalenceFederation):
    """Records each exchange. `modify_reply(query, site_name, reply)` returns a reply or None."""

    def __init__(self, inventories, modify_reply=lambda query, name, reply: reply, **options):
        super().__init__(inventories, **options)
        self._modify_reply = modify_reply
        self.exchanges = []

    def send(self, query, sections, site_names):
        replies = {
            name: modified
            for name, reply in super().send(query, sections, site_names)
            if (modified := self._modify_reply(query, name, reply))
        }
        self.exchanges.append((query, sections, replies))
        return iter(replies.items())

    def list_replies(self, query):
        return [replies for sent, _, replies in self.exchanges if sent is query]


def test_result_equals_plain_count(monkeypatch):
    # A false match is then too rare to ever fail this test.
    monkeypatch.setattr(sketch, "_CELLS_PER_DOMAIN", 128)
    rng = np.random.default_rng(0)
    domains = np.array([f"domain-{index}.example" for index in range(600)])
    is_used = rng.random((5, len(domains))) < 0.4
    has_incident = is_used & (rng.random(is_used.shape) < 0.4)
    inventories = {
        str(index): create_inventory(domains[used].tolist(), set(domains[has_incident[index]]))
        for index, used in enumerate(is_used)
    }
    tables = PrevalenceFederation(inventories).count_domains()

    is_shared = is_used.sum(axis=0) >= 3
    expected = is_shared * np.where((is_used & ~has_incident).sum(axis=0) >= 2, 2, 1)
    assert set(expected) == {Prevalence.UNKNOWN, Prevalence.SHARED, Prevalence.ENDORSED}
    for table, used in zip(tables.values(), is_used, strict=True):
        actual = [table.get_prevalence(f"www.{domain}") for domain in domains]
        assert actual == (expected * used).tolist()


@pytest.mark.parametrize("factor", [2, 3, -1, PRIME - 2])
def test_site_that_sends_other_values_than_bits_is_excluded(monkeypatch, factor):
    tamper_with_sketch(monkeypatch, lambda bits: factor * bits.astype(np.int64))
    federation = PrevalenceFederation(create_inventories())
    table = federation.count_domains()["site-0"]
    assert federation.counted_names == ["site-0", "site-2", "site-3"]
    assert table.get_prevalence(C2) == Prevalence.UNKNOWN
    assert table.get_prevalence(COMMON) == Prevalence.ENDORSED


def test_inflated_sketch_would_succeed_without_proof(monkeypatch):
    tamper_with_sketch(monkeypatch, lambda bits: 3 * bits)
    monkeypatch.setattr(coordinator, "verify_proof", lambda *arguments: True)
    table = PrevalenceFederation(create_inventories()).count_domains()["site-0"]
    assert table.get_prevalence(C2) == Prevalence.ENDORSED


def test_one_inflated_cell_is_detected_behind_a_proof_of_the_honest_sketch():
    def inflate_cell(query, name, reply):
        if query is queries.MASK_SKETCH and name == "site-1":
            reply.arrays["masked"][17, 5] = (int(reply.arrays["masked"][17, 5]) + 2) % PRIME
        return reply

    federation = RecordingFederation(create_inventories(), inflate_cell)
    federation.count_domains()
    assert federation.counted_names == ["site-0", "site-2", "site-3"]


def test_site_that_fills_its_sketch_counts_as_one_site(monkeypatch):
    tamper_with_sketch(monkeypatch, np.ones_like)
    inventories = create_inventories()
    inventories["site-0"] = create_inventory([COMMON, C2, "own.example", "pair.example"], [C2])
    inventories["site-2"] = create_inventory([COMMON, "pair.example"])
    table = PrevalenceFederation(inventories).count_domains()["site-0"]
    assert table.get_prevalence(C2) == table.get_prevalence("own.example") == Prevalence.UNKNOWN
    assert table.get_prevalence("pair.example") == Prevalence.ENDORSED


def test_bad_site_cannot_endorse_a_c2_that_honest_sites_detect():
    inventories = create_inventories()
    inventories["site-2"] = inventories["site-3"] = inventories["site-0"]
    table = PrevalenceFederation(inventories).count_domains()["site-0"]
    assert table.get_prevalence(C2) == Prevalence.SHARED


def test_false_shares_release_nothing():
    def corrupt_shares(query, name, reply):
        if query is queries.VERIFY_SKETCHES and name == "site-1":
            reply.arrays["shares"] ^= 1
        return reply

    federation = RecordingFederation(create_inventories(), corrupt_shares)
    assert not federation.count_domains()["site-0"].levels.any()
    assert not federation.list_replies(queries.SET_PREVALENCE)


@pytest.mark.parametrize("step", queries.PREVALENCE_QUERIES[:-1], ids=lambda query: query.name)
def test_count_restarts_without_a_site_that_drops_out(step):
    def drop_reply(query, name, reply):
        return None if query is step and name == "site-1" else reply

    federation = RecordingFederation(create_inventories(), drop_reply)
    assert federation.count_domains()["site-0"].get_prevalence(COMMON) == Prevalence.ENDORSED
    assert federation.counted_names == ["site-0", "site-2", "site-3"]


def test_large_federation_counts_in_groups(monkeypatch):
    monkeypatch.setattr(coordinator, "MAX_GROUP_SIZE", 4)
    federation = RecordingFederation(create_inventories(7))
    tables = federation.count_domains()
    assert list(map(len, federation.list_replies(queries.MASK_SKETCH))) == [4, 3]
    assert {table.get_prevalence(COMMON) for table in tables.values()} == {Prevalence.ENDORSED}


def test_coordinator_sees_uniform_values_and_other_cells_in_each_run():
    bitmaps = []
    for _ in range(2):
        federation = RecordingFederation(create_inventories())
        federation.count_domains()
        (replies,) = federation.list_replies(queries.MASK_SKETCH)
        for reply in replies.values():
            assert reply.arrays["masked"].mean() == pytest.approx(PRIME / 2, rel=0.02)
        bitmaps.append(federation.exchanges[-1][1]["result"].arrays["bitmaps"])
    assert bitmaps[0].any()
    assert (bitmaps[0] != bitmaps[1]).any()


def test_two_sites_send_nothing():
    federation = RecordingFederation(create_inventories(2))
    federation.count_domains()
    assert federation.exchanges == []


def send_roster(modify_roster, identities=None):
    """Return the sites that accept the roster that a coordinator has modified."""
    federation = PrevalenceFederation(create_inventories(3), identities=identities)
    send = partial(federation.send, site_names=list(federation.participants))
    offers = [reply.metadata for _, reply in send(queries.OFFER_SKETCH_KEY, {})]
    roster = Section({"offers": modify_roster(offers)})
    return [name for name, _ in send(queries.SHARE_SKETCH_SECRET, {"roster": roster})]


def test_sites_reject_modified_roster():
    foreign_offer = KeyAgreement(SiteIdentity.create_simulated(1)[0], 256).offer
    substitute = {"public_key": foreign_offer["public_key"]}
    assert len(send_roster(list)) == 3
    assert send_roster(lambda offers: [*offers[:2], offers[2] | substitute]) == []
    assert send_roster(lambda offers: [*offers, foreign_offer]) == []
    assert send_roster(lambda offers: offers[:2]) == []
    assert send_roster(lambda offers: [*offers, offers[1]]) == []


def test_peer_keys_exclude_a_site_that_the_coordinator_certified():
    *identities, forged = SiteIdentity.create_simulated(4)
    keys = [parse_certificate(item.credentials.certificate).public_key() for item in identities]
    identities[0] = identities[0]._replace(peer_keys=keys[1:])
    forged_offer = KeyAgreement(forged, 256).offer
    assert len(send_roster(list, identities)) == 3
    assert send_roster(lambda offers: [*offers, forged_offer], identities) == ["site-1", "site-2"]


def test_site_cannot_replace_its_secret_after_committing_to_it():
    def replace_secret(query, name, reply):
        if query is queries.OFFER_SKETCH_KEY and name == "site-1":
            steps = federation.participants[name]._steps
            steps.gi_frame.f_locals["agreement"]._secret = bytes(36)
        return reply

    federation = RecordingFederation(create_inventories(), replace_secret)
    federation.count_domains()
    assert federation.list_replies(queries.MASK_SKETCH) == [{}]


def test_site_answers_one_challenge_and_none_that_reveals_a_row():
    federation = RecordingFederation(create_inventories())
    send = partial(federation.send, queries.VERIFY_SKETCHES, site_names=["site-0"])
    repeated_replies = []

    def repeat_challenge(query, name, reply):
        if query is queries.VERIFY_SKETCHES and name == "site-3":
            repeated_replies.append(list(send({"challenge": Section({"point": 1000})})))
        return reply

    federation._modify_reply = repeat_challenge
    federation.count_domains()
    assert repeated_replies == [[]]
    with pytest.raises(BadMessageError):
        send({"challenge": Section({"point": ROW_COUNT})})
