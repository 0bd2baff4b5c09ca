"""Enroll, list and remove the sites of a networked federation."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from vedette.errors import CorruptFileError, ErrorCode, InputError
from vedette.federation.network import certificates
from vedette.federation.network.certificates import CA_VALIDITY_DAYS, PublicKey
from vedette.federation.network.enrollment import (
    ENROLLMENT_FILE,
    MAX_ENROLLED_SITES,
    Enrollment,
    check_site_name,
    lock_state_directory,
    read_small_file,
    write_private_file,
)
from vedette.federation.network.protocol import Address
from vedette.progress import format_names, logger

REQUEST_SUFFIX = ".request"

StrPath = str | os.PathLike[str]  # Importing it from api.model would slow `vedette enroll`.

type _SiteKeys = dict[str, PublicKey | None]
"""By site name: the public key from its signing request, if it sent one."""


def enroll(
    sites: StrPath | Sequence[StrPath],
    state: StrPath,
    address: str | None = None,
    *,
    renew: bool = False,
    days: int = 365,
) -> dict[str, Path]:
    """Write an invite for each site, specified by name or by the path of its signing request.

    The first call creates the federation in the directory `state`, and requires the `address`
    that sites will connect to. A running coordinator accepts the new sites immediately.
    Returns the path of each site's invite.
    """
    state_directory = Path(state).expanduser()
    site_keys = _read_site_keys(sites)
    address = address and _normalize_address(address)
    if not 1 <= days <= CA_VALIDITY_DAYS:
        raise InputError(
            f"--days must be from 1 to {CA_VALIDITY_DAYS}, but is {days}.", ErrorCode.INVALID_OPTION
        )
    enrollment_path = state_directory / ENROLLMENT_FILE
    if not (address or enrollment_path.exists()):
        raise InputError(
            f"{state_directory}: a new federation requires --address, which sites connect to.",
            ErrorCode.MISSING_OPTION,
        )
    with lock_state_directory(state_directory):
        if address and not enrollment_path.exists():
            enrollment = Enrollment.create(state_directory, address)
        else:
            enrollment = Enrollment.from_directory(state_directory)
        _check_can_enroll(enrollment, site_keys, renew)
        if address and address != enrollment.address:
            if not renew or enrollment.sites.keys() - site_keys.keys():
                raise InputError(
                    f"{state_directory}: the existing invites use {enrollment.address}. Omit "
                    "--address, or change it by listing every site with --renew.",
                    ErrorCode.CONFLICTING_OPTIONS,
                )
            enrollment = enrollment.model_copy(update={"address": address})
            logger.warning("Restart `vedette serve` to use the new address.")
        # An invite stops working when the CA certificate in it expires.
        if certificates.get_expiry_time(enrollment.ca_certificate) < time.time() + 86400 * days:
            enrollment = enrollment.renew_authority(state_directory)
        authority = enrollment.load_authority(state_directory)
        invite_paths = {name: _get_invite_path(state_directory, name) for name in site_keys}
        for name, public_key in site_keys.items():
            enrollment.issue_invite(authority, name, public_key, days).save(invite_paths[name])
        enrollment.save(enrollment_path)
    return invite_paths


def enrolled(state: StrPath) -> dict[str, str]:
    """Return the expiry date of each enrolled site's latest invite, by site name."""
    sites = Enrollment.from_directory(Path(state).expanduser()).sites
    return {name: site.expiry_date for name, site in sites.items()}


def remove_sites(sites: str | Sequence[str], state: StrPath) -> None:
    """Revoke the invites of `sites` permanently, and disconnect them from any run in progress."""
    state_directory = Path(state).expanduser()
    names = set(_to_string_list(sites))
    Enrollment.from_directory(state_directory)  # Fail before the lock creates the directory.
    with lock_state_directory(state_directory):
        enrollment = Enrollment.from_directory(state_directory)
        if unknown_names := sorted(names - enrollment.sites.keys()):
            raise InputError(
                f"Cannot remove {format_names(unknown_names)}: not enrolled. The enrolled sites "
                f"are {format_names(list(enrollment.sites))}.",
                ErrorCode.INVALID_OPTION,
            )
        for name in names:
            del enrollment.sites[name]
            _get_invite_path(state_directory, name).unlink(missing_ok=True)
        enrollment.save(state_directory / ENROLLMENT_FILE)


