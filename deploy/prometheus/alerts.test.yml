# promtool test rules alerts.test.yml
#
# Each alert is quiet at one time, and fires at a later one.
rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - series: up{job="allot",instance="a"}
        values: 1 1 0x10
    alert_rule_test:
      - {alertname: AllotBrokerDown, eval_time: 3m, exp_alerts: []}
      - alertname: AllotBrokerDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, job: allot}
            exp_annotations:
              summary: The broker cannot be scraped
              description: Grants stand, and without a standby no new ones are made. If it runs, check the scraper's token and the certificate.

  - interval: 1m
    input_series:
      - series: allot_journal_healthy{instance="a"}
        values: 1 1 0x10
    alert_rule_test:
      - {alertname: AllotJournalFailing, eval_time: 1m, exp_alerts: []}
      - alertname: AllotJournalFailing
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: The broker cannot write its journal
              description: Calls fail and nothing expires. Look for a full or hung disk, or at etcd; the broker recovers by itself.

  - interval: 1m
    input_series:
      - series: allot_journal_failures_total{instance="a"}
        values: 0x30 1x5 2+1x5
    alert_rule_test:
      - {alertname: AllotJournalFlapping, eval_time: 34m, exp_alerts: []}
      - alertname: AllotJournalFlapping
        eval_time: 41m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The journal fails again and again
              description: Each failure refuses calls until the ledger is rebuilt. The broker's log has the cause.

  - interval: 1m
    input_series:
      - series: allot_journal_commit_seconds_bucket{instance="a",le="0.25"}
        values: 0+100x20 2000x30
      - series: allot_journal_commit_seconds_bucket{instance="a",le="1.0"}
        values: 0+100x50
      - series: allot_journal_commit_seconds_bucket{instance="a",le="+Inf"}
        values: 0+100x50
    alert_rule_test:
      - {alertname: AllotCommitsSlow, eval_time: 20m, exp_alerts: []}
      - alertname: AllotCommitsSlow
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: Commits are slow
              description: Every reply waits for one. Move the data directory to a quicker or quieter disk.

  - interval: 1m
    input_series:
      - series: allot_mass_silence{instance="a"}
        values: 0 0 1x10
    alert_rule_test:
      - {alertname: AllotMassSilence, eval_time: 3m, exp_alerts: []}
      - alertname: AllotMassSilence
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: Most nodes are silent
              description: They get no new grants, and none is declared lost. Check the broker's network.

  - interval: 1m
    input_series:
      - series: allot_nodes{instance="a",state="lost"}
        values: 0x5 2x10
      - series: allot_nodes{instance="a",state="ready"}
        values: 9x15
    alert_rule_test:
      - {alertname: AllotNodesLost, eval_time: 8m, exp_alerts: []}
      - alertname: AllotNodesLost
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, state: lost}
            exp_annotations:
              summary: Nodes are lost
              description: Their grants stand. Bring them back, or use `allot remove`.

  - interval: 1m
    input_series:
      - series: allot_gpus_unhealthy{instance="a"}
        values: 0 1x20
    alert_rule_test:
      - {alertname: AllotGpusUnhealthy, eval_time: 9m, exp_alerts: []}
      - alertname: AllotGpusUnhealthy
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: GPUs fail their probe
              description: They get no new grants. `allot nodes` shows where they are.

  - interval: 1m
    input_series:
      - series: allot_gpus_intruded{instance="a"}
        values: 0 1x40
    alert_rule_test:
      - {alertname: AllotGpusIntruded, eval_time: 20m, exp_alerts: []}
      - alertname: AllotGpusIntruded
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: GPUs are used without a grant
              description: They get no new grants meanwhile. `allot nodes` shows where they are.

  - interval: 1m
    input_series:
      - series: allot_certificate_expiry_timestamp_seconds{instance="a"}
        values: 2592300x10
    alert_rule_test:
      - {alertname: AllotCertificateExpiring, eval_time: 4m, exp_alerts: []}
      - alertname: AllotCertificateExpiring
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The broker's certificate expires within 30 days
              description: Run `allot init --renew`, and send the broker SIGHUP.

  - interval: 1m
    input_series:
      - series: allot_calls_refused_total{instance="a",reason="unauthenticated"}
        values: 0+30x20 720+120x30
    alert_rule_test:
      - {alertname: AllotCallsRefused, eval_time: 25m, exp_alerts: []}
      - alertname: AllotCallsRefused
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, reason: unauthenticated}
            exp_annotations:
              summary: The broker keeps turning calls away
              description: A caller has a dead credential or the wrong role, or is over its rate.

  - interval: 1m
    input_series:
      - series: allot_connections_refused_total{instance="a"}
        values: 4x10 5x5
    alert_rule_test:
      - {alertname: AllotConnectionsRefused, eval_time: 9m, exp_alerts: []}
      - alertname: AllotConnectionsRefused
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: Connections are refused
              description: The broker's log names the peer. Stop it, or raise max_connections or max_connections_per_peer.

  - interval: 1m
    input_series:
      - series: process_open_fds{job="allot",instance="a"}
        values: 700x10 900x10
      - series: process_max_fds{job="allot",instance="a"}
        values: 1024x21
    alert_rule_test:
      - {alertname: AllotFileDescriptorsLow, eval_time: 10m, exp_alerts: []}
      - alertname: AllotFileDescriptorsLow
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, job: allot}
            exp_annotations:
              summary: The broker is running out of file descriptors
              description: Each connection takes one. Raise the limit on open files.

  - interval: 1m
    input_series:
      - series: allot_waiting_oldest_age_seconds{instance="a"}
        values: 85800+60x15 30x5
    alert_rule_test:
      - {alertname: AllotRequestWaitingLong, eval_time: 9m, exp_alerts: []}
      - alertname: AllotRequestWaitingLong
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: A request has waited for over a day
              description: Run `allot queue` to see why. Add nodes, raise its tenant's quota, or cancel it.
      - {alertname: AllotRequestWaitingLong, eval_time: 18m, exp_alerts: []}

  - interval: 1m
    input_series:
      - series: allot_leader{job="allot",instance="a"}
        values: 1 1 0x10
      - series: allot_leader{job="allot",instance="b"}
        values: 0 0 1x4 0x5
    alert_rule_test:
      - {alertname: AllotNoLeader, eval_time: 5m, exp_alerts: []}
      - alertname: AllotNoLeader
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical, job: allot}
            exp_annotations:
              summary: No broker serves the ledger
              description: Grants stand, and no new ones are made. The brokers' logs have the cause.

  - interval: 1m
    input_series:
      - series: allot_bookings_warned{instance="a"}
        values: 0 1x8 0x5
    alert_rule_test:
      - {alertname: AllotBookingAtRisk, eval_time: 4m, exp_alerts: []}
      - alertname: AllotBookingAtRisk
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: A booking or a scheduled drain may not be kept
              description: "`allot bookings` names the cause. Mend the node, or end the work that is in the way."
      - {alertname: AllotBookingAtRisk, eval_time: 12m, exp_alerts: []}
