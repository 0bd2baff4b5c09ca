"""Training and calibration on flow logs, mostly from the command line."""

import re
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest
from assertions import assert_error_output, raises_error
from table_fixtures import get_trained_model, run_cli_process
from traffic.traffic_fixtures import (
    EXTERNAL_HOST,
    HOST,
    HOUR,
    MONDAY,
    TRAINING_PACKAGES,
    TUESDAY,
    create_scan_flows,
    create_seeded_rng,
    get_alert_metadata,
    get_attack_flows,
    get_benign_flows,
    get_traffic_model,
    list_incident_types,
    read_eve_events,
    serialize_flow_log,
    train_traffic_run,
    write_flow_log,
)

import vedette
from vedette.config.settings import load_settings
from vedette.errors import ErrorCode
from vedette.features.labels import MISSING_LABEL_HINT
from vedette.scoring.calibration import Calibration
from vedette.traffic import synthetic
from vedette.traffic.logs.reader import open_flows
from vedette.training.domain import get_domain_training


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_backup_flows(day):
    return synthetic.generate_slow_upload(create_seeded_rng(), day + 12 * HOUR, HOST, EXTERNAL_HOST)


def test_unlabeled_run_reports_no_accuracy(cli):
    write_flow_log("office/conn.log", get_benign_flows())
    write_flow_log("plant/conn.log", get_benign_flows(network_prefix="10.2.0"))
    out, err = cli("train", "office", "plant", "-o", "run")
    assert "baseline" in err
    assert "flagged" in out
    assert "accuracy" not in out
    assert list_incident_types(
        "run/sites/plant.vedette",
        write_flow_log("next.log", create_scan_flows(HOST, 3)),
    ) == {"scan"}


def test_note_on_unknown_flows_has_no_hint_for_tables():
    flows = get_benign_flows()
    log = serialize_flow_log(flows.with_columns(label=pl.lit("benign")))
    Path("conn.log").write_bytes(re.sub(rb"(?i)\tbenign", b"\tUnknown", log, count=31))
    notes = vedette.train("conn.log").metrics["notes"]
    (note,) = [note for note in notes if "Unknown" in note]
    assert " 31 flows " in note
    assert not any(MISSING_LABEL_HINT in note for note in notes)


def test_demo_detects_an_attack_labeled_at_another_site(cli):
    out = cli("demo", "-o", "run").out
    assert "synthetic" in out
    assert out.index("10.4.0.14  risk") < out.index("dns_tunnel") < out.index(" bytes.")
    assert ": scan." in out  # All that the plant detects alone.
    assert "10.2.0.14 > 198.51.100.23:443/tcp" in out
    events = read_eve_events(Path("run/alerts.json"))
    assert {get_alert_metadata(event, "kind") for event in events} == {"implant", "scan"}
    assert len({event["flow_id"] for event in events if event["src_ip"] != "10.2.0.14"}) <= 2
    replay = vedette.watch("run/sites/plant.vedette", "run/data/plant-next-day.log", once=True)
    assert list(replay) == events
    second_run = vedette.train(config="run/config.toml", rounds=1, adapt=False)
    assert (list(second_run.sites), second_run.model.classes) == (
        ["office", "plant", "lab"],
        ["normal", "implant"],
    )


def test_labels_at_one_site_transfer_to_an_unlabeled_site():
    implant_flows = synthetic.generate_implant_traffic(
        create_seeded_rng(), MONDAY + 9 * HOUR, HOST, EXTERNAL_HOST, 120
    )
    background = synthetic.generate_port_scan(create_seeded_rng(), MONDAY, HOST, EXTERNAL_HOST, 30)
    labeled_batches = [get_benign_flows().with_columns(label=pl.lit("benign")), background]
    labeled_batches.append(implant_flows.with_columns(label=pl.lit("C&C")))
    run = train_traffic_run(
        synthetic.merge_by_end_time(labeled_batches),
        get_benign_flows(network_prefix="10.2.0"),
        rounds=30,
    )
    assert run.model.classes == ["normal", "C&C"]
    assert any("30 " in note and "label" in note for note in run.metrics["notes"])
    later = synthetic.generate_implant_traffic(
        create_seeded_rng(1), TUESDAY + 9 * HOUR, "10.2.0.12", "198.51.100.9"
    )
    day = write_flow_log(
        "next.log",
        get_benign_flows(TUESDAY, "10.2.0").with_columns(label=pl.lit("benign")),
        later.with_columns(label=pl.lit("C&C")),
    )
    metrics = run.sites["site-1"].evaluate(day)
    assert metrics["classes"]["C&C"]["recall"] > 80
    assert metrics["false_alarm_rate"] < 0.3


