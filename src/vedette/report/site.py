"""The report that each site gets: its gain, and what left it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from vedette.federation.disclosure import Disclosure, DisclosureForm
from vedette.progress import format_count
from vedette.report.findings import ReportFinding
from vedette.report.page import format_byte_size, format_signed, render_page
from vedette.scoring.gain import GainOutcome, SiteGain
from vedette.storage.model_file import ModelFile
from vedette.traffic.ranking.adoption import Adoption
from vedette.traffic.ranking.description import describe_ranking
from vedette.traffic.ranking.indicators import load_indicators
from vedette.traffic.ranking.queries import SHARE_INDICATORS
from vedette.traffic.triage.indicators import Indicator

if TYPE_CHECKING:  # Its module needs the packages of a networked run.
    from vedette.federation.network.sent_log import SentLogEntry

_FORM_TEXTS = {
    DisclosureForm.EXACT: (
        "Readable by the coordinator",
        "The coordinator can attribute these to this site. Each figure is of 5 rows or more, and "
        "no count shows 1 to 4 errors. Updates and sums can leak information about rows.",
    ),
    DisclosureForm.FIGURES: (
        "Readable bounds of masked summaries",
        "The coordinator checks each masked sum against these, to limit one site's influence.",
    ),
    DisclosureForm.SUPPRESSED: (
        "Readable, without cells of under 5 rows",
        "Small cells were merged or omitted, and so were classes of under 5 rows.",
    ),
    DisclosureForm.NOISY: (
        "Readable, with noise",
        "Differential privacy limits what these reveal about any one row.",
    ),
    DisclosureForm.MASKED: (
        "Masked",
        "The coordinator can read only the sum of these over the sites.",
    ),
    DisclosureForm.PROTOCOL: (
        "Protocol messages",
        "Keys, certificates and values that are masked or encrypted for the other sites.",
    ),
}
_READABLE_FORMS = frozenset(_FORM_TEXTS) - {DisclosureForm.MASKED, DisclosureForm.PROTOCOL}
_OUTCOME_HEADLINES = {
    GainOutcome.GAIN: "gained by joining",
    GainOutcome.NOT_SIGNIFICANT: "shows no significant gain or loss",
    GainOutcome.LOSS: "is more accurate alone",
}


def render_site_report(
    site_name: str,
    own_model_file: ModelFile,
    gain: SiteGain | None,
    disclosures: Sequence[Disclosure] | None,
    sent_entries: Iterable[SentLogEntry] = (),
) -> bytes:
    """`disclosures` is None for a simulated site, which sends nothing and has no `sent_entries`."""
    indicators = load_indicators(own_model_file)
    shared_indicators = indicators.pop(site_name, [])
    if disclosures is not None:  # The coordinator's model may omit what the site sent.
        shared_indicators = _list_sent_indicators(sent_entries)
    findings = list(_iter_gain_findings(gain, Adoption.from_model_file(own_model_file)))
    if disclosures is not None:
        findings.append(_describe_sent_data(disclosures))
    groups = {
        form: members
        for form in DisclosureForm
        if (members := [disclosure for disclosure in disclosures or () if disclosure.form == form])
    }
    return render_page(
        "site.html",
        headline=f"{site_name} {_OUTCOME_HEADLINES[gain.outcome]}" if gain else f"Site {site_name}",
        findings=findings,
        is_networked=disclosures is not None,
        shared_indicators=shared_indicators,
        received_indicators=indicators,
        patterns=describe_ranking(own_model_file)["patterns"],
        groups=groups,
        form_texts=_FORM_TEXTS,
    )


def _list_sent_indicators(sent_entries: Iterable[SentLogEntry]) -> list[Indicator]:
    indicators = (
        Indicator(**item)
        for entry in sent_entries
        if entry.get("request") == SHARE_INDICATORS.name
        for item in entry.get("facts", {}).get("indicators", ())
    )
    return list(dict.fromkeys(indicators))


def _iter_gain_findings(
    gain: SiteGain | None, adoption: Adoption | None
) -> Iterator[ReportFinding]:
    title = "Gain from federation"
    if gain:
        is_loss = gain.outcome == GainOutcome.LOSS
        yield ReportFinding(title, f"{format_signed(gain.points)} points", gain.describe(), is_loss)
    if adoption:
        text = " ".join(adoption.describe_result())
        yield ReportFinding(
            "Model and ranking", f"{adoption.kept_model.capitalize()}, {adoption.kept}", text
        )
    if not (gain or adoption):
        yield ReportFinding(title, "Not measured", "It needs labeled, held-out rows.")


def _describe_sent_data(disclosures: Sequence[Disclosure]) -> ReportFinding:
    byte_count = sum(disclosure.byte_count for disclosure in disclosures)
    message_count = sum(disclosure.message_count for disclosure in disclosures)
    readable_byte_count = sum(
        disclosure.byte_count for disclosure in disclosures if disclosure.form in _READABLE_FORMS
    )
    text = (
        f"In {format_count(message_count, 'message')}. The coordinator can read "
        f"{format_byte_size(readable_byte_count)} of that as this site's."
    )
    return ReportFinding("Sent to the coordinator", format_byte_size(byte_count), text)