def request_invite(site: str, folder: StrPath = ".") -> Path:
    """Generate a private key at a site, and return the signing request for the coordinator."""
    check_site_name(site)
    key_path = Path(folder).expanduser() / f"{site}.key"
    if key_path.exists():
        raise InputError(
            f"{key_path}: already exists. Send its request again, or remove the key.",
            ErrorCode.OUTPUT_EXISTS,
        )
    private_key = certificates.generate_private_key()
    request_path = key_path.with_suffix(REQUEST_SUFFIX)
    write_private_file(key_path, certificates.encode_private_key(private_key))
    write_private_file(request_path, certificates.create_signing_request(site, private_key))
    return request_path


def _normalize_address(text: str) -> str:
    """Return the coordinator's address in canonical form. Reject 0.0.0.0."""
    address = Address.parse(text)
    if address.host == "0.0.0.0":
        raise InputError(
            "Sites cannot connect to 0.0.0.0. Set --address to the host name or IP address at "
            "which they reach the coordinator. It listens on every interface regardless.",
            ErrorCode.INVALID_OPTION,
        )
    return str(address)


def _read_site_keys(sites: StrPath | Sequence[StrPath]) -> _SiteKeys:
    site_keys: _SiteKeys = {}
    for site in _to_string_list(sites):
        is_request = site.endswith(REQUEST_SUFFIX)
        name, public_key = _read_signing_request(Path(site)) if is_request else (site, None)
        check_site_name(name)
        if name.lower() in map(str.lower, site_keys):
            raise InputError(f"Site {name!r} is listed twice.", ErrorCode.INVALID_OPTION)
        site_keys[name] = public_key
    if not site_keys:
        raise InputError("Specify at least one site to enroll.", ErrorCode.MISSING_OPTION)
    return site_keys


def _read_signing_request(path: Path) -> tuple[str, PublicKey]:
    pem = read_small_file(path.expanduser())
    try:
        name, public_key = certificates.parse_signing_request(pem)
    except ValueError:
        raise CorruptFileError(
            f"{path}: is not a valid signing request. Create one with `vedette enroll SITE "
            "--request`."
        ) from None
    # Otherwise one site's renewal could replace another site's key unnoticed.
    if name != path.stem:
        raise InputError(
            f"{path}: is a request for site {name!r}. If that is correct, rename the file.",
            ErrorCode.INVALID_CREDENTIALS,
        )
    return name, public_key


def _check_can_enroll(enrollment: Enrollment, site_keys: _SiteKeys, renew: bool) -> None:
    names_by_lowercase = {name.lower(): name for name in enrollment.sites}
    for name, public_key in site_keys.items():
        enrolled_site = enrollment.sites.get(name)
        if renew and not enrolled_site:
            raise InputError(
                f"Site {name!r} is not enrolled. Omit --renew.", ErrorCode.CONFLICTING_OPTIONS
            )
        if not renew and name.lower() in names_by_lowercase:
            raise InputError(
                f"Site {names_by_lowercase[name.lower()]!r} is already enrolled. Issue a new "
                "invite with --renew, or revoke it with --remove.",
                ErrorCode.MISSING_OPTION,
            )
        if enrolled_site and enrolled_site.has_own_key and not public_key:
            raise InputError(
                f"Site {name!r} has its own key. Renew it with its {REQUEST_SUFFIX} file.",
                ErrorCode.MISSING_OPTION,
            )
    if len(enrollment.sites.keys() | site_keys.keys()) > MAX_ENROLLED_SITES:
        raise InputError(
            f"A federation is limited to {MAX_ENROLLED_SITES:,} sites.", ErrorCode.LIMIT_EXCEEDED
        )


def _to_string_list(sites: StrPath | Sequence[StrPath]) -> list[str]:
    return list(map(str, [sites] if isinstance(sites, str | os.PathLike) else sites))


def _get_invite_path(state_directory: Path, site_name: str) -> Path:
    return state_directory / "invites" / f"{site_name}.invite"
