apiVersion: v2
name: tailrace
description: A durable, guarded, budgeted runtime for AI agents on NATS JetStream and Postgres.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
