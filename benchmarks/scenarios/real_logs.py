"""Recall on the real attacks, and false incidents on the real benign networks."""

from functools import cache
from typing import NamedTuple

import polars as pl

import vedette
from benchmarks.scenarios.detections import (
    Outcome,
    evaluate_attack,
    get_telemetry_path,
    get_time_range,
    group_items,
    list_incidents,
    load_telemetry,
    run_vedette,
)
from benchmarks.scenarios.formatting import (
    describe_false_incidents,
    describe_miss,
    format_delay,
    format_fraction,
    format_row,
    format_types,
)
from benchmarks.scenarios.ground_truth import BENIGN_NETWORKS, SCENARIOS, TUNING_NOTE, Scenario
from benchmarks.scenarios.rita import PRIVATE_CIDRS, run_rita
from benchmarks.support.measurements import Measurement
from vedette.durations import DAY
from vedette.traffic.synthetic import Telemetry

_UNLABELED_INFECTED_SETS = ("motd-taidoor", "motd-numinon", "rita-proxy", "ctu-001")
"""Training on a labeled log would teach the classifier the attack."""
_CLEAN_TRAINING_SET = "ctu-sme"
_RANKED_SETS = ("motd-taidoor", "motd-numinon")


class _AttackResult(NamedTuple):
    scenario: Scenario
    outcome: Outcome
    rita_outcome: Outcome

    @property
    def is_detected(self):
        return (
            self.outcome.is_finding if self.scenario.accepts_finding else self.outcome.is_incident
        )


class _BenignResult(NamedTuple):
    path: str
    host_day_count: float
    false_incidents: list
    rita_findings: list


def report_attacks():
    yield "Real attacks. `detected` also accepts a finding for a lateral capture of a few flows."
    yield format_row("", "detected", "incident", "median delay", "RITA")
    results = [_evaluate_scenario(scenario) for scenario in SCENARIOS]
    for category, group in group_items(results, lambda result: result.scenario.category).items():
        yield _format_recall(category, group)
        for scenario, outcome, _ in group:
            if not outcome.is_incident:
                yield from describe_miss(_format_scenario(scenario), outcome)
    yield _format_recall("all", results)
    yield TUNING_NOTE
    yield Measurement(
        "attack scenarios detected",
        100 * sum(result.is_detected for result in results) / len(results),
        "%",
        min_value=90,
    )
    channels = [result for result in results if result.scenario.category == "C2 channel"]
    detected_count = sum(result.is_detected for result in channels)
    yield Measurement("C2 channels detected", detected_count, "", min_value=len(channels))
    yield format_row("C2 channel", "delay", "host's rank", "RITA", "RITA's rank")
    for scenario, outcome, rita_outcome in channels:
        rank, rita_rank = _get_host_ranks(scenario)
        cells = format_delay([outcome]), rank, _format_flag(rita_outcome.is_incident), rita_rank
        yield format_row(f"{scenario.path} {scenario.endpoints.source}", *cells)
    first_count = sum(
        _get_host_ranks(scenario)[0] == 1 for scenario in SCENARIOS if scenario.path in _RANKED_SETS
    )
    name = "motd days on which the infected host ranks first"
    yield Measurement(name, first_count, "", min_value=len(_RANKED_SETS))


def report_benign_networks():
    yield "False incidents. Host-days are the monitored hosts, one address each, times the days"
    yield "between the first and last flow's end. Labeled inbound attacks are not false."
    yield format_row("", "host-days", "false", "per host-day", "RITA", "per host-day")
    results = []
    for network in BENIGN_NETWORKS:
        telemetry = load_benign_telemetry(network)
        incidents = list_incidents(analyze_benign_network(network))
        false_incidents = list(filter(network.is_benign, incidents))
        result = _BenignResult(
            network.path,
            count_host_days(network),
            false_incidents,
            run_rita(telemetry, (*PRIVATE_CIDRS, *network.hosts)).detections,
        )
        results.append(result)
        inbound_count = len(incidents) - len(false_incidents)
        note = f"  and {inbound_count} inbound" if network.has_inbound_attacks else ""
        yield _format_false_rates(network.path, [result]) + note
        yield from describe_false_incidents(false_incidents)
    yield _format_false_rates("all", results)
    yield TUNING_NOTE
    incidents = [incident for result in results for incident in result.false_incidents]
    findings = [finding for result in results for finding in result.rita_findings]
    rate = len(incidents) / sum(result.host_day_count for result in results)
    yield Measurement("false incidents per host-day", rate, "", format_types(incidents), None, 0.3)
    flow_only_count = sum(
        network.is_benign(incident)
        for network in BENIGN_NETWORKS
        for incident in list_incidents(run_vedette(Telemetry(load_benign_telemetry(network).flows)))
    )
    flow_only_rate = flow_only_count / sum(map(count_host_days, BENIGN_NETWORKS))
    yield Measurement("the same from conn logs only", flow_only_rate, "")
    ratio = len(incidents) / len(findings)
    yield Measurement("false incidents / RITA's", ratio, "", format_types(findings), None, 0.2)


