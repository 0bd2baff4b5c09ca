"""Keeps an engine's rules current with `--allow`, the store's verdicts and the system clock."""

import time
from pathlib import Path

from vedette.errors import VedetteError
from vedette.traffic.engine import DetectionEngine
from vedette.traffic.triage.allow_list import AllowList
from vedette.traffic.triage.rules import NO_ATTACKS, Rule
from vedette.traffic.triage.store import open_store
from vedette.traffic.triage.verdicts import ActiveVerdicts, read_confirmed_attacks

POLL_INTERVAL_SECONDS = 0.5


class RuleLoader:
    def __init__(
        self, engine: DetectionEngine, allow_list: AllowList, store_path: Path | None
    ) -> None:
        """Apply the rules now. Restore the engine's state first."""
        self._engine = engine
        self._allow_list = allow_list
        self._store_path = store_path
        self._allow_rules: list[Rule] | None = None
        self._verdict_rules: list[Rule] = []
        self._attacks = NO_ATTACKS
        self._verdict_revision = None
        self._next_poll_time = 0.0
        engine.set_allowed_sources(allow_list.source_cidrs)
        self._read_verdicts()
        self._apply_rules(has_new_verdicts=True)

    def list_local_rules(self) -> list[Rule]:
        """Return the active rules that do not come from the store."""
        return [*(self._allow_rules or ()), *self._engine.model_rules]

    def poll_rules(self) -> None:
        if time.monotonic() < self._next_poll_time:
            return
        self._next_poll_time = time.monotonic() + POLL_INTERVAL_SECONDS
        if self._allow_list.reload_if_changed():
            self._engine.set_allowed_sources(self._allow_list.source_cidrs)
        try:
            has_new_verdicts = self._read_verdicts()
        except VedetteError:  # The recorder reports it, and the current verdicts stay in use.
            has_new_verdicts = False
        self._apply_rules(has_new_verdicts)

    def _read_verdicts(self) -> bool:
        """Return True if the verdicts have changed."""
        if not (self._store_path and self._store_path.exists()):
            return False
        with open_store(self._store_path, create=True) as store:
            (revision,) = store.execute("SELECT verdict_revision FROM settings").fetchone()
            if revision == self._verdict_revision:
                return False
            rules, attacks = list(ActiveVerdicts(store).by_rule), read_confirmed_attacks(store)
        self._verdict_rules, self._attacks, self._verdict_revision = rules, attacks, revision
        return True

    def _apply_rules(self, has_new_verdicts: bool) -> None:
        now = time.time()
        rules = [
            rule
            for rule in self._allow_list.rules
            if rule.expires_at is None or rule.expires_at > now
        ]
        if has_new_verdicts or rules != self._allow_rules:
            self._allow_rules = rules
            self._engine.set_rules([*rules, *self._verdict_rules], self._attacks)
