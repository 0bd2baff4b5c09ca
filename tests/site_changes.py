"""Makes a simulated site leave or join during a run with the protections of a networked one."""

from functools import partialmethod

from interception import use_network_protections
from table_fixtures import create_simulation

from vedette.federation.transport import TransportDecorator
from vedette.training.simulation import Simulation

CHANGING_SITE = "site-1"


class ChangingTransport(TransportDecorator):
    """Applies `change` to `CHANGING_SITE` at the first request for which `is_due` is true."""

    def __init__(self, host, change, is_due):
        super().__init__(host)
        self._change, self.is_due, self._has_changed = change, is_due, False

    @property
    def site_names(self):
        is_member = {"disconnect": True, "remove": not self._has_changed, "join": self._has_changed}
        names = self._inner.site_names
        return [name for name in names if name != CHANGING_SITE or is_member[self._change]]

    def apply_change(self):
        self._has_changed = True

    def send(self, query, sections, site_names=None):
        names = self.site_names if site_names is None else site_names
        if self.is_due(query, sections):
            self.apply_change()
        if self._change != "join" and self._has_changed:
            names = [name for name in names if name != CHANGING_SITE]
        elif query.replay_on_reconnect and CHANGING_SITE not in names:
            list(super().send(query, sections, [CHANGING_SITE]))  # As a late site catches up.
        return super().send(query, sections, names)


def change_sites(monkeypatch, change, is_due):
    """Apply `ChangingTransport` to later simulations."""
    use_network_protections(monkeypatch)
    initialize = partialmethod(
        Simulation.__init__, decorate=lambda host: ChangingTransport(host, change, is_due)
    )
    monkeypatch.setattr(Simulation, "__init__", initialize)


def create_changing_simulation(monkeypatch, change, **options):
    """Return a prepared simulation, and the transport whose `is_due` triggers the change."""
    use_network_protections(monkeypatch)
    transports = []

    def decorate(host):
        transports.append(ChangingTransport(host, change, lambda query, sections: False))
        return transports[0]

    return create_simulation(decorate=decorate, model="logistic", **options), transports[0]
