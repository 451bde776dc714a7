# Run with: promtool test rules deploy/alerts.test.yml
rule_files:
  - alerts.yml
tests:
  - interval: 1m
    input_series:
      # Rank 1 of this server has a finding in the second minute, and restarts in the fourth.
      - series: 'nsa_plugin:verifier_findings{instance="ours", rank="1"}'
        values: "0 0 1 1 0"
      - series: 'nsa_plugin:selected{instance="ours", rank="1"}'
        values: "1 1 1 1 1"
      - series: 'nsa_plugin:verifier_findings{instance="ours", rank="0"}'
        values: "0 0 0 0 0"
      - series: 'nsa_plugin:selected{instance="ours", rank="0"}'
        values: "1 1 1 1 1"
      # This server was rolled back, and its verifier now audits SGLang's own metadata.
      - series: 'nsa_plugin:verifier_findings{instance="rolled-back", rank="0"}'
        values: "1 2 3 4 5"
      - series: 'nsa_plugin:selected{instance="rolled-back", rank="0"}'
        values: "0 0 0 0 0"
    alert_rule_test:
      - { eval_time: 1m, alertname: NsaPluginVerifierFinding, exp_alerts: [] }
      - eval_time: 2m
        alertname: NsaPluginVerifierFinding
        exp_alerts:
          - exp_labels: { instance: ours, rank: "1", severity: critical }
            exp_annotations:
              summary: "nsa_plugin's verifier has a finding on rank 1 of ours"
              description: "Take the server out of rotation, keep its log and dumps, and roll back."
      - { eval_time: 4m, alertname: NsaPluginVerifierFinding, exp_alerts: [] }
