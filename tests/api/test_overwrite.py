"""An output replaces only an earlier output of the same command, and write errors name the file."""

import errno
import json
import os
import resource
import shutil
import sys
from pathlib import Path

import onnx
import polars as pl
import pytest
from table_fixtures import train_table_run

import vedette
from vedette.errors import InputError

FIXTURES = Path(__file__).parents[1] / "fixtures"
COMMAND_BY_OUTPUT = {
    "conn.out": "flows conn.log",
    "out.csv": "predict table.vedette rows.csv",
    "out.jsonl": "predict table.vedette rows.csv",
    "out.parquet": "predict table.vedette rows.csv",
    "out.onnx": "export table.vedette",
    "out.vedette": "calibrate table.vedette rows.csv",
    "out.json": "watch model.vedette conn.log --once",
}
ZEEK_JSON = '{"ts":1.0,"uid":"C1","id.orig_h":"10.0.0.1","conn_state":"SF"}\n'
SURICATA_ALERT = (
    '{"timestamp":"2026-01-06T00:00:00.0+0000","event_type":"alert","alert":{"gid":1}}\n'
)
VEDETTE_ALERTS = (FIXTURES / "flows-format-1" / "alerts.json").read_text()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FIXTURES / "format-1.vedette", "table.vedette")
    shutil.copy(FIXTURES / "format-1-input.csv", "rows.csv")
    for name in ("model.vedette", "conn.log"):
        shutil.copy(FIXTURES / "flows-format-1" / name, name)


def build_arguments(output, directory="."):
    return *COMMAND_BY_OUTPUT[output].split(), "-o", Path(directory, output)


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_rejected(cli, *arguments, identifiers=("--force",)):
    """Assert that the command exits with status 2, names `identifiers` and changes no file."""
    original_files = read_all_files()
    stderr = cli(*arguments, status=2).err
    for identifier in identifiers:
        assert identifier in stderr
    assert read_all_files() == original_files


@pytest.mark.parametrize("output", COMMAND_BY_OUTPUT)
def test_empty_file_and_earlier_output_are_replaced(cli, output):
    Path(output).touch()
    cli(*build_arguments(output))
    assert Path(output).stat().st_size
    cli(*build_arguments(output))


@pytest.mark.parametrize("content", [b"a,b\n1,2\n", b"\xd4\xc3\xb2\xa1\x02\x00\xff", b"[1]\n"])
@pytest.mark.parametrize("output", COMMAND_BY_OUTPUT)
def test_foreign_file_requires_force(cli, output, content):
    Path(output).write_bytes(content)
    assert_rejected(cli, *build_arguments(output), identifiers=[output, "--force"])
    cli(*build_arguments(output), "--force")
    assert Path(output).read_bytes() != content


@pytest.mark.parametrize(
    "line",
    [
        "flows conn.log -o conn.log",
        "predict table.vedette rows.csv -o rows.csv",
        "predict table.vedette . -o rows.csv",
        "export table.vedette -o table.vedette",
        "calibrate table.vedette rows.csv -o rows.csv",
        "watch model.vedette conn.log --once -o hard-link.log",
        "watch model.vedette . --once -o conn.log",
        "watch model.vedette conn.log --once --allow allow.txt -o allow.txt",
        "watch model.vedette conn.log --allow allow.txt --state allow.txt",
    ],
)
def test_force_does_not_overwrite_input(cli, line):
    Path("hard-link.log").hardlink_to("conn.log")
    Path("allow.txt").write_text("10.9.9.9\n")
    assert_rejected(cli, *line.split(), "--force", identifiers=[line.split()[-1], "input"])


def test_flows_distinguishes_zeek_log_from_earlier_release_output(cli):
    earlier_output = Path("conn.log").read_text()
    Path("conn.out").write_text(earlier_output.replace("\t-\t10.", "\tCHhAvVGS1DHFjwGM9\t10."))
    assert_rejected(cli, *build_arguments("conn.out"))
    for _ in range(2):
        cli("flows", "conn.out", "-o", "with-uids.log")
    Path("conn.out").write_text(earlier_output)
    cli(*build_arguments("conn.out"))


