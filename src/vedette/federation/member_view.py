"""Runs another model family's algorithm within a run, as a member of a blend.

Both ends give the member a view of their state with its own model, encoder and encoded rows. The
transport, the protections, the rows and their splits are shared.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import cache

from vedette.config.settings import Settings
from vedette.features.encoders import deserialize_encoder
from vedette.federation.coordinator import Federation
from vedette.federation.model_family import ModelSpec
from vedette.federation.queries.preparation import SET_ENCODER
from vedette.federation.query import Query, Replies
from vedette.federation.request_validation import RequestContext, require_valid
from vedette.federation.site import Site, SiteResources
from vedette.section import Section, Sections


def get_encoder_section_name(member_name: str) -> str:
    """Return the name of the section in the run's `ModelSpec` that has the member's encoder."""
    return f"{member_name} encoder"


def create_member_settings(settings: Settings, member_name: str) -> Settings:
    return settings.model_copy(update={"model": member_name})


def create_member_spec(spec: ModelSpec, member_name: str) -> ModelSpec:
    section = spec.model_file.extra_sections[get_encoder_section_name(member_name)]
    model_file = replace(spec.model_file, encoder=deserialize_encoder(section))
    return ModelSpec(model_file, spec.class_row_counts, input_moments={})


def create_member_federation(federation: Federation, member_name: str) -> Federation:
    view = copy(federation)
    view.settings = create_member_settings(federation.settings, member_name)
    view.model = view.settings.create_model()
    return view


def get_member_site(site: Site, member_name: str) -> Site:
    """Return the site as the member sees it."""
    return site.get_extension(_get_site_factory(member_name))


def redirect_query(query: Query, member_name: str) -> Query:
    """Return `query` of the member's algorithm, as the run declares it."""

    def execute_at_views(sites: Sequence[Site], /, **sections: Section) -> Replies:
        return query.execute([get_member_site(site, member_name) for site in sites], **sections)

    def validate_request(context: RequestContext, sections: Sections) -> None:
        site, section_name = context.site, get_encoder_section_name(member_name)
        spec_sections = site.resources.spec.model_file.extra_sections
        require_valid(section_name in spec_sections, f"the run has no section {section_name!r}")
        SET_ENCODER.validate_request(context, {"encoder": spec_sections[section_name]})
        query.validate_request(replace(context, site=get_member_site(site, member_name)), sections)

    return replace(query, execute=execute_at_views, validate_request=validate_request)


@cache  # A factory is also the key of its extension.
def _get_site_factory(member_name: str) -> Callable[[Site], Site]:
    def create_resources(resources: SiteResources) -> SiteResources:
        view = SiteResources(create_member_settings(resources.settings, member_name))
        view.spec = create_member_spec(resources.spec, member_name)
        return view

    def create_site(site: Site) -> Site:
        view = site.with_resources(site.resources.get_extension(create_resources))
        encoder = site.resources.spec.model_file.extra_sections[
            get_encoder_section_name(member_name)
        ]
        list(SET_ENCODER.execute([view], encoder=encoder))
        return view

    return create_site
