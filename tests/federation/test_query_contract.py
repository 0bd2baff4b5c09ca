"""The contract of every built-in query, of every data domain, algorithm and protection."""

from dataclasses import replace

import numpy as np
import pytest
from table_fixtures import create_flow_table, create_simulation

from vedette.config.settings import load_settings
from vedette.errors import BadMessageError
from vedette.federation.protections.registry import create_protections
from vedette.federation.queries.preparation import AUDIT, COUNT_BUCKETS
from vedette.federation.queries.registry import index_queries
from vedette.federation.query import Query
from vedette.federation.reply_validation import ReplyContext, ReplyFault
from vedette.federation.request_validation import AGREED_SECTIONS, RequestContext
from vedette.models.auto.weights import SUM_BLEND_LOSSES
from vedette.registry import MODELS, STRATEGIES
from vedette.scoring.domain import DOMAINS
from vedette.section import Section
from vedette.training.domain import get_domain_training

MODEL = (*AGREED_SECTIONS, "network")
# These names are on the wire, in checkpoints and in `sent.jsonl`. Add entries, never rename them.
WIRE_SECTIONS = {
    "describe": (),
    "set_sample": ("rows",),
    "set_site_counts": ("classes", "values"),
    "adopt_labels": ("labels",),
    "count_buckets": ("columns",),
    "hold_out": ("plan",),
    "audit": (),
    "balance_sample": (),
    "share_values": ("columns",),
    "count_values": ("columns", "values"),
    "adopt_schema": ("schema",),
    "count_numbers": ("grid",),
    "cross_tabulate": ("bins",),
    "adopt_encoder": ("encoder",),
    "count_rows": (),
    "count_examples": (),
    "sum_moments": ("wanted",),
    "adopt_blueprint": (*MODEL, "classes", "moments"),
    "count_signals": MODEL,
    "count_scores": MODEL,
    "adapt": (*MODEL, "trained"),
    "test": (*MODEL, "copy"),
    "measure_accuracy": (*MODEL, "copy"),
    "examine": (*MODEL, "trained"),
    "sum_log_losses": MODEL,
    "sum_contributions": MODEL,
    "measure_gain": MODEL,
    "sum_blend_losses": MODEL,
    "sum_logistic_derivatives": ("model",),
    "sum_logistic_derivatives_securely": ("model",),
    "count_logistic_inputs": (),
    "measure_logistic_loss": ("model",),
    "sum_logistic_errors": ("model",),
    "train": ("brief",),
    "validate": ("model",),
    "sum_activations": ("model",),
    "match": ("brief",),
    "count_intervals": ("grid",),
    "count_intervals_securely": ("grid",),
    "sum_histograms": ("forest", "tree", "weights"),
    "sum_histograms_securely": ("forest", "tree", "weights"),
    "sum_leaves": ("forest", "tree", "weights"),
    "sum_leaves_securely": ("forest", "tree", "weights"),
    "sum_class_errors": ("forest", "weights"),
    "sum_class_errors_securely": ("forest", "weights"),
    "measure_forest": ("forest",),
    "count_leaf_rows": ("forest",),
    "count_leaf_rows_securely": ("forest",),
    "fit_pooled": (),
    "offer_keys": (),
    "share_secrets": ("group",),
    "unmask": ("heard",),
    "sum_occupancy": ("packing",),
    "sum_summary": ("packing",),
    "count_peaks": (),
    "adopt_baseline": ("baseline",),
    "replay": MODEL,
    "offer_sketch_key": (),
    "share_sketch_secret": ("roster",),
    "mask_sketch": ("secrets",),
    "prove_sketch": ("weights",),
    "verify_sketches": ("challenge",),
    "set_prevalence": ("result",),
    "sum_verdict_patterns": (),
    "sum_verdict_patterns_securely": (),
    "share_indicators": (),
}
SAFETY_FIELDS = ("validate_request", "validate_reply", "aggregation", "privacy", "requires")


