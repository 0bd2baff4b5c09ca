"""Renewal of the sites' certificates and of the certificate authority."""

import time

import pytest
from assertions import raises_error
from network.standing_harness import (
    backdate_certificates,
    get_invite_expiry_time,
    remove_key_digests,
)

import vedette
from vedette.durations import DAY
from vedette.errors import ErrorCode
from vedette.federation.network import certificates
from vedette.federation.network.certificates import get_expiry_time, parse_certificate
from vedette.federation.network.enrollment import Enrollment, Invite
from vedette.federation.network.renewal import (
    RenewableCredentials,
    renew_authority,
    renew_site_certificate,
)


@pytest.fixture
def state(tmp_path):
    return tmp_path / "fed"


def enroll_in_past(state, age_days, sites="east", **options):
    """Return the invite path of each site, as enrolled `age_days` ago."""
    with pytest.MonkeyPatch.context() as patch:
        backdate_certificates(patch, age_days)
        return vedette.enroll(sites, state, "localhost:8443", **options)


def request_renewal(state, invite):
    identity = certificates.get_common_name(parse_certificate(invite.certificate))
    return renew_site_certificate(state, identity, invite.certificate)


@pytest.mark.parametrize("is_earlier_release", [False, True])
def test_renewal_keeps_key_and_validity_and_survives_restart(state, tmp_path, is_earlier_release):
    path = enroll_in_past(state, 70, days=90)["east"]
    if is_earlier_release:
        remove_key_digests(state)
    original_content, invite = path.read_bytes(), Invite.load(path)
    credentials = RenewableCredentials(path, None, tmp_path / "site")
    assert credentials.get_expiring_certificate() == invite.certificate
    request_renewal(state, invite)  # This reply is lost.
    credentials.apply_renewal(invite.ca_certificate, request_renewal(state, invite))

    restarted = RenewableCredentials(path, None, tmp_path / "site")
    assert restarted.current == credentials.current
    assert restarted.current.private_key == invite.private_key
    assert restarted.get_expiring_certificate() is None
    expiry_time = get_expiry_time(restarted.current.certificate)
    assert expiry_time == pytest.approx(time.time() + 90 * DAY, abs=600)
    assert vedette.enrolled(state)["east"] == time.strftime("%Y-%m-%d", time.gmtime(expiry_time))
    assert path.read_bytes() == original_content
    assert Invite.load(tmp_path / "site/renewed.invite").private_key is None


def test_site_starts_with_renewal_after_its_invite_has_expired(state, tmp_path):
    path = enroll_in_past(state, 400)["east"]
    invite, enrollment = Invite.load(path), Enrollment.from_directory(state)
    with raises_error(ErrorCode.INVALID_CREDENTIALS, "--renew"):
        RenewableCredentials(path, None, tmp_path)
    public_key = parse_certificate(invite.certificate).public_key()
    enrollment.issue_invite(enrollment.load_authority(state), "east", public_key, 365).save(
        tmp_path / "renewed.invite"
    )
    assert get_expiry_time(RenewableCredentials(path, None, tmp_path).current.certificate) > (
        time.time()
    )


def test_new_invite_takes_precedence_over_stored_renewal(state, tmp_path):
    path = enroll_in_past(state, 300)["east"]
    invite = Invite.load(path)
    credentials = RenewableCredentials(path, None, tmp_path)
    credentials.apply_renewal(invite.ca_certificate, request_renewal(state, invite))
    vedette.enroll("east", state, renew=True, days=30)
    certificate = RenewableCredentials(path, None, tmp_path).current.certificate
    assert certificate == Invite.load(path).certificate


@pytest.mark.parametrize("is_earlier_release", [False, True])
@pytest.mark.parametrize("change", ["removed", "enrolled again", "replaced"])
def test_revoked_or_replaced_invite_is_not_renewed(state, change, is_earlier_release):
    invite = Invite.load(enroll_in_past(state, 300)["east"])
    if change != "replaced":
        vedette.remove_sites("east", state)
    if change != "removed":
        vedette.enroll("east", state, renew=change == "replaced")
    if is_earlier_release:
        remove_key_digests(state)
    enrollment = Enrollment.from_directory(state)
    with raises_error(ErrorCode.INVALID_MESSAGE):
        request_renewal(state, invite)
    assert Enrollment.from_directory(state) == enrollment


@pytest.mark.parametrize("age_days", [200, 400], ids=["not due", "expired"])
def test_certificate_is_renewed_only_in_last_third_of_its_lifetime(state, age_days):
    invite = Invite.load(enroll_in_past(state, age_days)["east"])
    with raises_error(ErrorCode.INVALID_MESSAGE):
        request_renewal(state, invite)


def test_certificates_of_other_sites_and_federations_are_rejected(state, tmp_path):
    paths = enroll_in_past(state, 300, ["east", "west"])
    east, west = map(Invite.load, paths.values())
    foreign = Invite.load(enroll_in_past(tmp_path / "other", 0)["east"])
    identity = Enrollment.from_directory(state).sites["east"].identity
    for invite in (west, foreign, east.model_copy(update={"certificate": "not PEM"})):
        with raises_error(ErrorCode.INVALID_MESSAGE):
            renew_site_certificate(state, identity, invite.certificate)

    credentials = RenewableCredentials(paths["east"], None, tmp_path)
    for certificate in (request_renewal(state, west), foreign.certificate, "not PEM"):
        credentials.apply_renewal(foreign.ca_certificate, certificate)
    assert credentials.invite == east
    assert not (tmp_path / "renewed.invite").exists()


def test_renewed_authority_verifies_existing_invites(state, tmp_path):
    path = enroll_in_past(state, 3000, days=3600)["east"]
    ca_certificate = renew_authority(state).ca_certificate
    assert get_expiry_time(ca_certificate) > time.time() + 3649 * DAY
    assert renew_authority(state).ca_certificate == ca_certificate
    RenewableCredentials(path, None, tmp_path).apply_renewal(ca_certificate, None)
    assert RenewableCredentials(path, None, tmp_path).current.ca_certificate == ca_certificate


@pytest.mark.parametrize("age_days", [3600, 3700], ids=["expiring", "expired"])
def test_enroll_renews_an_authority_that_the_invite_would_outlive(state, age_days):
    enroll_in_past(state, age_days)
    path = vedette.enroll("east", state, renew=True)["east"]
    credentials = Invite.load(path).load_credentials(path)
    assert get_expiry_time(credentials.ca_certificate) > get_invite_expiry_time(path)


def test_invite_with_expired_authority_is_rejected(state):
    expired = Invite.load(enroll_in_past(state, 3700)["east"])
    path = vedette.enroll("east", state, renew=True)["east"]
    invite = Invite.load(path).model_copy(update={"ca_certificate": expired.ca_certificate})
    with raises_error(ErrorCode.INVALID_CREDENTIALS, "CA", "--renew"):
        invite.load_credentials(path)
