"""The queries that a run declares. The coordinator sends, and a site answers, no others."""

from collections.abc import Iterable

from vedette.config.settings import Settings
from vedette.federation.queries.evaluation import EVALUATION_QUERIES
from vedette.federation.queries.preparation import PREPARATION_QUERIES
from vedette.federation.query import Query


def index_queries(settings: Settings, *extensions: Iterable[Query]) -> dict[str, Query]:
    """Return the run's queries by name. An extension may specialize a query of the same name."""
    algorithm_queries = settings.create_model().list_queries(settings)
    groups = PREPARATION_QUERIES, EVALUATION_QUERIES, algorithm_queries, *extensions
    return {query.name: query for group in groups for query in group}
