# Alerts for a broker that is scraped as the job "allot".
groups:
  - name: allot
    rules:
      - alert: AllotBrokerDown
        expr: up{job="allot"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The broker cannot be scraped
          description: Grants stand, and without a standby no new ones are made. If it runs, check the scraper's token and the certificate.

      - alert: AllotJournalFailing
        expr: allot_journal_healthy == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The broker cannot write its journal
          description: Calls fail and nothing expires. Look for a full or hung disk, or at etcd; the broker recovers by itself.

      - alert: AllotNoLeader
        expr: max by (job) (allot_leader) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No broker serves the ledger
          description: Grants stand, and no new ones are made. The brokers' logs have the cause.

      - alert: AllotJournalFlapping
        expr: increase(allot_journal_failures_total[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: The journal fails again and again
          description: Each failure refuses calls until the ledger is rebuilt. The broker's log has the cause.

      - alert: AllotCommitsSlow
        expr: histogram_quantile(0.9, rate(allot_journal_commit_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Commits are slow
          description: Every reply waits for one. Move the data directory to a quicker or quieter disk.

      - alert: AllotMassSilence
        expr: allot_mass_silence == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Most nodes are silent
          description: They get no new grants, and none is declared lost. Check the broker's network.

      - alert: AllotNodesLost
        expr: allot_nodes{state="lost"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Nodes are lost
          description: Their grants stand. Bring them back, or use `allot remove`.

      - alert: AllotGpusUnhealthy
        expr: allot_gpus_unhealthy > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: GPUs fail their probe
          description: They get no new grants. `allot nodes` shows where they are.

      - alert: AllotGpusIntruded
        expr: allot_gpus_intruded > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: GPUs are used without a grant
          description: They get no new grants meanwhile. `allot nodes` shows where they are.

      - alert: AllotRequestWaitingLong
        expr: allot_waiting_oldest_age_seconds > 86400
        labels: {severity: warning}
        annotations:
          summary: A request has waited for over a day
          description: Run `allot queue` to see why. Add nodes, raise its tenant's quota, or cancel it.

      - alert: AllotCertificateExpiring
        expr: allot_certificate_expiry_timestamp_seconds - time() < 30 * 86400
        labels: {severity: warning}
        annotations:
          summary: The broker's certificate expires within 30 days
          description: Run `allot init --renew`, and send the broker SIGHUP.

      - alert: AllotBookingAtRisk
        expr: allot_bookings_warned > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A booking or a scheduled drain may not be kept
          description: "`allot bookings` names the cause. Mend the node, or end the work that is in the way."

      - alert: AllotCallsRefused
        expr: rate(allot_calls_refused_total[5m]) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The broker keeps turning calls away
          description: A caller has a dead credential or the wrong role, or is over its rate.

      - alert: AllotConnectionsRefused
        expr: increase(allot_connections_refused_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Connections are refused
          description: The broker's log names the peer. Stop it, or raise max_connections or max_connections_per_peer.

      - alert: AllotFileDescriptorsLow
        expr: process_open_fds{job="allot"} / process_max_fds > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The broker is running out of file descriptors
          description: Each connection takes one. Raise the limit on open files.
