"""The commands for tables, end to end."""

import json
from pathlib import Path

import polars as pl
import pytest
from assertions import assert_error_output
from table_fixtures import create_flow_table, get_trained_model, run_cli_process, train_table_run

import vedette
from vedette.errors import ErrorCode

TRAINING_PACKAGES = ("torch", "lightgbm", "onnx", "tomli_w")
TRAIN = "train flows.csv -o out --label kind"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    get_trained_model().save("m.vedette")
    Path("truncated.vedette").write_bytes(Path("m.vedette").read_bytes()[:-100])
    Path("empty.csv").touch()
    table = create_flow_table()
    table.write_csv("flows.csv")
    table.drop("duration").write_csv("missing-column.csv")
    table.drop("kind").write_csv("unlabeled.csv")
    table.filter(kind="scan").write_csv("one-class.csv")


@pytest.mark.parametrize(
    ("line", "identifier"),
    [
        ("predict m.vedette missing-column.csv -o out.csv", "'duration'"),
        ("train one-class.csv --label kind -o out", "'scan'"),
    ],
)
def test_process_reports_input_error_without_traceback(line, identifier):
    result = run_cli_process(*line.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert identifier in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(Path().glob("*out*"))


@pytest.mark.parametrize(
    ("line", "identifiers"),
    [
        ("predict truncated.vedette flows.csv -o out.csv", "[corrupt-file] truncated.vedette"),
        ("predict flows.csv flows.csv -o out.csv", "[unsupported-format] flows.csv"),
        ("predict m.vedette empty.csv -o out.csv", "empty.csv"),
        ("predict m.vedette flows.csv -o flows.csv", "flows.csv input"),
        ("train -o out", "data site"),
        ("train flows.csv -o out", "--label"),
        ("train flows.csv -o out --label knid", "'knid'"),
        (f"{TRAIN} --model svm", "[invalid-option] 'svm' dual-engine"),
        (f"{TRAIN} --ignore unknown", "'unknown'"),
        (f"{TRAIN} --split iid", "[missing-option] --sites"),
        (f"{TRAIN} --sites 2 --split dirichlet:0", "[invalid-option] dirichlet:0"),
        (f"{TRAIN} --model logistic --local-epochs 3", "[conflicting-options] --local-epochs 3"),
        (f"{TRAIN} --local-epochs 3-1", "[invalid-option] --local-epochs 3-1"),
        (f"{TRAIN} --false-alarm-rate 3", "[invalid-option] false_alarm_rate 3.0"),
        (f"{TRAIN} --classes family", "famil"),
        (f"{TRAIN} --sites 2 --model lightgbm", "[unsupported-model] lightgbm --sites"),
        (f"{TRAIN} --test missing.csv", "missing.csv"),
        (f"{TRAIN} --config missing.toml", "missing.toml"),
        (f"{TRAIN} --config flows.csv", "[malformed-input] flows.csv TOML"),
        ("train flows.csv -o m.vedette --label kind", "[output-exists] m.vedette"),
        ("compare flows.csv -o out --label kind", "sites"),
        ("evaluate m.vedette unlabeled.csv", "'kind'"),
        ("export m.vedette -o m.vedette", "m.vedette input"),
        ("reproduce unknown", "unknown dual-engine"),
    ],
)
def test_input_error_exits_2_and_writes_nothing(cli, line, identifiers):
    output = cli(*line.split(), status=2)
    assert output.out == ""
    for identifier in identifiers.split():
        assert identifier in output.err
    assert not list(Path().glob("*out*"))


def test_base_install_predicts_evaluates_and_inspects():
    lines = [
        "predict m.vedette flows.csv -o out.parquet",
        "evaluate m.vedette flows.csv",
        "inspect m.vedette",
    ]
    for line in lines:
        result = run_cli_process(*line.split(), blocked_packages=TRAINING_PACKAGES)
        assert result.returncode == 0, result.stderr
    assert "dual-engine" in result.stdout
    assert pl.read_parquet("out.parquet").equals(get_trained_model().predict(create_flow_table()))


@pytest.mark.parametrize("line", ["train flows.csv -o out", "export m.vedette -o out", "demo"])
def test_missing_extra_prints_one_line_with_install_command(line):
    result = run_cli_process(*line.split(), blocked_packages=TRAINING_PACKAGES)
    assert result.returncode == 2
    (message,) = result.stderr.splitlines()
    assert_error_output(
        message, ErrorCode.MISSING_DEPENDENCY, "uv tool install", '"vedette[train] @ SOURCE"'
    )


def test_results_go_to_stdout_and_notes_to_stderr(cli):
    output = cli("train", "flows.csv", "--label=kind", "--sites=2", "--rounds=2", "-o", "run")
    assert "'src_ip'" in output.err
    assert "worst decile" in output.out
    written_paths = {path.as_posix() for path in Path("run").rglob("*.*")}
    names = "model.vedette", "sites/site-2.vedette", "metrics.json", "config.toml"
    assert written_paths >= {f"run/{name}" for name in names}
    metrics = json.loads(cli("evaluate", "m.vedette", "flows.csv", "--json").out)
    assert metrics == get_trained_model().evaluate(create_flow_table())
    assert "one-class" in cli("evaluate", "m.vedette", "flows.csv", "one-class.csv").out


@pytest.mark.parametrize("column", ["service", "peers_per_minute"])
def test_evaluate_groups_by_feature_column(cli, column):
    frame = create_flow_table().with_columns(pl.col("peers_per_minute").clip(1, 3).cast(pl.Int64))
    frame.write_csv("sites.csv")
    arguments = "evaluate", "m.vedette", "sites.csv", "--json", "--site-column", column
    sites = json.loads(cli(*arguments).out)["sites"]
    rows_by_site = {str(name): rows for (name,), rows in frame.group_by(column)}
    assert column in get_trained_model().columns
    assert sites.keys() == rows_by_site.keys()
    for name, rows in rows_by_site.items():
        assert sites[name].items() <= get_trained_model().evaluate(rows).items()


def test_inspect_describes_model_and_table(cli):
    model = json.loads(cli("inspect", "m.vedette", "--json").out)
    assert model["classes"] == ["normal", "guessing", "scan"]
    assert model["bytes"] == Path("m.vedette").stat().st_size
    table = json.loads(cli("inspect", "flows.csv", "--label=kind", "--json").out)
    assert table["labels"] == {"guessing": 200, "normal": 800, "scan": 200}
    assert table["columns"]["src_ip"]["left_out"] == "an address"
    assert "an address" in cli("inspect", "flows.csv").out


def test_control_characters_in_data_are_escaped(cli):
    create_flow_table().with_columns(pl.col("kind") + "\x1b[2J[bold]").write_csv("escapes.csv")
    assert r"scan\x1b[2J[bold]" in cli("evaluate", "m.vedette", "escapes.csv").out


def test_model_is_saved_despite_invalid_test_data():
    with pytest.raises(vedette.InputError, match="'duration'"):
        train_table_run(output="run", test="missing-column.csv")
    assert vedette.load("run/model.vedette").classes == get_trained_model().classes


def test_compare_shows_gain_from_other_sites_attack_classes(cli):
    create_flow_table().filter(pl.col("kind") != "scan").write_csv("east.csv")
    create_flow_table(seed=1).filter(pl.col("kind") != "guessing").write_csv("west.csv")
    options = "--label kind --model mlp,lightgbm --seeds 2 --rounds 10 --test flows.csv -o run"
    assert "federated (fair)" in cli("compare", "east.csv", "west.csv", *options.split()).out
    arms = json.loads(Path("run/metrics.json").read_text())["arms"]
    arms = {f"{arm['model']} {arm['training']}": arm for arm in arms}
    assert list(arms) == [
        *(f"mlp {mode}" for mode in ("alone", "federated", "own copy", "pooled")),
        *(f"lightgbm {mode}" for mode in ("alone", "pooled")),
    ]
    for arm in arms.values():
        assert arm["sites"]["east"]["rows"] == arms["mlp alone"]["sites"]["east"]["rows"]
    accuracy = {name: arm["test"]["accuracy"]["mean"] for name, arm in arms.items()}
    assert accuracy["mlp alone"] < 84 < 92 < min(accuracy["mlp federated"], accuracy["mlp pooled"])
