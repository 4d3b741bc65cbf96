# For `promtool test rules`. Each alert has a series that must fire, and one that must not.
rule_files: [../../deploy/prometheus-alerts.yml]
evaluation_interval: 1m
tests:
  - name: the daemon is down
    interval: 1m
    input_series:
      - {series: 'up{job="pilot-broker"}', values: 1 0 1 1 0 0 0 stale}
    alert_rule_test:
      - {alertname: PilotBrokerDown, eval_time: 1m}
      - alertname: PilotBrokerDown
        eval_time: 6m
        exp_alerts: &down
          - exp_labels: {severity: critical, job: pilot-broker}
            exp_annotations:
              summary: pilot-broker cannot be scraped. Pilots stay in their queues, but none may be sent.
      - {alertname: PilotBrokerDown, eval_time: 20m, exp_alerts: *down}

  - name: what the broker depends on
    interval: 1m
    input_series:
      - {series: pilot_broker_database_up, values: 1x30 0x30}
      - {series: 'pilot_broker_backend_up{backend="dead"}', values: 0x60}
      - {series: 'pilot_broker_backend_up{backend="slow"}', values: 1x60}
      - {series: 'pilot_broker_backend_up{backend="blip"}', values: 1x57 0 0 0}
      - {series: 'pilot_broker_backend_cycle_seconds{backend="dead"}', values: 50x60}
      - {series: 'pilot_broker_backend_cycle_seconds{backend="slow"}', values: 45x60}
      - {series: 'pilot_broker_backend_cycle_seconds{backend="blip"}', values: 1x60}
      - {series: 'pilot_broker_backend_in_doubt_pilots{backend="slow"}', values: 5x60}
      - {series: 'pilot_broker_backend_in_doubt_pilots{backend="blip"}', values: 0x52 5x7}
      - {series: 'pilot_broker_source_up{source="pool"}', values: 0x60}
      - {series: 'pilot_broker_source_up{source="static"}', values: 1x60}
      - {series: 'pilot_broker_service_faults{code="issuer"}', values: 1x60}
      - {series: 'pilot_broker_service_faults{code="feed"}', values: 0x50 1x9}
    alert_rule_test:
      - alertname: PilotBrokerServiceFails
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: warning, code: issuer}
            exp_annotations: {summary: "A fault of the kind issuer has lasted. See `pilot-broker status`."}
      - {alertname: PilotBrokerDatabaseFails, eval_time: 30m}
      - alertname: PilotBrokerDatabaseFails
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "The database cannot be written, so nothing is submitted. Is the disk full?"}
      - alertname: PilotBrokerBackendFails
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: critical, backend: dead}
            exp_annotations: {summary: "dead cannot be listed, so it gets no pilots. See `pilot-broker status`."}
      - alertname: PilotBrokerCyclesAreSlow
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: warning, backend: slow}
            exp_annotations: {summary: A cycle of slow takes 45s.}
      - alertname: PilotBrokerPilotsInDoubt
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: warning, backend: slow}
            exp_annotations: {summary: slow has had pilots in doubt for half an hour.}
      - alertname: PilotBrokerSourceFails
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: critical, source: pool}
            exp_annotations: {summary: "The source pool cannot be read. See `pilot-broker status`."}

  - name: sites
    interval: 1m
    input_series:
      - {series: 'pilot_broker_backed_off_clients{entry="north", sub_entry="ce1"}', values: 1x90}
      - {series: 'pilot_broker_backed_off_clients{entry="north", sub_entry="ce2"}', values: _x80 1x10}
      - {series: 'pilot_broker_stalled_pilots{entry="north", sub_entry="ce1"}', values: 8x90}
      - {series: 'pilot_broker_stalled_pilots{entry="north", sub_entry="ce2"}', values: _x80 8x10}
      - {series: 'pilot_broker_held_back_pilots{entry="north", code="max_held"}', values: 3x90}
      - {series: 'pilot_broker_held_back_pilots{entry="south", code="max_idle"}', values: 3x90}
      - {series: 'pilot_broker_held_back_pilots{entry="west", code="budget"}', values: 3x90}
      - {series: 'pilot_broker_outcomes_total{entry="north", outcome="failed"}', values: 0+1x90}
      - {series: 'pilot_broker_outcomes_total{entry="north", outcome="out_of_memory"}', values: 0+1x90}
      - {series: 'pilot_broker_outcomes_total{entry="north", outcome="completed"}', values: 0+1x90}
      - {series: 'pilot_broker_outcomes_total{entry="busy", outcome="failed"}', values: 0+2x90}
      - {series: 'pilot_broker_outcomes_total{entry="busy", outcome="completed"}', values: 0+50x90}
      - {series: 'pilot_broker_outcomes_total{entry="quiet", outcome="failed"}', values: 0x45 2x45}
    alert_rule_test:
      - alertname: PilotBrokerBackedOff
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: warning, entry: north, sub_entry: ce1}
            exp_annotations: {summary: "ce1 is backed off. See `pilot-broker why north`."}
      - alertname: PilotBrokerStalled
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: warning, entry: north, sub_entry: ce1}
            exp_annotations: {summary: "No pilot starts at ce1. See `pilot-broker why north`."}
      - alertname: PilotBrokerTooManyHeld
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: warning, entry: north, code: max_held}
            exp_annotations: {summary: "Held pilots have reached max_held. See `pilot-broker why north`."}
      - alertname: PilotBrokerBudgetBinds
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: warning, entry: west, code: budget}
            exp_annotations: {summary: "A budget holds back pilots. See `pilot-broker why west`."}
      - alertname: PilotBrokerPilotsFail
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: warning, entry: north}
            exp_annotations: {summary: "Most pilots fail. See `pilot-broker why north`."}

  - name: efficiency
    interval: 1m
    input_series:
      - {series: 'pilot_broker_core_seconds_total{entry="idle", use="busy"}', values: 0+10000x90}
      - {series: 'pilot_broker_core_seconds_total{entry="idle", use="waiting"}', values: 0+20000x90}
      - {series: 'pilot_broker_core_seconds_total{entry="small", use="busy"}', values: 0x90}
      - {series: 'pilot_broker_core_seconds_total{entry="small", use="waiting"}', values: 0+100x90}
      - {series: 'pilot_broker_core_seconds_total{entry="silent", use="busy"}', values: 0+20000x90}
      - {series: 'pilot_broker_core_seconds_total{entry="silent", use="unmeasured"}', values: 0+90000x90}
    alert_rule_test:
      - alertname: PilotBrokerEfficiencyIsLow
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: warning, entry: idle}
            exp_annotations: {summary: "Most core time at idle is wasted. See `pilot-broker report`."}

  - name: credentials and budgets
    interval: 1m
    input_series:
      - {series: 'pilot_broker_credential_usable{entry="north", kind="proxy"}', values: 0x90}
      - {series: 'pilot_broker_credential_usable{entry="south", kind="proxy"}', values: 0x90}
      - {series: 'pilot_broker_credential_usable{entry="west", kind="proxy"}', values: 1x90}
      - {series: 'pilot_broker_credential_expires_soon{entry="soon", kind="scitoken"}', values: 0x87 1x2}
      - {series: 'pilot_broker_credential_expires_soon{entry="renewed", kind="scitoken"}', values: 0x90}
      - {series: 'pilot_broker_budget_runs_out_timestamp_seconds{scope="clients/short"}', values: 200000x90}
      - {series: 'pilot_broker_budget_renews_timestamp_seconds{scope="clients/short"}', values: 300000x90}
      - {series: 'pilot_broker_budget_runs_out_timestamp_seconds{scope="clients/renewed"}', values: 200000x90}
      - {series: 'pilot_broker_budget_renews_timestamp_seconds{scope="clients/renewed"}', values: 86400x90}
      - {series: 'pilot_broker_budget_runs_out_timestamp_seconds{scope="clients/once"}', values: 200000x90}
      - {series: 'pilot_broker_budget_runs_out_timestamp_seconds{scope="clients/rich"}', values: 9000000x90}
    alert_rule_test:
      - alertname: PilotBrokerCredentialUnusable
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: critical, kind: proxy}
            exp_annotations: {summary: "Entries with an unusable proxy: 2. See `pilot-broker status`."}
      - alertname: PilotBrokerCredentialExpires
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: warning, kind: scitoken}
            exp_annotations: {summary: "Entries whose scitoken expires soon: 1. See `pilot-broker status`."}
      - alertname: PilotBrokerBudgetRunsOut
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: warning, scope: clients/short}
            exp_annotations: {summary: At this pace the budget of clients/short runs out within a week.}
          - exp_labels: {severity: warning, scope: clients/once}
            exp_annotations: {summary: At this pace the budget of clients/once runs out within a week.}
