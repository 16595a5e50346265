groups:
  - name: blindsum
    rules:
      - alert: BlindsumCoordinatorDown
        expr: absent(blindsum_sites_enrolled)
        for: 5m
        labels: {severity: critical}
        annotations: {summary: No coordinator is serving metrics.}
      - alert: BlindsumJobWarning
        expr: blindsum_job_warning{kind!="certificate"} == 1
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "Job {{ $labels.job_id }} warns of {{ $labels.kind }}."}
      - alert: BlindsumJobFailed
        expr: blindsum_job_state{state="failed"} > (blindsum_job_state offset 15m)
        labels: {severity: warning}
        annotations: {summary: "Job {{ $labels.job_id }} has failed."}
      - alert: BlindsumSiteKeepsDropping
        expr: increase(blindsum_site_rounds_total{outcome="dropped"}[30m]) > 3
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.site }} keeps dropping out of {{ $labels.job_id }}."}
      - alert: BlindsumCertificateExpiring
        expr: blindsum_certificate_expiry_timestamp_seconds - time() < 30 * 86400
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "The certificate of {{ $labels.member }} ends within 30 days."}
