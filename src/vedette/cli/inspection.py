"""The terminal output of `vedette inspect`."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

from vedette.cli.display import JsonObject, format_list, print_line, print_table
from vedette.progress import format_count, format_fractions

_MAX_LISTED_VALUES = 8
_MAX_LISTED_COLUMNS = 45


def print_inspection(description: JsonObject) -> None:
    """Print a result of `vedette.inspect`."""
    printers = {
        "table": _print_table_audit,
        "flows": _print_flows,
        "images": _print_images,
        "model": _print_model,
    }
    printers[description["kind"]](description)


def _print_table_audit(table: JsonObject) -> None:
    print_line(f"A table of {table['rows']:,} rows. Layout: {table['layout'] or 'not recognized'}.")
    rows = (
        [name, column["type"], column["left_out"] or "", column["missing"], column["distinct"]]
        for name, column in table["columns"].items()
    )
    print_table(["column", "type", "excluded as", "missing", "distinct"], rows, text_column_count=3)
    if table["labels"]:
        print_table([table["label"], "rows"], table["labels"].items())
    print_line("Leakage audit:" if table["notes"] else "The leakage audit has no findings.")
    for note in table["notes"]:
        print_line(f"- {note}")
    if not table["label"]:
        print_line("Specify the label column with --label to audit the labels too.")


def _print_flows(flows: JsonObject) -> None:
    source = "a packet capture" if flows["format"] == "capture" else f"{flows['format']} logs"
    time_range = f"{format_timestamp(flows['first'])} to {format_timestamp(flows['last'])} UTC"
    print_fields(
        {
            "flows": f"{flows['rows']:,}, from {source}",
            "start times": time_range,
            "hosts": f"{flows['originators']:,} originators, {flows['responders']:,} responders",
            "protocols": _format_counts(flows["protocols"]),
            "states": _format_counts(flows["states"]),
            "labels": _format_counts(flows["labels"]) or "none, so training would be unsupervised",
            "skipped": _format_counts(flows["malformed"]) or "none",
        }
    )


def _print_images(images: JsonObject) -> None:
    print_line(f"A set of {format_count(images['rows'], 'image')}.")
    if images["labels"]:
        print_table(["class", "images"], images["labels"].items())


def _print_model(model: JsonObject) -> None:
    training = model["training"]
    unit = "flows" if model.get("flows") else "rows"
    fields = {"model": f"{training.get('model', model['architecture'])}, {model['bytes']:,} bytes"}
    if members := training.get("members"):
        fields["members"] = format_fractions(members)
    if training:
        fields["trained"] = (
            f"on {training['rows']:,} {unit} at {format_count(training['sites'], 'site')}, "
            f"with strategy {training['strategy']}"
        )
    if lineage := model.get("lineage"):
        fields["id"] = (
            f"{lineage['id']}, of {format_timestamp(lineage['created_at'])} UTC, "
            f"with parent {lineage['parent_id'] or 'none'}"
        )
    fields["classes"] = ", ".join(model["classes"])
    if not model.get("flows"):
        fields["classes"] += f" (from {model['label']})"
    fields |= _describe_inputs(model)
    if model["rows_held"]:
        fields["contains"] = f"{model['rows_held']:,} training rows: protect it like the data"
    if model["normal"]:
        fields["threshold"] = (
            f"{model['threshold']:.4f}, for a false alarm rate of {model['false_alarm_rate']:g}"
        )
    print_fields(fields)
    if learned := model.get("learned"):
        _print_learned_ranking(learned)


def _print_learned_ranking(learned: JsonObject) -> None:
    fields = {}
    if adoption := learned["adoption"]:
        fields["adoption"] = " ".join(adoption["summary"])
    if prevalence := learned["prevalence"]:
        fields["prevalence"] = f"domains and behaviors: {_format_counts(prevalence)}"
    print_fields(fields)
    # A site's model has the weights, and the global model only the votes.
    if rows := learned["patterns"]:
        print_table(
            ["pattern", "log odds"], ([row["pattern"], f"{row['log_odds']:+}"] for row in rows)
        )
    elif rows := learned["votes"]:
        values = ([row["pattern"], row["verdict"], f"{row['sites']:g}"] for row in rows)
        print_table(["pattern", "verdict", "sites"], values, text_column_count=2)
    if rows := learned["indicators"]:
        values = ([row["value"], row["kind"], row["site"]] for row in rows)
        print_table(["indicator", "kind", "shared by"], values, text_column_count=3)


def _describe_inputs(model: JsonObject) -> dict[str, str]:
    if flows := model.get("flows"):
        return {
            "input": f"flow logs and captures, calibrated on {flows['kind']} flows",
            "home net": ", ".join(flows["home_net"]) or "inferred from the logs",
            "alert budget": f"{flows['alerts_per_day']:g} incidents per day",
        }
    if images := model.get("images"):
        resolution = f", at {images['pixel_size']:g} m" if images.get("pixel_size") else ""
        return {
            "backbone": f"{', '.join(images['backbone'])}, {len(model['numbers']):,} features",
            "tile size": f"{images['tile_pixels']:,} pixels{resolution}",
        }
    categorical = [f"{name} ({len(values)})" for name, values in model["categories"].items()]
    return {
        "numeric": format_list(model["numbers"], _MAX_LISTED_COLUMNS),
        "categorical": format_list(categorical, _MAX_LISTED_COLUMNS),
    }


def print_fields(fields: Mapping[str, str]) -> None:
    for name, value in fields.items():
        print_line(f"{name:<14}{value or '-'}")


def _format_counts(counts: Mapping[str, int]) -> str:
    return format_list([f"{name} {count:,}" for name, count in counts.items()], _MAX_LISTED_VALUES)


def format_timestamp(epoch_seconds: float) -> str:
    return f"{datetime.fromtimestamp(0, UTC) + timedelta(seconds=epoch_seconds):%Y-%m-%d %H:%M:%S}"
