# Tailrace, NATS and Qdrant as one application. Set the three repoURLs, and name your own values.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: tailrace
  namespace: argocd
spec:
  project: default
  destination:
    server: https://kubernetes.default.svc
    namespace: tailrace
  sources:
    - repoURL: https://git.example.com/tailrace.git
      targetRevision: v0.1.0
      ref: tailrace
      path: deploy/chart
      helm:
        releaseName: tailrace
        valueFiles: [../values/gke.yaml, ../values/example.yaml]
    - repoURL: https://charts.example.com/nats
      chart: nats
      targetRevision: 2.15.2
      helm:
        releaseName: nats
        valueFiles: [$tailrace/deploy/dependencies/nats.yaml]
    - repoURL: https://charts.example.com/qdrant
      chart: qdrant
      targetRevision: 1.18.2
      helm:
        releaseName: qdrant
        valueFiles: [$tailrace/deploy/dependencies/qdrant.yaml]
  syncPolicy:
    automated: { prune: true, selfHeal: true }
    syncOptions: [CreateNamespace=true]
