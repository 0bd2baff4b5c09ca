import itertools
from fractions import Fraction

import numpy as np
import pytest
import scipy.stats
from assertions import raises_error
from interception import intercept_replies
from table_fixtures import create_flow_table, create_simulation, train_table_run

from vedette.config.settings import load_settings
from vedette.errors import ErrorCode
from vedette.federation.algorithms.gradient import TRAIN
from vedette.federation.algorithms.learner import Learner
from vedette.federation.algorithms.neural import VALIDATE
from vedette.federation.algorithms.strategy import Round, Update, compute_weighted_mean
from vedette.federation.network.certificates import parse_certificate
from vedette.federation.protections.robust.site_weights import ReportedCounts
from vedette.federation.protections.secure import primitives
from vedette.federation.protections.secure.identity import SiteIdentity
from vedette.federation.protections.secure.masker import HANDSHAKE_QUERIES, Masker
from vedette.federation.protections.secure.protection import UnmaskingTransport
from vedette.federation.queries.preparation import AUDIT, COUNT_ROWS
from vedette.federation.transport import TransportDecorator
from vedette.section import Section


class DropoutTransport(TransportDecorator):
    """Drops some sites' replies to one protocol step."""

    def __init__(self, transport, step, dropped_sites):
        super().__init__(transport)
        self._step, self._dropped_sites = step, dropped_sites

    def send(self, query, sections, site_names):
        dropped_sites = self._dropped_sites if query.name == self._step else ()
        return super().send(
            query, sections, [name for name in site_names if name not in dropped_sites]
        )


def create_unmasking_transport(transport):
    return UnmaskingTransport(transport, ReportedCounts(load_settings()))


@pytest.fixture(scope="module")
def five_sites():
    """Return the same five sites without and with masking, and the first round's request."""
    options = {"sites": 5, "split": "dirichlet:1"}
    plain = create_simulation(**options)
    masked = create_simulation(secure_aggregation=True, **options)
    weights = Learner(plain.federation.model, plain.preparation.spec, 0, "cpu").initial_weights
    arrays = {"weights": weights, "log_loss": np.zeros(1, np.float32)}
    return plain.host, masked.host, {"brief": Section(Round(1, 5, 1, 1, 1)._asdict(), arrays)}


@pytest.mark.parametrize("step", ["offer_keys", "share_secrets", "train", "unmask"])
@pytest.mark.parametrize("dropout_count", [1, 2])
def test_secure_sum_equals_plain_sum_under_dropout(five_sites, step, dropout_count):
    plain, masked, request = five_sites
    counted = plain.site_names if step == "unmask" else plain.site_names[dropout_count:]
    replies = plain.send(TRAIN, request, counted)
    expected = compute_weighted_mean(
        Update(reply.metadata["log_weight"], reply.arrays) for _, reply in replies
    )
    transport = create_unmasking_transport(
        DropoutTransport(masked, step, plain.site_names[:dropout_count])
    )
    ((_, total),) = transport.send(TRAIN, request)
    assert total.metadata["sites"] == len(counted)
    assert total.metadata["log_weight"] == pytest.approx(expected.log_weight)
    np.testing.assert_allclose(total.arrays["gradient"], expected.arrays["gradient"], atol=1e-7)


def test_no_sum_without_majority_and_no_reply_without_masks(five_sites):
    _, masked, request = five_sites
    transport = create_unmasking_transport(DropoutTransport(masked, "train", masked.site_names[:3]))
    assert not list(transport.send(TRAIN, request))
    assert not list(masked.send(TRAIN, request))
    assert not list(masked.send(COUNT_ROWS, {}))


def test_secure_run_sends_only_names_and_masked_words_and_matches_plain_run(monkeypatch):
    options = {"sites": 4, "split": "dirichlet:1", "miss_rate": 0.1, "adapt": True, "rounds": 5}
    plain, messages = train_table_run(aggregate="mean", **options), []
    intercept_replies(
        monkeypatch, lambda _host, query, _name, reply: messages.append((query, reply))
    )
    secure = train_table_run(secure_aggregation=True, **options)
    test_rows = create_flow_table(seed=9)
    is_equal = (
        secure.model.predict(test_rows)["prediction"]
        == plain.model.predict(test_rows)["prediction"]
    )
    assert is_equal.mean() >= 0.995
    assert secure.metrics["audit"] == plain.metrics["audit"]
    assert secure.metrics["held_out"]["sites"] == {}
    assert {query.name for query, reply in messages if reply.metadata} == {
        "describe",
        "share_values",
    }
    descriptions = [reply.metadata for query, reply in messages if query.name == "describe"]
    assert {count for metadata in descriptions for count in metadata["labels"].values()} == {1}
    arrays = (reply.arrays for query, reply in messages if query not in HANDSHAKE_QUERIES)
    words = np.concatenate(
        [array.ravel() for reply_arrays in arrays for array in reply_arrays.values()]
    )
    assert np.abs(words).min() > 2**24
    assert scipy.stats.chisquare(np.bincount(words.view(np.uint8))).pvalue > 1e-9


