groups:
  - name: nsa_plugin
    rules:
      - alert: NsaPluginVerifierFinding
        expr: nsa_plugin:verifier_findings > 0 and nsa_plugin:selected == 1
        labels:
          severity: critical
        annotations:
          summary: "nsa_plugin's verifier has a finding on rank {{ $labels.rank }} of {{ $labels.instance }}"
          description: "Take the server out of rotation, keep its log and dumps, and roll back."
