version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
  # The broker passes a step's frames from one stream to another as they are.
  ignore_only:
    RPC_RESPONSE_STANDARD_NAME: [proto/allot/v1/jobs.proto, proto/allot/v1/runner.proto]
    RPC_REQUEST_RESPONSE_UNIQUE: [proto/allot/v1/jobs.proto, proto/allot/v1/runner.proto]
breaking:
  # The strictest: it also keeps the code that users have generated compiling.
  use:
    - FILE
