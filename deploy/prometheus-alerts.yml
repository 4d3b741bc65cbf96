# Alert rules for pilot-broker. They expect the scrape job to be named pilot-broker. See docs/monitoring.md.
groups:
  - name: pilot-broker
    rules:
      - alert: PilotBrokerDown
        expr: up{job="pilot-broker"} == 0 or absent(up{job="pilot-broker"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: pilot-broker cannot be scraped. Pilots stay in their queues, but none may be sent.

      - alert: PilotBrokerDatabaseFails
        expr: pilot_broker_database_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The database cannot be written, so nothing is submitted. Is the disk full?

      - alert: PilotBrokerBackendFails
        expr: pilot_broker_backend_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.backend }} cannot be listed, so it gets no pilots. See `pilot-broker status`."

      - alert: PilotBrokerCyclesAreSlow
        expr: pilot_broker_backend_cycle_seconds > 30 and pilot_broker_backend_up == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A cycle of {{ $labels.backend }} takes {{ $value | humanizeDuration }}."

      - alert: PilotBrokerPilotsInDoubt
        expr: pilot_broker_backend_in_doubt_pilots > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} has had pilots in doubt for half an hour."

      - alert: PilotBrokerSourceFails
        expr: pilot_broker_source_up == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The source {{ $labels.source }} cannot be read. See `pilot-broker status`."

      - alert: PilotBrokerServiceFails
        expr: pilot_broker_service_faults > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A fault of the kind {{ $labels.code }} has lasted. See `pilot-broker status`."

      - alert: PilotBrokerBackedOff
        expr: pilot_broker_backed_off_clients > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.sub_entry }} is backed off. See `pilot-broker why {{ $labels.entry }}`."

      - alert: PilotBrokerStalled
        expr: pilot_broker_stalled_pilots > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "No pilot starts at {{ $labels.sub_entry }}. See `pilot-broker why {{ $labels.entry }}`."

      - alert: PilotBrokerTooManyHeld
        expr: pilot_broker_held_back_pilots{code="max_held"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Held pilots have reached max_held. See `pilot-broker why {{ $labels.entry }}`."

      - alert: PilotBrokerPilotsFail
        expr: |
          sum without (outcome) (increase(pilot_broker_outcomes_total{outcome=~"failed|out_of_memory"}[1h])) >= 10
            > sum without (outcome) (increase(pilot_broker_outcomes_total[1h])) / 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Most pilots fail. See `pilot-broker why {{ $labels.entry }}`."

      # Of at least 100 measured core hours, so that a few short pilots do not fire it.
      - alert: PilotBrokerEfficiencyIsLow
        expr: |
          sum without (use) (increase(pilot_broker_core_seconds_total{use!="unmeasured"}[6h])) >= 360000
            > 2 * sum without (use) (increase(pilot_broker_core_seconds_total{use="busy"}[6h]))
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Most core time at {{ $labels.entry }} is wasted. See `pilot-broker report`."

      # Entries share credentials, so these two count entries and do not fire for each.
      - alert: PilotBrokerCredentialUnusable
        expr: count without (entry) (pilot_broker_credential_usable == 0)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Entries with an unusable {{ $labels.kind }}: {{ $value }}. See `pilot-broker status`."

      # The broker judges by each credential's lifetime. A one-hour token is overdue in its last 6 minutes.
      - alert: PilotBrokerCredentialExpires
        expr: count without (entry) (pilot_broker_credential_expires_soon == 1)
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Entries whose {{ $labels.kind }} expires soon: {{ $value }}. See `pilot-broker status`."

      - alert: PilotBrokerBudgetRunsOut
        expr: |
          pilot_broker_budget_runs_out_timestamp_seconds - time() < 7 * 86400
          unless pilot_broker_budget_renews_timestamp_seconds <= pilot_broker_budget_runs_out_timestamp_seconds
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "At this pace the budget of {{ $labels.scope }} runs out within a week."

      - alert: PilotBrokerBudgetBinds
        expr: pilot_broker_held_back_pilots{code="budget"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A budget holds back pilots. See `pilot-broker why {{ $labels.entry }}`."
