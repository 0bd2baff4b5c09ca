"""`Schedule`: the times at which cycles start."""

from dataclasses import dataclass
from datetime import UTC, datetime

from cronsim import CronSim, CronSimError

from vedette.errors import ErrorCode, InputError

# Not on the hour, when sensors rotate their logs.
_EXPRESSION_BY_ALIAS = {
    "hourly": "30 * * * *",
    "daily": "30 3 * * *",
    "weekly": "30 3 * * SUN",
    "monthly": "30 3 1 * *",
}


@dataclass(frozen=True)
class Schedule:
    expression: str
    """A cron expression in UTC. A sixth field, in first position, is the seconds."""

    @classmethod
    def parse(cls, text: str) -> Schedule:
        schedule = cls(_EXPRESSION_BY_ALIAS.get(text.strip().lower(), text))
        try:
            schedule.get_next_time(datetime.now(UTC).timestamp())
        except (CronSimError, StopIteration) as error:
            raise InputError(
                f"Invalid --schedule {text!r} ({str(error) or 'It matches no date'}). Specify "
                f"{', '.join(_EXPRESSION_BY_ALIAS)}, or a cron expression in UTC such as "
                "'30 3 * * SUN'.",
                ErrorCode.INVALID_OPTION,
            ) from None
        return schedule

    def get_next_time(self, previous_time: float) -> float:
        """Return the first scheduled time after `previous_time`. Both are epoch seconds."""
        times = CronSim(self.expression, datetime.fromtimestamp(previous_time, UTC))
        return next(times).timestamp()
