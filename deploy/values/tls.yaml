# TLS to NATS and Qdrant. It goes with dependencies/nats-tls.yaml and dependencies/qdrant-tls.yaml.
nats:
  tls: { enabled: true, ca: ca }
qdrant:
  tls: { enabled: true, ca: ca }
externalSecrets:
  extra:
    # For nats.NAMESPACE.svc and *.nats-headless, as a server and as a client.
    nats-server: { tls.crt: nats-server-cert, tls.key: nats-server-key, ca.crt: ca }
    # For the name `qdrant`.
    qdrant-server: { tls.crt: qdrant-server-cert, tls.key: qdrant-server-key }
