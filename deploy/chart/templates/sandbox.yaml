{{- /*
Whoever can create a Job can mount any Secret of its namespace, and `exec` reaches any pod there.
So each pool's sandboxes have a namespace that holds nothing else.
*/}}
{{- range $w := include "tailrace.workloads" . | fromJson }}
{{- if $w.sandbox }}
{{- if not $.Values.networkPolicy.apiServer }}
  {{- fail (printf "pools.%s.sandbox needs networkPolicy.apiServer: the addresses in `kubectl get endpointslice kubernetes`" $w.pool) }}
{{- end }}
{{- $namespace := print $w.name "-sandbox" }}
---
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $namespace }}
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: default-deny, namespace: {{ $namespace }} }
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: runner, namespace: {{ $namespace }} }
rules:
  - { apiGroups: [batch], resources: [jobs], verbs: [create, delete] }
  - { apiGroups: [""], resources: [pods], verbs: [list] }
  - { apiGroups: [""], resources: [pods/exec], verbs: [get, create] }
  - { apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: runner, namespace: {{ $namespace }} }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: runner }
subjects:
  - { kind: ServiceAccount, name: {{ $w.name }}, namespace: {{ $.Release.Namespace | quote }} }
{{- end }}
{{- end }}
