"""Data frames, directories, column types, text normalization, layouts and site names."""

import datetime as dt
import gzip
import subprocess
import sys
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd
import polars as pl
import pytest
from assertions import raises_error
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from vedette.errors import ErrorCode
from vedette.io.normalization import MISSING_VALUE_TOKENS, clean_text
from vedette.io.tables import chunks
from vedette.io.tables.layouts import LAYOUTS, NSL_KDD_FEATURES
from vedette.io.tables.table import derive_site_names, open_table

TYPED_FRAME = pl.DataFrame(
    {
        "n": [1, None, None, 3],
        "code": [1.0, None, 2.5, None],
        "flag": [True, None, False, True],
        "kind": pl.Series(["a", None, "none", " b"], dtype=pl.Categorical),
        "day": [dt.datetime(2024, 1, 2, 3), None, None, None],
    }
)


@pytest.mark.parametrize("source_type", ["polars", "lazy", "pandas", "csv", "parquet"])
def test_all_source_types_give_same_rows(source_type, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_CELL_COUNT", 32)
    TYPED_FRAME.to_pandas().to_csv(tmp_path / "csv")
    TYPED_FRAME.to_pandas().set_axis([9, 4, 7, 1]).to_parquet(tmp_path / "parquet")
    frames = {"polars": TYPED_FRAME, "lazy": TYPED_FRAME.lazy(), "pandas": TYPED_FRAME.to_pandas()}
    table = open_table(frames.get(source_type, tmp_path / source_type))
    assert table.read_frame(["CODE", "absent"]).rows() == [
        (1, "1", "true", "a", "2024-01-02 03:00:00"),
        (None, "2.5", "false", "none", None),
        (3, None, "true", "b", None),
    ]
    batch = pl.concat(table.iter_batches(["n"], ["code", "flag"]))
    assert batch.dtypes == [pl.Float32, pl.String, pl.String]
    assert [value and clean_text(value) for value in batch["code"]] == ["1", "2.5", None]


def test_pandas_mixed_types_become_strings():
    frame = pd.DataFrame({0: [2, "5more", None], "n": pd.array([1, None, 3], "Int64")})
    assert open_table(frame).read_frame().rows() == [("2", 1), ("5more", None), (None, 3)]


def test_pandas_is_not_imported_and_needs_no_pyarrow():
    code = (
        "import sys\n"
        "class NoArrow:\n"
        "    def find_spec(name, *_):\n"
        "        if name == 'pyarrow': raise ModuleNotFoundError(name)\n"
        "sys.meta_path.insert(0, NoArrow)\n"
        "from vedette.io.tables.table import open_table\n"
        "assert 'pandas' not in sys.modules\n"
        "import pandas as pd\n"
        "frame = pd.DataFrame({'a': ['x', None], 'b': pd.array([None, 2], 'Int64')})\n"
        "print(open_table(frame).read_frame().rows())"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output == "[('x', None), (None, 2.0)]\n"


def test_empty_frame_streams_but_does_not_load():
    table = open_table(TYPED_FRAME.clear())
    assert list(table.iter_batches(["n"], [])) == []
    with raises_error(ErrorCode.EMPTY_INPUT):
        table.read_frame()


def test_text_in_late_chunk_makes_column_text(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_CELL_COUNT", 160)
    doors = ["2", "3", "4"] * 20 + ["5more"]
    assert open_table(pl.DataFrame({"doors": doors})).read_frame()["doors"].to_list() == doors


def test_directory_is_pooled_by_column_name(tmp_path):
    (tmp_path / "b.csv").write_text("Y;x\nq;2,5\n")
    pl.DataFrame({"x": [1], "y": ["p"]}).write_parquet(tmp_path / "a.parquet")
    for ignored_name in ("README.txt", "about.txt", "._a.csv", "plot.png"):
        (tmp_path / ignored_name).write_text("not, a table")
    assert_frame_equal(
        open_table(tmp_path).read_frame(), pl.DataFrame({"x": [1.0, 2.5], "y": ["p", "q"]})
    )
    (tmp_path / "c.csv").write_text("x,z\n1,2\n")
    with raises_error(ErrorCode.COLUMN_NOT_FOUND, "c.csv", "'y'"):
        next(open_table(tmp_path).iter_batches(["x"], ["y"]))


def test_non_table_source_is_rejected(tmp_path):
    cases = [
        (tmp_path / "x.csv", ErrorCode.FILE_NOT_FOUND, "x.csv"),
        (tmp_path, ErrorCode.EMPTY_INPUT, tmp_path),
        ([1], ErrorCode.UNSUPPORTED_FORMAT, "list"),
    ]
    for source, code, identifier in cases:
        with raises_error(code, identifier):
            open_table(source)


def test_clean_text_canonicalizes_values():
    assert {clean_text(text) for text in ("1", " 1.0", "+01", "1e0")} == {"1"}
    assert {clean_text(text) for text in ("", " ? ", "-", "NA", "NaN")} == {None}
    for unchanged in ("None", "unknown", "Na", "DoS", "10.0.0.1", "1_0", "12345678901234567891"):
        assert clean_text(unchanged) == unchanged


@given(st.text() | st.floats().map(str) | st.integers().map(str))
def test_clean_text_is_idempotent(text):
    cleaned = clean_text(text)
    assert cleaned is None or clean_text(cleaned) == cleaned


def test_site_names_are_unique_stems(tmp_path):
    (tmp_path / "v1.2").mkdir()
    paths = ["n/conn.csv.gz", "s/conn.csv", "s/Conn.tsv", "KDDTrain+.txt.xz", "v1.2/", "p.va.data"]
    names = derive_site_names([*(tmp_path / path for path in paths), TYPED_FRAME])
    assert names == ["n", "s", "s-2", "KDDTrain+", "v1.2", "p.va", "site-7"]
    assert derive_site_names(["office.log", "lab.pcap.gz", "tiles.zip"]) == [
        "office",
        "lab",
        "tiles",
    ]


@pytest.mark.parametrize("label_columns", [[], ["label"], ["label", "difficulty"]])
def test_nsl_kdd_label_columns_are_optional(tmp_path, label_columns):
    fields = ["0", "tcp", "http", "SF", *["0"] * 37, "normal", "21"][: 41 + len(label_columns)]
    (tmp_path / "one").write_text(",".join(fields))
    table = open_table(tmp_path / "one")
    assert table.read_frame().columns == [*NSL_KDD_FEATURES, *label_columns]
    assert (table.layout.label_column, list(table.layout.excluded_columns)) == (
        "label",
        label_columns[1:],
    )


def test_truncated_first_record_is_not_skipped_as_title(tmp_path):
    (tmp_path / "truncated").write_text("0,0,normal\n" + f"0,tcp,http,SF,{'0,' * 37}normal\n" * 3)
    with raises_error(ErrorCode.MALFORMED_INPUT, "line 1:", "3 fields", 42):
        open_table(tmp_path / "truncated").read_frame()


def test_cic_duplicate_column_is_excluded(tmp_path):
    names = [
        *LAYOUTS["cic-ids2017"].signature_columns,
        "Fwd Header Length",
        "Fwd Header Length",
        "LABEL",
    ]
    (tmp_path / "cic.csv").write_text(", ".join(names) + "\n1,2,3,Infinity,5,5,BENIGN\n")
    layout = open_table(tmp_path / "cic.csv").layout
    assert (layout.label_column, list(layout.excluded_columns)) == (
        "LABEL",
        ["Fwd Header Length.1"],
    )


@pytest.mark.parametrize(
    ("file", "layout", "label", "shape"),
    [
        ("nsl-kdd/KDDTest+.txt.xz", "nsl-kdd", "label", (22_544, 43)),
        ("nsl-kdd/KDDTest+.arff.xz", "nsl-kdd", "class", (22_544, 42)),
        ("ton-iot/train_test_network.parquet", "ton-iot", "type", (211_043, 44)),
        ("cic-ids2017/cic_ids2017_multiclass.csv.gz", "cic-ids2017", "Label", (9_971, 79)),
    ],
)
def test_public_data_sets_match_their_layouts(data_dir, file, layout, label, shape):
    table = open_table(data_dir / file)
    rows = table.read_frame()
    assert (table.layout.name, table.layout.label_column, rows.shape) == (layout, label, shape)
    assert {"normal", "BENIGN"} & set(rows[label])
    features = rows.head().drop(label, *table.layout.excluded_columns)
    assert open_table(features).layout.name == layout


def test_nsl_kdd_family_counts(data_dir):
    labels = open_table(data_dir / "nsl-kdd/KDDTest+.txt.xz").read_frame()["label"]
    counts = dict(labels.replace_strict(LAYOUTS["nsl-kdd"].families).value_counts().rows())
    assert counts == {"normal": 9711, "dos": 7458, "probe": 2421, "r2l": 2887, "u2r": 67}


@given(
    st.text()
    | st.floats().map(str)
    | st.sampled_from(sorted(MISSING_VALUE_TOKENS))
    | st.text("0.e+-1 \x1c")
)
def test_column_cleaning_matches_clean_text(text):
    frame = pl.DataFrame({"a": [text], "b": 1})
    assert open_table(frame).read_frame(["a"])["a"].item() == clean_text(text)


@pytest.mark.parametrize("compress", [bytes, partial(gzip.compress, compresslevel=1)])
def test_progress_bar_has_an_estimate_of_the_row_count(compress, tmp_path):
    row_count = 200_000
    values = np.random.default_rng(0).random((row_count, 2))
    (path := tmp_path / "rows.csv").write_bytes(
        compress(pl.from_numpy(values).write_csv().encode())
    )
    with (
        patch("vedette.io.tables.table.is_progress_visible", return_value=True),
        patch("vedette.io.tables.table.show_progress_bar") as show_progress_bar,
    ):
        open_table(path).read_frame()
    assert show_progress_bar.call_args.args[1] == pytest.approx(row_count, rel=0.15)