def test_many_sites_are_summed_in_groups(monkeypatch):
    monkeypatch.setattr(primitives, "MAX_GROUP_SIZE", 4)
    preparation = create_simulation(sites=7, secure_aggregation=True).preparation
    assert sum(rows.sum() for rows in preparation.site_row_counts.values()) == 1200


def test_site_reveals_one_share_of_each_secret_once():
    sites = [Masker(site=None) for _ in range(3)]
    keys = np.array([masker.offer_keys().arrays["keys"] for masker in sites])
    assert Masker(site=None).share_secrets(Section({}, {"keys": keys})) is None
    encrypted = np.array(
        [masker.share_secrets(Section({}, {"keys": keys})).arrays["sealed"] for masker in sites]
    )
    shares = Section({"senders": [0, 1, 2]}, {"sealed": encrypted})
    assert not sites[2].accept_shares(Section(shares.metadata, {"sealed": encrypted ^ 1}))
    for site in sites[:2]:
        assert site.accept_shares(shares)
        site.mask_reply(AUDIT, Section())
    assert sites[0].reveal_shares(Section({"places": [0]})) is None
    assert sites[1].reveal_shares(Section({"places": [0, 1, 2]}))
    assert sites[1].reveal_shares(Section({"places": [1, 2]})) is None


def count_accepting_sites(identities, modify_offers=list):
    """Return how many of the first three sites share their secrets with a modified group."""
    maskers = [Masker(site=None) for _ in identities]
    for masker, identity in zip(maskers, identities, strict=True):
        masker.identity = identity
    offers = modify_offers([masker.offer_keys() for masker in maskers])
    keys = np.array([offer.arrays["keys"] for offer in offers])
    group = Section({"signatures": [offer.metadata for offer in offers]}, {"keys": keys})
    return sum(masker.share_secrets(group) is not None for masker in maskers[:3])


def test_sites_mask_only_with_keys_that_distinct_certified_sites_signed():
    identities = SiteIdentity.create_simulated(4)
    (foreign_identity,) = SiteIdentity.create_simulated(1)

    def substitute_last_key(offers):
        return [*offers[:3], Section(offers[3].metadata, Masker(site=None).offer_keys().arrays)]

    assert count_accepting_sites(identities) == 3
    assert count_accepting_sites(identities, substitute_last_key) == 0
    for last_identity in (None, foreign_identity, identities[0]):
        assert count_accepting_sites([*identities[:3], last_identity]) == 0

    peer_keys = [
        parse_certificate(identity.credentials.certificate).public_key()
        for identity in identities[1:3]
    ]
    identities[0] = identities[0]._replace(peer_keys=peer_keys)
    assert count_accepting_sites(identities[:3]) == 3
    assert count_accepting_sites(identities) == 2


@pytest.mark.parametrize("key_index", [0, 1])
def test_invalid_public_key_gets_no_reply(key_index):
    def clear_last_key(offers):
        keys = offers[3].arrays["keys"].copy()
        keys[key_index] = 0
        return [*offers[:3], Section({}, {"keys": keys})]

    assert count_accepting_sites([None] * 4) == 3
    assert count_accepting_sites([None] * 4, clear_last_key) == 0


def test_secret_is_reconstructed_only_from_threshold_of_shares():
    assert all(
        pow(base, primitives.FIELD_PRIME - 1, primitives.FIELD_PRIME) == 1 for base in (2, 3, 5, 7)
    )
    shares = primitives.split_secret(secret := b"\xff" * 32, holder_count=5, threshold=3)
    for size in (2, 3, 5):
        for holder_indices in itertools.combinations(range(5), size):
            reconstructed = primitives.reconstruct_secret(
                [shares[index] for index in holder_indices],
                primitives.compute_lagrange_coefficients(holder_indices),
            )
            assert (reconstructed == secret) == (size >= 3)