@pytest.mark.parametrize(
    ("output", "format_name"),
    [("out.csv", "csv"), ("out.jsonl", "ndjson"), ("out.parquet", "parquet")],
)
def test_predict_preserves_table_with_other_columns(cli, output, format_name):
    rows = pl.read_csv("rows.csv")
    predictions = vedette.load("table.vedette").predict("rows.csv")
    for table in (predictions.with_columns(note=0), predictions.select("prediction").hstack(rows)):
        getattr(table, f"write_{format_name}")(output)
        assert_rejected(cli, *build_arguments(output))


@pytest.mark.parametrize(
    ("output", "format_name"),
    [("out.csv", "csv"), ("out.jsonl", "ndjson"), ("out.parquet", "parquet")],
)
def test_classifier_replaces_only_its_unmodified_output(cli, output, format_name):
    rows = pl.DataFrame(
        {"size": [1.5, 2.5] * 50 + [2.5, 9.5] * 50, "kind": ["small"] * 100 + ["large"] * 100}
    )
    rows.write_csv("rows.csv")
    train_table_run(rows, model="logistic").model.save("table.vedette", force=True)
    write_true_labels = getattr(rows.select(prediction="kind"), f"write_{format_name}")
    write_true_labels(output)
    assert_rejected(cli, *build_arguments(output))
    Path(output).unlink()
    cli(*build_arguments(output), "--passthrough", "size")
    cli(*build_arguments(output))
    write_true_labels(output)  # In place, so the file keeps its extended attributes.
    assert_rejected(cli, *build_arguments(output))


def test_detector_output_is_recognized_without_extended_attributes(cli, monkeypatch):
    monkeypatch.delattr(os, "setxattr")
    for _ in range(2):
        cli(*build_arguments("out.csv"))
    assert not os.listxattr("out.csv")


def test_calibrate_prints_previous_and_new_threshold(cli):
    stderr = cli(*build_arguments("out.vedette"), "--false-alarm-rate", 0.3).err
    previous, new = (vedette.inspect(f"{name}.vedette")["threshold"] for name in ("table", "out"))
    assert stderr.index(f"{previous:.4f}") < stderr.index(f"{new:.4f}")


def test_predict_preserves_json_lines_with_one_annotated_row(cli):
    cli(*build_arguments("out.jsonl"))
    lines = Path("out.jsonl").read_text().splitlines()
    lines[5] = json.dumps(json.loads(lines[5]) | {"note": "checked"})
    Path("out.jsonl").write_text("\n".join(lines))
    assert_rejected(cli, *build_arguments("out.jsonl"))


def test_export_preserves_foreign_onnx_model(cli):
    graph = onnx.helper.make_graph([], "vedette", [], [])
    onnx.save(onnx.helper.make_model(graph, producer_name="pytorch"), "out.onnx")
    assert_rejected(cli, *build_arguments("out.onnx"))


def test_calibrate_preserves_trained_model(cli):
    shutil.copy("table.vedette", "out.vedette")
    assert_rejected(cli, *build_arguments("out.vedette"))


def test_calibrate_in_place_requires_force_only_for_trained_model(cli):
    arguments = ["calibrate", "table.vedette", "rows.csv", "-o", "table.vedette"]
    assert_rejected(cli, *arguments)
    cli(*arguments, "--false-alarm-rate", 0.2, "--force")
    assert vedette.inspect("table.vedette")["false_alarm_rate"] == 0.2
    cli(*arguments, "--false-alarm-rate", 0.1)
    assert vedette.inspect("table.vedette")["false_alarm_rate"] == 0.1


def test_resuming_a_finished_run_keeps_a_model_calibrated_in_place(cli):
    training = ["train", "rows.csv", "--label", "kind", "--model", "logistic", "-o", "run"]
    cli(*training)
    cli("calibrate", "run/model.vedette", "rows.csv", "-o", "run/model.vedette", "--force")
    expected = Path("run/model.vedette").read_bytes()
    cli(*training, "--resume")
    assert Path("run/model.vedette").read_bytes() == expected


