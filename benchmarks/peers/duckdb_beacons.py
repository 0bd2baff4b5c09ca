"""DuckDB loads Zeek's logs and computes RITA's beacon score: `duckdb_beacons.py DIRECTORY`.

It runs on one thread, and loads only the columns that RITA's analyses use. The histogram and
duration scores omit RITA's bimodal and consecutive-hour alternatives, which can only add time.
"""

import sys
from itertools import takewhile
from pathlib import Path

import duckdb

COLUMNS = {
    "conn": ("ts", "uid", "id.orig_h", "id.resp_h", "duration", "orig_ip_bytes"),
    "dns": ("ts", "id.orig_h", "query"),
    "ssl": ("uid", "server_name"),
    "http": ("uid", "host"),
}
SQL_TYPES = {"time": "DOUBLE", "interval": "DOUBLE", "count": "BIGINT", "port": "INTEGER"}
PRIVATE_PATTERN = r"^(10\.|192\.168\.|172\.(1[6-9]|2\d|3[01])\.)"
BEACON_QUERY = """
CREATE MACRO score_regularity(q, deviation) AS (
    1 - CASE WHEN q[3] - q[1] >= 10 AND q[1] < q[2] AND q[2] < q[3]
        THEN abs(q[1] + q[3] - 2 * q[2]) / (q[3] - q[1]) ELSE 0 END
    + CASE WHEN q[2] >= 1 THEN greatest(1 - deviation / q[2], 0) ELSE 0 END
) / 2;
WITH span AS (SELECT min(ts) AS start, max(ts) - min(ts) AS seconds FROM conn),
names AS (
    SELECT uid, any_value(server_name) AS name FROM (FROM ssl UNION ALL FROM http) GROUP BY uid
),
calls AS MATERIALIZED (
    SELECT hash("id.orig_h", coalesce(name, "id.resp_h")) AS pair, "id.orig_h" AS source,
        coalesce(name, "id.resp_h") AS target, floor(ts) AS second, orig_ip_bytes AS size,
        least(floor(24 * (ts - start) / seconds), 23) AS hour
    FROM conn LEFT JOIN names USING (uid), span
    WHERE regexp_matches("id.orig_h", $private) AND NOT regexp_matches("id.resp_h", $private)
),
intervals AS (
    SELECT pair, score_regularity(quantile_cont(gap, [0.25, 0.5, 0.75]), mad(gap)) AS timing
    FROM (SELECT pair, second - lag(second) OVER (PARTITION BY pair ORDER BY second) AS gap
        FROM calls)
    WHERE gap > 0 GROUP BY pair HAVING count(*) >= 3
),
sizes AS (
    SELECT pair, any_value(source) AS source, any_value(target) AS target,
        score_regularity(quantile_cont(size, [0.25, 0.5, 0.75]), mad(size)) AS uniformity,
        max(second) - min(second) AS covered
    FROM calls SEMI JOIN intervals USING (pair) GROUP BY pair
),
hours AS (
    SELECT pair, count(*) AS active,
        greatest(1 - sqrt(greatest(24 * sum(n * n) / sum(n) ** 2 - 1, 0)), 0) AS flatness
    FROM (SELECT pair, count(*) AS n FROM calls GROUP BY pair, hour) GROUP BY pair
)
SELECT source, target,
    (timing + uniformity + flatness + CASE WHEN active >= 6 THEN covered / seconds ELSE 0 END) / 4
        AS score
FROM intervals JOIN sizes USING (pair) JOIN hours USING (pair), span
WHERE score >= 0.7 ORDER BY score DESC
"""


def load_log(connection, path):
    with path.open() as stream:
        header = [
            line.rstrip("\n").split("\t") for line in takewhile(lambda x: x[0] == "#", stream)
        ]
    directives = {name: values for name, *values in header}
    types = [SQL_TYPES.get(name, "VARCHAR") for name in directives["#types"]]
    selection = ", ".join(f'"{name}"' for name in COLUMNS[path.stem])
    connection.execute(
        f"CREATE TABLE {path.stem} AS SELECT {selection} FROM read_csv(?, skip = ?, columns = ?, "
        "delim = '\t', quote = '', nullstr = '-', header = false, auto_detect = false, "
        "ignore_errors = true)",
        [str(path), len(header), dict(zip(directives["#fields"], types, strict=True))],
    )


if __name__ == "__main__":
    with duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False}) as database:
        for log_name in COLUMNS:
            load_log(database, Path(sys.argv[1], f"{log_name}.log"))
        for row in database.execute(BEACON_QUERY, {"private": PRIVATE_PATTERN}).fetchall():
            print(*row)
