"""Synthetic sites, with marker values planted in rare rows."""

import re

import numpy as np
import polars as pl
from table_fixtures import generate_flow_table

from vedette.traffic import synthetic
from vedette.traffic.logs.zeek import write_conn_log

SITE_NAMES = ["east", "north", "west"]
TEXT_MARKER = "marker-7f3a9c"
NUMBER_MARKER = 987_654_321.0
_MASKED_REQUEST_PATTERN = re.compile(rb'"request": "(\w+_securely|sum_summary)"')
_ADDRESS_PATTERN = re.compile(rb"\d{1,3}\.\d{1,3}\.\d{1,3}\.\d{1,3}")
_START_TIME = 1_700_000_000.0


def create_site_table(seed, row_count=900):
    """Return a table whose ratio of the two attack classes depends on `seed`."""
    scan_count = row_count // 12 * (1 + seed % 3)
    counts = {
        "normal": row_count - row_count // 3,
        "scan": scan_count,
        "guessing": row_count // 3 - scan_count,
    }
    frame = generate_flow_table(counts, np.random.default_rng(seed))
    row_index = pl.int_range(pl.len())
    return frame.with_columns(
        service=pl.when(row_index < 4).then(pl.lit(TEXT_MARKER)).otherwise("service"),
        bytes_in=pl.when(row_index == 5).then(NUMBER_MARKER).otherwise("bytes_in"),
        state=pl.when(row_index % 40 == 7).then(pl.lit("via 203.0.113.9")).otherwise("state"),
    )


def write_site_tables(output_directory, sites=SITE_NAMES, row_count=900):
    for seed, site in enumerate(sites):
        create_site_table(seed, row_count).write_csv(output_directory / f"{site}.csv")
    return {site: output_directory / f"{site}.csv" for site in sites}


def write_site_logs(output_directory, host_count=2, sites=SITE_NAMES):
    """Return each site's logs, a test log, and the label file for the first site's implant."""
    rng = np.random.default_rng(0)
    paths = {}
    for index, site in enumerate([*sites, "later"]):
        batches = [synthetic.generate_benign_day(rng, f"10.{index}.0", _START_TIME, host_count)]
        if site in (sites[0], "later"):
            batches.append(
                synthetic.generate_implant_traffic(
                    rng, _START_TIME, f"10.{index}.0.11", "198.19.7.7", 120
                )
            )
        paths[site] = output_directory / "logs" / site
        write_conn_log([synthetic.merge_by_end_time(batches)], paths[site] / "conn.log")
    labels_path = output_directory / "labels.csv"
    labels_path.write_text("address,start,end,class\n198.19.7.7,,,implant\n")
    return paths, paths.pop("later"), labels_path


def find_leaked_values(content, directory):
    """Return the marker values, IP addresses and paths under `directory` in `content`."""
    encoded_numbers = [np.array(NUMBER_MARKER, dtype).tobytes() for dtype in ("f4", "f8", "i8")]
    if _MASKED_REQUEST_PATTERN.search(content):  # Megabytes of masks can hold any 4 bytes.
        del encoded_numbers[0]
    secrets = [
        TEXT_MARKER.encode(),
        b"%d" % NUMBER_MARKER,
        str(directory).encode(),
        *encoded_numbers,
    ]
    return [secret for secret in secrets if secret in content] + _ADDRESS_PATTERN.findall(content)


def compute_prediction_agreement(first_model, second_model, data):
    return (
        first_model.predict(data)["prediction"] == second_model.predict(data)["prediction"]
    ).mean()