def test_calibrate_passes_its_label_column(cli):
    pl.read_csv("rows.csv").rename({"kind": "verdict"}).write_csv("renamed.csv")
    cli("calibrate", "table.vedette", "renamed.csv", "--label", "verdict", "-o", "out.vedette")
    calibration = vedette.load("out.vedette").model_file.extra_sections["calibration"].metadata
    assert calibration["normal_rows"] == pl.read_csv("rows.csv").filter(kind="normal").height


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_save_replaces_only_its_own_output_of_the_same_kind(is_calibrated):
    trained = vedette.load("table.vedette")
    calibrated = vedette.calibrate(trained, "rows.csv")
    model, other = (calibrated, trained) if is_calibrated else (trained, calibrated)
    other.save("other.vedette")
    shutil.copy(FIXTURES / "flows-format-1" / "watch.state", "watch.state")
    for name in ("rows.csv", "watch.state", "table.vedette", "other.vedette"):
        content = Path(name).read_bytes()
        with pytest.raises(InputError, match="force=True"):
            model.save(name)
        assert Path(name).read_bytes() == content

    model.save("other.vedette", force=True)
    model.save("other.vedette")
    saved = vedette.load("other.vedette").model_file.extra_sections["calibration"]
    assert saved.metadata == model.model_file.extra_sections["calibration"].metadata


@pytest.mark.parametrize(
    "content",
    [
        ZEEK_JSON,
        SURICATA_ALERT,
        SURICATA_ALERT + VEDETTE_ALERTS * 200,
        VEDETTE_ALERTS * 200 + SURICATA_ALERT,
    ],
    ids=["zeek", "suricata", "suricata first", "suricata last"],
)
def test_watch_appends_to_another_json_log_only_with_force(cli, content):
    Path("out.json").write_text(content)
    assert_rejected(cli, *build_arguments("out.json"))
    cli(*build_arguments("out.json"), "--force")
    assert Path("out.json").read_text().startswith(content)


@pytest.mark.parametrize("length", [5, 100, len(VEDETTE_ALERTS) - 9, len(VEDETTE_ALERTS)])
def test_watch_appends_to_truncated_alert_log_of_earlier_release(cli, length):
    Path("out.json").write_text(VEDETTE_ALERTS[:length])
    for _ in range(2):
        cli(*build_arguments("out.json"))
    assert json.loads(Path("out.json").read_text().splitlines()[-1])["event_type"] == "alert"


def test_watch_replaces_a_foreign_state_file_only_with_force(cli):
    shutil.copy("table.vedette", "out.json.state")
    Path("out.json.state.lock").write_text("not a lock")
    assert_rejected(cli, "watch", "model.vedette", "conn.log", "-o", "out.json")
    for force in (True, False):
        monitor = vedette.watch("model.vedette", "conn.log", "out.json", force=force)
        monitor.stop()
        list(monitor)
    assert Path("out.json.state").read_bytes() != Path("table.vedette").read_bytes()
    assert Path("out.json.state.lock").read_text() == "not a lock"


@pytest.mark.parametrize("output", COMMAND_BY_OUTPUT)
def test_not_a_directory_error_names_output(cli, output):
    identifiers = f"rows.csv/{output}", os.strerror(errno.ENOTDIR)
    assert_rejected(cli, *build_arguments(output, "rows.csv"), identifiers=identifiers)


@pytest.mark.skipif(os.geteuid() == 0, reason="root ignores permissions")
@pytest.mark.parametrize("output", COMMAND_BY_OUTPUT)
def test_read_only_directory_error_names_output(cli, output):
    Path("locked").mkdir(0o500)
    identifiers = f"locked/{output}", os.strerror(errno.EACCES)
    assert_rejected(cli, *build_arguments(output, "locked"), identifiers=identifiers)


@pytest.mark.parametrize("output", COMMAND_BY_OUTPUT)
def test_file_size_limit_error_names_output(cli, monkeypatch, output):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (400, hard_limit))
    try:
        stderr = cli(*build_arguments(output), status=1).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert f"Error: {output}" in stderr
    assert os.strerror(errno.EFBIG) in stderr
    assert not list(Path().glob(".*partial"))
