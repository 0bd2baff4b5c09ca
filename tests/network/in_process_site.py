"""A site in the test's own process, driven by arbitrary requests."""

from network.site_fixtures import create_site_table

from vedette.config.settings import load_settings
from vedette.federation.coordinator import Federation
from vedette.federation.network import protocol
from vedette.federation.network.client import DryRunTransport, SiteClient
from vedette.federation.network.policy import SitePolicy
from vedette.federation.network.protocol import Envelope, RunConfig
from vedette.federation.network.sent_log import open_sent_log
from vedette.training.pipeline import train_model
from vedette.training.preparation import prepare_federation
from vedette.training.site_source import LocalSiteSource

RUN_OPTIONS = {"label": "kind", "model": "dual-engine", "rounds": 1}


class InProcessSite:
    def __init__(self, output_directory, exit_stack, table=None, name="east", **policy):
        table = create_site_table(0) if table is None else table
        source = LocalSiteSource(name, [table], SitePolicy(**policy))
        sent_log = exit_stack.enter_context(open_sent_log(output_directory, keep_copies=False))
        self._name = name
        self._training = source.training
        self._client = SiteClient(source, output_directory, sent_log, lambda *_: None)

    def begin_run(self, **options):
        self._settings = load_settings(**RUN_OPTIONS | options)
        run_config = RunConfig(self._settings, "tabular")
        self.transport = DryRunTransport(self._name, self._client, run_config, True)
        return self

    def train_model(self):
        federation = Federation(self.transport, self._settings, self._training.queries)
        preparation = prepare_federation(federation, self._training)
        return train_model(federation, self._training, preparation, None)

    def send_request(self, request_name, is_replay=False, **sections):
        """Return the envelope and the body of the site's response."""
        envelope = Envelope(message_type="request", request_name=request_name, is_replay=is_replay)
        content = self._client.handle_request(envelope, protocol.serialize_body(sections))
        return protocol.parse_message(content)

    def is_accepted(self, request_name, **sections):
        return self.send_request(request_name, **sections)[0].message_type == "reply"

    def get_refusal_reason(self, request_name, **sections):
        envelope, _ = self.send_request(request_name, **sections)
        assert envelope.message_type == "refusal", request_name
        return envelope.reason
