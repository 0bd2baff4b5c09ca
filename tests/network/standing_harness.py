"""Real `serve --schedule` and `join --standing` processes, observed through their directories."""

import os
import signal
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import islice

from network.harness import LoopbackFederation, wait_until

import vedette
from vedette.errors import InputError
from vedette.federation.network import certificates
from vedette.federation.network.enrollment import ENROLLMENT_FILE, Enrollment, Invite
from vedette.storage.lineage import Lineage
from vedette.traffic.ranking import simulated_attacks

_POLL_DELAY_SECONDS = 0.05


class StandingFederation(LoopbackFederation):
    def start_coordinator(self, *options, schedule="* * * * * *", setup_hook=None):
        """The deadline is long, so that a busy machine costs no site its cycle."""
        options = "--schedule", schedule, "--deadline", 120, *options
        self._coordinator = super().start_coordinator(*options, setup_hook=setup_hook)
        return self._coordinator

    def kill_coordinator(self):
        self._coordinator.kill()

    def start_site(self, site, data, *options, setup_hook=None):
        return super().start_site(site, data, "--standing", *options, setup_hook=setup_hook)

    def get_status(self, site=None):
        """Return the status of a site or the coordinator, which is empty before it has started."""
        with suppress(InputError):
            return vedette.get_status(self.directory / site if site else self.run_directory)
        return {"cycles": [], "current_id": None, "sites": {}}

    def wait_for_status(self, condition, site=None):
        """Return the first truthy `condition(status)`. A timeout shows every process's output."""

        def evaluate_condition():
            time.sleep(_POLL_DELAY_SECONDS)
            return condition(self.get_status(site))

        try:
            return wait_until(evaluate_condition)
        except AssertionError as error:
            error.add_note("\n".join(process.output for process in self._processes))
            raise

    def wait_for_cycle(self, number, site=None):
        """Return the record of a cycle once it has ended."""

        def find_cycle(status):
            cycles = (cycle for cycle in status["cycles"] if cycle["id"].startswith(f"{number}-"))
            return next((cycle for cycle in cycles if cycle["ended_at"]), None)

        return self.wait_for_status(find_cycle, site)

    def wait_for_model(self, model_id, *sites):
        for site in sites:
            self.wait_for_status(lambda status: status["current_id"] == model_id, site)

    def get_own_model_path(self, site, cycle_id=None):
        directory = self.directory / site
        return (
            directory / "cycles" / cycle_id if cycle_id else directory
        ) / f"sites/{site}.vedette"

    def load_own_model(self, site, cycle_id=None):
        return vedette.load(self.get_own_model_path(site, cycle_id)).model_file

    def load_lineage(self, site):
        return Lineage.from_model_file(self.load_own_model(site))


def skip_report():
    """Rendering is much of the CPU time of small cycles."""
    vedette.Run.report = lambda run: b""


def simulate_one_attack():
    """Each cycle replays a day of simulated attacks with each candidate model at each site."""
    iter_attacks = simulated_attacks._iter_attacks
    simulated_attacks._iter_attacks = lambda rng: islice(iter_attacks(rng), 2, 3)


def limit_cycles(limit_path):
    """Hold back each due cycle whose number is above the one in `limit_path`.

    A test can then act between two cycles, however slow the machine is.
    """
    from vedette.federation.standing.coordinator import StandingCoordinator

    get_due_time = StandingCoordinator._get_due_time

    def get_delayed_time(coordinator):
        cycles = coordinator._history.cycles
        if cycles and cycles[-1].ended_at and len(cycles) >= int(limit_path.read_text() or 0):
            return 2.0**32
        return get_due_time(coordinator)

    StandingCoordinator._get_due_time = get_delayed_time


def kill_coordinator_at_request(request_name, cycle_number):
    """SIGKILL the coordinator once the sites have answered this request in this cycle."""
    from vedette.federation.network.transport import NetworkTransport

    send = NetworkTransport.send

    def send_and_kill(transport, query, *arguments):
        replies = send(transport, query, *arguments)
        cycle_id = transport._connections._model_path.parent.name
        if query.name == request_name and cycle_id.startswith(f"{cycle_number}-"):
            os.kill(os.getpid(), signal.SIGKILL)
        return replies

    NetworkTransport.send = send_and_kill


def backdate_certificates(monkeypatch, day_count):
    """Make certificates be issued as if `day_count` days ago, until `monkeypatch` is undone."""

    class EarlierDatetime(datetime):
        @classmethod
        def now(cls, tz=UTC):
            return datetime.now(tz) - timedelta(day_count)

    monkeypatch.setattr(certificates, "datetime", EarlierDatetime)


def remove_key_digests(state_directory):
    """Rewrite the enrollment as earlier releases stored it."""
    enrollment = Enrollment.from_directory(state_directory)
    for name, site in enrollment.sites.items():
        enrollment.sites[name] = site.model_copy(update={"key_digest": None})
    enrollment.save(state_directory / ENROLLMENT_FILE)
    assert "key_digest" not in (state_directory / ENROLLMENT_FILE).read_text()


def get_invite_expiry_time(path):
    return certificates.get_expiry_time(Invite.load(path).certificate)