@pytest.mark.parametrize("command", ["train", "calibrate"])
def test_incident_labeled_benign_does_not_recur(cli, model_path, command):
    past = write_flow_log("past.log", get_benign_flows(), create_backup_flows(MONDAY))
    later = write_flow_log("next.log", create_backup_flows(TUESDAY))
    Path("labels.csv").write_text(f"address,start,end,class\n{EXTERNAL_HOST},,,benign\n")
    assert list_incident_types(model_path, later) == {"upload"}
    if command == "train":
        cli("train", past, "--labels", "labels.csv", "-o", ".run")
    else:
        cli("calibrate", model_path, past, "--labels", "labels.csv", "-o", ".run/model.vedette")
    assert list_incident_types(".run/model.vedette", later) == set()
    assert list_incident_types(
        ".run/model.vedette",
        write_flow_log("scan.log", create_scan_flows(HOST, 3)),
    ) == {"scan"}


def test_shared_model_holds_no_address_that_a_site_labeled_benign():
    logs = [
        write_flow_log("plant.log", get_benign_flows(), create_backup_flows(MONDAY)),
        write_flow_log("lab.log", get_benign_flows(network_prefix="10.2.0")),
    ]
    Path("labels.csv").write_text(f"address,start,end,class\n{EXTERNAL_HOST},,,benign\n")
    vedette.train(logs, "run", labels="labels.csv")
    paths = Path("run").rglob("*.vedette")
    assert [path.name for path in paths if EXTERNAL_HOST.encode() in path.read_bytes()] == [
        "plant.vedette"
    ]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "boosted-trees"),
        ({"model": "auto", "strategy": "fedavg"}, "boosted-trees"),
        ({"model": "logistic"}, "logistic"),
        ({"strategy": "fedprox"}, "dual-engine"),
        ({"aggregate": "median"}, "dual-engine"),
        ({"local_epochs": "2"}, "dual-engine"),
        ({"options": {"fair": {"batch_size": 64}}}, "dual-engine"),
        ({"options": {"fair": {"cap": 1}}}, "boosted-trees"),
        ({"privacy_epsilon": 3}, "dual-engine"),
    ],
)
def test_default_model_supports_the_other_settings(options, expected):
    assert get_domain_training("traffic").resolve_model(load_settings(**options)).model == expected


def test_calibrate_meets_the_false_alarm_rate_without_pytorch(model_path):
    past = write_flow_log("past.log", get_benign_flows())
    later = write_flow_log("next.log", get_benign_flows(TUESDAY))
    arguments = "calibrate", model_path, past, "--false-alarm-rate", 0.05, "-o", "local.vedette"
    process = run_cli_process(*arguments, blocked_packages=TRAINING_PACKAGES)
    assert process.returncode == 0, process.stderr
    assert 0.02 < vedette.load("local.vedette").predict(later)["alert"].mean() < 0.07


def test_calibrate_lowers_a_classifiers_threshold_only_for_held_out_flows():
    log_path = write_flow_log("labeled.log", get_benign_flows(), create_scan_flows("10.1.0.9", 3))
    Path("labels.csv").write_text("address,start,end,class\n10.1.0.9,,,scan\n")
    trained = vedette.train(log_path, labels="labels.csv").model
    calibration = trained.model_file.extra_sections["calibration"]
    strict = replace(
        Calibration.from_section(calibration), threshold=0.99, false_alarm_rate=0.01
    ).to_section()
    model = vedette.Model(trained.model_file.with_sections(calibration=strict))
    default, held_out = (
        vedette.inspect(vedette.calibrate(model, log_path, held_out=is_held_out))["threshold"]
        for is_held_out in (False, True)
    )
    assert held_out < default == 0.99


def test_other_log_format_warns_until_calibrated(cli, model_path, data_dir):
    eve = data_dir / "formats/logs/suricata.eve.json"
    assert "zeek" in cli("watch", model_path, eve, "--once").err
    cli("calibrate", model_path, eve, "-o", "suricata.vedette")
    assert "vedette calibrate" not in cli("watch", "suricata.vedette", eve, "--once").err


