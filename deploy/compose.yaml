# A broker with TLS and authentication, and this machine as its first node. Put this machine's
# name in .env, and then, in this directory:
#
#     docker compose up --detach
#     docker compose exec broker allot nodes
#     docker compose exec broker allot token create me --role operator

x-allot: &allot
  image: allotment
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  # Makes the keys, once. Of the first tokens it keeps only the one with which the agent joins.
  init:
    <<: *allot
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    network_mode: none
    environment:
      ALLOT_HOST: ${ALLOT_HOST:-localhost}
    entrypoint:
      - sh
      - -ec
      - |
        test -e /var/lib/allot/keys/allot.toml && exit
        made=$$(allot init --json --dir /var/lib/allot/keys --host "broker,$$ALLOT_HOST")
        echo "$$made" | sed -n 's/.*"join": *"\([^"]*\)".*/\1/p' > /var/lib/allot-join/token
    volumes:
      - broker:/var/lib/allot
      - join:/var/lib/allot-join

  broker:
    <<: *allot
    # The image is the one that `init` builds.
    pull_policy: never
    depends_on:
      init:
        condition: service_completed_successfully
    command:
      - serve
      - --config=/var/lib/allot/keys/allot.toml
      - --data-dir=/var/lib/allot/data
      - --socket=/tmp/allot.sock
    environment:
      # For `docker compose exec`. On its socket, the broker's own user is an operator.
      ALLOT_BROKER: unix:/tmp/allot.sock
    ports: ["7411:7411"]
    volumes:
      - broker:/var/lib/allot
    ulimits:
      nofile: 262144
    healthcheck:
      # The image has no HTTP client.
      test:
        - CMD
        - bash
        - -ec
        - exec 3<>/dev/tcp/127.0.0.1/7411; printf 'GET /healthz HTTP/1.0\r\n\r\n' >&3; grep -qx ok <&3
      interval: 10s
    restart: unless-stopped

  # It offers what its container may use, so a limit here shrinks the node.
  agent:
    <<: *allot
    pull_policy: never
    depends_on: [broker]
    # To see the work that runs on this machine, and to end that of an `allot run` whose supervisors were killed.
    # AppArmor's default profile lets a container signal only its own processes.
    pid: host
    security_opt: ["no-new-privileges:true", "apparmor:unconfined"]
    # Docker gives capabilities only to root. The entry point becomes the image's user, and keeps only KILL.
    user: "0"
    cap_add: [KILL, SETGID, SETUID]
    entrypoint: setpriv --reuid 10001 --regid 10001 --clear-groups --inh-caps -all,+kill --ambient-caps +kill
    environment:
      ALLOT_BROKER: broker:7411
      ALLOT_HOST: ${ALLOT_HOST:-localhost}
    command:
      - sh
      - -ec
      - |
        export ALLOT_JOIN_TOKEN="$$(cat /var/lib/allot-join/token)"
        exec allot agent --state-dir /var/lib/allot --scratch-dir /var/lib/allot --name head --address "$$ALLOT_HOST"
    volumes:
      - agent:/var/lib/allot
      - join:/var/lib/allot-join:ro
    restart: unless-stopped

volumes:
  agent:
  broker:
  join:
