{{- /* A pool with no runner would refuse the very task that should wake it. */}}
{{- range $w := include "tailrace.workloads" . | fromJson }}
{{- if and $w.pool (not $.Values.stopped) }}
{{- $named := list $ (print "register-" $w.pool) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "tailrace.metadata" $named | nindent 2 }}
  annotations:
    helm.sh/hook: post-install,post-upgrade,post-rollback
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  activeDeadlineSeconds: 900
  template:
    metadata:
      labels:
        {{- include "tailrace.selector" $named | nindent 8 }}
    spec:
      restartPolicy: Never
      {{- include "tailrace.pod" (list $ $w) | nindent 6 }}
          args: [register, --pool, {{ quote $w.pool }}]
{{- end }}
{{- end }}
