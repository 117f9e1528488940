"""Fills the queue with requests that nobody attends. The broker needs the setting `PATIENT`."""

import grpc

from allotment import _requests, pb
from allotment._keeper import chunks

PATIENT = 'wait_grace = "1h"'


def enqueue(address, requests):
    """Takes `allotment.Request` dictionaries, which must all have to wait, and gives their ids."""
    calls = [_requests.request(request) for request in requests]
    for call in calls:
        call.wait.SetInParent()
    operations = [pb.Operation(request=call) for call in calls]
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        pipeline = channel.stream_stream(
            "/allot.v1.LauncherService/Pipeline",
            pb.PipelineRequest.SerializeToString,
            pb.PipelineResponse.FromString,
        )
        responses = pipeline(pb.PipelineRequest(operations=some) for some in chunks(operations, 1000))
        outcomes = [outcome for response in responses for outcome in response.outcomes]
    assert all(outcome.request.HasField("waiting") for outcome in outcomes), outcomes[-1]
    return [outcome.request.waiting.id for outcome in outcomes]
