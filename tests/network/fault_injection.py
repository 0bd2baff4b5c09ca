"""Faults to inject into a `CliProcess`, as its `before` hook."""

import errno
import os
import signal

from vedette.federation.checkpoint import Checkpoint
from vedette.federation.network import protocol, transport
from vedette.federation.network.responder import Responder
from vedette.federation.protections.secure import primitives


def signal_site_after_training(signal_number, min_round):
    """Make the site signal itself after it trains, and before it sends the reply."""
    answer_request = Responder.answer_request

    def reply_and_signal(responder, envelope, sections):
        reply = answer_request(responder, envelope, sections)
        # On a busy machine a site may lag, and never be selected in exactly that round.
        if envelope.request_name == "train" and envelope.completed_round_count >= min_round:
            Responder.answer_request = answer_request
            os.kill(os.getpid(), signal_number)
        return reply

    Responder.answer_request = reply_and_signal


def kill_coordinator_before_checkpoint(round_number):
    """Kill the coordinator after the sites finish this round, and before its checkpoint."""
    save = Checkpoint.save

    def kill_or_save(checkpoint, sections):
        if len(sections["rounds"].metadata["history"]) > round_number:
            os.kill(os.getpid(), signal.SIGKILL)
        save(checkpoint, sections)

    Checkpoint.save = kill_or_save


def simulate_full_disk():
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    os.fsync = raise_disk_full


def crash_coordinator():
    from vedette.api import network

    def raise_unexpected_error(*_):
        raise RuntimeError("private detail")

    network.prepare_federation = raise_unexpected_error


def simulate_version_mismatch():
    protocol.PROTOCOL_VERSION = "9.9"


def disable_grace_period():
    """Stop the coordinator from waiting for a disconnected site at the end of the run."""
    transport._GRACE_PERIOD_SECONDS = 0


def limit_mask_group_size():
    primitives.MAX_GROUP_SIZE = 3
