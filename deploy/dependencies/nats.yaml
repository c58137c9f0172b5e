# For NATS's own chart, as the release `nats`, in the namespace of the release `tailrace`.
config:
  cluster: { enabled: true, replicas: 3 }
  jetstream:
    enabled: true
    fileStore:
      pvc: { size: 64Gi }
  # Tailrace's chart renders the JetStream settings, and includes the accounts.
  merge: { $include: ../tailrace/nats.conf }
  patch:
    - { op: remove, path: /jetstream }

container:
  image: { tag: 2.15.1-alpine }
  env: { GOMEMLIMIT: 3GiB }
  merge:
    resources:
      requests: { memory: 4Gi }
      limits: { memory: 4Gi }
  patch:
    - { op: add, path: /volumeMounts/-, value: { name: tailrace, mountPath: /etc/tailrace } }
    - { op: add, path: /volumeMounts/-, value: { name: accounts, mountPath: /etc/nats-accounts } }

# With it come the shared process namespace and the pid file, by which the accounts are reloaded.
reloader: { enabled: true }
natsBox: { enabled: false }

podTemplate:
  topologySpreadConstraints:
    kubernetes.io/hostname: { maxSkew: 1, whenUnsatisfiable: DoNotSchedule }
    topology.kubernetes.io/zone: { maxSkew: 1, whenUnsatisfiable: ScheduleAnyway }
  merge:
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        - &accounts
          name: first-accounts
          image: tailrace:0.1.0
          command: [tailrace]
          args:
            - setup
            - accounts
            - /etc/nats-accounts/accounts.conf
            - --passwords=/etc/nats-passwords
          workingDir: /etc/tailrace
          resources:
            requests: { memory: 128Mi }
            limits: { memory: 256Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tailrace, mountPath: /etc/tailrace }
            - { name: accounts, mountPath: /etc/nats-accounts }
            - { name: passwords, mountPath: /etc/nats-passwords }
            - { name: tailrace-tls, mountPath: /etc/tailrace-tls/nats }
            - { name: pid, mountPath: /var/run/nats }
  patch:
    - op: add
      path: /spec/containers/-
      value:
        <<: *accounts
        name: accounts
        args:
          - setup
          - accounts
          - /etc/nats-accounts/accounts.conf
          - --passwords=/etc/nats-passwords
          - --pid-file=/var/run/nats/nats.pid
    - op: add
      path: /spec/volumes/-
      value: { name: tailrace, configMap: { name: tailrace-config } }
    - op: add
      path: /spec/volumes/-
      value: { name: accounts, emptyDir: { medium: Memory } }
    - op: add
      path: /spec/volumes/-
      value: { name: passwords, secret: { secretName: tailrace-nats-passwords } }
    - op: add
      path: /spec/volumes/-
      value: { name: tailrace-tls, secret: { secretName: tailrace-tls-nats, optional: true } }
