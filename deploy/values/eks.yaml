# EKS, with Pod Identity, Secrets Manager, RDS and runners on Karpenter's spot nodes.
# Associate each service account with its role, or, for IRSA, set its `serviceAccountAnnotations`
# to { eks.amazonaws.com/role-arn: ARN }. Turn on network policies in the VPC CNI.
externalSecrets:
  store: { name: aws-secrets-manager }
  prefix: tailrace/

poolDefaults:
  noticeSeconds: 90  # Of two minutes, some pass before the node is drained.
  nodeSelector: { karpenter.sh/capacity-type: spot }

postgres:
  host: postgres.internal.example  # The instance's endpoint.
  tls: { enabled: true, ca: postgres-ca }  # The region's RDS bundle.
  peers:
    - ipBlock: { cidr: 10.0.128.0/20 }  # Your database subnets.

networkPolicy:
  identity:  # The Pod Identity agent.
    - to: [{ ipBlock: { cidr: 169.254.170.23/32 } }]
      ports: [{ port: 80 }]
