# After nats.yaml, with values/tls.yaml. The servers then also check each other's certificates.
tlsCA: { enabled: true, secretName: tailrace-nats-server }
config:
  nats:
    tls: { enabled: true, secretName: tailrace-nats-server }
  cluster:
    tls: { enabled: true, secretName: tailrace-nats-server }
