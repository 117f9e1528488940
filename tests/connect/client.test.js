// A launcher in JavaScript, over the Connect protocol. test_generated.py generates `gen` and starts the broker.
import assert from "node:assert/strict";
import { test } from "node:test";

import { Code, createClient } from "@connectrpc/connect";
import { createConnectTransport } from "@connectrpc/connect-node";

import { RejectionKind } from "./gen/allot/v1/allocation_pb.js";
import { LauncherService, RenewalStatus } from "./gen/allot/v1/launcher_pb.js";
import { EventType, OperatorService } from "./gen/allot/v1/operator_pb.js";
import { ErrorInfoSchema } from "./gen/google/rpc/error_details_pb.js";

function connect(service, token = process.env.LAUNCHER_TOKEN) {
  const authorize = (next) => (call) => {
    if (token) call.header.set("Authorization", `Bearer ${token}`);
    return next(call);
  };
  const transport = createConnectTransport({
    baseUrl: process.env.BROKER_URL,
    httpVersion: process.env.HTTP_VERSION,
    useBinaryFormat: process.env.ENCODING === "proto",
    interceptors: [authorize],
  });
  return createClient(service, transport);
}

const launcher = connect(LauncherService);
const operator = connect(OperatorService);
const stranger = connect(OperatorService, "");

function failsWith(call, code, reason) {
  return assert.rejects(call, (error) => {
    assert.equal(Code[error.code], Code[code], error.message);
    assert.equal(error.findDetails(ErrorInfoSchema)[0]?.reason, reason);
    return true;
  });
}

async function eventsOf(stream) {
  const events = [];
  for await (const response of stream) events.push(...response.events);
  return events;
}

test("a lease is granted, renewed and released", async () => {
  const request = { cpuMillis: 1500n, memoryBytes: 5n << 30n, ttlMs: 60_000n, tags: { from: "é" } };
  const { result } = await launcher.requestResources({ request });
  assert.equal(result.case, "allocation");
  const { id, tags, placements: [placement] } = result.value;
  assert.deepEqual([placement.node, placement.cpuMillis, placement.memoryBytes], ["n1", 1500n, 5n << 30n]);
  assert.deepEqual(tags, request.tags);

  const { renewals: [renewal] } = await launcher.renew({ ids: [id] });
  assert.deepEqual([renewal.id, renewal.status, renewal.ttlMs], [id, RenewalStatus.RENEWED, 60_000n]);

  assert.equal((await launcher.release({ id })).alreadyEnded, false);
  assert.equal((await launcher.release({ id })).alreadyEnded, true);
  await failsWith(launcher.getAllocation({ id }), Code.NotFound, "UNKNOWN_ALLOCATION");
});

test("a rejection is an answer", async () => {
  const { result } = await launcher.requestResources({ request: { cpuMillis: 5000n } });
  assert.deepEqual([result.case, result.value.kind], ["rejection", RejectionKind.NEVER]);
  const cpu = result.value.constraints.find(({ name }) => name === "cpu");
  assert.deepEqual([cpu.need, cpu.best], [5000n, 4000n]);
});

test("a bad field is an error", async () => {
  await failsWith(launcher.requestResources({ request: { cpuMillis: -1n } }), Code.InvalidArgument, "INVALID_FIELD");
});

test("a watch sends the state, and then each event as it happens", async () => {
  const watching = new AbortController();
  const stream = operator.watch({ snapshot: true }, { signal: watching.signal });
  const nodes = [];
  const events = [];
  let id;
  for await (const { snapshot, events: news } of stream) {
    nodes.push(...(snapshot?.nodes ?? []));
    events.push(...news.map(({ type, subject }) => [type, subject.value.id]));
    if (snapshot?.last) {
      ({ id } = (await launcher.requestResources({ request: { cpuMillis: 1000n } })).result.value);
    }
    if (events.length === 1) await launcher.release({ id });
    if (events.length > 1) break;
  }
  watching.abort();
  assert.equal(nodes.length, 1);
  assert.deepEqual(events, [[EventType.GRANTED, id], [EventType.ENDED, id]]);
});

test("a stream ends cleanly, or with its error", async () => {
  const [first] = await eventsOf(operator.watch({ fromSeq: 1n, noFollow: true }));
  assert.equal(first.type, EventType.NODE_JOINED);
  await failsWith(eventsOf(operator.watch({ fromSeq: 1000n })), Code.OutOfRange, "SEQ_IN_FUTURE");
});

// The broker decides these two from the headers, while the client is still sending the body.
test("a call with the wrong role or no token is told why", async () => {
  await failsWith(operator.drain({ node: "n1" }), Code.PermissionDenied, "PERMISSION_DENIED");
  await failsWith(stranger.getStatus({}), Code.Unauthenticated, "UNAUTHENTICATED");
});

test("a stream with no token is told why", async () => {
  await failsWith(eventsOf(stranger.watch({})), Code.Unauthenticated, "UNAUTHENTICATED");
});
