# After qdrant.yaml, with values/tls.yaml.
config:
  service: { enable_tls: true }
  tls: { cert: /qdrant/tls/tls.crt, key: /qdrant/tls/tls.key }
additionalVolumes:
  - { name: tls, secret: { secretName: tailrace-qdrant-server } }
additionalVolumeMounts:
  - { name: tls, mountPath: /qdrant/tls, readOnly: true }