METHOD_NAMES = {"unmask": "reveal_shares"}


class ConstantSites:
    """A transport whose sites each mask fixed arrays."""

    def __init__(self, site_arrays):
        self.site_names = [f"site-{index:02}" for index in range(len(site_arrays))]
        self._sites = {
            name: (Masker(site=None), a)
            for name, a in zip(self.site_names, site_arrays, strict=True)
        }

    def send(self, query, sections, site_names):
        for name in site_names:
            masker, arrays = self._sites[name]
            if query in HANDSHAKE_QUERIES:
                yield (
                    name,
                    getattr(masker, METHOD_NAMES.get(query.name, query.name))(*sections.values()),
                )
            elif masker.accept_shares(sections["shares"]):
                yield name, masker.mask_reply(query, Section({}, arrays))


def compute_secure_sum(site_values):
    sites = ConstantSites([{"values": np.array(values)} for values in site_values])
    ((_, total),) = create_unmasking_transport(sites).send(VALIDATE, {})
    return total.arrays["values"]


def test_inputs_with_equal_sums_unmask_to_identical_words(monkeypatch):
    unmasked, decode = [], primitives.decode_words
    monkeypatch.setattr(
        primitives, "decode_words", lambda words: unmasked.append(words) or decode(words)
    )
    for site_values in ([0.75, 0.75, 0.75], [2.25, 0.0, 0.0], [-0.5, -7.75, 10.5]):
        assert compute_secure_sum(site_values) == 2.25
    assert [words["real values"].tolist() for words in unmasked] == [[2**62, 2]] * 3


def test_ring_arithmetic_matches_python_integers():
    def to_elements(integers):
        return np.array(
            [divmod(integer % 2**128, 2**64)[::-1] for integer in integers], np.uint64
        ).T

    boundaries = [0, 1, 2**63, 2**64 - 1, 2**64, 2**127, 2**128 - 2**64, 2**128 - 1]
    pairs = list(itertools.product(boundaries, repeat=2))
    left, right = map(to_elements, zip(*pairs, strict=True))
    np.testing.assert_array_equal(
        primitives.add_elements(left, right), to_elements(map(sum, pairs))
    )
    np.testing.assert_array_equal(
        primitives.negate_elements(left), to_elements(-a for a, _ in pairs)
    )


def test_sums_match_exact_arithmetic_at_every_magnitude():
    scales = 10.0 ** np.arange(-18, 17)
    site_values = np.random.default_rng(0).uniform(-7, 7, (5, len(scales))) * scales
    expected = [float(sum(map(Fraction, column))) for column in site_values.T]
    np.testing.assert_allclose(compute_secure_sum(site_values), expected, 2**-52, 5 * 2**-65)
    assert compute_secure_sum([7e16, -(2.0**-60), -7e16]) == -(2.0**-60)
    assert compute_secure_sum([[2**60 + 1, -5], [1, 0], [1, 2]]).tolist() == [2**60 + 3, -3]


def test_values_are_never_clipped():
    values = np.array([-7e16, -1.5, 3e-12, 7e16])
    total = compute_secure_sum([values] * primitives.MAX_GROUP_SIZE)
    np.testing.assert_allclose(total, primitives.MAX_GROUP_SIZE * values, rtol=1e-7)
    for value in (1e17, np.nan):
        with raises_error(ErrorCode.DIVERGED, "'values'"):
            primitives.encode_reply(VALIDATE, Section({}, {"values": np.array([value])}))


@pytest.mark.parametrize(
    ("options", "identifier"),
    [
        ({"sites": 2}, "three sites"),
        ({"options": {"fair": {"fraction": 0.5}}}, "three sites"),
        ({"aggregate": "median"}, "--aggregate median"),
        ({"strategy": "fedma"}, "--strategy fedma"),
        ({"options": {"fair": {"sampling": "size"}}}, "sampling"),
    ],
)
def test_options_that_need_individual_replies_are_rejected(options, identifier):
    with raises_error(ErrorCode.CONFLICTING_OPTIONS, "--secure-aggregation", identifier):
        train_table_run(**{"sites": 4, "secure_aggregation": True} | options)
