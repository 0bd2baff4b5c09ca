"""Sites whose logs exceed `--max-rows` train across real processes."""

from network.harness import LoopbackFederation
from network.site_fixtures import write_site_logs

from vedette.traffic.logs.reader import open_flows


def test_sites_report_their_input_size_and_train_on_samples(tmp_path):
    logs, _, _ = write_site_logs(tmp_path)
    with LoopbackFederation(tmp_path, logs) as federation:
        model = federation.run_training(logs, "--max-rows", 1000)
    flow_count = sum(
        len(batch) for log in logs.values() for batch in open_flows(log).iter_batches()
    )
    assert f"{flow_count:,}" in federation.read_metrics()["notes"][0]
    assert model.model_file.extra_sections["training"].metadata["rows"] < 3000 < flow_count