def test_flows_command_output_round_trips(cli):
    flows = get_attack_flows()[:500]
    Path("in.log").write_bytes(serialize_flow_log(flows) + b"not\ta flow\n")
    err = cli("flows", "in.log", "-o", "conn.log").err
    assert "500 flows" in err
    assert "1 malformed" in err
    written, original = (
        pl.concat(open_flows(name).iter_batches()) for name in ("conn.log", "in.log")
    )
    assert written.equals(original)


def write_invalid_inputs(command):
    write_flow_log("conn.log", get_benign_flows()[:600])
    write_flow_log("attacks.log", get_benign_flows()[:50].with_columns(label=pl.lit("malicious")))
    Path("labels.csv").write_text("address,start,end,class\n10.1.0.11/24,,,benign\n")
    Path("empty.log").touch()
    Path("table.csv").write_text("a,b\n" + "10,20\n" * 20)
    Path("truncated.pcap").write_bytes(bytes.fromhex("d4c3b2a1 02000400 0000"))
    if "table.vedette" in command:
        get_trained_model().save("table.vedette")


@pytest.mark.parametrize(
    ("command", "code", "identifiers"),
    [
        ("export model.vedette -o out", None, ["ONNX", "vedette watch"]),
        ("train conn.log --model mlp -o out", None, ["mlp", "label"]),
        ("calibrate model.vedette conn.log --false-alarm-rate 2 -o out", None, ["alarm"]),
        (
            "calibrate model.vedette conn.log --home-net 10.0.0.0/40 -o out",
            ErrorCode.INVALID_OPTION,
            ["10.0.0.0/40"],
        ),
        ("calibrate model.vedette attacks.log -o out", ErrorCode.INSUFFICIENT_DATA, []),
        ("calibrate model.vedette conn.log -o conn.log", None, ["conn.log", "input"]),
        ("calibrate model.vedette conn.log --labels labels.csv -o out", None, ["10.1.0.0/24"]),
        ("flows empty.log -o out", None, ["empty.log"]),
        ("flows conn.log -o conn.log", None, ["conn.log", "input"]),
        ("watch model.vedette empty.log --once -o out", None, ["empty.log"]),
        ("watch model.vedette table.csv --once -o out", None, ["table.csv", "flow log"]),
        ("watch model.vedette table.csv -o out", None, ["table.csv", "flow log"]),
        ("watch model.vedette missing.log --once -o out", None, ["missing.log"]),
        ("watch model.vedette missing/conn.log -o out", None, ["missing/conn.log"]),
        ("watch model.vedette truncated.pcap --once -o out", None, ["truncated.pcap", "byte 10"]),
        ("watch model.vedette conn.log -o conn.log", None, ["SOURCE"]),
        ("watch model.vedette conn.log -o table.csv", None, ["table.csv", "alert log"]),
        ("watch model.vedette conn.log --state table.csv", None, ["table.csv", "watch state"]),
        ("watch model.vedette conn.log --once --state out", None, ["--state"]),
        (
            "watch model.vedette conn.log --allow table.csv -o out",
            ErrorCode.INVALID_VALUE,
            ["table.csv:1", "'a'"],
        ),
        (
            "watch model.vedette conn.log --allow missing.txt -o out",
            ErrorCode.INVALID_OPTION,
            ["missing.txt", "file"],
        ),
        (
            "watch model.vedette conn.log --allow 10.0.0.5/24 -o out",
            ErrorCode.INVALID_OPTION,
            ["--allow", "10.0.0.0/24"],
        ),
        (
            "watch model.vedette conn.log --metrics many -o out",
            ErrorCode.INVALID_OPTION,
            ["--metrics", "many"],
        ),
        ("watch table.vedette conn.log -o out", None, ["flow logs"]),
    ],
)
def test_invalid_input_is_reported_and_leaves_no_output(
    cli, model_path, command, code, identifiers
):
    write_invalid_inputs(command)
    log_content = Path("conn.log").read_bytes()
    stderr = cli(*command.split(), status=2).err
    if code:
        assert_error_output(stderr, code)
    assert all(identifier in stderr for identifier in identifiers), stderr
    assert not Path("out").exists()
    assert Path("conn.log").read_bytes() == log_content


def test_label_file_that_matches_no_flow_is_rejected():
    Path("labels.csv").write_text("address,start,end,class\n10.99.0.1,,,implant\n")
    log_path = write_flow_log("conn.log", get_benign_flows()[:100])
    with raises_error(ErrorCode.INVALID_LABELS, "labels.csv"):
        vedette.calibrate(get_traffic_model(), log_path, labels="labels.csv")
