# GKE Standard, with Workload Identity, Secret Manager, Cloud SQL and runners on Spot VMs.
# Grant IAM roles to each service account's principal, or set its `serviceAccountAnnotations`
# to { iam.gke.io/gcp-service-account: EMAIL }.
externalSecrets:
  store: { name: gcp-secret-manager }

poolDefaults:
  noticeSeconds: 15  # Of a Spot VM's 30 seconds, the rest is for system pods.
  nodeSelector: { cloud.google.com/gke-spot: "true" }
  tolerations:
    - { key: cloud.google.com/gke-spot, operator: Equal, value: "true", effect: NoSchedule }

postgres:
  host: postgres.internal.example  # The instance's DNS name, as its certificate has it.
  tls: { enabled: true, ca: postgres-ca }
  peers:
    - ipBlock: { cidr: 10.64.0.0/20 }  # Your private services range.

networkPolicy:
  dns:  # kube-dns, NodeLocal DNSCache and Cloud DNS, on port 53 alone.
    - namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: kube-system } }
    - ipBlock: { cidr: 169.254.20.10/32 }
    - ipBlock: { cidr: 169.254.169.254/32 }
  identity:  # GKE's metadata server: with Dataplane V2, and without.
    - to: [{ ipBlock: { cidr: 169.254.169.254/32 } }]
      ports: [{ port: 80 }]
    - to: [{ ipBlock: { cidr: 169.254.169.252/32 } }]
      ports: [{ port: 988 }]
