"""The hosts of a simulated office network."""

from dataclasses import dataclass
from typing import NamedTuple

from numpy.random import Generator

from vedette.durations import DAY, HOUR
from vedette.section import Array

OFFICE_DOMAIN = "corp.example"


class Client(NamedTuple):
    address: str
    resolver: str
    proxy: str | None = None
    """If set, web connections go to this address, and the client resolves no names."""


@dataclass(frozen=True)
class Office:
    """One day of a /24. Servers have the addresses below .10, and clients those from .10."""

    prefix: str = "10.1.0"
    start_time: float = 1767571200.0  # A Monday, at 00:00 UTC.
    client_count: int = 12

    @property
    def end_time(self) -> float:
        return self.start_time + DAY

    @property
    def domain_controller(self) -> str:
        """It is also the resolver and the time server."""
        return f"{self.prefix}.2"

    @property
    def file_server(self) -> str:
        return f"{self.prefix}.3"

    @property
    def proxy(self) -> str:
        return f"{self.prefix}.4"

    @property
    def web_server(self) -> str:
        return f"{self.prefix}.5"

    @property
    def clients(self) -> list[Client]:
        return [
            Client(f"{self.prefix}.{10 + index}", self.domain_controller)
            for index in range(self.client_count)
        ]

    @property
    def infected_client(self) -> Client:
        """The source of `simulate_intrusion`."""
        return self.clients[self.client_count // 3]

    def sample_client(self, rng: Generator) -> Client:
        return self.clients[rng.integers(self.client_count)]

    def sample_work_times(self, rng: Generator, count: int) -> Array:
        """Return sorted times between 08:00 and 18:00."""
        times = self.start_time + HOUR * (8 + 10 * rng.beta(1.5, 1.5, count))
        times.sort()
        return times

    def sample_uptime(self, rng: Generator) -> tuple[float, float]:
        """Return a start time and a duration: the whole day for a third of the calls."""
        if rng.random() < 1 / 3:
            return self.start_time, DAY
        return self.start_time + HOUR * rng.uniform(7.5, 9.5), HOUR * rng.uniform(7, 10)