def list_builtin_queries():
    """Return every declared query. A domain's specialization of a query is a separate entry."""
    all_settings = [
        *(load_settings(model=name) for name in MODELS if name != "auto"),
        *(load_settings(model="mlp", strategy=name) for name in STRATEGIES),
        load_settings(secure_aggregation=True, privacy_epsilon=3),
    ]
    queries = [query for name in DOMAINS for query in get_domain_training(name).queries]
    for settings in all_settings:
        queries += index_queries(settings, create_protections(settings).queries).values()
    # The other queries of `auto` are its members'.
    return list(dict.fromkeys([*queries, SUM_BLEND_LOSSES]))


QUERIES = list_builtin_queries()
parametrize_queries = pytest.mark.parametrize("query", QUERIES, ids=lambda query: query.name)


@pytest.fixture(scope="module")
def simulation():
    simulation = create_simulation(create_flow_table(200))
    simulation.federation.reported_counts.spec = simulation.preparation.spec
    return simulation


def get_rejection_reason(query, section_names):
    """Validate a request of empty sections, at a site that agreed to the same empty sections."""
    agreed = dict.fromkeys(AGREED_SECTIONS, Section())
    context = RequestContext(site=None, column_types={}, is_noisy=False, agreed=agreed)
    with pytest.raises(BadMessageError) as caught:
        query.validate_request(context, dict.fromkeys(section_names, Section()))
    return str(caught.value)


def rejects_every_request(query):
    """A pooled fit never runs over the network, and traffic is not split by buckets."""
    return query.name == "fit_pooled" or (
        query.name == "count_buckets" and query is not COUNT_BUCKETS
    )


def test_wire_names_equal_written_list():
    assert {query.name for query in QUERIES} == WIRE_SECTIONS.keys()


@parametrize_queries
def test_request_with_missing_section_is_rejected(query):
    names = WIRE_SECTIONS[query.name]
    for missing_name in names:
        reason = get_rejection_reason(query, set(names) - {missing_name})
        assert missing_name in reason or rejects_every_request(query)


# A request with a model may also carry that model file's optional sections, under any name.
@pytest.mark.parametrize(
    "query",
    [query for query in QUERIES if "network" not in WIRE_SECTIONS[query.name]],
    ids=lambda query: query.name,
)
def test_request_with_unknown_section_is_rejected(query):
    reason = get_rejection_reason(query, [*WIRE_SECTIONS[query.name], "surplus"])
    assert "surplus" in reason or rejects_every_request(query)


@parametrize_queries
@pytest.mark.parametrize("values", [np.array([np.nan]), np.array([-1]), np.array([True])], ids=str)
def test_garbage_reply_is_rejected(simulation, query, values):
    request = {
        "columns": Section({"names": ["service"]}),
        "group": Section({}, {"keys": np.zeros((3, 2, 32), np.uint8)}),
        "network": Section({"members": [{}, {}]}),
        "heard": Section({"sender_count": 3}),
    }
    context = ReplyContext("all", request, simulation.federation.reported_counts)
    reply = Section({"garbage": None}, {"garbage": values})
    assert isinstance(query.validate_reply(reply, context), ReplyFault)


@pytest.mark.parametrize("omitted_field", SAFETY_FIELDS)
def test_query_cannot_be_declared_without_safety_field(omitted_field):
    arguments = dict(vars(COUNT_BUCKETS))
    Query(**arguments)
    del arguments[omitted_field]
    with pytest.raises(TypeError, match=omitted_field):
        Query(**arguments)


@parametrize_queries
def test_required_queries_are_replayed_on_reconnect(query):
    assert all(required.replay_on_reconnect for required in query.requires)


def test_undeclared_query_fails_closed_at_coordinator(simulation):
    undeclared = replace(AUDIT, name="undeclared", execute=lambda sites: pytest.fail("executed"))
    with pytest.raises(KeyError, match="undeclared"):
        simulation.federation.broadcast(undeclared)


def test_query_that_reuses_declared_name_is_replaced_by_declared_query(simulation):
    impostor = replace(AUDIT, execute=lambda sites: pytest.fail("executed"))
    assert simulation.federation.aggregate(impostor)["rows"].sum() == 200
