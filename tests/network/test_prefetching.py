"""A retrieve reads ahead in order, and within bounds."""

from types import SimpleNamespace

import pytest
from pydicom.uid import CTImageStorage, JPEGLSLossless

from dicomnode.network.prefetching import RequestPrefetcher
from dicomnode.search.outgoing import OutgoingInstance
from dicomnode.storage.catalogue import Instance
from retrieval.errors import InputError


def create_outgoing(uid, frame_count="1"):
    attributes = {"Rows": "512", "Columns": "512", "BitsAllocated": "16"}
    attributes["NumberOfFrames"] = frame_count
    record = Instance(uid, CTImageStorage, "1", "2", JPEGLSLossless, "", 1000, "", "", attributes)
    return OutgoingInstance.from_record(SimpleNamespace(store=None), record)


def test_a_small_file_with_large_decoded_pixels_is_read_only_when_it_is_sent():
    instances, encoded_uids = [create_outgoing("large", "100"), create_outgoing("small", "x")], []

    def encode_request(instance):
        encoded_uids.append(instance.uid)
        return [instance.uid.encode()]

    with RequestPrefetcher(instances, encode_request) as prefetcher:
        prefetcher.prefetch_requests()
        prefetcher._executor.shutdown()
        assert encoded_uids == ["small"]
        assert [prefetcher.pop_request() for _ in instances] == [[b"large"], [b"small"]]


def test_an_error_is_raised_for_its_own_instance_only():
    def encode_request(instance):
        if instance.uid == "1":
            raise InputError("unreadable")
        return [instance.uid.encode()]

    with RequestPrefetcher(
        [create_outgoing(uid) for uid in "012345"], encode_request
    ) as prefetcher:
        assert prefetcher.pop_request() == [b"0"]
        prefetcher.prefetch_requests()
        with pytest.raises(InputError):
            prefetcher.pop_request()
        assert [prefetcher.pop_request() for _ in range(4)] == [[b"2"], [b"3"], [b"4"], [b"5"]]