def report_trained_models():
    yield f"C2 delay with a model from its own log. Calibrated from {_CLEAN_TRAINING_SET}."
    yield format_row("", "no model", "trained", "calibrated")
    clean_model = vedette.train([get_telemetry_path(_CLEAN_TRAINING_SET)]).model
    hidden_count = 0
    for scenario in SCENARIOS:
        if scenario.path not in _UNLABELED_INFECTED_SETS:
            continue
        path, telemetry = get_telemetry_path(scenario.path), load_telemetry(scenario.path)
        outcomes = [_evaluate_scenario(scenario).outcome]
        for model in vedette.train([path]).model, vedette.calibrate(clean_model, path):
            analysis = run_vedette(telemetry, scenario.home_net, model.model_file)
            outcomes.append(_evaluate_analysis(scenario, analysis))
        yield format_row(scenario.path, *(format_delay([outcome]) for outcome in outcomes))
        for outcome in outcomes[1:]:
            if outcomes[0].is_incident and not outcome.is_incident:
                hidden_count += 1
                yield from describe_miss(_format_scenario(scenario), outcome)
    yield Measurement("attacks that training or calibration hides", hidden_count, "", max_value=0)


@cache
def load_benign_telemetry(network):
    is_c2 = pl.any_horizontal(pl.col("src_ip", "dest_ip").eq_missing(network.c2_address))
    return load_telemetry(network.path).filter_rows(~is_c2)


def count_host_days(network):
    first_time, last_time = get_time_range(load_benign_telemetry(network).flows)
    return len(network.hosts) * (last_time - first_time) / DAY


@cache
def analyze_benign_network(network):
    return run_vedette(load_benign_telemetry(network))


@cache
def _analyze_logs(path, home_net):
    telemetry = load_telemetry(path)
    return run_vedette(telemetry, home_net), run_rita(telemetry, home_net or PRIVATE_CIDRS)


def _evaluate_scenario(scenario):
    analyses = _analyze_logs(scenario.path, scenario.home_net)
    return _AttackResult(
        scenario, *(_evaluate_analysis(scenario, analysis) for analysis in analyses)
    )


def _evaluate_analysis(scenario, analysis):
    """The delay counts from the first flow between the scenario's addresses."""
    source, destination, _ = scenario.endpoints
    flows = load_telemetry(scenario.path).flows.filter(src_ip=source)
    flows = flows.filter(dest_ip=destination) if destination else flows
    start_time = flows["ts"].min()
    return evaluate_attack(analysis.detections, scenario.endpoints, scenario.types, start_time)


def _get_host_ranks(scenario):
    source = scenario.endpoints.source
    return [
        analysis.hosts.index(source) + 1 if source in analysis.hosts else "-"
        for analysis in _analyze_logs(scenario.path, scenario.home_net)
    ]


def _format_flag(is_detected):
    return "detected" if is_detected else "missed"


def _format_scenario(scenario):
    return f"{scenario.path} {' > '.join(filter(None, scenario.endpoints))}"


def _format_recall(name, results):
    return format_row(
        name,
        format_fraction(result.is_detected for result in results),
        format_fraction(result.outcome.is_incident for result in results),
        format_delay(result.outcome for result in results),
        format_fraction(result.rita_outcome.is_incident for result in results),
    )


def _format_false_rates(name, results):
    host_day_count = sum(result.host_day_count for result in results)
    false_count = sum(len(result.false_incidents) for result in results)
    rita_count = sum(len(result.rita_findings) for result in results)
    return format_row(
        name,
        f"{host_day_count:.1f}",
        false_count,
        f"{false_count / host_day_count:.2f}",
        rita_count,
        f"{rita_count / host_day_count:.2f}",
    )
