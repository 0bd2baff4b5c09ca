"""Names the DCE/RPC calls that EVE logs with only an operation number."""

from dataclasses import dataclass

import polars as pl

from vedette.traffic.logs.protocols import RPC_ALTER_CONTEXT, RPC_OPERATION_NAMES
from vedette.traffic.lru_cache import LruCache

_DCOM_ENDPOINTS = ("IRemUnknown2", "IWbemLevel1Login", "IWbemLoginClientID")
_WMI_LOGIN_OPERATIONS = (RPC_ALTER_CONTEXT, "unknown-3", "unknown-6")
"""A switch to IWbemLevel1Login, then its EstablishPosition and NTLMLogin."""

_IREMUNKNOWN2_OPERATION_COUNT = 7
_CONNECTION_COLUMNS = ("src_ip", "src_port", "dest_ip", "dest_port")


@dataclass
class _Association:
    endpoint: str
    recent_operations: tuple[str, ...] = ()
    has_wmi_login: bool = False

    def add_operation(self, operation: str) -> None:
        self.recent_operations = (*self.recent_operations, operation)[-len(_WMI_LOGIN_OPERATIONS) :]
        is_dcom = self.endpoint in _DCOM_ENDPOINTS
        self.has_wmi_login |= is_dcom and self.recent_operations == _WMI_LOGIN_OPERATIONS

    def get_endpoint(self, operation_number: int) -> str:
        """DCOM switches interfaces by ALTER_CONTEXT, whose UUID Suricata does not log."""
        is_wmi = self.has_wmi_login and operation_number >= _IREMUNKNOWN2_OPERATION_COUNT
        return "IWbemServices" if is_wmi else self.endpoint


class RpcBindTable:
    """The interface that each recent connection has bound. It is not saved across restarts."""

    def __init__(self) -> None:
        self._associations: LruCache[tuple[object, ...], _Association] = LruCache()

    def resolve_calls(self, events: pl.DataFrame) -> pl.DataFrame:
        """Fill in `endpoint` and `operation` in time-ordered `dce_rpc` events."""
        endpoints, operations = events["endpoint"], events["operation"]
        if not (endpoints.has_nulls() or operations.has_nulls()):  # As from Zeek and captures.
            return events
        # Of the events with one timestamp, binds come first.
        order = pl.col("operation").is_not_null()
        indexed_events = events.with_row_index().sort("ts", order, maintain_order=True)
        rows = indexed_events.select("index", "endpoint", "operation", *_CONNECTION_COLUMNS)
        endpoint_list, operation_list = endpoints.to_list(), operations.to_list()
        for index, endpoint, operation, *connection in rows.iter_rows():
            key = tuple(connection)
            if endpoint and not operation:
                self._associations[key] = _Association(endpoint)
            elif operation and not endpoint and (association := self._associations.get(key)):
                association.add_operation(operation)
                if (number := operation.removeprefix("unknown-")).isdecimal():
                    endpoint = endpoint_list[index] = association.get_endpoint(int(number))
                    name = RPC_OPERATION_NAMES.get(f"{endpoint}:{number}", operation)
                    operation_list[index] = name
        return events.with_columns(
            endpoint=pl.Series(endpoint_list, dtype=pl.String),
            operation=pl.Series(operation_list, dtype=pl.String),
        )
