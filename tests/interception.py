"""Records or rewrites the replies of simulated sites."""

from functools import partialmethod

from vedette.federation.coordinator import Federation
from vedette.federation.host import _QueryExecutor
from vedette.federation.site import Site
from vedette.federation.transport import TransportDecorator
from vedette.training.simulation import Simulation


def intercept_replies(monkeypatch, intercept):
    """Pass every reply of later simulations through `intercept(host, query, site_name, reply)`.

    A result other than None replaces the reply.
    """

    class InterceptingTransport(TransportDecorator):
        def send(self, query, sections, site_names=None):
            for name, reply in super().send(query, sections, site_names):
                yield name, intercept(self._inner, query, name, reply) or reply

    initialize = partialmethod(Simulation.__init__, decorate=InterceptingTransport)
    monkeypatch.setattr(Simulation, "__init__", initialize)


def record_replies(monkeypatch):
    """Return a list that gets each site name, query and reply that reaches the coordinator."""
    messages = []
    intercept_replies(
        monkeypatch, lambda _host, query, name, reply: messages.append((name, query, reply))
    )
    return messages


def record_exchanges(monkeypatch):
    """Return a list that gets each query, request, site name and reply, after any unmasking."""
    exchanges, send = [], Federation.send

    def send_and_record(federation, query, sections, site_names=None):
        replies = list(send(federation, query, sections, site_names))
        exchanges.extend((query, sections, name, reply) for name, reply in replies)
        return iter(replies)

    monkeypatch.setattr(Federation, "send", send_and_record)
    return exchanges


def use_network_protections(monkeypatch, rewrite=lambda query, site_name, reply: None):
    """Make later simulations mask and suppress like a networked run.

    A site's reply first passes through `rewrite`, whose result replaces it unless it is None.
    """
    send = _QueryExecutor.send

    def send_and_rewrite(executor, query, sections, site_names=None):
        for name, reply in send(executor, query, sections, site_names):
            yield name, rewrite(query, name, reply) or reply

    monkeypatch.setattr(Site, "is_networked", True)
    monkeypatch.setattr(_QueryExecutor, "send", send_and_rewrite)
    monkeypatch.setattr(
        "vedette.training.simulation.Federation", lambda *arguments, **_: Federation(*arguments)
    )
