version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
  # The broker passes a step's frames from one stream to another as they are, and a batch is one message of the pipeline.
  ignore_only:
    RPC_REQUEST_STANDARD_NAME: [proto/allot/v1/launcher.proto]
    RPC_RESPONSE_STANDARD_NAME: &shared [proto/allot/v1/jobs.proto, proto/allot/v1/launcher.proto, proto/allot/v1/runner.proto]
    RPC_REQUEST_RESPONSE_UNIQUE: *shared
breaking:
  # The strictest: it also keeps the code that users have generated compiling.
  use:
    - FILE
    - WIRE
  # Only agents use it, and they need only the wire to stay.
  ignore_only:
    FILE: [proto/allot/v1/runner.proto]
  # 0.1.0 named no Go package, so its users gave their own, which still wins.
  except:
    - FILE_SAME_GO_PACKAGE
